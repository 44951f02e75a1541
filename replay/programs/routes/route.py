"""What the gateway must know of an API. Bodies stay as they came, so that fields which we do not know pass on."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from replay.records import Call

Body = dict[str, Any]
Item = dict[str, Any]
"""One entry of a request's history."""


class Route(ABC):
    history_key = "messages"
    result_key = "content"
    text_type = "text"
    """The type of a part that holds a user's text."""
    takes_seed = True
    stateful_keys: tuple[str, ...] = ()
    """The fields by which a request relies on what the server has kept."""

    def items(self, body: Body) -> list[Item]:
        history = body.get(self.history_key)
        if isinstance(history, str):
            return [{"role": "user", "content": history}]
        return history if isinstance(history, list) else []

    def with_items(self, body: Body, items: list[Item]) -> Body:
        return body | {self.history_key: items}

    def whole(self, body: Body, earlier: Iterable[tuple[Body, Body]]) -> Body:
        """With the history that it leaves to the server, from `earlier` requests and their responses, latest first."""
        return body

    def extended(self, content: Any, text: str) -> Any:
        """Content, which is text or a list of parts, with one more paragraph."""
        if not content:
            return text
        if not isinstance(content, list):
            return f"{content}\n\n{text}"
        last = content[-1]
        if isinstance(last, dict) and isinstance(last.get("text"), str):
            return [*content[:-1], last | {"text": f"{last['text']}\n\n{text}"}]
        return [*content, {"type": self.text_type, "text": text}]

    def with_advice(self, body: Body, advice: str) -> Body:
        """The advice ends the system prompt."""
        items = self.items(body)
        if items and is_system(items[0]):
            first = items[0] | {"content": self.extended(items[0].get("content"), advice)}
            return self.with_items(body, [first, *items[1:]])
        return self.with_items(body, [{"role": "system", "content": advice}, *items])

    def as_user(self, item: Item, text: str) -> list[Item]:
        """What stands for `item` when the user says `text` after it."""
        if item.get("role") == "user":
            return [item | {"content": self.extended(item.get("content"), text)}]
        return [item, {"role": "user", "content": text}]

    def in_result(self, item: Item, text: str) -> Item:
        """With `text` at the end of its last result."""
        return item | {self.result_key: self.extended(item.get(self.result_key), text)}

    @abstractmethod
    def answered_ids(self, item: Item) -> list[str]:
        """The calls whose results are in `item`."""

    @abstractmethod
    def response(self, name: str, model: str, said: str, calls: list[Call], read: int, written: int) -> Body:
        """A reply that no server wrote. `name` makes its ids, and `read` and `written` are its counts of tokens."""

    @abstractmethod
    def events(self, response: Body, options: Body) -> Iterator[str]:
        """A whole response as server-sent events. `options` are the request's `stream_options`."""


def is_system(item: Item) -> bool:
    return item.get("role") in ("system", "developer")


def event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
