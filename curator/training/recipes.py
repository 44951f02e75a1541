"""The settings of each way to train a curator or an actor."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from actor_rl.gpu_layout import Node
from actor_rl.recipe import CanopyConfig, Checkpointing, Guidance, Lora, PolicyGradient
from curator.curators.prompt_text import Role
from curator.curators.protocol import CuratorSettings, NamedCurator
from curator.training.rewards import MEANINGFUL
from curator.training.scoring import Baseline, EarlyStop
from replay.errors import BadInput
from replay.settings.loader import Config, Settings
from replay.settings.schema import ActorSettings, PlaySettings

_LABELS = "One or more folders that `curator label` wrote, or runs that have been repaired."
HELD_OUT = "Also learn from tasks that are held out, or are for validation."


class Offline(Config):
    out: str = Field(description="The output folder. Running again continues it.")
    labels: str | list[str] = Field(description=_LABELS)
    include_held_out: bool = Field(default=False, description=HELD_OUT)
    system: str = Field(default="", description="The name that the curator's rows go under.")
    seed: int = Field(default=42, ge=0, lt=2**32, description="The seed that all randomness is derived from.")
    curator: CuratorSettings = Field(description="The model or adapter that training starts from.")
    epochs: float = Field(default=3, gt=0, description="How many passes to make over the labels.")
    learning_rate: float = Field(default=1e-4, gt=0, description="AdamW's learning rate.")
    weight_decay: float = Field(default=0.0, ge=0, description="AdamW's weight decay.")
    batch_size: int = Field(default=8, gt=0, description="The examples in one pass through the model.")
    accumulation: int = Field(default=1, gt=0, description="The passes that make up one training step.")
    gradient_checkpointing: Checkpointing = None
    checkpoint_steps: int = Field(default=100, gt=0, description="Save a checkpoint after this many training steps.")
    trackers: list[str] = Field(
        default=[], description="Accelerate's trackers that also get the metrics, such as `tensorboard`."
    )
    node: Node = Field(default=Node(), description="Which GPUs the trainer and the servers get.")

    def split_batch(self, ranks: int) -> tuple[int, int]:
        """Each rank's batch size and accumulation. A step sees as many examples on any number of ranks."""
        share, rest = divmod(whole := self.batch_size * self.accumulation, ranks)
        if rest:
            raise BadInput(f"batch_size times accumulation is {whole}, which {ranks} processes cannot share equally")
        size = max(size for size in range(1, self.batch_size + 1) if share % size == 0)
        return size, share // size


class SftConfig(Offline):
    role: Role = Field(default="joint", description="Which part of a curator to train.")
    lora: Lora = Field(default=Lora(), description="The shape of the new adapter.")


class DpoConfig(Offline):
    role: Literal["joint", "decoder"] = Field(default="joint", description="Which part of a curator to train.")
    epochs: float = Field(default=1, gt=0, description="How many passes to make over the labels.")
    learning_rate: float = Field(default=5e-6, gt=0, description="AdamW's learning rate.")
    beta: float = Field(
        default=0.1, gt=0, description="How strongly DPO holds the adapter to the one that it starts from."
    )
    sft_weight: float = Field(default=0.0, ge=0, description="The weight of an SFT loss on the better repair.")


class Grpo(PolicyGradient):
    optional: ClassVar[set[str]] = PolicyGradient.optional | {"baseline", "early_stop"}

    steps: int = Field(
        default=50, gt=0, description="How many training steps to take. Raise it to train a finished run further."
    )
    temperature: float = Field(default=1.0, gt=0, description="The sampling temperature in training.")
    learning_rate: float = Field(default=1e-5, gt=0, description="AdamW's learning rate.")
    weight_decay: float = Field(default=0.0, ge=0, description="AdamW's weight decay.")
    kl: float = Field(default=0.02, ge=0, description="The weight of the KL penalty towards the starting model.")

    failures_per_step: int = Field(default=8, gt=0, description="The failures in one training step.")
    group_size: int = Field(
        default=8, ge=2, le=1024, description="The repairs that a joint curator samples for each failure."
    )
    steps_per_failure: int = Field(
        default=4, ge=2, le=1024, description="The steps that a selector draws for each failure."
    )
    hints_per_step: int = Field(
        default=4, ge=2, le=1024, description="The hints that a decoder writes for each of those steps."
    )
    gate: bool = Field(default=True, description="Learn only from groups that hold a meaningful repair.")
    meaningful: float = Field(
        default=MEANINGFUL, ge=0, description="A repair is meaningful if its utility is above this."
    )
    baseline: Baseline = "step"
    early_stop: EarlyStop = False


