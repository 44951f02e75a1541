"""`curator train sft` and `dpo`: one adapter from labelled repairs, with TRL and PEFT."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from actor_rl.models.adapters import save_adapter
from actor_rl.trainer.metrics_log import MetricsLog, check_trackers, open_journal
from actor_rl.trainer.ranks import current_ranks
from curator.curators.prompt_text import PromptFormat
from curator.curators.prompt_tokens import PromptTokenizer
from curator.training.continuation import with_targets
from curator.training.folder import stored_arguments, training_folder
from curator.training.label_files import Example, Labels, Preference
from curator.training.lineage import Lineage
from curator.training.recipes import DpoConfig, SftConfig
from curator.training.trl_trainers import TrlJob
from replay.errors import BadInput
from replay.progress import Progress
from replay.records import Repair
from replay.store.output_folder import replacing

log = logging.getLogger(__name__)

_CHECKPOINTS = "checkpoints/*"
_INCIDENTAL = {"out", "labels", "system", "curator", "checkpoint_steps", "trackers", "gradient_checkpointing", "node"}
_INCIDENTAL |= {"include_held_out"}


def train_sft(config: SftConfig, labels: Labels, progress: Progress) -> Path:
    """Returns the adapter's folder."""
    if not (examples := labels.examples()):
        raise BadInput("the labels hold no example: no repair helped. Label more episodes.")
    start = labels.curator(config.curator, config.role)
    if weights := start.weights.get(config.role):
        lora = with_targets(config.lora, weights, stored_arguments(Path(config.out), _CHECKPOINTS))
        config = config.model_copy(update={"lora": lora})
    kind, arguments = "Joint" if config.role == "joint" else "Factorized", config.model_dump(exclude=_INCIDENTAL)
    lineage = Lineage(
        "sft", start, labels, arguments, config.system or f"{kind} SFT", f"{kind} zero-shot", len(examples)
    )
    return _train(config, lineage, examples, progress)


def train_dpo(config: DpoConfig, labels: Labels, progress: Progress) -> Path:
    """The reference is the adapter that it starts from."""
    if not (pairs := labels.preferences(config.role)):
        raise BadInput(f"the labels hold no pair for a {config.role}. Label more episodes, or more candidates.")
    start = labels.curator(config.curator, config.role)
    system = config.system or ("Joint DPO" if config.role == "joint" else f"{start.system} + DPO decoder")
    parent = start.parent if system == start.system else start.system  # A further round of the same system.
    lineage = Lineage("dpo", start, labels, config.model_dump(exclude=_INCIDENTAL), system, parent, len(pairs))
    return _train(config, lineage, list(pairs), progress)


def _train(config: SftConfig | DpoConfig, lineage: Lineage, examples: list[Example], progress: Progress) -> Path:
    if lineage.start.settings.decoder:
        raise BadInput("SFT and DPO train one adapter at a time. Leave out curator.decoder, and choose a role.")
    check_trackers(config.trackers)
    config.split_batch((ranks := current_ranks()).size)
    ranks.check_device(lineage.start.settings.device)
    if ranks.sharded:
        log.warning("SFT and DPO keep the whole base on every rank, as under DDP. Only policy gradients are sharded.")
    out, settings, start = Path(config.out), lineage.start.settings, lineage.start.weights[config.role]
    with training_folder(out, lineage.facts, _CHECKPOINTS):
        reader = PromptTokenizer(start, settings)
        form = settings.form(config.role, reader.fits)
        options = {"chat_template_kwargs": {"enable_thinking": bool(settings.thinking)}}
        rows = [row | options for example in examples if (row := training_row(example, form))]
        if not rows:
            raise BadInput(
                "no example fits the model's context, even with its outputs cut. See curator.context_tokens."
            )
        if len(rows) < len(examples):
            log.warning("%d example(s) do not fit the model's context, and are left out.", len(examples) - len(rows))

        fitting = TrlJob(config, start, settings, rows, _latest_checkpoint(out / "checkpoints"))
        ranks.tell(fitting.assist)
        trainer = fitting.trainer(ranks)
        with open_journal(out, config.trackers) as metrics_log:
            trainer.add_callback(_Reporter(metrics_log, progress))
            trainer.train(resume_from_checkpoint=fitting.checkpoint)
            metrics_log.draw()
        with replacing(out / "final") as draft:
            save = partial(save_adapter, trainer.model, "default", start.base or start)
            lineage.write(config.role, save, reader.tokenizer, draft)
    return out / "final"


def training_row(example: Example, form: PromptFormat) -> dict[str, Any] | None:
    """As TRL takes it. None if it does not fit the context."""
    messages = next(form.inputs(example.task, example.steps, example.repair.step_id), None)
    if messages is None:
        return None

    def said(repair: Repair) -> list[dict[str, str]]:
        return [{"role": "assistant", "content": form.output(repair.step_id, repair.repair_hint)}]

    prompt = [{"role": message.role, "content": message.content} for message in messages]
    if isinstance(example, Preference):
        return {"prompt": prompt, "chosen": said(example.repair), "rejected": said(example.rejected)}
    return {"prompt": prompt, "completion": said(example.repair)}


def _latest_checkpoint(folder: Path) -> str | None:
    """The trainer writes its state last, so a checkpoint whose state can be read is whole."""
    steps = {}
    for state in folder.glob("checkpoint-*/trainer_state.json"):
        with suppress(ValueError):
            steps[json.loads(state.read_bytes())["global_step"]] = str(state.parent)
    return steps[max(steps)] if steps else None


class _Reporter(TrainerCallback):  # type: ignore[misc]
    """Keeps the progress bar and the metrics log in step with the trainer, also after a resume."""

    _advance: Callable[[int], None]

    def __init__(self, metrics_log: MetricsLog, progress: Progress) -> None:
        self._metrics_log, self._progress = metrics_log, progress

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._advance = self._progress.stage("Training", state.max_steps)
        self._advance(state.global_step)
        self._progress.reused["steps"] += state.global_step
        log.info("Reused %d of %d training steps.", state.global_step, state.max_steps)
        self._metrics_log.rewind([entry for entry in state.log_history if "loss" in entry])

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self._metrics_log.add(state.log_history[-1])
            self._advance(1)
