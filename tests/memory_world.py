"""A world that lives in the test's own process, for tests whose subject is not a real environment."""

import asyncio
from dataclasses import dataclass, field, replace

from benchmarks.rig import fenced
from replay.errors import TaskFault
from replay.protocols import Action, Judgement, Outcome, Task
from replay.records import FAILURE, Message, Step, Trajectory, Verdict
from replay.worlds.prefix import replay_steps

TASK_IDS = [f"sum-{number:02}_1" for number in range(30)]
ANSWER = "10"
SOLUTION = ["add 1", "add 2", "add 3", "add 4", f"answer {ANSWER}"]
WRONG = "answer unknown"
_SUPERVISOR = {"first_name": "A", "last_name": "B", "email": "a@example.com", "phone_number": "0"}


@dataclass(eq=False)
class MemoryWorld:
    """Keeps a total. The code `add N` raises it, `answer TEXT` ends the episode, and any other code fails.

    The verifier has two tests: the answer is right, and the total has not gone past it. So a wrong answer scores 0.5.
    """

    engine: "MemoryEngine"
    total: int = 0
    answer: str | None = None
    drift: list[int] = field(default_factory=list)

    def __post_init__(self):
        self.engine.live.add(self)

    async def execute(self, action):
        await self._wait()
        self.engine.executed.append(action.code)
        match action.code.split():
            case ["add", number]:
                self.total += int(number)
                return Outcome(f"The total is {self.total}.", wrote=True)
            case ["answer", text]:
                self.answer = text
                return Outcome("Done.", ending="completed")
        return Outcome(f"{FAILURE} Unknown command.", failed=True)

    async def fork(self):
        await self._wait()
        return replace(self)

    async def judge(self):
        await self._wait()
        tests = [self.answer == ANSWER, self.total <= int(ANSWER)]
        return Judgement(Verdict(passed=all(tests), score=sum(tests) / len(tests)))

    async def close(self):
        self.engine.live.discard(self)

    async def _wait(self):
        """Other episodes run meanwhile, as they do while a real world works."""
        assert self in self.engine.live, "the world was used after it was closed"
        await asyncio.sleep(0)


@dataclass
class MemoryEngine:
    live: set[MemoryWorld] = field(default_factory=set)
    opened: list[str] = field(default_factory=list)
    """The task of each world that was opened. Forks are not listed."""
    executed: list[str] = field(default_factory=list)

    def task(self, task_id):
        if task_id not in TASK_IDS:
            raise TaskFault(f"there is no task {task_id}")
        return Task(task_id, "Add up 1, 2, 3 and 4.", {"supervisor": _SUPERVISOR}, answers=[ANSWER])

    async def open(self, task_id, prefix=()):
        self.opened.append(self.task(task_id).id)
        world = MemoryWorld(self)
        try:
            world.drift = await replay_steps(world.execute, prefix)
        except BaseException:
            await world.close()
            raise
        return world


async def play_codes(task_id, codes, engine):
    """The trajectory of an actor that writes `codes`, on any engine that runs code."""
    world = await engine.open(task_id)
    steps = []
    for code in codes:
        outcome = await world.execute(Action(code))
        steps.append(Step(reply=fenced(code), code=code, output=outcome.output, failed=outcome.failed, tokens=10))
    verdict, opening = (await world.judge()).verdict, [Message(role="user", content="Do it.")]
    await world.close()
    return Trajectory(
        id=f"{task_id}-t", task_id=task_id, actor="scripted", messages=opening, steps=steps, verdict=verdict
    )
