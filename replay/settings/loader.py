"""The one config loader: typed TOML, with dotted overrides from the command line."""

import difflib
import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError

from replay.errors import BadInput
from replay.files import locate, read_text
from replay.limits import MAX_SETTINGS_DEPTH, depth_of
from replay.protocols import Facts

Table = dict[str, Any]
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text"}


class Config(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Settings(Config):
    incidental: ClassVar[set[str]] = set()
    """Settings that cannot change an outcome, or that enter an identity through the content they point at."""
    optional: ClassVar[set[str]] = set()
    """Settings that enter an identity only when they are changed. Add each new setting, so that identities hold."""

    def facts(self, section: str) -> Facts:
        fields = type(self).model_fields
        unchanged = {k for k in self.optional if getattr(self, k) == fields[k].get_default(call_default_factory=True)}
        values = self.model_dump(mode="json", exclude=self.incidental | unchanged)
        return {f"{section}.{key}": value for key, value in values.items()}


C = TypeVar("C", bound=Config)


def read_toml(path: Path, within: tuple[Path, ...] = ()) -> Table:
    """Any table may name, as `extends`, a file beside this one that gives what it leaves out."""
    here = Path(os.path.realpath(locate(path)))  # Unlike `resolve`, it leaves a loop of links for reading to report.
    if here in within:
        raise BadInput(f"{path} extends itself")

    def extended(table: Table) -> Table:
        table = {key: extended(value) if isinstance(value, dict) else value for key, value in table.items()}
        if "extends" not in table:
            return table
        name = Path(str(table.pop("extends")))
        return merge(read_toml(here.parent / name if (here.parent / name).exists() else name, (*within, here)), table)

    try:
        return _shallow(extended(tomllib.loads(read_text(locate(path)))), str(path))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from error
    except RecursionError as error:
        raise BadInput(f"{path} is nested too deeply") from error


def _shallow(table: Table, source: str) -> Table:
    if depth_of(table) > MAX_SETTINGS_DEPTH:
        raise BadInput(f"{source} is nested too deeply: the limit is {MAX_SETTINGS_DEPTH} levels")
    return table


def nest(dotted: Mapping[str, object]) -> Table:
    """`{"a.b": 1}` as `{"a": {"b": 1}}`. A None is a flag that was not given."""
    table: Table = {}
    for key, value in dotted.items():
        if value is not None:
            layer: Any = reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)
            table = merge(table, layer)
    return table


def parse_overrides(overrides: Sequence[str]) -> Table:
    """`key.path=value` pairs. Each is a line of TOML, except that a string needs no quotes."""
    return merge(*map(_parse_override, overrides))


def _parse_override(override: str) -> Table:
    key, equals, text = override.partition("=")
    for value in (text, json.dumps(text, ensure_ascii=False)) if equals else ():
        with suppress(tomllib.TOMLDecodeError, RecursionError):
            return _shallow(tomllib.loads(f"{key} = {value}"), "--set")
    raise BadInput(f"--set takes KEY=VALUE, such as actor.temperature=0.9, not {override!r}")


def merge(*layers: Mapping[str, Any]) -> Table:
    """Later layers win, table by table."""
    merged: Table = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def validate(schema: type[C], table: Table, source: str = "the settings") -> C:
    try:
        orjson.dumps(table)
    except orjson.JSONEncodeError as error:
        raise BadInput(f"in {source}: a value cannot be stored: {error}") from error
    try:
        return schema.model_validate(table)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                close = _closest(key, _keys(schema))
                problems.append(f"unknown key {key}" + (f" (did you mean {close}?)" if close else ""))
            elif problem["type"] == "missing":
                problems.append(f"{key} is missing")
            else:
                problems.append(f"{key} = {problem['input']!r}: {problem['msg']}")
        raise BadInput(f"in {source}: " + "; ".join(problems)) from error


def require_types(settings: BaseModel, path: Sequence[str], given: Any, source: str, *, loose: bool) -> None:
    """Pydantic reads true as 1, and "5" as 5. With `loose`, as for `--set`, only true and false are held to it."""
    read: Any = settings
    for key in path:
        read = read.get(key) if isinstance(read, dict) else getattr(read, key, None)
    many = isinstance(given, list) and isinstance(read, list | tuple)
    for written, value in zip(given, read, strict=False) if many else [(given, read)]:
        wanted, found = _KINDS.get(type(value)), _KINDS.get(type(written))
        if wanted and found and wanted != found and (not loose or isinstance(written, bool)):
            raise BadInput(f"in {source}: {'.'.join(path)} = {json.dumps(given)}: it must be {wanted}, not {found}")


def _closest(key: str, known: Sequence[str]) -> str | None:
    """A known key that `key` abbreviates, as lr does learning_rate; that it is a part of; or that is spelled alike."""
    table, _, name = key.rpartition(".")

    def initials(other: str) -> str:
        return "".join(word[0] for word in other.rpartition(".")[2].split("_"))

    named = [k for k in known if k.rpartition(".")[2] == name] or [k for k in known if "_" in k and initials(k) == name]
    found = sorted(named, key=lambda other: other.rpartition(".")[0] != table)
    return next(iter(found or difflib.get_close_matches(key, known, n=1, cutoff=0.7)), None)


def _keys(schema: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            kinds = [field.annotation, *(field.annotation.__subclasses__() if name == "engine" else ())]
            keys += [f"{name}.{inner}" for kind in kinds for inner in _keys(kind)]
    return keys
