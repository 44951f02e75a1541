"""Next-token training of a small Qwen3 on the assistant's turns, resumable from its last checkpoint."""

import logging
from collections.abc import Sequence
from pathlib import Path

import orjson
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from curator.starter.corpus import Corpus
from curator.starter.muon import Muon
from curator.starter.recipe import MICRO_BATCHES, Phase
from curator.starter.tokenizer import ASSISTANT
from replay.files import write_atomically
from replay.progress import Progress
from replay.records import Message

log = logging.getLogger(__name__)

_CHECKPOINT_EVERY = 100


def pretrain(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    corpus: Corpus,
    phase: Phase,
    work: Path,
    progress: Progress,
) -> None:
    """Train for one phase. The folder `work` gets metrics.jsonl and the checkpoint, and its name seeds the data."""
    # With AdamW alone, a model of this size takes several times as long to learn to copy from the task.
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if not any(weight is matrix for matrix in matrices)]
    optimizers: list[torch.optim.Optimizer] = [
        Muon(matrices),
        torch.optim.AdamW(others, weight_decay=0.0, betas=(0.9, 0.98)),
    ]
    work.mkdir(parents=True, exist_ok=True)
    checkpoint, metrics = work / "checkpoint.pt", []
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        for optimizer, state in zip(optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        metrics = saved["metrics"]
    progress.reused["steps"] += len(metrics)
    log.info("Reused %d of %d training steps.", len(metrics), phase.steps)
    advance = progress.stage(work.name.capitalize(), phase.steps)
    advance(len(metrics))

    model.train()
    for step in range(len(metrics) + 1, phase.steps + 1):
        conversations = corpus.draw((work.name, step), phase.batch_size, phase.curator_share)
        loss = _backward(model, tokenizer, conversations)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rate = phase.learning_rate * min(step / 30, 1.0, (1 - step / phase.steps) / 0.6 + 0.02)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        metrics.append({"format": 1, "step": step, "loss": loss, "learning_rate": rate})
        if step % _CHECKPOINT_EVERY == 0 or step == phase.steps:
            states = [optimizer.state_dict() for optimizer in optimizers]
            torch.save({"model": model.state_dict(), "optimizers": states, "metrics": metrics}, work / "draft.pt")
            (work / "draft.pt").replace(checkpoint)
            write_atomically(work / "metrics.jsonl", (orjson.dumps(line) + b"\n" for line in metrics))
        advance(1)
    model.eval()


def _backward(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch: Sequence[Sequence[Message]]) -> float:
    chats = [[message.model_dump() for message in conversation] for conversation in batch]
    encoded = sorted(tokenizer.apply_chat_template(chats, return_dict=False), key=len)
    assistant = tokenizer.convert_tokens_to_ids(ASSISTANT)
    size = -(-len(encoded) // MICRO_BATCHES)

    # Rows of similar length share a micro-batch. Padding is on the right, where causal attention never sees it.
    micro_batches = []
    for start in range(0, len(encoded), size):
        rows = [torch.tensor(ids) for ids in encoded[start : start + size]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=tokenizer.pad_token_id)
        places = torch.arange(ids.shape[1])
        opened = torch.where(ids == assistant, places, -1).cummax(1).values
        closed = torch.where(ids == tokenizer.eos_token_id, places, -1).cummax(1).values
        micro_batches.append((ids, (opened > closed)[:, :-1]))

    tokens, total = sum(int(speaking.sum()) for _, speaking in micro_batches), 0.0
    for ids, speaking in micro_batches:
        hidden = model.model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state[speaking]
        loss = torch.nn.functional.cross_entropy(model.lm_head(hidden), ids[:, 1:][speaking], reduction="sum") / tokens
        loss.backward()
        total += loss.item()
    return total
