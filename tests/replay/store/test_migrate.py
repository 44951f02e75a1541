import json

import pytest

from curator.training.label_files import Example
from replay.records import Branch, Step
from replay.store.jsonl import read_records
from replay.store.migrate import as_hashed, comparable, hint_place_of, tokens_of, with_curator_url

ERROR = "Execution failed. Why"
BRANCH = {"verdict": None, "trajectory_id": "t", "identity": "i", "step_id": 0, "seed": 1, "hint": "Look."}


@pytest.mark.parametrize(
    ("stored", "failed"),
    [
        ({"output": ERROR}, True),
        ({"output": "ok"}, False),
        ({"output": ERROR, "failed": False}, False),
        ({"output": "ok", "failed": True}, True),
        ({"output": ERROR, "failed": False, "calls": []}, False),
        ({"output": ERROR, "failed": True, "calls": []}, True),
    ],
)
def test_a_step_with_no_failed_gets_it_from_its_output_and_hashes_as_it_was_stored(tmp_path, stored, failed):
    stored = {"reply": "", "code": "1/0", "tokens": 0, "prompt_tokens": 0, "wrote": False} | stored
    stored |= {"added": None, "saw": None}
    (path := tmp_path / "branches.jsonl").write_text(json.dumps(BRANCH | {"steps": [stored]}) + "\n")
    ((step,),) = (branch.steps for branch in read_records(path, Branch))
    assert step.model_dump()["failed"] is failed
    assert as_hashed([step.model_dump()]) == [stored]
    label = {"trajectory_id": "t", "task_id": "t", "task": "", "utility": 1, "confirmed_utility": 1}
    example = Example(**label, steps=[step], repair={"step_id": 0, "repair_hint": "Look."})
    assert json.loads(example.model_dump_json())["steps"] == [stored]


def test_a_step_of_today_says_whether_it_failed():
    assert Step(reply="", code="", output=ERROR).model_dump()["failed"] is False


def test_the_hints_place_moves_from_the_identity_to_the_branch():
    facts = {"actor.model": "m", "actor.hint_place": "result"}
    assert comparable(facts) == {"actor.model": "m"}
    unplaced, placed = Branch(**BRANCH, steps=[]), Branch(**BRANCH, steps=[], hint_place="user")
    assert [hint_place_of(unplaced, facts), hint_place_of(unplaced, {})] == ["result", "user"]
    assert hint_place_of(placed, facts) == "user"


@pytest.mark.parametrize(
    ("system", "url"),
    [
        ({"curator.model": "m"}, "http://last/v1"),
        ({"curator.model": "m", "curator.url": "http://own/v1"}, "http://own/v1"),
        ({"curator.model": "other"}, None),
    ],
)
def test_a_system_with_no_address_has_the_last_one_of_its_model(system, url):
    assert with_curator_url(system, {"curator": {"name": "m", "url": "http://last/v1"}}).get("curator.url") == url


def test_a_training_step_with_no_count_of_all_tokens_counts_those_that_were_trained_on():
    assert [tokens_of({"action_tokens": 3}), tokens_of({"action_tokens": 3, "tokens": 5})] == [3, 5]
