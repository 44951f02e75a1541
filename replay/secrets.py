"""Keeps keys and tokens out of text. It imports only the standard library, since a world's worker runs it too."""

import html
import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

if TYPE_CHECKING:
    from pydantic import BaseModel

M = TypeVar("M", bound="BaseModel")
MASK = "[secret]"
SHORTEST = 12
_NAMED = "CANOPY_CURATOR_SECRETS"
"""More variables to mask, by name and with commas between. In the environment, it reaches workers too."""
_SECRET_WORD = re.compile(
    r"(?!monkey|turkey|hotkey)[a-z]*keys?|[a-z]*(token|secret|password|passwd|passphrase|credential)s?"
    r"|pass|pwd|pat|auth|authorization|bearer|jwt|creds|cookie"
)
_ABOUT_A_SECRET = re.compile(
    r".*_(file|path|dir|folder|sock|url|uri|endpoint|host|name|user|username|env|type|mode|method|provider)"
    r"|pwd|git_config_key|(.*_)?cache_key"
)
_SURELY_SECRET = re.compile("api.?key|authorization|password|secret", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://(?:[^/\s:@]*:([^/\s]+)|(\w{20,}))@")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=([^&,;\s]+)")
_COMMON_START = re.compile(r"eyJ|http|-----|[\[{]")
"""All JSON web tokens begin alike, AppWorld's too, and so do URLs, PEM files and JSON documents."""
_RECORD_NAMES = {"id", "task_id", "trajectory_id", "scenario", "actor", "system", "identity"}
_given: set[str] = set()


def looks_secret(name: str) -> bool:
    """True of `HF_TOKEN` and `apiKey`, and not of `TOKENIZERS_PARALLELISM` or `SSH_KEY_FILE`."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return any(map(_SECRET_WORD.fullmatch, words)) and not _ABOUT_A_SECRET.fullmatch("_".join(words))


def guard_variable(name: str) -> str:
    """From now on this variable's value is masked, whatever its name looks like."""
    named = os.environ.get(_NAMED, "")
    if name in os.environ and not looks_secret(name) and name not in named.split(","):
        os.environ[_NAMED] = f"{named},{name}"
    return name


def without_secrets(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a request, less those that hold a key. From now on this process masks what was left out."""
    kept = {}
    for name, value in fields.items():
        if isinstance(value, dict) and value:
            if inner := without_secrets(value):
                kept[name] = inner
        elif _is_key(name, value):
            _given.update(_parts(value))
        elif isinstance(value, str) and (inside := set(_inside(value))):
            _given.update(inside)
        elif mask_within(value) == value:
            kept[name] = value
    return kept


def _is_key(name: str, value: object) -> bool:
    """A `stop_token` is none."""
    if not (value and isinstance(value, str) and looks_secret(name)):
        return False
    return bool(_SURELY_SECRET.search(name)) or (len(value) >= SHORTEST and not value.startswith("<"))


def mask(text: str) -> str:
    """Replaces each secret, also if it is escaped, or cut so that 12 characters or more of either end are left."""
    return _masked(text, _spellings()) if len(text) >= SHORTEST else text


def mask_within(value: Any) -> Any:
    """Masks all the text in a JSON value."""
    spellings = _spellings()

    def hide(part: Any) -> Any:
        if isinstance(part, dict):
            return {hide(key): hide(inner) for key, inner in part.items()}
        if isinstance(part, list | tuple):
            return [*map(hide, part)]
        return _masked(part, spellings) if isinstance(part, str) else part

    return hide(value) if spellings else value


def masked(record: M, line: str | None = None) -> M:
    """With no secret in its text. The names by which records find each other stay. `line` is its JSON, if at hand."""
    line = line or record.model_dump_json()
    if mask(line) == line:
        return record
    fields = record.model_dump(mode="json")
    return record.model_validate(mask_within(fields) | {name: fields[name] for name in _RECORD_NAMES & fields.keys()})


def _masked(text: str, spellings: tuple[str, ...]) -> str:
    pieces: list[str] = []
    done = 0
    for start, end in sorted(span for spelling in spellings for span in _spans(text, spelling)):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _spans(text: str, secret: str) -> Iterator[tuple[int, int]]:
    for start in _places(text, secret if _COMMON_START.match(secret) else secret[:SHORTEST]):
        yield start, start + len(os.path.commonprefix([text[start : start + len(secret)], secret]))
    for start in _places(text, secret[-SHORTEST:]):
        end = start + SHORTEST
        yield end - len(os.path.commonprefix([text[max(end - len(secret), 0) : end][::-1], secret[::-1]])), end


def _places(text: str, part: str) -> Iterator[int]:
    place = -1
    while (place := text.find(part, place + 1)) >= 0:
        yield place


def _spellings() -> tuple[str, ...]:
    # This runs for each text, and `os.environ.items()` would decode every variable.
    return _spellings_in(tuple(os.environ._data.items()), frozenset(_given))  # type: ignore[attr-defined]


@lru_cache(maxsize=1)
def _spellings_in(encoded: tuple[tuple[bytes, bytes], ...], given: frozenset[str]) -> tuple[str, ...]:
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in encoded}
    named = environment.get(_NAMED, "").split(",")
    values = set(given)
    for name, value in environment.items():
        is_path = value.startswith(("/", "~", ".")) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
        if (name in named or looks_secret(name)) and name != _NAMED and not is_path:
            values |= _parts(value)
        values.update(_inside(value))
    return tuple({form for value in values if len(value) >= SHORTEST for form in _escaped(value)})


def _parts(value: str) -> set[str]:
    """A value may be a list of keys, or a key after "Bearer"."""
    return {value.strip(), *re.split(r"[\s,;]+", value)}


def _inside(value: str) -> Iterator[str]:
    """The password of a URL, and the keys in a query or a connection string."""
    found = ["".join(groups) for groups in _URL_PASSWORD.findall(value)]
    found += [given for name, given in _ASSIGNMENT.findall(value) if looks_secret(name)]
    for secret in found:
        yield from (secret, unquote(secret))


def _escaped(value: str) -> Iterator[str]:
    raw, in_json = os.fsencode(value), json.dumps(value)[1:-1]
    yield from (value, repr(value)[1:-1], html.escape(value))
    yield from (in_json, in_json.replace("/", r"\/"), json.dumps(in_json)[1:-1])
    for in_url in (quote(raw), quote(raw, safe=""), quote_plus(raw)):
        yield from (in_url, re.sub("%..", lambda escape: escape[0].lower(), in_url), in_url.replace("%", "%25"))
