"""One request and its response, as each provider's API has them."""

import pytest

from replay.importers.bodies import read_request, read_response
from tests.replay.importers import writers
from tests.replay.importers.writers import TOOL, Reply, Talk

TALK = Talk("Be brief.", "Count the files.", [Reply("Look.", "Hm.", [("ls", "a b")])])
ITEMS = writers.response_items(TALK)
BODIES = {
    "chat": (writers.openai_chat(TALK), {"choices": [{"message": writers.openai_messages(TALK)[2]}]}),
    "responses": ({"instructions": TALK.system, "input": ITEMS[1:], "tools": [TOOL]}, {"output": ITEMS[2:5]}),
    "anthropic": (writers.anthropic(TALK), writers.anthropic_messages(TALK)[1]),
}


@pytest.mark.parametrize("name", BODIES)
def test_every_api_gives_the_same_conversation(name):
    request, response = BODIES[name]
    asked, reply = read_request(request), read_response(response | {"usage": {"output_tokens": 7}})
    assert [message.role for message in asked.messages] == ["system", "user", "assistant", "tool"]
    assert (asked.messages[2].tool_calls[0].id, asked.messages[3].tool_call_id) == ("c0", "c0")
    assert (asked.tools, asked.doubts) == ([{"type": "function", "function": TOOL}], [])
    assert (reply.text, reply.tokens) == ("<think>Hm.</think>\n\nLook.", 7)
    assert [(call.id, call.arguments) for call in reply.calls] == [("c0", {"command": "ls"})]
