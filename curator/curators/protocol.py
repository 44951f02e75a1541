"""Curators: what reads a failure and proposes a repair."""

import math
import operator
import random
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Protocol

from pydantic import BeforeValidator, Field

from curator.curators.prompt_text import Fits, PromptFormat, Role
from replay.episode import derive_seed
from replay.limits import MAX_OUTPUT_CHARS
from replay.protocols import Actor, Reply, Request
from replay.records import Proposal, Trajectory
from replay.settings.schema import ModelSettings

PROMPT_KEYS: dict[Role, str] = {"joint": "prompt", "selector": "selector_prompt", "decoder": "decoder_prompt"}
GENERAL_PROMPTS = {key: f"prompts/curator/{role}_v1.txt" for role, key in PROMPT_KEYS.items()}
"""These speak of no particular world."""
APPWORLD_PROMPTS = {key: f"prompts/factorized_curator/{role}_v1.txt" for role, key in PROMPT_KEYS.items()}
SEES_REASON = " (sees the check's reason)"
"""Follows the name of such a system."""
UNREADABLE = Proposal(raw="", repair=None, reason="the trajectory has no step, or does not fit the curator's context")


class Curator(Protocol):
    """Reads a failed trajectory, and proposes a step to go back to and a hint.

    The trajectory's verdict has the check's reason only if the curator has the attribute `sees_reason = True`.

    Example:
        class LastStep:
            async def propose(self, trajectory, draw=0):
                repair = curator.Repair(step_id=len(trajectory.steps) - 1, repair_hint="Check the answer first.")
                return curator.Proposal(raw=repair.repair_hint, repair=repair)
    """

    async def propose(self, trajectory: Trajectory, draw: int = 0) -> Proposal:
        """Above temperature 0, each `draw` is another sample. Raises `Fault` if the model cannot be asked."""


class Selector(Protocol):
    async def probabilities(self, trajectory: Trajectory) -> Sequence[float] | None:
        """One for each step. None if the trajectory cannot be read."""


class CuratorSettings(ModelSettings):
    """With a `decoder`, the curator is factorized and `name` is its selector."""

    incidental: ClassVar[set[str]] = ModelSettings.incidental | {
        *("decoder", "base", "base_revision", "selector_prompt", "decoder_prompt")
    }
    optional: ClassVar[set[str]] = ModelSettings.optional | {"first_step", "abstain_below", "sees_reason"}

    decoder: str = Field(default="", description="The model that writes the hint, if `name` is only to pick the step.")
    base: str = Field(default="", description="The model to put the adapter on, in place of the one that it names.")
    base_revision: str = Field(default="", description="The hub commit, branch or tag of that base.")
    prompt: str = Field(default=GENERAL_PROMPTS["prompt"], description="A joint curator's prompt file.")
    selector_prompt: str = Field(default=GENERAL_PROMPTS["selector_prompt"], description="A selector's prompt file.")
    decoder_prompt: str = Field(default=GENERAL_PROMPTS["decoder_prompt"], description="A decoder's prompt file.")
    first_step: Literal[0, 1] = Field(default=0, description="The number that the curator knows the first step by.")
    temperature: float = Field(default=0.0, ge=0, description="The sampling temperature, where 0 is greedy.")
    turn_tokens: int = Field(
        default=192,
        gt=0,
        description="The most tokens in an answer: more after training on long hints, and 4,096 with a `url`.",
    )
    output_chars: int = Field(
        default=2000, gt=0, le=MAX_OUTPUT_CHARS, description="How many characters of each output the curator reads."
    )
    abstain_below: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Decline when the confidence is lower. With 0 it never does, and rows record the confidence.",
    )
    sees_reason: bool = Field(
        default=False,
        exclude_if=operator.not_,
        description="Show the curator the check's reason, which may hold the answer. Its rows say so.",
    )

    def form(self, role: Role, fits: Fits | None = None) -> PromptFormat:
        prompt = getattr(self, PROMPT_KEYS[role])
        return PromptFormat(role, prompt, self.output_chars, self.first_step, fits, self.sees_reason)


NamedCurator = Annotated[CuratorSettings, BeforeValidator(lambda v: {"name": v} if isinstance(v, str) else v)]
"""A table of settings, or only a name."""


class HintWriter:
    """A chat model that writes a whole repair, or the hint for a given step."""

    def __init__(self, model: Actor, form: PromptFormat, settings: CuratorSettings) -> None:
        self._model, self._form = model, form
        self._max_tokens, self._least = settings.turn_tokens, settings.abstain_below

    async def write(
        self, trajectory: Trajectory, draw: int, step_id: int | None = None
    ) -> tuple[Proposal, Reply | None]:
        seed, steps = derive_seed(trajectory.id, *([draw] if draw else [])), trajectory.steps
        for messages in self._form.inputs(self._form.task(trajectory), steps, step_id) if steps else ():
            if reply := await self._model.reply(Request(messages, seed, self._max_tokens)):
                used = {
                    "tokens": reply.tokens,
                    "prompt_tokens": reply.prompt_tokens,
                    "cached_tokens": reply.cached_tokens,
                    "saw_reason": bool(self._form.reason(trajectory)),
                }
                proposal = self._form.parse(reply.text, len(steps), step_id).model_copy(update=used)
                return self._weigh(proposal, reply), reply
        return UNREADABLE, None

    def _weigh(self, proposal: Proposal, reply: Reply) -> Proposal:
        if self._least is None or proposal.repair is None:
            return proposal
        sure = confidence(reply.logprobs)
        declined = {"repair": None, "abstained": True, "reason": f"its confidence is below {self._least:g}"}
        return proposal.model_copy(update={"confidence": sure} | (declined if sure < self._least else {}))


def confidence(logprobs: Sequence[float]) -> float:
    """The probability of the answer's least likely token. One doubtful word can make a hint false."""
    return round(math.exp(min(logprobs)), 4)


class JointCurator:
    """The step and the hint from one generation."""

    def __init__(self, model: Actor, settings: CuratorSettings, fits: Fits | None = None) -> None:
        self._writer = HintWriter(model, settings.form("joint", fits), settings)

    async def propose(self, trajectory: Trajectory, draw: int = 0) -> Proposal:
        return (await self._writer.write(trajectory, draw))[0]


class FactorizedCurator:
    """The selector's likeliest step, the earliest on a tie, and the decoder's hint for it."""

    def __init__(self, selector: Selector, decoder: HintWriter, *, greedy: bool = True) -> None:
        self._selector, self._decoder, self._greedy = selector, decoder, greedy

    async def propose(self, trajectory: Trajectory, draw: int = 0) -> Proposal:
        chances = await self._selector.probabilities(trajectory)
        if chances is None:
            return UNREADABLE
        step_id = chances.index(max(chances)) if self._greedy else draw_step(chances, trajectory.id, draw)
        proposal, _ = await self._decoder.write(trajectory, draw, step_id)
        return proposal.model_copy(update={"step_probabilities": list(chances)})


def draw_step(chances: Sequence[float], trajectory_id: str, draw: int) -> int:
    return random.Random(derive_seed("step", trajectory_id, draw)).choices(range(len(chances)), chances)[0]


def prompts_for(calls_tools: bool) -> dict[str, str]:
    """For episodes whose world is not at hand."""
    return GENERAL_PROMPTS if calls_tools else APPWORLD_PROMPTS
