"""The `engine` table. Each kind of world has its own settings, and `engine.world` says which apply."""

import shlex
import sys
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue, PrivateAttr, SerializeAsAny

from replay.files import expand
from replay.limits import MAX_OUTPUT_CHARS
from replay.secrets import guard_variable
from replay.settings.loader import Settings

Sandbox = Literal["auto", "require", "off"]
OWN_WORLD = "own"
PROGRAM = "program"
AS_NAMED = "the program's model"
"""The name of an actor that is whichever model the program names."""
_APPWORLD_ARGUMENTS = {
    *("raise_on_extra_parameters", "raise_on_failure", "raise_on_unsafe_syntax", "max_api_calls_per_interaction")
}


def _known_world(name: str) -> str:
    place, _, member = name.rpartition(":")
    if name not in ("appworld", "swe", "bfcl", PROGRAM) and not (place and member.isidentifier()):
        raise ValueError("a world is appworld, swe, bfcl, FILE.py:CLASS or MODULE:CLASS")
    return name


def _kind_of(world: str) -> str:
    return OWN_WORLD if ":" in world else world


class EngineSettings(Settings):
    """What every world has."""

    incidental: ClassVar[set[str]] = {"world", "root", "fork", "memo", "ray", "allow_test_hints", "outside"}

    world: Annotated[str, AfterValidator(_known_world)] = Field(
        default="appworld", description="appworld, swe, bfcl, FILE.py:CLASS or MODULE:CLASS."
    )
    root: str = Field(
        default="", description="Where the tasks are: an AppWorld root, or a file or hub id of SWE tasks."
    )
    step_timeout: int = Field(default=100, gt=0, le=86_400, description="Seconds that one step may run.")
    grace: float = Field(default=10, gt=0, description="Further seconds, after which the episode ends as a fail.")
    memory_mb: int = Field(default=6144, ge=64, description="The memory that one episode may use.")
    output_chars: int = Field(default=100_000, ge=100, le=MAX_OUTPUT_CHARS, description="Longer outputs are cut.")
    fork: bool = Field(default=sys.platform == "linux", description="Copy checkpoints by forking their process.")
    memo: str = Field(default="", description="A cache file, so that a built-in world runs no step twice.")
    ray: str = Field(default="", description="`local`, or the address of a Ray cluster that is to run the worlds.")
    allow_test_hints: bool = Field(default=False, description="Allow hints on AppWorld's test splits.")
    outside: Literal["", "shared", "separate"] = Field(
        default="", description="What your tools connect to: one system that each episode resets, or each its own."
    )

    _stored: dict[str, str] = PrivateAttr(default_factory=dict)

    def with_stored(self, stored: dict[str, str]) -> Self:
        marked = self.model_copy()
        marked._stored = stored
        return marked

    def stored_in(self, key: str) -> str | None:
        """The file of a run or a pool that the key's value is from. None if it is the user's, or the default."""
        return self._stored.get(key)

    @property
    def kind(self) -> str:
        """The world's name, or "own" for a user's class."""
        return _kind_of(self.world)

    @property
    def is_users(self) -> bool:
        """Whether its code is the user's, and may therefore read or touch anything."""
        return self.kind in (OWN_WORLD, PROGRAM)


class AppWorldSettings(EngineSettings):
    incidental: ClassVar[set[str]] = EngineSettings.incidental | {"python", "sandbox"}
    optional: ClassVar[set[str]] = _APPWORLD_ARGUMENTS

    python: str = Field(default="", description="A Python that has AppWorld. By default, one in the cache.")
    sandbox: Sandbox = Field(
        default="auto", description='With "auto", only the starter actor may play where there is no sandbox.'
    )
    random_seed: int = Field(default=100, description="AppWorld's own seed.")
    raise_on_extra_parameters: bool | None = Field(
        default=None, description="Whether AppWorld refuses a parameter that an API does not have."
    )
    raise_on_failure: bool | None = Field(default=None, description="Whether a failed API call raises an exception.")
    raise_on_unsafe_syntax: bool | None = Field(
        default=None, description="Whether AppWorld refuses code that it deems unsafe."
    )
    max_api_calls_per_interaction: int | None = Field(
        default=None, gt=0, description="The API calls that one step may make."
    )

    @property
    def arguments(self) -> dict[str, JsonValue]:
        """For `AppWorld`. One that is unset has the default of the installed version."""
        return self.model_dump(include=_APPWORLD_ARGUMENTS, exclude_none=True)


