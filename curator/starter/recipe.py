"""The settings of `curator starter build`."""

from pydantic import Field

from replay.settings.loader import Config

MICRO_BATCHES = 3


class Phase(Config):
    steps: int = Field(gt=0, description="The number of training steps.")
    batch_size: int = Field(default=32, ge=MICRO_BATCHES, description="The conversations in each training step.")
    learning_rate: float = Field(gt=0, description="The highest learning rate, reached after the warm-up.")
    curator_share: float = Field(default=0, ge=0, le=1, description="The share of conversations that are a curator's.")


class Shape(Config):
    hidden_size: int = Field(default=128, gt=0, description="The width of the model.")
    intermediate_size: int = Field(default=384, gt=0, description="The width of its feed-forward layers.")
    num_hidden_layers: int = Field(default=4, gt=0, description="The number of layers.")
    num_attention_heads: int = Field(default=4, gt=0, description="The number of attention heads in each layer.")
    head_dim: int = Field(default=32, gt=0, multiple_of=2, description="The width of each attention head.")


class BuildConfig(Config):
    out: str = Field(description="The folder that the models are written to.")
    seed: int = Field(default=42, description="The seed of the first weights and of the training data.")
    threads: int = Field(default=1, gt=0, description="The CPU threads that torch may use.")
    model: Shape = Field(default=Shape(), description="The size of the model.")
    base: Phase = Field(description="The first phase of training, which makes the base from random weights.")
    actor: Phase = Field(description="The second phase, which makes the actor from the base.")
