"""Every figure of a report, from rows alone."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from pydantic import BaseModel, Field

from curator.evaluation.intervals import Estimate, Interval, draw_scenarios
from curator.evaluation.metrics import ALL_METRICS, Array, counts, further_ks, repair_at, tally
from curator.repair.repeats import count_hint_samples, distinct_rows
from replay.records import Record, Row, scenario_of

Figures = dict[str, int | float | None]
Intervals = dict[str, Interval | None]


class SystemIntervals(BaseModel):
    macro: Intervals
    actors: dict[str, Intervals]


class SystemSummary(BaseModel):
    parent: str | None
    control_of: str | None
    macro: Figures
    actors: dict[str, Figures]
    intervals: SystemIntervals
    training_seeds: list[str] = Field(default=[], exclude_if=operator.not_)
    """For a recipe, the systems that it is the mean of."""


class Difference(BaseModel):
    """`system` minus `against`, on the `n` trajectories that both have a row for."""

    system: str
    against: str
    relation: str | None
    """Whether `against` is the "parent" or a "control" of `system`."""
    n: int
    macro: Figures
    intervals: Intervals


class Summary(Record):
    systems: dict[str, SystemSummary]
    differences: list[Difference]
    warnings: list[str]
    further_ks: list[int] = Field(default=[], exclude_if=operator.not_)
    """The k of each Repair@k beside Repair@3."""


_Key = tuple[str, str, str]


class _Frame:
    """What all systems of a summary share."""

    def __init__(self, rows: Collection[Row]) -> None:
        self.scenarios = _numbered(scenario_of(row.task_id, row.scenario) for row in rows)
        self.actors = _numbered(row.actor for row in rows)
        self.draws, self.ks = draw_scenarios(len(self.scenarios)), further_ks(rows)
        self.metrics = [*ALL_METRICS, *map(repair_at, self.ks)]

    def estimate(self, sums: Sequence[Array], trials: Array | None = None) -> Estimate:
        return Estimate(sums[0], self.draws, sums[1:], trials)

    def trials(self, rows: Sequence[Row]) -> Array:
        """For each metric, how many of the trials in one system's rows repeat no other."""
        counted = [row for row in rows if row.status != "quarantined"]
        distinct = [[count for _, count in tally(row, self.ks)] for row in distinct_rows(counted)]
        trials: Array = np.reshape(distinct, (-1, len(self.metrics))).sum(0, dtype=np.float64)
        trials[[metric.key for metric in self.metrics].index("mean_pass_at_3")] = count_hint_samples(counted)
        return trials

    def figures(self, values: Array) -> Figures:
        return {m.key: None if np.isnan(v) else float(v) for m, v in zip(self.metrics, values, strict=True)}

    def intervals(self, estimate: Estimate) -> Intervals:
        return {metric.key: estimate.interval(index, metric) for index, metric in enumerate(self.metrics)}


class _Tallies:
    """One system's rows, ready to be summed by scenario and actor."""

    def __init__(self, rows: Sequence[Row], frame: _Frame) -> None:
        self.rows, scenarios, actors = rows, frame.scenarios, frame.actors
        self.places = {_trajectory(row): place for place, row in enumerate(rows) if row.status != "quarantined"}
        self._values = np.array([tally(row, frame.ks) for row in rows], dtype=np.float64)
        self._cells = np.array([(scenarios[scenario_of(row.task_id, row.scenario)], actors[row.actor]) for row in rows])
        self._shape = (len(scenarios), len(actors), len(frame.metrics), 2)

    def summed(self, trajectories: Iterable[_Key]) -> Array:
        places, sums = [self.places[trajectory] for trajectory in trajectories], np.zeros(self._shape)
        np.add.at(sums, tuple(self._cells[places].T), self._values[places])
        return sums


