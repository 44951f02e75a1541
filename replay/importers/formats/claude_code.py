"""A session of Claude Code, or its stream-json output: Anthropic's messages, a block a line, among bookkeeping."""

from collections.abc import Iterable
from typing import Any

from replay.importers.accounting import unread
from replay.importers.dialogue import COMPACTED, TAKEN_BACK, Dialogue
from replay.importers.formats.tool_chat import add_reply
from replay.importers.shapes import kind_of
from replay.importers.transcript import FAILED_CALL, Transcript, Turn, first

_SESSION_KEYS = {"sessionId", "session_id", "parentUuid", "leafUuid", "summary", "messageId"}


def matches(line: Any) -> bool:
    if kind_of(line) in ("user", "assistant"):
        return first(line, object, "message.content") is not None
    return bool(kind_of(line)) and bool(line.keys() & _SESSION_KEYS) and "role" not in line


def read(lines: Iterable[Any]) -> Transcript:
    """A sub-agent's lines are the episode only in a file that has no others, which is that sub-agent's own."""
    main, side = _Session(), _Session()
    for line in lines:
        aside = first(line, bool, "isSidechain") or first(line, str, "parent_tool_use_id")
        (side if aside else main).add(line)
    own = main if main.dialogue.last or not side.dialogue.last else side
    own.dialogue.doubt("Claude Code logs neither its system prompt nor its tool schemas")
    transcript = own.dialogue.transcript.finish()
    if own is main and (replies := len(side.dialogue.transcript.turns)):
        transcript.left_out.append(f"also holds {replies} replies of sub-agents. The agent saw only their reports.")
    return transcript


class _Session:
    def __init__(self) -> None:
        self.dialogue = Dialogue("claude-code")
        self._seen: set[str] = set()
        self._answered: set[str] = set()
        """The lines that the user has spoken after."""
        self._reply: tuple[str | None, Turn] | None = None

    def add(self, line: Any) -> None:
        # A session that was resumed repeats earlier lines.
        if (uuid := first(line, str, "uuid")) in self._seen:
            return
        self._seen.update(filter(None, [uuid]))
        kind, message = kind_of(line), first(line, dict, "message") or {}
        if kind == "assistant":
            self._assistant(line, message)
        elif kind == "user":
            self._user(line, message.get("content") or first(line, str, "message"))
        elif first(line, str, "attachment.type") == "queued_command":
            self.dialogue.hear(line["attachment"].get("prompt"))
        elif kind == "attachment":
            self.dialogue.doubt("its attachments, such as reminders and the output of hooks, are not imported")
        elif first(line, str, "subtype") in ("compact_boundary", "microcompact_boundary"):
            self.dialogue.doubt(COMPACTED)
        elif first(line, str, "subtype") == "local_command":
            self.dialogue.hear(line.get("content"))
        elif message:
            self.dialogue.doubt(unread(kind or "unnamed line"))

    def _assistant(self, line: dict[str, Any], message: dict[str, Any]) -> None:
        dialogue, reply_id, model = self.dialogue, first(message, str, "id"), first(message, str, "model")
        if line.get("isApiErrorMessage"):
            dialogue.transcript.interrupt(FAILED_CALL)
            return
        if model == "<synthetic>":
            dialogue.doubt("a reply that Claude Code wrote in the model's place is no step")
            return
        # The results of a reply's first calls may stand before its later blocks.
        if not self._reply or not reply_id or self._reply[0] != reply_id:
            self._reply = reply_id, dialogue.begin_reply()
        add_reply(dialogue, self._reply[1], message, message.get("content"))
        dialogue.transcript.logged.append(message)

    def _user(self, line: dict[str, Any], content: Any) -> None:
        parent = first(line, str, "parentUuid")
        if parent and isinstance(content, str):
            if parent in self._answered:
                self.dialogue.doubt(TAKEN_BACK)
            self._answered.add(parent)
        if line.get("isCompactSummary"):
            self.dialogue.doubt(COMPACTED)
        self.dialogue.hear(content)
        self.dialogue.transcript.logged.append(line.get("message"))
