"""Request bodies, their limits, and the shape of a refusal. Messages keep the phrases that a client may match."""

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, StrictInt


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400, kind: str = "BadRequestError", param: str | None = None):
        super().__init__(message)
        self.status = status
        shown = re.sub(r"/(home|lib|mnt|opt|root|srv|tmp|usr|var)/[\w./-]+", "<path>", message)  # vLLM hides paths.
        self.body = {"error": {"message": shown, "type": kind, "param": param, "code": status}}


def require(holds: object, message: str, param: str | None = None) -> None:
    if not holds:
        raise Refusal(message, param=param)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Completion(Body):
    model: str | None = None
    prompt: list[NonNegativeInt] | list[list[NonNegativeInt]] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    logprobs: StrictInt | None = None
    logprob_token_ids: list[int] | None = None
    prompt_logprobs: StrictInt | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool = False
    cache_salt: str | None = None
    stop: str | Annotated[list[str], Field(max_length=4)] | None = None
    stop_token_ids: Annotated[list[int], Field(max_length=128)] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    add_special_tokens: bool = True  # Token ids are taken as they are.
    watermarking: bool | None = None  # No watermark is configured.

    @property
    def prompts(self) -> list[list[int]]:
        return self.prompt if self.prompt and isinstance(self.prompt[0], list) else [self.prompt]

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def settled(self, generation_config: dict) -> "Completion":
        """An omitted field takes the model's default before the neutral one. `max_tokens` never does."""
        neutral = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "skip_special_tokens": True}
        neutral |= {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        defaults = {name: generation_config.get(name, value) for name, value in neutral.items()} | {"max_tokens": 16}
        return self.model_copy(update=defaults | self.model_dump(include=set(defaults), exclude_none=True))

    def check(self, max_length: int, vocabulary: int, max_logprobs: int) -> None:
        require(self.prompt is not None, "Either prompt or prompt_embeds must be provided and non-empty.", "prompt")
        require(self.prompt, "You must pass at least one prompt", "prompt")
        salted = self.cache_salt is None or re.fullmatch(r"[^@/\\\0]{1,128}", self.cache_salt)
        require(salted, "cache_salt takes 1 to 128 characters, and no @, slash, backslash or NUL", "cache_salt")
        message = f"max_tokens={self.max_tokens} cannot be greater than max_model_len={max_length}."
        require(self.max_tokens <= max_length, message, "max_tokens")
        for prompt in self.prompts:
            message = f"This model's maximum context length is {max_length} tokens; the prompt has {len(prompt)}."
            require(len(prompt) <= max_length, message, "input_tokens")
            require(prompt, "The decoder prompt cannot be empty")
            # A prompt that fills the context exactly is blamed on max_tokens, which was clamped to 0.
            room = min(self.max_tokens, max_length - len(prompt))
            require(room >= 1, f"max_tokens must be at least 1, got {room}.", "max_tokens")
            require(max(prompt) < vocabulary, f"Token id {max(prompt)} is out of vocabulary")
        require(0 <= self.temperature <= 2, f"temperature must be in [0, 2], got {self.temperature}.", "temperature")
        require(0 < self.top_p <= 1, f"top_p must be in (0, 1], got {self.top_p}.", "top_p")
        require(self.top_k >= -1, f"top_k must be 0 (disable), or at least 1, got {self.top_k}.")
        require(0 <= self.min_p <= 1, f"min_p must be in [0, 1], got {self.min_p}.")
        require(self.repetition_penalty > 0, "repetition_penalty must be greater than zero")
        for name in ("presence_penalty", "frequency_penalty"):
            require(abs(getattr(self, name)) <= 2, f"{name} must be in [-2, 2]")
        require(all(self.stops), "stop cannot contain an empty string.")
        for name in ("logprob_token_ids", "stop_token_ids"):
            known = all(0 <= token < vocabulary for token in getattr(self, name) or [])
            require(known, f"{name} contain out-of-vocab token ids. Vocabulary size: {vocabulary}", name)
        if chosen := self.logprob_token_ids:
            name = "logprob_token_ids"
            require(self.logprobs is not None, f"when using `{name}`, `logprobs` must be set.", name)
            require(len(chosen) <= 256, f"{len(chosen)} {name} is greater than max allowed: 256", name)
        for name in ("logprobs", "prompt_logprobs"):
            asked = getattr(self, name) or 0
            require(asked >= -1, f"`{name}` must be a positive value or -1.", name)
            if max_logprobs != -1 and not (chosen and name == "logprobs"):
                asked = vocabulary if asked == -1 else asked
                require(asked <= max_logprobs, f"{name} of {asked} is greater than max allowed: {max_logprobs}", name)


class Load(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class Unload(Body):
    lora_name: str
    lora_int_id: int | None = None


class Call(Body):
    method: str | None = None
    args: list = []
    kwargs: dict = {}
    timeout: float | None = None


class Version(Body):
    new_version: str


class Pause(Body):
    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True


class Reset(Body):
    reset_running_requests: bool = False
    reset_external: bool = False


class Sleep(Body):
    level: int = 1


class Wake(Body):
    tags: Literal["weights", "kv_cache"] | None = None


class Init(Body):
    init_info: dict


class Update(Body):
    update_info: dict


class Finish(Body):
    weight_version: str | None = None
