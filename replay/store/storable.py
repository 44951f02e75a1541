"""What a folder keeps of settings and facts."""

from typing import Any

from replay.secrets import without_secrets


def storable(value: Any, name: str = "") -> Any:
    """Without the keys in any `extra_body`, and without `moved_from`, which holds for one command only."""
    if not isinstance(value, dict):
        return value
    if name.endswith("extra_body"):
        return without_secrets(value)
    return {key: storable(inner, key) for key, inner in value.items() if key != "moved_from"}
