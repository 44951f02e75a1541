"""The spans of a trace, as OTLP JSON, an SDK's list or Langfuse's observations, and where each convention puts what."""

from collections.abc import Iterator
from typing import Any

from replay.importers import shapes
from replay.importers.bodies import messages_of, replies_in, tools_in
from replay.importers.shapes import as_list, as_text, decoded
from replay.importers.transcript import first
from replay.settings.loader import merge

_HOLDERS = ("resourceSpans", "resource_spans", "scopeSpans", "scope_spans", "spans", "child_spans", "observations")
_PARENT = ("parentSpanId", "parent_span_id", "parent_id", "parentId", "parent.span_id", "parentObservationId")
_START = ("startTimeUnixNano", "start_time_unix_nano", "start_time", "startTime", "timestamp")
_KIND = ("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind", "llm.request.type", "type")
_MODEL_CALLS = ("chat", "text_completion", "generate_content", "completion", "call_llm", "llm", "generation")
_INPUT = ("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt", "gcp.vertex.agent.llm_request", "heard")
_OUTPUT = ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion", "gcp.vertex.agent.llm_response")
_WRITTEN = ("gen_ai.usage.output_tokens", "llm.token_count.completion", "usageDetails.output")
_READ = ("gen_ai.usage.input_tokens", "llm.token_count.prompt", "usageDetails.input")
_RESULT = ("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "traceloop.entity.output", "tool_response")


def spans_in(value: Any, holder: Any = None) -> Iterator["Span"]:
    for given in (own for own in as_list(value) if isinstance(own, dict)):
        has_id = given.keys() & {"traceId", "trace_id", "spanId", "span_id", "context"}
        if has_id and given.keys() & {"attributes", "span_attributes", "startTime"}:
            yield Span(given, holder or {})
        for key in (*_HOLDERS, "trace", "traces", "batches", "data"):
            yield from spans_in(given.get(key), holder or given)


class Span:
    def __init__(self, given: dict[str, Any], holder: dict[str, Any]) -> None:
        """`holder` is the record that it stands in, which may name the task and the verdict."""
        self.trace = str(first(given, object, "traceId", "trace_id", "context.trace_id"))
        self.id = str(first(given, object, "spanId", "span_id", "context.span_id", "id") or id(self))
        self.parent = str(first(given, object, *_PARENT) or "")
        # Padded, a number sorts by time as a date does.
        self.start = str(first(given, object, *_START)).zfill(40)
        status = str(first(given, str | int, "status.code", "status.status_code", "status_code", "level"))
        self.failed = status == "2" or status.upper().endswith("ERROR")
        self.given, self.holder = given, holder
        self.attributes = _nested(_attributes(given) or given)
        for event in as_list(given.get("events") or given.get("span_events") or decoded(self.get("events"))):
            own = _nested(_attributes(event) or (event if isinstance(event, dict) else {}))
            name = first(own, str, "event.name") or first(event, str, "name", "event_name") or ""
            # The conventions once had an event for each message, and one for the model's choice.
            if name.startswith("gen_ai.") and name.endswith(".message"):
                self.attributes["heard"] = [*as_list(self.get("heard")), {"role": name.split(".")[1]} | own]
            else:
                self.attributes = merge({"choice": own} if name == "gen_ai.choice" else own, self.attributes)
        unnamed = given.get("span_kind") or ("chat" if self.get(*_OUTPUT, "choice") else "")
        kind = str(self.get(*_KIND) or unnamed).lower()
        self.kind = "model" if kind in _MODEL_CALLS else kind.removeprefix("execute_").removeprefix("invoke_")
        self.tool = str(self.get("gen_ai.tool.name", "tool.name", "traceloop.entity.name") or given.get("name"))
        self.output = first(self.attributes, str, "gen_ai.output", "output.value") or given.get("output")
        self.result = self.get(*_RESULT, "choice.message") or self.output
        self.usage = {"output": self.get(*_WRITTEN), "input": self.get(*_READ)}
        self.replies = self._replies() if self.kind in ("model", "agent") else []

    def get(self, *keys: str) -> Any:
        return first(self.attributes, object, *keys)

    def request(self) -> dict[str, Any]:
        given = _whole(self.get(*_INPUT, "input.value", "input"))
        body = given if isinstance(given, dict) and not shapes.opens_chat(given) else {"messages": as_list(given)}
        messages = messages_of({"system": decoded(self.get("gen_ai.system_instructions"))} | body)
        # Langfuse lists the schemas among the messages.
        listed = [own for own in messages if first(own, dict, "content.function")]
        sources = body, decoded(self.get("llm.invocation_parameters", "modelParameters")), self.get("gen_ai.request")
        settings = {key: value for own in sources if isinstance(own, dict) for key, value in own.items()}
        tools = as_list(decoded(self.get("gen_ai.tool.definitions", "llm.tools", "llm.request.functions")))
        return {
            "messages": [_with_parts(own) for own in messages if own not in listed],
            "tools": tools or tools_in(settings) or [own["content"] for own in listed],
            "sampling": {"model": self.get("llm.model_name", "gen_ai.response.model", "model")} | settings,
        }

    def likeness(self, arguments: dict[str, Any] | str) -> int:
        """How many of these values the tool was given."""
        given = as_text(decoded(self.get("gen_ai.tool.call.arguments", "gen_ai.tool.args", "input.value", "input")))
        return 0 if isinstance(arguments, str) else sum(as_text([own])[1:-1] in given for own in arguments.values())

    def _replies(self) -> list[Any]:
        said = _whole(given := self.get(*_OUTPUT) or (self.kind == "model" and (self.get("choice") or self.output)))
        if isinstance(said, list) and said and all(isinstance(own, dict) and "tool.name" in own for own in said):
            said = {"tool_calls": [{"name": own["tool.name"], "args": own.get("tool.args")} for own in said]}
        # A model's own text may be JSON too.
        return [*map(_with_parts, replies_in(said) or replies_in(as_text(given)))] if said else []


def _whole(attribute: Any) -> Any:
    """None for JSON that the exporter's limit on an attribute's length has cut."""
    return None if isinstance(value := decoded(attribute), str) and value.startswith('[{"') else value


def _with_parts(message: Any) -> Any:
    """An attribute holds only text, so a message's parts may be JSON within it."""
    parts = decoded(text := shapes.content_of(message))
    if parts and isinstance(parts, list) and {*map(shapes.kind_of, shapes.parts_of(parts))} <= shapes.KINDS:
        return {key: parts if value == text else value for key, value in shapes.unwrapped(message).items()}
    return message


def _attributes(holder: Any) -> dict[str, Any]:
    given = decoded(first(holder, list | dict | str, "attributes", "span_attributes", "values"))
    if isinstance(given, list):
        return {key: _value(pair.get("value")) for pair in given if (key := first(pair, str, "key"))}
    return given if isinstance(given, dict) else {}


def _value(given: Any) -> Any:
    """OTLP wraps each value in an object whose one key names its type."""
    kind, inner = next(iter(given.items())) if isinstance(given, dict) and given else ("", given or None)
    if kind.startswith("array"):
        return [*map(_value, first(inner, list, "values") or ())]
    return _attributes(inner) if kind.startswith("kvlist") else inner


def _nested(flat: dict[str, Any]) -> Any:
    """From keys such as `llm.input_messages.0.message.role`. A key's own value goes before those under it."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        head, _, rest = key.partition(".")
        groups.setdefault(head, {})[rest] = value
    return {head: group[""] if "" in group else _listed(_nested(group)) for head, group in groups.items()}


def _listed(tree: dict[str, Any]) -> Any:
    return [tree[key] for key in sorted(filter(str.isdecimal, tree), key=lambda key: key.zfill(9))] or tree
