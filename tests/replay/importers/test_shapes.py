"""The same conversation under the names of other APIs and frameworks."""

import json

import pytest

from replay.actions.conversation import as_openai, seen_at
from replay.settings.schema import ActorSettings
from tests.replay.importers import writers
from tests.replay.importers.shape_writers import CHATS, TRACES, bedrock, gemini, tagged
from tests.replay.importers.writers import TOOL, Reply, Talk, openai_call, said, save

TALK = Talk(
    "Be brief.",
    "Count the files.",
    [Reply("Look.", "Hm.", [("ls", "a b"), ("pwd", "/é")]), Reply("Two?", user="Sure?"), Reply("Yes.")],
)
WITH_SCHEMAS = (
    "Gemini",
    "ADK",
    "Bedrock",
    "value parts",
    "ShareGPT",
    "GenAI",
    "OpenInference",
    "ADK spans",
    "Langfuse",
)


def results(trajectory):
    return [[call.result for call in step.calls] for step in trajectory.steps]


@pytest.mark.parametrize("name", CHATS | TRACES)
def test_each_shape_gives_the_same_episode(one, name):
    trajectory = one((CHATS | TRACES)[name](TALK), task_id="t")
    assert [step.reply for step in trajectory.steps] == ["<think>Hm.</think>\n\nLook.", "Two?", "Yes."]
    assert trajectory.steps[0].code == "bash(command='ls')\nbash(command='pwd')"
    assert results(trajectory) == [["a b", "/é"], [], []] and trajectory.steps[1].followup[0].content == "Sure?"
    system = [] if name == "Gemini CLI" else [TALK.system]
    assert [message.content for message in trajectory.messages] == [*system, trajectory.instruction]
    assert trajectory.tools == [{"type": "function", "function": TOOL}] * (name in WITH_SCHEMAS)
    assert "unsaid" not in trajectory.model_dump_json() and "cannot be read" not in (trajectory.origin.reason or "")
    assert trajectory.origin.fidelity == ("approximate" if name in ("tags", "Gemini CLI") else "exact")


def test_results_with_only_a_name_go_to_the_calls_of_that_name(one):
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("find", "take", "find")]
    answers = [said("tool", text, name=name) for name, text in (("take", "taken"), ("find", "1"), ("find", "2"))]
    assert results(one([said("user", "Go."), said("assistant", None, tool_calls=calls), *answers])) == [
        ["1", "taken", "2"]
    ]


def test_a_result_after_a_later_reply_is_not_exact(one):
    replies = [said("assistant", None, tool_calls=[openai_call(name, "ls")]) for name in "ab"]
    trajectory = one([said("user", "Go."), *replies, *(said("tool", name, tool_call_id=name) for name in "ab")])
    assert results(trajectory) == [["a"], ["b"]] and "after a later message" in trajectory.origin.reason


def test_a_user_who_speaks_before_a_result_is_not_exact(one):
    messages = writers.openai_messages(TALK)
    assert "after a later message" in one([*messages[:3], said("user", "Wait."), *messages[3:]]).origin.reason


def test_bedrocks_and_geminis_settings_signatures_and_schemas_are_read(imported, tmp_path):
    config = {"temperature": 0.1, "topP": 0.9}
    capitals = json.loads(json.dumps(gemini(TALK)).replace('"object"', '"OBJECT"').replace('"string"', '"STRING"'))
    logs = [bedrock(TALK) | {"modelId": "b", "inferenceConfig": config}, capitals | {"generationConfig": config}]
    (first, second), _, agents = imported(save(tmp_path / "a.json", logs))
    assert agents["b"].sampling == agents["unknown"].sampling == {"temperature": 0.1, "top_p": 0.9}
    assert first.steps[0].echo["thinking_blocks"][0]["signature"] == "x" and first.tools == second.tools


def test_bedrock_marks_a_result_that_is_an_object_or_an_error(one):
    log = bedrock(TALK)
    log["messages"][2]["content"][0]["toolResult"] |= {"content": [{"json": {"cwd": "/"}}], "status": "error"}
    call = one(log).steps[0].calls[1]
    assert (call.result, call.failed) == ('{"cwd": "/"}', True)


