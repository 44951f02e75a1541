"""Which GPUs of a machine the trainer and each vLLM server get. Only `--dry-run` reads it."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from replay.settings.loader import Config

Gpus = list[Annotated[int, Field(ge=0)]]


class Serving(Config):
    gpus: Gpus = Field(min_length=1, description="The server's GPUs.")
    tensor_parallel: int = Field(default=1, gt=0, description="The GPUs that one copy of the model is split over.")
    model: str = Field(default="", description="The model to serve, if the config does not name it.")
    revision: str = Field(default="", description="That model's revision.")
    lora_rank: int = Field(default=0, ge=0, le=512, description="The rank of an adapter that is not trained yet.")
    arguments: list[str] = Field(default=[], description="More arguments for `vllm serve`.")

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if len(self.gpus) % self.tensor_parallel:
            raise ValueError(f"{len(self.gpus)} GPU(s) cannot be split into groups of {self.tensor_parallel}")
        return self


class Node(Config):
    gpus: Gpus = Field(default=[], description="The trainer's GPUs.")
    parallelism: Literal["ddp", "fsdp", "fsdp-offload"] = Field(
        default="ddp", description="How the trainer uses several GPUs."
    )
    servers: dict[Literal["actor", "curator", "teacher"], Serving] = Field(
        default_factory=dict, description="The vLLM server of each role."
    )

    @model_validator(mode="after")
    def _apart(self) -> Self:
        """Whether the trainer may have a server's GPUs depends on train.share_gpus."""
        for gpus in (self.gpus, [gpu for server in self.servers.values() for gpu in server.gpus]):
            if twice := [gpu for gpu, times in Counter(gpus).items() if times > 1]:
                raise ValueError(f"GPU {twice[0]} is given twice")
        if self.parallelism != "ddp" and len(self.gpus) < 2:
            raise ValueError("FSDP needs two GPUs or more")
        return self
