"""From a repaired run to a file of lessons."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args

from curator.commands.actor import MOST_EPISODES, folder_for
from curator.commands.proven import nothing_to_learn, refuse_run_file, sieve_of
from curator.commands.stored_runs import check_hint
from curator.curators.chat_models import Model
from curator.curators.from_settings import CuratorModel
from curator.lessons.candidates import Candidate, Hint, draft_lessons
from curator.lessons.rules import repairs_by_kind, write_rules
from curator.lessons.scenarios import MOST_CHOOSING_TASKS, MOST_CONFIRMING_TASKS, divide, spread
from curator.lessons.trials import Gain, Outcome, Trials, can_pass
from curator.plan.runs import RunPlan
from curator.repair.proven import Admission, Proven
from curator.session.actor_setup import ActorSetup
from curator.session.session import Session
from curator.training.held_out import uses_in_run
from replay.branching.lessons import Lesson, LessonFile, LessonPlace, read_lessons
from replay.errors import BadInput, Fatal, Fault, Spent
from replay.files import digest
from replay.limits import MAX_LESSONS
from replay.protocols import Task, TaskSet
from replay.records import Record
from replay.store.output_folder import check_output, write_output
from replay.store.run import Run, write_run
from replay.store.usage_log import accounted
from replay.worlds.splits import Use

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LessonOptions:
    tasks: str | None = None
    episodes: int = 8
    candidates: int = 12
    own: Sequence[Lesson] = ()
    """The user's, which are tried beside the drafted ones."""
    admission: Admission = field(default_factory=Admission)
    place: LessonPlace | None = None
    """By default the system prompt, except for an actor that writes code and has its whole prompt in its task."""
    curator: CuratorModel | None = None
    """Writes the general rules. By default, the one that the settings name, or else the run's last."""


