"""The tasks of a run that nothing may be learned from, by its world's splits and by those that its logs record."""

from collections import defaultdict

from replay.protocols import TaskSet
from replay.store.run import Run
from replay.worlds.splits import Use, settle_uses, uses_of_tasks


def uses_in_run(run: Run, tasks: TaskSet) -> dict[str, Use]:
    """Of the world's tasks and the run's. Where a log and the world disagree, the stricter of them holds."""
    uses = uses_of_tasks(tasks)
    scenarios = {task_id: tasks.scenario(task_id) for task_id in uses}
    recorded = defaultdict[str, set[str]](set)
    for trajectory in run.trajectories:
        scenarios.setdefault(trajectory.task_id, trajectory.scenario or trajectory.task_id)
        if trajectory.origin and trajectory.origin.split:
            recorded[trajectory.origin.split].add(trajectory.task_id)
    for task_id, use in settle_uses(recorded, scenarios, scenarios.__getitem__).items():
        if use == "held out" or uses.get(task_id, "training") == "training":
            uses[task_id] = use
    return uses


def untrainable(run: Run, tasks: TaskSet) -> set[str]:
    return {task_id for task_id, use in uses_in_run(run, tasks).items() if use != "training"}
