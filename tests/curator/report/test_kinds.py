import json

import pytest

from curator.report import likeness
from curator.report.failures import gather_failures
from curator.report.findings import Findings
from curator.report.kinds import UNKNOWN, group_failures
from replay.actions.tool_calls import tool_step
from replay.records import Call, Step, Verdict
from replay.store.run import read_run

WON, LOST = (1, 1, 1), (0, 0, 0)
PASSED = Verdict(passed=True, score=1)
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("find", "drop", "send", "events", "keep")]
ANA = '[{"id": "c17", "name": "Ana Roy", "email": "roy@shop.test"}]'


def call(name, result="done", **arguments):
    return tool_step("", [Call(name=name, arguments=arguments, result=result, failed=result == "raised")])


FIND, DROP, DONE = call("find", ANA, who="Ana Roy"), call("drop", user_id="c17"), tool_step("Done.", [])


@pytest.fixture
def kinds(invoke, sketch):
    return lambda: json.loads(invoke("report", sketch.save(), "--json", "--kinds").stdout)["kinds"]


@pytest.mark.parametrize(
    ("failing", "passing", "name"),
    [
        (
            [call("drop", "User not found.", user_id="Ana Roy")],
            None,
            "Passes a name where an id belongs, and does not look it up: `drop(user_id)`",
        ),
        ([FIND, call("drop", user_id="c1")], None, "Makes up an id that it has not seen: `drop(user_id)`"),
        ([call("send", to="ana@example.com")], None, "Makes up an email address that it has not seen: `send(to)`"),
        (
            [call("events", '["a"]', until="May 2")],
            [call("events", '["a", "b"]', until="May 9")],
            "Searches too narrowly, and finds nothing or too little: `events`",
        ),
        ([call("find", '{"error": "Ana Roy is shut"}', who="Ana Roy")], None, "Gets the error “… is shut” from `find`"),
        ([call("erase", "raised")], None, "Calls a tool that does not exist: `erase`"),
        ([DONE], None, "Answers without calling a tool"),
        ([FIND, DONE], [FIND, DROP], "Never calls `drop`"),
        ([FIND, call("keep", user_id="c17")], [FIND, DROP], "Calls the wrong tool: `keep` in place of `drop`"),
        ([call("keep", days=1)], [call("keep", days=2)], "Passes the wrong `days` to `keep`"),
        ([FIND, DROP, call("keep")], [FIND, DROP], "Makes a needless call to `keep`"),
        ([FIND, DONE], [FIND, tool_step("One.", [])], "Makes the right calls, but gives the wrong answer"),
        # An error that the actor got over is not the cause, and nor is what a pass does too.
        ([call("drop", "raised", user_id="Ana Roy"), FIND, DROP], None, UNKNOWN),
        ([call("keep", new_id="n1")], [call("keep", new_id="n1"), FIND], "Never calls `find`"),
        (["rows = shop.list()"], ["rows = shop.list(page=2)"], "Does not pass `page` to `list`"),
        (["a = db.load()", "print(a)", "go(a[0])"], ["b = db.load()", "go(b[1])"], "Writes `0` in place of `1`"),
        (["db.load()"], ["# Then save.", "db.load()", "db.save()"], "Never calls `save`"),
        (["grep -r todo src"], ["grep -ri todo src"], "Writes `r` in place of `ri`"),
    ],
)
def test_a_kind_says_what_went_wrong(sketch, kinds, failing, passing, name):
    tools = [] if isinstance(failing[0], str) else TOOLS
    failure = sketch.failure("a", failing, "Drop Ana Roy.", tools=tools)
    sketch.row(failure, "Try harder.", WON if passing else LOST, LOST, passing or failing, step_id=0)
    assert [kind["name"] for kind in kinds()] == [name]


def test_the_repaired_and_the_unrepaired_are_one_kind_with_a_real_example(sketch, kinds, invoke):
    guess = call("drop", "No such user.", user_id="u123")
    for name in "abc":
        failure = sketch.failure(name, [guess, DONE], "Drop Ana Roy.", tools=TOOLS)
        sketch.row(failure, f"Hint {name}.", WON if name == "b" else LOST, LOST, [FIND, DROP, DONE], step_id=0)
    (kind,) = kinds()
    example = kind["example"]
    assert (kind["n"], kind["repaired"], example["trajectory_id"], example["hint"]) == (3, 1, "b", "Hint b.")
    assert (example["before"], example["result"]) == ("drop(user_id='u123')", "No such user.")
    assert example["after"] == "find(who='Ana Roy')\ndrop(user_id='c17')"
    printed = invoke("report", sketch.folder).stdout
    assert all(text in printed for text in (kind["name"], example["before"], "drop(user_id='c17')"))


