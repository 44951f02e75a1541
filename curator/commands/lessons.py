"""From a repaired run to a file of lessons."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from curator.commands.actor import MOST_EPISODES, folder_for
from curator.commands.proven import nothing_to_learn, refuse_run_file, sieve_of
from curator.commands.stored_runs import check_hint
from curator.lessons.candidates import Candidate, Hint, draft_lessons
from curator.lessons.scenarios import MOST_CHOOSING_TASKS, MOST_CONFIRMING_TASKS, divide, spread
from curator.lessons.trials import Gain, Outcome, Trials, can_pass
from curator.plan.runs import RunPlan
from curator.repair.proven import Admission
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from curator.training.held_out import uses_in_run
from replay.actions.conversation import opening
from replay.branching.lessons import Lesson, LessonFile, read_lessons
from replay.errors import BadInput, Fatal
from replay.files import digest
from replay.limits import MAX_LESSONS
from replay.protocols import TaskSet
from replay.records import Record, Trajectory
from replay.settings.prompts import Prompt
from replay.store.output_folder import check_output, write_output
from replay.store.run import write_run
from replay.worlds.splits import Use


@dataclass(frozen=True)
class LessonOptions:
    tasks: str | None = None
    episodes: int = 8
    candidates: int = 12
    own: Sequence[Lesson] = ()
    """The user's, which are tried beside the drafted ones."""
    admission: Admission = field(default_factory=Admission)


class LessonReport(Record):
    out: str
    hints: int
    tasks: int
    """How many tasks the lessons were tried on."""
    choosing: list[str]
    confirming: list[str]
    """The scenarios of each round."""
    lessons: list[Outcome]
    together: Gain | None
    """All the kept lessons against none, on the confirming scenarios."""
    faults: list[str]
    reused: dict[str, int]
    """The trials that were stored already are its "branches"."""
    run: str


async def learn_lessons(plan: RunPlan, session: Session, out: Path, options: LessonOptions) -> LessonReport:
    """The lessons that the settings name are tried too. The trials are kept in a run of their own, inside the run."""
    run, given = plan.run, read_lessons(plan.shared.actor.lessons)
    options = replace(options, own=[*given.lessons, *options.own])
    _check(options)
    refuse_run_file(out)
    check_output(out, "lessons")
    sieve, tasks = sieve_of(plan, options.admission)
    hints = [
        Hint(own.repair.repair_hint, own.utility, tasks.scenario(own.trajectory.task_id), own.trajectory.instruction)
        for own in sieve.proven()
    ]
    if not hints and not options.own:
        raise nothing_to_learn([run], "proven hint to make lessons from", sieve.left_out)
    uses = uses_in_run(run, tasks)
    judged = (t for t in run.trajectories if t.replayable and t.verdict and sieve.admits(t))
    instructions = defaultdict[str, list[str]](list)
    for task_id, instruction in {t.task_id: t.instruction for t in judged}.items():
        instructions[tasks.scenario(task_id)].append(instruction)
    used = set(given.scenarios).difference(given.confirmed_on) if given.lessons else set()
    rounds = _trial_tasks(tasks, uses, options.tasks, instructions, {hint.scenario for hint in hints}, used)
    choosing, confirming = (sorted(set(map(tasks.scenario, task_ids))) for task_ids in rounds)
    hints = [hint for hint in hints if hint.scenario not in confirming]
    if not hints and not options.own:
        raise BadInput("every proven hint comes from a scenario that must confirm. Give other tasks as --tasks.")

    setup = ActorSetup(plan.for_trials())
    first, second = ([_opening(setup, task_id) for task_id in task_ids] for task_ids in rounds)
    drafts = draft_lessons(hints, instructions)[: options.candidates]
    candidates = [*(_triable(draft, first, second) for draft in drafts), *map(Candidate, options.own)]
    if not any(can_pass(candidate.lesson, first, second) for candidate in candidates):
        raise BadInput("these lessons apply to too few scenarios to be tested. Widen their `when`, or add tasks.")

    with write_run(folder_for(setup, run.folder / "trials" / digest(setup.facts)[:8], plan.own)) as kept_in:
        setup.bind(kept_in)
        async with session.replayer(setup, kept_in) as replayer:
            trials = Trials(replayer, first, second, options.episodes, session.progress)
            outcomes = await trials.decide(candidates)
            kept = [_as_lesson(outcome) for outcome in outcomes if outcome.status == "kept"]
            together = await trials.gain(second, [], kept)
    if trials.faults and not any(outcome.alone for outcome in outcomes):
        raise Fatal(
            f"no trial was judged, so {out} is not written. The first fault: {next(iter(trials.faults.values()))}"
        )
    seen = {*given.scenarios, *(hint.scenario for hint in hints), *choosing, *confirming}
    file = LessonFile(lessons=kept, scenarios=sorted(seen), confirmed_on=confirming)
    write_output(out, [file.model_dump_json(indent=2).encode(), b"\n"], "lessons")
    return LessonReport(
        out=str(out),
        hints=len(hints),
        tasks=len(first) + len(second),
        choosing=choosing,
        confirming=confirming,
        lessons=outcomes,
        together=together,
        faults=[*trials.faults.values()],
        reused={"branches": kept_in.reused["branches"]},
        run=str(kept_in.folder),
    )


