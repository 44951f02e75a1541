"""What the episode loop needs from a model and from an environment."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import JsonValue

from replay.errors import CheckFault, Fault
from replay.progress import Progress
from replay.records import Call, Ending, HintPlace, Message, Record, Step, Tool, Trajectory, Usage, Verdict

W = TypeVar("W", bound="World")
Facts = dict[str, JsonValue]
"""Named values that can change an outcome. An identity is their hash."""


@dataclass(frozen=True)
class Wire:
    """A program's request as its server is to get it."""

    route: str
    """The path after /v1/. A method other than POST stands before it."""
    body: Any
    """A JSON object, or else bytes."""
    headers: Mapping[str, str] = field(default_factory=dict)
    query: str = ""
    hint_follows_result: bool = False
    """Whether it is a branch's first, and has the hint as a user message after a tool's result."""


@dataclass(frozen=True)
class Response:
    """What a program gets back."""

    body: Any
    status: int = 200


@dataclass(frozen=True)
class Reply:
    """A model's turn. Samplers that work on ids also give the exact ids that they read and sampled.

    Attributes:
        text: What the model wrote.
        tokens: How many tokens it wrote.
        prompt_tokens: How many it read.
        calls: The tools that it calls.

    Example:
        `Reply("", tokens=12, calls=[Call(name="refund", arguments={"order": 7})])`
    """

    text: str
    tokens: int
    prompt_tokens: int = 0
    prompt_ids: Sequence[int] = ()
    token_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    cache: object = field(default=None, repr=False, compare=False)
    calls: Sequence[Call] = ()
    written: str | None = None
    """The model's own text, if `calls` were read from it. `text` is then what stood around them."""
    echo: Mapping[str, JsonValue] = field(default_factory=dict)
    cached_tokens: int = 0
    """How many of `prompt_tokens` a server took from its cache."""
    cut_off: bool = False
    """Whether it reached its limit of tokens, so that its end is no finished action."""

    response: Response | None = field(default=None, repr=False)
    """The server's own answer to the request's `wire`."""


@dataclass(frozen=True)
class Request:
    """What an actor is asked at one step.

    Attributes:
        messages: The conversation so far.
        seed: For sampling. It is the same in HINT and BASE.
        max_tokens: The most that the reply may take.
        previous: The conversation's last reply, whose `cache` the model may continue from.
        tools: The schemas of the tools on offer, in OpenAI's shape.

    Example:
        ```python
        chat = [message.model_dump() for message in request.messages]
        ```
    """

    messages: Sequence[Message]
    seed: int
    max_tokens: int
    previous: Reply | None = None
    tools: Sequence[Tool] = ()
    wire: Wire | None = field(default=None, repr=False)
    """The same request in the shape in which a program made it."""


class Actor(Protocol):
    """A chat model with its sampling settings.

    Example:
        ```python
        class Quitter:
            async def reply(self, request: curator.Request) -> curator.Reply:
                return curator.Reply("I cannot do that.", tokens=5)
        ```
    """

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
    system: str = ""
    tools: Sequence[Tool] = ()
    later_tools: Mapping[int, Sequence[Tool]] = field(default_factory=dict)
    """Those that are offered only from a later turn of the user's, counted from 0."""
    exact: bool = False
    """Whether a recorded call must give the same result again. Otherwise another result is harmless drift."""
    is_program: bool = False
    """Whether its world is a `Program`, which makes the requests itself."""
    tools_unknown: bool = False
    """Whether it has tools that its engine can tell only once it has opened the task."""
    answers: Sequence[str] = field(default=(), repr=False)
    """The expected answer's parts, for telling whether a hint gives it away. No curator or actor sees them."""

    @property
    def has_tools(self) -> bool:
        return bool(self.tools) or self.tools_unknown

    def tools_at(self, user_turn: int) -> list[Tool]:
        return [*self.tools, *(tool for turn, own in self.later_tools.items() if turn <= user_turn for tool in own)]


