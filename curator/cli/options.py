"""The flags that several commands share."""

import dataclasses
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
OptionalConfig = Annotated[Path | None, Option("--config", metavar="FILE", help="Settings from a TOML file.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Out = Annotated[Path | None, Option(metavar="DIR", help="The output folder. Running again continues it.")]
Seed = Annotated[int | None, Option(metavar="N", help="The seed that all sampling is derived from.")]
Which = Annotated[str, Option("--id", metavar="TRAJECTORY|TASK", help="A trajectory, or a task that has one.")]
Budget = Annotated[
    int | None, Option("--token-budget", metavar="N", help="Stop once the models have read and written N tokens.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Estimate requests and tokens. Nothing is asked or written.")]
OtherActor = Annotated[bool, Option("--other-actor", help="Replay imported episodes with another model than theirs.")]
CuratorName = Annotated[str | None, Option(metavar="NAME", help="An adapter or a chat model: folder or hub id.")]
DecoderName = Annotated[str | None, Option(metavar="NAME", help="A decoder; --curator is then its selector.")]
CuratorUrl = Annotated[str | None, Option(metavar="URL", help="An OpenAI-compatible server that has it.")]
CuratorVllm = Annotated[str | None, Option(metavar="URL", help="A vLLM server that is to run the curator.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as actor.temperature=0.9.")
]
From = Annotated[
    Origin, Option("--from", case_sensitive=False, help="Learn from proven repairs, from unaided passes, or from both.")
]
Systems = Annotated[list[str] | None, Option("--system", metavar="NAME", help="Only the repairs of this system.")]
Leaks = Annotated[bool, Option("--include-leaks", help="Also learn from hints that gave the answer away.")]
HeldOut = Annotated[bool, Option("--include-held-out", help="Also learn from Dev and test tasks.")]
SweTasksFile = Annotated[
    str | None, Option("--tasks", metavar="FILE", help="The SWE tasks that the logs played: a file, or a hub id.")
]
_PANEL = "Actor and engine"


def _flag(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel=_PANEL)


Outside = Annotated[
    str | None, _flag("shared|separate", "What your tools connect to: one system that each episode resets, or its own.")
]


@dataclass(frozen=True)
class PlayFlags:
    actor: Annotated[str | None, _flag("NAME", "A hub id or folder; with --actor-url, a model of that server.")] = None
    actor_url: Annotated[str | None, _flag("URL", "An OpenAI-compatible server. The key is OPENAI_API_KEY.")] = None
    actor_vllm: Annotated[str | None, _flag("URL", "A vLLM server that is to run the hub id or folder.")] = None
    lessons: Annotated[str | None, _flag("FILE", "Give the actor these lessons with each task.")] = None
    world: Annotated[str | None, _flag("WORLD", "appworld, swe, bfcl, FILE.py:CLASS or MODULE:CLASS.")] = None
    agent: Annotated[str | None, _flag("COMMAND", "Your agent program, in place of a world. No shell runs it.")] = None
    tasks_file: Annotated[str | None, _flag("FILE", "The tasks of --agent, as JSONL or CSV.")] = None
    agent_model: Annotated[str | None, _flag("NAME", "Which of the program's models is the actor.")] = None
    outside: Outside = None
    appworld_root: Annotated[str | None, _flag("DIR", "Default: APPWORLD_ROOT, else 'starter'.")] = None
    appworld_python: Annotated[str | None, _flag("EXE", "A Python with AppWorld. Default: one in the cache.")] = None
    concurrency: Annotated[int | None, _flag("N", "Episodes that are live at once.")] = None
    ray: Annotated[str | None, _flag("local|ADDRESS", "Spread the worlds over the nodes of a Ray cluster.")] = None
    step_timeout: Annotated[int | None, _flag("S", "Seconds that one step may run.")] = None
    max_turns: Annotated[int | None, _flag("N", "Steps that one episode may take.")] = None
    allow_test_hints: Annotated[
        bool | None,
        Option(
            "--allow-test-hints", help="AppWorld's authors forbid hints on the test splits.", rich_help_panel=_PANEL
        ),
    ] = None
    overrides: Overrides = None

    def choices(self, config: Path | None, **others: object) -> Choices:
        """`others` are further flags, by their dotted keys."""
        flags = {
            "actor.name": self.actor,
            "actor.url": self.actor_url,
            "actor.vllm": self.actor_vllm,
            "actor.lessons": self.lessons,
            "actor.max_turns": self.max_turns,
            "engine.world": self.world,
            "agent.command": self.agent,
            "agent.tasks_file": self.tasks_file,
            "agent.model": self.agent_model,
            "engine.outside": self.outside,
            "engine.root": self.appworld_root,
            "engine.python": self.appworld_python,
            "engine.ray": self.ray,
            "engine.step_timeout": self.step_timeout,
            "engine.allow_test_hints": self.allow_test_hints or None,
            "concurrency": self.concurrency,
        }
        return Choices.of_command(config, flags | others, self.overrides)


Command = Callable[..., None]
TASK_FLAGS = ("world", "agent", "tasks_file", "appworld_root", "appworld_python", "overrides")
"""For a command that reads a world's tasks, and plays none."""
ENGINE_FLAGS = (*TASK_FLAGS, "outside", "concurrency", "ray", "step_timeout")


def play_flags(*, only: Collection[str] = (), but: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the fields of `PlayFlags` that it uses, as flags. It receives them as its `flags` argument."""
    fields = [field for field in dataclasses.fields(PlayFlags) if field.name in (only or [field.name])]
    fields = [field for field in fields if field.name not in but]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def expanded(**arguments: Any) -> None:
            command(flags=PlayFlags(**{field.name: arguments.pop(field.name) for field in fields}), **arguments)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "flags"]
        shared = [
            inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=f.type) for f in fields
        ]
        expanded.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
        expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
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


def swe_tasks(source: str | None) -> dict[str, str]:
    """What `--tasks FILE` stands for, beside imported logs."""
    return {"engine.world": "swe", "engine.root": source} if source else {}


def exit_if_quarantined(reasons: list[str | None], unit: str, new_folder: Path | None = None) -> None:
    """`new_folder` is one that the command chose, and would not choose again."""
    if reasons:
        how = f" with --out {new_folder}" if new_folder else ""
        retry = "" if set(reasons) == {PROMPT_TOO_LONG} else f"\nRun the same command again{how} to retry only those."
        note(f"{len(reasons)} {unit}(s) quarantined, and not scored. The first: {reasons[0]}{retry}", "yellow")
        raise Exit(3)
