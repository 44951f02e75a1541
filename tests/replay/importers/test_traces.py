"""From spans to episodes. test_shapes.py has each convention's own keys."""

import json

import pytest

from replay.actions.conversation import seen_at
from replay.settings.schema import ActorSettings
from tests.replay.importers.shape_writers import exchanges, genai_call, genai_spans, openinference_call, span
from tests.replay.importers.writers import Reply, Talk, lines, openai_call, openai_messages, said, save

TALK = Talk("Be brief.", "Count the files.", [Reply("Look.", calls=[("ls", "a b")]), Reply("Two.")])
CALLS = exchanges(openai_messages(TALK))


def tool(number, result, parent="", name="bash"):
    own = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, "gen_ai.tool.call.result": result}
    return span(number, own, parent)


def shown(trajectory):
    return [(step.reply, step.output) for step in trajectory.steps]


@pytest.mark.parametrize("nested", [True, False])
def test_a_call_that_is_instrumented_twice_is_one_step(one, nested):
    spans = [span(10 * n, genai_call(*call)) for n, call in enumerate(CALLS, 1)]
    spans += [span(10 * n + 1, openinference_call(*call), 10 * n * nested) for n, call in enumerate(CALLS, 1)]
    trajectory = one(spans, task_id="t")
    assert (shown(trajectory), trajectory.origin.fidelity) == ([("Look.", "a b"), ("Two.", "")], "exact")


def test_the_model_its_sampling_the_task_and_the_verdict_are_read(imported, tmp_path):
    (trajectory,), _, agents = imported(
        save(tmp_path / "a.json", {"task_id": "t", "reward": 0, "spans": genai_spans(TALK)})
    )
    assert (trajectory.task_id, trajectory.failed, trajectory.steps[0].tokens) == ("t", True, 7)
    assert agents["m"].settings["temperature"] == 0.5


def test_traces_that_went_alike_are_two_episodes(imported, tmp_path):
    trajectories, _, _ = imported(save(tmp_path / "a.jsonl", lines(genai_spans(TALK, "a") + genai_spans(TALK, "b"))))
    assert [len(trajectory.steps) for trajectory in trajectories] == [2, 2]


def test_a_conversation_goes_on_in_the_trace_of_the_users_next_turn(one):
    spans = genai_spans(Talk("S", "T", [Reply("Who?", user="Ana."), Reply("Hello.")]))
    assert shown(one([spans[0], spans[1] | {"trace_id": "later"}])) == [("Who?", ""), ("Hello.", "")]


def test_a_sub_agent_is_an_episode_of_its_own_that_is_not_replayed(imported, tmp_path):
    inner = span(12, genai_call([said("user", "List them.")], said("assistant", "a b")), 11)
    (main, sub), _, _ = imported(save(tmp_path / "a.json", [*genai_spans(TALK), tool(11, "a b"), inner]), task_id="t")
    assert (len(main.steps), main.origin.fidelity, shown(sub), sub.replayable) == (2, "exact", [("a b", "")], False)


def test_a_branch_is_sent_what_the_trace_says_after_a_handoff(one):
    request = [said("system", "You are the second agent."), *CALLS[1][0][1:]]
    trajectory = one([span(1, genai_call(*CALLS[0])), span(2, genai_call(request, CALLS[1][1]))])
    assert [message.content for message in seen_at(trajectory, 1, ActorSettings())] == [m["content"] for m in request]


def test_a_result_is_what_the_model_was_sent_or_else_what_the_tool_returned(one):
    spans = genai_spans(TALK)
    assert shown(one([*spans, tool(11, "raw")]))[0] == ("Look.", "a b")
    assert shown(one([spans[0], tool(11, "raw")])) == [("Look.", "raw")]


def test_parallel_runs_of_one_tool_find_their_calls_by_their_arguments(one):
    (first,) = genai_spans(Talk("S", "T", [Reply(calls=[("ls", ""), ("ls -l", "")])]))
    runs = [tool(11, "long"), tool(12, "short")]
    for run, command in zip(runs, ("ls -l", "ls"), strict=True):
        run["attributes"]["gen_ai.tool.call.arguments"] = json.dumps({"command": command})
    assert [call.result for call in one([first, *runs]).steps[0].calls] == ["short", "long"]


def test_a_request_may_have_one_reply_as_several_messages(one):
    request, reply = CALLS[1]
    pieces = [said("assistant", "Look."), said("assistant", None, tool_calls=request[2]["tool_calls"])]
    later = span(2, genai_call([*request[:2], *pieces, request[3]], reply), trace="next")
    assert shown(one([span(1, genai_call(*CALLS[0])), later])) == [("Look.", "a b"), ("Two.", "")]


