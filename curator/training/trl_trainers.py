"""TRL's trainers on one adapter. Under a launcher every rank runs one, on its part of each batch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, disable_progress_bars
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback, TrainingArguments, set_seed

from actor_rl.models.adapters import lora_config, with_adapter
from actor_rl.models.files import Weights
from actor_rl.models.loader import load_base, load_tokenizer, recomputes
from actor_rl.trainer.ranks import Ranks
from actor_rl.trainer.token_policy import computes_in_bfloat16
from curator.curators.protocol import CuratorSettings
from curator.training.answer_head import score_answers_only
from curator.training.recipes import DpoConfig, SftConfig


@dataclass(frozen=True)
class TrlJob:
    """All that a rank needs."""

    config: SftConfig | DpoConfig
    start: Weights
    settings: CuratorSettings
    rows: Sequence[dict[str, Any]]
    checkpoint: str | None

    def trainer(self, ranks: Ranks) -> Any:
        model, tokenizer, config = load_base(self.start, self.settings), load_tokenizer(self.start), self.config
        if isinstance(config, SftConfig):
            return sft_trainer(config, model, tokenizer, self.rows, ranks)
        from trl import DPOConfig, DPOTrainer

        arguments = _arguments(config, model, ranks)
        model = with_adapter(model, "default", self.start, trainable=True)
        losses = {"sigmoid": 1.0} | ({"sft": config.sft_weight} if config.sft_weight else {})
        own = DPOConfig(**arguments, beta=config.beta, loss_type=list(losses), loss_weights=list(losses.values()))
        return _prepared(DPOTrainer, config, model, tokenizer, self.rows, args=own)

    def assist(self, ranks: Ranks) -> None:
        self.trainer(ranks).train(resume_from_checkpoint=self.checkpoint)


def sft_trainer(
    config: SftConfig,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[dict[str, Any]],
    ranks: Ranks,
) -> Any:
    from trl import SFTConfig, SFTTrainer

    own = {"args": SFTConfig(**_arguments(config, model, ranks)), "peft_config": lora_config(model, config.lora)}
    return _prepared(SFTTrainer, config, model, tokenizer, rows, **own)


def _prepared(
    kind: type,
    config: SftConfig | DpoConfig,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[dict[str, Any]],
    **own: Any,
) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    disable_progress_bars()
    set_seed(config.seed)  # The adapter is initialised before the trainer seeds anything.
    trainer = kind(model, train_dataset=Dataset.from_list(list(rows)), processing_class=tokenizer, **own)
    trainer.remove_callback(PrinterCallback)
    if model.device.type == "cpu":
        score_answers_only(trainer.model.get_base_model())
    return trainer


def _arguments(config: SftConfig | DpoConfig, model: PreTrainedModel, ranks: Ranks) -> dict[str, Any]:
    on_cpu, (size, accumulation) = model.device.type == "cpu", config.split_batch(ranks.size)
    # Transformers renamed it within the range of versions that we support.
    renamed = "activation_checkpointing" in TrainingArguments.__dataclass_fields__
    checkpointing = "activation_checkpointing" if renamed else "gradient_checkpointing"
    return {
        "output_dir": str(Path(config.out) / "checkpoints"),
        "num_train_epochs": config.epochs,
        "learning_rate": config.learning_rate,
        "weight_decay": config.weight_decay,
        "warmup_steps": 0.05,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulation,
        "max_length": None,
        "seed": config.seed,
        "use_cpu": on_cpu,
        "bf16": computes_in_bfloat16(model.device),
        checkpointing: recomputes(model, config.gradient_checkpointing),
        "ddp_find_unused_parameters": False,
        "logging_steps": 1,
        "save_steps": config.checkpoint_steps,
        "save_total_limit": 2,
        "report_to": "none",
        "disable_tqdm": True,
    }
