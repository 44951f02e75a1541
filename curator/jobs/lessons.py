"""From a repaired run to a file of lessons."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from curator.jobs.actor import MOST_EPISODES
from curator.jobs.actor_setup import ActorSetup
from curator.jobs.job import Job
from curator.jobs.resolver import RunSettings, resolve, to_continue
from curator.jobs.reuse import nothing_to_learn, refuse_run_file, sieve_of
from curator.jobs.stored_runs import check_hint
from curator.lessons.candidates import Candidate, Hint, draft_lessons
from curator.lessons.trials import Gain, Outcome, Trials
from curator.repair.proven import Admission
from replay.actions.conversation import opening
from replay.branching.lessons import Lesson, LessonFile
from replay.branching.replayer import refuse_test_hints
from replay.errors import BadInput, Fatal
from replay.files import digest
from replay.limits import MAX_LESSONS
from replay.protocols import TaskSet
from replay.records import Record, Trajectory
from replay.settings.layers import Source
from replay.settings.prompts import Prompt
from replay.store.output_folder import check_output, write_output
from replay.store.run import Run, write_run
from replay.worlds.selection import held_out_tasks

_MOST_TASKS = 100
"""To try lessons on, unless the user names them."""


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
    """That the lessons were tried on."""
    lessons: list[Outcome]
    together: Gain | None
    """All the kept lessons against none, on seeds that chose none of them."""
    faults: list[str]
    run: str


async def learn_lessons(job: Job, run: Run, out: Path, options: LessonOptions, actor: object = None) -> LessonReport:
    """`actor` is one that is a Python object. The trials are kept in a run of their own, inside `run`."""
    _check(options)
    refuse_run_file(out)
    check_output(out, "lessons")
    sieve, tasks = sieve_of(run, job.chosen.only("engine"), options.admission)
    hints = [
        Hint(own.repair.repair_hint, own.utility, tasks.scenario(own.trajectory.task_id), own.trajectory.instruction)
        for own in sieve.proven()
    ]
    if not hints and not options.own:
        raise nothing_to_learn([run], "proven hint to make lessons from", sieve.left_out)
    instructions = defaultdict[str, list[str]](list)
    for task_id, instruction in {
        t.task_id: t.instruction for t in run.trajectories if t.replayable and t.verdict
    }.items():
        instructions[tasks.scenario(task_id)].append(instruction)
    task_ids = _trial_tasks(tasks, options.tasks, instructions, {hint.scenario for hint in hints})
    tried_on = set(map(tasks.scenario, task_ids))
    hints = [hint for hint in hints if hint.scenario not in tried_on]
    if not hints and not options.own:
        raise BadInput("every proven hint comes from a scenario of those tasks. Give other tasks as --tasks.")

    _, layers = to_continue(run, job.chosen, next(iter(run.header.actors)))
    setup = ActorSetup(resolve(RunSettings, layers.add(Source.METHOD, {"actor": {"lessons": ""}})), "actor", actor)
    refuse_test_hints(set(task_ids).intersection(setup.no_hints))
    setup.warn_if_greedy()
    openings = [_opening(setup, task_id) for task_id in task_ids]
    drafts = draft_lessons(hints, instructions)
    candidates = [*(_triable(own, openings) for own in drafts[: options.candidates]), *map(Candidate, options.own)]

    with write_run(run.folder / "trials" / digest(setup.facts)[:8]) as kept_in:
        setup.bind(kept_in)
        async with setup.replayer(kept_in, job.engine) as replayer:
            trials = Trials(replayer, openings, options.episodes, job.progress)
            outcomes = await trials.choose(candidates)
            kept = [_as_lesson(outcome) for outcome in outcomes if outcome.status == "kept"]
            together = await trials.gain([], kept, "together")
    if trials.faults and not any(outcome.alone for outcome in outcomes):
        raise Fatal(
            f"no trial was judged, so {out} is not written. The first fault: {next(iter(trials.faults.values()))}"
        )
    file = LessonFile(lessons=kept, scenarios=sorted({hint.scenario for hint in hints} | tried_on))
    write_output(out, [file.model_dump_json(indent=2).encode(), b"\n"], "lessons")
    return LessonReport(
        out=str(out),
        hints=len(hints),
        tasks=len(task_ids),
        lessons=outcomes,
        together=together,
        faults=[*trials.faults.values()],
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


def _trial_tasks(tasks: TaskSet, selection: str | None, played: Collection[str], sources: Collection[str]) -> list[str]:
    """The validation split; else tasks of scenarios that the run lacks; else half of those that gave hints, with
    all that gave none."""
    if selection:
        return tasks.select(selection)
    splits = tasks.splits()
    others = sorted(tasks.task_ids() - held_out_tasks(splits) - set(tasks.test_tasks), key=digest)
    validation = [task_id for task_id in splits.get("validation", ()) if tasks.scenario(task_id) not in sources]
    unplayed = [task_id for task_id in others if tasks.scenario(task_id) not in played]
    aside = set(played) - set(sorted(sources)[::2])
    found = (
        validation or unplayed or [task_id for task_id in sorted(tasks.task_ids()) if tasks.scenario(task_id) in aside]
    )
    if not found:
        raise BadInput("a lesson is tried on other scenarios than it came from, and there are none. Give --tasks.")
    return sorted(sorted(found, key=digest)[:_MOST_TASKS])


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


def _triable(candidate: Candidate, openings: Sequence[Trajectory]) -> Candidate:
    """A lesson whose kind of task is not among these is tried as a standing one."""
    if any(candidate.lesson.applies_to(own.instruction) for own in openings):
        return candidate
    return replace(candidate, lesson=Lesson(text=candidate.lesson.text))


def _as_lesson(outcome: Outcome) -> Lesson:
    return Lesson(
        text=outcome.text, when=outcome.when, trial=outcome.added.model_dump(mode="json") if outcome.added else {}
    )
