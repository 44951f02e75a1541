"""Whether a chat endpoint can play in a world with tools."""

from collections.abc import AsyncIterator

from curator.doctor.findings import TROUBLE, Finding
from replay.actions.conversation import exchange, with_hint
from replay.actions.malformed import holds_call
from replay.actions.tool_calls import tool_step, with_ids
from replay.endpoints.dialects import HintRefused
from replay.protocols import Actor, Request
from replay.records import Call, HintPlace, Message, Tool
from replay.settings.schema import ActorSettings

_TOKENS = 512
_ASKED = [Message(role="user", content="Use the tool to look up order 7.")]
_SCHEMA: Tool = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
_TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": "look_up", "description": "Look up an order.", "parameters": _SCHEMA}}
]
_TURN_ON = "Turn on its tool parser (vLLM: --enable-auto-tool-choice), or give --set actor.action_format=text."


async def examine_tools(chat: Actor, settings: ActorSettings) -> AsyncIterator[Finding]:
    """Asks for a call, sends its result, and then sends that with a hint, as a HINT branch does."""
    try:
        reply = await chat.reply(Request(_ASKED, 1, _TOKENS, tools=_TOOLS))
        made = reply.calls if reply else ()
        # The model's own call, since some providers want their signature on it back.
        calls = with_ids(made or [Call(name="look_up", arguments={"order": 7})], 0)
        answered = [call.model_copy(update={"result": "shipped"}) for call in calls]
        history = [*_ASKED, *exchange(tool_step("", answered, echo=reply.echo if reply else {}), settings)]
        await chat.reply(Request(history, 1, _TOKENS, tools=_TOOLS))
    except TROUBLE as error:
        yield Finding("tools", "failed", str(error), _TURN_ON)
        return
    if any(call.name for call in made):
        yield Finding("tools", "ok", "The server takes tools, and the model called one")
    elif made:
        yield Finding("tools", "warning", "The server takes tools, but could not parse the model's call", _TURN_ON)
    elif reply and holds_call(reply.text, _TOOLS):
        yield Finding("tools", "failed", "The model wrote a call, and the server passed it on as text", _TURN_ON)
    else:
        yield Finding("tools", "warning", "The server takes tools, but the model did not call one", _TURN_ON)

    try:
        place = await _place_taken(chat, history, settings.hint_place)
    except TROUBLE as error:
        yield Finding("hints", "failed", f"The server refuses a hint: {error}", "Run the doctor again.")
    else:
        where = "a user message straight after a tool result" if place == "user" else "a hint within a tool result"
        yield Finding("hints", "ok", f"The server takes {where}")


async def _place_taken(chat: Actor, history: list[Message], place: HintPlace) -> HintPlace:
    try:
        await chat.reply(Request(with_hint(history, "Answer briefly.", place), 1, _TOKENS, tools=_TOOLS))
    except HintRefused:
        return await _place_taken(chat, history, "result")
    return place
