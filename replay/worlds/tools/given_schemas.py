"""The schemas that a class gives from `tools(self)`."""

import json
from typing import Any

from replay.records import Tool

_SHAPE = '{"type": "function", "function": {"name": …, "description": …, "parameters": …}}'


def read_schemas(given: Any) -> dict[str, Tool]:
    """By name, in the shape of OpenAI's chat route. That of its Responses route is taken too."""
    if not isinstance(given, list | tuple):
        raise TypeError(f"tools() must return a list of schemas, each like {_SHAPE}, not {given!r:.200}")
    schemas: dict[str, Tool] = {}
    for schema in json.loads(json.dumps(given)):
        function = schema.get("function", schema) if isinstance(schema, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not function or not isinstance(name, str) or not name:
            raise TypeError(f"each schema from tools() must be like {_SHAPE}, not {schema!r:.200}")
        if other := next((key for key in ("input_schema", "inputSchema") if key in function), None):
            raise TypeError(f"the schema of {name} has `{other}`. Give that as `parameters`")
        if not isinstance(function.get("parameters", {}), dict):
            raise TypeError(f"the `parameters` of {name} must be a JSON schema, not {function['parameters']!r:.200}")
        if name in schemas:
            raise ValueError(f"tools() has {name} twice")
        # Many chat templates fail on a tool that lacks one of these.
        whole: Tool = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
        whole |= {key: value for key, value in function.items() if key != "type" and value is not None}
        schemas[name] = {"type": "function", "function": whole}
    return schemas
