"""Calls in Qwen's elements, with the liberties that models take."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay.actions.bare_values import typed
from replay.actions.conversation import exchange
from replay.actions.formats import as_sent, begin_step
from replay.actions.text_calls import with_calls_read
from replay.protocols import Reply, Request
from replay.settings.schema import ActorSettings
from tests.replay.actions.test_tool_calls import ASKED, TOOLS

N, S = "<parameter=n>\n7\n</parameter>\n", "<parameter=s>\nx\n</parameter>\n"
BARE = f"<function=f>\n{N}</function>"
WHOLE = f"<tool_call>\n{BARE}\n</tool_call>"
SEVEN, BOTH = ("f", {"n": 7}), ("f", {"n": 7, "s": "x"})


def read(text, **fields):
    reply = with_calls_read(Reply(text, 1, **fields), TOOLS)
    return reply.text, [(call.name, call.arguments) if call.name else None for call in reply.calls]


@pytest.mark.parametrize(
    ("text", "around", "calls"),
    [
        (f"Now.\n{BARE}", "Now.", [SEVEN]),
        (f"{BARE}\n</tool_call>\nSo.", "So.", [SEVEN]),
        (f"<tool_call>\n{BARE}\n{BARE}\n</tool_call>", "", [SEVEN, SEVEN]),
        (f"<tool_call>\n{BARE}\n{WHOLE}", "", [SEVEN, SEVEN]),
        (f"<tool_call>\n<function=f>\n{N}</tool_call>", "", [SEVEN]),
        (f"<tool_call>\n<function=f>\n{N}</tool_call>\n{WHOLE}", "", [SEVEN, SEVEN]),
        (f"<tool_call>\n<function=f>\n{N}", "", [SEVEN]),
        (f"<function=f>\n<parameter=n>\n7\n{S}</function>", "", [BOTH]),
        (f"<function=f>\n{N}<parameter=s>\nx\n</function>", "", [BOTH]),
        ("<function= f>< parameter = n>7</ parameter ></function>", "", [SEVEN]),
        ("<function=f><parameter=s></tool_call>\n\n</parameter></function>", "", [("f", {"s": "</tool_call>\n"})]),
        ("<tool_call><function=f</tool_call>", "", [("f", {})]),
        ('<function=f>{"n": 7}</function>', "", [SEVEN]),
        (
            '<tool_call>{"name": "f", "arguments": {"s": "<function=g>"}}</tool_call>',
            "",
            [("f", {"s": "<function=g>"})],
        ),
        ("<tool_call>\n<function=f>\n<parameter=s>\nrm -rf /tm", "", [None]),
        (f"<think>\nHm.\n{WHOLE}", "<think>\nHm.\n</think>", [SEVEN]),
        (f"<think>Hm. <tool_call>{BARE}\n</think>", "<think>Hm. \n</think>", [SEVEN]),
        (f"Hm.\n{WHOLE}\n</think>\n\nDone.", "Hm.\n\n</think>\n\nDone.", [SEVEN]),
        (f"<think>{BARE}</think>No.", f"<think>{BARE}</think>No.", []),
        ("<think>I use <tool_call> tags.</think>No.", "<think>I use <tool_call> tags.</think>No.", []),
    ],
)
def test_a_call_is_read_wherever_it_stands(text, around, calls):
    assert read(text) == (around, calls)


@pytest.mark.parametrize(
    ("text", "calls"),
    [(f"<think>{WHOLE}", []), (f"<think>{WHOLE}</think>\n\n", []), (f"{WHOLE}<function=f>{N}", [SEVEN, None])],
)
def test_what_was_cut_off_is_not_run(text, calls):
    assert read(text, cut_off=True)[1] == calls


def test_a_call_in_thinking_stays_in_a_history_without_thinking():
    settings = ActorSettings(action_format="text")
    step = begin_step(Request([ASKED], 0, 9, tools=TOOLS), Reply(f"<think>Hm. {WHOLE}</think>", 1), 0, settings)
    said = as_sent(Request([ASKED, *exchange(step, settings)], 0, 9, tools=TOOLS), settings).messages[2].content
    assert read(said) == ("", [SEVEN])


PIECES = ["<tool_call>", "</tool_call>", "<function=", "f", ">", "</function>", N, "<parameter=", "<think>", "</think>"]


@given(st.lists(st.sampled_from([*PIECES, "\n", "{", "\ud800"]), max_size=12).map("".join))
def test_a_whole_call_is_read_whatever_follows_it(rest):
    assert read(WHOLE + rest.replace("</think>", ""))[1][0] == SEVEN


def optional(kind):
    return {"anyOf": [{"type": kind}, {"type": "null"}]}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (optional("string"), "null", None),
        (optional("string"), "None", None),
        (optional("string"), "7", "7"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "string"}, "None", "None"),
        ({"$ref": "#/$defs/Floor"}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/Floor"}, {"type": "null"}]}, "2", "2"),
        ({"allOf": [{"$ref": "#/$defs/Tree"}]}, "{'leaf': True}", {"leaf": True}),
        ({"enum": [1, 2]}, "1", 1),
        ({"const": "1"}, "1", "1"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[1e999]", "[1e999]"),
        ({"type": ["array", "string"]}, '["a"]', ["a"]),
        ({"type": ["array", "string"]}, "7", "7"),
        ({"type": ["integer", "string"]}, "7", 7),
        ({"type": "number"}, "3.0", 3),
        ({"type": "float"}, ".5", 0.5),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "0", False),
        ({}, "7", "7"),
    ],
)
def test_a_bare_value_gets_the_type_of_its_schema(schema, text, value):
    known = {"Floor": {"enum": ["1", "2"]}, "Tree": {"anyOf": [{"type": "object"}, {"$ref": "#/$defs/Tree"}]}}
    assert repr(typed(text, "x", {"properties": {"x": schema}, "$defs": known})) == repr(value)


def test_without_a_schema_a_value_is_what_it_looks_like():
    assert [typed(text, "x", None) for text in ("7", "[3]", "None", "atlas")] == [7, [3], None, "atlas"]
