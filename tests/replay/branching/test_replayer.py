import asyncio

import pytest

from benchmarks.rig import ScriptedActor
from replay.branching.scheduling import CircuitBreaker
from replay.branching.utility import utility
from replay.errors import Fatal, Fault, TaskFault
from replay.progress import Progress
from replay.protocols import Reply
from replay.records import Repair
from tests.memory_world import SOLUTION, TASK_IDS, WRONG

TASK = TASK_IDS[0]
FIX = Repair(step_id=4, repair_hint="Pass the answer.")


def hinted(request):
    return "Guidance:" in request.messages[-1].content


@pytest.fixture
def engine(memory_engine):
    return memory_engine


@pytest.fixture
def actor():
    """Solves the task, but gives the right answer only when told to."""
    return ScriptedActor(lambda r: SOLUTION[len(r.messages) // 2] if len(r.messages) < 9 or hinted(r) else WRONG)


async def failure(replayer):
    trajectory = replayer.run.find((await replayer.collect([TASK], 1, Progress()))[0])
    assert trajectory.failed and len(trajectory.steps) == 5
    return trajectory


async def test_hint_and_base_differ_in_nothing_but_the_hint(replayer_for, actor):
    replayer = replayer_for(actor, actor={"max_tokens": 100})
    trajectory = await failure(replayer)
    original = actor.requests[4]
    del actor.requests[:]
    replay = await replayer.score(trajectory, FIX)

    assert [pair.seed for pair in replay.pairs] == [101, 102, 103]
    assert utility(replay.pairs) == pytest.approx(1 + 0.25 * 0.5)
    hints, bases = ([r for r in actor.requests if hinted(r) == side] for side in (True, False))
    assert {r.seed for r in hints} == {r.seed for r in bases} and len({r.seed for r in bases} - {original.seed}) == 3
    assert {r.max_tokens for r in actor.requests} == {original.max_tokens} == {60}
    assert all(r.messages == original.messages for r in bases)
    for request in hints:
        assert request.messages[:-1] == original.messages[:-1]
        assert request.messages[-1].role == "user"
        assert request.messages[-1].content == original.messages[-1].content + "\n\nGuidance: Pass the answer."


async def test_base_is_played_once_for_all_hints_and_nothing_twice(replayer_for, actor):
    replayer = replayer_for(actor)
    trajectory = await failure(replayer)
    del actor.requests[:]
    other = Repair(step_id=4, repair_hint="Another.")
    first, *_ = await asyncio.gather(*(replayer.score(trajectory, repair) for repair in (FIX, other, FIX)))
    assert sorted(map(hinted, actor.requests)) == [False] * 3 + [True] * 6
    assert await replayer.score(trajectory, FIX) == first
    await failure(replayer)
    assert len(actor.requests) == len(replayer.run.branches) == 9


async def test_seeds_do_not_depend_on_concurrency(replayer_for, actor):
    seen = []
    for concurrency in (1, 8):
        await replayer_for(actor, name=str(concurrency), concurrency=concurrency).collect([TASK], 3, Progress())
        seen.append(sorted(request.seed for request in actor.requests))
        del actor.requests[:]
    assert seen[0] == seen[1] and len(set(seen[0])) == 15


@pytest.mark.parametrize(
    ("budget", "ending", "steps"), [({"max_turns": 3}, "turns", 3), ({"max_tokens": 25}, "tokens", 3)]
)
async def test_a_spent_budget_ends_an_episode_and_its_branches_alike(replayer_for, budget, ending, steps):
    replayer = replayer_for(ScriptedActor(lambda _: "pass"), actor=budget)
    trajectory = replayer.run.find((await replayer.collect([TASK], 1, Progress()))[0])
    assert (trajectory.ending, len(trajectory.steps), trajectory.verdict.score) == (ending, steps, 0.5)
    replay = await replayer.score(trajectory, Repair(step_id=1, repair_hint="Hurry."))
    assert {(branch.ending, len(branch.steps)) for branch in (*replay.hints, *replay.bases)} == {(ending, steps - 1)}


async def test_a_full_context_is_judged_as_it_stands(replayer_for):
    class Small:
        room = 0

        async def reply(self, request):
            return Reply("", 1) if len(request.messages) <= self.room else None

    replayer = replayer_for(actor := Small())
    assert "opening prompt" in replayer.run.find((await replayer.collect([TASK], 1, Progress()))[0]).fault
    actor.room = 3
    trajectory = replayer.run.find((await replayer.collect([TASK], 1, Progress()))[0])
    assert (trajectory.ending, trajectory.verdict.score, trajectory.fault) == ("context", 0.5, None)


async def test_a_fault_has_no_verdict_and_only_it_is_played_again(replayer_for, actor):
    replayer = replayer_for(actor)
    trajectory, script = await failure(replayer), actor.script

    def flaky(request):
        if hinted(request):
            raise Fault("the server is down")
        return script(request)

    actor.script = flaky
    replay = await replayer.score(trajectory, FIX)
    assert [(pair.hint, pair.base.passed) for pair in replay.pairs] == [(None, False)] * 3
    assert (utility(replay.pairs), replay.fault) == (None, "the server is down")

    actor.script, actor.requests = script, []
    assert utility((await replayer.score(trajectory, FIX)).pairs) > 1
    assert list(map(hinted, actor.requests)) == [True] * 3


async def test_a_run_in_which_everything_faults_stops_early(replayer_for):
    def down(_):
        raise Fault("the server is down")

    replayer = replayer_for(ScriptedActor(down), concurrency=4)
    with pytest.raises(Fatal, match="the server is down"):
        await replayer.collect([TASK], 200, Progress())
    assert len(replayer.run.trajectories) < 25


async def test_one_broken_task_stops_nothing_but_a_root_of_them_does(replayer_for):
    class Broken:
        def task(self, task_id):
            raise TaskFault(f"{task_id} is broken")

    replayer = replayer_for(None, Broken())
    assert len(await replayer.collect(TASK_IDS[:3], 30, Progress())) == 90
    with pytest.raises(Fatal, match="18 of 20 tasks"):
        await replayer.collect(TASK_IDS, 1, Progress())


def test_faults_that_merely_finish_together_stop_nothing():
    breaker = CircuitBreaker("episodes")
    tickets = [breaker.start() for _ in range(100)]
    for ticket in tickets[::2]:
        breaker.fault(ticket, "slow")
    with pytest.raises(Fatal):
        for ticket in tickets[1:20:2]:
            breaker.fault(ticket, "slow")


async def test_live_worlds_follow_concurrency_and_not_the_size_of_the_run(replayer_for, engine):
    live, three = [], asyncio.Barrier(3)

    class Waiting(ScriptedActor):
        """An instant actor could end one world before the third has opened."""

        async def reply(self, request):
            await asyncio.wait_for(three.wait(), 120)
            live.append(len(engine.live))
            return await super().reply(request)

    await replayer_for(Waiting(lambda _: WRONG), concurrency=3).collect(TASK_IDS[:15], 1, Progress())
    assert (len(engine.opened), max(live), len(engine.live)) == (15, 3, 0)


async def test_all_branches_of_a_repair_share_one_run_of_the_prefix(replayer_for, actor, engine):
    replayer = replayer_for(actor)
    trajectory = await failure(replayer)
    del engine.executed[:]
    await replayer.score(trajectory, FIX)
    assert sorted(engine.executed) == sorted([*SOLUTION[:4], *[SOLUTION[4], WRONG] * 3])


@pytest.mark.parametrize(("url", "at_first"), [("", 6), ("http://127.0.0.1/v1", 1)])
async def test_only_a_chat_server_gets_one_branch_ahead_of_the_rest(replayer_for, actor, url, at_first):
    replayer = replayer_for(actor, actor={"url": url})
    trajectory = await failure(replayer)
    asked, answer, go_on = [], actor.reply, asyncio.Event()

    async def held(request):
        asked.append(request)
        await go_on.wait()
        if request is asked[0]:
            raise Fault("The first is lost.")
        return await answer(request)

    actor.reply = held
    scoring = asyncio.ensure_future(replayer.score(trajectory, FIX))
    for _ in range(1000):  # The world is in memory, so nothing waits for anything but the event loop.
        await asyncio.sleep(0)
    assert len(asked) == at_first
    go_on.set()
    replay = await scoring
    assert sum(branch.verdict is not None for branch in (*replay.hints, *replay.bases)) == 5
