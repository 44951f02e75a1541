"""The tasks of a run that nothing may be learned from, by its world's splits and by those that its logs record."""

from collections import defaultdict

from replay.protocols import TaskSet
from replay.store.run import Run
from replay.worlds.splits import Use, settle_uses, splits_of


def uses_in_run(run: Run, tasks: TaskSet) -> dict[str, Use]:
    """Of the world's tasks and the run's. Where a log and the world disagree, the stricter of them holds."""
    splits = splits_of(tasks)
    selections = tasks.splits().keys() - splits.keys()
    uses = settle_uses(splits, tasks.task_ids(), tasks.scenario)
    scenarios = {task_id: tasks.scenario(task_id) for task_id in uses}
    recorded = defaultdict[str, set[str]](set)
    for trajectory in run.trajectories:
        scenarios.setdefault(trajectory.task_id, trajectory.scenario or trajectory.task_id)
        split = trajectory.origin and trajectory.origin.split
        # A log may name a data set of the hub there, and AppWorld names the evaluation of one task after it.
        if split and split not in selections and "/" not in split and not split.startswith("on_only"):
            recorded[split].add(trajectory.task_id)
    for task_id, use in settle_uses(recorded, scenarios, scenarios.__getitem__).items():
        if use == "held out" or uses.get(task_id, "training") == "training":
            uses[task_id] = use
    return uses


def untrainable(run: Run, tasks: TaskSet) -> set[str]:
    return {task_id for task_id, use in uses_in_run(run, tasks).items() if use != "training"}
