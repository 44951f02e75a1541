"""Ids, times and temporary paths that are new each time that the same steps run, mapped from old to new.

Masking them would not do: a recorded reply uses the old id, and the world only knows the new one.
"""

import json
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any, TypeVar

T = TypeVar("T")

_WEEKDAY = r"(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:uary|ruary|ch|il|e|y|ust|tember|ober|ember)?"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATE = (
    rf"(?:{_WEEKDAY},? )?"
    rf"(?:\d{{4}}[-/]\d\d[-/]\d\d|\d\d?[/.]\d\d?[/.]\d{{4}}|(?:{_MONTH}  ?{_DAY}|{_DAY} {_MONTH})(?:,? \d{{4}})?)"
    rf"(?:,? {_WEEKDAY}| \({_WEEKDAY}\))?"
)
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d{3,9})?)?(?: ?[AaPp][Mm])?(?:Z|[+-]\d\d:?\d\d)?"
# Such as 20240131_235959, or the seconds or their thousandths since 1970.
_STAMP = r"20\d{6}[T_-]\d{6}Z?|(?:1[6-9]|20)\d{8}(?:\.\d+|(?:\d{3}){0,3})"
_TIME = rf"{_DATE}(?:(?:T|,? | at ){_CLOCK}(?: [A-Z]{{3,4}})?(?: \d{{4}})?)?|{_CLOCK}|{_STAMP}"
_UUID = r"[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}"
_ID = r"tmp[a-z0-9_]{8}|(?:0x)?[0-9A-Fa-f]{8,}|[0-9A-Za-z]{14,}"
# Such as a nanoid, or one from `secrets.token_urlsafe`. A name with a time or another id in it is none.
_URL_SAFE_ID = (
    r"(?<![_-])(?=(?:[\w-]{21,22}|[\w-]{43})(?![\w-]))(?=[\w-]*[A-Z])(?=[\w-]*[a-z])"
    r"(?![A-Za-z]+[_-](?:[0-9a-z]{14}|[0-9A-Z]{14}))"
    r"(?![\w-]*(?:\d{4}-\d\d|[0-9a-f]{8}|[0-9A-F]{8}|tmp[a-z0-9_]{8}))[0-9A-Za-z_-]+"
)
# A value may follow an escaped line break, as in JSON text. The digits after a decimal point are none.
_START = r"(?:(?<=\\[nrt])|(?<![0-9A-Za-z])(?!(?<=\d\.)\d|(?<=\\)[nrt]))"
_VALUE = rf"{_START}(?:{_UUID}|{_TIME}|{_URL_SAFE_ID}|{_ID})(?![0-9A-Za-z])"
_TEMPORARY = "|".join(map(re.escape, [tempfile.gettempdir(), "/tmp", "/var/tmp", "/var/folders", "/dev/shm"]))
_VALUES = re.compile(f"({_VALUE})")
_PATHS_AND_VALUES = re.compile(rf"((?:{_TEMPORARY})(?:/[\w.-]*\w)+|{_VALUE})")
_ON_A_QUARTER = re.compile(r"(?<![\d:])\d\d?:(?:00|15|30|45)(?::00(?:\.0+)?)?(?![\d:]|[.,]\d)")
_EXCERPT = 60


@dataclass(frozen=True)
class Difference:
    """The text around the first place at which two values differ in more than fresh values."""

    recorded: str
    now: str


