from types import SimpleNamespace

import pytest

from benchmarks.rig import ScriptedActor
from curator.starter.program import solution
from curator.training.rewards import factorized_advantages, gated_advantages
from curator.training.scoring import RepairScorer
from replay.errors import Fault
from replay.protocols import Task
from replay.records import Repair

TASK = "alarms-01_1"
ROOT_HALF = pytest.approx(0.5**0.5, abs=1e-4)


def test_the_gate_drops_a_group_with_nothing_meaningful():
    assert gated_advantages([0.5, -1.25], 0.5) == [None, None]
    assert gated_advantages([0.5, -1.25], None)[0] == ROOT_HALF
    assert gated_advantages([0.75, None, 0], 0.5)[0] == ROOT_HALF
    assert gated_advantages([0.1 + 0.2 + 0.3, 0.6], 0.5) == [0, 0]


def test_a_step_is_worth_the_mean_of_its_hints():
    steps, hints = factorized_advantages([[1.0, -0.8], [0.4, 0.2], [None, None]], 0.5)
    assert steps[1] == ROOT_HALF and steps[0] < 0 and steps[2] is None
    assert hints[0][0] == ROOT_HALF and hints[1:] == [[None, None]] * 2
    assert factorized_advantages([[0.3, 0], [0, 0]], 0.5) == ([None, None], [[None, None]] * 2)
    assert factorized_advantages([[0.3, 0], [0, 0]], None)[0][0] == ROOT_HALF


async def test_invalid_and_cheating_repairs_get_the_lowest_reward(replayer_for, record, tasks, engine):
    codes = solution(tasks[TASK])
    failure = await record(TASK, [codes[0], "apis.supervisor.complete_task(answer=-1)"])

    def script(request):
        hint = request.messages[-1].content.partition("Guidance: ")[2]
        if hint == "Break.":
            raise Fault("the server is down")
        moves = {"Solve.": "\n".join(codes[1:]), "Cheat.": "import appworld; appworld.evaluate_task('alarms-01_1')"}
        return moves.get(hint, failure.steps[1].code)

    actor = ScriptedActor(script)
    replayer = replayer_for(actor)
    scorer = RepairScorer(replayer)

    async def reward(hint):
        return await scorer.reward(failure, hint and Repair(step_id=1, repair_hint=hint), [1])

    assert [await reward(hint) for hint in ("Solve.", "Cheat.", "Break.")] == [1.125, -1.25, None]
    assert scorer.faults == ["the server is down"]
    del actor.requests[:]
    replayer.engine = SimpleNamespace(task=lambda task_id: Task(task_id, "", answers=["4711"]))
    assert [await reward(None), await reward("It is 4711.")] == [-1.25, -1.25] and not actor.requests
