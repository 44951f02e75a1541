"""The mistakes of an agent that writes code or commands: how its lines differ from those of a pass."""

import builtins
import itertools
import keyword
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from curator.report import mistakes
from curator.report.mistakes import Mistake, code
from replay.records import Step

_TOKEN = re.compile(r"""\b[fr]"[^"]*"|\b[fr]'[^']*'|"[^"]*"|'[^']*'|\w+|[<>=!]+|\S""")
_FUNCTION, _KEYWORD = re.compile(r"(\.?)\b(\w+)\("), re.compile(r"[(,]\s*(\w+)=(?!=)")
_VARIABLE = re.compile(r"(?:^|\bfor |\bas |\blambda )(\w+)(?= ?=(?!=)| in |:)")
_LANGUAGE = {*keyword.kwlist, *dir(builtins), *(f".{name}" for own in (str, list, dict, set) for name in dir(own))}
_MOST_LINES, _LINE_CHARS, _MOST_PAIRED, _SMALL_EDIT = 400, 300, 12, 5
_PAIRED, _ALIKE = 0.4, 0.7
"""How alike two lines must be to stand for each other, and two episodes for one line to be what sets them apart."""


@dataclass(frozen=True)
class Line:
    step_id: int
    text: str
    tokens: tuple[str, ...]

    @property
    def tools(self) -> list[str]:
        """What it calls, but for the language's own functions."""
        return [name for dot, name in _FUNCTION.findall(self.text) if dot + name not in _LANGUAGE]


def differences(
    ours: Sequence[Step], theirs: Sequence[Step], values: tuple[Collection[str], Collection[str]] = ((), ())
) -> Iterator[Mistake]:
    """From an episode that passed, the earliest first. `values` are the words in which their two tasks differ."""
    mine, passing = lines_of(ours, values[0]), lines_of(theirs, values[1])
    mine, passing = _renamed(mine, passing), _renamed(passing, mine)
    known, wanted = ({token for line in lines for token in line.tokens} for lines in (mine, passing))
    pairs = list(_aligned(mine, passing))
    alike = sum(all(pair) for pair in pairs) >= _ALIKE * len(pairs)
    for line, right in pairs:
        mistake = _in_line(line, right, known, wanted) if line and right else None
        if not mistake and right and (line is None or line.tokens != right.tokens):
            mistake = _unused(right, known) or (Mistake("Leaves out a step") if alike and not line else None)
        if not mistake and line and right and alike and (own := _own_functions(line, wanted)):
            mistake = Mistake(f"Uses {code(own[-1])}, which a pass does not")
        if not mistake and line and not right and (tools := [name for name in line.tools if name not in wanted]):
            mistake = Mistake(f"Makes a needless call to {code(tools[0])}")
        if mistake and (place := line or right):
            before, after = (own.text if own else "" for own in (line, right))
            yield replace(mistake, step_id=place.step_id, before=before, after=after)


def lines_of(steps: Sequence[Step], values: Collection[str] = ()) -> list[Line]:
    """Comments, and lines that only print, change nothing."""
    texts = ((step_id, text.strip()) for step_id, step in enumerate(steps) for text in step.code.splitlines())
    lines = (
        Line(step_id, text[:_LINE_CHARS], tokens_of(text[:_LINE_CHARS], values)) for step_id, text in texts if text
    )
    kept = (line for line in lines if not line.text.startswith("#") and (line.tokens[0] != "print" or line.tools))
    return list(itertools.islice(kept, _MOST_LINES))


def tokens_of(text: str, values: Collection[str] = ()) -> tuple[str, ...]:
    tokens = (token.replace("'", '"') for token in _TOKEN.findall(text))
    return tuple("…" if token.strip('"') in values else token for token in tokens)


def _renamed(lines: Sequence[Line], others: Sequence[Line]) -> list[Line]:
    """What an episode calls its variables is no mistake, so those that the other lacks all get one name."""
    own = {name for line in lines for name in _VARIABLE.findall(line.text)}
    own -= {token for line in others for token in line.tokens}
    return [replace(line, tokens=tuple("…" if token in own else token for token in line.tokens)) for line in lines]


def _aligned(ours: Sequence[Line], theirs: Sequence[Line]) -> Iterator[tuple[Line | None, Line | None]]:
    """Each line with the one that stands for it in the other episode, if there is one."""
    matcher = SequenceMatcher(None, [line.tokens for line in ours], [line.tokens for line in theirs])
    for tag, start, end, their_start, their_end in matcher.get_opcodes():
        mine, passing = ours[start:end], theirs[their_start:their_end]
        yield from zip(mine, passing, strict=True) if tag == "equal" else _paired(mine, passing)


