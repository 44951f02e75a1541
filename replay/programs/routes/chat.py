"""OpenAI's /chat/completions."""

import json
from collections.abc import Iterator

from replay.actions.tool_calls import as_tool_call
from replay.programs.routes.route import Body, Item, Route
from replay.records import Call


class Chat(Route):
    def answered_ids(self, item: Item) -> list[str]:
        return [str(item.get("tool_call_id"))] if item.get("role") == "tool" else []

    def response(self, name: str, model: str, said: str, calls: list[Call], read: int, written: int) -> Body:
        message: Body = {"role": "assistant", "content": said or (None if calls else "")}
        if calls:
            message["tool_calls"] = [as_tool_call(call).model_dump() for call in calls]
        return {
            "id": f"chatcmpl-{name}",
            "object": "chat.completion",
            "created": 1,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def events(self, response: Body, options: Body) -> Iterator[str]:
        common = {key: value for key, value in response.items() if key != "usage"}

        def chunk(**fields: object) -> str:
            return f"data: {json.dumps(common | {'object': 'chat.completion.chunk'} | fields)}\n\n"

        for index, choice in enumerate(response["choices"]):
            delta: Body = {"role": "assistant"} | (choice.get("message") or {})
            if delta.get("tool_calls"):
                delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(delta["tool_calls"])]
            rest = {key: value for key, value in choice.items() if key != "message"} | {"index": index}
            yield chunk(choices=[rest | {"delta": delta, "finish_reason": None}])
            yield chunk(choices=[{"index": index, "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}])
        if options.get("include_usage"):
            yield chunk(choices=[], usage=response.get("usage"))
        yield "data: [DONE]\n\n"
