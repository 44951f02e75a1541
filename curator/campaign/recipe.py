"""A campaign's settings, and the adapters and systems that CuratorRL published."""

from collections.abc import Collection
from dataclasses import astuple, dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from curator.curators.plugins import Hint
from replay.settings.engines import AnyEngineSettings, AppWorldSettings
from replay.settings.loader import Config
from replay.settings.schema import ActorSettings

SUPERVISED, GRPO = "step2_supervision", "step3_grpo"
SFT = {"joint_sft": "joint", "selector_sft": "selector", "decoder_sft": "decoder"}
DPO = {"joint_dpo": ("joint", "joint_sft"), "decoder_dpo": ("decoder", "decoder_sft")}


@dataclass(frozen=True)
class Parts:
    """The stages that make a curator: one that is joint, or a selector and a decoder."""

    first: str
    decoder: str | None = None


_PUBLISHED_ARMS = {
    "R6-SFT": Parts("joint_sft"),
    "R2-SFT": Parts("selector_sft", "decoder_sft"),
    "R4-SFT": Parts("selector_sft", "decoder_sft"),
    "R2-DPO": Parts("selector_sft", "decoder_dpo"),
}
ARMS = _PUBLISHED_ARMS | {"Joint-DPO": Parts("joint_dpo")}
"""What each GRPO arm starts from."""
SYSTEMS = {
    "Joint zero-shot": Parts("base"),
    "Joint SFT": Parts("joint_sft"),
    "Joint DPO": Parts("joint_dpo"),
    "Factorized zero-shot": Parts("base", "base"),
    "Factorized SFT": Parts("selector_sft", "decoder_sft"),
    "Factorized SFT + DPO decoder": Parts("selector_sft", "decoder_dpo"),
    **{f"GRPO {arm}": Parts(arm) for arm in _PUBLISHED_ARMS},
}
RECOMMENDED, DECLINING, TEACHER = "Recommended", "Recommended, declining", "Teacher"
OWN = "recommended"
"""The stage and the folder of our own recipe."""
TRAINED = {name: parts for name, parts in SYSTEMS.items() if parts.first != "base"}
TRAINED |= {"GRPO Joint-DPO": Parts("Joint-DPO"), RECOMMENDED: Parts(OWN)}
FORMS = ("Joint SFT", "Factorized SFT")


def adapters_for(systems: Collection[str]) -> list[str]:
    """The stages that train these systems and what those start from, in order."""
    needed = {name for system in systems if system in TRAINED for name in astuple(TRAINED[system])}
    needed |= {name for arm in ARMS if arm in needed for name in astuple(ARMS[arm])}
    needed |= {DPO[name][1] for name in DPO if name in needed}
    return [name for name in (*SFT, *DPO, *ARMS, OWN) if name in needed]


def goes_on_from(system: str, form: str) -> bool:
    return system != form and TRAINED[form].first in adapters_for([system])


class OwnRecipe(Config):
    """Our own recipe for a joint curator. Its tables change those of the campaign."""

    label: dict[str, Any] = Field(
        default={"baseline": "failure", "early_stop": True}, description="Changes to the campaign's `label` table."
    )
    sft: dict[str, Any] = Field(default={}, description="Changes to the campaign's `sft` table.")
    dpo: dict[str, Any] = Field(default={}, description="Changes to the campaign's `dpo` table.")
    rounds: int = Field(
        default=0, ge=0, le=20, description="After SFT, rounds of DPO against the curator's own failed repairs."
    )


ActorArm = Literal["CANOPY", "Own passes", "Repairs", "Repairs, then CANOPY"]


class ActorArmsConfig(Config):
    arms: list[ActorArm] = Field(
        default=[*get_args(ActorArm)], min_length=1, description="The arms to train. A tie goes to the earlier."
    )
    tokens: int = Field(
        default=0, ge=0, description="Each arm's budget, if `Repairs` is left out. With 0, it is what labelling took."
    )
    distil: dict[str, Any] = Field(default={}, description="A config of `curator actor distil`.")
    also: list[str] = Field(default=[], description="Splits that the arms play beside validation and Dev.")

    @model_validator(mode="after")
    def _equal(self) -> Self:
        if self.tokens and "Repairs" in self.arms:
            raise ValueError("`Repairs` takes as many tokens as labelling does. Leave out that arm, or `tokens`")
        return self


class Tasks(Config):
    train: str = Field(default="train", description="The tasks that the actor and the curators are trained on.")
    validation: str = Field(
        default="", description="The tasks on which a curator is chosen, by default every fourth scenario of `train`."
    )
    dev: str = Field(default="dev", description="The tasks that the final figures come from.")
    include_held_out: bool = Field(default=False, description="Also train and choose on tasks that are held out.")


