"""logger.jsonl of AppWorld 0.2: what the agent and the environment said, without the prompt."""

import re
from collections.abc import Iterable
from typing import Any

from replay.endpoints.dialects import content_text
from replay.importers.accounting import unread
from replay.importers.messages import CALLS_TOOLS
from replay.importers.shapes import has_calls, role_of
from replay.importers.transcript import Transcript, Turn

_REASONING = re.compile(r'\A"""\n(.*?)\n"""\n\n', re.DOTALL)


def matches(entry: Any) -> bool:
    role = role_of(entry)
    return role in ("agent", "environment", "termination") or bool(role and "step_number" in entry)


def read(entries: Iterable[Any]) -> Transcript:
    transcript = Transcript("logger", [])
    for entry in entries:
        role, turns = role_of(entry), transcript.turns
        content = content_text(entry.get("content")) if role else ""
        if role == "agent":
            turns.append(Turn(_REASONING.sub(lambda found: f"<think>{found[1]}</think>\n\n", content)))
            if has_calls([entry.get("raw_message")]):
                transcript.obstacle = CALLS_TOOLS
        elif role == "environment" and turns and turns[-1].output is None:
            turns[-1].output = content
        elif role != "termination":
            transcript.doubt(unread(role or "unnamed"))
    return transcript
