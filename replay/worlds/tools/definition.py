"""A user's class, read and checked: its tasks and its tools."""

import inspect
import json
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python

from replay.errors import BadInput
from replay.files import digest
from replay.worlds.tools.content import Hashes
from replay.worlds.tools.schemas import ToolMethod, tools_of
from replay.worlds.tools.world_class import load_class, users_code


class TaskFields(BaseModel):
    """The keys of a task that are not the world's own."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = Field(min_length=1, pattern="^[^,]*$")
    instruction: Annotated[
        list[Annotated[str, Field(min_length=1)]],
        BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
        Field(min_length=1),
    ]
    system: str | None = None
    scenario: str | None = None
    split: str | None = None


def read_fields(task: object, where: str, earlier_ids: Container[str]) -> TaskFields:
    try:
        fields = TaskFields.model_validate(task)
    except ValidationError as error:
        problem = error.errors()[0]
        key = f"`{problem['loc'][0]}`: " if problem["loc"] else ""
        raise BadInput(f"{where}: {key}{problem['msg']}") from error
    if fields.id in earlier_ids:
        raise BadInput(f"{where} has the id {fields.id!r}, as an earlier task does")
    return fields


@dataclass(frozen=True)
class Definition:
    world: type
    tools: dict[str, ToolMethod]
    tasks: dict[str, Mapping[str, Any]]
    fields: dict[str, TaskFields]

    @property
    def gives_schemas(self) -> bool:
        """Whether it has `tools` and `call`. Its tools are then known only once a task is open."""
        return all(callable(getattr(self.world, name, None)) and name not in self.tools for name in ("tools", "call"))

    @cached_property
    def check_parameters(self) -> list[str]:
        """Less `self`."""
        check = inspect.getattr_static(self.world, "check")
        takes_self = hasattr(check, "__get__") and not isinstance(check, staticmethod | classmethod)
        return [*inspect.signature(self.world.check).parameters][takes_self:]  # type: ignore[attr-defined]

    @cached_property
    def data_hash(self) -> str:
        """Moving a task to another split changes no outcome."""
        tasks = {name: {k: v for k, v in task.items() if k != "split"} for name, task in self.tasks.items()}
        return digest(json.dumps(plain(tasks, Hashes().of), sort_keys=True))


def define(name: str, folder: str) -> Definition:
    world = load_class(name, folder)
    title = world.__name__
    for method, purpose in (("tasks", "lists its tasks"), ("check", "judges an episode")):
        if not callable(getattr(world, method, None)):
            raise BadInput(f"{title} has no method `{method}`, which {purpose}. See docs/how-to/own-world.md.")
    definition = Definition(world, tools_of(world), {}, {})
    if not definition.tools and not definition.gives_schemas:
        raise BadInput(
            f"{title} has no tool. Put @curator.tool before each method that the actor may call, or give it both "
            "`tools(self)` and `call(self, name, arguments)`."
        )
    with users_code(f"{title}.tasks(), a static method,"):
        given = world.tasks()  # type: ignore[attr-defined]
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, Mapping | str) else []
    if not listed:
        raise BadInput(f"{title}.tasks() must give a list of tasks, each a dict with an id and an instruction")
    for number, task in enumerate(listed):
        own = read_fields(task, f"task {number} of {title}.tasks()", definition.tasks)
        definition.tasks[own.id], definition.fields[own.id] = task, own
    return definition


def plain(value: Any, describe: Callable[[Any], str] = lambda other: type(other).__name__) -> Any:
    """As JSON values that are the same in every process. `describe` stands in for an object that JSON cannot hold."""
    if isinstance(value, Mapping):
        return {str(key): plain(inner, describe) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(inner, describe) for inner in value]
    if isinstance(value, set | frozenset):
        return sorted((plain(inner, describe) for inner in value), key=str)
    return to_jsonable_python(value, bytes_mode="hex", fallback=describe)
