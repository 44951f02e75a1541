"""`curator label`, `curator train` and `curator starter build`."""

import asyncio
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
    with_play_flags,
)
from curator.cli.terminal import note, print_json, progress_bars, say
from curator.jobs.curators import label_failures, train_by_grpo
from curator.jobs.job import Job
from curator.jobs.label_estimate import estimate_labels
from curator.jobs.reuse import labels_for
from curator.training.labelling import LabelConfig
from curator.training.recipes import DpoConfig, GrpoConfig, SftConfig
from replay.errors import BadInput, Fatal
from replay.progress import Progress
from replay.settings.layers import Layers

commands = Typer()
_train, _starter = Typer(no_args_is_help=True), Typer(no_args_is_help=True)
commands.add_typer(_train, name="train", help="Train a curator.")
commands.add_typer(actor.commands, name="actor")
commands.add_typer(release.commands)
commands.add_typer(_starter, name="starter", help="The starter kit.")


@commands.command()
@with_play_flags
def label(
    flags: PlayFlags,
    path: ConfigFile,
    teacher: Annotated[str | None, Option(metavar="NAME", help="A chat model, an adapter, or 'scripted'.")] = None,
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
    chosen = flags.layers(path, out=out and str(out), seed=seed, limit=limit, token_budget=token_budget, **models)
    if dry_run:
        config, estimate = chosen.read(LabelConfig), None
        try:
            estimate = estimate_labels(chosen)
        except (BadInput, Fatal) as error:  # The commands may be meant for another machine, which has the tasks.
            note(f"warning: there is no estimate: {error}", "yellow")
        return print_launches(config, as_json, estimate)
    with progress_bars() as progress:
        manifest, faults = asyncio.run(label_failures(Job(chosen, progress)))
    if as_json:
        print_json(manifest.model_dump() | {"reused": progress.reused})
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
        config = _layers(path, out, seed, overrides).read(schema)
        if dry_run:
            return print_launches(config, as_json)
        from curator.training.offline import train_dpo, train_sft

        with as_rank_zero(), progress_bars() as progress:
            labels = labels_for(config)
            final = (
                train_dpo(config, progress, labels)
                if isinstance(config, DpoConfig)
                else train_sft(config, progress, labels)
            )
            _print_adapter(final, config.role, progress, as_json)


_offline("sft", SftConfig, "Train a new LoRA, as a joint curator, a selector or a decoder, on repairs that helped.")
_offline("dpo", DpoConfig, "Train a joint curator or a decoder further, on repairs that helped against others.")


@_train.command()
@with_play_flags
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
    chosen = flags.layers(path, out=out and str(out), seed=seed, **{"curator.vllm": curator_vllm})
    if dry_run:
        return print_launches(chosen.read(GrpoConfig), as_json)
    with as_rank_zero(), progress_bars() as progress:
        lines = asyncio.run(train_by_grpo(Job(chosen, progress)))
    final = Path(chosen.read(GrpoConfig).out, "final")
    advice = f"Use it with: curator repair RUN --curator {shlex.quote(str(final))}"
    report_training(final, lines, advice, as_json, {"steps": progress.reused["steps"]})


@_starter.command()
def build(
    path: ConfigFile, out: Out = None, seed: Seed = None, overrides: Overrides = None, as_json: Json = False
) -> None:
    """Make the starter tokenizer, base and actor from nothing."""
    chosen = _layers(path, out, seed, overrides)
    from curator.starter import build as starter

    with progress_bars() as progress:
        final = starter.build(chosen.read(starter.BuildConfig), progress)
    _print_result(final, f"The models are {final / 'base'} and {final / 'actor'}.", progress, as_json)


def _layers(path: Path, out: Path | None, seed: int | None, overrides: list[str] | None) -> Layers:
    return Layers.of_command(path, {"out": out and str(out), "seed": seed}, overrides)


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
