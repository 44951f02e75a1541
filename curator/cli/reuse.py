"""`curator dataset` and `curator lessons`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from curator.cli.options import (
    TASK_FLAGS,
    Budget,
    From,
    HeldOut,
    Json,
    Leaks,
    OptionalConfig,
    PlayFlags,
    RunFolder,
    Seed,
    Systems,
    exit_if_quarantined,
    play_flags,
)
from curator.cli.running import run_command
from curator.cli.terminal import figure_columns, new_table, plain, print_json, say
from curator.cli.terminal import out as console
from curator.commands.lessons import LessonOptions, LessonReport, learn_lessons, own_lesson
from curator.commands.proven import Conversations, sieve_of, write_dataset
from curator.lessons.trials import Gain
from curator.plan.runs import RunPlan
from curator.repair.proven import Admission, describe_left_out
from curator.training.datasets import Kind
from replay.store.run import read_run

OutFile = Annotated[Path, Option(metavar="FILE", help="The file to write.")]


@play_flags(only=TASK_FLAGS)
def dataset(
    flags: PlayFlags,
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
    (chosen := flags.choices(None)).require_only("dataset", "engine")
    with read_run(folder) as run:
        sieve, tasks = sieve_of(RunPlan(run, chosen), Admission(include_leaks, include_held_out, system or ()))
        rows = write_dataset(Conversations(sieve, tasks, origin), kind, out, per_step=per_step)
    if as_json:
        print_json({"format": 1, "out": str(out), "as": kind, "rows": rows, "left_out": sieve.left_out})
    else:
        say(f"{out}: {rows} row(s).{describe_left_out(sieve.left_out)}")


@play_flags()
def lessons(
    flags: PlayFlags,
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
    system: Systems = None,
    include_held_out: HeldOut = False,
    config: OptionalConfig = None,
    seed: Seed = None,
    token_budget: Budget = None,
    as_json: Json = False,
) -> None:
    """Group proven hints into lessons, choose among them, and keep those that other scenarios confirm.

    Those of --lessons are tried too. Give the file that this writes to any command as --lessons.
    """
    admission = Admission(False, include_held_out, system or ())
    options = LessonOptions(tasks, episodes, candidates, [*map(own_lesson, own or ())], admission)
    with read_run(folder) as run:
        plan = RunPlan(run, flags.choices(config, seed=seed, token_budget=token_budget))
        report, _ = run_command(learn_lessons, plan, out, options)
    print_json(report.model_dump()) if as_json else _print_lessons(report)
    exit_if_quarantined([*report.faults], "episode")


def _print_lessons(report: LessonReport) -> None:
    rounds = f"chosen on {len(report.choosing)} scenarios and confirmed on {len(report.confirming)} others"
    say(f"Lessons from {report.hints} proven hint(s), {rounds}", "bold")
    numbers = figure_columns("hints", "gain in choosing", "gain in confirming")
    table = new_table("lesson", "when", *numbers, "")
    for own in report.lessons:
        said = plain(own.text), plain(", ".join(own.when) or "always")
        table.add_row(*said, str(own.hints), _points(own.alone), _points(own.added), own.status)
    console.print(table)
    say("Gains are in points of pass rate, on the tasks that a lesson applies to, with 95% intervals.", "dim")
    say(f"{len(report.faults)} episode(s) quarantined.", "dim")
    if not report.together:
        say(f"Nothing helps clearly: no lesson was confirmed, so {report.out} holds none.")
        return
    kept = sum(own.status == "kept" for own in report.lessons)
    say(f"Kept {kept}. Together they gain {_points(report.together)} points on {report.together.tasks} task(s).")
    say(f"Measure them with: curator actor compare ACTOR --lessons {shlex.quote(report.out)}")


def _points(gain: Gain | None) -> str:
    if gain is None:
        return ""
    interval = " [{:+.1f}, {:+.1f}]".format(*(100 * end for end in gain.interval)) if gain.interval else ""
    quarantined = f" ({gain.quarantined} quarantined)" if gain.quarantined else ""
    return f"{100 * gain.gain:+.1f}{interval}{quarantined}"
