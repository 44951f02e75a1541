"""A repaired run as labels for a curator."""

from collections import defaultdict
from collections.abc import Callable

from curator.curators.prompt_text import parse_proposal, render_output
from curator.repair.proven import Sieve
from curator.training.label_files import EXAMPLES, PREFERENCES, Example, Labels, Manifest
from replay.branching.utility import exceeds, utility
from replay.files import digest
from replay.records import Repair


def labels_of_run(sieve: Sieve, scenario_of: Callable[[str], str]) -> Labels:
    """Each failure's best proven repair is an example. It is paired with the run's repairs of it that did not help."""
    run, best, useless = sieve.run, dict[str, Example](), defaultdict[str, dict[tuple[int, str], float]](dict)
    for proven in sieve.proven():
        failure, repair, known = proven.trajectory, proven.repair, best.get(proven.trajectory.id)
        if _is_valid(repair, len(failure.steps)) and (known is None or exceeds(proven.utility, known.utility)):
            best[failure.id] = Example.of(failure, repair, proven.utility, proven.utility)
    tried = [row for row in run.rows if row.repair and not row.control]
    for row in tried:
        if row.repair and (u := utility(row.pairs)) is not None and not exceeds(u, 0):
            useless[row.trajectory_id][row.repair.step_id, row.repair.repair_hint] = u
    pairs = [
        example.against(rejected, u)
        for name, example in best.items()
        for (step_id, hint), u in sorted(useless[name].items())
        if (rejected := Repair(step_id=step_id, repair_hint=hint)) != example.repair
    ]
    failures = [(t.task_id, t.calls_tools) for t in run.trajectories if t.failed and t.replayable and sieve.admits(t)]
    tasks = sorted({task_id for task_id, _ in failures})
    records: dict[str, list[Example]] = {EXAMPLES: [*best.values()], PREFERENCES: [*pairs]}
    manifest = Manifest(
        teacher=", ".join(sorted({row.system for row in tried})),
        identity=", ".join(entry.identity for entry in run.header.actors.values()),
        calls_tools=any(calls_tools for _, calls_tools in failures),
        tasks=tasks,
        scenarios=sorted(set(map(scenario_of, tasks))),
        failures=len(failures),
        candidates=len(tried),
        examples=len(best),
        pairs=len(pairs),
        quarantined=sum(not row.complete for row in tried),
        files={name: digest([record.model_dump_json() for record in own]) for name, own in records.items()},
    )
    return Labels({run.folder: manifest}, {run.folder: records})


def _is_valid(repair: Repair, num_steps: int) -> bool:
    """A user's own hint may be longer than a curator's."""
    return parse_proposal(render_output(repair.step_id, repair.repair_hint), num_steps).repair is not None
