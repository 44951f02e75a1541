"""What is particular to each harness's logs."""

import json
import zipfile
import zlib

import pyarrow
import pytest

from replay.records import Verdict
from tests.replay.importers import writers
from tests.replay.importers.writers import SUBMIT, Reply, Talk, lines, openai_call, said, save

TALK = Talk("Be brief.", "Count the files.", [Reply("Look.", "Hm.", [("ls", "a b"), ("pwd", "/")]), Reply("Two.")])
LONG_PROMPT = f"<pr_description>\nIt crashes.\n</pr_description>\n{'Rules. ' * 1000}\nEnd with: echo {SUBMIT}"


def results(trajectory):
    return [[call.result for call in step.calls] for step in trajectory.steps]


def test_an_early_mini_file_is_a_bare_list_whose_long_prompt_begins_with_the_issue(one):
    trajectory = one(
        [
            said("user", LONG_PROMPT),
            said("assistant", "Task: see\n```python\nf()\n```\n```bash\ncat a.py\n```"),
            said("user", "<returncode>1</returncode>\n<output>\nNo such file\n</output>"),
            said("assistant", "```bash\nls\n```\n```bash\npwd\n```"),
            said("user", "One command, please."),
            said("assistant", f"```bash\necho {SUBMIT}\n```"),
            said("user", "diff"),
        ],
        "ours__lib-12.traj.json",
    )
    assert (trajectory.task_id, trajectory.instruction) == ("ours__lib-12", "It crashes.")
    assert [(s.code, s.failed) for s in trajectory.steps] == [("cat a.py", True), ("", True), (f"echo {SUBMIT}", False)]


def test_a_data_sets_record_of_mini_is_told_by_its_prompt(imported, tmp_path):
    messages = [said("user", LONG_PROMPT), said("assistant", "```bash\nls\n```")]
    record = {"instance_id": "t", "model": "m", "resolved": False, "messages": messages}
    (trajectory,), _, agents = imported(save(tmp_path / "a.json", record))
    assert (trajectory.task_id, trajectory.failed, agents["m"].settings["action_format"]) == ("t", True, "shell")


def test_mini_2_ends_with_exit_and_its_template_tells_the_task(imported, tmp_path):
    messages = [said("user", "Fix: It crashes. Thanks."), said("assistant", "", tool_calls=[openai_call("a", SUBMIT)])]
    log = writers.mini([*messages, said("exit", "diff", extra={"exit_status": "Submitted", "submission": "diff"})])
    log["info"]["config"]["agent"] = {"instance_template": "Fix: {{task}} Thanks.", "step_limit": 7}
    (trajectory,), _, agents = imported(save(tmp_path / "a.json", log))
    assert (trajectory.instruction, results(trajectory), trajectory.verdict) == ("It crashes.", [["diff"]], None)
    assert agents["m"].settings.items() >= {"temperature": 0.5, "max_turns": 7, "action_format": "shell_tool"}.items()


def test_mini_2_keeps_whole_responses_among_its_messages(one):
    items = writers.response_items(TALK)
    responses = [{"object": "response", "output": own} for own in (items[2:6], items[8:])]
    trajectory = one(writers.mini([*items[:2], responses[0], *items[6:8], responses[1]]))
    assert results(trajectory) == [["a b", "/"], []] and trajectory.steps[0].reply == "<think>Hm.</think>\n\nLook."


@pytest.mark.parametrize("template", ["{% for n in range(99999) %}{{ n }}{% endfor %}", "{{ 'a' * 10**10 }}", "{{"])
def test_a_template_that_does_more_than_show_an_output_is_not_run(one, template):
    log = writers.mini_2(TALK)
    log["info"]["config"]["model"]["observation_template"] = template
    assert "so new outputs get a plain one" in one(log).origin.reason


@pytest.mark.parametrize(
    ("status", "fault"),
    [
        *(("RateLimitError", True), ("LimitsExceeded", False), ("ContextWindowExceededError", False)),
        *(("exit_api", True), ("FormatError", False), ("HTTPError: 502. For more information, ask", True)),
        *(("RateLimitError: over the maximum per minute", True), ("Maximum error retries reached", True)),
    ],
)
def test_only_a_fault_is_an_interruption(one, status, fault):
    trajectory = one(writers.mini(writers.openai_messages(TALK), exit_status=status, resolved=False))
    assert (bool(trajectory.origin.interruption), trajectory.failed) == (fault, not fault)


