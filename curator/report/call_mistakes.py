"""The mistakes of an agent that calls tools: those that its own calls show, and those that a pass shows."""

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import orjson

from curator.report import mistakes
from curator.report.mistakes import Mistake, code, generalised
from replay.actions.tool_calls import show_call
from replay.records import Call, Step, Tool, Trajectory

_READ_CHARS, _SHORT_RESULT, _SHOWN_CALLS = 20_000, 200, 3
_ERROR = re.compile(r"\W*error\b(?!\W+(null|none|false)\b)", re.IGNORECASE)
_REFUSAL = re.compile(
    r"\b(not (found|provided|valid|allowed|exist)|no such|invalid|must be|please provide)\b"
    r"|^\W*(unknown|missing|cannot|could not|failed to)\b",
    re.IGNORECASE,
)
_NOTHING = re.compile(r"""\s*(\[\s*\]|\{\s*"\w+":\s*\[\s*\]\s*\}|"?no [\w ]{1,40} found\b.{0,80})\s*""", re.IGNORECASE)
_ID = re.compile(r"(^|_)(id|ID)s?$|[a-z]I[dD]s?$")
_ADDRESS = re.compile(r"[^@\s]{1,64}@[^@\s]{1,200}")
_NAME = re.compile(r"[^\W\d_]+([ '-][^\W\d_]+)*")
NARROW = "Searches too narrowly, and finds nothing or too little:"


@dataclass(frozen=True, eq=False)
class Made:
    """A call, with its step."""

    step_id: int
    call: Call

    @cached_property
    def text(self) -> str:
        """The same, in whatever order its arguments were written."""
        return f"{self.call.name}{sorted(self.arguments.items()) or self.call.arguments}"

    @property
    def arguments(self) -> dict[str, object]:
        return dict(self.call.arguments) if isinstance(self.call.arguments, dict) else {}

    @property
    def result(self) -> str:
        return (self.call.result or "")[:_READ_CHARS]

    @cached_property
    def is_empty(self) -> bool:
        return len(self.result) <= _SHORT_RESULT and bool(_NOTHING.fullmatch(self.result))

    @cached_property
    def is_error(self) -> bool:
        """Many tools return their errors and do not raise them."""
        is_sentence = len(self.result) <= _SHORT_RESULT and not self.result.lstrip().startswith(("{", "["))
        refuses = is_sentence and not self.is_empty and _REFUSAL.search(self.result)
        return bool(self.call.failed or _ERROR.match(self.result[:_SHORT_RESULT]) or refuses)

    def shows(self, mistake: Mistake) -> Mistake:
        return replace(mistake, step_id=self.step_id, before=show_call(self.call), result=self.result)


def calls_of(steps: Sequence[Step]) -> list[Made]:
    """Without the errors and empty searches that a later call of the same tool made up for."""
    kept, worked = [], set()
    for made in reversed([Made(step_id, call) for step_id, step in enumerate(steps) for call in step.calls or ()]):
        if not (made.is_error or made.is_empty):
            worked.add(made.call.name)
        elif made.call.name in worked:
            continue
        kept.append(made)
    return kept[::-1]


def symptoms(opening: Trajectory, steps: Sequence[Step]) -> Iterator[Mistake]:
    """What looks wrong in the calls themselves, in their order. `steps` are a whole episode after `opening`."""
    offered = itertools.chain(opening.tools, *(step.tools or () for step in steps))
    calls, tools, seen = calls_of(steps), set(map(_tool_name, offered)), list(_read_before(opening, steps))
    if tools and steps and not calls:
        yield Mistake("Answers without calling a tool", step_id=0, before=steps[0].reply)
    for made in calls:
        name = made.call.name
        if made.call.failed and tools and name not in tools:
            yield made.shows(Mistake("Calls a tool that does not exist:", code(name)))
        elif isinstance(made.call.arguments, str):
            yield made.shows(Mistake("Writes arguments that cannot be read, for", code(name)))
        elif found := list(_unfounded(made, seen[: made.step_id + 1])):
            yield from map(made.shows, found)
        elif made.is_error:
            message = generalised(_message(made.result), [str(value) for value in made.arguments.values()])
            yield made.shows(Mistake(f"Gets the error “{message}” from", code(name)))
        elif made.is_empty and made.arguments:
            yield made.shows(Mistake(NARROW, code(name)))


def differences(ours: Sequence[Step], theirs: Sequence[Step], *, same_task: bool) -> Iterator[Mistake]:
    """From an episode that passed, the earliest first. That of another task has other values, so those do not count."""
    all_ours, all_theirs = calls_of(ours), calls_of(theirs)
    extra, lacking = _unmatched(all_ours, all_theirs), _unmatched(all_theirs, all_ours)
    waiting, found, missing = defaultdict[str, deque[Made]](deque), list[Mistake](), []
    for made in extra:
        waiting[made.call.name].append(made)
    for wanted in lacking:
        if not waiting[wanted.call.name]:
            missing.append(wanted)
            continue
        made = waiting[wanted.call.name].popleft()
        found += [_pair(mistake, made, wanted) for mistake in _in_arguments(made, wanted, same_task)]
    needless = sorted((made for left in waiting.values() for made in left), key=lambda made: made.step_id)
    if missing:
        found.append(_in_tools(missing[0], needless, all_ours, all_theirs))
    yield from sorted(found, key=lambda mistake: mistake.step_id or 0)
    # A further call may be a harmless look-up, so it comes after all else. The last is likeliest to change something.
    for made in needless[-1:]:
        yield made.shows(Mistake(f"Makes a needless call to {code(made.call.name)}"))
    if same_task and all_ours and not extra and not lacking:
        yield from _in_order_or_words(ours, theirs)


