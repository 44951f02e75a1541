import pytest

from replay.protocols import Outcome
from replay.records import FAILURE, Step
from replay.worlds.prefix import Diverged, replay_steps


def giving(outcome):
    async def execute(action):
        return outcome

    return execute


@pytest.mark.parametrize("calls", [None, []], ids=["code", "tools"])
async def test_a_silent_step_that_now_goes_past_the_memory_cap_does_not_reproduce(calls):
    step = Step(reply="", code="", output="", calls=calls)
    with pytest.raises(Diverged, match=r"step 0 .* now ends the episode \(memory\)"):
        await replay_steps(giving(Outcome("", "memory")), [step])


async def test_a_step_that_broke_its_episode_off_reproduces_if_it_does_so_again():
    step = Step(reply="", code="hang", output=f"{FAILURE} It hung.", failed=True)
    assert await replay_steps(giving(Outcome(step.output, "deadline", failed=True)), [step]) == []