def test_a_demonstration_of_swe_agents_is_prompt_and_its_last_output_is_only_in_the_trajectory(one):
    demo = [said("user", "ISSUE: other", is_demo=True), said("assistant", "```\nopen a\n```", is_demo=True)]
    asked = said("user", "Solve it.\nISSUE:\nIt crashes.\n\nINSTRUCTIONS:\nBe good.")
    history = [said("system", "S"), *demo, asked, said("assistant", "Done.\n```\nsubmit\n```", action="submit\n")]
    steps = [{"action": "submit\n", "response": "", "observation": "diff"}]
    trajectory = one(writers.swe_agent(history, trajectory=steps, replay_config=None), "ours__lib-3.traj")
    assert (trajectory.task_id, trajectory.instruction, len(trajectory.messages)) == ("ours__lib-3", "It crashes.", 4)
    assert [(s.reply, s.code, s.output) for s in trajectory.steps] == [(history[-1]["content"], "submit", "diff")]
    assert "SWE-agent's own commands" in trajectory.origin.reason


def test_openhands_output_has_an_episode_a_line(imported, tmp_path):
    records = [
        writers.openhands_output(TALK, instance_id="a", report={"resolved": True}),
        writers.openhands_output(TALK, instance_id="b", error="RuntimeError: Agent reached maximum iteration"),
        writers.openhands_output(TALK, instance_id="c", error="APIConnectionError: key SECRET"),
        writers.openhands_output(TALK, instance_id="d", history=None),
    ]
    save(tmp_path / "output.jsonl", lines(records))
    save(tmp_path / "llm_completions" / "a" / "1.json", writers.openai_chat(TALK))
    trajectories, (_, skipped), _ = imported(tmp_path)
    assert [t.verdict and t.verdict.passed for t in trajectories] == [True, False, None]
    assert trajectories[2].origin.interruption == "its harness stopped on an error (APIConnectionError)"
    assert skipped.endswith("line 4 holds no step")


def test_early_openhands_wrote_pairs_without_tool_calls(one):
    pairs = [
        [{"id": 0, "source": "user", "action": "message", "args": {"content": "Go."}}, {"observation": "null"}],
        [
            {"id": 1, "source": "agent", "action": "run", "args": {"command": "ls", "thought": "Look."}},
            {"id": 2, "source": "agent", "observation": "run", "cause": 1, "content": "a"},
        ],
    ]
    (step,) = one({"instance_id": "t", "history": pairs}).steps
    assert one(pairs).steps == [step]
    assert (step.reply, step.code, step.output) == ("Look.", "run(command='ls')", "a")


def test_a_folder_of_openhands_events_is_one_episode(imported, tmp_path):
    for event in writers.openhands_events(TALK):
        save(tmp_path / "session" / "events" / f"{event['id'] + 7}.json", event)
    (trajectory,), skipped, _ = imported(tmp_path)
    assert (results(trajectory), skipped) == ([["a b", "/"], []], [])


def test_atif_may_be_in_a_list_and_lack_results(one):
    log = writers.atif(TALK)
    del log["steps"][2]["observation"]
    trajectory = one([log | {"extra": {"task_id": "t"}}])
    assert results(trajectory) == [[None, None], []] and trajectory.origin.missing_outputs == [0]
    assert trajectory.origin.fidelity == "approximate"


def test_a_trial_of_harbors_gives_the_task_and_the_verdict(imported, tmp_path):
    save(tmp_path / "trial" / "agent" / "trajectory.json", writers.atif(TALK))
    save(tmp_path / "trial" / "agent" / "session.jsonl", lines(writers.claude_lines(TALK)))
    save(tmp_path / "trial" / "result.json", {"task_name": "org/count", "verifier_result": {"rewards": {"r": 0.25}}})
    (trajectory,), skipped, _ = imported(tmp_path)
    assert (trajectory.task_id, trajectory.verdict, skipped) == ("count", Verdict(passed=False, score=0.25), [])