class EvaluatedActor(Config):
    """An actor whose failures are repaired: the trained one after `step` steps, unless `actor.name` is another."""

    step: int = Field(default=0, ge=0, description="The training steps that this actor has had.")
    actor: ActorSettings = Field(default=ActorSettings(), description="Settings that replace the trained actor's.")
    label_episodes: int = Field(default=1, ge=0, description="Episodes per training task, whose failures are labelled.")
    validation_episodes: int = Field(default=1, gt=0, description="Episodes per validation task.")
    dev_episodes: int = Field(default=1, gt=0, description="Episodes per Dev task.")


class CampaignConfig(Config):
    """The tables of the stages are those of their commands. The campaign fills in their inputs and `out`."""

    out: str = Field(description="The campaign's folder.")
    name: str = Field(
        default="",
        pattern=r"^[\w-]*$",
        description="With one, the release has only the chosen curator and actor, in adapters/NAME and results/NAME.",
    )
    seed: int | None = Field(
        default=None, ge=0, lt=2**32, description="A seed that replaces those of the stages' own tables."
    )
    training_seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(
        default=[], description="Train each curator once under each of these. The release holds the first."
    )
    systems: list[str] = Field(
        default=[*SYSTEMS],
        min_length=1,
        description="What to train and evaluate: CuratorRL's ten, `GRPO Joint-DPO`, `Recommended` and `Teacher`.",
    )
    better_form: bool = Field(
        default=False, description="Train on only from `Joint SFT` or `Factorized SFT`, whichever wins on validation."
    )
    all_on_dev: bool = Field(
        default=True, description="Evaluate every trained curator on Dev, and not only the one that validation chose."
    )
    single_hints: list[Annotated[Hint, Field(min_length=1)]] = Field(
        default=[], description="Hints for all failures. The best on validation is a system on Dev."
    )
    actor_arms: ActorArmsConfig | None = Field(
        default=None, description="With this table, the actor is also trained in four ways, at equal tokens."
    )
    concurrency: int = Field(default=32, gt=0, le=4096, description="Episodes that are played at once.")
    engine: AnyEngineSettings = Field(default=AppWorldSettings(), description="The world of every stage.")
    tasks: Tasks = Field(default=Tasks(), description="The tasks of each split.")
    actors: dict[str, EvaluatedActor] = Field(
        min_length=1, description="The actors whose failures are repaired, by name."
    )

    build: dict[str, Any] | None = Field(
        default=None, description="A config of `curator starter build`, to make the models too."
    )
    canopy: dict[str, Any] = Field(description="A config of `curator actor train`.")
    label: dict[str, Any] = Field(description="A config of `curator label`.")
    sft: dict[str, Any] = Field(description="A config of `curator train sft`.")
    dpo: dict[str, Any] = Field(description="A config of `curator train dpo`.")
    grpo: dict[str, dict[str, Any]] = Field(default={}, description="A config of `curator train grpo` for each arm.")
    recommended: OwnRecipe = Field(default=OwnRecipe(), description="How the system `Recommended` is trained.")
    eval: dict[str, Any] = Field(default={}, description="A config of `curator eval`.")

    @property
    def adapters(self) -> list[str]:
        """Those that it may train."""
        return adapters_for(self.systems)

    @model_validator(mode="after")
    def _whole(self) -> Self:
        known = [*(SYSTEMS | TRAINED), TEACHER]
        if unknown := [name for name in self.systems if name not in known]:
            raise ValueError(f"{unknown[0]!r} is none of the systems: {', '.join(known)}")
        if not self.adapters:
            raise ValueError("systems names no curator that is trained")
        if len(set(self.training_seeds)) < len(self.training_seeds):
            raise ValueError("training_seeds holds a seed twice")
        arms = [name for name in self.adapters if name in ARMS]
        if not set(arms) <= set(self.grpo) <= set(ARMS):
            raise ValueError(f"grpo needs a table for each of {', '.join(arms or ARMS)}, and no other")
        if not any(evaluated.label_episodes for evaluated in self.actors.values()):
            raise ValueError("no actor has label_episodes, so there would be nothing to train on")
        if self.better_form and not set(FORMS) <= set(self.systems):
            raise ValueError(f"better_form needs both {' and '.join(FORMS)} among the systems")
        if self.actor_arms and [evaluated.step for evaluated in self.actors.values()] != [0]:
            raise ValueError("with actor_arms, actors must have just the one actor that they train, at step 0")
        return self
