"""A reply that the model never wrote, and a conversation that it never read whole, are the server's faults."""

import json
from os.path import commonprefix

import pytest

from benchmarks.rig import Raw, serve_chat
from replay.endpoints.client import Endpoint
from replay.errors import Fault
from replay.protocols import Request
from replay.records import Function, Message, ToolCall
from replay.settings.schema import ModelSettings

TOOLS = [{"type": "function", "function": {"name": "read"}}]
PAGE = "The quick brown fox jumps over the lazy dog again. " * 8
THOUGHT = "Let me think about what comes next here. " * 30


def answer(content="Hi", end="stop", **usage):
    choices = [{"message": {"content": content}, "finish_reason": end}]
    return Raw(200, json.dumps({"choices": choices} | ({"usage": usage} if usage else {})))


async def converse(server, turns, *, page=PAGE, thinks=False):
    """Each turn is a call and its result. After every second one, the user speaks."""
    messages, reply = [Message(role="system", content=PAGE), Message(role="user", content=PAGE)], None
    with serve_chat(server) as url:
        endpoint = Endpoint(ModelSettings(name="m", url=url, retry_seconds=0))
        try:
            for turn in range(turns):
                reply = await endpoint.reply(Request(tuple(messages), 0, 99, reply, TOOLS))
                call = ToolCall(id=str(turn), function=Function(name="read", arguments="{}"))
                echo = {"reasoning_content": THOUGHT} if thinks else {}
                messages.append(Message(role="assistant", content="", tool_calls=[call], echo=echo))
                messages.append(Message(role="tool", content=f"{turn} {page}", tool_call_id=call.id))
                if turn % 2:
                    messages.append(Message(role="user", content="Go on."))
        finally:
            await endpoint.close()
    return reply


@pytest.mark.parametrize("end", ["stop", "length", "tool_calls", "content_filter", None])
@pytest.mark.parametrize("content", [None, "", []])
async def test_a_reply_with_no_token_is_a_fault(content, end):
    with pytest.raises(Fault, match="wrote no token"):
        await converse(lambda _: answer(content, end, prompt_tokens=90, completion_tokens=0, total_tokens=90), 1)


@pytest.mark.parametrize(
    "replies",
    [
        [answer(None, completion_tokens=1)],
        [answer(None)],
        [answer(None, prompt_tokens=90, completion_tokens=0, total_tokens=120)],
        [answer(None, "malformed_function_call", completion_tokens=0)],
        [answer("Hi", completion_tokens=0), answer(None, completion_tokens=0)],
    ],
    ids=["an end token", "no usage", "hidden thinking", "a garbled call", "a server that never counts"],
)
async def test_a_silent_turn_of_the_models_is_its_own(replies):
    left = iter(replies)
    assert (await converse(lambda _: next(left), len(replies))).text == ""


def prompt(messages):
    """As Qwen's template has it, with no reasoning before the last user message."""
    asked = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)
    thoughts = [message.get("reasoning_content", "") if n > asked else "" for n, message in enumerate(messages)]
    return "".join(f"<{m['role']}>{thought}{m['content'] or ''}" for m, thought in zip(messages, thoughts, strict=True))


def tokens(request):
    return len(prompt(request["messages"])) // 4


def dropping_messages(request):
    system, *others = request["messages"]
    while len(others) > 1 and len(prompt([system, *others])) > 2000:
        others.pop(0)
    return len(prompt([system, *others])) // 4


@pytest.mark.parametrize(
    ("count", "turns", "options"),
    [
        (lambda request: min(tokens(request), 500), 5, {}),
        (lambda request: min(tokens(request), 500), 4, {"thinks": True}),
        (lambda request: min(tokens(request), 150), 2, {}),
        (lambda request: min(tokens(request), 215), 4, {"page": ""}),
        (lambda request: min(tokens(request), 2048), 2, {"page": PAGE * 20}),
        (dropping_messages, 4, {}),
    ],
    ids=["at a limit", "with reasoning", "from the start", "short results", "in the last step", "whole messages"],
)
async def test_a_conversation_that_the_server_cut_is_a_fault(count, turns, options):
    with pytest.raises(Fault, match="cut the conversation"):
        await converse(lambda request: answer(prompt_tokens=count(request)), turns, **options)


async def test_a_cut_that_leaves_very_little_is_a_fault():
    def count(request):
        kept = list(request["messages"])
        while len(kept) > 1 and len(prompt(kept)) > 860:
            del kept[:2]
        return len(prompt(kept)) // 4

    with pytest.raises(Fault, match="cut the conversation"):
        await converse(lambda request: answer(prompt_tokens=count(request)), 2, page=PAGE[:100])


def caching(field):
    """It leaves what it has cached out of `prompt_tokens`, and gives that as `field`."""
    seen = [""]

    def usage(request):
        text = prompt(request["messages"])
        cached = max(len(commonprefix([text, before])) for before in seen) // 4
        seen.append(text)
        return {"prompt_tokens": max(tokens(request) - cached, 1)} | field(cached)

    return usage


HONEST = {
    "exact": lambda: lambda request: {"prompt_tokens": tokens(request)},
    "by words": lambda: lambda request: {"prompt_tokens": len(prompt(request["messages"]).split())},
    "no usage": lambda: lambda _: {},
    "a fixed count": lambda: lambda _: {"prompt_tokens": 2048},
    "by messages": lambda: lambda request: {"prompt_tokens": 200 + len(request["messages"])},
    "the last message": lambda: lambda request: {"prompt_tokens": len(request["messages"][-1]["content"].split())},
    "cached tokens apart": lambda: caching(lambda cached: {"cache_read_input_tokens": cached}),
    "cached tokens in the details": lambda: caching(lambda n: {"prompt_tokens_details": {"cached_tokens": n}}),
    "a silent cache": lambda: caching(lambda _: {}),
}


@pytest.mark.parametrize("options", [{}, {"thinks": True}, {"page": "-" * 2000}], ids=["plain", "thinking", "rules"])
@pytest.mark.parametrize("server", HONEST)
async def test_an_honest_server_is_not_accused(server, options):
    usage, asked = HONEST[server](), []
    assert (await converse(lambda request: asked.append(1) or answer(**usage(request)), 6, **options)).text == "Hi"
    if server in ("exact", "no usage"):
        assert len(asked) == 6
