"""A MkDocs hook that fills the reference pages from the commands, the settings classes and the Python API."""

import dataclasses
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from mkdocs.structure.files import File
from pydantic import BaseModel

import curator
from actor_rl.gpu_layout import Node
from curator.campaign.recipe import CampaignConfig
from curator.cli.main import app
from curator.cli.options import PLAY
from curator.curators.protocol import CuratorSettings
from curator.evaluation.evaluation import EvalConfig
from curator.plan.resolver import RunSettings
from curator.starter.recipe import BuildConfig
from curator.training.labelling import LabelConfig
from curator.training.recipes import ActorConfig, DistilConfig, DpoConfig, GrpoConfig, SftConfig, Shape
from replay.settings.engines import ENGINES, EngineSettings
from replay.settings.schema import ActorSettings

ROOT = Path(__file__).parents[2]
GENERATED = re.compile(r"<!-- generated -->.*", re.DOTALL)
"""A page keeps what stands above this mark. What stands below it is for readers of the bare file."""

SCHEMAS: dict[str, type[BaseModel]] = {
    "collect": RunSettings,
    "label": LabelConfig,
    "train sft": SftConfig,
    "train dpo": DpoConfig,
    "train grpo": GrpoConfig,
    "eval": EvalConfig,
    "actor": ActorConfig,
    "actor distil": DistilConfig,
    "actor compare": RunSettings,
    "campaign": CampaignConfig,
    "starter build": BuildConfig,
    "gpu": Shape,
}
"""The settings of each command. A command that is not listed has those of `collect`."""
SHARED_TABLES: dict[type[BaseModel], str] = {
    ActorSettings: "actor",
    CuratorSettings: "curator",
    EngineSettings: "engine",
    Node: "node",
}
_IN_IDENTITY_BY_CONTENT = {"name", "prompt", "lessons", "world", "root", "python", "command", "tasks_file"}
_PLAY_FLAGS = set(PLAY)


def on_files(files: Any, config: Any) -> Any:
    """The site gets the changelog and the plots in results/, which lie outside docs/."""
    for path in (ROOT / "CHANGELOG.md", *ROOT.glob("results/**/*.png")):
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    write = {"reference/commands.md": commands, "reference/settings.md": settings, "reference/api.md": api}
    if page.file.src_uri in write:
        return GENERATED.sub(lambda _: "\n\n".join(write[page.file.src_uri]()), markdown)
    if page.file.src_uri == "CHANGELOG.md":
        return markdown.replace("](docs/", "](")
    return re.sub(r"\]\(\.\./((?:\.\./)*(?:results/\S+\.png|CHANGELOG\.md))\)", r"](\1)", markdown)


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows)) if rows else ""


def _prose(text: str | None) -> str:
    """One line of Markdown, in which <think> and a bar outside backticks stay text."""
    parts = " ".join((text or "").split()).split("`")
    parts[::2] = (part.replace("<", "&lt;").replace("|", "&#124;") for part in parts[::2])
    return "`".join(parts)


def _code(text: str) -> str:
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def all_commands(group: Any = None, above: str = "") -> Iterator[tuple[str, Any]]:
    """Each command with its full name, such as "train sft"."""
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from all_commands(command, f"{above}{name} ")
        elif not command.hidden:
            yield above + name, command


def commands() -> Iterator[str]:
    found, header = dict(all_commands()), ("argument or flag", "meaning")
    summaries = [
        (f"[`{name}`](#curator-{name.replace(' ', '-')})", _prose(command.help.partition("\n\n")[0]))
        for name, command in found.items()
    ]
    yield _table(("command", "what it does"), summaries)
    yield "## Actor and engine flags"
    yield "Every command that plays episodes takes these."
    yield _table(header, [_parameter(own) for own in found["collect"].params if own.name in _PLAY_FLAGS])
    for name, command in found.items():
        plays = {own.name for own in command.params} >= _PLAY_FLAGS
        usage = [_spelling(own) for own in command.params if own.required or own.param_type_name == "argument"]
        yield f"## curator {name}"
        yield from map(_prose, command.help.split("\n\n"))
        yield f"```text\n{' '.join(['curator', name, *usage])}\n```"
        yield _table(header, [_parameter(own) for own in command.params if not (plays and own.name in _PLAY_FLAGS)])
        if plays:
            yield "It also takes the [actor and engine flags](#actor-and-engine-flags)."
        if command.epilog:
            yield f"```text\n{command.epilog.strip()}\n```"


