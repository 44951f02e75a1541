"""Compare two runs, and say whether the new one passes the gate."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from actor_rl.goal_completion import Passes
from curator.evaluation.actors import Figures
from curator.evaluation.comparison import COLLAPSE, FEWEST_SCENARIOS, compare_passes
from curator.evaluation.setups import changed_settings, changed_tools, prompt_diff, prompts_of, tool_marks
from curator.repair.repeats import episode_digest
from curator.session.actor_setup import STARTER_NOTE
from replay.actions.malformed import CallCount, count_calls
from replay.branching.replayer import UNFINISHED
from replay.errors import BadInput
from replay.files import digest
from replay.importers.batch import UNKNOWN
from replay.records import Trajectory, Usage, scenario_of
from replay.store.run import Run, read_run

MOST_QUARANTINED = 0.05
"""Of a run's episodes. More could hide a fall, since a change to the agent may have caused the faults."""
NAMES = {"a": "OLD", "b": "NEW"}


@dataclass(frozen=True)
class _Played:
    """What a comparison needs of a trajectory, so that a large run is never held in memory."""

    id: str
    passed: bool | None
    fault: str | None
    scenario: str
    instruction: str | None
    """Its digest. None for a log, whose first message may be a simulated user's, and so differ each time."""
    content: str
    prompts: int
    usage: Usage
    calls: CallCount

    @classmethod
    def of(cls, trajectory: Trajectory) -> "_Played":
        steps = trajectory.steps
        return cls(
            trajectory.id,
            trajectory.verdict.passed if trajectory.verdict else None,
            trajectory.fault,
            scenario_of(trajectory.task_id, trajectory.scenario),
            None if trajectory.origin else digest(trajectory.instruction.split()),
            episode_digest(trajectory.task_id, trajectory),
            len(prompts_of(trajectory)),
            Usage(
                requests=len(steps),
                prompt_tokens=sum(step.prompt_tokens for step in steps),
                tokens=sum(step.tokens for step in steps),
            ),
            count_calls(steps, trajectory.tools),
        )


class _Side:
    def __init__(self, run: Run, ids: Collection[str] | None) -> None:
        if run.header.pool:
            raise BadInput(f"{run.folder} is an evaluation of curators. Give a run of `curator collect` or `import`.")
        self.run = run
        self.tools = defaultdict[str, set[tuple[str, str]]](set)
        self.tasks: dict[str, list[_Played]] = {}
        for trajectory in run.trajectories if ids is None else map(run.find, ids):
            if not (trajectory.origin and trajectory.task_id == UNKNOWN):
                self.tasks.setdefault(trajectory.task_id, []).append(_Played.of(trajectory))
                self.tools[trajectory.task_id].update(tool_marks(trajectory))
        if not self.tasks:
            raise BadInput(f"{run.folder} has no episode of a known task, so there is nothing to compare")
        for episodes in self.tasks.values():
            episodes.sort(key=lambda played: played.id)  # They are stored as they end, and a pass often ends first.

    def judged(self, task_id: str) -> list[_Played]:
        return [played for played in self.tasks.get(task_id, ()) if played.passed is not None]

    def passes(self, task_ids: Iterable[str]) -> Passes:
        return {task_id: [played.passed for played in self.tasks[task_id]] for task_id in task_ids}

    def describe(self, task_ids: Sequence[str]) -> Figures:
        """Cost and calls are those of the compared tasks. Quarantined episodes are counted in the whole run."""
        judged = [played for task_id in task_ids for played in self.judged(task_id)]
        everything = [played for episodes in self.tasks.values() for played in episodes]
        lost = [played for played in everything if played.passed is None]
        spent = sum((played.usage for played in judged), Usage()).model_dump()
        return {
            "run": str(self.run.folder),
            "actor": ", ".join(self.run.header.agents or self.run.header.actors),
            "episodes": len(everything),
            "quarantined": len(lost),
            "fault": next((played.fault for played in lost if played.fault), None),
            "repeats": len(judged) - len({played.content for played in judged}),
            "per_episode": {key: total / len(judged) for key, total in spent.items()} if judged else None,
            "malformed_share": sum((played.calls for played in judged), CallCount()).share,
        }