def summarise(rows: Iterable[Row]) -> Summary:
    """The result does not depend on the order of the rows, but that a later row replaces an earlier one."""
    latest: dict[tuple[str, str, str, str], Row] = {}
    replaced = 0
    for row in rows:
        earlier = latest.get(key := (row.system, *_trajectory(row)))
        replaced += earlier is not None and earlier.complete and earlier != row
        latest[key] = row
    by_system = defaultdict(list)
    for key in sorted(latest):
        by_system[key[0]].append(latest[key])
    warnings = _warnings(list(latest.values()), replaced)
    if not latest:
        return Summary(systems={}, differences=[], warnings=warnings)

    frame = _Frame(latest.values())
    recipes = {name: own[0].recipe for name, own in by_system.items() if own[0].recipe}
    # A recipe is summarised like a system, from the tallies of all its training seeds.
    members: dict[str, list[_Tallies]] = defaultdict(list)
    for name, own in by_system.items():
        members[name].append(tallies := _Tallies(own, frame))
        if (recipe := recipes.get(name)) and recipe not in by_system:
            members[recipe].append(tallies)
    found = {name: _summarise_system(own, frame) for name, own in members.items()}
    for name in found.keys() - by_system:
        found[name].parent = recipes.get(found[name].parent or "", found[name].parent)
        found[name].training_seeds = [own.rows[0].system for own in members[name]]
    systems = {name: found[name] for name in sorted(found, key=lambda name: _lineage(name, found))}
    pairs = [(a, b) for a, b in itertools.combinations(systems, 2) if not set(members[a]) & set(members[b])]
    differences = [_compare(*pair, systems, members, frame) for pair in pairs]
    return Summary(systems=systems, differences=[d for d in differences if d], warnings=warnings, further_ks=frame.ks)


def _summarise_system(members: Sequence[_Tallies], frame: _Frame) -> SystemSummary:
    rows, sums = [row for own in members for row in own.rows], [own.summed(own.places) for own in members]
    trials = {
        actor: np.mean([frame.trials([row for row in own.rows if row.actor == actor]) for own in members], 0)
        for actor in sorted({row.actor for row in rows})
    }
    whole = frame.estimate(sums, np.sum([*trials.values()], 0))
    parts = {actor: frame.estimate([own[:, [frame.actors[actor]]] for own in sums], trials[actor]) for actor in trials}
    return SystemSummary(
        parent=next((row.parent for row in rows if row.parent), None),
        control_of=next((row.control.of for row in rows if row.control), None),
        macro=frame.figures(whole.values) | counts(rows),
        actors={
            actor: frame.figures(part.values) | counts(row for row in rows if row.actor == actor)
            for actor, part in parts.items()
        },
        intervals=SystemIntervals(
            macro=frame.intervals(whole), actors={actor: frame.intervals(part) for actor, part in parts.items()}
        ),
    )


def _compare(
    first: str, second: str, systems: dict[str, SystemSummary], members: dict[str, list[_Tallies]], frame: _Frame
) -> Difference | None:
    system, against = (first, second) if systems[second].control_of == first else (second, first)
    one, *others = members[system] + members[against]
    shared = [trajectory for trajectory in one.places if all(trajectory in other.places for other in others)]
    if not shared:
        return None
    ours, theirs = (frame.estimate([own.summed(shared) for own in members[name]]) for name in (system, against))
    relation = "control" if systems[against].control_of == system else None
    return Difference(
        system=system,
        against=against,
        relation="parent" if systems[system].parent == against else relation,
        n=len(shared),
        macro=frame.figures(ours.values - theirs.values),
        intervals={m.key: ours.interval_of_difference(theirs, index, m) for index, m in enumerate(frame.metrics)},
    )


def _warnings(rows: Sequence[Row], replaced: int) -> list[str]:
    identities = defaultdict(set)
    for row in rows:
        identities[row.actor].add(row.identity)
    warnings = [
        f"The rows of {actor} come from {len(own)} identities ({', '.join(sorted(own))}), so they were not all "
        "played the same way. Differences pair rows only within one identity."
        for actor, own in sorted(identities.items())
        if len(own) > 1
    ]
    searched = {row.system for row in rows if row.search}
    mixed = sorted({row.system for row in rows if row.system in searched and row.status == "ok" and not row.search})
    warnings += [f"{name} has rows both from a search and from one guess, which are not alike." for name in mixed]
    told = sorted({row.system for row in rows if row.saw_reason})
    warnings += [f"{name} saw the check's reason, which may hold the answer." for name in told]
    if replaced:
        warnings.append(f"{replaced} row(s) are given twice with different results. The later one counts.")
    return warnings


def _lineage(name: str, systems: dict[str, SystemSummary]) -> tuple[bool, list[str]]:
    """Sorts each system after the one it started from, and controls last."""
    line = [name]
    while (parent := systems[line[0]].parent) in systems and parent not in line:
        line.insert(0, str(parent))
    return systems[name].control_of is not None, line


def _trajectory(row: Row) -> _Key:
    return row.actor, row.identity, row.trajectory_id


def _numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(set(names)))}
