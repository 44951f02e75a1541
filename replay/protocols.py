"""What the episode loop needs from a model and from an environment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import JsonValue

from replay.records import Ending, Message, Step, Verdict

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


@dataclass(frozen=True)
class Outcome:
    output: str
    ending: Ending | None = None
    wrote: bool = False


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    flags: Sequence[str] = ()


class Unrepeatable(Exception):
    """A world was lost, and the steps that this episode added did not come out the same in its replacement."""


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
    """A set of tasks, and worlds to play them in."""

    def task(self, task_id: str) -> Task: ...

    def answers(self, task_id: str) -> Sequence[str]:
        """The expected answer's parts, for telling whether a hint gives it away. No curator or actor sees them."""

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> World:
        """The world after `prefix`. Raises `Fault` if the task is broken or the prefix does not reproduce."""