@dataclass(frozen=True)
class Action:
    """What a reply asks of the world: code to run, or calls to make. A reply with no call answers the user."""

    code: str = ""
    calls: Sequence[Call] = ()
    answer: str = ""
    """What an agent that calls tools says, without its thinking."""
    step: Step | None = None
    response: Response | None = None
    """A program gets the whole reply: the server's response, or else one that is written from `step`."""


@dataclass(frozen=True)
class Cue:
    """How a program goes on after its prefix. With a prefix and no `later` steps, it is only checked."""

    later: Sequence[Step] = ()
    """The trajectory's steps from the checkpoint on. The first request must be theirs."""
    hint: str | None = None
    place: HintPlace = "user"
    advice: str | None = None
    """The lessons, for the system prompt of each step."""


@dataclass(frozen=True)
class Asked:
    """A program's next call to the actor, with the hint and the lessons in it."""

    messages: Sequence[Message] | None
    """None if they are those of the call before, with that step's reply and results."""
    tools: Sequence[Tool]
    wire: Wire


@dataclass(frozen=True)
class Result:
    """Of one call."""

    text: str
    failed: bool = False


@dataclass(frozen=True)
class Outcome:
    """The world's answer to an action: the `output` of code, or `results` in the order of the calls."""

    output: str = ""
    ending: Ending | None = None
    wrote: bool = False
    failed: bool = False
    results: Sequence[Result] = ()
    followup: Sequence[Message] = ()
    """The user's next turn."""
    asked: Asked | None = None
    step: Step | None = None
    """A program's next call, and the step with what that call shows of its results."""


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    flags: Sequence[str] = ()
    patch: str | None = None
    """What the episode changed, in a world that is a repository."""
    footprint: Record | None = field(default=None, compare=False)
    """What a user's world read and reached for in this episode."""
    steps: Sequence[Step] | None = None
    """A program's, since a sub-agent's results may have come many steps later."""
    hint_lost: int | None = None
    side_usage: Usage = field(default_factory=Usage)


class Unjudged(CheckFault):
    """A program gave no verdict."""

    steps: Sequence[Step] = ()


class Unrepeatable(Exception):
    """A world was lost, and the steps that this episode added did not come out the same in its replacement.

    The episode starts again. One that is a `Fault` too is never scored, however often it comes.
    """


class Killed(Fault, Unrepeatable):
    """Something outside ended a sandbox or a program, so its episode starts again."""


class Displaced(Fault, Unrepeatable):
    """The world was lost with the engine that held it, which may or may not have been the actor's doing."""


class World(Protocol):
    """One task's state. It serves one episode, or stays paused as a checkpoint and is forked."""

    @property
    def drift(self) -> Sequence[int]:
        """The prefix steps whose output differed harmlessly from their record."""

    async def execute(self, action: Action) -> Outcome: ...

    async def fork(self) -> "World": ...

    async def judge(self) -> Judgement: ...

    async def close(self) -> None: ...


@asynccontextmanager
async def closed_after(world: W) -> AsyncIterator[W]:
    try:
        yield world
    finally:
        await world.close()


class Program(World, Protocol):
    """A world that has its own loop, and calls the actor."""

    async def begin(self, cue: Cue) -> Asked | None:
        """Run it through its prefix, up to its next call. None if it ends first. Only then is `drift` known."""


class Engine(Protocol):
    """Worlds to play tasks in."""

    def task(self, task_id: str) -> Task: ...

    async def open(self, task_id: str, prefix: Sequence[Step] = ()) -> World:
        """The world after `prefix`. Raises `Fault` if the task is broken or the prefix does not reproduce."""


class TaskSet(Protocol):
    """Tasks of one kind of world, before any engine runs. Callers know nothing else of that kind."""

    @property
    def test_tasks(self) -> Collection[str]:
        """Those on which no hint may be tried."""

    def task_ids(self) -> set[str]: ...

    def splits(self) -> Mapping[str, Sequence[str]]:
        """The ids in each split, and in any other group that has a name."""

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
