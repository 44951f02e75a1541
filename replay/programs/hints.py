"""A program's own history never holds the hint. So it is put back, at the same place, into each later request."""

from typing import Any

from replay.actions.conversation import GUIDANCE
from replay.programs.routes.route import Body, Item, Route, is_system
from replay.records import HintPlace
from replay.worlds.fresh_values import blurred


class HintKeeper:
    """The hint belongs to one conversation, which may pass from agent to agent. Sub-agents beside it get none."""

    def __init__(self, hint: str, place: HintPlace, *, parallel: bool) -> None:
        """`parallel` is whether the program is known to hold several conversations at once."""
        self._text, self._place, self.parallel = GUIDANCE + hint, place, parallel
        self._anchor: tuple[int, object] | None = None
        """The message that the hint follows: its place after the system prompt, and what tells it from others."""
        self._calls: set[str] = set()
        """Those of the first reply to the hint. They mark its place if the program drops the anchor."""
        self._hinted: dict[int, object] = {}
        """The steps that had the hint, each with its system prompt."""
        self._awaits_results = False
        self._seems_lost: int | None = None
        self._lost: int | None = None

    @property
    def lost_at(self) -> int | None:
        """The first step that went on without the hint, because the program had removed its place."""
        return self._seems_lost if self._lost is None else self._lost

    def put(self, route: Route, body: Body, step_id: int, parent: int | None) -> Body:
        """`parent` is the step whose conversation this request continues."""
        items = route.items(body)
        spoken = [n for n, item in enumerate(items) if not is_system(item)]
        system = _gist([body.get("system"), body.get("instructions"), *filter(is_system, items)])
        if self._anchor is None:
            heard = [n for n in spoken if items[n].get("role") != "assistant"]
            if not heard:
                items, spoken, heard = [*items, {"role": "user", "content": ""}], [*spoken, len(items)], [len(items)]
            self._anchor = spoken.index(heard[-1]), _mark(route, items[heard[-1]])
            at: int | None = heard[-1]
        elif parent in self._hinted:
            if (at := self._find(route, items, spoken, continues=True)) is None and self._lost is None:
                self._lost = step_id
        elif parent is None and self._takes_over(step_id, system):
            if (at := self._find(route, items, spoken, continues=False)) is None:
                self._seems_lost = step_id  # Unless this is a sub-agent, after which the conversation goes on.
        else:
            at = None
        if at is None:
            return body
        self._hinted[step_id], self._seems_lost = system, None
        within = self._place == "result" and route.answered_ids(items[at])
        hinted = [route.in_result(items[at], self._text)] if within else route.as_user(items[at], self._text)
        return route.with_items(body, [*items[:at], *hinted, *items[at + 1 :]])

    def note_reply(self, call_ids: list[str]) -> None:
        self._awaits_results = bool(call_ids)
        if len(self._hinted) == 1 and not self._calls:
            self._calls = set(call_ids)

    def _takes_over(self, step_id: int, system: object) -> bool:
        """For a request without the last reply: a handoff that filters the history, a summary, or a second try."""
        if self.parallel or step_id - 1 not in self._hinted:
            return False
        return self._awaits_results or system == self._hinted[step_id - 1]

    def _find(self, route: Route, items: list[Item], spoken: list[int], *, continues: bool) -> int | None:
        """A conversation that `continues` may write the message anew for each request, with the time in it."""
        assert self._anchor
        place, mark = self._anchor
        there = _mark(route, items[spoken[place]]) if place < len(spoken) else None
        if there == mark or (continues and isinstance(there, tuple) and blurred(there) == blurred(mark)):
            return spoken[place]
        after = next((n for n in spoken if self._calls.intersection(route.answered_ids(items[n]))), len(items))
        found = [n for n in spoken if n < after and _mark(route, items[n]) == mark]
        return found[-1] if found else None


def _mark(route: Route, item: Item) -> object:
    """A program may shorten an old result, which is still the same place."""
    return route.answered_ids(item) or (item.get("role") or item.get("type"), _gist(item.get("content")))


def _gist(content: Any) -> str:
    """The text alone. Programs move marks for the cache, and change text into parts to hold them."""
    if isinstance(content, list):
        return "".join(map(_gist, content))
    if isinstance(content, dict):
        return _gist(content.get("text") or content.get("content"))
    return content if isinstance(content, str) else ""
