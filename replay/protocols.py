"""What the episode loop needs from a model and from an environment."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pydantic import JsonValue

from replay.errors import Fault
from replay.progress import Progress
from replay.records import Ending, Message, Step, Trajectory, Verdict

FAILURE = "Execution failed."
"""How the output of a failed step begins, in every kind of world."""

Facts = dict[str, JsonValue]
"""Named values that can change an outcome. An identity is their hash."""


@dataclass(frozen=True)
class Reply:
    """A model's turn. Samplers that work on ids also give the exact ids that they read and sampled."""

    text: str
    tokens: int
    prompt_tokens: int = 0
    prompt_ids: Sequence[int] = ()
    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    cache: object = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Request:
    """`previous` is the conversation's last reply, whose `cache` the model may continue from."""

    messages: Sequence[Message]
    seed: int
    max_tokens: int
    previous: Reply | None = None


class Actor(Protocol):
    """A chat model with its sampling settings."""

    async def reply(self, request: Request) -> Reply | None:
        """None means that the messages do not fit the model's context. Raises `Fault` or `Fatal`."""


@dataclass(frozen=True)
class Task:
    id: str
    instruction: str
    details: Mapping[str, JsonValue] = field(default_factory=dict)
    """Whatever else a prompt may mention."""
    scenario: str | None = None
    """Unless it is the id up to its underscore."""


@dataclass(frozen=True)
class Outcome:
    output: str
    ending: Ending | None = None
    wrote: bool = False


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    flags: Sequence[str] = ()
    patch: str | None = None
    """What the episode changed, in a world that is a repository."""


class Unrepeatable(Exception):
    """A world was lost, and the steps that this episode added did not come out the same in its replacement.

    The episode starts again. One that is a `Fault` too is never scored, however often it comes.
    """


class Displaced(Fault, Unrepeatable):
    """The world was lost with the engine that held it, which may or may not have been the actor's doing."""


class World(Protocol):
    """One task's state. It serves one episode, or stays paused as a checkpoint and is forked."""

    @property
    def drift(self) -> Sequence[int]:
        """The prefix steps whose output differed harmlessly from their record."""

    async def execute(self, code: str) -> Outcome: ...

    async def fork(self) -> "World": ...

    async def judge(self) -> Judgement: ...

    async def close(self) -> None: ...


class Engine(Protocol):
    """Worlds to play tasks in."""

    def task(self, task_id: str) -> Task: ...

    def answers(self, task_id: str) -> Sequence[str]:
        """The expected answer's parts, for telling whether a hint gives it away. No curator or actor sees them."""

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> World:
        """The world after `prefix`. Raises `Fault` if the task is broken or the prefix does not reproduce."""


class TaskSet(Protocol):
    """Tasks of one kind of world, before any engine runs. Callers know nothing else of that kind."""

    @property
    def test_tasks(self) -> Collection[str]:
        """Those on which no hint may be tried."""

    def task_ids(self) -> set[str]: ...

    def select(self, selection: str) -> list[str]:
        """The ids that a user means by splits, ids and the like. Raises `BadInput`."""

    def task(self, task_id: str) -> Task: ...

    def scenario(self, task_id: str) -> str:
        """Tasks of one scenario are alike, so training and evaluation never share one."""

    def difficulty(self, task_id: str) -> int:
        """From 1 up, or 0 if it is not known."""

    def facts(self) -> Facts: ...

    def open(self) -> AbstractAsyncContextManager[Engine]: ...

    async def export(
        self, runs: Sequence[Sequence[Trajectory]], folder: Path, name: str, progress: Progress
    ) -> list[str]:
        """Write runs, of one episode per task each, for the benchmark's own scorer. Returns the commands for it."""
