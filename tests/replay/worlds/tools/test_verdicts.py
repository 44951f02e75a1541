"""A verdict comes only from a check that ran to its end."""

from functools import cache, partial, partialmethod

import pytest

import curator
from replay.branching.scheduling import CheckTally
from replay.errors import CheckFault
from replay.records import Verdict
from replay.worlds.tools.definition import Definition, define
from replay.worlds.tools.session import OwnSession
from replay.worlds.verdicts import verdict_fields


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        ("return self.count == 2 and self.cuont", "no attribute 'cuont' (tally.py, line 21)"),
        ("if self.count: raise curator.Fault('the judge said 429')", "the judge said 429"),
        ("return self.count and __import__('os')._exit(1)", "it ends its process"),
    ],
)
def test_an_exception_in_the_check_is_stored_and_never_scored(project, check, cause):
    project.write(check=check, tasks=1)
    (played,) = project.collect(perfect=True)
    assert played.verdict is None and cause in played.fault and len(played.steps) == 3


@pytest.mark.parametrize("part", ["init", "add"])
def test_a_fault_from_the_world_quarantines_and_is_retried(project, monkeypatch, part):
    fails = "if os.environ['BACKEND'] == 'down': raise curator.Fault('the backend is down')"
    project.write(top="import os", tasks=1, **{part: fails + "\n        self.count += 1" * (part == "add")})
    monkeypatch.setenv("BACKEND", "down")
    (played,) = project.collect(perfect=True)
    assert played.verdict is None and "the backend is down" in played.fault
    monkeypatch.setenv("BACKEND", "up")
    assert project.collect(perfect=True)[0].verdict.passed


def test_a_key_in_a_tools_error_is_masked_and_the_step_still_reproduces(project, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "k-0123456789abcdef")
    project.write("import os", add="self.count += 1; raise OSError('GET /?key=' + os.environ['SHOP_API_KEY'])")
    assert project.collect()[0].steps[0].output == "Error: OSError: GET /?key=[secret]"
    assert project.repair() == (12, 0)


@pytest.mark.parametrize(
    ("raised", "played", "planned", "stops"),
    [(1, 20, 20, False), (2, 20, 20, True), (2, 20, 10_000, False), (11, 20, 10_000, True), (51, 1000, 1000, True)],
)
def test_training_stops_past_five_percent(raised, played, planned, stops):
    tally = CheckTally()
    for number in range(played):
        tally.add(CheckFault("a typo") if number < raised else None)
    if stops:
        with pytest.raises(curator.Fatal, match=f"{raised} of {played} episodes.*a typo"):
            tally.require_few(planned)
    else:
        assert tally.require_few(planned) is None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (0.7 + 0.2 + 0.1, (True, 1, None)),
        ({"passed": True}, (True, 1, None)),
        ({"passed": 0, "reason": " no refund\n"}, (False, 0, "no refund")),
        ({"score": 0.5, "reason": ["a", "b"]}, (False, 0.5, "['a', 'b']")),
        ({"passed": True, "score": 0.8, "reason": "", "steps": 3}, (True, 0.8, None)),
        ({"passed": False, "score": 1, "reason": "x" * 5000}, (False, 1, "x" * 2000 + " [cut]")),
    ],
)
def test_each_way_to_give_a_verdict(given, expected):
    verdict = Verdict(**verdict_fields(given))
    assert (verdict.passed, verdict.score, verdict.reason) == expected


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("yes", "check must return"),
        ({"pass": True}, "has neither"),
        ({"passed": "false"}, "`passed` must be true or false"),
        ({"passed": 0.5}, "`passed` must be true or false"),
        ({"passed": True, "score": 80}, "`score` must be a number from 0 to 1, not 80"),
        ({"score": float("nan")}, "`score` must be"),
    ],
)
def test_what_is_no_verdict_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        verdict_fields(given)


def test_a_reason_is_stored_and_may_vary_and_no_curator_sees_it(project):
    check = "return {'passed': self.count == 2, 'reason': f'it counted {self.count}, says judge {os.getpid()}'}"
    project.write("import os", check=check, tasks=1)
    (played,) = project.collect()
    assert played.verdict.reason.startswith("it counted 1, says judge")
    seen = []

    class Spy:
        def propose(self, trajectory, draw):
            seen.append(trajectory.model_dump_json())
            return curator.Repair(step_id=1, repair_hint="Once more.")

    with project.open() as run:
        assert [check.status for check in run.check()] == ["reproduces"]
        run.repair(Spy())
        (row,) = run.rows()
    assert seen and not any("judge" in text for text in seen)
    assert all(pair.hint.reason.startswith("it counted 2") for pair in row.pairs)
    assert len(set(row.digests)) == 1


def judge(self, reply, messages): ...


@pytest.mark.parametrize(
    "check", [judge, cache(judge), partialmethod(judge), classmethod(judge), staticmethod(partial(judge, None))]
)
def test_the_parameters_of_any_kind_of_method_leave_out_self(check):
    assert Definition(type("World", (), {"check": check}), {}, {}, {}).check_parameters == ["reply", "messages"]


BASKET = """
import curator

class Basket:
    @staticmethod
    def tasks():
        return [{"id": "a", "instruction": "Shop."}]

    def __init__(self, task): ...

    @curator.tool
    def begin(self, items) -> None:
        self.items = items

    def check(self, reply, messages):
        return {"passed": True, "reason": messages[1]["tool_calls"][0]["function"]["arguments"]}
"""


def test_the_conversation_has_an_argument_as_it_was_when_the_step_ended(tmp_path):
    (tmp_path / "basket.py").write_text(BASKET)
    session, arguments = OwnSession(define(f"{tmp_path}/basket.py:Basket", ""), "a"), {"items": ["milk"]}
    session.after_step("", [("begin", arguments, session.call("begin", arguments))])
    session.instance.items.append("tea")
    assert session.check()["reason"] == '{"items": ["milk"]}'