def instead(mistake: Mistake, ours: Sequence[Step], theirs: Sequence[Step]) -> str:
    """The calls that a pass makes in place of the mistaken one."""
    lacking = _unmatched(calls_of(theirs), calls_of(ours))[:_SHOWN_CALLS]
    same = (place for place, made in enumerate(lacking) if mistake.before.startswith(f"{made.call.name}("))
    return "\n".join(show_call(made.call) for made in lacking[: next(same, len(lacking)) + 1])


def _read_before(opening: Trajectory, steps: Sequence[Step]) -> Iterator[str]:
    """For each step, what the actor had newly been given to read."""
    texts = [opening.instruction, *(message.content for message in opening.messages)]
    for step in steps:
        rewritten = (message.content for message in step.saw or () if message.role != "assistant")
        yield " ".join([*texts, *rewritten]).casefold()
        texts = [step.output, *(message.content for message in step.followup)]


def _unfounded(made: Made, seen: Sequence[str]) -> Iterator[Mistake]:
    """Ids and addresses cannot be worked out. They must be read somewhere."""
    for name, given in made.arguments.items():
        where = code(f"{made.call.name}({name})")
        value = given[0] if isinstance(given, list) and given else given
        if isinstance(value, bool) or not isinstance(value, str | int) or not (text := str(value)[:300].strip()):
            continue
        is_id, is_address = bool(_ID.search(name)), bool(_ADDRESS.fullmatch(text))
        if not (is_id or is_address or name.lower().endswith("email") or (name == "recipient" and made.is_error)):
            continue
        was_seen = _occurs(text.casefold(), seen)
        if was_seen and _NAME.fullmatch(text) and (made.is_error or " " in text or not is_id):
            wanted = "an id" if is_id else "an email address"
            yield Mistake(f"Passes a name where {wanted} belongs, and does not look it up:", where)
        elif not was_seen and (is_id or is_address):
            yield Mistake(f"Makes up {'an email address' if is_address else 'an id'} that it has not seen:", where)


def _occurs(text: str, seen: Sequence[str]) -> bool:
    whole = re.compile(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])")
    # In JSON, a value may follow the letter of an escaped line break.
    return any(text in earlier and whole.search(earlier.replace("\\n", " ")) for earlier in seen)


def _in_arguments(made: Made, wanted: Made, same_task: bool) -> Iterator[Mistake]:
    ours, theirs, tool = made.arguments, wanted.arguments, made.call.name
    if len(made.result) > _SHORT_RESULT and made.result == wanted.result:
        return
    if same_task and _count(made.result) < _count(wanted.result) and not made.is_error:
        yield Mistake(NARROW, code(tool))
        return
    yield from (mistakes.missing_argument(name, tool) for name in theirs if name not in ours)
    if same_task:
        yield from (mistakes.wrong_argument(name, tool) for name in ours if theirs.get(name, ours[name]) != ours[name])
    yield from (mistakes.needless_argument(name, tool) for name in ours if name not in theirs)


def _in_tools(wanted: Made, needless: Sequence[Made], ours: Sequence[Made], theirs: Sequence[Made]) -> Mistake:
    name, used = wanted.call.name, {made.call.name for made in theirs}
    if any(made.call.name == name for made in ours):
        mistake = Mistake(f"Calls {code(name)} too few times")
    elif other := next((made for made in needless if made.call.name not in used), None):
        return _pair(mistakes.wrong_call(other.call.name, name), other, wanted)
    else:
        mistake = mistakes.missing_call(name)
    return replace(mistake, step_id=wanted.step_id, after=show_call(wanted.call))


def _in_order_or_words(ours: Sequence[Step], theirs: Sequence[Step]) -> Iterator[Mistake]:
    for made, wanted in zip(calls_of(ours), calls_of(theirs), strict=True):
        if made.text != wanted.text:
            yield _pair(Mistake(f"Calls {code(made.call.name)} before {code(wanted.call.name)}"), made, wanted)
            return
    if (said := ours[-1].reply) != (right := theirs[-1].reply):
        yield Mistake("Makes the right calls, but gives the wrong answer", "", len(ours) - 1, said, after=right)


def _pair(mistake: Mistake, made: Made, wanted: Made) -> Mistake:
    return replace(made.shows(mistake), after=show_call(wanted.call))


def _unmatched(calls: Sequence[Made], others: Sequence[Made]) -> list[Made]:
    left, found = Counter(made.text for made in others), []
    for made in calls:
        left[made.text] -= 1
        if left[made.text] < 0:
            found.append(made)
    return found


def _count(result: str) -> int:
    """How many things a result lists."""
    found = _parsed(result)
    parts = found.values() if isinstance(found, dict) and len(found) <= 2 else [found]
    return sum(len(part) for part in parts if isinstance(part, list))


def _message(result: str) -> str:
    """An error, out of the JSON that may be around it."""
    found = _parsed(result)
    while isinstance(found, dict) and found:
        found = found.get("message") or found.get("error") or next(iter(found.values()))
    return (found if isinstance(found, str) else result).strip().rpartition("\n")[2]


def _parsed(result: str) -> object:
    try:
        return orjson.loads(result)
    except orjson.JSONDecodeError:
        return None


def _tool_name(tool: Tool) -> object:
    function = tool.get("function", tool)
    return function.get("name") if isinstance(function, dict) else None
