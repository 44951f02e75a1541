"""Errors by which a server reports what the model wrote. They are the model's own step, and never a fault.

If they were retried or quarantined, a model would gain by garbling its calls.
"""

import json
import re
from contextlib import suppress
from typing import Any

from replay.actions.tool_calls import unread_call
from replay.endpoints.dialects import GENERATION, QUOTED, complaints
from replay.protocols import Reply

_GARBLED = re.compile(
    "|".join(
        (
            r"tool.use.failed|output.parse.failed|tool call validation failed|failed to call a function",  # Groq
            r"error parsing tool call|tool call parsing failed|XML syntax error|expected element type <",  # Ollama
            r"failed to parse input at pos|produced output that does not match",  # llama.cpp
            r"invalid.tool.generation|hallucinated.all.tool.calls",  # Cohere
            r"invalid sequence as part of tooluse|malformed.function.call",  # Bedrock, and Gemini
        )
    ),
    re.IGNORECASE,
)
_GARBLED_OR_HISTORY = re.compile(
    r"(fail(ed|ure)|unable|error|could not|cannot)( to| while)? (pars|generat)(e|ing) (the |a )?(valid )?"
    r"(model.s )?(tool.call|function.call)|failed to parse input\b(?! (json|body|request))"
    r"|tokens remaining in message header|while expecting start token",
    re.IGNORECASE,
)
"""llama.cpp, and vLLM's parser for gpt-oss, say the same of a malformed call in the request."""
_AT_LIMIT = re.compile(r"could not finish the message|model output limit was reached", re.IGNORECASE)
_QUOTE = re.compile(r"raw='(?P<ollama>.*)', err=|Failed to parse input at pos \d+: (?P<llama>.+)", re.DOTALL)
_NOT_THE_MODEL = (401, 402, 403, 404, 408, 413, 429, 503, 504)


def own_reply(status: int, body: str, max_tokens: int, *, history_is_valid: bool = True) -> Reply | None:
    """The reply that an error stands for, if any. Its token counts are 0 where they are not known."""
    if status in _NOT_THE_MODEL:
        return None
    texts, written = complaints(body), _failed_generation(body)
    said = " ".join(" ".join(texts).split())
    if written is not None or _GARBLED.search(said) or (history_is_valid and _GARBLED_OR_HISTORY.search(said)):
        quoted = (found["ollama"] or found["llama"] for text in texts if (found := _QUOTE.search(text)))
        return Reply("", 0, calls=[unread_call(written or next(quoted, None), said)])
    # OpenAI answers so when reasoning has used up the turn.
    return Reply("", max_tokens, cut_off=True) if _AT_LIMIT.search(said) else None


def _failed_generation(error: Any) -> str | None:
    """Groq and Cerebras quote the model in a field. A gateway has their error within a text of its own."""
    if isinstance(error, str):
        with suppress(ValueError, RecursionError):
            return _failed_generation(json.JSONDecoder().raw_decode(error, error.index("{"))[0])
    if not isinstance(error, dict):
        return None
    if written := error.get(GENERATION):
        return written if isinstance(written, str) else json.dumps(written)
    return next(filter(None, (_failed_generation(part) for key, part in error.items() if key not in QUOTED)), None)
