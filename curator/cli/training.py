"""`curator label`, `curator train` and `curator starter build`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from curator.cli import actor, release
from curator.cli.actor import report_training
from curator.cli.launch import ShowLaunch, as_rank_zero, print_launches
from curator.cli.options import PLAY, ConfigFile, Json, exit_if_quarantined, flag, takes
from curator.cli.running import run_command
from curator.cli.terminal import note, print_json, progress_bars, say
from curator.commands.label import label_failures
from curator.commands.label_estimate import estimate_labels
from curator.commands.train_curator import train_by_grpo, train_offline
from curator.plan.choices import Choices
from curator.plan.configs import plan_grpo, plan_labelling
from curator.starter.recipe import BuildConfig
from curator.training.labelling import LabelConfig
from curator.training.recipes import DpoConfig, SftConfig
from replay.errors import BadInput, Fatal
from replay.progress import Progress

commands = Typer()
_train, _starter = Typer(no_args_is_help=True), Typer(no_args_is_help=True)
commands.add_typer(_train, name="train", help="Train a curator.")
commands.add_typer(actor.commands, name="actor")
commands.add_typer(release.commands)
commands.add_typer(_starter, name="starter", help="The starter kit.")


@commands.command()
@takes(
    *("token_budget", "out", "seed", *PLAY),
    teacher=flag("teacher.name", "NAME", "A model, FILE.py:CLASS or 'scripted'."),
    teacher_url=flag("teacher.url", "URL", "An OpenAI-compatible server that has it."),
    student=flag("student.name", "NAME", "Also replay this curator's own repairs."),
    limit=flag("limit", "N", "Stop once the folder has N failures.", int, min=1),
)
def label(
    chosen: Choices,
    config: ConfigFile,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate requests and tokens, and print the commands for the config's GPUs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Have a teacher propose repairs for failed training episodes, and replay them into SFT and DPO data."""
    settings = chosen.read(LabelConfig)
    if dry_run:
        estimate = None
        try:
            estimate = estimate_labels(plan_labelling(chosen, offline=True))
        except (BadInput, Fatal) as error:  # The commands may be meant for another machine, which has the tasks.
            note(f"warning: there is no estimate: {error}", "yellow")
        return print_launches(settings, as_json, estimate)
    (manifest, faults), session = run_command(label_failures, plan_labelling(chosen))
    if as_json:
        print_json(manifest.model_dump() | {"reused": session.progress.reused})
    else:
        counts = "{examples} examples and {pairs} pairs, from {candidates} repairs of {failures} failures"
        counts += ", {quarantined} quarantined"
        say(f"{settings.out}: {counts.format(**dict(manifest))}")
    exit_if_quarantined([*faults], "episode or repair")


def _offline(method: str, schema: type[SftConfig | DpoConfig], purpose: str) -> None:
    @_train.command(method, help=purpose)
    @takes("out", "seed", "overrides")
    def train(chosen: Choices, config: ConfigFile, dry_run: ShowLaunch = False, as_json: Json = False) -> None:
        settings = chosen.read(schema)
        if dry_run:
            return print_launches(settings, as_json)
        with as_rank_zero(), progress_bars() as progress:
            _print_adapter(train_offline(settings, progress), settings.role, progress, as_json)


_offline("sft", SftConfig, "Train a new LoRA, as a joint curator, a selector or a decoder, on repairs that helped.")
_offline("dpo", DpoConfig, "Train a joint curator or a decoder further, on repairs that helped against others.")


@_train.command()
@takes("curator_vllm", "out", "seed", *PLAY, but=["lessons", "max_turns"])
def grpo(chosen: Choices, config: ConfigFile, dry_run: ShowLaunch = False, as_json: Json = False) -> None:
    """Train a joint or a factorized curator further, with live replay utility as the reward."""
    plan = plan_grpo(chosen)
    if dry_run:
        return print_launches(plan.settings, as_json)
    with as_rank_zero():
        lines, session = run_command(train_by_grpo, plan)
    final = Path(plan.settings.out, "final")
    advice = f"Use it with: curator repair RUN --curator {shlex.quote(str(final))}"
    report_training(final, lines, advice, as_json, {"steps": session.progress.reused["steps"]})


@_starter.command()
@takes("out", "seed", "overrides")
def build(chosen: Choices, config: ConfigFile, as_json: Json = False) -> None:
    """Make the starter tokenizer, base and actor from nothing."""
    from curator.starter import build as starter

    with progress_bars() as progress:
        final = starter.build(chosen.read(BuildConfig), progress)
    _print_result(final, f"The models are {final / 'base'} and {final / 'actor'}.", progress, as_json)


def _print_adapter(final: Path, role: str, progress: Progress, as_json: bool) -> None:
    flags = {
        "joint": "--curator {}",
        "selector": "--curator {} --decoder NAME",
        "decoder": "--curator NAME --decoder {}",
    }
    advice = f"Use it with: curator repair RUN {flags[role].format(shlex.quote(str(final)))}"
    _print_result(final, advice, progress, as_json)


def _print_result(final: Path, text: str, progress: Progress, as_json: bool) -> None:
    if as_json:
        print_json({"final": str(final), "reused": {"steps": progress.reused["steps"]}})
    else:
        say(text)
