"""What row each kind of proposal gives, and what a second command does again."""

from dataclasses import dataclass

import pytest

from benchmarks.rig import ScriptedActor
from curator.repair.leaks import leaks_in
from curator.repair.rows import System, propose_all, replay_all
from replay.branching.utility import SEEDS
from replay.errors import Fault
from replay.progress import Progress
from replay.records import Proposal, Repair
from tests.memory_world import ANSWER, SOLUTION, TASK_IDS, WRONG, play_codes


def hinting(hint):
    return Proposal(raw="", repair=Repair(step_id=4, repair_hint=hint))


@dataclass
class Curator:
    answer: Proposal | Fault
    asked: int = 0

    async def propose(self, trajectory, draw=0):
        self.asked += 1
        if isinstance(self.answer, Fault):
            raise self.answer
        return self.answer


@pytest.fixture
def actor():
    return ScriptedActor(lambda request: SOLUTION[-1] if "Guidance" in request.messages[-1].content else WRONG)


@pytest.fixture
async def repair(replayer_on, memory_engine, actor):
    replayer = replayer_on(actor, memory_engine)
    failure = await play_codes(TASK_IDS[0], ["add 1", "add 1", "add 1", "add 1", WRONG], memory_engine)
    replayer.run.trajectories.put(failure)

    async def row_of(curator, **named):
        system = System("s", **named)
        lost = await propose_all(replayer.run, curator, system, [failure.id], 1, Progress())
        await replay_all(replayer, [system], [failure.id], lost, SEEDS, Progress())
        (row,) = replayer.run.rows
        return row

    return row_of


@pytest.mark.parametrize(("hint", "leak"), [("Answer with the sum.", False), (f"The answer is {ANSWER}.", True)])
async def test_a_repair_is_paired_seed_by_seed_and_marked_if_it_gives_the_answer(repair, hint, leak):
    row = await repair(Curator(hinting(hint)))
    assert (row.status, row.leak, row.num_steps) == ("ok", leak, 5)
    assert [(pair.seed, pair.hint.score, pair.base.score) for pair in row.pairs] == [(seed, 1, 0.5) for seed in SEEDS]


async def test_a_finished_row_joins_a_recipe_without_a_new_replay(repair, actor):
    curator = Curator(hinting("Answer with the sum."))
    first, played = await repair(curator), len(actor.requests)
    assert await repair(curator, recipe="R") == first.model_copy(update={"recipe": "R"})
    assert len(actor.requests) == played


async def test_invalid_output_is_kept_and_neither_replayed_nor_asked_for_again(repair, actor):
    curator = Curator(Proposal(raw="No idea.", repair=None, reason="it is not JSON"))
    row = await repair(curator)
    assert (row.status, row.raw, row.reason, row.pairs) == ("invalid", "No idea.", "it is not JSON", [])
    assert await repair(curator) == row and (curator.asked, actor.requests) == (1, [])


async def test_a_curator_that_cannot_be_asked_is_quarantined_until_it_answers(repair):
    row = await repair(Curator(Fault("the server is down")))
    assert (row.status, row.reason) == ("quarantined", "the curator could not be asked: the server is down")
    assert (await repair(Curator(hinting("Answer.")))).status == "ok"


@pytest.mark.parametrize(("lost", "status"), [(SOLUTION[-1], "quarantined"), (WRONG, "ok")], ids=["HINT", "BASE"])
async def test_only_a_lost_hint_branch_quarantines_a_row_and_either_is_played_again(repair, actor, lost, status):
    curator, script = Curator(hinting("Answer.")), actor.script

    def failing(request):
        if script(request) == lost:
            raise Fault("the server is down")
        return script(request)

    actor.script = failing
    row = await repair(curator)
    assert (row.status, row.reason, row.complete) == (status, "the server is down", False)
    actor.script, actor.requests = script, []
    assert (await repair(curator)).complete and curator.asked == 1
    assert list(map(script, actor.requests)) == [lost] * 3


async def test_a_task_that_is_gone_has_no_answer_to_give_away(memory_engine):
    failure, hint = await play_codes(TASK_IDS[0], [WRONG], memory_engine), f"The answer is {ANSWER}."
    assert leaks_in(memory_engine, hint, failure)
    assert not leaks_in(memory_engine, hint, failure.model_copy(update={"task_id": "gone_1"}))
