"""The evidence for what went wrong in each failure. Nothing here knows any one world, and no model is asked."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from curator.evaluation.metrics import effect_of
from curator.report import call_mistakes, code_mistakes
from curator.report.costs import incidents
from curator.report.cues import Cues
from curator.report.failures import Failure
from curator.report.mistakes import Mistake, generalised
from replay.records import Step, Trajectory, scenario_of

_MOST_PASSES, _MOST_LIKE_TASKS, _READ_WORDS, _SHOWN_CHARS = 6, 12, 300, 600
_WORD = re.compile(r"\w+")
_PROPER = re.compile(r"(?<=[\w,] )[A-Z]\w+")
CHECK = "The check says"


@dataclass(frozen=True)
class Pass:
    """A whole episode that passed."""

    opening: Trajectory
    steps: Sequence[Step]
    hint: str | None = None


@dataclass(frozen=True)
class Clue:
    mistake: Mistake
    passing_task: str | None = None
    """The task of the pass that `mistake.after` is from."""
    hint: str | None = None
    """The hint that this pass had, if it helped."""


@dataclass
class Clues:
    """From the strongest evidence to the weakest."""

    shown: list[Clue] = field(default_factory=list)
    """By its own calls, or by the passes of its task. The first is where it first parts from them."""
    suggested: list[Clue] = field(default_factory=list)
    """By a pass of a task that differs only in its values, or else by the passes of tasks in like words."""
    signs: list[Clue] = field(default_factory=list)
    """Its last error, how it ended, and the check's reason."""


def find_clues(failures: Sequence[Failure], *, reasons: bool) -> dict[Failure, Clues]:
    """Whole episodes are held for one scenario at a time. Of the other passes, only their words are kept."""
    scenarios, passed, cues = defaultdict(list), defaultdict(list), Cues()
    for failure in failures:
        if trajectory := failure.trajectory():
            scenarios[failure.run, scenario_of(trajectory.task_id, trajectory.scenario)].append(failure)
    for run in {run for run, _ in scenarios}:
        for trajectory in run.trajectories if run else ():
            if trajectory.verdict and trajectory.verdict.passed:
                passed[run, scenario_of(trajectory.task_id, trajectory.scenario)].append(trajectory.id)
                if not trajectory.calls_tools:
                    cues.add_pass(trajectory, trajectory.steps)

    found = {failure: Clues() for failure in failures}
    for (run, scenario), members in scenarios.items():
        assert run
        by_task = defaultdict[str, list[Pass]](list)
        unaided = (Pass(trajectory, trajectory.steps) for trajectory in map(run.find, sorted(passed[run, scenario])))
        for one in itertools.chain(unaided, *map(_passing_replays, members)):
            if len(by_task[one.opening.task_id]) < _MOST_PASSES:
                by_task[one.opening.task_id].append(one)
        others = [passes[0] for passes in by_task.values()][:_MOST_LIKE_TASKS]
        for failure in members:
            trajectory = run.find(failure.id)
            own = list(itertools.islice(_passing_replays(failure), _MOST_PASSES)) or by_task[failure.task_id]
            found[failure] = _clues(trajectory, own, others, reasons)
            if own and not trajectory.calls_tools:
                cues.add_pass(trajectory, own[0].steps)
                for clue in found[failure].shown:
                    cues.add_mistake(trajectory, clue.mistake)
    for failure, clues in found.items():
        if not (clues.shown or clues.suggested) and (lone := failure.trajectory()) and not lone.calls_tools:
            clues.suggested = [Clue(*own) for own in cues.mistakes(lone)]
    return found


def _passing_replays(failure: Failure) -> Iterator[Pass]:
    trajectory, seen = failure.trajectory(), set()
    for row in failure.attempts if trajectory else ():
        if not any(verdict and verdict.passed for pair in row.pairs for verdict in (pair.hint, pair.base)):
            continue
        for branch in itertools.chain(*zip(*failure.branches(row), strict=True)):
            if trajectory and branch and branch.verdict and branch.verdict.passed:
                steps = [*trajectory.steps[: branch.step_id], *branch.steps]
                if (done := tuple(step.code or step.reply for step in steps)) not in seen:
                    seen.add(done)
                    yield Pass(trajectory, steps, branch.hint if effect_of(row) == "helped" else None)


