"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from curator.cli.terminal import note
from curator.plan.choices import Choices
from curator.training.datasets import Origin
from replay.errors import PROMPT_TOO_LONG

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run folder.", show_default=False)]
ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A TOML file; those under configs/ are built in.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Which = Annotated[str, Option("--id", metavar="TRAJECTORY|TASK", help="A trajectory, or a task that has one.")]
DryRun = Annotated[bool, Option("--dry-run", help="Estimate requests and tokens. Nothing is asked or written.")]
OtherActor = Annotated[bool, Option("--other-actor", help="Replay imported episodes with another model than theirs.")]
From = Annotated[
    Origin, Option("--from", case_sensitive=False, help="Learn from proven repairs, from unaided passes, or from both.")
]
Systems = Annotated[list[str] | None, Option("--system", metavar="NAME", help="Only the repairs of this system.")]
Leaks = Annotated[bool, Option("--include-leaks", help="Also learn from hints that gave the answer away.")]
HeldOut = Annotated[bool, Option("--include-held-out", help="Also learn from Dev and test tasks.")]
Command = Callable[..., None]


@dataclass(frozen=True)
class Flag:
    """A flag that gives the setting `key`. Those without a key are read by `takes` itself."""

    key: str
    annotation: Any


def flag(key: str, metavar: str, text: str, kind: Any = str, *names: str, **options: Any) -> Flag:
    return Flag(key, Annotated[kind | None, Option(*names, metavar=metavar or None, help=text, **options)])


_play = functools.partial(flag, rich_help_panel="Actor and engine")
PLAY = {
    "actor": _play("actor.name", "NAME", "A hub id or folder; with --actor-url, a model of that server."),
    "actor_url": _play("actor.url", "URL", "An OpenAI-compatible server. The key is OPENAI_API_KEY."),
    "actor_vllm": _play("actor.vllm", "URL", "A vLLM server that is to run the hub id or folder."),
    "lessons": _play("actor.lessons", "FILE", "Give the actor these lessons with each task."),
    "world": _play("engine.world", "WORLD", "appworld, swe, bfcl, FILE.py:CLASS or MODULE:CLASS."),
    "agent": _play("agent.command", "COMMAND", "Your agent program, in place of a world. No shell runs it."),
    "tasks_file": _play("agent.tasks_file", "FILE", "The tasks of --agent, as JSONL or CSV."),
    "agent_model": _play("agent.model", "NAME", "Which of the program's models is the actor."),
    "outside": _play(
        "engine.outside",
        "shared|separate",
        "What your tools connect to: one system that each episode resets, or its own.",
    ),
    "appworld_root": _play("engine.root", "DIR", "Default: APPWORLD_ROOT, else 'starter'."),
    "appworld_python": _play("engine.python", "EXE", "A Python with AppWorld. Default: one in the cache."),
    "concurrency": _play("concurrency", "N", "Episodes that are live at once.", int),
    "ray": _play("engine.ray", "local|ADDRESS", "Spread the worlds over the nodes of a Ray cluster."),
    "step_timeout": _play("engine.step_timeout", "S", "Seconds that one step may run.", int),
    "max_turns": _play("actor.max_turns", "N", "Steps that one episode may take.", int),
    "allow_test_hints": _play(
        "engine.allow_test_hints", "", "AppWorld's authors forbid hints on the test splits.", bool, "--allow-test-hints"
    ),
    "overrides": flag("", "KEY=VALUE", "Any setting, such as actor.temperature=0.9.", list[str], "--set"),
}
CURATOR = {
    "curator": flag("curator.name", "NAME", "An adapter or a chat model: folder or hub id."),
    "decoder": flag("curator.decoder", "NAME", "A decoder; --curator is then its selector."),
    "curator_url": flag("curator.url", "URL", "An OpenAI-compatible server that has it."),
    "curator_vllm": flag("curator.vllm", "URL", "A vLLM server that is to run the curator."),
}
FLAGS = (
    PLAY
    | CURATOR
    | {
        "config": flag("", "FILE", "Settings from a TOML file.", Path, "--config"),
        "out": flag("out", "DIR", "The output folder. Running again continues it.", Path),
        "seed": flag("seed", "N", "The seed that all sampling is derived from.", int),
        "token_budget": flag("token_budget", "N", "Stop once the models have read and written N tokens.", int),
        "swe_tasks": flag("", "FILE", "The SWE tasks that the logs played: a file, or a hub id.", str, "--tasks"),
    }
)
TASK_FLAGS = ("world", "agent", "tasks_file", "appworld_root", "appworld_python", "overrides")
"""For a command that reads a world's tasks, and plays none."""


def takes(*names: str, but: Collection[str] = (), **own: Flag) -> Callable[[Command], Command]:
    """Give a command flags that choose settings: those `names` in `FLAGS`, and its `own`.

    It receives them as its argument `chosen`, on top of the file that `--config` or its argument `config` names.
    """
    flags = own | {name: FLAGS[name] for name in names if name not in but}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def expanded(**arguments: Any) -> None:
            config, given = arguments.get("config"), {name: arguments.pop(name) for name in flags}
            values = {
                flags[name].key: str(v) if isinstance(v, Path) else v for name, v in given.items() if flags[name].key
            }
            if source := given.get("swe_tasks"):
                values |= {"engine.world": "swe", "engine.root": source}
            command(chosen=Choices.of_command(config, values, given.get("overrides")), **arguments)

        kept = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "chosen"]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=one.annotation)
            for name, one in flags.items()
        ]
        expanded.__signature__ = inspect.Signature([*kept, *added])  # type: ignore[attr-defined]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in (*kept, *added)}
        return expanded

    return decorate


def typed_flags(context: Context) -> list[str]:
    """The flags that would make the command play the same way again, in another folder and on other tasks."""
    words = []
    for option in context.command.params:
        given = context.params[option.name or ""]
        if given != option.default and not {"--out", "--tasks", "--json"}.intersection(option.opts):
            for value in given if isinstance(given, list | tuple) else [given]:
                words += [option.opts[0]] if value is True else [option.opts[0], str(value)]
    return words


def exit_if_quarantined(reasons: list[str | None], unit: str, new_folder: Path | None = None) -> None:
    """`new_folder` is one that the command chose, and would not choose again."""
    if reasons:
        how = f" with --out {new_folder}" if new_folder else ""
        retry = "" if set(reasons) == {PROMPT_TOO_LONG} else f"\nRun the same command again{how} to retry only those."
        note(f"{len(reasons)} {unit}(s) quarantined, and not scored. The first: {reasons[0]}{retry}", "yellow")
        raise Exit(3)
