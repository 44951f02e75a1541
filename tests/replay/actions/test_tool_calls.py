import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.rig import Raw, completion, serve_chat
from replay.actions.conversation import exchange
from replay.actions.formats import as_sent, begin_step
from replay.actions.text_calls import with_calls_read
from replay.actions.tool_calls import read_arguments, tool_step, with_ids
from replay.endpoints.client import Endpoint
from replay.files import digest
from replay.protocols import Reply, Request
from replay.records import Call, Message
from replay.settings.schema import ActorSettings

PROPERTIES = {"n": {"type": "integer"}, "s": {"type": "string"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": PROPERTIES}}}]
ASKED = Message(role="user", content="Go.")


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ('<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>', [("f", {"n": 1})]),
        ('<tool_call>[{"name": "f", "arguments": "{}"}, {"name": "g"}]', [("f", {}), ("g", {})]),
        (
            "<tool_call>\n<function=f>\n<parameter=n>\n7\n</parameter>\n<parameter=s>\n7\n</parameter>\n</function>\n</tool_call>",
            [("f", {"n": 7, "s": "7"})],
        ),
        ('<tool_call>{"name": "f", "argu', [("", '{"name": "f", "argu')]),
        ('<think>\n<tool_call>{"name": "f"}</tool_call>\n</think>\nNo.', []),
        ('<think>\nPerhaps <tool_call>{"name": "f"}</tool_call>, or', []),
        ('<think>\nSo: <tool_call>{"name": "f"}</tool_call>', [("f", {})]),
        ("<tool_call>[]</tool_call>", []),
    ],
)
def test_calls_in_text(text, calls):
    assert [(own.name, own.arguments) for own in with_calls_read(Reply(text, 1), TOOLS).calls] == calls


@pytest.mark.parametrize(
    "text", ["[1]", "{'n': 1}", '{"n": NaN}', '{"s": "\\ud800"}', '{"n": ' + "[" * 99 + "]" * 99 + "}"]
)
def test_arguments_that_a_record_cannot_hold_stay_as_written(text):
    assert read_arguments(text) == text


def ids_of(given, earlier):
    return [own.id for own in with_ids([Call(id=name, name="f", arguments={}) for name in given], 3, earlier)]


def test_ids_that_are_empty_or_repeat_within_a_turn_are_replaced():
    ids = ids_of(["a", "", "a", "b"], ["b"])
    assert (ids[0], ids[3]) == ("a", "b") and len({*ids, ""}) == 5


def test_a_new_id_is_like_the_models_own():
    own = "functions.f:0"
    assert ids_of([own, own, ""], [own]) == [own, "functions.f:2", "functions.f:3"]


@given(st.lists(st.dictionaries(st.text("ab"), st.integers(-9, 9) | st.text('a"\\\n é')), min_size=1, max_size=3))
def test_calls_survive_being_written_as_text(arguments):
    settings = ActorSettings(action_format="text")
    step = tool_step("", with_ids([Call(name="f", arguments=own, result="ok") for own in arguments], 0))
    request = Request([ASKED, *exchange(step, settings)], 0, 9, tools=TOOLS)
    sent = as_sent(request, settings)
    assert [message.role for message in sent.messages] == ["system", "user", "assistant", "user"] and not sent.tools
    assert sent.messages[3].content.count("ok") == len(arguments) and '"name": "f"' in sent.messages[0].content
    again = begin_step(request, Reply(sent.messages[2].content, 1), 1, settings)
    assert [own.arguments for own in again.calls] == arguments


async def ask(answer, messages):
    with serve_chat(answer) as url:
        endpoint = Endpoint(ActorSettings(name="m", url=url))
        try:
            return await endpoint.reply(Request(messages, 0, 99, tools=TOOLS))
        finally:
            await endpoint.close()


async def test_an_endpoint_gets_tools_and_its_own_calls_back():
    made = {
        "id": "c1",
        "type": "function",
        "function": {"name": "f", "arguments": '{"n": 1}'},
        "extra_content": {"s": 1},
    }
    requests, settings = [], ActorSettings(action_format="tools")

    def answer(request):
        requests.append(request)
        return (
            completion(None, "tool_calls", tool_calls=[made], reasoning_details=["signed"])
            if len(requests) == 1
            else completion("")
        )

    step = begin_step(Request([ASKED], 0, 9), await ask(answer, [ASKED]), 0, settings)
    assert (await ask(answer, [ASKED, *exchange(step, settings)])).text == ""
    assert requests[1]["tools"] == TOOLS and requests[1]["messages"][1:] == [
        {"role": "assistant", "content": None, "tool_calls": [made], "reasoning_details": ["signed"]},
        {"role": "tool", "content": "", "tool_call_id": "c1"},
    ]


async def test_a_server_that_refuses_a_malformed_call_in_the_history_does_not_end_the_episode():
    seen = []

    def answer(request):
        seen.append(request["messages"][1]["tool_calls"][0]["function"]["arguments"])
        return Raw(400, "Expecting value") if seen[-1] == "{n" else "Sorry."

    step = tool_step("", [Call(id="c", name="f", arguments="{n", result="Error")])
    assert (await ask(answer, [ASKED, *exchange(step, ActorSettings())])).text == "Sorry."
    assert seen == ["{n", json.dumps({"malformed": "{n"})]


def test_a_call_with_a_huge_integer_can_be_hashed():
    one, other = (Call(name="f", arguments={"n": 10**30 + last}).model_dump(mode="json") for last in (0, 1))
    assert digest(one) != digest(other)