def test_a_result_finds_its_call_when_the_request_has_another_id_for_that(one):
    request = json.loads(json.dumps(CALLS[1][0]))
    request[2]["tool_calls"][0]["id"] = "fc_1"
    trajectory = one([span(1, genai_call(*CALLS[0])), span(2, genai_call(request, CALLS[1][1]))], task_id="t")
    _, _, reply, result = seen_at(trajectory, 1, ActorSettings())
    assert (reply.tool_calls[0].id, trajectory.origin.fidelity) == (result.tool_call_id, "exact")


def test_later_calls_may_lack_their_requests(one):
    made = json.dumps([{"tool.name": "bash", "tool.args": '{"command": "ls"}'}])
    first = {"gen_ai.input.messages": json.dumps(CALLS[0][0]), "gen_ai.output": made, "gen_ai.output.type": "json"}
    spans = [
        span(n, {"gen_ai.operation.name": "call_llm"} | own)
        for n, own in ((1, first), (3, {"gen_ai.output": '{"n": 2}'}))
    ]
    trajectory = one([*spans, tool(2, "a b")], task_id="t")
    assert shown(trajectory) == [("", "a b"), ('{"n": 2}', "")] and "whole of each request" in trajectory.origin.reason


def test_an_agents_span_stands_in_where_no_model_call_is_recorded(one):
    replies = [said("assistant", "Look.", tool_calls=[openai_call("a", "ls")]), said("assistant", "Two.")]
    agent = {"openinference.span.kind": "AGENT", "input.value": "Go.", "llm.output_messages": replies}
    ran = {"openinference.span.kind": "TOOL", "tool.id": "a", "output.value": "a b"}
    trajectory = one([span(1, agent), span(2, ran, 1)], task_id="t")
    assert shown(trajectory) == [("Look.", "a b"), ("Two.", "")] and trajectory.origin.fidelity == "approximate"


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (tool(15, "x", name="other"), "a run of other that answers no call"),
        (span(15, {"gen_ai.operation.name": "chat"}), "a model call without its reply"),
        (span(5, genai_call(CALLS[0][0], said("assistant", "No idea."))), "discarded a reply"),
    ],
)
def test_a_span_that_finds_no_place_is_named(one, extra, named):
    trajectory = one([*genai_spans(TALK), extra], task_id="t")
    assert len(trajectory.steps) == 2 and named in trajectory.origin.reason


def test_a_missing_span_and_a_trace_with_no_reply_are_named(imported, tmp_path):
    first, _, last = genai_spans(Talk("S", "T", [TALK.replies[0], *TALK.replies]))
    empty = span(1, {"gen_ai.operation.name": "chat"}, trace="other")
    (trajectory,), (skipped,), _ = imported(save(tmp_path / "a.json", [first, last, empty, {"log": "other"}]))
    assert "in no recorded reply" in trajectory.origin.reason and "also holds 2 trace(s) or record(s)" in skipped


def test_a_request_that_the_exporter_cut_is_named_and_splits_no_episode(one):
    spans = genai_spans(TALK)
    spans[1]["attributes"]["gen_ai.input.messages"] = spans[1]["attributes"]["gen_ai.input.messages"][:200]
    trajectory = one(spans)
    assert len(trajectory.steps) == 2 and "whole of each request" in trajectory.origin.reason


def test_a_last_call_that_failed_is_an_interruption(one):
    failed = span(30, {"gen_ai.operation.name": "chat"}, status={"code": 2})
    assert one({"reward": 0, "spans": [*genai_spans(TALK), failed]}).verdict is None
    assert one({"reward": 0, "spans": [*genai_spans(TALK), failed | {"start_time": 15}]}).failed


@pytest.mark.parametrize("in_request", [True, False])
def test_the_last_result_is_in_the_request_that_failed_or_in_the_tools_span(one, in_request):
    asked = {key: value for key, value in genai_call(*CALLS[1]).items() if "output" not in key}
    failed = span(20, asked if in_request else {"gen_ai.operation.name": "chat"}, status={"code": 2})
    trajectory = one([span(10, genai_call(*CALLS[0])), *[tool(11, "a b")] * (not in_request), failed], task_id="t")
    assert shown(trajectory) == [("Look.", "a b")] and trajectory.origin.interruption
    assert trajectory.origin.fidelity == ("exact" if in_request else "approximate")


def test_a_trace_without_content_says_how_to_get_it(imported, tmp_path):
    _, (skipped,), _ = imported(
        save(tmp_path / "a.json", [span(1, {"gen_ai.operation.name": "chat", "gen_ai.output.type": "json"})])
    )
    assert "Turn on the capture" in skipped