def compare_runs(
    old: Path,
    new: Path,
    ids: Sequence[Collection[str] | None] = (None, None),
    tiers: Mapping[str, int] | None = None,
) -> Figures:
    """`a` is OLD and `b` is NEW. `ids` limits each to those trajectories. `tiers` are the tasks' difficulties."""
    with read_run(old) as old_run, read_run(new) as new_run:
        a, b = _Side(old_run, ids[0]), _Side(new_run, ids[1])
        if not (shared := sorted(a.tasks.keys() & b.tasks.keys())):
            raise BadInput(
                f"{old} and {new} have no task in common: one has such tasks as {min(a.tasks)}, and the other such "
                f"as {min(b.tasks)}. Tasks are paired by their ids, so play the same ones in both."
            )
        judged = [task_id for task_id in shared if a.judged(task_id) and b.judged(task_id)]
        reworded = {task_id for task_id in judged if _is_reworded(a.judged(task_id)[0], b.judged(task_id)[0])}
        # If every instruction differs, it is their template that has changed, and that is part of the set-up.
        left_out = reworded if len(reworded) < len(judged) else set()
        paired = [task_id for task_id in shared if task_id not in left_out]
        compared = [task_id for task_id in judged if task_id not in left_out]

        knows_scenarios = b if old_run.header.agents else a
        scenarios = {task_id: knows_scenarios.judged(task_id)[0].scenario for task_id in compared}
        figures = compare_passes(a.passes(paired), b.passes(paired), scenarios.__getitem__, tiers)
        figures |= {key: figures[key] | side.describe(compared) for key, side in (("a", a), ("b", b))}
        figures["left_out"] = {
            "only_a": sorted(a.tasks.keys() - b.tasks.keys()),
            "only_b": sorted(b.tasks.keys() - a.tasks.keys()),
            "reworded": sorted(left_out),
            "unjudged": sorted(set(shared).difference(judged)),
        }
        figures["setup"] = _setup(a, b, compared)
        chosen_by = next((name for name, side in (("OLD", a), ("NEW", b)) if _are_its_failures(side, shared)), None)
        fallen = figures.pop("fallen") and chosen_by != "NEW"
        reasons = [_describe_fall(figures)] if fallen else []
        reasons += _blind_spots(figures, a, b, compared, chosen_by)
        # The run whose failures were chosen looks worse than it is, so it cannot be shown to be the worse one.
        if chosen_by and figures["better"] and NAMES[figures["better"]] != chosen_by:
            figures["better"] = None
        notes = list(_notes(figures, chosen_by, all_reworded=bool(reworded - left_out)))
        if "starter" in new_run.header.notes:
            notes.append(STARTER_NOTE)
    gate = {"passed": not reasons, "reasons": reasons}
    return {"format": 1, **figures, "failures_of": chosen_by, "notes": notes, "gate": gate}


def _is_reworded(old: _Played, new: _Played) -> bool:
    return None not in (old.instruction, new.instruction) and old.instruction != new.instruction


def _are_its_failures(side: _Side, shared: Collection[str]) -> bool:
    """Whether the other run has only tasks that failed in this one, as with `--tasks failed:RUN`."""
    passing = {task for task in side.tasks if (own := side.judged(task)) and all(played.passed for played in own)}
    return bool(passing) and passing.isdisjoint(shared) and all(map(side.judged, shared))


def _setup(a: _Side, b: _Side, task_ids: Sequence[str]) -> Figures:
    # An episode that was never handed on shows only some of the prompts, so the fullest pair is compared.
    pairs = ([max(side.judged(task), key=lambda played: played.prompts) for side in (a, b)] for task in task_ids)
    fullest = max(pairs, key=lambda pair: min(played.prompts for played in pair), default=None)
    old_tools, new_tools = ({mark for task_id in task_ids for mark in side.tools[task_id]} for side in (a, b))
    if any(side.run.header.agents and not tools for side, tools in ((a, old_tools), (b, new_tools))):
        old_tools = new_tools  # Many logs do not list the tools.
    return {
        "settings": changed_settings(a.run, b.run),
        "prompt": prompt_diff(a.run.find(fullest[0].id), b.run.find(fullest[1].id)) if fullest else [],
        "tools": changed_tools(old_tools, new_tools),
    }


def _describe_fall(figures: Figures) -> str:
    if figures["better"] == "a":
        return "NEW is clearly worse."
    return f"The pass rate fell by more than {100 * COLLAPSE:.0f} points."


def _blind_spots(
    figures: Figures, a: _Side, b: _Side, compared: Collection[str], chosen_by: str | None
) -> Iterator[str]:
    """Why these runs could hide a fall. Each reason fails the gate."""
    too_many = False
    for key, side in (("a", a), ("b", b)):
        name, lost, episodes = NAMES[key], figures[key]["quarantined"], figures[key]["episodes"]
        if lost > MOST_QUARANTINED * episodes:
            too_many = True
            remedy = "Judge them with `curator check`." if side.run.header.agents else "Run its `collect` again."
            yield f"{name} has no verdict for {lost} of {episodes} episodes, over {MOST_QUARANTINED:.0%}. {remedy}"
        if UNFINISHED in side.run.header.notes:
            yield f"{name} was not played to its end. Run its `collect` again."
    if too_many:
        return
    passed = {task_id for task_id in a.tasks if any(played.passed for played in a.tasks[task_id])}
    unjudged = len(figures["left_out"]["unjudged"])
    if chosen_by:
        yield f"Only tasks that failed in {chosen_by} are compared. Play all the tasks in both runs."
    elif unjudged > MOST_QUARANTINED * (unjudged + len(compared)):
        yield f"{unjudged} of the tasks that the runs share have no verdict in one of them. Play those again."
    elif len(missing := passed.difference(compared)) > len(passed) / 2:
        yield f"{len(missing)} of the {len(passed)} tasks that OLD passed are not compared. Play them in both runs."


def _notes(figures: Figures, chosen_by: str | None, *, all_reworded: bool) -> Iterator[str]:
    if chosen_by:
        yield (
            f"These tasks all failed in {chosen_by}, and those that passed there are left out. On such tasks even an "
            "unchanged agent looks better, and harm cannot show. For a fair figure, play all the tasks in both runs."
        )
    if 0 < (count := figures["scenarios"]) < FEWEST_SCENARIOS:
        yield f"It takes {FEWEST_SCENARIOS} scenarios to tell a change from chance, and these tasks are in {count}."
    if all_reworded:
        yield "Every task's instruction differs between the runs, so the tasks are paired by their ids alone."
    if any("a_episodes" in counts for counts in figures["changed"]):
        yield "The runs have different numbers of episodes. The rates use all, and the test equally many of each."