class SweSettings(EngineSettings):
    world: str = Field(default="swe", description=EngineSettings.model_fields["world"].description)
    sandbox: Sandbox = Field(default="auto", description='Shell commands always run in a sandbox: "off" is refused.')
    runtime: Literal["bubblewrap", "podman", "docker"] = Field(
        default="bubblewrap", description="What runs a task's image. Podman and Docker also pull it."
    )
    registry: str = Field(default="", description="The registry to pull from, where an image's name has no host.")
    harness: Annotated[str, AfterValidator(lambda path: path and str(expand(path).absolute()))] = Field(
        default="", description="A clone of the repository of SWE-bench Pro or SWE-rebench V2, for its test scripts."
    )
    images: str = Field(default="", description="A folder of saved task images.")
    visible: list[str] = Field(default=[], description="Further folders that the sandbox may read.")
    disk_mb: int = Field(default=2048, ge=1, description="The disk space that one episode may use.")
    test_timeout: int = Field(default=1800, gt=0, le=86_400, description="Seconds that a task's tests may run.")


def _splits_into_words(command: str) -> str:
    if "\0" in command:
        raise ValueError("a command cannot hold a null character")
    if operators := {"|", "||", "&&", ";", ">", ">>", "<", "2>&1"}.intersection(shlex.split(command, posix=False)):
        raise ValueError(f"it runs with no shell, which {min(operators)} needs. Put it into a script")
    shlex.split(command)
    return command


class ProgramSettings(EngineSettings):
    """A config has these under `agent`."""

    incidental: ClassVar[set[str]] = EngineSettings.incidental | {
        *("command", "tasks_file", "side_api_key_env", "grace", "output_chars")
    }

    world: str = Field(default=PROGRAM, description=EngineSettings.model_fields["world"].description)
    command: Annotated[str, AfterValidator(_splits_into_words)] = Field(
        default="", description="The agent program. It runs once for each episode, with no shell."
    )
    tasks_file: str = Field(default="", description="Its tasks, as JSONL or CSV.")
    model: str = Field(default="", description="Which of its models is the actor, if it calls several.")
    side_url: str = Field(default="", description="The server for its other calls. By default, the actor's.")
    side_api_key_env: Annotated[str, AfterValidator(guard_variable)] = Field(
        default="OPENAI_API_KEY", description="The environment variable with the key of `side_url`."
    )

    _actors_server: dict[str, Any] = PrivateAttr(default_factory=dict)

    def beside(self, actor: BaseModel) -> Self:
        placed = self.model_copy()
        placed._actors_server = actor.model_dump(include={"url", "api_key_env", "request_timeout", "retry_seconds"})
        return placed

    @property
    def side_server(self) -> dict[str, Any]:
        """As the settings of a model."""
        own = {"url": self.side_url, "api_key_env": self.side_api_key_env} if self.side_url else {}
        return self._actors_server | own

    @property
    def key_variables(self) -> set[str]:
        return {self.side_api_key_env, self._actors_server.get("api_key_env", self.side_api_key_env)}

    @property
    def words(self) -> list[str]:
        return [str(expand(word)) if word.startswith("~/") else word for word in shlex.split(self.command)]


def with_agent_as_engine(values: Mapping[str, Any]) -> dict[str, Any]:
    """The `agent` table is the engine's, and a command in it chooses the world."""
    agent, engine = values.get("agent"), values.get("engine", {})
    if not isinstance(agent, Mapping) or not isinstance(engine, Mapping):
        return dict(values)
    world = {"world": PROGRAM} if "command" in agent else {}
    return {key: value for key, value in values.items() if key != "agent"} | {"engine": {**world, **engine, **agent}}


ENGINES: dict[str, type[EngineSettings]] = {
    "appworld": AppWorldSettings,
    "swe": SweSettings,
    "bfcl": EngineSettings,
    OWN_WORLD: EngineSettings,
    PROGRAM: ProgramSettings,
}


def _for_its_world(given: Any) -> Any:
    """Keys of other worlds are passed over, since one config may serve several."""
    if not isinstance(given, dict):
        return given
    schema = ENGINES.get(_kind_of(str(given.get("world", "appworld"))), EngineSettings)
    foreign = {key for other in ENGINES.values() for key in other.model_fields} - schema.model_fields.keys()
    return schema.model_validate({key: value for key, value in given.items() if key not in foreign})


AnyEngineSettings = Annotated[SerializeAsAny[EngineSettings], BeforeValidator(_for_its_world)]
