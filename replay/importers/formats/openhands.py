"""OpenHands' events: a list of them, or the `history` of a line of output.jsonl. The SDK's events have a `kind`."""

from collections.abc import Iterable
from typing import Any

from replay.actions.tool_calls import read_arguments
from replay.importers.accounting import unread
from replay.importers.dialogue import COMPACTED, Dialogue
from replay.importers.formats.tool_chat import add_message, add_reply
from replay.importers.instruction import marked_issue
from replay.importers.metadata import id_in, note_ending, use_sampling
from replay.importers.shapes import as_text
from replay.importers.transcript import Transcript, Turn, first, read_verdict
from replay.records import Call

_EVENTS = ("history", "trajectory", "events", "entries")
_BOOKKEEPING = ("null", "change_agent_state", "recall", "condensation_request", "loop_detection", "loop_recovery")
_SDK_BOOKKEEPING = ("ConversationStateUpdateEvent", "PauseEvent", "TokenEvent", "LLMCompletionLogEvent")
_RECALLED = ("repo_instructions", "additional_agent_instructions", "conversation_instructions")
_SEEN = "OpenHands words its observations anew for the model, so the log has their text but not their wording"


def matches(event: Any) -> bool:
    """Early versions wrote pairs of an action and its observation."""
    event = event[0] if isinstance(event, list) and len(event) == 2 else event
    if first(event, str, "source") not in ("agent", "user", "environment") or "role" in event:
        return False
    return bool(first(event, str, "action", "observation")) or (first(event, str, "kind") or "").endswith("Event")


def read(record: Any) -> Transcript | None:
    events = record if isinstance(record, list) else first(record, list, *_EVENTS) or []
    if not any(map(matches, events[:4])):
        return None
    transcript = read_events(events)
    transcript.task_id = id_in(record, "instance_id", "task_id")
    config = first(record, dict, "metadata.llm_config", "metadata.llm")
    transcript.model = first(config, str, "model") or transcript.model
    use_sampling(transcript, config)
    stated = first(record, str, "instance.problem_statement") or marked_issue(first(record, str, "instruction") or "")
    transcript.instruction = stated or transcript.instruction or first(record, str, "instruction") or ""
    reports = (first(record, dict, key) or {} for key in ("report", "test_result.report", "test_result"))
    transcript.verdict = next(filter(None, map(read_verdict, (*reports, record))), None)
    note_ending(transcript, first(record, str, "error"))
    return transcript


def read_events(events: Iterable[Any]) -> Transcript:
    stream = _Stream()
    for entry in events:
        for event in entry if isinstance(entry, list) else [entry]:
            stream.add(event)
    stream.dialogue.doubt(_SEEN)
    return stream.dialogue.transcript.finish()


