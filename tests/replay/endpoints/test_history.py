"""What goes back to a server, and what changes when it refuses that."""

import json
import re

import pytest

from benchmarks.rig import Raw, completion
from replay.actions.conversation import exchange, with_reasoning_for_any_server
from replay.actions.formats import begin_step
from replay.actions.tool_calls import tool_step
from replay.branching.scheduling import together
from replay.errors import Fatal
from replay.protocols import Request
from replay.records import Call, Message
from replay.settings.schema import ActorSettings
from tests.replay.endpoints.test_dialects import endpoint
from tests.replay.endpoints.test_providers import CALLS, WITH_TOOLS, error

PARTS = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, {"type": "text", "text": "Go"}]


def turn(*ids, name="refund", arguments=None, signature=None, **echo):
    extra = {"extra_content": signature} if signature else {}
    calls = [Call(id=own, name=name, arguments=arguments or {}, result=own, echo=extra) for own in ids]
    return exchange(tool_step("", calls, echo=echo), ActorSettings())


def asked(*turns):
    messages = [Message(role="user", content="Go."), *(message for own in turns for message in own)]
    return Request(messages, 0, 99, tools=WITH_TOOLS.tools)


def replies(request):
    return [message for message in request["messages"] if message["role"] == "assistant"]


def calls(request):
    return [call for message in replies(request) for call in message.get("tool_calls", ())]


@pytest.mark.parametrize("keep_thinking", [False, True])
@pytest.mark.parametrize("made", [{}, {"tool_calls": CALLS}], ids=["an answer", "a call"])
@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm"},
        {"reasoning_content": "Hm"},
        {"reasoning_content": ""},
        {"reasoning": "Hm", "reasoning_details": [{"data": "x"}]},
        {"extra_content": {"google": {"thought_signature": "x"}}},
        {"content": PARTS},
    ],
)
async def test_a_reply_goes_back_as_it_came(fields, made, keep_thinking):
    message = {"role": "assistant", "content": "Go", **fields, **made}
    settings = ActorSettings(action_format="tools", keep_thinking=keep_thinking)
    async with endpoint(lambda _: completion(**message)) as (client, seen, _):
        step = begin_step(asked(), await client.reply(asked()), 0, settings)
        await client.reply(asked(exchange(step, settings)))
    assert replies(seen[1]) == [message]


async def test_half_a_character_in_reasoning_can_be_stored():
    async with endpoint(lambda _: completion("Go", reasoning="Hm \ud83d")) as (client, _, _):
        assert (await client.reply(asked())).echo == {"reasoning": "Hm \\ud83d"}


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (["reasoning_content"], "'messages.1' : property '{}' is unsupported"),
        (["reasoning"], "Extra inputs are not permitted, field: 'messages[1].{}'"),
        (["reasoning", "reasoning_content"], "extra_forbidden body messages assistant {}"),
    ],
)
async def test_a_logs_reasoning_goes_back_under_each_name_that_is_taken(refused, words):
    def answer(request):
        return next((error(400, message=words.format(own)) for own in refused if own in replies(request)[0]), "Hi")

    request = asked(map(with_reasoning_for_any_server, turn("a", reasoning="Hm")))
    async with endpoint(answer) as (client, seen, _):
        await together(client.reply(request) for _ in range(3))
        seen.clear()
        await client.reply(request)
    (sent,) = seen
    assert {key for key, value in replies(sent)[0].items() if value == "Hm"} == {"reasoning", "reasoning_content"} - {
        *refused
    }


async def test_a_server_that_demands_reasoning_gets_some_for_every_reply():
    def answer(request):
        demand = error(400, message="The `reasoning_content` in the thinking mode must be passed back to the API.")
        return "Hi" if all(own.get("reasoning_content") for own in replies(request)) else demand

    async with endpoint(answer) as (client, seen, _):
        await client.reply(asked(turn("a", reasoning="Hm"), turn("b"), turn("c", reasoning_content="So")))
    assert [own["reasoning_content"] for own in replies(seen[-1])] == ["Hm", " ", "So"]


@pytest.mark.parametrize(("name", "requests"), [("gemini-3-pro", 1), ("behind-a-proxy", 2)])
async def test_gemini_gets_its_placeholder_for_a_call_that_it_did_not_sign(name, requests):
    def answer(request):
        signed = all("extra_content" in own["tool_calls"][0] for own in replies(request))
        return "Hi" if signed else Raw(400, '[{"error": {"message": "Function call is missing a thought_signature"}}]')

    own = {"google": {"thought_signature": "its own"}}
    async with endpoint(answer, name=name) as (client, seen, _):
        await client.reply(asked(turn("a", "b"), turn("c", signature=own)))
    placeholder = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    assert [call.get("extra_content") for call in calls(seen[-1])] == [placeholder, None, own]
    assert len(seen) == requests


KIMI = "functions.refund:0"


@pytest.mark.parametrize(
    ("refuses", "words", "form"),
    [
        (lambda ids: False, "", KIMI),
        (lambda ids: len(set(ids)) < len(ids), "No such request is possible.", r"functions\.refund:\d"),
        (lambda ids: ":" in ids[0], f"Tool call id was {KIMI} but must be a-z, A-Z, 0-9", "[a-z0-9]{9}"),
        (lambda ids: ":" in ids[0], "messages.1.content.0.tool_use.id: String should match pattern", "[a-z0-9]{9}"),
    ],
)
async def test_ids_change_only_for_a_server_that_refuses_them(refuses, words, form):
    def answer(request):
        return error(400, message=words) if refuses([call["id"] for call in calls(request)]) else "Hi"

    async with endpoint(answer) as (client, seen, _):
        await client.reply(asked(turn(KIMI), turn(KIMI)))
    ids = [call["id"] for call in calls(seen[-1])]
    assert all(re.fullmatch(form, own) for own in ids) and len(set(ids)) == 1 + bool(words)
    assert [own["tool_call_id"] for own in seen[-1]["messages"] if own["role"] == "tool"] == ids


async def test_a_refusal_that_no_wording_mends_ends_and_costs_no_reasoning():
    refusal = error(400, message="top_k is not supported for reasoning models")
    async with endpoint(lambda _: refusal) as (client, seen, _):
        with pytest.raises(Fatal, match="top_k"):
            await client.reply(asked(turn("a", reasoning="Hm"), turn("a", arguments="{")))
    assert len(seen) == 3 and all("Hm" in json.dumps(request) for request in seen)