def test_a_failure_with_two_mistakes_is_counted_under_the_commoner(sketch, kinds):
    codes = {"both": ("max", ">"), "bound1": ("min", ">"), "bound2": ("min", "<"), "end": ("max", ">=")}
    for name, (end, sign) in codes.items():
        right = ["y = min(x)", f"keep = y {sign[0]}= 3"]
        sketch.row(sketch.failure(name, [f"y = {end}(x)", f"keep = y {sign} 3"]), name, WON, LOST, right, step_id=0)
    assert kinds()[0]["best_hint"]["text"] == "bound1", "the hint of `both` may be about its other mistake"
    assert [(kind["name"], kind["trajectory_ids"], kind["also_in"]) for kind in kinds()] == [
        ("Writes `>` in place of `>=`; `<` in place of `<=`", ["both", "bound1", "bound2"], []),
        ("Writes `max` in place of `min`", ["end"], ["both"]),
    ]


def test_a_pass_of_another_task_is_evidence_only_if_the_tasks_differ_in_their_values(sketch, kinds):
    sketch.failure("s_0", ["n = x >= 5"], "Count at least 5.", verdict=PASSED)
    for n, task in enumerate(["Count at least 6.", "Count at least 7.", "Count more than 8."], start=1):
        sketch.failure(f"s_{n}", [f"n = x > {task[-2]}"], task)
    bound, unknown = kinds()
    assert (bound["trajectory_ids"], bound["example"]["passing_task"]) == (["s_1", "s_2"], "s_0")
    assert (unknown["name"], unknown["trajectory_ids"]) == (UNKNOWN, ["s_3"])


@pytest.mark.parametrize(("passing", "is_evidence"), [("x.town != 1", True), ("not x.town == 1", False), ("", False)])
def test_what_every_pass_of_tasks_in_like_words_has_is_evidence(sketch, kinds, passing, is_evidence):
    mended = sketch.failure("a_1", ["keep(x.colour == 3)"], "Cars not red.")
    sketch.row(mended, "Negate it.", WON, LOST, ["keep(x.colour != 3)"], step_id=0)
    if passing:
        sketch.failure("b_1", [f"keep({passing})"], "Shops not in Rome.", verdict=PASSED)
    sketch.failure("c_1", ["keep(x.name == 5)"], "People not called Ana.")
    sketch.failure("d_1", ["keep(x.name == 5)"], "People called Ana.")
    negation, unknown = kinds()
    assert negation["name"] == "Writes `==` in place of `!=`" and "d_1" in unknown["trajectory_ids"]
    assert negation["trajectory_ids"] == ["a_1", "c_1"][: 1 + is_evidence]


def test_with_no_pass_the_error_the_ending_or_the_reason_names_it_and_no_useless_hint_does(sketch, kinds):
    for key, who in (("a", "Ana"), ("b", "Ben")):
        crash = Step(reply="", code="x", output=f"Execution failed. Traceback:\nKeyError: '{key}'", failed=True)
        sketch.failure(f"key-{key}", [crash, "finish()"])
        unpaid = Verdict(passed=False, score=0, reason=f"{who} is owed {ord(key)}.")
        sketch.failure(f"owed-{key}", ["x"], f"Pay {who} back.", verdict=unpaid)
        sketch.row(sketch.failure(f"quiet-{key}", ["x"]), "Read every page.", LOST, LOST, ["y"], step_id=0)
    sketch.failure("long", ["x"], ending="turns")
    assert {kind["name"]: kind["n"] for kind in kinds()} == {
        "Gets the error “KeyError: …”": 2,
        "The check says “… is owed ….”": 2,
        "The actor ran out of turns": 1,
        UNKNOWN: 2,
    }
    with read_run(sketch.folder) as run:
        unasked = group_failures(gather_failures(run.rows, [run]))
        assert "owed" not in str([(kind.name, kind.example.reason) for kind in unasked])


def test_a_hint_that_two_systems_gave_is_one_use(sketch, kinds):
    for name in "ab":
        failure = sketch.failure(name, ["x", "y = max(x)"])
        sketch.row(failure, "Lowest.", WON, LOST, ["y = min(x)"], ["z"], system="One")
        sketch.row(failure, "Lowest.", WON, LOST, ["x", "y = min(x)"], ["z"], system="Two", step_id=0)
    assert kinds()[0]["best_hint"] == {"text": "Lowest.", "mean_u": 1.25, "uses": 2}


def test_rows_alone_are_grouped_by_the_hints_that_helped_however_many_they_are(make_row, monkeypatch):
    hints = ["Read every page.", "Take the lowest.", "Answer briefly."]
    repairs = [{"step_id": 0, "repair_hint": hint} for hint in hints for _ in range(20)]
    rows = [make_row(f"s_{n:02}", WON, LOST, repair=repair) for n, repair in enumerate(repairs)]

    def grouped():
        return {kind.name: [failure.id for failure in kind.failures] for kind in Findings(rows).kinds}

    whole = grouped()
    monkeypatch.setattr(likeness, "_MOST_LINKED", 7)
    assert grouped() == whole and list(map(len, whole.values())) == [20, 20, 20]
    assert "Needs a hint such as “Answer briefly.”" in whole
