"""OpenAI's /responses."""

from collections.abc import Iterable, Iterator

from replay.actions.tool_calls import as_tool_call
from replay.programs.routes.route import Body, Item, Route, event, is_system
from replay.records import Call

_STREAMED = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
    "output_text": ("text", "response.output_text"),
    "refusal": ("refusal", "response.refusal"),
    "reasoning_text": ("text", "response.reasoning_text"),
    "summary_text": ("text", "response.reasoning_summary_text"),
}
"""By the type of an item or a part, its field that comes in pieces, and the name of their events."""
_PARTS = {"summary": "response.reasoning_summary_part", "content": "response.content_part"}


class Responses(Route):
    history_key = "input"
    result_key = "output"
    text_type = "input_text"
    stateful_keys = ("previous_response_id", "conversation", "background")

    def with_advice(self, body: Body, advice: str) -> Body:
        if not body.get("instructions") and any(map(is_system, self.items(body)[:1])):
            return super().with_advice(body, advice)
        return body | {"instructions": self.extended(body.get("instructions"), advice)}

    def answered_ids(self, item: Item) -> list[str]:
        is_text_result = item.get("type") in ("function_call_output", "custom_tool_call_output")
        return [str(item.get("call_id"))] if is_text_result else []

    def whole(self, body: Body, earlier: Iterable[tuple[Body, Body]]) -> Body:
        items, before = self.items(body), body.get("previous_response_id")
        if any(item.get("type") == "item_reference" for item in items):
            earlier = list(earlier)
            known = {item.get("id"): item for _, response in earlier for item in response["output"]}
            items = [known.get(i.get("id"), i) if i.get("type") == "item_reference" else i for i in items]
            body = self.with_items(body, items)
        for request, response in earlier if before else ():
            if response.get("id") == before:
                rest = {key: value for key, value in body.items() if key != "previous_response_id"}
                return self.with_items(rest, [*self.items(request), *response["output"], *items])
        return body

    def response(self, name: str, model: str, said: str, calls: list[Call], read: int, written: int) -> Body:
        output: list[Item] = []
        if said or not calls:
            content = [{"type": "output_text", "text": said, "annotations": []}]
            output.append({"type": "message", "id": f"msg_{name}", "role": "assistant", "content": content})
        for call in calls:
            named = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "name": call.name}
            output.append(named | {"arguments": as_tool_call(call).function.arguments})
        return {
            "id": f"resp_{name}",
            "object": "response",
            "created_at": 1,
            "model": model,
            "status": "completed",
            "output": [item | {"status": "completed"} for item in output],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def events(self, response: Body, options: Body) -> Iterator[str]:
        for number, (kind, fields) in enumerate(_events(response)):
            yield event(kind, sequence_number=number, **fields)


def _events(response: Body) -> Iterator[tuple[str, Body]]:
    begun: Body = response | {"status": "in_progress", "output": [], "usage": None}
    yield "response.created", {"response": begun}
    yield "response.in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        where = {"output_index": index, "item_id": item.get("id")}
        lists = [key for key in _PARTS if isinstance(item.get(key), list)]
        yield "response.output_item.added", {"output_index": index, "item": _empty(item) | {key: [] for key in lists}}
        yield from _pieces(item, where)
        for key in lists:
            for number, part in enumerate(item[key]):
                within = where | {f"{key}_index": number}
                yield f"{_PARTS[key]}.added", within | {"part": _empty(part)}
                yield from _pieces(part, within)
                yield f"{_PARTS[key]}.done", within | {"part": part}
        yield "response.output_item.done", {"output_index": index, "item": item}
    ending = "response.incomplete" if response.get("status") == "incomplete" else "response.completed"
    yield ending, {"response": response}


def _empty(whole: Item) -> Item:
    return whole | {_STREAMED[whole["type"]][0]: ""} if whole.get("type") in _STREAMED else whole


def _pieces(whole: Item, where: Body) -> Iterator[tuple[str, Body]]:
    if whole.get("type") in _STREAMED:
        key, name = _STREAMED[whole["type"]]
        beside: Body = {"logprobs": []} if whole["type"] == "output_text" else {}
        yield f"{name}.delta", where | beside | {"delta": whole.get(key, "")}
        yield f"{name}.done", where | beside | {field: whole[field] for field in (key, "name") if field in whole}
