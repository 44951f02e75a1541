"""What is not the actor's fault is retried, and then quarantined."""

import asyncio
import signal
import threading
from contextlib import suppress

import psutil
import pytest

from benchmarks.rig import ScriptedActor
from curator.repair.rows import System, make_row
from curator.starter.program import solution
from replay.branching.utility import SEEDS
from replay.progress import Progress
from replay.protocols import Action
from replay.records import FAILED, Proposal, Repair, Step
from replay.settings.engines import AppWorldSettings
from replay.worlds.appworld import verifier
from replay.worlds.appworld.engine import open_engine

TASK = "alarms-04_1"
MODULES = "modules = json.codecs.sys.modules\n"


def kill(processes):
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # One that was closed just before.
            process.kill()


async def test_a_world_and_its_checkpoint_are_rebuilt_when_killed_from_outside(strict, tasks):
    codes = solution(tasks[TASK])
    checkpoint = await strict.engine.open(TASK)
    await checkpoint.execute(Action(codes[0]))
    kill(strict.workers("player")[1:])
    branch = await checkpoint.fork()
    for code in codes[1:]:
        kill(strict.workers("player")[1:])
        assert "failed" not in (await branch.execute(Action(code))).output
    kill(strict.workers("player")[1:])
    assert (await branch.judge()).verdict.passed


async def test_a_kill_in_mid_step_repeats_no_write(strict, tasks, until):
    """The step stops its own process after the write, so the kill can come neither too early nor too late."""

    def stopped(but=None):
        with suppress(psutil.NoSuchProcess):
            return next((p for p in strict.workers("player") if p != but and p.status() == psutil.STATUS_STOPPED), None)

    world = await strict.engine.open(TASK)
    await world.execute(Action(solution(tasks[TASK])[0]))
    count = "print(len(apis.phone.show_alarms(access_token=token, page_limit=20)))"
    before = int((await world.execute(Action(count))).output)
    write = "apis.phone.create_alarm(access_token=token, time='01:00')\n"
    stop = MODULES + f"modules['signal'].raise_signal({signal.SIGSTOP:d})"
    step = asyncio.ensure_future(world.execute(Action(write + stop)))
    first = await until(stopped)
    first.kill()
    (await until(lambda: stopped(but=first))).resume()
    assert ((await step).ending, step.result().failed) == (None, False)
    assert int((await world.execute(Action(count))).output) == before + 1
    await world.close()


async def test_the_warm_parents_and_the_verifier_are_replaced_too(strict, tasks, record):
    world = await strict.engine.open(TASK)
    assert not (await (await world.fork()).judge()).verdict.passed
    kill([*strict.workers("judge"), *strict.workers("player")])
    for code in [*solution(tasks[TASK]), "apis.supervisor.complete_task(status='fail')"]:
        await world.execute(Action(code))
    assert (await world.judge()).verdict.score == 0.75


async def test_a_state_that_crashes_a_working_verifier_is_the_actors_fail(strict, record):
    poisoned = await record("notes-01_1", ["apis.supervisor.complete_task(answer='poison')"], strict.engine)
    assert poisoned.verdict == FAILED and "4711" not in poisoned.model_dump_json()
    ordinary = await record("notes-01_1", ["apis.supervisor.complete_task(answer='wrong')"], strict.engine)
    assert ordinary.verdict.score == 0.5


@pytest.mark.parametrize(
    ("task_id", "cause"), [("alarms-01_2", "verifier fails on the untouched"), ("alarms-01_3", "does not open")]
)
async def test_a_broken_task_is_quarantined(strict, replayer_for, task_id, cause):
    replayer = replayer_for(ScriptedActor(lambda _: "apis.supervisor.complete_task()"), strict.engine)
    broken, sound = map(replayer.run.find, await replayer.collect([task_id, TASK], 1, Progress()))
    assert broken.verdict is None and cause in broken.fault
    assert sound.failed


async def test_unrepeatable_steps_do_not_buy_an_actor_a_quarantine(strict, replayer_for):
    coins = "import uuid\nassert uuid.uuid4().int % 2"
    actor = ScriptedActor(
        lambda request: coins if len(request.messages) < 24 else MODULES + "modules['posix']._exit(0)"
    )
    replayer = replayer_for(actor, strict.engine)
    trajectory = replayer.run.find((await replayer.collect([TASK], 1, Progress()))[0])
    assert (trajectory.verdict, trajectory.ending) == (FAILED, "crash")


async def test_harmless_drift_is_noted(record, replayer_for):
    trajectory = await record(TASK, ["print({'a', 'b', 'c'})", "import uuid; print(uuid.uuid4())", "1"])
    replayer = replayer_for(ScriptedActor(lambda _: "apis.supervisor.complete_task(status='fail')"))
    replay = await replayer.score(trajectory, Repair(step_id=2, repair_hint="Stop."))
    assert (replay.drift, replay.fault) == ([1], None)
    assert {branch.ending for branch in replay.hints} == {"completed"}


@pytest.mark.parametrize(
    ("code", "output", "how"), [("1 / 0", "1", "now fails"), ("1", "Execution failed. Traceback:", "now succeeds")]
)
async def test_a_prefix_that_no_longer_reproduces_quarantines_its_row(replayer_for, record, code, output, how):
    trajectory = await record(TASK, ["1", "2", "3"])
    trajectory.steps[1] = Step(reply="", code=code, output=output, failed=how == "now succeeds")
    proposal = Proposal(raw="", repair=Repair(step_id=2, repair_hint="Go on."))
    actor = ScriptedActor(lambda _: "apis.supervisor.complete_task()")
    row = await make_row(replayer_for(actor), System("S"), trajectory, proposal, SEEDS)
    assert row.status == "quarantined" and f"step 1 no longer reproduces: it {how}" in row.reason
    assert {(pair.hint, pair.base) for pair in row.pairs} == {(None, None)}


async def test_the_engine_runs_on_another_thread_beside_a_running_loop(root, interpreter):
    """The step time-out is a signal, which only a main thread can have, and clocks stand still inside a world."""
    outputs = []

    async def play():
        async with open_engine(root, interpreter, AppWorldSettings(step_timeout=1)) as engine:
            world = await engine.open(TASK)
            outputs.append(
                (
                    await world.execute(
                        Action("import time\nt = time.perf_counter()\nwhile time.perf_counter() < t + 0.1: pass")
                    )
                ).output
            )

    thread = threading.Thread(target=asyncio.run, args=(play(),))
    thread.start()
    await asyncio.to_thread(thread.join)
    assert "timed out after 1 seconds" in outputs[0]


async def test_an_idle_verifier_is_closed(strict, monkeypatch, until):
    async def judge(task_id):
        world = await strict.engine.open(task_id)
        await world.execute(Action(f"apis.supervisor.complete_task(answer={verifier._IDLE_SECONDS})"))
        await world.judge()
        await asyncio.sleep(0.2)
        return len(strict.workers("judge"))

    monkeypatch.setattr(verifier, "_IDLE_SECONDS", 1000)
    monkeypatch.setattr(verifier, "_SPARE_SECONDS", 1000)
    await judge("alarms-01_1")
    assert await judge(TASK) >= 3
    monkeypatch.setattr(verifier, "_IDLE_SECONDS", 0.1)
    await judge(TASK)
    await until(lambda: len(strict.workers("judge")) <= 2)
