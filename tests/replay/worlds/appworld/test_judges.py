"""A judge undoes each end state and each task, and goes on to the next."""

import json

import pytest

from curator.starter.program import solution
from replay.records import FAILED
from replay.settings.engines import AppWorldSettings
from replay.worlds.appworld import verifier
from replay.worlds.appworld.engine import open_engine
from tests.replay.worlds.appworld.conftest import store_whole

COMMITTING = """
def evaluate(models, test, **_):
    with test("the task is completed, with the right answer"):
        pass
    with test("nothing unrelated is changed"):
        test.case(models.end.phone.Alarm.size() > 0, "==", True)
    models.end.phone.Alarm.db.connection.commit()
"""
NAMED = """
def evaluate(test, **_):
    with test("the task is completed, with the right answer"):
        pass
    with test("nothing unrelated is changed"):
        test.case("other" in globals(), "==", False)
"""
TASKS = ("alarms-01_1", "alarms-01_2", "alarms-01_3", "alarms-04_1", "alarms-04_2", "notes-01_1")


def state(*statements):
    return json.dumps({"changes": {"phone": [[statement, [], False] for statement in statements]}, "hashes": {}})


@pytest.fixture(scope="module")
async def judging(interpreter, copy_root, tmp_path_factory):
    root = copy_root(tmp_path_factory.mktemp("judges"), TASKS)
    verifiers = {task: root.data / "tasks" / task / "ground_truth" / "evaluation.py" for task in TASKS}
    verifiers["alarms-01_2"].write_text(COMMITTING)
    verifiers["alarms-01_3"].write_text(NAMED)
    verifiers["alarms-01_1"].write_text("other = 1\n" + verifiers["alarms-01_1"].read_text())
    store_whole(root, "alarms-04_2", "phone")
    async with open_engine(root, interpreter, AppWorldSettings()) as engine:
        yield engine


@pytest.fixture
def forks(judging, monkeypatch):
    """The judges that are started, where any idle one is taken over."""
    server, started = judging._verifier._fork_server, []
    fresh = server.fresh
    judging.close()
    monkeypatch.setattr(verifier, "_SPARE_SECONDS", 0)
    monkeypatch.setattr(server, "fresh", lambda: started.append(1) or fresh())
    return started


async def test_one_judge_gives_stocks_verdicts_on_task_after_task(judging, forks, record, stock, tasks):
    verdicts = set()
    for part in (slice(None), slice(-1), slice(-1, None)):
        for task_id in ("alarms-01_1", "notes-01_1", "alarms-04_1"):
            codes = solution(tasks[task_id])[part]
            verdict = (await record(task_id, codes, judging)).verdict
            assert verdict.model_dump() == stock(task_id, [], codes)["verdict"]
            verdicts.add(verdict.score)
    assert len(forks) == 1 and len(verdicts) > 1


async def test_a_verifier_does_not_meet_the_names_of_the_one_before(judging, forks):
    await judging.verdict("alarms-01_1", state("DELETE FROM alarms"))
    assert (await judging.verdict("alarms-01_3", state())).passed and len(forks) == 1


async def test_a_judge_that_loaded_a_whole_database_keeps_to_its_task(judging, forks, record, tasks):
    for task_id in ("alarms-04_2", "alarms-04_1"):
        codes = solution(tasks[task_id])
        assert not (
            await record(task_id, [codes[0], "apis.supervisor.complete_task(answer=7)"], judging)
        ).verdict.passed
    assert (await record("alarms-04_2", solution(tasks["alarms-04_2"]), judging)).verdict.passed
    assert len(forks) == 2


async def test_a_verifier_that_commits_leaves_nothing_to_the_next_verdict(judging, forks):
    assert not (await judging.verdict("alarms-01_2", state("DELETE FROM alarms"))).passed
    assert (await judging.verdict("alarms-01_2", state())).passed


@pytest.mark.parametrize(
    "statement", ["COMMIT", "PRAGMA journal_mode = off", "ATTACH ':memory:' AS x", "RELEASE start"]
)
async def test_a_state_may_only_change_rows(judging, statement):
    assert await judging.verdict("alarms-01_3", state(statement)) == FAILED
