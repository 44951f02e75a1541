"""What a curator adapter starts from and is trained on, and the folder that it ends up as."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transformers import PreTrainedTokenizerBase

from curator.curators.from_settings import CuratorModel
from curator.curators.prompt_text import Role, render_output
from curator.curators.protocol import PROMPT_KEYS, CuratorSettings
from curator.curators.provenance import Provenance, descent
from curator.training.label_files import Labels
from curator.training.model_card import write_card
from replay.errors import BadInput
from replay.files import portable_path
from replay.protocols import Facts

Method = Literal["sft", "dpo", "grpo"]


@dataclass(frozen=True)
class Lineage:
    method: Method
    start: CuratorModel
    labels: Labels
    arguments: Facts
    system: str
    parent_system: str | None
    examples: int

    def __post_init__(self) -> None:
        if self.start.settings.url:
            raise BadInput(
                "a curator is trained from its weights, not behind a server's chat route. Leave out curator.url; "
                "GRPO samples on the vLLM server in curator.vllm."
            )
        for part in self.start.parts.values():
            if part.is_adapter == (self.method == "sft"):
                wanted = "a base model" if self.method == "sft" else "an adapter, such as the one that SFT made"
                raise BadInput(f"{self.method.upper()} starts from {wanted}, and {part.settings.name} is not one")

    @property
    def facts(self) -> Facts:
        """What must stay the same for training to be continued."""
        return self.arguments | self.start.facts() | {"labels": self.labels.hash, "system": self.system}

    def write(self, role: Role, save: Callable[[Path], None], tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
        save(folder)
        tokenizer.save_pretrained(folder)
        part, start, settings = self.start.parts[role], self.start.weights[role], self.start.settings
        hints = Counter(example.repair.repair_hint for example in self.labels.examples())
        provenance = Provenance(
            role=role,
            method=self.method,
            **descent(folder, start, self.labels.scenarios),
            system=self.system,
            parent_system=self.parent_system,
            prompt_sha256=part.prompt.hash,
            training_manifest_sha256=self.labels.hash,
            teacher=self.labels.teacher,
            examples=self.examples,
            commonest_hint=max(hints, key=hints.__getitem__, default=None),
            training_arguments=self.arguments,
            settings=settings.model_dump(include={"output_chars", "thinking", "first_step"})
            | _room(hints, tokenizer, settings)
            | {PROMPT_KEYS[role]: portable_path(part.settings.prompt)},
        )
        provenance.save(folder)
        write_card(folder, provenance)


def _room(hints: Iterable[str], tokenizer: PreTrainedTokenizerBase, settings: CuratorSettings) -> Facts:
    """An answer that is cut off is no repair. So a curator may write half as much again as its longest example."""
    longest = max((len(tokenizer.encode(render_output(0, hint))) for hint in hints), default=0)
    tokens = max(settings.turn_tokens, longest * 3 // 2)
    return {"turn_tokens": tokens} if tokens > CuratorSettings().turn_tokens else {}
