"""Everything that a run stores. A change to what a field means needs a new `format`, and store/migrate.py."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from replay.limits import MAX_SEEDS, MAX_STEPS
from replay.notebook import html_table

Ending = Literal["completed", "turns", "tokens", "context", "deadline", "memory", "crash"]
"""Why an episode stopped. The first four are judged as the world stands; the last three are the actor's fail."""
Fidelity = Literal["exact", "approximate", "not replayable"]
"""Whether a branch of an imported trajectory continues the very conversation that its agent had."""
HintPlace = Literal["user", "result"]
"""Whether a hint is in a user message, or at the end of a tool's result."""
Tool = dict[str, JsonValue]
"""A tool's schema, in OpenAI's shape: {"type": "function", "function": {"name", "description", "parameters"}}."""
FAILURE = "Execution failed."
"""How a world that runs code begins the output of a failed step."""
REASONING_FIELDS = ("reasoning_content", "reasoning")
"""The two names under which servers give and take reasoning as plain text."""


class Value(BaseModel):
    """An immutable part of a record. Fields from later releases are kept as they are."""

    model_config = ConfigDict(frozen=True, extra="allow")


class Record(Value):
    """One stored file, or one line of it."""

    format: Literal[1] = 1


def _sparse(default: Any, description: str) -> Any:
    """A field that most records have no use for. It is left out while it has its default, as in OpenAI's messages."""
    return Field(default=default, description=description, exclude_if=lambda value: value == default)


class Function(Value):
    name: str
    arguments: str
    """JSON text, or whatever the model wrote in its place."""


class ToolCall(Value):
    """A call within a message, in OpenAI's shape."""

    id: str
    type: Literal["function"] = "function"
    function: Function


