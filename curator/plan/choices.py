"""What the user chose: in a config file, by flags or arguments, and by `--set`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from replay.errors import BadInput
from replay.settings.layers import Layers, Source
from replay.settings.loader import Config, Table, nest
from replay.settings.schema import PlaySettings

C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Choices:
    """Only this package looks into `layers`. In `flags` and `settings`, keys are dotted and None means not given."""

    layers: Layers = field(default_factory=Layers)

    @classmethod
    def of(cls, values: Mapping[str, Any] | BaseModel, label: str = "") -> "Choices":
        """As if a config file named `label` held `values`."""
        return cls(Layers.of(values, label))

    @classmethod
    def of_command(cls, config: Path | None, flags: Mapping[str, object], overrides: Sequence[str] | None) -> "Choices":
        return cls(Layers.of_command(config, flags, overrides))

    @classmethod
    def of_call(
        cls, config: Path | None, flags: Mapping[str, object], settings: Mapping[str, object] | None
    ) -> "Choices":
        """A function's arguments count as a command's flags, and its `settings` as `--set`."""
        return cls(Layers.of_command(config, flags, None).add(Source.SET, nest(settings or {}), "settings"))

    def __add__(self, other: "Choices") -> "Choices":
        return Choices(self.layers + other.layers)

    def or_else(self, defaults: Mapping[str, object]) -> "Choices":
        return Choices(self.layers.add(Source.COMMAND, nest(defaults)))

    def but(self, settings: Mapping[str, object]) -> "Choices":
        """With these settings, whatever was chosen."""
        return Choices(self.layers.add(Source.METHOD, nest(settings)))

    def only(self, *keys: str) -> "Choices":
        return Choices(self.layers.only(*keys))

    def under(self, table: str, key: str) -> "Choices":
        """With the settings of `key` moved into `table`, as a campaign keeps its actor in `canopy`."""
        return Choices(self.layers.without(key) + self.layers.only(key).under(table))

    @property
    def table(self) -> Table:
        """All of it as one config file would hold it."""
        return self.layers.merged

    @property
    def name(self) -> str:
        return self.layers.name

    def read(self, schema: type[C]) -> C:
        """Checked and typed, with no defaults but the schema's."""
        return self.layers.read(schema)

    def require_only(self, command: str, *keys: str, shares_config: bool = False) -> None:
        """A config that it shares with other commands may hold more."""
        if not shares_config:
            self.read(PlaySettings)
        if others := sorted(self.layers.given(since=Source.FLAG if shares_config else Source.WORLD) - set(keys)):
            raise BadInput(f"{command} takes only {' and '.join(keys)} settings, and has no use for {others[0]}")