def _clues(trajectory: Trajectory, own: Sequence[Pass], others: Sequence[Pass], reasons: bool) -> Clues:
    like = [] if own else [one for one in others if _differing_values(trajectory, one) is not None]
    shown = _symptoms(trajectory, own or like) or _differences(trajectory, own)
    suggested = [] if shown else _differences(trajectory, like)
    signs = map(Clue, _signs(trajectory, reasons))
    return Clues(*([_cut(clue) for clue in clues] for clues in (shown, suggested, signs)))


def _symptoms(trajectory: Trajectory, passes: Sequence[Pass]) -> list[Clue]:
    """The first of those that no pass has too."""
    harmless = {(own.key, own.detail) for one in passes for own in call_mistakes.symptoms(one.opening, one.steps)}
    for mistake in call_mistakes.symptoms(trajectory, trajectory.steps):
        if (mistake.key, mistake.detail) in harmless:
            continue
        if passes and passes[0].opening.task_id == trajectory.task_id:
            after = call_mistakes.instead(mistake, trajectory.steps, passes[0].steps)
            return [Clue(replace(mistake, after=after), trajectory.task_id, passes[0].hint)]
        return [Clue(mistake)]
    return []


def _differences(trajectory: Trajectory, passes: Sequence[Pass]) -> list[Clue]:
    """From the nearest pass. What another pass does as the failure did is harmless, and is left out."""
    if not passes:
        return []
    each = [list(_compare(trajectory, one)) for one in passes]
    nearest, found = min(zip(passes, each, strict=True), key=lambda pair: (not pair[1], len(pair[1])))
    always = set.intersection(*({mistake.key for mistake in own} for own in each))
    found = [mistake for mistake in found if mistake.key in always] or found[:1]
    # A tool's result decides the next call, so later differences follow from the first.
    found = found[:1] if trajectory.calls_tools else found
    return [Clue(mistake, nearest.opening.task_id, nearest.hint) for mistake in found]


def _compare(trajectory: Trajectory, passing: Pass) -> Iterator[Mistake]:
    same_task = trajectory.task_id == passing.opening.task_id
    if trajectory.calls_tools:
        return call_mistakes.differences(trajectory.steps, passing.steps, same_task=same_task)
    values = None if same_task else _differing_values(trajectory, passing)
    return code_mistakes.differences(trajectory.steps, passing.steps, values or ((), ()))


def _differing_values(trajectory: Trajectory, passing: Pass) -> tuple[Collection[str], Collection[str]] | None:
    """The words in which two tasks differ. None unless the pass merely copied its own into its code or calls."""
    ours, theirs = (_WORD.findall(own.instruction)[:_READ_WORDS] for own in (trajectory, passing.opening))
    changes = [change for change in SequenceMatcher(None, ours, theirs).get_opcodes() if change[0] != "equal"]
    mine = {word for _, start, end, _, _ in changes for word in ours[start:end]}
    other = {word for _, _, _, start, end in changes for word in theirs[start:end]}
    written = {word for step in passing.steps for word in _WORD.findall(step.code)}
    return (mine, other) if ours and other <= written and all(change[0] == "replace" for change in changes) else None


def _signs(trajectory: Trajectory, reasons: bool) -> Iterator[Mistake]:
    steps = trajectory.steps
    if happened := incidents(trajectory):
        yield Mistake(f"The actor {happened[0]}", "", len(steps) - 1 if steps else None, _last_action(steps))
    for step_id, step in reversed(list(enumerate(steps))):
        if step.failed and step.calls is None:
            error = step.output.strip().rpartition("\n")[2]
            yield Mistake(f"Gets the error “{generalised(error)}”", "", step_id, step.code, error)
            break
    if reasons and trajectory.verdict and (reason := trajectory.verdict.reason):
        yield Mistake(f"{CHECK} “{generalised(reason, _PROPER.findall(trajectory.instruction[:2000]))}”")


def _last_action(steps: Sequence[Step]) -> str:
    return (steps[-1].code or steps[-1].reply) if steps else ""


def _cut(clue: Clue) -> Clue:
    before, result, after = (
        text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "…"
        for text in (clue.mistake.before, clue.mistake.result, clue.mistake.after)
    )
    return replace(clue, mistake=replace(clue.mistake, before=before, result=result, after=after))
