"""Errors that are the model's own doing."""

import json

import pytest

from benchmarks.rig import Raw, completion
from replay.errors import Fatal, Fault
from tests.replay.endpoints.test_dialects import endpoint
from tests.replay.endpoints.test_history import asked, turn
from tests.replay.endpoints.test_providers import WITH_TOOLS, choice, error

WRITTEN = 'refund{"why": "insufficient funds, past the context window"'
GROQ = {"message": "Failed to call a function.", "code": "tool_use_failed", "failed_generation": WRITTEN}
HISTORY = error(500, message="Failed to parse tool call arguments as JSON: parse error at line 1")


@pytest.mark.parametrize(
    ("answer", "written"),
    [
        (error(400, **GROQ), WRITTEN),
        (error(400, message="No words that we know.", failed_generation=WRITTEN), WRITTEN),
        (error(400, message=f"GroqException - {json.dumps({'error': GROQ})}. Group=m"), WRITTEN),
        (error(200, code=502, message="Provider error", metadata={"raw": json.dumps({"error": GROQ})}), WRITTEN),
        (error(500, message=f"error parsing tool call: raw='{WRITTEN}', err=unexpected end"), WRITTEN),
        (error(500, message=f"Failed to parse input at pos 9: {WRITTEN}", type="server_error"), WRITTEN),
        (error(500, message="The model produced output that does not match the expected peg-native format"), None),
        (Raw(500, '{"error": "XML syntax error on line 3: element <parameter> closed by </function>"}'), None),
        (error(400, code="tool_use_failed", message="Tool call validation failed: expected array"), None),
        (Raw(422, '{"error_type": "INVALID_TOOL_GENERATION"}'), None),
        (Raw(424, "Model produced invalid sequence as part of ToolUse."), None),
        (error(500, message="unexpected tokens remaining in message header"), None),
        (HISTORY, None),
        (completion(None, "function_call_filter: MALFORMED_FUNCTION_CALL"), None),
        (choice(message={}, finish_reason="error", native_finish_reason="MALFORMED_FUNCTION_CALL"), None),
        (completion(None, "tool_calls"), None),
    ],
)
async def test_a_garbled_call_is_the_models_reply_and_is_not_asked_for_again(answer, written):
    async with endpoint(lambda _: answer, retry_seconds=60) as (client, seen, _):
        reply = await client.reply(asked())
    (call,) = reply.calls
    assert len(seen) == 1 and not call.name and reply.tokens > 0
    assert call.arguments == written if written else call.arguments.startswith("[the server did not pass it on: ")


async def test_a_turn_that_reasoning_used_up_is_an_empty_reply_that_cost_it_all():
    spent = error(400, message="Could not finish the message because max_tokens or model output limit was reached.")
    async with endpoint(lambda _: spent) as (client, seen, _):
        reply = await client.reply(WITH_TOOLS)
    assert (reply.text, reply.calls, reply.tokens, len(seen)) == ("", (), WITH_TOOLS.max_tokens, 1)


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (error(500, message="llama runner process has terminated"), Fault),
        (error(500, message="Failed to parse tools: Missing tool type"), Fault),
        (error(429, **GROQ), Fault),
        (error(400, message="Failed to parse input JSON"), Fatal),
        (error(422, message="Field required", input={"text": "error parsing tool call", **GROQ}), Fatal),
    ],
)
async def test_other_errors_stay_the_servers(answer, kind):
    async with endpoint(lambda _: answer) as (client, _, _):
        with pytest.raises(kind) as raised:
            await client.reply(WITH_TOOLS)
    assert "credit" not in str(raised.value)


async def test_an_error_about_an_earlier_call_is_not_charged_to_this_reply():
    async with endpoint(lambda request: "Hi" if "malformed" in json.dumps(request) else HISTORY) as (client, _, _):
        assert (await client.reply(asked(turn("a", arguments="{7")))).text == "Hi"


async def test_an_earlier_malformed_call_earns_no_second_try():
    async with endpoint(lambda _: error(400, **GROQ)) as (client, seen, _):
        await client.reply(asked(turn("a", arguments="{7"), turn("b", name="", arguments="refund{")))
    (request,) = seen
    assert request["messages"][3]["tool_calls"][0]["function"]["name"], "no server takes a call without a name"
