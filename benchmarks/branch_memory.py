"""The peak memory of 36 branches in this process, beyond the weights. See docs/reference/benchmarks.md."""

import argparse
import asyncio
import json
import random
import re
import time
from pathlib import Path

from actor_rl.models.files import find_weights
from actor_rl.models.loader import load_model
from actor_rl.samplers.in_process import InProcessSampler
from replay.files import digest
from replay.protocols import Reply, Request
from replay.records import Message
from replay.settings.schema import ModelSettings

MODEL = "ibm-granite/granite-4.0-350m"
WORDS = ("time", "date", "name", "email", "task", "event", "board", "list", "status", "search", "update", "send")
RELEASE = {
    "gib": 13.15,
    "cpu_seconds": 357,
    "replies": "63b9fbb3a115f7bd9755147557169913329cdcebb198c4df5f97d1ff1606fce6",
}
"""What this script gave with version 0.1.0, which kept a cache for each branch."""


def text(count: int, *seed: object) -> str:
    """Each word is one token."""
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


async def branch(sampler: InProcessSampler, failure: int, hinted: bool, seed: int) -> list[Reply]:
    """Three turns, after a prompt that all failures share and a checkpoint of this one's."""
    asked = text(250, failure) + ("\n" + text(25, "hint", failure) if hinted else "")
    messages, replies = [Message(role="system", content=text(1000)), Message(role="user", content=asked)], []
    for turn in range(3):
        replies.append(await sampler.reply(Request(messages, 3 * seed + turn, 20, replies[-1] if replies else None)))
        result = text(40, failure, hinted, seed, turn)
        messages = [
            *messages,
            Message(role="assistant", content=replies[-1].text),
            Message(role="user", content=result),
        ]
    return replies


def resident_gib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


async def measure() -> dict[str, float | str]:
    settings = ModelSettings(device="cpu", threads=1)
    sampler = InProcessSampler(*load_model(find_weights(MODEL), settings), settings)
    await sampler.reply(Request([Message(role="user", content="Hello.")], 0, 1))
    Path("/proc/self/clear_refs").write_text("5")
    before, began = resident_gib("VmRSS"), time.process_time()
    cases = [(failure, hinted, seed) for failure in range(6) for hinted in (True, False) for seed in range(3)]
    branches = await asyncio.gather(*(branch(sampler, *case) for case in cases))
    sequences = [(*replies[-1].prompt_ids, *replies[-1].token_ids) for replies in branches]
    distinct = len({hash(ids[: n + 1]) for ids in sequences for n in range(len(ids))})
    return {
        "gib": round(resident_gib("VmHWM") - before, 2),
        "cpu_seconds": round(time.process_time() - began),
        "limit": round(sum(map(len, sequences)) / distinct, 1),
        "replies": digest([list(ids) for ids in sequences]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    out, figures = parser.parse_args().out, asyncio.run(measure())
    print(shown := json.dumps({"format": 1, "model": MODEL, **figures, "release": RELEASE}, indent=2))
    if out:
        out.write_text(shown + "\n")
    if 3 * figures["gib"] > RELEASE["gib"]:
        raise SystemExit("missed: the target is a third of the release's memory")
