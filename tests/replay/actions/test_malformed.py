import pytest

from replay.actions.malformed import CallCount, count_calls, holds_call
from replay.actions.tool_calls import tool_step
from replay.records import Call, Step

TOOLS = [{"type": "function", "function": {"name": "refund"}}]
TAGGED = '<tool_call>{"name": "refund", "arguments": {}}</tool_call>'


def test_malformed_calls_are_counted_among_all_that_were_attempted():
    sound = [Call(name="refund", arguments={"order": "x"}, failed=True), Call(name="offered_later", arguments={})]
    broken = [
        Call(name="", arguments="refund{7", failed=True),
        Call(name="refund", arguments="{7", failed=True),
        Call(name="refund<|channel|>", arguments={}, failed=True),
    ]
    steps = [tool_step("", sound), tool_step("", broken), tool_step(TAGGED, []), tool_step("Done.", [])]
    assert count_calls(steps, TOOLS) == CallCount(calls=6, malformed=4)
    assert count_calls([Step(reply=TAGGED, code="", output="")]).share is None


@pytest.mark.parametrize(
    ("reply", "holds"),
    [
        (f"I will.\n{TAGGED}", True),
        (f"<think>So: {TAGGED}</think>\n\n", True),
        ("<function=refund>\n</function>", True),
        ("[TOOL_CALLS]refund[ARGS]{}", True),
        ("<|tool_calls_section_begin|>", True),
        ('```json\n{"name": "refund", "parameters": {"order": 7}}\n```', True),
        ("[refund(order=7)]", True),
        (f"<think>Perhaps {TAGGED}? No.</think>\n\nIt cannot be refunded.", False),
        ('I called refund(7), and got {"name": "Ana", "arguments": 0}.', False),
    ],
)
def test_a_call_is_seen_in_a_replys_text(reply, holds):
    assert holds_call(reply, TOOLS) == holds
