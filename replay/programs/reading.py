"""Reads a program's requests into messages. Each repeats the one before, so only what is new is read."""

import itertools

from replay.importers.bodies import read_request
from replay.programs.routes.route import Body, Item, Route
from replay.records import Message, Tool


class RequestReader:
    def __init__(self) -> None:
        self._parts: list[tuple[Body, list[Message]]] = []
        self._offer: tuple[Body, list[Tool]] = {}, []

    def read(self, route: Route, body: Body) -> tuple[list[Message], list[Tool]]:
        items = route.items(body)
        # A part is one reply with all that answers it, so it can be read alone.
        replies = [n for n, item in enumerate(items) if _is_reply(item) and not (n and _is_reply(items[n - 1]))]
        bounds = itertools.pairwise([0, *replies, len(items)])
        parts = [{route.history_key: items[start:end]} for start, end in bounds]
        parts[0] |= _only(body, "system", "instructions")
        known = self._parts
        self._parts = [
            known[n] if n < len(known) and known[n][0] == part else (part, read_request(part).messages)
            for n, part in enumerate(parts)
        ]
        if (offer := _only(body, "tools", "functions")) != self._offer[0]:
            self._offer = offer, read_request(offer).tools
        return [message for _, messages in self._parts for message in messages], self._offer[1]


def _is_reply(item: Item) -> bool:
    return item.get("role") == "assistant" or str(item.get("type")).endswith(("reasoning", "_call"))


def _only(body: Body, *keys: str) -> Body:
    return {key: body[key] for key in keys if key in body}
