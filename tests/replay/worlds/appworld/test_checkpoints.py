"""A checkpoint is reached from an earlier one that is open."""

import asyncio

import pytest

from replay.branching.scheduling import together
from replay.errors import TaskFault
from replay.protocols import Action
from replay.worlds.processes.world import ProcessWorld

TASK = "alarms-04_1"
CODES = ["seen = []", *(f"seen.append({number}); print(random.random())" for number in range(1, 5))]


@pytest.fixture
async def steps(record):
    return (await record(TASK, CODES)).steps


@pytest.fixture
def ran(steps, monkeypatch):
    codes, run = [], ProcessWorld._run
    monkeypatch.setattr(ProcessWorld, "_run", lambda *given: codes.append(given[2].code) or run(*given))
    return codes


async def seen_in(world):
    output = (await world.execute(Action("print(seen)"))).output
    await world.close()
    return output.strip()


async def test_a_sweep_runs_each_step_once_and_each_checkpoint_keeps_its_state(engine, steps, ran):
    worlds = await together(engine.open(TASK, steps[:count]) for count in range(1, 6))
    assert ran == CODES and not any(world.drift for world in worlds)
    for count, world in enumerate(worlds):
        assert await seen_in(await world.fork()) == await seen_in(world) == str(list(range(1, count + 1)))


async def test_checkpoints_that_cannot_be_forked_do_not_wait_for_each_other(engine, steps, monkeypatch):
    both = asyncio.Barrier(2)

    async def never(world):
        if len(world._steps) > 1:
            await asyncio.wait_for(both.wait(), 60)
        return False

    monkeypatch.setattr(engine, "can_fork", never)
    worlds = await together(engine.open(TASK, steps[:count]) for count in (1, 4, 5))
    assert [await seen_in(world) for world in worlds] == ["[]", "[1, 2, 3]", "[1, 2, 3, 4]"]


async def test_branches_that_are_forked_meanwhile_start_from_their_own_checkpoint(engine, steps):
    earlier = await engine.open(TASK, steps[:2])
    *branches, later, last = await together([earlier.fork(), earlier.fork(), engine.open(TASK, steps), earlier.fork()])
    assert [await seen_in(world) for world in (*branches, last, earlier, later)] == [*["[1]"] * 4, "[1, 2, 3, 4]"]


@pytest.mark.parametrize("when", ["before", "meanwhile"])
@pytest.mark.parametrize("how", ["closed", "played on", "judged"])
async def test_a_checkpoint_that_its_owner_has_used_up_is_left_alone(engine, steps, how, when):
    earlier = await engine.open(TASK, steps[:2])
    use = {"closed": earlier.close, "played on": lambda: earlier.execute(Action("seen = 0")), "judged": earlier.judge}
    opening = asyncio.ensure_future(engine.open(TASK, steps))
    if when == "meanwhile":
        await asyncio.sleep(0)
    await use[how]()
    assert await seen_in(await opening) == "[1, 2, 3, 4]"
    assert await seen_in(earlier) == "0" if how == "played on" else earlier._process.closed


async def test_another_trajectory_or_task_is_not_gone_on_from(engine, steps, ran):
    other = steps[1].model_copy(update={"code": "seen.append(9); print(random.random())"})
    others = [await engine.open(TASK, [steps[0], other]), await engine.open("alarms-04_2", steps[:1])]
    ran.clear()
    assert await seen_in(await engine.open(TASK, steps)) == "[1, 2, 3, 4]" and ran[:-1] == CODES
    await together(world.close() for world in others)


async def test_drift_and_divergence_are_named_by_their_step_in_the_whole_prefix(engine, steps):
    drifting = [step.model_copy(update={"output": "0.5"}) if i in (1, 3) else step for i, step in enumerate(steps)]
    earlier = await engine.open(TASK, drifting[:2])
    later = await engine.open(TASK, drifting)
    assert (earlier.drift, later.drift) == ([1], [1, 3])
    with pytest.raises(TaskFault, match="step 2 no longer reproduces"):
        await engine.open(TASK, [*drifting[:2], steps[2].model_copy(update={"code": "1 / 0"})])
    assert (await seen_in(earlier), await seen_in(later)) == ("[1]", "[1, 2, 3, 4]")
