"""Arguments that a model writes as bare text. Only the tool's schema tells 7 from "7".

They get the types that vLLM's Qwen parser gives them. Python's literals are read too, since templates write those.
"""

import ast
import json
import math
from contextlib import suppress
from typing import Any

_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object", "list": "array"}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def typed(text: str, parameter: str, parameters: Any) -> Any:
    """`parameters` is the tool's schema, or None if that is not known. Text that fits no type stays as it is."""
    allowed = _types(_child(_child(parameters, "properties"), parameter), parameters) or {"string"}
    word = text.strip()
    if "null" in allowed and (word.lower() == "null" or word == "None"):
        return None
    if allowed & {"integer", "number"}:
        with suppress(ValueError):
            return int(word)
    if "number" in allowed:
        with suppress(ValueError):
            if math.isfinite(number := float(word)):
                return int(number) if number.is_integer() else number
    if "boolean" in allowed and word.lower() in _BOOLEANS:
        return _BOOLEANS[word.lower()]
    may_be_text = "string" in allowed and parameters is not None
    if may_be_text and not allowed & {"array", "object"}:
        return text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(word), allow_nan=False))
            return text if may_be_text and _kind(value) not in allowed & {"array", "object"} else value
    return text


def _types(schema: Any, root: Any) -> set[str]:
    """Every type that it names, also behind a `$ref` or in a union."""
    found: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict):
            continue
        named = (name.lower() for name in _listed(schema.get("type")) if isinstance(name, str))
        found.update(_ALIASES.get(name, name) for name in named)
        found.update(map(_kind, [*_listed(schema.get("enum")), *([schema["const"]] if "const" in schema else [])]))
        waiting += [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(schema.get(key))]
        if isinstance(path := schema.get("$ref"), str) and path not in followed:
            followed.add(path)
            target = root
            for key in path.split("/")[1:]:
                target = _child(target, key)
            waiting.append(target)
    return found


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "object")


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
