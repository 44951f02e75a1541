"""The settings of a model and of an actor, and which of them are part of an identity."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, JsonValue

from replay.limits import MAX_OUTPUT_CHARS, MAX_SEEDS, MAX_STEPS
from replay.protocols import Facts
from replay.records import HintPlace
from replay.secrets import guard_variable, without_secrets
from replay.settings.engines import AnyEngineSettings, AppWorldSettings
from replay.settings.loader import Config, Settings

OUTPUT = "{output}"
CodeRule = Literal["first_python", "first", "all_python", "last_python", "python_or_reply", "reply"]


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if not 1 <= len(set(seeds)) == len(seeds) <= MAX_SEEDS:
        raise ValueError(f"give from 1 to {MAX_SEEDS} different seeds")
    return seeds


Seeds = Annotated[tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], AfterValidator(_distinct)]


def _has_output(template: str) -> str:
    if template.count(OUTPUT) != 1:
        raise ValueError(f"it must hold {OUTPUT} once")
    return template


def _guarded(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    without_secrets(fields)
    return fields


class ModelSettings(Settings):
    """A chat model: a hub id or folder, or with `url` a model of an OpenAI-compatible server."""

    incidental: ClassVar[set[str]] = {
        *("name", "url", "vllm", "api_key_env", "request_timeout", "retry_seconds"),
        *("device", "batch_size", "cache_tokens", "threads", "prompt", "allow_mismatch", "moved_from"),
    }
    optional: ClassVar[set[str]] = {"stop"}

    name: str = Field(default="", description="A hub id or a folder. With `url`, the model's name on that server.")
    url: str = Field(default="", description="An OpenAI-compatible server that has the model.")
    vllm: str = Field(default="", description="A vLLM server that runs the hub id or folder in this process's place.")
    moved_from: str = Field(
        default="",
        exclude_if=lambda url: not url,
        description="The `url` that the same server had before. The work that was done there is then reused.",
    )
    revision: str = Field(default="", description="The branch, tag or commit of a hub model.")
    serving: str = Field(
        default="", description="Your own label for how the model is served, which becomes part of its identity."
    )
    prompt: str = Field(default="", description="The file that holds the prompt's template.")
    allow_mismatch: bool = Field(
        default=False, description="Use an adapter with another base or prompt than in its training. Its rows say so."
    )

    temperature: float = Field(default=0.6, ge=0, description="The sampling temperature. 0 takes the likeliest token.")
    top_p: float = Field(default=1.0, gt=0, le=1, description="Sample from the likeliest tokens with this much mass.")
    top_k: int = Field(default=0, ge=0, description="Sample from this many of the likeliest tokens. 0 is all of them.")
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = Field(default=(), description="Texts that end a reply.")
    thinking: bool | None = Field(
        default=None, description="The chat template's `enable_thinking`. By default the template decides."
    )
    turn_tokens: int = Field(default=4096, gt=0, description="The most tokens in one reply, thinking included.")
    output_chars: int = Field(
        default=20_000, gt=0, le=MAX_OUTPUT_CHARS, description="The model reads this many characters of each output."
    )

    api_key_env: Annotated[str, AfterValidator(guard_variable)] = Field(
        default="OPENAI_API_KEY", description="The environment variable with the server's key."
    )
    request_timeout: float = Field(default=600, gt=0, description="Seconds to wait for one reply from a server.")
    retry_seconds: float = Field(default=60, ge=0, description="How long a failing request is tried again.")
    extra_body: Annotated[dict[str, JsonValue], AfterValidator(_guarded)] = Field(
        default_factory=dict, description="Fields to add to each request to `url`. An empty value takes one out."
    )

    device: str = Field(default="auto", description="Such as `cpu` or `cuda:1`. `auto` takes a GPU if there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="The weights' precision. `auto` is float32 under 2 GiB, and otherwise as stored."
    )
    context_tokens: int = Field(
        default=0, ge=0, description="The most tokens in a conversation. 0 takes the limit in the model's config."
    )
    batch_size: int = Field(default=32, gt=0, description="How many replies this process samples at once.")
    cache_tokens: int = Field(
        default=8192, ge=0, description="How many tokens this process remembers, beyond those of running episodes."
    )
    threads: int = Field(default=0, ge=0, description="Torch's CPU threads. 0 chooses by the model's size.")

    def facts(self, section: str) -> Facts:
        return super().facts(section) | {f"{section}.extra_body": without_secrets(self.extra_body)}


class ActorSettings(ModelSettings):
    incidental: ClassVar[set[str]] = {*ModelSettings.incidental, "lessons", "hint_place"}
    optional: ClassVar[set[str]] = {
        *ModelSettings.optional,
        *("code_rule", "cut_reply", "reply_suffix", "output_template", "strip_output", "cut_mark"),
        *("action_format", "turn_steps", "shell_template"),
    }

    prompt: str = Field(default="prompts/actor/react_v1.txt", description="The template of the opening message.")
    lessons: str = Field(default="", description="A file of lessons, which the actor gets with each task.")
    keep_thinking: bool = Field(default=False, description="Keep earlier replies as sampled, with their thinking.")
    max_turns: int = Field(default=50, gt=0, le=MAX_STEPS, description="The most steps in an episode.")
    max_tokens: int = Field(default=32_768, gt=0, description="The most tokens that the actor writes in an episode.")

    action_format: Literal["code", "tools", "text", "shell", "shell_tool"] = Field(
        default="code",
        description="How the actor acts: a block of code, native tool calls, calls written as text, or in the SWE "
        "world as mini-swe-agent does, by a fenced command (`shell`) or by its bash tool (`shell_tool`).",
    )
    shell_template: str = Field(
        default="", description="With `shell` and `shell_tool`, mini-swe-agent's Jinja template of a command's output."
    )
    hint_place: HintPlace = Field(
        default="user",
        description="After tool results, the hint is a `user` message if that changes nothing else, and otherwise the "
        "end of the last result. With `result` it is always that.",
    )
    turn_steps: int = Field(
        default=0, ge=0, description="End the episode after this many steps with calls in one turn. 0 is no limit."
    )

    code_rule: CodeRule = Field(default="first", description="Which part of a reply is run as code.")
    cut_reply: bool = Field(default=False, description="Drop whatever follows a reply's first Python block.")
    reply_suffix: str = Field(default="", description="Text that is added to each reply in the history.")
    output_template: Annotated[str, AfterValidator(_has_output)] = Field(
        default=f"Output:\n```\n{OUTPUT}\n```", description="The message that shows an output, with `{output}` in it."
    )
    strip_output: bool = Field(default=True, description="Drop the white space at the end of an output.")
    cut_mark: str = Field(default="\n[cut]", description="Text that is added to an output that was cut short.")


class PlaySettings(Config):
    """What every command that plays episodes needs."""

    actor: ActorSettings = Field(default=ActorSettings(), description="The model that plays the tasks.")
    engine: AnyEngineSettings = Field(default=AppWorldSettings(), description="The world that the tasks are in.")
    concurrency: int = Field(default=32, gt=0, le=4096, description="How many episodes are live at once.")
    seed: int = Field(default=0, ge=0, lt=2**63, description="The seed that all sampling is derived from.")
    token_budget: int | None = Field(
        default=None, gt=0, description="Stop once the models have read and written this many tokens."
    )