class Message(Value):
    """One chat message, in OpenAI's shape. An assistant's may have `tool_calls`; each is answered by a `tool` message.

    Attributes:
        role: "system", "user", "assistant" or "tool".
        content: Its text.

    Example:
        `Message(role="user", content="Refund order 7.")`
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: list[ToolCall] = _sparse([], "the calls of an assistant message")
    tool_call_id: str | None = _sparse(None, "the call that a tool message answers")
    written: str | None = _sparse(None, "the model's own text, if the calls were read from it")
    echo: dict[str, JsonValue] = _sparse({}, "fields that the provider wants back unchanged, such as signed reasoning")

    @property
    def reasoning(self) -> str:
        """The thinking that goes back in a field of its own, as plain text."""
        return next((text for name in REASONING_FIELDS if isinstance(text := self.echo.get(name), str) and text), "")


class Call(Value):
    """One tool call, with its result once it has run.

    Attributes:
        name: The tool.
        arguments: By the name of each parameter.
        result: What the tool returned, as text.

    Example:
        `Call(name="refund", arguments={"order": 7})`
    """

    id: str = ""
    name: str
    arguments: dict[str, JsonValue] | str = Field(description="text, as it was written, if it was not a JSON object")
    result: str | None = None
    failed: bool = _sparse(False, "whether the tool was unknown, refused its arguments, or raised")
    echo: dict[str, JsonValue] = _sparse({}, "fields that the provider wants back unchanged")


class ModelCall(Value):
    """One call that a program made to a model, in the shape of the API that it used."""

    route: str
    request: dict[str, Any]
    same: list[str] = _sparse([], "the fields in which null stands for what the call before had in that place")
    response: dict[str, Any] | str | None = Field(description="base64 if it was no JSON object; null if none came")
    status: int = _sparse(200, "the response's HTTP status")
    overlaps: bool = _sparse(False, "whether another call to the actor was waiting")

    @property
    def has_reasoning(self) -> bool:
        """Also where the provider shows none of it."""
        response = self.response if isinstance(self.response, dict) else {}
        parts = response.get("output") or response.get("content") or ()
        return any(part.get("type") in ("reasoning", "thinking", "redacted_thinking") for part in parts)


class ProgramCalls(Value):
    """What a branch needs in order to take a program through one step again."""

    actor: ModelCall
    before: list[ModelCall] = _sparse([], "the side calls since the reply before this one")
    after: list[ModelCall] = _sparse([], "of the last step, the side calls that followed it")


class Step(Value):
    """One actor reply, what it did, and the world's answer.

    An agent that calls tools has `calls`, which is empty for a reply without any. Its `code` and `output` then show
    the same calls and results as text.
    """

    reply: str
    code: str
    output: str
    tokens: int = Field(default=0, description="how many tokens the reply took from the episode's budget")
    prompt_tokens: int = 0
    cached_tokens: int = _sparse(0, "how many of the prompt's tokens the server took from its cache")
    wrote: bool = Field(default=False, description="whether it changed the world, other than by completing the task")
    added: list[Message] | None = Field(default=None, description="what an imported step added to its conversation")
    saw: list[Message] | None = Field(default=None, description="its request, if its agent had rewritten the history")
    failed: bool = Field(default=False, description="whether its code, or one of its calls, ended in an error")
    calls: list[Call] | None = _sparse(None, "null for an agent that writes code")
    followup: list[Message] = _sparse([], "what the user said next")
    written: str | None = _sparse(None, "the model's own text, if the calls were read from it")
    echo: dict[str, JsonValue] = _sparse({}, "fields that the provider wants back unchanged")

    tools: list[Tool] | None = _sparse(None, "those that a program offers from this step on")
    error: str | None = _sparse(None, "what a program's server said in place of a reply")
    program: ProgramCalls | None = _sparse(None, "in a trajectory of a program")


class Verdict(Value):
    passed: bool
    score: float = Field(ge=0, le=1, description="the fraction of the verifier's tests that passed")
    reason: str | None = _sparse(None, "why, in the words of a user's check. A curator sees it only on request")

    def agrees_with(self, other: "Verdict") -> bool:
        """Reasons may differ, as those of a model judge do."""
        return (self.passed, self.score) == (other.passed, other.score)

    def describe(self) -> str:
        """Such as "failed (75% of tests passed)"."""
        percent = round(100 * self.score) if self.score == 1 else min(round(100 * self.score), 99)
        return "passed" if self.passed else f"failed ({percent}% of tests passed)"


FAILED = Verdict(passed=False, score=0.0)


class Episode(Record):
    """The steps that one run of the episode loop added, and how it ended."""

    steps: list[Step] = Field(max_length=MAX_STEPS)
    verdict: Verdict | None = Field(description="null until judged, or if quarantined")
    ending: Ending | None = None
    flags: list[str] = Field(default=[], description="what the actor's code reached for that it must not")
    fault: str | None = Field(default=None, description="why the episode is quarantined")
    patch: str | None = Field(default=None, description="what it changed, in a world that is a repository")
    hint_lost: int | None = _sparse(None, "the step from which a program's history no longer had the hint's place")


class Origin(Value):
    """Where an imported trajectory came from, and what its log did not hold."""

    source: str
    kind: str
    fidelity: Fidelity
    reason: str | None = None
    split: str | None = None
    engine_version: str | None = None
    data_version: str | None = None
    verdict: Verdict | None = Field(default=None, description="the one that was recorded")
    has_prompt: bool = True
    has_code: bool = Field(default=False, description="whether the code is on record, or was taken from the replies")
    missing_outputs: list[int] = []
    turn_tokens: int | None = None
    interruption: str | None = Field(default=None, description="the fault at which the log ends")
    entry: str | None = _sparse(None, "a digest of all that the log holds of it. Equal ones are repeats")


class Trajectory(Episode):
    """An episode played from the start of a task.

    Attributes:
        id: Its name in the run.
        task_id: The task that was played.
        instruction: What the task asked for.
        messages: The opening prompt.
        steps: Each has the actor's `reply`, its `code` or its `calls`, and the world's `output`.
        verdict: Whether it `passed`, its `score`, and perhaps the check's `reason`. None if it was never judged.

    Example:
        ```python
        failure = curator.read_run("runs/demo").failures()[0]
        print(failure.instruction, failure.steps[-1].code)
        ```
    """

    id: str
    task_id: str
    scenario: str | None = Field(default=None, description="unless it is the task's id up to its underscore")
    actor: str
    identity: str = ""
    instruction: str = ""
    messages: list[Message] = Field(min_length=1, description="the opening prompt")
    origin: Origin | None = None
    tools: list[Tool] = _sparse([], "those that the opening request offered")

    @property
    def calls_tools(self) -> bool:
        return bool(self.tools) or any(step.calls is not None for step in self.steps)

    @property
    def is_programs(self) -> bool:
        return bool(self.steps and self.steps[0].program)

    @property
    def replayable(self) -> bool:
        return self.origin is None or self.origin.fidelity != "not replayable"

    @property
    def failed(self) -> bool:
        return self.verdict is not None and not self.verdict.passed

    def without_reason(self) -> "Trajectory":
        """As a curator may see it. A check's reason may hold the answer."""
        return self.model_copy(update={"verdict": self.verdict and self.verdict.model_copy(update={"reason": None})})

    def _repr_html_(self) -> str:
        lines = [("task", self.instruction), ("verdict", self.verdict.describe() if self.verdict else "not judged")]
        for step_id, step in enumerate(self.steps):
            lines += [(f"step {step_id}", step.code or step.reply), ("output", step.output)]
            lines += [("user", message.content) for message in step.followup]
        return html_table(f"{self.id}, by {self.actor}", lines)


