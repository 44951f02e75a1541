"""Anthropic's /messages."""

import json
from collections.abc import Iterable, Iterator

from replay.programs.routes.route import Body, Item, Route, event
from replay.records import Call


class Messages(Route):
    takes_seed = False
    stateful_keys = ("thread",)

    def whole(self, body: Body, earlier: Iterable[tuple[Body, Body]]) -> Body:
        """The client's tool runner sends only a thread's new messages, without its system prompt and its tools."""
        thread, rest = body.get("thread"), {key: value for key, value in body.items() if key != "thread"}
        if not isinstance(thread, dict) or thread.get("type") == "create":
            return rest
        for request, response in earlier:
            if response.get("id") == thread.get("previous_message_id"):
                history = [*self.items(request), {"role": "assistant", "content": response["content"]}]
                kept = {key: request[key] for key in ("system", "tools") if key in request}
                return self.with_items(kept | rest, [*history, *self.items(body)])
        return body

    def with_advice(self, body: Body, advice: str) -> Body:
        return body | {"system": self.extended(body.get("system"), advice)}

    def answered_ids(self, item: Item) -> list[str]:
        return [str(item["content"][place].get("tool_use_id")) for place in _results(item)]

    def in_result(self, item: Item, text: str) -> Item:
        blocks, last = list(item["content"]), _results(item)[-1]
        blocks[last] = blocks[last] | {"content": self.extended(blocks[last].get("content"), text)}
        return item | {"content": blocks}

    def response(self, name: str, model: str, said: str, calls: list[Call], read: int, written: int) -> Body:
        blocks: list[Item] = [{"type": "text", "text": said}] if said or not calls else []
        for call in calls:
            # This API has no way to give arguments that are not an object.
            arguments = {"malformed": call.arguments} if isinstance(call.arguments, str) else call.arguments
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        return {
            "id": f"msg_{name}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": blocks,
            "stop_reason": "tool_use" if calls else "end_turn",
            "stop_sequence": None,
            "usage": {"input_tokens": read, "output_tokens": written},
        }

    def events(self, response: Body, options: Body) -> Iterator[str]:
        usage = {"input_tokens": 0, "output_tokens": 0} | (response.get("usage") or {})
        ending = {key: value for key, value in response.items() if key.startswith("stop_")}
        begun = {"content": [], "usage": usage | {"output_tokens": 0}} | dict.fromkeys(ending)
        yield event("message_start", message=response | begun)
        for index, block in enumerate(response["content"]):
            empty, deltas = _in_pieces(block)
            yield event("content_block_start", index=index, content_block=block | empty)
            for delta in deltas:
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        yield event("message_delta", delta=ending, usage={"output_tokens": usage["output_tokens"]})
        yield event("message_stop")


def _results(item: Item) -> list[int]:
    blocks = item["content"] if isinstance(item.get("content"), list) else []
    return [place for place, b in enumerate(blocks) if isinstance(b, dict) and b.get("type") == "tool_result"]


def _in_pieces(block: Item) -> tuple[Item, list[Item]]:
    """The fields that a block starts without, and the deltas that bring them."""
    if block.get("type") == "text":
        return {"text": ""}, [{"type": "text_delta", "text": block.get("text", "")}]
    if block.get("type") == "thinking":
        keys = ("thinking", "signature")
        return dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block.get(key, "")} for key in keys]
    if "input" in block:
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    return {}, []
