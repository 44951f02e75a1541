"""How well the report's kinds match the starter kit's true mistakes: python -m benchmarks.kinds RUN…

A RUN holds repaired failures on starter tasks, as `curator demo` makes. The true mistakes come from comparing each
failure's code with the task's reference solution, which the grouping never sees.
"""

import itertools
import random
import sys
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from curator.report.failures import Failure, gather_failures
from curator.report.kinds import Kind, group_failures
from curator.starter import program
from curator.starter.mistakes import mistakes_of, option_rates
from curator.starter.tasks import StarterTask, starter_tasks
from replay.records import Trajectory, scenario_of
from replay.store.run import read_run

OFF_SCRIPT = "code that no demonstration has"
SHUFFLES = 200
Groups = Sequence[set[Hashable]]
"""Those that each failure is in."""


def true_mistakes(task: StarterTask, trajectory: Trajectory) -> set[str]:
    """The kinds, as curator/starter/mistakes.py names them. A failure may have several."""
    scenario, written = task.scenario, {step.code for step in trajectory.steps}
    names = {(mistake.decision, mistake.option): mistake.kind for mistake in mistakes_of(scenario)}
    rates, found = option_rates(scenario), set()
    for stage in program.stages(scenario):
        if program.code(task, stage, scenario.right) in written:
            continue
        variants = [dict(zip(stage, options, strict=True)) for options in itertools.product(*map(rates.get, stage))]
        played = [v for v in variants if not program.is_dropped(stage, v)]
        played = [v for v in played if program.code(task, stage, scenario.right | v) in written]
        # A stage that no code matches was left out, unless the episode gave up before it.
        dropped = [
            {d: v[d]} for v in variants for d in stage if v[d] == program.DROP and program.GIVE_UP not in written
        ]
        found |= {names[choice] for v in (played or dropped)[:1] for choice in v.items() if choice in names}
    return found or {OFF_SCRIPT}


def agreement(groups: Groups, truths: Sequence[set[str]]) -> tuple[float, float, float]:
    """Over all pairs of failures: precision, recall and F1 of "shares a group" against "shares a true mistake"."""
    pairs = Counter(
        (bool(groups[a] & groups[b]), bool(truths[a] & truths[b]))
        for a, b in itertools.combinations(range(len(groups)), 2)
    )
    both = pairs[True, True]
    precision, recall = both / max(both + pairs[True, False], 1), both / max(both + pairs[False, True], 1)
    return precision, recall, 2 * precision * recall / (precision + recall or 1)


def groupings(failures: Sequence[Failure], kinds: Sequence[Kind], truths: Sequence[set[str]]) -> Mapping[str, Groups]:
    """A failure of unknown cause is in no group."""
    known, frequency = [kind for kind in kinds if kind.shared], Counter(itertools.chain(*truths))
    return {
        "the report's kinds": [{kind.id for kind in known if f in (*kind.failures, *kind.also)} for f in failures],
        "their commonest alone": [{kind.id for kind in known if f in kind.failures} for f in failures],
        "the commonest truth": [{max(sorted(truth), key=frequency.__getitem__)} for truth in truths],
        "the same hint": [{row.repair.repair_hint for row in f.attempts if row.repair} for f in failures],
        "the same scenario": [{scenario_of(f.task_id)} for f in failures],
    }


def measure(folder: Path) -> None:
    tasks, rng = {task.id: task for task in starter_tasks(0)}, random.Random(0)
    with read_run(folder) as run:
        failures = gather_failures(run.rows, [run])
        truths = [true_mistakes(tasks[failure.task_id], run.find(failure.id)) for failure in failures]
        kinds = group_failures(failures)
        found = groupings(failures, kinds, truths)
    several = sum(len(truth) > 1 for truth in truths)
    print(f"{folder}: {len(failures)} failures, {len(set().union(*truths))} true kinds, {several} with several")
    print(f"{'grouped by':22}{'groups':>8}{'precision':>11}{'recall':>8}{'F1':>6}")
    ours = found["the report's kinds"]
    trials = {name: [groups] for name, groups in found.items()}
    trials["the kinds, shuffled"] = [rng.sample(ours, len(ours)) for _ in range(SHUFFLES)]
    for name, own in trials.items():
        figures = map(fmean, zip(*(agreement(groups, truths) for groups in own), strict=True))
        print("{:22}{:8}{:11.2f}{:8.2f}{:6.2f}".format(name, len(set().union(*own[0])), *figures))


if __name__ == "__main__":
    for given in sys.argv[1:] or sys.exit(__doc__):
        measure(Path(given))
