"""The task that a prompt sets, without what a harness puts around it."""

import itertools
import re
from collections.abc import Sequence

from replay.records import Message

_CONTEXT_TAGS = (
    *("environment_context", "user_instructions", "system-reminder", "ide_opened_file", "ide_selection"),
    *("local-command-caveat", "local-command-stdout"),
)
_CONTEXT_STARTS = ("# AGENTS.md instructions for ", "# AGENTS.md instructions\n", "Caveat: The messages below")
_ISSUES = (
    ("<pr_description>", "</pr_description>"),
    ("<issue_description>", "</issue_description>"),
    ("\nISSUE:\n", "\n\nINSTRUCTIONS:"),
    ("Please solve this issue: ", "\n\nYou can execute"),
)
_NEW_TASK = "New task:\n"
_LEAD = re.compile(r"\A\s*Consider the following PR description:")


def stated_task(messages: Sequence[Message]) -> str:
    """What the user says after any worked example. Of a prompt that marks an issue's text, that text."""
    # smolagents marks its task, which a plan may follow.
    messages = [m for m in messages if m.content.startswith(_NEW_TASK)][-1:] or messages
    ending = [*itertools.takewhile(lambda message: message.role != "assistant", reversed(messages))]
    texts = [text for m in reversed(ending) if m.role == "user" and (text := _without_context(m.content))]
    return next(filter(None, map(marked_issue, reversed(texts))), "\n\n".join(texts))


def marked_issue(text: str) -> str:
    for opener, closer in _ISSUES:
        if issue := between(text, opener, closer):
            return _LEAD.sub("", issue).strip()
    return ""


def between(text: str, opener: str, closer: str) -> str:
    """From the first opener to the last closer, since the text between them may quote either."""
    return text.partition(opener)[2].rpartition(closer)[0]


def _without_context(text: str) -> str:
    for _ in _CONTEXT_TAGS:
        text = text.strip()
        tag = next((tag for tag in _CONTEXT_TAGS if text.startswith(f"<{tag}>") and f"</{tag}>" in text), None)
        text = text.partition(f"</{tag}>")[2] if tag else text
    return "" if text.startswith(_CONTEXT_STARTS) else text.removeprefix(_NEW_TASK).strip()
