"""What `curator label` would cost, for `--dry-run`. No model is fetched or asked."""

from pathlib import Path

from curator.commands.scripts import is_script
from curator.plan.resolver import Plan
from curator.repair.cost_estimate import Estimate, Labelling, estimate_collection, estimate_labelling
from curator.training.labelling import LabelConfig
from curator.worlds import find_tasks
from replay.branching.replayer import planned_ids
from replay.records import Trajectory
from replay.store.run import HEADER, read_run
from replay.worlds.splits import training_tasks

_SAMPLE, _FAILING = 200, 0.5


def estimate_labels(plan: Plan[LabelConfig]) -> Estimate:
    config, folder = plan.settings, Path(plan.settings.out)
    tasks = find_tasks(config.engine)
    task_ids = training_tasks(tasks, config.tasks, include_held_out=config.include_held_out)
    wanted = planned_ids(plan.name or config.actor.name, config.seed, task_ids, config.episodes)
    verdicts, labelled, sample = dict[str, bool](), set[str](), list[Trajectory]()
    if (folder / HEADER).is_file():
        with read_run(folder) as run:
            labelled = set() if config.student else {row.trajectory_id for row in run.rows}
            for trajectory in (own for own in run.trajectories if own.verdict):
                verdicts[trajectory.id] = trajectory.failed
                sample += [trajectory] * (len(sample) < _SAMPLE)

    share = max(sum(verdicts.values()), 1) / len(verdicts) if verdicts else _FAILING
    known = [own for _, own in wanted if verdicts.get(own)][: config.limit]
    unplayed = [task_id for task_id, own in wanted if own not in verdicts]
    if config.limit:
        unplayed = unplayed[: round((config.limit - len(known)) / share)]
    failures = len(set(known) - labelled) + round(share * len(unplayed))
    collection = estimate_collection(tasks, config.actor, unplayed, sample)
    collection.basis += f" {share:.0%} of them are taken to fail."
    return estimate_labelling(collection, config.actor, _work(config), failures, [t for t in sample if t.failed])


def _work(config: LabelConfig) -> Labelling:
    asked = {"teacher": config.candidates} | ({"student": config.student_candidates} if config.student else {})
    repairs, sides = sum(asked.values()), 2 if config.baseline == "step" else 1
    # On the starter kit, three repairs name two steps, a third of the failures are confirmed, and stopping saves half.
    each_seed = repairs + (sides - 1) * max(1, repairs * 2 / 3) + sides / 3
    branches = each_seed * max(1, config.seed_count / (2 if config.early_stop else 1))
    if is_script(config.teacher):
        del asked["teacher"]
    return Labelling(asked, branches)
