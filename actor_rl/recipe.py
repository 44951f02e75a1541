"""The settings of reinforcement learning. The defaults are those that CANOPY published."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from actor_rl.gpu_layout import Node
from replay.limits import MAX_STEPS
from replay.settings.loader import Config, Settings
from replay.settings.schema import PlaySettings

CHECKPOINT = "checkpoint.pt"
"""The file from which a training continues."""

LORA_LEARNING_RATE = 3e-5
"""The published rate is for training every weight. A LoRA needs about ten times as much."""

Checkpointing = Annotated[
    bool | None, Field(description="Use less memory and more time. By default it is on from 20M parameters.")
]


class Lora(Config):
    r: int = Field(default=16, gt=0, description="The rank of the adapter.")
    lora_alpha: int = Field(
        default=32, gt=0, description="The adapter's output is scaled by this, divided by the rank."
    )
    lora_dropout: float = Field(default=0.05, ge=0, lt=1, description="Dropout on the adapter's input, in SFT and DPO.")
    target_modules: list[str] | None = Field(
        default=None,
        min_length=1,
        description="The layers to adapt. By default every projection, or in a mixture of experts those of attention.",
    )


class PolicyGradient(Settings):
    """What the actor's trainer and the curator's GRPO share."""

    incidental: ClassVar[set[str]] = {
        *("steps", "micro_batch_tokens", "gradient_checkpointing", "checkpoint_steps", "keep_steps", "trackers"),
        *("max_logprob_gap", "share_gpus", "weight_transfer"),
    }

    steps: int = Field(
        default=90, gt=0, description="How many training steps to take. Raise it to train a finished run further."
    )
    temperature: float = Field(default=0.9, gt=0, description="The sampling temperature in training.")
    learning_rate: float = Field(default=3e-6, gt=0, description="AdamW's learning rate.")
    warmup_steps: int = Field(
        default=0, ge=0, description="The training steps over which the learning rate rises from zero."
    )
    weight_decay: float = Field(default=0.01, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(default=1.0, gt=0, description="The gradient is scaled down to at most this norm.")
    clip: float = Field(
        default=0.2, gt=0, lt=1, description="How far a token's probability ratio may be from 1 before it is clipped."
    )
    kl: float = Field(
        default=1e-4,
        ge=0,
        description="The weight of the KL penalty towards the starting model. With 0, tied groups cost no learning.",
    )
    updates: int = Field(default=1, gt=0, description="Optimizer steps per batch, each on its share of the episodes.")
    loss: Literal["token", "sequence"] = Field(
        default="token", description="Average the loss over all tokens, or within each sequence first."
    )

    micro_batch_tokens: int = Field(
        default=4096, gt=0, description="The distinct tokens in one pass. It changes memory, and not the gradient."
    )
    gradient_checkpointing: Checkpointing = None
    max_logprob_gap: float = Field(
        default=0.2,
        gt=0,
        description="Stop if the sampler's log-probabilities differ from the trainer's by more, on average.",
    )
    share_gpus: bool = Field(
        default=False,
        description="The vLLM server and the trainer are on the same GPUs, and each makes room for the other in turn.",
    )
    weight_transfer: Literal["disk", "nccl", "ipc"] = Field(
        default="disk",
        description="How whole weights reach vLLM: as files, by `nccl` to other GPUs, or by `ipc` on shared ones.",
    )
    checkpoint_steps: int = Field(default=1, gt=0, description="Save a checkpoint after this many training steps.")
    keep_steps: list[int] = Field(
        default=[], description="The training steps after which the model is kept under `steps/`."
    )
    trackers: list[str] = Field(
        default=[], description="Accelerate's trackers that also get the metrics, such as `tensorboard`."
    )

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.weight_transfer == ("nccl" if self.share_gpus else "ipc"):
            raise ValueError('weight_transfer = "ipc" is for share_gpus = true, and "nccl" for GPUs that are apart')
        return self


class Canopy(PolicyGradient):
    incidental: ClassVar[set[str]] = PolicyGradient.incidental | {"tokens"}
    optional: ClassVar[set[str]] = {"min_difficulty"}

    learning_rate: float = Field(
        default=3e-6, gt=0, description=f"AdamW's learning rate. For a LoRA, the default is {LORA_LEARNING_RATE}."
    )
    tasks: str = Field(default="train", description="The splits or tasks to train on.")
    tokens: int | None = Field(
        default=None, gt=0, description="Stop before `steps` once the actor has written this many tokens."
    )
    tasks_per_step: int = Field(default=0, ge=0, description="The tasks in one training step. 0 is all of them.")
    group_size: int = Field(default=32, ge=2, le=4096, description="The episodes of each task in a training step.")
    reward: Literal["sparse", "dense"] = Field(
        default="sparse", description="`sparse` rewards a pass, and `dense` the share of tests passed."
    )
    drop_hardest: bool = Field(default=False, description="Leave out the tasks of the highest difficulty.")
    min_difficulty: int = Field(default=0, ge=0, description="Leave out the tasks of a lower difficulty.")


class Guidance(Settings):
    failures: int = Field(default=1, gt=0, description="How many episodes of a group that all failed are repaired.")
    branches: int = Field(default=2, gt=0, le=4096, description="The episodes that are played from each checkpoint.")
    hint: bool = Field(default=True, description="Give the curator's hint. Without it, only its step is used.")
    floor: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="A token's weight is its probability without the hint over that with it, from this floor to 1.",
    )


class Pilot(Config):
    episodes: int = Field(default=8, ge=2, le=4096, description="The episodes of each task.")
    coverage: float = Field(
        default=0.8, gt=0, lt=1, description="The wanted chance that a task's group holds both a pass and a fail."
    )


class Budget(Config):
    """What is left out stays as in training."""

    max_turns: int | None = Field(default=None, gt=0, le=MAX_STEPS, description="The most steps in an episode.")
    max_tokens: int | None = Field(
        default=None, gt=0, description="The most tokens that the actor writes in an episode."
    )
    context_tokens: int | None = Field(default=None, ge=0, description="The most tokens in a conversation.")


class ActorEvaluation(Config):
    tasks: str = Field(default="dev", description="The splits or tasks to evaluate on.")
    episodes: int = Field(default=4, gt=0, le=4096, description="The episodes of each task.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="The seed that all randomness is derived from.")
    enlarged: Budget | None = Field(default=None, description="A larger budget to evaluate at as well.")


class CanopyConfig(PlaySettings):
    out: str = Field(description="The output folder. Running again continues it.")
    seed: int = Field(default=42, ge=0, lt=2**63, description="The seed that all randomness is derived from.")
    train: Canopy = Field(default=Canopy(), description="The settings of the training itself.")
    lora: Lora | None = Field(default=None, description="With this table, a LoRA is trained and not every weight.")
    plan: Pilot = Field(default=Pilot(), description="The pilot episodes of `actor plan`.")
    eval: ActorEvaluation = Field(default=ActorEvaluation(), description="The episodes of `actor eval`.")
    node: Node = Field(default=Node(), description="Which GPUs the trainer and the servers get.")
