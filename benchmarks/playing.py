"""32 WorkBench episodes in this process, against transformers' batched `generate`. See docs/reference/benchmarks.md."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import curator
from actor_rl.models.token_tree import distinct_tokens
from actor_rl.samplers import in_process
from curator.plan.choices import Choices
from curator.worlds import find_tasks
from replay.files import bundled
from replay.settings.loader import read_toml
from replay.settings.schema import PlaySettings

TARGET = 4
CONFIG = read_toml(bundled("configs/workbench/play.toml"))


def play(task_ids: list[str]) -> tuple[float, list[tuple[int, ...]], dict[str, object]]:
    """This process's CPU seconds, the tokens of each turn, and each task's steps."""
    turns, sample = [], in_process.InProcessSampler._sample

    async def noted(sampler, prompt, room, seed):
        sampled = await sample(sampler, prompt, room, seed)
        turns.append((*prompt, *sampled.ids))
        return sampled

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(in_process.InProcessSampler, "_sample", noted),
        curator.open_run(folder, settings=CONFIG | {"actor.threads": 1}) as run,
    ):
        began = time.process_time()
        run.collect(",".join(task_ids))
        return time.process_time() - began, turns, {t.task_id: t.steps for t in run.trajectories()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    train = find_tasks(Choices.of(CONFIG).read(PlaySettings).engine).select("train")
    chosen = [train[n * len(train) // given.episodes] for n in range(given.episodes)]
    seconds, turns, steps = play(chosen)
    print(f"{seconds:.0f} CPU seconds for {len(turns)} turns. Now with generate.", flush=True)
    # A model that fits no shortcut is sampled by `generate`, with the same random numbers.
    with mock.patch.object(in_process, "tree_limit", lambda _: 0):
        plain, _, plain_steps = play(chosen)
    figures = {
        "model": CONFIG["actor"]["name"],
        "episodes": len(chosen),
        "equal_episodes": sum(steps[task_id] == plain_steps[task_id] for task_id in chosen),
        "cpu_seconds": round(seconds),
        "generate_cpu_seconds": round(plain),
        "ratio": round(plain / seconds, 1),
        "limit": round(sum(map(len, turns)) / distinct_tokens(turns), 1),
    }
    print(text := json.dumps({"format": 1} | figures, indent=2))
    if given.out:
        given.out.write_text(text + "\n")
    # Rounding may tip one draw in thousands.
    if figures["ratio"] < TARGET or figures["equal_episodes"] < 0.9 * len(chosen):
        raise SystemExit(f"missed: the target is {TARGET}, with equal episodes")
