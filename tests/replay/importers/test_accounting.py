"""Nothing of a log is lost in silence: no text, and no episode."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replay.importers.accounting import unplaced
from replay.importers.detect import read_file
from replay.importers.trajectories import import_paths, to_trajectory
from replay.importers.transcript import Skipped
from replay.records import Message
from replay.store.run import read_run
from tests.replay.importers.shape_writers import CHATS, TRACES, bedrock
from tests.replay.importers.writers import (
    WITH_CALLS,
    WITHOUT_CALLS,
    Reply,
    Talk,
    lines,
    openai_call,
    openai_chat,
    said,
    save,
)

FORMATS = (
    WITH_CALLS
    | WITHOUT_CALLS
    | CHATS
    | TRACES
    | {"plain chat": lambda talk: WITHOUT_CALLS["mini-swe-agent 1"](talk)["messages"]}
)
TALK = Talk(
    "Mark0",
    "Mark1",
    [Reply("Mark2", "Mark3", [("Mark4", "Mark5"), ("Mark6", "Mark7")]), Reply("Mark8", user="Mark9"), Reply("MarkA")],
)
MARK = re.compile(r"Mark\w")
NAMING = ("role", "from", "type", "part_kind", "source")
HOLDING = (
    "content",
    "text",
    "value",
    "parts",
    "tool_calls",
    "thinking",
    "reasoning_content",
    "toolUse",
    "functionCall",
)


def places(value):
    """The keys that name or hold a piece of the conversation."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        is_attribute = isinstance(value, dict) and "key" in value
        if key in (["key"] if is_attribute else (*NAMING, *HOLDING)) and MARK.search(json.dumps(value)):
            yield value, key
        yield from places(inner)


def read(path):
    """All that was kept, and all that was said of the rest."""
    kept, told = "", set()
    for part in read_file(path):
        if isinstance(part, Skipped) or not part.turns:
            return "", {"refused"}
        part.task_id = "t"
        trajectory = to_trajectory(part)
        kept += trajectory.model_dump_json()
        told |= {*(trajectory.origin.reason or "").split("; ")} - {""}
    return kept, told


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=20, derandomize=True)
@given(st.lists(st.integers(0, 10**6), min_size=1, max_size=3), st.sampled_from(["hologram", "Zed", "x-9"]))
def test_unknown_parts_and_roles_are_kept_or_named(tmp_path_factory, name, positions, unknown):
    log, path = FORMATS[name](TALK), tmp_path_factory.getbasetemp() / "log.json"
    log = [*map(json.loads, log.splitlines())] if isinstance(log, str) else json.loads(json.dumps(log))
    whole, told_anyway = read(save(path, log))
    found = list(places(log))
    for place, key in (found[position % len(found)] for position in positions if found):
        if key == "key":
            place[key] = f"{place[key].rpartition('.')[0]}.{unknown}"
        elif key in NAMING:
            place[key] = unknown
        elif key in place:
            place[unknown] = place.pop(key)
    kept, told = read(save(path, log))
    assert set(MARK.findall(kept)) == set(MARK.findall(whole)) != set() or told - told_anyway


def test_a_text_that_the_log_has_twice_must_be_kept_twice():
    logged, kept = [said("user", "Yes."), said("user", "", aside="Yes.")], [Message(role="user", content="Yes.")]
    assert unplaced(logged, kept, []) == ["its aside content cannot be read"] and unplaced(logged, kept * 2, []) == []


def test_escapes_and_bookkeeping_are_no_loss(one):
    odd = 'C:\\new\n\x1b[0mtab\t"é" \\u00e9 😀'
    log = openai_chat(Talk(odd, odd, [Reply(odd, odd, [(odd, {"out": odd})]), Reply("Done.")]))
    log["messages"][2] |= {"timestamp": "noon", "finish_reason": "stop", "usage": {"tier": "free"}, "messageId": "x"}
    assert one(log).origin.fidelity == "exact"


@pytest.mark.parametrize("key", ["response", "completion"])
def test_a_last_reply_may_be_plain_text_beside_the_messages(one, key):
    log = openai_chat(Talk("S", "T", [Reply("Look.", calls=[("ls", "a")])]))
    trajectory = one(log | {key: "Only a."})
    assert ([step.reply for step in trajectory.steps], trajectory.origin.fidelity) == (["Look.", "Only a."], "exact")
    assert len(one(log | {key: "Look."}).steps) == 1