@pytest.mark.parametrize("place", ["agent", "artifacts/logs", "steps/first/agent"])
@pytest.mark.parametrize(
    ("error", "valid", "reward", "passed"),
    [("NonZeroAgentExitCodeError", True, 0, False), ("Timeout", False, 0, None), ("RegradeError", False, 1, None)],
)
def test_harbor_says_whether_a_reward_is_valid(imported, tmp_path, place, error, valid, reward, passed):
    result = {"verifier_result": {"rewards": {"reward": reward}}}
    result["exception_info"] = {"exception_type": error, "policy": {"has_valid_reward": valid}}
    result = {"step_results": [result | {"step_name": "first"}]} if "steps" in place else result
    save(tmp_path / "trial" / place / "trajectory.json", writers.atif(TALK))
    save(tmp_path / "trial" / "result.json", result | {"task_name": "count"})
    (trajectory,), skipped, _ = imported(tmp_path)
    assert (trajectory.task_id, trajectory.verdict and trajectory.verdict.passed, skipped) == ("count", passed, [])


def test_harbors_continuations_are_one_episode(imported, tmp_path):
    first = writers.atif(TALK) | {"continued_trajectory_ref": "trajectory.cont-1.json"}
    later = [
        {"source": "agent", "message": "Summary.", "is_copied_context": True},
        {"source": "agent", "message": "End."},
    ]
    save(tmp_path / "agent" / "trajectory.json", first)
    save(tmp_path / "agent" / "trajectory.cont-1.json", first | {"steps": later})
    save(tmp_path / "result.json", {"task_name": "count", "verifier_result": {"rewards": {"reward": 1}}})
    (trajectory,), _, _ = imported(tmp_path)
    assert [step.reply for step in trajectory.steps[1:]] == ["Two.", "End."] and trajectory.verdict.passed
    assert "shortened the history" in trajectory.origin.reason and len(imported(tmp_path / "agent")[0]) == 1


@pytest.mark.parametrize(
    ("event", "fault"),
    [
        ({"type": "task_complete", "error": {"message": "429", "codex_error_info": "usage_limit_exceeded"}}, True),
        ({"type": "task_complete", "error": {"codex_error_info": "context_window_exceeded"}}, False),
        ({"type": "task_complete", "last_agent_message": "Two."}, False),
        ({"type": "turn_aborted", "reason": "interrupted"}, True),
    ],
)
def test_codex_says_how_a_turn_ended_also_in_a_compressed_rollout(imported, tmp_path, event, fault):
    text = writers.codex(TALK) + lines([{"type": "event_msg", "payload": event}])
    (path := tmp_path / "rollout.jsonl.zst").write_bytes(pyarrow.compress(text.encode(), "zstd", asbytes=True))
    (trajectory,), _, _ = imported(tmp_path)
    assert (len(trajectory.steps), bool(trajectory.origin.interruption)) == (2, fault)
    path.write_bytes(path.read_bytes()[:-9])
    assert f"cannot read {path}" in imported(tmp_path)[1][0]


def test_an_eval_archive_has_an_episode_for_each_sample_and_epoch(imported, tmp_path):
    values = ["C", "I", "P", True, {"accuracy": 0.25}, "good"]
    samples = [writers.inspect_sample(TALK, epoch=n, scores={"s": {"value": v}}) for n, v in enumerate(values, 1)]
    writers.write_eval(tmp_path / "a.eval", samples, header="_journal/start.json")
    trajectories, skipped, _ = imported(tmp_path)
    assert [t.verdict and t.verdict.score for t in trajectories] == [1, 0, 0.5, 1, 0.25, None] and skipped == []


