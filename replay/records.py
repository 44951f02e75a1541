"""Everything that a run stores. A change to what a field means needs a new `format` and a migration."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from replay.limits import MAX_STEPS

Ending = Literal["completed", "turns", "tokens", "context", "deadline", "memory", "crash"]
"""Why an episode stopped. The first four are judged as the world stands; the last three are the actor's fail."""


class Value(BaseModel):
    """An immutable part of a record. Fields from later releases are kept as they are."""

    model_config = ConfigDict(frozen=True, extra="allow")


class Record(Value):
    """One stored file, or one line of it."""

    format: Literal[1] = 1


class Message(Value):
    role: Literal["system", "user", "assistant"]
    content: str


class Step(Value):
    """One actor reply, its code, and the world's output."""

    reply: str
    code: str
    output: str
    tokens: int = Field(default=0, description="how many tokens the reply took from the episode's budget")
    prompt_tokens: int = 0
    wrote: bool = Field(default=False, description="whether it changed the world, other than by completing the task")


class Verdict(Value):
    passed: bool
    score: float = Field(ge=0, le=1, description="the fraction of the verifier's tests that passed")


FAILED = Verdict(passed=False, score=0.0)


class Episode(Record):
    """The steps that one run of the episode loop added, and how it ended."""

    steps: list[Step] = Field(max_length=MAX_STEPS)
    verdict: Verdict | None = Field(description="null until judged, or if quarantined")
    ending: Ending | None = None
    flags: list[str] = Field(default=[], description="what the actor's code reached for that it must not")
    fault: str | None = Field(default=None, description="why the episode is quarantined")


class Trajectory(Episode):
    """An episode played from the start of a task."""

    id: str
    task_id: str
    actor: str
    identity: str = ""
    instruction: str = ""
    messages: list[Message] = Field(min_length=1, description="the opening prompt")

    @property
    def failed(self) -> bool:
        return self.verdict is not None and not self.verdict.passed


class Branch(Episode):
    """An episode played from a trajectory's checkpoint: HINT if it has a hint, else BASE."""

    trajectory_id: str
    identity: str
    step_id: int
    seed: int
    hint: str | None
    drift: list[int] = Field(default=[], description="prefix steps whose output differed harmlessly from the record")


class Repair(Value):
    step_id: int
    repair_hint: str


class Proposal(Value):
    """What a curator said. `repair` is null, with the `reason`, when that was not a valid repair."""

    raw: str
    repair: Repair | None
    reason: str | None = None
    tokens: int = 0
    prompt_tokens: int = 0


class Control(Value):
    """How a control's row differs from a repair's. With an empty hint, its HINT side is played with none."""

    of: str = Field(description="the system that it is a control for")
    base_step_id: int
    hint_seeds: list[int]


class StoredProposal(Record):
    """A proposal, kept so that a continued run replays the same repair and asks no curator twice."""

    system: str
    trajectory_id: str
    proposal: Proposal
    control: Control | None = None


class Pair(Value):
    """HINT and BASE under one seed. A quarantined branch is null."""

    seed: int
    hint: Verdict | None
    base: Verdict | None


class Row(Record):
    """What one system did with one failed trajectory."""

    system: str
    parent: str | None = None
    actor: str
    identity: str
    trajectory_id: str
    task_id: str
    num_steps: int
    status: Literal["ok", "invalid", "quarantined"]
    repair: Repair | None = None
    pairs: list[Pair] = Field(default=[], max_length=3)
    raw: str | None = Field(default=None, description="the curator's text, when it was invalid")
    reason: str | None = Field(default=None, description="why the row is invalid, or lacks a branch")
    drift: list[int] = []
    leak: bool = Field(default=False, description="the hint holds the expected answer, and the trajectory does not")
    control: Control | None = None

    @property
    def complete(self) -> bool:
        """False when playing it again could fill something in."""
        return self.status != "quarantined" and all(pair.base is not None for pair in self.pairs)


def scenario_of(task_id: str) -> str:
    return task_id.partition("_")[0]
