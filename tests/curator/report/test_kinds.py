import json

import pytest

from curator.report import kinds, likeness
from curator.report.clues import NO_SYMPTOM
from curator.report.findings import Findings
from replay.actions.tool_calls import tool_step
from replay.records import Call, Step

WON, LOST = (1, 1, 1), (0, 0, 0)


@pytest.fixture
def report(invoke, sketch):
    return lambda: json.loads(invoke("report", sketch.save(), "--json", "--kinds").stdout)


def test_hints_in_other_words_are_one_kind_when_their_fixes_agree(sketch, report, invoke):
    pages = {"Read every page.": (1, 0, 0), "More results follow later.": WON, "Loop until nothing is left.": (1, 1, 0)}
    for n, (hint, scores) in enumerate(pages.items()):
        failure = sketch.failure(f"page{n}", ["login()", f"list_{n}()"])
        sketch.row(failure, hint, scores, LOST, [f"list_{n}(cursor)"])
    sketch.row(sketch.failure("page3", ["login()", "list_0()"]), "Read every page.", LOST, LOST)
    for n in range(2):
        sketch.row(sketch.failure(f"sort{n}", ["login()", "max(x)"]), "Take the lowest.", WON, LOST, ["min(x)"])
    sketch.row(sketch.failure("odd", ["login()", "sleep()"], task_id="page3"), "Wake up.", LOST, LOST)

    found = report()
    paging, sorting, unlike = found["kinds"]
    assert paging["trajectory_ids"] == ["page0", "page1", "page2", "page3"], "an unrepaired one joins by its hint"
    assert (paging["n"], paging["repaired"], paging["best_hint"]["text"]) == (4, 3, "More results follow later.")
    assert sorting["name"] == "Fixes add `min` and drop `max`; hints say “lowest, take”"
    assert (unlike["name"], unlike["trajectory_ids"], unlike["best_hint"]) == (kinds.UNLIKE, ["odd"], None)
    assert found["unrepaired"] == {"page3": ["odd", "page3"]}
    printed = invoke("report", sketch.folder).stdout
    assert sorting["name"] in printed and "Repaired by no system: 2 failures. By task: page3 (2)" in printed


def test_failures_with_no_hint_are_grouped_by_their_last_error(sketch, report):
    for key in ("a", "b"):
        crash = Step(reply="", code="x", output=f"Execution failed. Traceback:\nKeyError: '{key}'", failed=True)
        sketch.failure(f"key-{key}", [crash, "finish()"])
    sketch.failure("tool", [tool_step("", [Call(name="cd", arguments={}, result='{"error": "No such folder"}')])])
    sketch.failure("long", ["x"], ending="turns")
    sketch.failure("quiet", ["x"])
    assert {kind["name"]: kind["n"] for kind in report()["kinds"]} == {
        "KeyError: …": 2,
        "`cd` gives an error": 1,
        "The actor ran out of turns": 1,
        NO_SYMPTOM: 1,
    }


def test_a_run_too_large_to_link_whole_has_the_same_kinds(make_row, monkeypatch):
    hints = ["Read every page.", "Take the lowest.", "Answer briefly."]
    repairs = [{"step_id": 0, "repair_hint": hint} for hint in hints for _ in range(20)]
    rows = [make_row(f"s_{n:02}", WON, LOST, repair=repair) for n, repair in enumerate(repairs)]

    def grouped():
        return {kind.name: [failure.id for failure in kind.failures] for kind in Findings(rows).kinds}

    whole = grouped()
    monkeypatch.setattr(likeness, "_MOST_LINKED", 7)
    assert grouped() == whole and list(map(len, whole.values())) == [20, 20, 20]