@dataclass
class FreshValues:
    """What one rerun has learned. It is true once any value has come out new, and the rerun has then drifted.

    Example:
        After `fresh.match("ticket 5f3a9c1e", "ticket 07be44d2")`, `fresh.renew({"id": "5f3a9c1e"})` gives
        `{"id": "07be44d2"}`, and `fresh.restore("closed 07be44d2")` gives "closed 5f3a9c1e".
    """

    year: int = field(default_factory=lambda: time.gmtime().tm_year)
    _new: dict[str, str] = field(default_factory=dict)
    _old: dict[str, str] = field(default_factory=dict)
    _drifted: bool = False

    def __bool__(self) -> bool:
        return self._drifted

    def copy(self) -> "FreshValues":
        return replace(self, _new=dict(self._new), _old=dict(self._old))

    def match(self, recorded: Any, now: Any) -> Difference | None:
        """None if two texts, or two JSON values, differ only in fresh values. Only then are those learned."""
        difference = self._match(_text(recorded), _text(now))
        if difference and not isinstance(recorded, str):
            return self._match(_text(recorded, sort_keys=True), _text(now, sort_keys=True)) and difference
        return difference

    def renew(self, value: T) -> T:
        """A text or a JSON value, with each recorded value replaced by the one that stands for it now."""
        return _replaced(value, self._new) if self else value

    def restore(self, value: T) -> T:
        """The reverse of `renew`. With it, a model reads the same prefix in every rerun."""
        return _replaced(value, self._old) if self else value

    def _match(self, recorded: str, now: str) -> Difference | None:
        new: dict[str, str] = {}
        old: dict[str, str] = {}
        place = now_place = 0
        for was, is_now, kind in _aligned(recorded, now, _PATHS_AND_VALUES):
            if kind == "text" and was != is_now:
                same = len(commonprefix([was, is_now]))
                return Difference(_around(recorded, place + same), _around(now, now_place + same))
            if kind != "text":
                is_time = _both(_TIME, was, is_now)
                fresh = was == is_now or (self._is_clock(was, is_now) if is_time else _is_random(was, is_now, kind))
                # A clock may read the same twice in one run and not in the other. An id may not.
                if not fresh or not (is_time or self._is_one_to_one(was, is_now, new, old)):
                    return Difference(_around(recorded, place), _around(now, now_place))
                new[was], old[is_now] = is_now, was
            place += len(was)
            now_place += len(is_now)
        self._new |= new
        self._old |= old
        self._drifted |= recorded != now
        return None

    def _is_one_to_one(self, was: str, now: str, new: dict[str, str], old: dict[str, str]) -> bool:
        """An id that both runs have is not fresh. So fixed ids that come in another order are a real difference."""
        became, stood_for = new.get(was, self._new.get(was)), old.get(now, self._old.get(now))
        if became or stood_for:
            return became == now and stood_for == was
        return not (now in new or now in self._new or was in old or was in self._old)

    def _is_clock(self, was: str, now: str) -> bool:
        """A meeting that moves from 10:00 to 14:30 is a real difference, and so is a date that is years away."""
        if re.fullmatch(_STAMP, now) or any(":" in _without_quarters(value) for value in (was, now)):
            return True
        if re.findall(_CLOCK, was) != re.findall(_CLOCK, now):
            return False
        return any(abs(int(year) - self.year) <= 1 for year in re.findall(r"\d{4}", now))


def blurred(value: Any) -> str:
    """As text, without anything that may be fresh. It is a key by which to find the record to match against."""
    return _PATHS_AND_VALUES.sub("\0", _text(value, sort_keys=True))


def _aligned(recorded: str, now: str, shapes: re.Pattern[str]) -> Iterator[tuple[str, str, str]]:
    """Both texts, part by part. A part's kind is "text", "value", or "name" for a name in a temporary path."""
    parts, now_parts = shapes.split(recorded), shapes.split(now)
    shared = min(len(parts), len(now_parts)) - 1
    for number, (was, is_now) in enumerate(zip(parts[:shared], now_parts[:shared], strict=True)):
        if number % 2 == 0:
            yield was, is_now, "text"
        elif not was.startswith("/"):
            yield was, is_now, "value"
        elif was.count("/") != is_now.count("/"):
            yield was, is_now, "text"
        else:
            for name, now_name in zip(re.split("(/)", was), re.split("(/)", is_now), strict=True):
                if _VALUES.sub("", name) == _VALUES.sub("", now_name):
                    yield from _aligned(name, now_name, _VALUES)
                else:
                    yield name, now_name, "name"
    yield "".join(parts[shared:]), "".join(now_parts[shared:]), "text"


def _is_random(was: str, now: str, kind: str) -> bool:
    """A counter, an amount or another word is a real difference."""
    if _both(_UUID, was, now):
        return True
    if len(was) != len(now):
        return False
    changed = "".join(one + other for one, other in zip(was, now, strict=True) if one != other)
    mixed = any(map(str.isdigit, changed)) and any(map(str.isalpha, changed))
    if kind == "name" or _both("tmp.{8}", was, now):
        return len(changed) >= 2 * 4 and (mixed or was[:3] == now[:3])
    return mixed and len(changed) >= 2 * len(was) / 3


def _both(shape: str, was: str, now: str) -> bool:
    return bool(re.fullmatch(shape, was) and re.fullmatch(shape, now))


def _without_quarters(value: str) -> str:
    return _ON_A_QUARTER.sub("", re.sub(r"[+-]\d\d:\d\d", "", value))


def _replaced(value: Any, by: Mapping[str, str]) -> Any:
    def one(found: re.Match[str]) -> str:
        if not found[0].startswith("/"):
            return by.get(found[0], found[0])
        return "/".join(by.get(name) or _VALUES.sub(one, name) for name in found[0].split("/"))

    if isinstance(value, str):
        return _PATHS_AND_VALUES.sub(one, value)
    if isinstance(value, Mapping):
        return {_replaced(key, by): _replaced(inner, by) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(inner, by) for inner in value]
    if isinstance(value, int | float) and re.fullmatch(r"[1-9]\d*(\.\d+)?", by.get(str(value), "")):
        return json.loads(by[str(value)])
    return value


def _text(value: Any, *, sort_keys: bool = False) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys, default=str)
    except TypeError:  # A Python literal may have tuples for keys, or keys that have no order.
        return repr(value)


def _around(text: str, place: int) -> str:
    return text[max(place - _EXCERPT, 0) : place + 2 * _EXCERPT]
