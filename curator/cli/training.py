"""`curator label`, `curator train` and `curator starter build`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from curator.cli import actor, release
from curator.cli.actor import report_training
from curator.cli.launch import ShowLaunch, as_rank_zero, print_launches
from curator.cli.options import (
    Budget,
    ConfigFile,
    CuratorVllm,
    Json,
    Out,
    Overrides,
    PlayFlags,
    Seed,
    exit_if_quarantined,
    play_flags,
)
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
@play_flags()
def label(
    flags: PlayFlags,
    path: ConfigFile,
    teacher: Annotated[str | None, Option(metavar="NAME", help="A model, FILE.py:CLASS or 'scripted'.")] = None,
    teacher_url: Annotated[str | None, Option(metavar="URL", help="An OpenAI-compatible server that has it.")] = None,
    student: Annotated[str | None, Option(metavar="NAME", help="Also replay this curator's own repairs.")] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Stop once the folder has N failures.")] = None,
    token_budget: Budget = None,
    out: Out = None,
    seed: Seed = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate requests and tokens, and print the commands for the config's GPUs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Have a teacher propose repairs for failed training episodes, and replay them into SFT and DPO data."""
    models = {"teacher.name": teacher, "teacher.url": teacher_url, "student.name": student}
    chosen = flags.choices(path, out=out and str(out), seed=seed, limit=limit, token_budget=token_budget, **models)
    if dry_run:
        config, estimate = chosen.read(LabelConfig), None
        try:
            estimate = estimate_labels(plan_labelling(chosen, offline=True))
        except (BadInput, Fatal) as error:  # The commands may be meant for another machine, which has the tasks.
            note(f"warning: there is no estimate: {error}", "yellow")
        return print_launches(config, as_json, estimate)
    (manifest, faults), session = run_command(label_failures, plan_labelling(chosen))
    if as_json:
        print_json(manifest.model_dump() | {"reused": session.progress.reused})
    else:
        counts = "{examples} examples and {pairs} pairs, from {candidates} repairs of {failures} failures"
        counts += ", {quarantined} quarantined"
        say(f"{chosen.read(LabelConfig).out}: {counts.format(**dict(manifest))}")
    exit_if_quarantined([*faults], "episode or repair")


def _offline(method: str, schema: type[SftConfig | DpoConfig], purpose: str) -> None:
    @_train.command(method, help=purpose)
    def train(
        path: ConfigFile,
        out: Out = None,
        seed: Seed = None,
        overrides: Overrides = None,
        dry_run: ShowLaunch = False,
        as_json: Json = False,
    ) -> None:
        config = _choices(path, out, seed, overrides).read(schema)
        if dry_run:
            return print_launches(config, as_json)
        with as_rank_zero(), progress_bars() as progress:
            _print_adapter(train_offline(config, progress), config.role, progress, as_json)


_offline("sft", SftConfig, "Train a new LoRA, as a joint curator, a selector or a decoder, on repairs that helped.")
_offline("dpo", DpoConfig, "Train a joint curator or a decoder further, on repairs that helped against others.")


@_train.command()
@play_flags(but=["lessons", "max_turns"])
def grpo(
    flags: PlayFlags,
    path: ConfigFile,
    curator_vllm: CuratorVllm = None,
    out: Out = None,
    seed: Seed = None,
    dry_run: ShowLaunch = False,
    as_json: Json = False,
) -> None:
    """Train a joint or a factorized curator further, with live replay utility as the reward."""
    plan = plan_grpo(flags.choices(path, out=out and str(out), seed=seed, **{"curator.vllm": curator_vllm}))
    if dry_run:
        return print_launches(plan.settings, as_json)
    with as_rank_zero():
        lines, session = run_command(train_by_grpo, plan)
    final = Path(plan.settings.out, "final")
    advice = f"Use it with: curator repair RUN --curator {shlex.quote(str(final))}"
    report_training(final, lines, advice, as_json, {"steps": session.progress.reused["steps"]})


@_starter.command()
def build(
    path: ConfigFile, out: Out = None, seed: Seed = None, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Make the starter tokenizer, base and actor from nothing."""
    chosen = _choices(path, out, seed, overrides)
    from curator.starter import build as starter

    with progress_bars() as progress:
        final = starter.build(chosen.read(BuildConfig), progress)
    _print_result(final, f"The models are {final / 'base'} and {final / 'actor'}.", progress, as_json)


def _choices(path: Path, out: Path | None, seed: int | None, overrides: list[str] | None) -> Choices:
    return Choices.of_command(path, {"out": out and str(out), "seed": seed}, overrides)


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