def test_members_of_an_eval_archive_may_be_in_zstandard_and_a_damaged_one_costs_only_itself(imported, tmp_path):
    text = json.dumps(writers.inspect_sample(TALK)).encode()
    frames = b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (text[:99], text[99:]))
    path = writers.write_eval(tmp_path / "a.eval", [])
    with zipfile.ZipFile(path, "a") as archive:
        for name, packed in (("samples/bad.json", frames[:30]), ("samples/good.json", frames)):
            archive.writestr(name, packed, zipfile.ZIP_STORED)
            info = archive.getinfo(name)
            info.compress_type, info.file_size, info.CRC = 93, len(text), zlib.crc32(text)
    (trajectory,), (skipped,), _ = imported(path)
    assert results(trajectory) == [["a b", "/"], []] and "damaged member samples/bad.json" in skipped
    path.write_bytes(path.read_bytes()[:-40])
    assert "is a damaged zip archive" in imported(path)[1][0]


def test_inspect_keeps_a_tools_error_apart_and_a_samples_own_replies_are_examples(one):
    sample = writers.inspect_sample(TALK)
    example = [said("user", "1 + 1?"), said("assistant", "2")]
    sample["messages"][3] |= {"content": "", "error": {"type": "timeout", "message": "Too slow."}}
    sample |= {"input": example, "messages": example + sample["messages"]}
    trajectory = one(writers.INSPECT | {"samples": [sample]})
    assert results(trajectory) == [["Too slow.", "/"], []] and trajectory.steps[0].failed
    assert (len(trajectory.messages), trajectory.instruction) == (4, TALK.task)


def test_a_tau_bench_episode_with_no_call_is_still_one_of_an_agent_with_tools(one):
    trajectory = one(
        writers.tau_bench(Talk("S", "Hi.", [Reply("Your id?", user="None."), Reply("Sorry.", user="Bye.")]))
    )
    assert results(trajectory) == [[], []] and [s.followup[0].content for s in trajectory.steps] == ["None.", "Bye."]


def test_a_request_has_its_last_reply_in_the_response(one):
    *asked, last = writers.openai_messages(TALK)
    assert one({"messages": asked, "response": {"choices": [{"message": last}]}}).steps[-1].reply == "Two."