def test_gemini_gets_its_signature_back_and_its_media_are_named(one):
    log = gemini(TALK)
    log["contents"][1]["parts"][2]["thoughtSignature"] = "c2ln"
    log["contents"][0]["parts"].append({"inlineData": {"mimeType": "image/png", "data": "AAAA"}})
    trajectory = one(log, task_id="t")
    assert trajectory.steps[0].calls[0].echo == {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    assert trajectory.origin.reason == "its inlineData content cannot be read"


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("calls", [[openai_call("a", "ls")], None])
def test_reasoning_is_sent_back_in_its_own_field(one, field, calls):
    first = said("assistant", "```python\nf()\n```", tool_calls=calls, **{field: "Plan."})
    answer = said("tool", "1", tool_call_id="a") if calls else said("user", "1")
    trajectory = one([said("user", "Go."), first, answer, said("assistant", "Done.")], task_id="t")
    sent = as_openai(seen_at(trajectory, 1, ActorSettings())[1])
    assert (sent[field], sent["content"], trajectory.origin.fidelity) == ("Plan.", first["content"], "exact")


def test_signed_thinking_goes_back_whole(one):
    log = writers.anthropic(TALK)
    log["messages"][1]["content"][0]["signature"] = "c2ln"
    assert one(log).steps[0].echo == {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}]}


def test_a_tag_is_only_text_in_prose_or_beside_real_calls(one):
    quoted = tagged(TALK)[2]["content"]
    assert results(one(writers.openai_chat(Talk("S", "T", [Reply(calls=[("ls", "a")]), Reply(quoted)])))) == [["a"], []]
    assert one([said("user", "Explain."), said("assistant", "A <tool_call> tag opens a call.")]).steps[0].calls is None


def test_a_call_in_a_form_that_is_not_read_is_named(one):
    trajectory = one([said("user", "Go."), said("assistant", '[TOOL_CALLS]bash{"command": "ls"}')], task_id="t")
    assert "holds a call as text" in trajectory.origin.reason


def test_a_system_prompt_beside_another_is_kept_once(one):
    assert len(one(writers.openai_chat(TALK) | {"system": TALK.system}).messages) == 2
    assert one(writers.openai_chat(TALK) | {"system": "Be kind."}).messages[0].content == "Be kind."


def test_langchain_keeps_a_malformed_call_apart(one):
    invalid = {"type": "invalid_tool_call", "id": "b", "name": "bash", "args": '{"command": ', "error": "not JSON"}
    log = [
        {"type": "human", "data": {"content": "Go."}},
        {"type": "ai", "data": {"content": "", "invalid_tool_calls": [invalid]}},
    ]
    trajectory = one(log, task_id="t")
    assert (trajectory.steps[0].code, trajectory.origin.fidelity) == ('bash({"command": )', "exact")


def test_smolagents_steps_and_messages_give_the_same_episode(one):
    call = {"id": "a", "type": "function", "function": {"name": "bash", "arguments": {"command": "ls", "all": True}}}
    request = [said("system", "Be brief."), said("user", "New task:\nGo.")]
    step = {
        "step_number": 1,
        "model_input_messages": request,
        "model_output": "Look.",
        "action_output": None,
        "tool_calls": [call],
    }
    steps = one([{"task": "Go.", "task_images": None}, step | {"observations": "a b"}], task_id="t")
    texts = (("assistant", "Look."), ("tool-call", f"Calling tools:\n{[call]}"), ("tool-response", "Observation:\na b"))
    messages = one(request + [said(role, [{"type": "text", "text": text}]) for role, text in texts], task_id="t")
    for trajectory in (steps, messages):
        assert [(s.reply, s.code, s.output) for s in trajectory.steps] == [
            ("Look.", "bash(command='ls', all=True)", "a b")
        ]
        assert (trajectory.messages[0].content, trajectory.instruction) == ("Be brief.", "Go.")
        assert (
            trajectory.origin.reason.startswith("its agent was sent its calls") and ";" not in trajectory.origin.reason
        )


@pytest.mark.parametrize(
    "history",
    [
        [said("assistant", "Plan.", name="Lead"), said("user", "Act.", name="Hand")],
        [said("human", "How many?"), said("Lead", "Plan."), said("Hand", "Act.")],
    ],
)
def test_each_word_of_a_teams_agents_is_a_step(one, history):
    trajectory = one({"question": "How many?", "question_ID": "q", "is_correct": False, "history": history})
    assert [step.reply for step in trajectory.steps] == ["Lead: Plan.", "Hand: Act."]
    assert (trajectory.task_id, trajectory.instruction, trajectory.failed) == ("q", "How many?", True)
    heard = [(message.role, message.content) for message in seen_at(trajectory, 1, ActorSettings())]
    assert heard == [("user", "How many?"), ("user", "Lead: Plan.")]
    assert trajectory.origin.fidelity == "approximate" and ";" not in trajectory.origin.reason


