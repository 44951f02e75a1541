"""A user's class, played through the Python API."""

import re
import shutil
from pathlib import Path

import pytest

import curator
from curator import Call, Repair, Reply


def call(name, **arguments):
    return Call(name=name, arguments=arguments)


class Script:
    """Plays `steps` in order. After a hint, it plays `hinted` in their place."""

    def __init__(self, *steps, hinted=()):
        self.steps, self.hinted, self.requests = steps, hinted, []

    def reply(self, request):
        self.requests.append(request)
        guided = any("Guidance:" in message.content for message in request.messages)
        step = (self.hinted if guided else self.steps)[sum(m.role == "assistant" for m in request.messages)]
        return Reply(step, 1) if isinstance(step, str) else Reply("", 1, calls=step)


ADD = [call("add", amount=1)]


def play(tmp_path, name, *steps, task="to_2", **settings):
    with curator.open_run(tmp_path / "run", world=name, actor=Script(*steps), settings=settings) as run:
        return run.collect(task)[0]


def repair(tmp_path, name, **settings):
    """The actor adds once, and needs a hint to add again."""
    actor = Script(ADD, "Done.", hinted=(ADD, ADD, "Done."))
    with curator.open_run(tmp_path / "run", world=name, actor=actor, settings=settings) as run:
        (failure,) = run.collect("dev")
        return run.replay(failure, Repair(step_id=1, repair_hint="Once more.")), actor.requests


@pytest.mark.parametrize("name", ["Counter", "InSqlite", "InFolder", "InLaterFile", "UnderLaterName"])
def test_branches_start_from_the_checkpoint_and_share_nothing(tmp_path, world, name):
    row, _ = repair(tmp_path, world(name))
    assert [(pair.hint.passed, pair.base.passed) for pair in row.pairs] == [(True, False)] * 3


def test_base_sees_what_the_step_saw_and_the_hint_follows_the_results(tmp_path, world):
    _, (_, original, *branches) = repair(tmp_path, world("Counter"))
    assert [message.role for message in original.messages] == ["system", "user", "assistant", "tool"]
    assert original.messages[3].tool_call_id == original.messages[2].tool_calls[0].id
    assert sum(request.messages == original.messages for request in branches) == 3
    hint = curator.Message(role="user", content="Guidance: Once more.")
    assert sum(request.messages == (*original.messages, hint) for request in branches) == 3
    assert original.tools[0]["function"]["parameters"]["required"] == ["amount"]


def test_the_hint_can_join_the_last_result(tmp_path, world):
    _, requests = repair(tmp_path, world("Counter"), **{"actor.hint_place": "result"})
    assert sum(r.messages[-1].content == '{"count": 1}\n\nGuidance: Once more.' for r in requests) == 3


def test_a_memo_gives_the_same_row(tmp_path, world):
    plain, _ = repair(tmp_path / "plain", world("Counter"))
    for attempt in ("cold", "warm"):
        assert repair(tmp_path / attempt, world("Counter"), **{"engine.memo": str(tmp_path / "memo")})[0] == plain


def test_a_world_that_does_not_reproduce_is_quarantined(tmp_path, world):
    row, _ = repair(tmp_path, world("Random"))
    assert row.status == "quarantined" and "step 0 no longer reproduces" in row.reason
    assert {(pair.hint, pair.base) for pair in row.pairs} == {(None, None)}


def test_a_reply_with_no_call_brings_the_next_instruction(tmp_path, world):
    both = [call("add", amount=1), call("add", amount="1", unit="one")]
    played = play(tmp_path, world("Counter"), ADD, "One.", both, "Three.", task="to_3")
    assert played.verdict.passed and played.scenario == "twice" and played.ending == "completed"
    assert [[message.content for message in step.followup] for step in played.steps] == [[], ["Now to 3."], [], []]
    assert [own.result for own in played.steps[2].calls] == ['{"count": 2}', '{"count": 3}']
    assert played.steps[0].code == "add(amount=1)" and played.steps[0].output == '{"count": 1}'