@pytest.mark.parametrize("early", [False, True])
def test_codex_has_other_kinds_of_call_and_context_before_the_task(one, early):
    items = [
        {"type": "message", **said("user", "<environment_context>/app</environment_context>")},
        {"type": "message", **said("user", "Fix it.")},
        {"type": "reasoning", "summary": [], "encrypted_content": "xx"},
        {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": "*** Begin"},
        {"type": "local_shell_call", "call_id": "b", "action": {"command": ["ls"]}},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
        {"type": "function_call_output", "call_id": "b", "output": {"content": "a.py", "success": True}},
        {"type": "ghost_snapshot"},
    ]
    late = [{"type": "session_meta", "payload": {"base_instructions": {"text": "Rules."}}}]
    late += [{"type": "response_item", "payload": item} for item in items]
    log = (
        [{"id": "s", "timestamp": "now", "instructions": "Rules."}, {"record_type": "state"}, *items] if early else late
    )
    trajectory = one(lines(log))
    (step,) = trajectory.steps
    assert (step.code, step.output) == ("apply_patch(*** Begin)\nlocal_shell(command=['ls'])", "Done.\na.py")
    assert (trajectory.instruction, trajectory.messages[0].content) == ("Fix it.", "Rules.")
    assert "encrypted reasoning" in trajectory.origin.reason


def test_a_reply_of_claude_codes_goes_on_after_a_result(one):
    spoken = [line for line in writers.claude_lines(TALK) if "message" in line]
    spoken[5], spoken[6] = spoken[6], spoken[5]
    assert [line["type"] for line in spoken[4:8]] == ["assistant", "user"] * 2
    assert results(one(lines(spoken))) == [["a b", "/"], []]


def test_sidechains_are_the_episode_only_in_a_sub_agents_own_file(one, imported, tmp_path):
    side = writers.claude_lines(Talk("S", "Search.", [Reply("Found.")]), sidechain=True)
    assert one(lines(side), "agent-a1.jsonl").instruction == "Search."
    (trajectory,), (skipped,), _ = imported(save(tmp_path / "main.jsonl", lines(writers.claude_lines(TALK) + side)))
    assert len(trajectory.steps) == 2 and "also holds 1 replies of sub-agents" in skipped


def test_an_api_error_of_claude_codes_is_no_step(one):
    error = {"type": "assistant", "isApiErrorMessage": True, "message": {"model": "<synthetic>", "content": "529"}}
    trajectory = one(lines([*writers.claude_lines(TALK), error]))
    assert (len(trajectory.steps), trajectory.actor) == (2, "m") and trajectory.origin.interruption


def test_a_score_file_of_bfcls_is_passed_over_with_one_line(imported, tmp_path):
    scores = [
        {"accuracy": 0.5, "correct_count": 1},
        *({"id": f"multi_turn_base_{n}", "valid": False} for n in range(3)),
    ]
    _, (skipped,), _ = imported(save(tmp_path / "score.json", lines(scores)))
    assert "holds BFCL's scores" in skipped


def test_a_data_set_may_keep_messages_or_calls_as_json_text(one):
    log = writers.openai_chat(TALK)
    steps = one(log).steps
    assert one(log | {"messages": json.dumps(log["messages"])}).steps == steps
    packed = [message | {"tool_calls": json.dumps(message.get("tool_calls"))} for message in log["messages"]]
    assert one(log | {"messages": packed}).steps == steps


def test_claude_codes_lines_may_be_the_messages_of_a_record(one):
    spoken = writers.claude_lines(TALK)[1:]
    trajectory = one({"task_id": "t", "messages": spoken})
    assert (trajectory.task_id, results(trajectory)) == ("t", [["a b", "/"], []])


def test_a_messages_content_may_be_under_another_key(one):
    nested = [{"role": m["role"], "message": {"content": m["content"]}} for m in writers.anthropic_messages(TALK)]
    assert results(one(lines(nested))) == [["a b", "/"], []]
    rules = {"role": "system", "text": None, "system_prompt": "Be brief."}
    trajectory = one([rules, {"role": "user", "message": "Go."}, {"role": "ai", "text": "Gone."}])
    assert [message.content for message in trajectory.messages] == ["Be brief.", "Go."]


def test_a_request_to_anthropic_keeps_its_system_prompt(one):
    assert one({"request": writers.anthropic(TALK)}).messages[0].content == TALK.system


@pytest.mark.parametrize("key", ["refusal", "thinking"])
def test_words_beside_a_plain_reply_are_kept(one, key):
    trajectory = one({"task_id": "t", "messages": [said("user", "Go."), said("assistant", "", **{key: "No."})]})
    assert "No." in trajectory.steps[0].reply


def test_the_results_of_the_users_own_tools_were_never_seen_by_the_agent(one):
    own = [
        said("user", None, tool_calls=[{"id": "u", "name": "reboot"}]),
        said("tool", "On.", id="u", requestor="user"),
    ]
    trajectory = one({"task_id": "t", "messages": [*writers.openai_messages(TALK), *own, said("user", "It works.")]})
    assert [message.content for message in trajectory.steps[-1].followup] == ["It works."]


def test_a_bare_list_of_mini_2_is_told_by_its_exit(one):
    assert results(one(writers.mini_2(TALK)["messages"])) == [["a b", "/"], []]


def test_swe_agents_other_attempts_and_discarded_replies_are_named(imported, tmp_path):
    steps = [{"action": "", "response": text} for text in ("Malformed.", "Look.", "Two.")]
    attempt = writers.swe_agent(writers.openai_messages(TALK), trajectory=steps)
    (trajectory,), (skipped,), _ = imported(save(tmp_path / "a.traj", attempt | {"attempts": [attempt] * 2}))
    assert "left some replies out" in trajectory.origin.reason and "1 other attempt" in skipped
    assert len(imported(save(tmp_path / "b.traj", {"attempts": [attempt]}))[0]) == 1


def test_an_unread_record_among_read_ones_is_named(imported, tmp_path):
    good = writers.openai_chat(TALK)
    for log in ({"results": [good, {"log": "other"}]}, {"task_1": good, "second task": good}):
        (_,), (skipped,), _ = imported(save(tmp_path / "a.json", log))
        assert "also holds 1 record(s)" in skipped


def test_instructions_of_no_folder_are_not_the_task(one):
    talk = [said("user", "# AGENTS.md instructions\n\nBe brief."), *writers.openai_messages(TALK)[1:]]
    assert one(talk).instruction == TALK.task