class _Stream:
    def __init__(self) -> None:
        self.dialogue = Dialogue("openhands")
        self._response: str | None = None
        """The id of the model's last response. Each of its calls is an event of its own."""
        self._coming: list[str] = []
        """Those of its calls whose events are yet to come."""
        self._caused: dict[str | None, str] = {}
        """The id of the call that each event made."""

    def add(self, event: Any) -> None:
        action, observation = first(event, str, "action"), first(event, str, "observation")
        if kind := first(event, str, "kind"):
            self._sdk_event(event, kind)
        elif action and action not in _BOOKKEEPING:
            self._action(event, action, first(event, dict, "args") or {})
        elif observation == "agent_state_changed":
            if first(event, str, "extras.agent_state") == "error":
                note_ending(self.dialogue.transcript, first(event, str, "extras.reason"))
        elif observation == "recall":
            self._recall(first(event, dict, "extras") or {})
        elif observation and observation not in _BOOKKEEPING:
            self._observation(event, observation)
        elif not action and not observation:
            self.dialogue.doubt(unread("unnamed event"))

    def _action(self, event: dict[str, Any], action: str, args: dict[str, Any]) -> None:
        dialogue = self.dialogue
        if args.get("image_urls") or args.get("images_urls"):
            dialogue.doubt(unread("image"))
        if action == "system":
            add_message(dialogue, _without(args, "tools", "agent_class") | {"role": "system"})
            dialogue.offer(None if dialogue.transcript.tools else first(args, list, "tools"))
        elif action == "condensation":
            dialogue.doubt(COMPACTED)
            dialogue.hear(args.get("summary"))
        elif event.get("source") != "agent":
            dialogue.transcript.logged.append(args if action == "message" else None)
            dialogue.hear(first(args, str, "content", "command", "code") or event.get("message"))
        elif metadata := first(event, dict, "tool_call_metadata"):
            self._tool_call(event, metadata, args)
        elif action in ("message", "finish"):
            said = (args.get(key) for key in ("thought", "content", "final_thought", "outputs"))
            dialogue.say(self._begin(None), [as_text(text) for text in said if text])
            dialogue.transcript.logged.append(_without(args, "task_completed"))
        else:
            dialogue.say(turn := self._begin(None), args.get("thought"))
            call_id = self._caused[id_in(event, "id")] = f"event_{id_in(event, 'id')}"
            dialogue.call(turn, Call(id=call_id, name=action, arguments=read_arguments(_without(args, "thought"))))

    def _begin(self, response_id: str | None) -> Turn:
        self._response, self._coming = response_id, []
        return self.dialogue.begin_reply()

    def _tool_call(self, event: Any, metadata: dict[str, Any], args: dict[str, Any]) -> None:
        """The response has the calls as the model wrote them. The event's `args` are the harness's translation."""
        dialogue, call_id = self.dialogue, first(metadata, str, "tool_call_id") or ""
        response_id = first(metadata, str, "model_response.id")
        self._caused[id_in(event, "id")] = call_id
        if response_id == self._response and call_id in self._coming:
            self._coming.remove(call_id)
            return
        message = first((first(metadata, list, "model_response.choices") or [None])[0], dict, "message") or {}
        response = {key: first(metadata, object, f"model_response.{key}") for key in ("usage", "model")}
        add_message(dialogue, response | {"content": args.get("thought")} | message | {"role": "assistant"})
        turn = dialogue.transcript.turns[-1]
        self._response, self._coming = response_id, [call.id for call in turn.calls or ()]
        if call_id in self._coming:
            self._coming.remove(call_id)
        else:
            name = first(metadata, str, "function_name") or event["action"]
            dialogue.call(turn, Call(id=call_id, name=name, arguments=read_arguments(_without(args, "thought"))))

    def _observation(self, event: Any, observation: str) -> None:
        dialogue, content = self.dialogue, self.dialogue.text(event.get("content"))
        dialogue.transcript.logged.append(_without(event, "observation", "extras", "message"))
        told = first(event, str, "extras.formatted_output_and_error", "extras.outputs.content")
        text = f"{told}\n{content}".rstrip("\n") if told and content not in told else told or content
        text = text.join(first(event, str, f"extras.metadata.{side}") or "" for side in ("prefix", "suffix"))
        if first(event, str, "extras.screenshot") or first(event, list, "extras.image_urls"):
            dialogue.doubt(unread("image"))
        call_id = first(event, str, "tool_call_metadata.tool_call_id") or self._caused.get(id_in(event, "cause") or "")
        if call_id is None and dialogue.last and dialogue.last.calls and event.get("source") != "user":
            call_id = dialogue.last.calls[-1].id
        if call_id is not None and dialogue.awaits(call_id):
            dialogue.result(call_id, text, failed=observation == "error" or event.get("success") is False)
        else:
            dialogue.hear(text)

    def _recall(self, extras: dict[str, Any]) -> None:
        knowledge = (first(entry, str, "content") for entry in first(extras, list, "microagent_knowledge") or ())
        if text := self.dialogue.text([*(first(extras, str, key) for key in _RECALLED), *knowledge]):
            self.dialogue.hear(text, system=not self.dialogue.last)

    def _sdk_event(self, event: dict[str, Any], kind: str) -> None:
        dialogue = self.dialogue
        if kind in ("SystemPromptEvent", "ActionEvent"):
            dialogue.transcript.logged.append(_without(event, "tools", "action", "summary", "security_risk"))
        if kind == "SystemPromptEvent":
            dialogue.hear([event.get("system_prompt"), event.get("dynamic_context")], system=True)
            dialogue.offer(None if dialogue.transcript.tools else first(event, list, "tools"))
        elif kind == "MessageEvent":
            add_message(dialogue, event.get("llm_message"))
            self._response = None
        elif kind == "ActionEvent":
            response_id = first(event, str, "llm_response_id")
            turn = dialogue.last if response_id and response_id == self._response else None
            reply = event | {"tool_calls": [event.get("tool_call")]}
            add_reply(dialogue, turn or self._begin(response_id), reply, event.get("thought"))
        elif "tool_call_id" in event:
            result = first(event, object, "observation.content", "observation.output", "error", "rejection_reason")
            failed = kind != "ObservationEvent" or bool(first(event, bool, "observation.is_error"))
            dialogue.result(event["tool_call_id"], result or event.get("observation"), failed=failed)
        elif kind.startswith("Condensation"):
            dialogue.doubt(COMPACTED)
            dialogue.hear(event.get("summary"))
        elif kind == "ConversationErrorEvent":
            note_ending(dialogue.transcript, first(event, str, "code"))
        elif kind not in _SDK_BOOKKEEPING:
            dialogue.doubt(unread(kind))
        dialogue.hear(event.get("extended_content"))


def _without(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}
