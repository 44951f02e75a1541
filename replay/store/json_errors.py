"""Why a piece of text is not JSON, in words for the person who has to mend it."""

import json
import re

from replay.files import NOT_UTF8
from replay.store.log_text import first_bad_byte

CUT_OFF = "was cut off while it was written"
_PART_OF_A_TOKEN = re.compile(r"[\w.+\\-]{0,12}")


def explain(error: Exception) -> str:
    """For what `json.loads` raised."""
    if not isinstance(error, json.JSONDecodeError):
        return "is JSON that is nested too deeply, or holds too long a number"
    text, at = error.doc, error.pos
    if first_bad_byte(text[at : at + 1]) is not None:
        return NOT_UTF8
    if error.msg.startswith("Illegal trailing comma"):  # Python 3.13 points at the comma, and not at the bracket.
        at = len(text) - len(text[at + 1 :].lstrip())
        error = json.JSONDecodeError(error.msg, text, at)
    before = text[:at].rstrip()
    if error.msg == "Extra data" and text.startswith(",", at):
        return f"is not valid JSON (a comma follows the whole value, at column {error.colno})"
    if before.endswith(",") and text.startswith(("}", "]"), at):
        return f"is not valid JSON (a trailing comma stands before the {text[at]} at column {error.colno})"
    return f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"


def why_invalid(line: str, *, last: bool) -> str | None:
    """None for a line that is JSON. Only the last line of a file can have been cut off, and only before its end."""
    # A file that was being written when its machine stopped may end in zeros, or within a character.
    text = line.rstrip(" \t\r\n\0\ufffd") if last else line.rstrip()
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        at_end = error.msg.startswith("Unterminated") or _PART_OF_A_TOKEN.fullmatch(text, error.pos)
        begun = text.lstrip().startswith(("{", "[")) and error.msg != "Extra data"
        return CUT_OFF if last and begun and at_end else explain(error)
    except (ValueError, RecursionError) as error:
        return explain(error)
    return None