def test_the_actor_sees_its_errors_and_goes_on(tmp_path, world):
    wrong = {
        "there is no tool 'check'": call("check", reply=""),
        "amount: Field required": call("add"),
        "extra: Extra inputs": call("add", amount=1, extra=2),
        "not a JSON object: {amount": Call(name="add", arguments="{amount"),
        "ZeroDivisionError": call("do", what="raise"),
        "SystemExit": call("do", what="exit"),
        "limit of 1 seconds": call("do", what="sleep"),
    }
    steps = list(wrong.values()), [call("add", amount=2), call("do", what="run")], "Done."
    played = play(tmp_path, world("Unruly"), *steps, **{"engine.step_timeout": 1})
    assert played.verdict.passed and [step.failed for step in played.steps] == [True, False, False]
    for said, made in zip(wrong, played.steps[0].calls, strict=True):
        assert said in made.result and made.failed
    assert played.steps[1].calls[1].result == "1"


@pytest.mark.parametrize(("what", "ending"), [("die", "crash"), ("grow", "memory")])
def test_an_actor_cannot_get_its_failure_quarantined(tmp_path, world, what, ending):
    steps = [call("add", amount=2)], [call("do", what=what)], "Done."
    played = play(tmp_path, world("Unruly"), *steps, **{"engine.memory_mb": 256})
    assert (played.verdict.passed, played.ending) == (False, ending)


@pytest.mark.parametrize(("name", "cause"), [("BrokenCheck", "not None"), ("BrokenInit", "KeyError: 'target'")])
def test_a_broken_world_is_never_scored(tmp_path, world, name, cause):
    played = play(tmp_path, world(name), "Done.")
    assert played.verdict is None and cause in played.fault


def test_a_number_is_the_score_and_the_check_gets_the_last_text(tmp_path, world):
    played = play(tmp_path, world("Graded"), ADD, "<think>Is it?</think>\nDone.")
    assert (played.verdict.passed, played.verdict.score) == (False, 0.5)


@pytest.mark.parametrize(
    ("given", "passed"), [("sum", True), ("percent", None), ("list", None), ("none", None), ("penalty", None)]
)
def test_a_check_that_gives_no_score_is_never_scored_as_a_fail(tmp_path, world, given, passed):
    played = play(tmp_path, world("Careless"), given)
    assert (played.verdict and played.verdict.passed) is passed
    assert ("check must return" in (played.fault or "")) == (passed is None)


def test_an_async_call_that_ran_out_of_time_does_not_go_on_later(tmp_path, world):
    steps = [call("add_when_told")], [call("tell")], "Done."
    late, told, _ = play(tmp_path, world("Slow"), *steps, **{"engine.step_timeout": 1}).steps
    assert late.failed and told.output == "0"


def test_steps_of_one_turn_can_be_capped(tmp_path, world):
    played = play(tmp_path, world("Counter"), *[ADD] * 5, **{"actor.turn_steps": 2})
    assert (len(played.steps), played.ending, played.verdict.passed) == (2, "turns", True)


@pytest.mark.parametrize("edited", ["mine.py", "goals_of_mine.py"])
def test_the_source_is_part_of_the_identity_and_its_place_is_not(tmp_path, edited):
    (home := tmp_path / "a").mkdir()
    shutil.copy(Path(__file__).with_name("worlds.py"), home / "mine.py")
    (home / "goals_of_mine.py").write_text("GOAL = 2\n")
    with (home / "mine.py").open("a") as file:
        file.write("from goals_of_mine import GOAL\n")
    first = play(tmp_path, f"{home}/mine.py:Counter", "Done.")
    assert play(tmp_path, f"{home}/../a/mine.py:Counter", "Done.") == first
    with (home / edited).open("a") as file:
        file.write("GOAL = 3\n")
    with pytest.raises(curator.BadInput, match=re.escape("engine.source")):
        play(tmp_path, f"{home}/mine.py:Counter", "Done.")


def test_a_class_with_no_file_of_its_own(tmp_path):
    def make(word):
        class Echo:
            @staticmethod
            def tasks():
                return [{"id": "to_2", "instruction": "Say it."}]

            def __init__(self, task):
                self.said = None

            @curator.tool
            def say(self, text: str) -> None:
                """Say something."""
                self.said = text

            def check(self, reply):
                return self.said == word

        return Echo

    assert play(tmp_path, make("yes"), [call("say", text="yes")], "Done.").verdict.passed
    with pytest.raises(curator.BadInput, match=re.escape("engine.source")):
        play(tmp_path, make("no"), "Done.")
