"""`curator train sft`: a joint curator's LoRA, from labelled repairs, with TRL and PEFT."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
import torch
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from pydantic import Field
from transformers import PreTrainedTokenizerBase, PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from actor_rl.loading import load_model
from actor_rl.weights import find_weights
from curator.curators import CuratorSettings
from curator.labelling import EXAMPLES, MANIFEST, Example, read_labels
from curator.provenance import Provenance, read_provenance, weights_digest
from curator.rendering import render_output, shorter_inputs
from curator.training.folder import training_folder
from replay.config import Config, merge, validate
from replay.errors import BadInput
from replay.files import file_digest, portable_path, write_atomically
from replay.progress import Progress
from replay.prompts import Prompt


class Lora(Config):
    r: int = Field(default=16, gt=0)
    lora_alpha: int = Field(default=32, gt=0)
    lora_dropout: float = Field(default=0.05, ge=0, lt=1)
    target_modules: list[str] = Field(
        default=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"], min_length=1
    )


class SftConfig(Config):
    out: str
    labels: str
    system: str = "Joint SFT"
    seed: int = Field(default=42, ge=0, lt=2**32)
    curator: CuratorSettings
    lora: Lora = Lora()
    epochs: float = Field(default=3, gt=0)
    learning_rate: float = Field(default=1e-4, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    batch_size: int = Field(default=8, gt=0)
    accumulation: int = Field(default=1, gt=0)
    checkpoint_steps: int = Field(default=100, gt=0)


def train_sft(config: SftConfig, progress: Progress) -> Path:
    """Returns the adapter's folder."""
    labels, out = Path(config.labels), Path(config.out)
    manifest, examples = read_labels(labels)
    if not examples:
        raise BadInput(f"{labels / EXAMPLES} holds no example: no repair helped. Label more episodes.")
    if not config.curator.name or (base := find_weights(config.curator.name, config.curator.revision)).base:
        raise BadInput("curator.name must be the base model to train on, and not an adapter")
    origin = read_provenance(base.name)
    chosen = config.curator.model_dump(exclude_unset=True)
    settings = validate(CuratorSettings, merge({"thinking": False}, origin.settings if origin else {}, chosen))
    prompt = Prompt(settings.prompt)
    trained_for = settings.model_dump(include={"output_chars", "thinking"}) | {"prompt": portable_path(settings.prompt)}
    arguments = config.model_dump(mode="json", exclude={"out", "labels", "curator", "checkpoint_steps"})
    inputs = {"labels": file_digest(labels / MANIFEST), "prompt": prompt.hash, **base.facts("base")}

    with training_folder(out, arguments | trained_for | inputs, "checkpoints/*"):
        model, tokenizer = load_model(base, settings)
        context = settings.context_tokens or model.config.max_position_embeddings
        rows = [_row(example, prompt, settings, tokenizer, context) for example in examples]
        trainer = _trainer(config, model, tokenizer, rows, progress)
        trainer.train(resume_from_checkpoint=_latest_checkpoint(out / "checkpoints"))

        draft = out / "final.draft"
        adapter = trainer.model.peft_config["default"]
        adapter.base_model_name_or_path, adapter.revision = base.name, base.revision
        adapter.target_modules = sorted(adapter.target_modules)
        trainer.model.save_pretrained(draft, save_embedding_layers=False)
        tokenizer.save_pretrained(draft)
        provenance = Provenance(
            role="joint",
            weights_sha256=weights_digest(draft),
            base=base.name,
            base_revision=base.revision,
            base_weights_sha256=None if base.revision else weights_digest(base.folder),
            system=config.system,
            parent_system="Joint zero-shot",
            prompt_sha256=prompt.hash,
            training_manifest_sha256=file_digest(labels / MANIFEST),
            training_scenarios=manifest.scenarios,
            commonest_hint=Counter(example.repair.repair_hint for example in examples).most_common(1)[0][0],
            training_arguments=arguments,
            starter=bool(origin and origin.starter),
            settings=trained_for,
        )
        provenance.save(draft)
        (draft / "README.md").write_text(_card(provenance, len(examples), manifest.teacher), encoding="utf-8")
        shutil.rmtree(out / "final", ignore_errors=True)
        return draft.rename(out / "final")