class Branch(Episode):
    """An episode played from a trajectory's checkpoint: HINT if it has a hint, else BASE."""

    trajectory_id: str
    identity: str
    step_id: int
    seed: int
    hint: str | None
    drift: list[int] = Field(default=[], description="prefix steps whose output differed harmlessly from the record")
    hint_place: HintPlace | None = _sparse(None, "where the hint stood")
    set_aside: bool = _sparse(False, "whether rows now use another branch of the same hint, step and seed")
    inline_thinking: bool = _sparse(False, "whether its server left thinking in the text, and had no field to get back")


class Check(Record):
    """What came of running a trajectory's code again."""

    trajectory_id: str
    engine: str = Field(description="the hash of the engine's facts")
    status: Literal["reproduces", "drifts", "diverges", "quarantined", "not replayable"]
    step_id: int | None = Field(default=None, description="the step that diverges, or else the first that drifts")
    reason: str | None = None
    recorded: str | None = Field(default=None, description="that step's output around the first difference")
    now: str | None = None
    drift: list[int] = []
    verdict: Verdict | None = None
    filled: list[str] = []


class Agent(Value):
    """What made some imported trajectories, as far as their logs tell."""

    model: str | None
    sampling: dict[str, JsonValue]
    code_rule: str | None = Field(default=None, description="the one that its log format or the user implies")
    chosen: dict[str, JsonValue] = Field(default={}, description="the actor settings that the user gave")
    settings: dict[str, JsonValue] = Field(default={}, description="the actor settings that continue its episodes")


class Usage(Value):
    requests: int = 0
    prompt_tokens: int = 0
    tokens: int = 0
    cached_tokens: int = _sparse(0, "those of `prompt_tokens` that a server took from its cache")

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            requests=self.requests + other.requests,
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            tokens=self.tokens + other.tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
        )

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.tokens


class Repair(Value):
    """A step to go back to, and a hint to give there.

    Attributes:
        step_id: From 0. The replay starts just before this step.
        repair_hint: One or two sentences.

    Example:
        `Repair(step_id=2, repair_hint="Read every page of the results.")`
    """

    step_id: int
    repair_hint: str