def _paired(ours: Sequence[Line], theirs: Sequence[Line]) -> Iterator[tuple[Line | None, Line | None]]:
    likeness = {
        (a, b): _likeness(line, right)
        for a, line in enumerate(ours[:_MOST_PAIRED])
        for b, right in enumerate(theirs[:_MOST_PAIRED])
    }
    partners: dict[int, int] = {}
    for a, b in sorted(likeness, key=lambda pair: -likeness[pair]):
        if likeness[a, b] >= _PAIRED and b not in partners and a not in partners.values():
            partners[b] = a
    yield from ((ours[partners[b]] if b in partners else None, right) for b, right in enumerate(theirs))
    yield from ((line, None) for a, line in enumerate(ours) if a not in partners.values())


def _likeness(line: Line, right: Line) -> float:
    """Two lines that call the same tools stand for each other, however much else differs."""
    same_tools = bool(line.tools) and line.tools == right.tools
    return SequenceMatcher(None, line.tokens, right.tokens, autojunk=False).ratio() + same_tools


def _in_line(line: Line, right: Line, known: Collection[str], wanted: Collection[str]) -> Mistake | None:
    """`known` are all the tokens of the failure, and `wanted` those of the pass."""
    needless = [name for name in line.tools if name not in wanted]
    missing = [name for name in right.tools if name not in known]
    if needless and missing:
        return mistakes.wrong_call(needless[0], missing[0])
    start, ours, theirs = _differing(line.tokens, right.tokens)
    if not (ours or theirs) or max(len(ours), len(theirs)) > _SMALL_EDIT:
        return None
    if line.tools and line.tools == right.tools and (found := _in_arguments(line, right, start)):
        return found
    before, after = _written(ours), _written(theirs)
    # Such as `>` for `>=`, and `<` for `<=`: one slip.
    slip = _differing(before, after)[1:] if not any(map(str.isalnum, before + after)) else (before, after)
    pattern = " ".join(sorted(re.sub(r"\d+", "0", "".join(side)) for side in slip))
    if before and after:
        return Mistake("Writes", f"{code(before)} in place of {code(after)}", pattern=pattern)
    return Mistake("Leaves out" if after else "Writes a needless", code(before or after), pattern=pattern)


def _in_arguments(line: Line, right: Line, start: int) -> Mistake | None:
    ours, theirs, tool = _KEYWORD.findall(line.text), _KEYWORD.findall(right.text), line.tools[0]
    if missing := [name for name in theirs if name not in ours]:
        return mistakes.missing_argument(missing[0], tool)
    if needless := [name for name in ours if name not in theirs]:
        return mistakes.needless_argument(needless[0], tool)
    if start > 1 and line.tokens[start - 1] == "=" and line.tokens[start - 2] in ours:
        return mistakes.wrong_argument(line.tokens[start - 2], tool)
    return None


def _unused(right: Line, known: Collection[str]) -> Mistake | None:
    """What a line of the pass calls or passes, and the failure nowhere does."""
    if tools := [name for name in right.tools if name not in known]:
        return mistakes.missing_call(tools[0])
    if right.tools and (names := [name for name in _KEYWORD.findall(right.text) if name not in known]):
        return mistakes.missing_argument(names[0], right.tools[0])
    own = _own_functions(right, known)
    return Mistake(f"Never uses {code(own[-1])}") if own else None


def _own_functions(line: Line, others: Collection[str]) -> list[str]:
    """Such as `sum`, if the other episode never has it."""
    return [name for dot, name in _FUNCTION.findall(line.text) if not dot and name not in others]


def _differing(ours: Sequence[str], theirs: Sequence[str]) -> tuple[int, Sequence[str], Sequence[str]]:
    """Where they first differ, and each without the beginning and the end that both have."""
    start = len(os.path.commonprefix([list(ours), list(theirs)]))
    end = len(os.path.commonprefix([list(ours[start:])[::-1], list(theirs[start:])[::-1]]))
    return start, ours[start : len(ours) - end], theirs[start : len(theirs) - end]


def _written(tokens: Sequence[str]) -> str:
    return re.sub(r"(?<=[(\[.:]) | (?=[()\[\].,:])", "", " ".join(tokens))
