"""What both sides play: API reads and writes on the starter kit's alarm tasks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.rig import fenced
from curator.starter.program import solution
from curator.starter.tasks import StarterTask, starter_tasks
from replay.episode import derive_seed
from replay.protocols import Request
from replay.records import Message, Step, Trajectory


def fresh_tasks() -> Iterator[StarterTask]:
    """Each round takes a new one, so that the engine pays for opening it and its verifier."""
    return (task for task in starter_tasks(0) if task.id.startswith("alarms"))


@dataclass(frozen=True)
class Workload:
    task: StarterTask
    prefix_steps: int = 20
    branch_steps: int = 2

    def prefix(self, label: str = "Prefix") -> list[str]:
        """A login, then one API call per step: a write for every four reads."""
        return [solution(self.task)[0], *(_call(step, label) for step in range(1, self.prefix_steps))]

    def branch(self, seed: int, hint: int, start: int | None = None) -> list[str]:
        """Hint 0 is BASE. It starts after the prefix, unless `start` is an earlier step."""
        start = self.prefix_steps if start is None else start
        turns = range(start, start + self.branch_steps)
        return [self._code(turn, turn - start, derive_seed(seed, self.task.id, turn), hint) for turn in turns]

    def act(self, request: Request) -> str:
        """The same branches, as an actor."""
        replies = [message.content for message in request.messages[1::2]]
        step = next((len(replies) - turn for turn, reply in enumerate(replies) if "Branch" in reply), 0)
        hint = re.search(r"Guidance: Hint (\d+)", request.messages[-1 - 2 * step].content)
        return self._code(len(replies), step, request.seed, int(hint[1]) if hint else 0)

    def trajectory(self, outputs: Sequence[str]) -> Trajectory:
        """`outputs` are those of the prefix and of at least one more step."""
        recorded = zip([*self.prefix(), "pass"], outputs, strict=False)
        return Trajectory(
            id=self.task.id,
            task_id=self.task.id,
            actor="",
            messages=[Message(role="user", content=self.task.instruction)],
            steps=[Step(reply=fenced(code), code=code, output=output) for code, output in recorded],
            verdict=None,
        )

    def _code(self, turn: int, step: int, seed: int, hint: int) -> str:
        """Each branch ends in a state of its own, so that no verdict can be reused. Half of them answer rightly."""
        if step == self.branch_steps - 1:
            answer = self.task.answer(self.task.scenario.right) if (seed + hint) % 2 else "wrong"
            return f"apis.supervisor.complete_task(answer={answer!r})"
        login = "" if turn else f"{solution(self.task)[0]}\n"
        return login + _call(step, f"Branch {hint} {seed}")


def _call(step: int, label: str) -> str:
    if step % 5:
        return f"print(apis.phone.show_alarms(access_token=token, page_index={step} % 2))"
    return f'print(apis.phone.create_alarm(access_token=token, time="07:30", label="{label} {step}"))'
