"""What went wrong in one episode, in words that other episodes can share."""

import re
from collections.abc import Collection
from dataclasses import dataclass

_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*"|\S+@\S+|\b\w*\d(?:[\w.:-]*\w)?""")
_NAME_CHARS = 120


@dataclass(frozen=True)
class Mistake:
    """A kind's name is the `lead`, and then the commonest `detail`s of its failures. Words in backticks are code."""

    lead: str
    detail: str = ""
    step_id: int | None = None
    before: str = ""
    """What the actor did there."""
    result: str = ""
    """What came back, if that shows the mistake."""
    after: str = ""
    """What an episode that passed did in its place."""
    pattern: str = ""
    """What else the mistakes of one kind must share, if the lead is not enough."""

    @property
    def key(self) -> tuple[str, str]:
        return self.lead, self.pattern


def wrong_call(ours: str, theirs: str) -> Mistake:
    return Mistake("Calls the wrong tool:", f"{code(ours)} in place of {code(theirs)}")


def missing_call(name: str) -> Mistake:
    return Mistake(f"Never calls {code(name)}")


def wrong_argument(name: str, function: str) -> Mistake:
    return Mistake(f"Passes the wrong {code(name)} to", code(function))


def missing_argument(name: str, function: str) -> Mistake:
    return Mistake(f"Does not pass {code(name)} to", code(function))


def needless_argument(name: str, function: str) -> Mistake:
    return Mistake(f"Passes a needless {code(name)} to", code(function))


def code(text: str) -> str:
    return f"`{one_line(text.replace('`', ''))}`"


def one_line(text: str) -> str:
    text = " ".join(text[: 10 * _NAME_CHARS].split())
    return text if len(text) <= _NAME_CHARS else text[:_NAME_CHARS] + "…"


def generalised(message: str, values: Collection[str] = ()) -> str:
    """Without the names and numbers that are particular to one episode. `values` are known to be such."""
    message = message[: 4 * _NAME_CHARS]
    for value in sorted((value for value in values if value and value in message), key=lambda v: (-len(v), v)):
        message = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "…", message)
    return one_line(re.sub(r"…(?:[\s,]*…)+", "…", _PARTICULARS.sub("…", message)))
