"""Where settings come from, and which source wins. This is the only place that states the order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from replay.settings.engine_sources import with_sources
from replay.settings.engines import EngineSettings, with_agent_as_engine
from replay.settings.keys import KEY_SETTINGS, note_address, note_folder, note_variable
from replay.settings.loader import C, Table, merge, nest, parse_overrides, read_toml, require_types, validate


class Source(IntEnum):
    """Each source overrides those before it. Before them all come the defaults of the settings classes."""

    WORLD = 1
    """What suits the kind of world, such as its prompts."""
    MODEL = 2
    """What the model was trained for, from its provenance."""
    COMMAND = 3
    """A default of one command, such as the teacher's temperature in `label`."""
    RUN = 4
    """What the run remembers from earlier commands."""
    CONFIG = 5
    FLAG = 6
    SET = 7
    METHOD = 8
    """What the method leaves no choice about, such as top_p = 1 in training."""


_LABELS = {
    Source.WORLD: "the world",
    Source.MODEL: "the model's provenance",
    Source.COMMAND: "the command",
    Source.RUN: "the run",
    Source.CONFIG: "the settings",
    Source.FLAG: "a flag",
    Source.SET: "--set",
    Source.METHOD: "the method",
}


@dataclass(frozen=True)
class _Layer:
    source: Source
    label: str
    values: Table

    @property
    def is_users(self) -> bool:
        """Settings with no name of their own are a copy of others, which may have come from a folder."""
        named = self.source == Source.CONFIG and self.label != _LABELS[Source.CONFIG]
        return named or self.source in (Source.FLAG, Source.SET)


@dataclass(frozen=True)
class Layers:
    """Settings from several sources, for `read`. pydantic-settings would not tell where a value came from."""

    layers: tuple[_Layer, ...] = ()

    @classmethod
    def of(cls, values: Mapping[str, Any] | BaseModel, label: str = "") -> "Layers":
        """As if a config file held `values`. Of typed settings, only those that were given count."""
        given = values.model_dump(mode="json", exclude_unset=True) if isinstance(values, BaseModel) else values
        return cls().add(Source.CONFIG, given, label)

    @classmethod
    def of_command(cls, config: Path | None, flags: Mapping[str, object], overrides: Sequence[str] | None) -> "Layers":
        """`flags` has dotted keys, and None for a flag that was not given."""
        file = cls.of(read_toml(config), str(config)) if config else cls()
        return file.add(Source.FLAG, nest(flags)).add(Source.SET, parse_overrides(overrides or ()))

    def add(self, source: Source, values: Mapping[str, Any], label: str = "") -> "Layers":
        """Within one source, what is added later wins."""
        values = with_agent_as_engine(values)
        if source in (Source.MODEL, Source.RUN):
            note_folder(values)
        return self + Layers((_Layer(source, label or _LABELS[source], values),))

    def __add__(self, other: "Layers") -> "Layers":
        return Layers(tuple(sorted((*self.layers, *other.layers), key=lambda layer: layer.source)))

    def section(self, name: str) -> "Layers":
        """The keys of one table, such as `curator`."""
        tables = (layer for layer in self.layers if isinstance(layer.values.get(name), Mapping))
        return Layers(tuple(replace(layer, values=layer.values[name]) for layer in tables))

    def under(self, name: str) -> "Layers":
        """The opposite of `section`."""
        return Layers(tuple(replace(layer, values={name: layer.values}) for layer in self.layers))

    def only(self, *keys: str) -> "Layers":
        return self.without(*self.given() - set(keys))

    def without(self, *keys: str) -> "Layers":
        return Layers(
            tuple(replace(own, values={k: v for k, v in own.values.items() if k not in keys}) for own in self.layers)
        )

    def given(self, since: Source = Source.WORLD) -> set[str]:
        """The top-level keys that `since`, or a source after it, sets."""
        return {key for layer in self.layers if layer.source >= since for key in layer.values}

    @property
    def merged(self) -> Table:
        """For storing and hashing. Use `read` for anything else."""
        return merge(*(layer.values for layer in self.layers))

    @property
    def name(self) -> str:
        """What to call these settings in a message."""
        return next((own.label for own in self.layers if own.source == Source.CONFIG), _LABELS[Source.CONFIG])

    def read(self, schema: type[C]) -> C:
        """Raises `BadInput` for an unknown key, or a value of the wrong type."""
        settings = validate(schema, self.merged, self.name)
        origins = self._winners()
        for path, (layer, value) in origins.items():
            require_types(settings, path, value, layer.label, loose=layer.source != Source.CONFIG)
        self._note_servers(origins)
        if isinstance(engine := getattr(settings, "engine", None), EngineSettings):
            keys = {path[1]: layer for path, (layer, _) in origins.items() if path[0] == "engine" and path[1:]}
            stored = {key: layer.label for key, layer in keys.items() if layer.source == Source.RUN}
            typed = [key for key, layer in keys.items() if layer.source > Source.CONFIG]
            engine = with_sources(engine, self.merged.get("engine", {}), stored, typed)
            settings = settings.model_copy(update={"engine": engine}) if keys else settings
        return settings

    def explain(self, settings: BaseModel) -> Iterator[tuple[str, Any, str]]:
        """Each dotted key of `settings`, which were read from these layers, with its value and where that is from."""
        origins = self._winners()
        for path, value in _leaves(settings.model_dump(mode="json")):
            source = next((origins[path[:size]] for size in range(len(path), 0, -1) if path[:size] in origins), None)
            # A value in the place of a table, such as a teacher's name, stands for one of its keys.
            is_given = source and source[1] != {} and (path in origins or source[1] == value)
            yield ".".join(path), value, source[0].label if source and is_given else "default"

    def _note_servers(self, origins: Mapping[tuple[str, ...], tuple[_Layer, Any]]) -> None:
        """A variable is named for a server unless a later source has changed the address."""
        for path, (layer, url) in origins.items():
            if path[-1] in KEY_SETTINGS and url and isinstance(url, str):
                if layer.is_users:
                    note_address(url)
                naming, variable = origins.get((*path[:-1], KEY_SETTINGS[path[-1]]), (None, ""))
                if naming and naming.is_users and self.layers.index(naming) >= self.layers.index(layer):
                    note_variable(variable, url)

    def _winners(self) -> dict[tuple[str, ...], tuple[_Layer, Any]]:
        return {path: (layer, value) for layer in self.layers for path, value in _leaves(layer.values)}


def _leaves(table: Mapping[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value