def test_autogens_events_are_replies_calls_and_results(one):
    def event(kind, source, content):
        return {"type": kind, "source": source, "content": content, "models_usage": None, "metadata": {}}

    calls = [{"id": name, "name": "bash", "arguments": json.dumps({"command": name})} for name in ("ls", "pwd")]
    answers = [
        {"call_id": name, "name": "bash", "content": name * 2, "is_error": name == "ls"} for name in ("pwd", "ls")
    ]
    events = [
        event("TextMessage", "user", "Go."),
        event("TextMessage", "lead", "Look around."),
        event("ThoughtEvent", "hand", "Hm."),
        event("ToolCallRequestEvent", "hand", calls) | {"models_usage": {"completion_tokens": 7}},
        event("ToolCallExecutionEvent", "hand", answers),
        event("ToolCallSummaryMessage", "hand", "lsls pwdpwd"),
    ]
    trajectory = one({"task_id": "t", "messages": events, "stop_reason": "Text 'DONE' mentioned"})
    assert [step.reply.strip() for step in trajectory.steps] == ["Look around.", "<think>Hm.</think>", "lsls pwdpwd"]
    assert results(trajectory) == [[], ["lsls", "pwdpwd"], []] and trajectory.instruction == "Go."
    assert ([call.failed for call in trajectory.steps[1].calls], trajectory.steps[1].tokens) == ([True, False], 7)
    assert [doubt.split()[0] for doubt in trajectory.origin.reason.split("; ")] == ["AutoGen", "several"]
    talk = one([*events[:3], event("TextMessage", "hand", "No.")])
    assert [step.reply for step in talk.steps] == ["lead: Look around.", "<think>Hm.</think>\n\nhand: No."]


@pytest.mark.parametrize("write", [repr, json.dumps, lambda tools: "\n".join(map(json.dumps, tools))])
def test_hermes_has_its_schemas_in_the_prompt_and_may_call_in_pythons_quotes(one, write):
    tools = [{"type": "function", "function": TOOL | {"name": name}} for name in ("bash", "sh")]
    system = said("system", f"They are within <tools></tools> tags:\n<tools>\n{write(tools)}\n</tools>\nGo on.")
    reply = said("assistant", f"<tool_call>\n{ {'arguments': {'all': True}, 'name': 'sh'} }\n</tool_call>")
    result = said("tool", '<tool_response>\n{"name": "sh", "content": "a b"}\n</tool_response>')
    trajectory = one([system, said("user", "Go."), reply, result, said("assistant", "<tool_call>{'oops</tool_call>")])
    assert [(step.code, step.output) for step in trajectory.steps] == [("sh(all=True)", "a b"), ("({'oops)", "")]
    assert trajectory.tools == tools


@pytest.mark.parametrize(
    ("observations", "shared"),
    [
        (['["é", {"n": 2}]'], ["é", '{"n": 2}']),
        (["[1, 2]", "3"], ["[1, 2]", "3"]),
        (["[1, 2, 3]"], ["[1, 2, 3]", None]),
    ],
)
def test_one_observation_may_list_the_results_of_parallel_calls(one, observations, shared):
    made = said("function_call", json.dumps([{"name": "bash", "arguments": {}}] * 2))
    assert results(one([said("user", "Go."), made, *(said("observation", own) for own in observations)])) == [shared]


def test_gemini_clis_messages_are_never_exact(one):
    log = {"task_id": "t", "messages": [{"type": "user", "content": "Go."}, {"type": "gemini", "content": "Gone."}]}
    assert one(log).origin.reason.startswith("Gemini CLI logs neither")


def test_a_user_and_an_assistant_with_names_are_no_team(one):
    trajectory = one([said("user", "Go.", name="Ana"), said("assistant", "Gone.", name="Bot")], task_id="t")
    assert (len(trajectory.steps), trajectory.origin.fidelity) == (1, "exact")


@pytest.mark.parametrize("task_id", ["HumanEval/0", "[data]roaming_off|abroad[PERSONA:Hard]", "задача 7"])
def test_a_task_id_may_be_any_text(one, task_id):
    assert one(writers.openai_chat(TALK) | {"task_id": task_id}).task_id == task_id


def test_tau2_has_its_policy_and_greeting_in_the_prompt_and_its_model_above_all_simulations(imported, tmp_path):
    info = {"agent_info": {"llm": "m", "llm_args": {"temperature": 0}}, "environment_info": {"policy": "Be kind."}}
    messages = [said("assistant", "Hello!"), said("user", "Help."), said("assistant", "No."), said("user", "Bye.")]
    simulation = {"task_id": "t", "messages": messages, "reward_info": {"reward": 0}}
    endings = [simulation | {"termination_reason": why} for why in ("too_many_errors", "infrastructure_error")]
    (own, faulted), _, agents = imported(save(tmp_path / "a.json", json.dumps({"info": info, "simulations": endings})))
    assert [message.content for message in own.messages] == ["Be kind.", "Hello!", "Help."]
    assert (results(own), own.instruction, agents["m"].settings["temperature"]) == ([[]], "Help.", 0)
    assert own.failed and faulted.verdict is None