def _latest_checkpoint(folder: Path) -> str | None:
    """The trainer writes its state last, so a checkpoint whose state can be read is whole."""
    steps = {}
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        with suppress(ValueError):
            steps[json.loads(state.read_bytes())["global_step"]] = str(state.parent)
    return steps[max(steps)] if steps else None


def _row(
    example: Example, prompt: Prompt, settings: CuratorSettings, tokenizer: PreTrainedTokenizerBase, context: int
) -> dict[str, Any]:
    options = {"enable_thinking": bool(settings.thinking)}
    completion = [{"role": "assistant", "content": render_output(example.repair.step_id, example.repair.repair_hint)}]
    for messages in shorter_inputs(prompt, example.task, example.steps, settings.output_chars):
        chat = [message.model_dump() for message in messages]
        if len(tokenizer.apply_chat_template(chat + completion, return_dict=False, **options)) <= context:
            return {"prompt": chat, "completion": completion, "chat_template_kwargs": options}
    raise BadInput(f"the example {example.trajectory_id} does not fit the model's context of {context} tokens")


def _trainer(config: SftConfig, model: Any, tokenizer: Any, rows: list[dict[str, Any]], progress: Progress) -> Any:
    layers = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    if unknown := set(config.lora.target_modules) - layers:
        raise BadInput(
            f"lora.target_modules: the model has no {', '.join(sorted(unknown))}, only {', '.join(sorted(layers))}"
        )
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    disable_progress_bars()
    set_seed(config.seed)  # The adapter is initialised before the trainer seeds anything.
    on_cpu = model.device.type == "cpu"
    arguments = SFTConfig(
        output_dir=str(Path(config.out) / "checkpoints"),
        num_train_epochs=config.epochs,
        learning_rate=config.learning_rate,
        weight_decay=config.weight_decay,
        warmup_steps=0.05,
        per_device_train_batch_size=config.batch_size,
        gradient_accumulation_steps=config.accumulation,
        max_length=None,
        seed=config.seed,
        use_cpu=on_cpu,
        bf16=not on_cpu,
        gradient_checkpointing=not on_cpu,
        logging_steps=1,
        save_steps=config.checkpoint_steps,
        save_total_limit=2,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        model=model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", bias="none", **config.lora.model_dump()),
        callbacks=[_Reporter(Path(config.out) / "metrics.jsonl", progress)],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


class _Reporter(TrainerCallback):  # type: ignore[misc]
    """Keeps the progress bar and metrics.jsonl in step with the trainer, also after a resume."""

    _advance: Callable[[int], None]

    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._progress = path, progress

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._advance = self._progress.stage("Training", state.max_steps)
        self._advance(state.global_step)
        write_atomically(self._path, (self._line(entry) for entry in state.log_history if "loss" in entry))

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            with self._path.open("ab") as file:
                file.write(self._line(state.log_history[-1]))
            self._advance(1)

    @staticmethod
    def _line(entry: dict[str, float]) -> bytes:
        return orjson.dumps({"format": 1, **entry}, option=orjson.OPT_SERIALIZE_NUMPY) + b"\n"


def _card(provenance: Provenance, examples: int, teacher: str) -> str:
    starter = " It fits the starter base only, knows only the starter tasks, and is not one of CuratorRL's adapters."
    return (
        f"---\nlibrary_name: peft\n---\n\n# {provenance.system}\n\n"
        f"A joint curator: a LoRA on `{provenance.base}` that reads a failed trajectory and writes "
        f'`{{"step_id": …, "repair_hint": …}}`.{starter if provenance.starter else ""}\n\n'
        f"`curator train sft` made it from {examples} repairs that the teacher `{teacher}` proposed and replay showed "
        f"to help. Its prompt is `{provenance.settings['prompt']}`. `mix_provenance.json` has the rest.\n"
    )
