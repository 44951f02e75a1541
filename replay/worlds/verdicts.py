"""Reads the verdict that a user's own code gives."""

import math
from collections.abc import Mapping
from typing import Any

from replay.limits import MAX_REASON_CHARS
from replay.secrets import mask


def verdict_fields(given: Any) -> dict[str, Any]:
    """A `Verdict`'s fields, from true or false, a score, or a mapping with `passed`, `score` or both, and a `reason`.

    The reason may be missing. A score alone passes at 1. Raises `ValueError` with what is wrong.
    """
    if not isinstance(given, Mapping):
        if (score := _score(given)) is None:
            kinds = "true, false or a number from 0 to 1, or a dict with `passed` or `score`"
            raise ValueError(f"check must return {kinds}, not {given!r:.200}")
        return {"passed": score == 1, "score": score}
    passed, score = given.get("passed"), given.get("score")
    if passed is None and score is None:
        raise ValueError(f"a verdict needs `passed` or `score`, and {given!r:.200} has neither")
    if passed is not None and _score(passed) not in (0, 1):
        raise ValueError(f"`passed` must be true or false, not {passed!r:.200}")
    if (score := _score(passed if score is None else score)) is None:
        raise ValueError(f"`score` must be a number from 0 to 1, not {given['score']!r:.200}")
    return {"passed": score == 1 if passed is None else bool(passed), "score": score, "reason": _reason(given)}


def _score(given: Any) -> float | None:
    if not hasattr(given, "__float__"):
        return None
    score = float(given)
    if math.isclose(score, 1):  # Such as 0.7 + 0.2 + 0.1.
        return 1.0
    return score if 0 <= score <= 1 else None


def _reason(given: Mapping[str, Any]) -> str | None:
    if given.get("reason") is None:
        return None
    text = mask(str(given["reason"])).strip().encode(errors="backslashreplace").decode()
    return text[:MAX_REASON_CHARS] + " [cut]" if len(text) > MAX_REASON_CHARS else text or None
