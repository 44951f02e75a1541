"""`curator dataset` and `curator lessons`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from curator.cli.compare import points
from curator.cli.options import (
    PLAY,
    TASK_FLAGS,
    From,
    HeldOut,
    Json,
    Leaks,
    RunFolder,
    Systems,
    exit_if_quarantined,
    flag,
    takes,
)
from curator.cli.running import run_command
from curator.cli.terminal import figure_columns, new_table, plain, print_json, say
from curator.cli.terminal import out as console
from curator.commands.lessons import LessonOptions, LessonReport, learn_lessons, own_lesson
from curator.commands.proven import Conversations, sieve_of, write_dataset
from curator.lessons.trials import Change, Gain
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan
from curator.repair.proven import Admission, describe_left_out
from curator.training.datasets import Kind
from replay.branching.lessons import LessonPlace
from replay.store.run import read_run

OutFile = Annotated[Path, Option(metavar="FILE", help="The file to write.")]
_WRITER = flag("curator.name", "NAME", "A chat model that writes general rules. Default: the run's curator.")


@takes(*TASK_FLAGS)
def dataset(
    chosen: Choices,
    folder: RunFolder,
    out: OutFile,
    kind: Annotated[
        Kind, Option("--as", case_sensitive=False, help="Conversations that passed, or each against one that failed.")
    ] = "sft",
    per_step: Annotated[bool, Option("--per-step", help="One reply to a row, with no output of the world's.")] = False,
    origin: From = "repairs",
    system: Systems = None,
    include_leaks: Leaks = False,
    include_held_out: HeldOut = False,
    as_json: Json = False,
) -> None:
    """Write proven repairs, without their hints, as JSONL that TRL's trainers read."""
    chosen.require_only("dataset", "engine")
    with read_run(folder) as run:
        sieve, tasks = sieve_of(RunPlan(run, chosen), Admission(include_leaks, include_held_out, system or ()))
        rows = write_dataset(Conversations(sieve, tasks, origin), kind, out, per_step=per_step)
    if as_json:
        print_json({"format": 1, "out": str(out), "as": kind, "rows": rows, "left_out": sieve.left_out})
    else:
        say(f"{out}: {rows} row(s).{describe_left_out(sieve.left_out)}")
        say(
            "Give TRL's trainer max_length=None, or it drops or cuts long rows: see docs/how-to/improve-agent.md.",
            "dim",
        )


@takes("curator_url", "config", "seed", "token_budget", *PLAY, curator=_WRITER)
def lessons(
    chosen: Choices,
    folder: RunFolder,
    out: OutFile,
    tasks: Annotated[
        str | None, Option(metavar="SPLIT|ID,ID…", help="To try them on. Default: all that are not held out.")
    ] = None,
    episodes: Annotated[
        int, Option(metavar="K", help="Pairs of episodes per task and lesson.")
    ] = LessonOptions.episodes,
    candidates: Annotated[int, Option(metavar="N", help="How many lessons to draft.")] = LessonOptions.candidates,
    own: Annotated[list[str] | None, Option("--try", metavar="TEXT", help="Also try a lesson of your own.")] = None,
    place: Annotated[
        LessonPlace | None,
        Option(
            case_sensitive=False, help="Where they go. Default: system, or task for a code actor with no such prompt."
        ),
    ] = None,
    system: Systems = None,
    include_held_out: HeldOut = False,
    as_json: Json = False,
) -> None:
    """Try proven hints, and rules made from them, in the system prompt. Print those that help, to paste.

    Those of --lessons are tried too. Any command also takes the file that this writes, as --lessons.
    """
    admission = Admission(False, include_held_out, system or ())
    options = LessonOptions(tasks, episodes, candidates, [*map(own_lesson, own or ())], admission, place)
    with read_run(folder) as run:
        report, _ = run_command(learn_lessons, RunPlan(run, chosen), out, options)
    print_json(report.model_dump()) if as_json else _print_lessons(report)
    exit_if_quarantined([*report.faults], "episode")


def _print_lessons(report: LessonReport) -> None:
    rounds = f"chosen on {len(report.choosing)} scenarios and confirmed on {len(report.confirming)} others"
    say(f"Lessons from {report.hints} proven hint(s), {rounds}", "bold")
    numbers = figure_columns("hints", "gain in choosing", "gain in confirming", "on tasks that passed")
    table = new_table("lesson", *numbers, "")
    for outcome in report.lessons:
        about = f"\n(a rule, model-written by {outcome.written_by})" if outcome.written_by else ""
        about += f"\n(only if the task says: {', '.join(outcome.when)})" if outcome.when else ""
        last = outcome.added or outcome.alone
        gains = map(_points, (outcome.alone, outcome.added, last and last.on_passing))
        table.add_row(plain(outcome.text + about), str(outcome.hints), *gains, outcome.status)
    console.print(table)
    say("Gains are in points of pass rate, on the tasks that a lesson applies to, with 95% intervals.", "dim")
    say(f"{len(report.faults)} episode(s) quarantined.", "dim")
    if not report.together:
        say(f"Nothing helps clearly: no lesson was confirmed, so {report.out} holds none.")
        return
    kept = [outcome for outcome in report.lessons if outcome.status == "kept"]
    say(f"Kept {len(kept)}. Together they gain {_points(report.together)} points on {report.together.tasks} task(s).")
    _print_harm(report.together.on_passing)
    where = "each system prompt" if report.place == "system" else "each task"
    if report.paste:
        say(f"\nPaste this at the end of {where}:\n", "bold")
        say(f"{report.paste}\n")
    for outcome in (outcome for outcome in kept if outcome.when):
        say(f"Only if the task says {' or '.join(map(repr, outcome.when))}, add this to {where}:\n", "bold")
        say(f"{outcome.text}\n")
    say(f"Or give --lessons {shlex.quote(report.out)}. Then collect a new run, and see: curator compare OLD NEW")


def _print_harm(change: Change | None) -> None:
    if change is None:
        say("None of those tasks passes without a lesson, so the harm to tasks that pass is not measured.", "yellow")
        return
    worse = f" Worse: {', '.join(change.worse[:20])}{', …' if change.worse[20:] else ''}" if change.worse else ""
    text = f"On the {change.tasks} that pass without them, they change {_points(change)} points.{worse}"
    say(text, "yellow" if change.gain < 0 else "")


def _points(change: Change | None) -> str:
    if change is None:
        return ""
    quarantined = f" ({change.quarantined} quarantined)" if isinstance(change, Gain) and change.quarantined else ""
    return points(change.gain, change.interval) + quarantined
