"""Plan, train, examine and compare actors."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from actor_rl.trainer.metrics_log import Metrics
from curator.commands.collect import play_tasks
from curator.commands.compare import NAMES, compare_runs
from curator.commands.export import export_runs
from curator.curators.chat_models import Model
from curator.curators.from_settings import CuratorModel
from curator.curators.plugins import OwnCurator, is_nameless
from curator.evaluation.actors import Figures, completion_scores, passes_of, plan_training, tgc_difference
from curator.plan.resolver import Plan, RunSettings, curator_in
from curator.repair.earlier import new_folder, numbered
from curator.repair.repeats import count_repeats
from curator.session.actor_setup import STARTER_NOTE, ActorSetup
from curator.session.older_identities import as_begun
from curator.session.session import Session
from curator.training.folder import reserve
from curator.training.recipes import ActorConfig
from replay.branching.replayer import refuse_test_hints
from replay.endpoints.addresses import base_of
from replay.errors import BadInput, Fatal
from replay.files import digest
from replay.records import Trajectory
from replay.settings.schema import PlaySettings
from replay.store.run import HEADER, read_run
from replay.worlds.footprint import Ledger
from replay.worlds.splits import training_tasks

log = logging.getLogger(__name__)

MOST_EPISODES = 4096
COMPARISONS = Path("runs/compare")


async def plan_actor(plan: Plan[ActorConfig], session: Session) -> tuple[Figures, list[Trajectory]]:
    config, setup = plan.settings, ActorSetup(plan)
    tiers = training_tiers(setup, config)
    pilot = await _collect(plan, session, _run_folder(setup, config, "plan"), list(tiers), config.plan.episodes)
    return plan_training(pilot, tiers, config) | _reused(session), pilot


async def train_actor(
    plan: Plan[ActorConfig], session: Session, curator: CuratorModel | OwnCurator | None = None
) -> list[Metrics]:
    """A `curator` takes the place of the one in the `guide` table."""
    config, setup = plan.settings, ActorSetup(plan)
    tiers = training_tiers(setup, config)
    if config.guide:
        refuse_test_hints(set(tiers).intersection(setup.no_hints))
        if not isinstance(curator, OwnCurator):
            curator = curator_in(config.engine, curator.given if curator else config.guide.curator, "guide.curator")
        setup.warn_if_out_of_depth(curator)
        if isinstance(curator, OwnCurator) and curator.nameless and any(Path(config.out).glob("checkpoint*")):
            raise BadInput(
                f"{config.out} holds a training, and this {curator.system} has no `name` to tell that it was its "
                "guide. Choose a new folder. A training can be continued if its guide has a `name`."
            )
    if not isinstance(model := setup.actor, Model) or config.actor.url:
        raise BadInput(
            "an actor is trained from its weights, not behind a server's chat route. Give --actor a folder or a hub "
            "id, and a vLLM server that is to sample it as --actor-vllm."
        )
    async with session.engine(setup) as engine:
        from curator.training.actor import run_canopy

        scenarios = set(map(setup.tasks.scenario, tiers))
        facts = as_begun(setup.tasks, setup.facts, Path(config.out))
        engine = setup.kind.for_actor(engine, config.actor)
        return await run_canopy(config, model, engine, tiers, scenarios, facts, session.progress, curator)


async def examine_actor(
    plans: Mapping[str, Plan[ActorConfig]], session: Session, *, export: bool = False
) -> tuple[Figures, list[Trajectory]]:
    """The figures at the training budget, with those at the enlarged one inside; and the episodes behind them."""
    exam = plans["training"].settings.eval
    figures: dict[str, Figures] = {}
    played: dict[str, list[Trajectory]] = {}
    for name, plan in plans.items():
        config, setup = plan.settings, ActorSetup(plan)
        if config.actor.url and config.actor.keep_thinking and not played:
            log.warning("A server's chat template may drop the earlier thinking that training kept.")
        task_ids, folder = setup.tasks.select(exam.tasks), _run_folder(setup, config, "eval")
        played[name] = await _collect(plan, session, folder, task_ids, exam.episodes)
        figures[name] = completion_scores(passes_of(played[name]), setup.tasks) | {
            "budget": config.actor.model_dump(include={"max_turns", "max_tokens", "context_tokens"}),
            "out_of_budget": sum(t.ending in ("turns", "tokens", "context") for t in played[name]),
            "repeats": count_repeats(played[name]),
            "run": str(folder),
        }
        if export and all(trajectory.verdict for trajectory in played[name]):
            place = Path(config.out, "export")
            figures[name]["export"] = await export_runs(setup.tasks, played[name], place, folder.name, session.progress)
        elif export:
            log.warning("Nothing is exported while episodes are quarantined: they would be scored as failures.")
    if "enlarged" in played:
        figures["enlarged"]["gain"] = tgc_difference(
            passes_of(played["enlarged"]), passes_of(played["training"]), setup.tasks.scenario
        )
    about = {"format": 1, "actor": setup.name, "split": exam.tasks, "k": exam.episodes}
    about["trained_on"] = setup.trained_on(task_ids)
    about |= figures["training"] | {
        "enlarged": figures.get("enlarged"),
        "note": STARTER_NOTE if setup.is_starter else None,
    }
    return about | _reused(session), [trajectory for own in played.values() for trajectory in own]


async def compare_actors(
    sides: Sequence[Plan[RunSettings]], session: Session, out: Path | None, tasks: str | None, episodes: int
) -> tuple[Figures, list[Trajectory]]:
    """The second of two actors against the first. Episodes are reused only in an `out` that the user names."""
    if not 1 <= episodes <= MOST_EPISODES:
        raise BadInput(f"episodes must be from 1 to {MOST_EPISODES}, not {episodes}")
    first, second = setups = [ActorSetup(side) for side in sides]
    other_objects = is_nameless(sides[1].own) and sides[0].own is not sides[1].own
    if first.facts == second.facts and _address(first) == _address(second) and not other_objects:
        raise BadInput("these two actors are the same. Name another one, or give the second some --lessons.")
    selection = tasks or next((name for name in ("dev", "all") if name in first.tasks.splits()), "dev")
    task_ids = first.tasks.select(selection)
    if not out:
        out = new_folder(COMPARISONS)
        log.info("The episodes go to %s. To continue this comparison later, give that as --out.", out)
    reserve(out)
    folders, played = [], []
    async with session.engine(first):
        for side, setup in zip(sides, setups, strict=True):
            folders.append(folder_for(setup, out / "eval" / digest([setup.facts, setup.settings.seed])[:8], side.own))
            played.append(await _collect(side, session, folders[-1], task_ids, episodes))
    ids = [[trajectory.id for trajectory in side] for side in played]
    figures = compare_runs(folders[0], folders[1], ids, {task: first.tasks.difficulty(task) for task in task_ids})
    if figures["difference"] is None:
        fault = figures["a"]["fault"] or figures["b"]["fault"]
        raise Fatal(f"no task was judged for both actors, so they cannot be compared. The first fault: {fault}")
    for key, setup in zip("ab", setups, strict=True):
        actor, seen = setup.settings.actor, setup.trained_on(task_ids)
        about = {"actor": setup.name, "url": actor.url or None, "lessons": actor.lessons or None, "trained_on": seen}
        figures[key] |= about
        if seen:
            text = f"was trained on {len(seen)} of these scenarios, so its score says nothing of new tasks."
            figures["notes"].append(f"{NAMES[key]} {text}")
    figures |= {"split": selection, "k": episodes, "note": STARTER_NOTE if first.is_starter else None}
    return figures | _reused(session), [*played[0], *played[1]]


def training_tiers(setup: ActorSetup, config: ActorConfig) -> dict[str, int]:
    """The tasks to train on, each with its difficulty."""
    train = config.train
    task_ids = training_tasks(setup.tasks, train.tasks, include_held_out=config.include_held_out)
    tiers = {task_id: setup.tasks.difficulty(task_id) for task_id in task_ids}
    if not (tiers := {task_id: tier for task_id, tier in tiers.items() if tier >= train.min_difficulty}):
        raise BadInput(f"train.min_difficulty leaves no task: none of {train.tasks} has {train.min_difficulty} or more")
    if train.drop_hardest:
        hardest = max(tiers.values())
        if not (tiers := {task_id: tier for task_id, tier in tiers.items() if tier < hardest}):
            raise BadInput(f"train.drop_hardest leaves no task: all of {train.tasks} have difficulty {hardest}")
    return tiers


def _run_folder(setup: ActorSetup, config: ActorConfig, purpose: str) -> Path:
    reserve(Path(config.out))
    return folder_for(setup, Path(config.out, purpose, digest([setup.facts, config.seed])[:8]))


def folder_for(setup: ActorSetup, first: Path, own: object = None) -> Path:
    """Of `first`, `first-2` and so on, the run of this address and these data files, or else a new one."""
    if is_nameless(own):
        return new_folder(first)
    return next(folder for folder in numbered(first) if _may_continue(setup, folder))


def _may_continue(setup: ActorSetup, folder: Path) -> bool:
    if not (folder / HEADER).is_file():
        return True
    if Ledger(folder, setup.settings.engine).changed():
        return False
    addresses = {_address(setup), base_of(setup.settings.actor.moved_from or setup.settings.actor.url)}
    with read_run(folder) as run:
        return all(addresses & entry.identities.keys() for entry in run.header.actors.values())


def _address(setup: ActorSetup) -> str:
    return base_of(setup.settings.actor.url)


def _reused(session: Session) -> Figures:
    return {"reused": {"trajectories": session.progress.reused["trajectories"]}}


async def _collect(
    plan: Plan[PlaySettings], session: Session, folder: Path, task_ids: list[str], episodes: int
) -> list[Trajectory]:
    """Episodes are seeded by the actor's name. Under one name for all, every actor meets the same random numbers."""
    collected = await play_tasks(ActorSetup(replace(plan, name="actor")), session, folder, task_ids, episodes)
    with read_run(folder) as run:
        return [run.find(name) for name in collected.ids]
