"""The loop around reinforcement learning: metrics, checkpoints and exact resumption.

All randomness is derived from the seed and the step's number, so a checkpoint needs no random state.
"""

import logging
import os
import pickle
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from actor_rl.busy import Busy
from actor_rl.recipe import CHECKPOINT, PolicyGradient
from actor_rl.trainer.metrics_log import Metrics, open_journal
from actor_rl.trainer.policy_gradient import Learning
from replay.episode import derive_seed
from replay.errors import BadInput, Fatal
from replay.progress import Progress
from replay.store.migrate import tokens_of

log = logging.getLogger(__name__)

_DRAWING_SECONDS = 120
T = TypeVar("T")


def batch_of(items: Sequence[T], size: int, seed: int, step: int, kinds: Sequence[Hashable] = ()) -> list[T]:
    """Every epoch has each item once, in an order of its own. A size of 0 is all of them.

    With the `kinds` of the items, a batch is of one kind wherever that can be.
    """
    size = min(size, len(items)) or len(items)
    batch: list[T] = []
    for place in range((step - 1) * size, step * size):
        epoch, index = divmod(place, len(items))
        if not batch or not index:
            order = random.Random(derive_seed("order", seed, epoch)).sample(range(len(items)), len(items))
            order = _by_kind(order, kinds, size, -epoch * len(items) % size) if kinds else order
        batch.append(items[order[index]])
    return batch


def _by_kind(order: list[int], kinds: Sequence[Hashable], size: int, owed: int) -> list[int]:
    """The kinds still take turns. The first `owed` items fill up the last batch of the epoch before."""
    of_kind = defaultdict(list)
    for turn, item in enumerate(order):
        of_kind[kinds[item]].append(turn)
    turns = [turn for own in of_kind.values() for turn in own]
    starts = range(owed, len(turns) - size + 1, size)
    whole = [turn for batch in sorted(turns[start : start + size] for start in starts) for turn in batch]
    return [order[turn] for turn in (*turns[:owed], *whole, *turns[owed + len(whole) :])]


async def run_steps(
    out: Path,
    settings: PolicyGradient,
    learners: Mapping[str, Learning],
    take_step: Callable[[int], Awaitable[Metrics]],
    save: Callable[[Path, int], None],
    progress: Progress,
    sampler: Busy | None = None,
    tokens: int | None = None,
) -> list[Metrics]:
    """Take the steps, from 1, that the checkpoint in `out` lacks, until `tokens` are written. Then `save`."""

    def written() -> int:
        return sum(map(tokens_of, metrics_log.lines)) if tokens else 0

    def is_spent() -> bool:
        return tokens is not None and written() >= tokens

    def worked() -> dict[str, float]:
        learning = sum(learner.busy.seconds for learner in learners.values())
        return {"learner_idle": learning, "sampler_idle": sampler.seconds} if sampler else {}

    with open_journal(out, settings.trackers) as metrics_log:
        metrics_log.rewind(_restore(out / CHECKPOINT, learners, settings.steps))
        advance, drawn = progress.stage("Training", tokens or settings.steps), time.monotonic()
        done = len(metrics_log.lines)
        advance(written() if tokens else done)
        progress.reused["steps"] += done
        log.info("Reused %d%s steps.", done, "" if tokens else f" of {settings.steps}")
        for step in range(done + 1, settings.steps + 1):
            if is_spent():
                break
            began, before = time.monotonic(), worked()
            try:
                line = await take_step(step)
            except torch.OutOfMemoryError as error:
                advice = "Lower train.micro_batch_tokens, and keep train.gradient_checkpointing on"
                raise Fatal(f"step {step} ran out of memory. {advice}, and run the command again.") from error
            if "tokens" in line:
                line |= {"tokens_total": sum(map(tokens_of, metrics_log.lines)) + line["tokens"]}
            seconds = time.monotonic() - began
            line |= {key: round(1 - (busy - before[key]) / seconds, 3) for key, busy in worked().items()}
            metrics_log.add({"step": step, **line, "seconds": round(seconds, 2)})
            if step in settings.keep_steps:
                save(out / "steps" / str(step), step)
            if step % settings.checkpoint_steps == 0 or step == settings.steps or is_spent():
                states = {name: learner.state_dict() for name, learner in learners.items()}
                _store(out / CHECKPOINT, {"format": 1, "metrics": metrics_log.lines, "learners": states})
                del states  # Gathered from several ranks, they are twice the model's size.
            if time.monotonic() - drawn > _DRAWING_SECONDS:
                metrics_log.draw()
                drawn = time.monotonic()
            shown = "reward" if "reward" in line else "loss"
            lost = f", {line['quarantined']} quarantined" if "quarantined" in line else ""
            log.info("step %d: %s %s%s", step, shown, "none" if line[shown] is None else f"{line[shown]:.3f}", lost)
            advance(line["tokens"] if tokens else 1)
        save(out / "final", len(metrics_log.lines))
        metrics_log.draw()
        return metrics_log.lines


def _store(path: Path, state: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except RuntimeError as error:  # This is how torch reports a full disk.
        raise Fatal(
            f"cannot write {path}. The last checkpoint is kept: make room and run the command again."
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def _restore(path: Path, learners: Mapping[str, Learning], steps: int) -> list[Metrics]:
    if not path.exists():
        return []
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, pickle.UnpicklingError) as error:
        raise BadInput(f"{path} is damaged. Train into a new folder.") from error
    if state["format"] != 1:
        raise BadInput(f"{path} has format {state['format']}, and this release reads format 1. Upgrade canopy-curator.")
    lines: list[Metrics] = state["metrics"]
    if len(lines) > steps:
        raise BadInput(
            f"{path.parent} has already trained {len(lines)} steps. Ask for as many, or choose a new folder."
        )
    for name, learner in learners.items():
        learner.load_state_dict(state["learners"][name])
    return lines