def _spelling(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {value}"


def _parameter(parameter: Any) -> tuple[str, str]:
    meaning = [_prose(parameter.help)]
    if choices := parameter.type_descriptor.choices:
        meaning.append(f"One of {', '.join(map(_code, choices))}.")
    if parameter.default:
        meaning.append(f"Default: `{getattr(parameter.default, 'value', parameter.default)}`.")
    return _code(_spelling(parameter)), " ".join(meaning)


def settings() -> Iterator[str]:
    header = ("key", "default", "meaning")
    for schema, name in SHARED_TABLES.items():
        yield f"## The {name} table"
        yield _table(header, [*setting_rows(schema, f"{name}.")])
        for world, own in ENGINES.items() if schema is EngineSettings else ():
            if own is not EngineSettings:
                yield f"### Only in the {world} world"
                yield _table(header, [*setting_rows(own, f"{name}.", beyond=EngineSettings)])
    for schema in dict.fromkeys(SCHEMAS.values()):
        name = next(name for name, own in SCHEMAS.items() if own is schema)
        yield "## Commands that work on a run" if schema is RunSettings else f"## curator {name}"
        yield _table(header, [*setting_rows(schema)])


def setting_rows(
    schema: type[BaseModel], prefix: str = "", beyond: type[BaseModel] = BaseModel
) -> Iterator[tuple[str, str, str]]:
    """Key, default and meaning. The keys of `beyond` are left out, and a shared table is only linked."""
    for name, field in schema.model_fields.items():
        if name in vars(beyond).get("__pydantic_fields__", ()):
            continue
        key, meaning = prefix + name, _description(schema, name)
        parts = _parts(field.annotation)
        inner = next((part for part in parts if inspect.isclass(part) and issubclass(part, BaseModel)), None)
        if inner is None:
            choices = [value for part in parts if get_origin(part) is Literal for value in get_args(part)]
            meaning += f" One of {', '.join(map(_value, choices))}." * bool(choices)
            yield _code(key) + " ●" * _in_identity(schema, name), _default(field), meaning
            continue
        key += ".NAME" * (get_origin(field.annotation) is dict)
        shared = next((table for table in SHARED_TABLES if issubclass(inner, table)), None)
        if shared:
            link = f"[the {SHARED_TABLES[shared]} table](#the-{SHARED_TABLES[shared]}-table)"
            meaning += f" It has the keys of {link}."
        if meaning:
            yield _code(f"[{key}]"), "required" * field.is_required(), meaning
        yield from setting_rows(inner, f"{key}.", beyond=shared or BaseModel)


def _description(schema: type[BaseModel], name: str) -> str:
    """A subclass that only changes a default keeps its parent's words."""
    fields = (vars(parent).get("__pydantic_fields__", {}).get(name) for parent in schema.__mro__)
    return _prose(next((field.description for field in fields if field and field.description), ""))


def _parts(annotation: Any) -> list[Any]:
    return [annotation, *(part for argument in get_args(annotation) for part in _parts(argument))]


def _in_identity(schema: type[BaseModel], name: str) -> bool:
    if not issubclass(schema, ActorSettings | EngineSettings):
        return False
    return name not in schema.incidental or name in _IN_IDENTITY_BY_CONTENT


def _default(field: Any) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "not set" if value in (None, "", (), [], {}) else _value(value)


def _value(value: object) -> str:
    return _code(json.dumps(value, ensure_ascii=False))


def api() -> Iterator[str]:
    for name in sorted(curator.__all__, key=lambda name: (name[0].isupper(), name)):
        member = getattr(curator, name)
        yield f"## {name}"
        yield from _documented(f"curator.{name}", member)
        if not inspect.isclass(member):
            continue
        yield _table(("field", "type", "meaning"), [*_fields(member)])
        for own, part in vars(member).items():
            if not own.startswith(("_", "model_")) and (inspect.isfunction(part) or isinstance(part, property)):
                yield f"### {name}.{own}"
                yield from _documented(own, part)


def _documented(name: str, member: Any) -> Iterator[str]:
    if inspect.isfunction(member):
        signature = inspect.signature(member)
        signature = signature.replace(parameters=[own for own in signature.parameters.values() if own.name != "self"])
        awaited = "async " * inspect.iscoroutinefunction(member)
        yield f"```text\n{awaited}{name}{_short(signature)}\n```"
    yield re.sub(r"^(\w+):\n((?:(?: {4}.*)?(?:\n|\Z))+)", _section, inspect.cleandoc(member.__doc__ or ""), flags=re.M)


def _section(match: re.Match[str]) -> str:
    """An indented part of a docstring, such as "Args:" or "Example:", as Markdown."""
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title.startswith("Example") and not body.startswith("`"):
        body = f"```python\n{body}\n```"
    elif title in ("Args", "Attributes", "Raises"):
        body = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.M)
    return f"**{title}**\n\n{body}\n\n"


def _fields(member: type) -> Iterator[tuple[str, str, str]]:
    if issubclass(member, BaseModel):
        for name, field in member.model_fields.items():
            yield _code(name), _code(_short(inspect.formatannotation(field.annotation))), _prose(field.description)
    elif dataclasses.is_dataclass(member):
        for own in dataclasses.fields(member):
            yield _code(own.name), _code(_short(inspect.formatannotation(own.type))), ""


def _short(annotated: object) -> str:
    """Types without their modules, which are internal."""
    return re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])", "", str(annotated))
