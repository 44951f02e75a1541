"""What repairs do for the starter actor, as data and as lessons: python -m benchmarks.reuse [--tune]

Running this again continues it. docs/reference/results.md has the method.
"""

import asyncio
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.study import SEEDS, Study, arguments, open_study, read_results, tgc, write_results
from curator.curators.from_settings import find_curator
from curator.evaluation.controls import GENERIC_HINT
from curator.jobs.actor_setup import setup_for
from curator.jobs.lessons import LessonOptions, learn_lessons
from curator.jobs.repairer import Repairer
from curator.jobs.resolver import STARTER_ACTOR, RunSettings
from curator.jobs.reuse import distil_actor
from curator.repair.proven import Admission
from curator.repair.rows import failed_ids
from curator.training.datasets import Origin
from replay.branching.lessons import Lesson, LessonFile
from replay.branching.utility import SEEDS as REPLAY_SEEDS
from replay.progress import Progress
from replay.settings.layers import Layers
from replay.store.jsonl import write_record
from replay.store.run import Run, read_run, write_run


class Collection(NamedTuple):
    """What is played for the repaired run."""

    episodes: int
    min_difficulty: int
    seeds: tuple[int, ...]


RESULTS, TUNING, CURATOR = "results/actor/reuse.json", "distillation on validation", "adapters/recommended"
COLLECTIONS = {
    "usual": Collection(2, 1, REPLAY_SEEDS),
    "thrifty": Collection(1, 1, REPLAY_SEEDS[:1]),
    "hardest": Collection(2, 3, REPLAY_SEEDS[:1]),
}
GRID = [{"learning_rate": rate, "epochs": epochs} for rate in (3e-4, 1e-3) for epochs in (2, 6)]
FALSE_LESSONS = [
    Lesson(text="Use `>` to leave out the bound itself.", when=["at least"]),
    Lesson(text="Use `<` to leave out the bound itself.", when=["at most"]),
    Lesson(text="Answer with the length of the list.", when=["total"]),
    Lesson(text="Leave the answer empty when you finish.", when=["how many"]),
    Lesson(text="Use `<` to leave out the bound itself."),
]


def written(run: Run) -> int:
    """By actor and curator, BASE included."""
    played = sum(step.tokens for episode in (*run.trajectories, *run.branches) for step in episode.steps)
    return played + sum(stored.proposal.tokens for stored in run.proposals)


async def collect(study: Study, name: str, seed: int, tokens: int = 0) -> tuple[Path, int]:
    """A repaired run of `fit`; or with `tokens`, as many rounds of unaided episodes as it takes to write that many."""
    folder, plan = study.work / f"{name}-{'passes' if tokens else 'repairs'}-{seed}", COLLECTIONS[name]
    tasks = [task for task in study.tasks.select("fit") if study.tasks.difficulty(task) >= plan.min_difficulty]
    setup, _ = setup_for(folder, RunSettings, study.job(seed=seed, **{"actor.batch_size": 256}).chosen)
    with write_run(folder) as run:
        setup.bind(run)
        async with setup.replayer(run, study.engine) as replayer:
            for episodes in itertools.count(plan.episodes):
                await replayer.collect(tasks, episodes, Progress())
                if written(run) >= tokens:
                    break
            if not tokens:
                model = find_curator(Layers.of({"name": CURATOR, "batch_size": 256}))
                (repairer := Repairer.choose(run, model, plan.seeds)).bind(run)
                await repairer.repair(replayer, failed_ids(run, setup.name), Progress())
        return folder, written(run)


async def arms(study: Study, name: str, seed: int) -> dict[Origin, tuple[Path, int]]:
    repairs = await collect(study, name, seed)
    return {"repairs": repairs, "passes": await collect(study, name, seed, repairs[1])}


async def distil(study: Study, run: Path, origin: Origin, seed: int, recipe: dict[str, float]) -> tuple[Path, int]:
    out = study.work / f"actor-{run.name}-{'-'.join(map(str, recipe.values()))}"
    count, _, _ = await distil_actor(study.job(out=str(out), seed=seed, distil=recipe), [run], Admission(), origin)
    return out / "final", count


async def tune(study: Study) -> None:
    tried = []
    for name in COLLECTIONS:
        for (origin, (run, _)), recipe in itertools.product((await arms(study, name, SEEDS[0])).items(), GRID):
            passes = await study.passes((await distil(study, run, origin, SEEDS[0], recipe))[0], "validation", 8)
            hardest = tgc({task: own for task, own in passes.items() if study.tasks.difficulty(task) == 3})
            tried.append({"collection": name, "from": origin, "recipe": recipe, "tgc": tgc(passes), "hardest": hardest})
            print(tried[-1], flush=True)
    write_results(RESULTS, TUNING, tried)


def chosen(name: str, origin: Origin) -> dict[str, float]:
    """The best of the grid on the hardest tier of validation. Of equals, the best on all of it."""
    tried = [own for own in read_results(RESULTS)[TUNING] if (own["collection"], own["from"]) == (name, origin)]
    return dict(max(tried, key=lambda own: (own["hardest"], own["tgc"]))["recipe"])


async def distillation(study: Study, name: str) -> dict[str, Any]:
    passes: dict[str, list[Any]] = {"before": [], "repairs": [], "passes": []}
    runs = []
    for seed in SEEDS:
        passes["before"].append(await study.passes(STARTER_ACTOR, "dev", seed=seed))
        for origin, (run, tokens) in (await arms(study, name, seed)).items():
            actor, count = await distil(study, run, origin, seed, chosen(name, origin))
            passes[origin].append(own := await study.passes(actor, "dev", seed=seed))
            figures = study.compare(passes["before"][-1:], [own])
            runs.append({"seed": seed, "from": origin, "tokens": tokens, "conversations": count, "dev": figures})
    pairs = (("before", "repairs"), ("before", "passes"), ("passes", "repairs"))
    return {"runs": runs} | {f"{b} against {a}": study.compare(passes[a], passes[b]) for a, b in pairs}


async def lessons(study: Study) -> dict[str, Any]:
    write_record(generic := study.work / "generic.json", LessonFile(lessons=[Lesson(text=GENERIC_HINT)]))
    passes: dict[str, list[Any]] = {"none": [], "generic": [], "lessons": []}
    runs = []
    for seed in SEEDS[:1]:
        folder, file = (await collect(study, "usual", seed))[0], study.work / f"lessons-{seed}.json"
        with read_run(folder) as run:
            report = await learn_lessons(study.job(), run, file, LessonOptions(own=FALSE_LESSONS))
        for arm, given in (("none", ""), ("generic", generic), ("lessons", file)):
            passes[arm].append(await study.passes(STARTER_ACTOR, "dev", seed=seed, lessons=given))
        tried = [own.model_dump() | {"planted": not own.hints} for own in report.lessons]
        runs.append(
            {"seed": seed, "tried": tried, "dev": study.compare(passes["generic"][-1:], passes["lessons"][-1:])}
        )
    return {"runs": runs} | {
        f"lessons against {a}": study.compare(passes[a], passes["lessons"]) for a in ("none", "generic")
    }


async def main() -> None:
    given = arguments(__doc__, "reuse")
    async with open_study(given.work) as study:
        if given.tune:
            return await tune(study)
        write_results(RESULTS, "lessons", await lessons(study))
        write_results(RESULTS, "distillation", {name: await distillation(study, name) for name in COLLECTIONS})


if __name__ == "__main__":
    asyncio.run(main())