@pytest.mark.parametrize(
    "beside",
    [
        {"response": "Unheard."},
        {"response": {"text": "Unheard."}},
        {"finalAnswer": "42"},
        {"hologram": "Nobody has heard this."},
        {"tool_calls": [openai_call("x", "unheard")]},
        {"intermediate_steps": [{"observation": "Unheard."}]},
        {"later": [said("user", "Unheard.")]},
        {"retry": json.dumps({"messages": [said("user", "Unheard.")]})},
    ],
)
@pytest.mark.parametrize("write", [openai_chat, WITH_CALLS["ATIF"], WITH_CALLS["mini-swe-agent 2"]])
def test_what_was_said_beside_the_messages_is_named(one, write, beside):
    reason = one(write(TALK) | beside, task_id="t").origin.reason
    assert f"its {next(iter(beside))} content cannot be read" in reason


def test_a_records_labels_grading_and_repeats_are_no_loss(one):
    beside = {"domain": "customer support", "expected_answer": "It is two.", "info": {"goal": "Not for the agent."}}
    assert one(openai_chat(TALK) | beside | {"final_answer": "MarkA", "question": "Mark1"}).origin.fidelity == "exact"


@pytest.mark.parametrize(
    ("fields", "result", "named"),
    [({"output": 3}, "3", None), ({"payload": 3}, "", "its result content cannot be read")],
)
def test_a_result_that_is_no_text_is_kept_or_named(one, fields, result, named):
    messages = [said("user", "Go."), said("assistant", None, tool_calls=[openai_call("a", "ls")])]
    trajectory = one([*messages, {"role": "tool", "tool_call_id": "a"} | fields], task_id="t")
    assert (trajectory.steps[0].output, trajectory.origin.reason) == (result, named)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tool_choice": "auto"}, None),
        ({"tool_choice": "required"}, "a branch is not sent its tool_choice"),
        ({"request": {"response_format": {"type": "json_object"}}}, "a branch is not sent its response_format"),
        ({"request": {"documents": [{"text": "Unheard."}]}}, "its documents content cannot be read"),
    ],
)
def test_what_else_a_request_asked_for_is_named(one, fields, named):
    assert one(openai_chat(TALK) | fields).origin.reason == named


def test_a_users_own_call_is_named(one):
    log = openai_chat(TALK)
    log["messages"].insert(2, said("user", None, tool_calls=[openai_call("u", "ls")]))
    assert "user's own calls" in one(log).origin.reason


def test_only_identical_entries_are_repeats(tmp_path):
    log = openai_chat(TALK)
    other_result = json.loads(json.dumps(log).replace("Mark5", "Other"))
    trials = [log, log | {"reward": 1}, other_result, log | {"trial": 1}, log | {"run": "b"}]
    path = save(tmp_path / "a.jsonl", lines([*trials, dict(reversed(log.items()))]))
    first = import_paths([path], tmp_path / "run")
    assert (first.added, first.known, first.verdicts) == (5, 1, {"failed": 4, "passed": 1})
    assert import_paths([save(tmp_path / "b.json", trials[::-1])], tmp_path / "run").added == 0


def as_older(run, **changes):
    """As a release stored it that kept no entry, and read the log as `changes` say."""
    (stored,) = map(json.loads, (run / "trajectories.jsonl").read_text().splitlines())
    del stored["origin"]["entry"]
    save(run / "trajectories.jsonl", lines([stored | {"id": "t-00000000"} | changes]))


def test_an_older_import_gains_only_the_trials_that_it_lost(tmp_path):
    trials = [openai_chat(TALK) | {"reward": reward} for reward in (0, 1, 0)]
    import_paths([save(tmp_path / "a.json", trials[0])], run := tmp_path / "run")
    as_older(run)
    path = save(tmp_path / "moved.json", [trials[1], trials[0], trials[2] | {"trial": 2}])
    assert [import_paths([path], run).added for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("task_id", ["t", "unknown"])
def test_an_older_import_that_read_its_log_less_well_is_not_doubled(tmp_path, task_id):
    import_paths([path := save(tmp_path / "a.json", bedrock(TALK) | {"task_id": "t"})], run := tmp_path / "run")
    as_older(run, task_id=task_id, tools=[], steps=[{"reply": "Mark2", "code": "", "output": ""}])
    for _ in range(2):
        import_paths([path], run)
        with read_run(run) as stored:
            assert [(t.task_id, len(t.steps[0].calls)) for t in stored.trajectories] == [("t", 2)]


def test_another_episode_in_a_file_of_the_same_name_is_added_to_an_older_import(tmp_path):
    import_paths([save(tmp_path / "a.json", openai_chat(TALK))], run := tmp_path / "run")
    as_older(run)
    assert import_paths([save(tmp_path / "a.json", openai_chat(Talk("S", "T", [Reply("Other.")])))], run).added == 1
