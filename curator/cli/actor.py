"""`curator actor plan`, `train`, `distil`, `eval` and `compare`."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

from actor_rl.trainer.metrics_log import Metrics
from curator.cli.actor_views import print_plan, print_scores
from curator.cli.compare import print_comparison
from curator.cli.launch import ShowLaunch, as_rank_zero, print_launches
from curator.cli.options import (
    FLAGS,
    PLAY,
    TASK_FLAGS,
    ConfigFile,
    Flag,
    From,
    HeldOut,
    Json,
    Leaks,
    Systems,
    exit_if_quarantined,
    flag,
    takes,
)
from curator.cli.running import run_command
from curator.cli.terminal import note, print_json, say
from curator.commands.actor import compare_actors, examine_actor, plan_actor, train_actor
from curator.commands.proven import distil_actor
from curator.plan.choices import Choices
from curator.plan.configs import plan_canopy, plan_exam, plan_side, read_canopy
from curator.repair.proven import Admission, describe_left_out

commands = Typer(no_args_is_help=True, help="Train an actor, from pass/fail alone or from its repairs, and measure it.")
FOLDER = flag("out", "DIR", "The training folder. Running again continues it.", Path)
TASKS = flag("train.tasks", "SPLIT|ID,ID…", "Default: train.tasks.")


@commands.command()
@takes("seed", *PLAY, but=["allow_test_hints"], tasks=TASKS, out=FOLDER)
def plan(chosen: Choices, config: ConfigFile, as_json: Json = False) -> None:
    """Play a pilot, and say how many tasks would give a gradient at each group size, and at what cost."""
    (figures, pilot), _ = run_command(plan_actor, plan_canopy(chosen))
    (print_json if as_json else print_plan)(figures)
    exit_if_quarantined([trajectory.fault for trajectory in pilot if not trajectory.verdict], "episode")


@commands.command()
@takes("seed", *PLAY, but=["actor_url"], tasks=TASKS, out=FOLDER)
def train(
    chosen: Choices, context: Context, config: ConfigFile, dry_run: ShowLaunch = False, as_json: Json = False
) -> None:
    """Train the actor. It goes to final/, beside metrics.jsonl and curves.png."""
    if dry_run:
        return print_launches(read_canopy(chosen), as_json)
    with as_rank_zero():
        lines, session = run_command(train_actor, planned := plan_canopy(chosen))
    final = Path(planned.settings.out, "final")
    again = [str(config), "--out", str(final.parent)]
    for name in filter(context.params.get, ("world", "appworld_root")):
        again += [f"--{name.replace('_', '-')}", context.params[name]]
    advice = f"Measure it with: curator actor eval {shlex.join(again)}"
    report_training(final, lines, advice, as_json, session.progress.reused)


@commands.command("eval")
@takes(
    *PLAY,
    but=["allow_test_hints"],
    out=FOLDER,
    tasks=flag("eval.tasks", "SPLIT|ID,ID…", "Default: eval.tasks."),
    episodes=flag("eval.episodes", "K", "Episodes per task. Default: eval.episodes.", int),
    seed=Flag("eval.seed", FLAGS["seed"].annotation),
)
def evaluate(
    chosen: Choices,
    config: ConfigFile,
    export: Annotated[bool, Option("--export", help="Also write them for the benchmark's own scorer.")] = False,
    as_json: Json = False,
) -> None:
    """Measure TGC and SGC: of --actor, else of the trained actor, else of the one that training starts from."""
    (figures, played), _ = run_command(examine_actor, plan_exam(chosen), export=export)
    (print_json if as_json else print_scores)(figures)
    exit_if_quarantined([trajectory.fault for trajectory in played if not trajectory.verdict], "episode")


@commands.command()
@takes(
    "config", "seed", "actor", *TASK_FLAGS, out=flag("out", "DIR", "The training folder. Default: RUN-distilled.", Path)
)
def distil(
    chosen: Choices,
    folders: Annotated[list[Path], Argument(metavar="RUN…", help="Runs that have been repaired.", show_default=False)],
    origin: From = "repairs",
    system: Systems = None,
    include_leaks: Leaks = False,
    include_held_out: HeldOut = False,
    as_json: Json = False,
) -> None:
    """Train the run's actor, or --actor, on the continuations that passed with a hint, without that hint."""
    chosen = chosen.or_else({"out": f"{folders[0].resolve()}-distilled"})
    admission = Admission(include_leaks, include_held_out, system or ())
    with as_rank_zero():
        done, session = run_command(distil_actor, chosen, folders, admission, origin)
    if as_json:
        result = {"final": str(done.final), "conversations": done.conversations, "steps": len(done.lines)}
        print_json(result | {"left_out": done.left_out, "reused": {"steps": session.progress.reused["steps"]}})
    else:
        say(f"Learned from {done.conversations} conversation(s).{describe_left_out(done.left_out)}")
        say(f"The result is {done.final}. Measure it with: curator actor compare ACTOR {shlex.quote(str(done.final))}")


@commands.command()
@takes("config", "seed", "token_budget", *PLAY, but=["actor", "lessons", "allow_test_hints"])
def compare(
    chosen: Choices,
    first: Annotated[str, Argument(metavar="OLD", help="An actor: a hub id, a folder, or a model of --actor-url.")],
    second: Annotated[str | None, Argument(metavar="NEW", help="Another, which gets --lessons. Default: OLD.")] = None,
    second_url: Annotated[
        str | None, Option("--b-url", metavar="URL", help="The server of NEW, if not OLD's. Empty for none.")
    ] = None,
    tasks: Annotated[str | None, Option(metavar="SPLIT|ID,ID…", help="Default: dev, or all if there is none.")] = None,
    episodes: Annotated[int, Option(metavar="K", help="Episodes per task.")] = 4,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where the episodes are kept, and reused from. Default: a new folder in runs/."),
    ] = None,
    lessons: Annotated[str | None, Option(metavar="FILE", help="Give NEW these lessons with each task.")] = None,
    as_json: Json = False,
) -> None:
    """Collect with two actors, or with one without and with lessons, on the same seeds, and compare the runs."""
    sides = [
        plan_side(chosen, tasks or "", first),
        plan_side(chosen, tasks or "", second or first, second_url, lessons),
    ]
    (figures, played), _ = run_command(compare_actors, sides, out, tasks, episodes)
    (print_json if as_json else print_comparison)(figures)
    faults = [trajectory.fault for trajectory in played if not trajectory.verdict]
    exit_if_quarantined(faults, "episode", None if out else Path(figures["a"]["run"]).parents[1])


def report_training(
    final: Path, lines: Sequence[Metrics], advice: str, as_json: bool, reused: Mapping[str, int]
) -> None:
    lost = sum(line["quarantined"] for line in lines)
    if as_json:
        print_json({"final": str(final), "steps": len(lines), "quarantined": lost, "reused": reused})
    else:
        say(f"The result is {final}. {advice}")
    if lost:
        cause = next(line["fault"] for line in lines if line["fault"])
        note(f"{lost} sample(s) were quarantined, and left out of their groups. The first: {cause}", "yellow")
        raise Exit(3)