def _check(options: LessonOptions) -> None:
    if not 1 <= options.episodes <= MOST_EPISODES:
        raise BadInput(f"episodes must be from 1 to {MOST_EPISODES}, not {options.episodes}")
    if not 0 < options.candidates + len(options.own) <= MAX_LESSONS or options.candidates < 0:
        raise BadInput(f"from 1 to {MAX_LESSONS} lessons can be tried, not {options.candidates + len(options.own)}")


def own_lesson(text: str) -> Lesson:
    check_hint(text)
    return Lesson(text=text)


def _trial_tasks(
    tasks: TaskSet,
    uses: Mapping[str, Use],
    selection: str | None,
    played: Collection[str],
    sources: Collection[str],
    used: Collection[str],
) -> tuple[list[str], list[str]]:
    """Those that choose, and those that confirm. None is held out, even if the user selects it."""
    by_scenario = defaultdict[str, list[str]](list)
    for task_id in tasks.select(selection) if selection else tasks.task_ids():
        if uses[task_id] != "held out":
            by_scenario[tasks.scenario(task_id)].append(task_id)
    validation = {name for name, task_ids in by_scenario.items() if uses[task_ids[0]] == "validation"}
    division = divide(by_scenario, validation=validation, played=played, sources=sources, used=used)
    return (
        spread(division.choosing, by_scenario, None if selection else MOST_CHOOSING_TASKS),
        spread(division.confirming, by_scenario, None if selection else MOST_CONFIRMING_TASKS),
    )


def _opening(setup: ActorSetup, task_id: str) -> Trajectory:
    task = setup.tasks.task(task_id)
    return Trajectory(
        id=f"{task_id}-trial",
        task_id=task_id,
        scenario=setup.tasks.scenario(task_id),
        actor=setup.name,
        instruction=task.instruction,
        messages=opening(Prompt(setup.settings.actor.prompt), task),
        steps=[],
        verdict=None,
    )


def _triable(candidate: Candidate, choosing: Sequence[Trajectory], confirming: Sequence[Trajectory]) -> Candidate:
    """A draft whose kind of task is too rare among these is tried as a standing lesson."""
    if can_pass(candidate.lesson, choosing, confirming):
        return candidate
    return replace(candidate, lesson=Lesson(text=candidate.lesson.text))


def _as_lesson(outcome: Outcome) -> Lesson:
    return Lesson(
        text=outcome.text, when=outcome.when, trial=outcome.added.model_dump(mode="json") if outcome.added else {}
    )
