"""What repairs do for the starter actor, as data and as lessons: python -m benchmarks.reuse [--tune]

Running this again continues it. docs/reference/results.md has the method.
"""

import asyncio
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.study import SEEDS, Study, arguments, open_study, read_results, tgc, write_results
from curator.commands.lessons import LessonOptions, learn_lessons
from curator.commands.proven import distil_actor
from curator.commands.repair import repair_failures
from curator.commands.repairer import RepairOrder
from curator.evaluation.controls import GENERIC_HINT
from curator.plan.resolver import STARTER_ACTOR
from curator.plan.runs import RunPlan, plan_collection
from curator.repair.proven import Admission
from curator.session.actor_setup import ActorSetup
from curator.training.datasets import Origin
from replay.branching.lessons import Lesson, LessonFile
from replay.branching.utility import SEEDS as REPLAY_SEEDS
from replay.progress import Progress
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
    chosen = study.choices(seed=seed, curator={"name": CURATOR, "batch_size": 256}, **{"actor.batch_size": 256})
    setup = ActorSetup(plan_collection(folder, chosen))
    with write_run(folder) as run:
        setup.bind(run)
        async with study.session.replayer(setup, run) as replayer:
            for episodes in itertools.count(plan.episodes):
                await replayer.collect(tasks, episodes, Progress())
                if written(run) >= tokens:
                    break
        if not tokens:
            await repair_failures(RunPlan(run, chosen), study.session, RepairOrder())
        return folder, written(run)


async def arms(study: Study, name: str, seed: int) -> dict[Origin, tuple[Path, int]]:
    repairs = await collect(study, name, seed)
    return {"repairs": repairs, "passes": await collect(study, name, seed, repairs[1])}


async def distil(study: Study, run: Path, origin: Origin, seed: int, recipe: dict[str, float]) -> tuple[Path, int]:
    out = study.work / f"actor-{run.name}-{'-'.join(map(str, recipe.values()))}"
    chosen = study.choices(out=str(out), seed=seed, distil=recipe)
    count = (await distil_actor(chosen, study.session, [run], Admission(), origin)).conversations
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
            report = await learn_lessons(
                RunPlan(run, study.choices()), study.session, file, LessonOptions(own=FALSE_LESSONS)
            )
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