class LessonReport(Record):
    out: str
    hints: int
    tasks: int
    """How many tasks the lessons were tried on."""
    choosing: list[str]
    confirming: list[str]
    """The scenarios of each round."""
    place: LessonPlace
    lessons: list[Outcome]
    together: Gain | None
    """All the kept lessons against none, on the confirming scenarios."""
    paste: str | None
    """The text of the kept lessons that apply to every task, as the actor read it."""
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
    repairs = list(sieve.proven())
    if not repairs and not options.own:
        raise nothing_to_learn([run], "proven hint to make lessons from", sieve.left_out)
    uses = uses_in_run(run, tasks)
    judged = (t for t in run.trajectories if t.replayable and t.verdict and sieve.admits(t))
    instructions = defaultdict[str, list[str]](list)
    for task_id, instruction in {t.task_id: t.instruction for t in judged}.items():
        instructions[tasks.scenario(task_id)].append(instruction)
    used = set(given.scenarios).difference(given.confirmed_on) if given.lessons else set()
    sources = {tasks.scenario(proven.trajectory.task_id) for proven in repairs}
    rounds = _trial_tasks(tasks, uses, options.tasks, instructions, sources, used)
    choosing, confirming = (sorted(set(map(tasks.scenario, task_ids))) for task_ids in rounds)
    repairs = [proven for proven in repairs if tasks.scenario(proven.trajectory.task_id) not in confirming]
    if not repairs and not options.own:
        raise BadInput("every proven hint comes from a scenario that must confirm. Give other tasks as --tasks.")

    setup, writer = ActorSetup(plan.for_trials()), _rule_writer(plan, options)
    logged = _logged_prompts(run, [*rounds[0], *rounds[1]])
    first, second = ([_task(setup.tasks, task_id, logged) for task_id in task_ids] for task_ids in rounds)
    place = options.place or _usual_place(run, first[0])
    if place == "task" and first[0].is_program:
        raise BadInput("a program gets its lessons in its system prompt, so leave out --place task")
    hints = [_hint(proven, tasks) for proven in repairs]
    # A system prompt is the same for every task, so no lesson in it is tied to a phrase.
    marking = instructions if place == "task" else None
    drafts = [_triable(draft, first, second) for draft in draft_lessons(hints, marking)]
    if not (drafts and options.candidates) and not any(can_pass(lesson, first, second) for lesson in options.own):
        raise BadInput("these lessons apply to too few scenarios to be tested. Widen their `when`, or add tasks.")

    mark = digest([setup.facts, logged] if logged else setup.facts)[:8]
    with write_run(folder_for(setup, run.folder / "trials" / mark, plan.own)) as kept_in:
        setup.bind(kept_in)
        kinds = repairs_by_kind(run, repairs)[: options.candidates // 2] if writer else []
        rules = await _rules(writer, kinds, kept_in, session, plan, options) if writer else []
        candidates = [*_distinct([*rules, *drafts])[: options.candidates], *map(Candidate, options.own)]
        async with session.replayer(setup, kept_in) as replayer:
            trials = Trials(replayer, first, second, options.episodes, session.progress, place)
            outcomes = await trials.decide(candidates)
            kept = [_as_lesson(outcome) for outcome in outcomes if outcome.status == "kept"]
            together = await trials.gain(second, [], kept)
    if trials.faults and not any(outcome.alone for outcome in outcomes):
        raise Fatal(
            f"no trial was judged, so {out} is not written. The first fault: {next(iter(trials.faults.values()))}"
        )
    seen = {*given.scenarios, *(hint.scenario for hint in hints), *choosing, *confirming}
    file = LessonFile(lessons=kept, place=place, scenarios=sorted(seen), confirmed_on=confirming)
    write_output(out, [file.model_dump_json(indent=2).encode(), b"\n"], "lessons")
    return LessonReport(
        out=str(out),
        hints=len(hints),
        tasks=len(first) + len(second),
        choosing=choosing,
        confirming=confirming,
        place=place,
        lessons=outcomes,
        together=together,
        paste=file.advice_for(""),
        faults=[*trials.faults.values()],
        reused={"branches": kept_in.reused["branches"]},
        run=str(kept_in.folder),
    )


def _check(options: LessonOptions) -> None:
    if options.place not in (None, *get_args(LessonPlace)):
        raise BadInput(f"place must be system or task, not {options.place!r}")
    if not 1 <= options.episodes <= MOST_EPISODES:
        raise BadInput(f"episodes must be from 1 to {MOST_EPISODES}, not {options.episodes}")
    if not 0 < options.candidates + len(options.own) <= MAX_LESSONS or options.candidates < 0:
        raise BadInput(f"from 1 to {MAX_LESSONS} lessons can be tried, not {options.candidates + len(options.own)}")


def _usual_place(run: Run, task: Task) -> LessonPlace:
    is_chat = task.is_program or any(t.calls_tools or t.messages[0].role == "system" for t in run.trajectories)
    return "system" if is_chat else "task"


def _is_chosen(plan: RunPlan, options: LessonOptions) -> bool:
    """Whether the curator is named now, and not merely remembered."""
    return bool(options.curator or plan.shared.curator.name or plan.shared.curator.url)


def _rule_writer(plan: RunPlan, options: LessonOptions) -> Model | None:
    if _is_chosen(plan, options):
        curator = plan.curator(options.curator)
        if not isinstance(curator, CuratorModel) or not curator.chat:
            log.warning("%s writes only repairs, so no rule is written. A chat model can write one.", curator.system)
    else:
        try:
            curator = plan.curator()
        except BadInput:
            log.info("Only whole hints are tried. With a chat model as --curator, general rules are tried too.")
            return None
    return curator.chat if isinstance(curator, CuratorModel) else None


async def _rules(
    writer: Model,
    kinds: Sequence[Sequence[Proven]],
    kept_in: Run,
    session: Session,
    plan: RunPlan,
    options: LessonOptions,
) -> list[Candidate]:
    """A curator that the run only remembers may be gone by now, and the hints can be tried without it."""
    meter = session.meter(plan.shared)
    try:
        async with accounted(kept_in, meter):
            return await write_rules(writer, kinds, kept_in, meter)
    except (Fault, Fatal) as error:
        if isinstance(error, Spent) or _is_chosen(plan, options):
            raise
        log.warning("No rule is tried, since %s did not answer: %s", writer.settings.name, error)
        return []


def _distinct(candidates: Sequence[Candidate]) -> list[Candidate]:
    firsts: dict[str, Candidate] = {}
    for candidate in candidates:
        firsts.setdefault(candidate.lesson.text, candidate)
    return list(firsts.values())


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


def _logged_prompts(run: Run, task_ids: Sequence[str]) -> dict[str, str]:
    """By task, an imported agent's own system prompt, which a lesson must be tried in. Its world may have another."""
    actor = next(iter(run.header.actors))
    logs = (t for t in run.trajectories if t.origin and t.actor == actor and t.calls_tools)
    prompts = {t.task_id: t.messages[0].content for t in logs if t.messages[0].role == "system"}
    if len(distinct := set(prompts.values())) == 1:
        return dict.fromkeys(task_ids, distinct.pop())
    return {task_id: prompts[task_id] for task_id in task_ids if task_id in prompts}


def _task(tasks: TaskSet, task_id: str, logged: Mapping[str, str]) -> Task:
    task = tasks.task(task_id)
    return replace(task, scenario=tasks.scenario(task_id), system=logged.get(task_id, task.system))


def _hint(proven: Proven, tasks: TaskSet) -> Hint:
    trajectory = proven.trajectory
    return Hint(proven.repair.repair_hint, proven.utility, tasks.scenario(trajectory.task_id), trajectory.instruction)


def _triable(candidate: Candidate, choosing: Sequence[Task], confirming: Sequence[Task]) -> Candidate:
    """A draft whose kind of task is too rare among these is tried as a standing lesson."""
    if can_pass(candidate.lesson, choosing, confirming):
        return candidate
    return replace(candidate, lesson=Lesson(text=candidate.lesson.text))


def _as_lesson(outcome: Outcome) -> Lesson:
    return outcome.lesson.model_copy(update={"trial": outcome.added.model_dump(mode="json") if outcome.added else {}})