class GrpoConfig(PlaySettings):
    """`actor`, `actors` by name, and `engine` change how the labels' actors are reached, but not their identity."""

    out: str = Field(description="The output folder. Running again continues it.")
    labels: str | list[str] = Field(description=_LABELS)
    include_held_out: bool = Field(default=False, description=HELD_OUT)
    system: str = Field(default="GRPO", description="The name that the curator's rows go under.")
    seed: int = Field(default=42, ge=0, lt=2**63, description="The seed that all randomness is derived from.")
    curator: CuratorSettings = Field(description="The model or adapter that training starts from.")
    actors: dict[str, ActorSettings] = Field(
        default_factory=dict, description="How each of the labels' actors is reached, by its name."
    )
    train: Grpo = Field(default=Grpo(), description="The settings of the training itself.")
    node: Node = Field(default=Node(), description="Which GPUs the trainer and the servers get.")


class GuideSettings(Guidance):
    incidental: ClassVar[set[str]] = {"curator"}

    curator: NamedCurator = Field(
        default=CuratorSettings(),
        description="The model that proposes repairs: a name, or a table of curator settings.",
    )


class ActorConfig(CanopyConfig):
    include_held_out: bool = Field(default=False, description=HELD_OUT)
    guide: GuideSettings | None = Field(
        default=None, description="With this table, a curator repairs the groups in which every episode failed."
    )


class Imitation(Settings):
    incidental: ClassVar[set[str]] = {"micro_batch_tokens", "gradient_checkpointing", "checkpoint_steps", "trackers"}

    epochs: float = Field(default=3, gt=0, description="How many passes to make over the conversations.")
    batch_size: int = Field(default=8, gt=0, description="The conversations in one training step.")
    learning_rate: float = Field(default=1e-4, gt=0, description="AdamW's learning rate.")
    warmup_steps: int = Field(
        default=3, ge=0, description="The training steps over which the learning rate rises from zero."
    )
    full: bool = Field(default=False, description="Train every weight, and not a LoRA.")
    micro_batch_tokens: int = Field(
        default=4096, gt=0, description="The tokens in one pass. It changes memory, and not the gradient."
    )
    gradient_checkpointing: Checkpointing = None
    checkpoint_steps: int = Field(default=20, gt=0, description="Save a checkpoint after this many training steps.")
    trackers: list[str] = Field(
        default=[], description="Accelerate's trackers that also get the metrics, such as `tensorboard`."
    )


class DistilConfig(PlaySettings):
    """`actor` is the model that training starts from."""

    out: str = Field(description="The output folder. Running again continues it.")
    seed: int = Field(default=42, ge=0, lt=2**63, description="The seed that all randomness is derived from.")
    distil: Imitation = Field(default=Imitation(), description="The settings of the training itself.")
    lora: Lora = Field(default=Lora(), description="The shape of the new adapter.")


class Shape(Config):
    """Of the model that `curator gpu` trains. The defaults are Qwen3-8B's."""

    vocab_size: int = Field(default=151_936, ge=32, description="The tokens in the vocabulary.")
    hidden_size: int = Field(default=4096, gt=0, description="The width of a hidden state.")
    intermediate_size: int = Field(default=12_288, gt=0, description="The width inside a feed-forward block.")
    num_hidden_layers: int = Field(default=36, gt=0, description="The number of layers.")
    num_attention_heads: int = Field(default=32, gt=0, description="The query heads in a layer.")
    num_key_value_heads: int = Field(default=8, gt=0, description="The key and value heads in a layer.")
    head_dim: int = Field(default=128, gt=0, multiple_of=2, description="The width of one head.")

    @model_validator(mode="after")
    def _grouped(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide hidden_size, and be a multiple of num_key_value_heads")
        return self