class Proposal(Value):
    """What a curator said.

    Attributes:
        raw: Its own text.
        repair: None if that text was no valid repair, or if the curator declined.
        reason: Why the text was no valid repair.
        abstained: Whether the curator declined to give a hint.

    Example:
        `Proposal(raw="", repair=None, abstained=True)`
    """

    raw: str
    repair: Repair | None
    reason: str | None = None
    step_probabilities: list[float] | None = Field(default=None, description="a selector's softmax over the steps")
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = _sparse(0, "how many of the prompt's tokens the server took from its cache")
    abstained: bool = _sparse(False, "the curator declined, which is no invalid repair")
    confidence: float | None = _sparse(None, "from 0 to 1, if `abstain_below` is set")
    saw_reason: bool = _sparse(False, "whether the curator was shown the check's reason")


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
    draw: int = Field(default=0, description="which of a search's candidates it is")


class Search(Value):
    """How a row's repair was chosen. The row's pairs are from other seeds than these."""

    candidates: int
    distinct: int = Field(description="how many of them were valid and different")
    seeds: list[int]


class Pair(Value):
    """HINT and BASE under one seed. A quarantined branch is null."""

    seed: int
    hint: Verdict | None
    base: Verdict | None


class Row(Record):
    """What one system did with one failed trajectory.

    Attributes:
        system: The name of the curator, or of another source of hints.
        trajectory_id: The failure.
        status: "ok" if the repair was replayed, else "invalid", "abstained" or "quarantined".
        repair: The step and the hint, if there are any.
        pairs: For each seed, the verdicts with the hint (`hint`) and without it (`base`).

    Example:
        ```python
        row = curator.read_run("runs/demo").rows()[0]
        print(row.repair, curator.utility(row))
        ```
    """

    system: str
    parent: str | None = None
    actor: str
    identity: str
    trajectory_id: str
    task_id: str
    scenario: str | None = None
    num_steps: int
    status: Literal["ok", "invalid", "quarantined", "abstained"]
    repair: Repair | None = None
    pairs: list[Pair] = Field(default=[], max_length=MAX_SEEDS)
    step_probabilities: list[float] | None = None
    raw: str | None = Field(default=None, description="the curator's text, when it was invalid")
    reason: str | None = Field(default=None, description="why the row is invalid, or lacks a branch")
    drift: list[int] = []
    hint_lost: int | None = _sparse(None, "the first step at which a program had dropped the hint's place")
    leak: bool = Field(default=False, description="the hint holds the expected answer, and the trajectory does not")
    control: Control | None = None
    search: Search | None = None
    seeds: int = Field(
        default=3, gt=0, le=MAX_SEEDS, exclude_if=lambda n: n == 3, description="how many a repair is replayed under"
    )
    recipe: str | None = _sparse(None, "the name that systems share if they differ only in their training seed")
    confidence: float | None = _sparse(None, "the curator's, if it may abstain")
    saw_reason: bool = _sparse(False, "whether the curator was shown the check's reason")
    digests: list[tuple[str, str]] = _sparse([], "for each pair, of what HINT and BASE did. Equal ones are repeats")

    @property
    def replays(self) -> int:
        """How many HINT branches its rates are over."""
        return max(self.seeds, len(self.pairs))

    @property
    def complete(self) -> bool:
        """False when playing it again could fill something in."""
        return self.status != "quarantined" and all(pair.base is not None for pair in self.pairs)

    def _repr_html_(self) -> str:
        lines: list[tuple[str, object]] = [("status", self.status), ("reason", self.reason), ("wrote", self.raw)]
        if self.repair:
            lines += [("step", self.repair.step_id), ("hint", self.repair.repair_hint)]
        for pair in self.pairs:
            hint, base = (verdict.describe() if verdict else "quarantined" for verdict in (pair.hint, pair.base))
            lines.append((f"seed {pair.seed}", f"HINT {hint}, BASE {base}"))
        return html_table(f"{self.system} on {self.trajectory_id}", lines)


def scenario_of(task_id: str, declared: str | None = None) -> str:
    return declared or task_id.partition("_")[0]
