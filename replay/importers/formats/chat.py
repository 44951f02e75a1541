"""One record per episode, with its messages under some key: LOOP's episode.json, tau-bench, ShareGPT and kin."""

from collections.abc import Iterable, Sequence
from typing import Any

from replay.importers import shapes
from replay.importers.bodies import replies_in, system_apart, tools_in
from replay.importers.dialogue import TAKEN_BACK, Dialogue
from replay.importers.formats import claude_code
from replay.importers.formats.tool_chat import AS_TEXT, UNLOGGED, add_message, add_messages, has_tagged_calls
from replay.importers.messages import read_conversation
from replay.importers.metadata import describe, instruction_in
from replay.importers.shapes import ROLES, as_list, content_of, decoded, has_calls, is_item, kind_of, role_of, text_of
from replay.importers.transcript import FAILED_CALL, Transcript, count, first
from replay.records import Message

_TEAM = "several agents spoke in it, and a branch continues them as one. Run the team with --agent to keep them apart"


def read(record: Any, info: Any = None) -> Transcript | None:
    """`info` is what a file says of all its records."""
    if (messages := shapes.messages_in(record)) is None:
        return None
    record = record if isinstance(record, dict) else {}
    if any(kind_of(line) == "assistant" and claude_code.matches(line) for line in messages):
        return describe(claude_code.read(messages), record)
    if first(record, str, "termination_reason") and first(info, dict, "agent_info"):
        return _read_simulation(messages, record, info)
    transcript = read_messages(messages, record)
    if "chat_history" in record and "num_prompt_messages" in record:
        transcript.code_rule = "all_python"
    return describe(transcript, record)


def read_messages(given: list[Any], record: Any = None, *, calls_tools: bool = False) -> Transcript:
    """Of an agent that calls tools if it made a call, or was offered tools and wrote no code."""
    request = first(record, dict, "request")
    opening = system_apart(record, given) or system_apart(request, given)
    length = count(record, "num_prompt_messages", "num_instruction_messages")
    length += len(opening) if length else 0
    messages = [*opening, *given, *_reply_apart(record, given)]
    tools = tools_in(record) or tools_in(request) or _tagged_tools(next(iter(messages), None))
    tagged = has_tagged_calls(messages)
    if not (calls_tools or tagged or has_calls(messages) or first(record, list, "traj")):
        if _is_team(messages, record):
            return _read_team(messages, first(record, str, "question") or "")
        transcript = read_conversation("chat", messages, length, instruction_in(record))
        if not tools or any(len(turn.added or ()) > 1 and "```" in turn.reply for turn in transcript.turns):
            return transcript
    dialogue = Dialogue("responses" if any(map(is_item, messages)) else "chat")
    dialogue.offer(tools)
    examples = length or _greeting(messages)
    add_messages(dialogue, messages[:examples], tagged=tagged)
    dialogue.end_examples()
    add_messages(dialogue, messages[examples:], tagged=tagged)
    _share_listed_results(dialogue)
    if any(map(shapes.is_memory_step, messages)):
        dialogue.doubt(AS_TEXT)
    if len({_speaker(message) for message in messages if ROLES.get(role_of(message)) == "assistant"} - {None}) > 1:
        _as_team(dialogue.transcript)
    return dialogue.transcript.finish()


def _read_simulation(messages: list[Any], record: dict[str, Any], info: Any) -> Transcript:
    """Of τ²-bench, whose results have the agent's model and policy once, above all the simulations."""
    policy = first(record, str, "policy") or first(info, str, "environment_info.policy")
    request = (first(info, dict, "agent_info.llm_args") or {}) | {"model": first(info, str, "agent_info.llm")}
    transcript = describe(read_messages(messages, {"system": policy}, calls_tools=True), record, request)
    transcript.doubt("τ²-bench logs neither its tool schemas nor the instructions around its policy")
    if record["termination_reason"] in ("infrastructure_error", "unexpected_error", "user_error"):
        transcript.interrupt(f"its harness stopped on an error ({record['termination_reason']})")
    return transcript


def is_gemini_session(line: Any) -> bool:
    return isinstance(line, dict) and {"sessionId", "projectHash"} <= line.keys()


def read_gemini_session(lines: Iterable[Any]) -> Transcript:
    """Of Gemini CLI: one object with `messages`, or lines that add, replace and take back messages."""
    by_id: dict[str | int, Any] = {}
    doubts = [UNLOGGED["gemini"]]
    for line in lines:
        for message in first(line, list, "messages", "$set.messages") or ([line] if kind_of(line) else ()):
            by_id[first(message, str, "id") or len(by_id)] = message
        doubts += [TAKEN_BACK] if first(line, str, "$rewindTo") else []
    # The notices that the user is shown never reach the model.
    spoken = [message for message in by_id.values() if kind_of(message) not in ("info", "warning", "error")]
    (transcript := read_messages(spoken, calls_tools=True)).doubt(*doubts)
    if kind_of(next(reversed(by_id.values()), None)) == "error":
        transcript.interrupt(FAILED_CALL)
    return transcript


def _tagged_tools(system: Any) -> list[Any]:
    """Within <tools>, Hermes has a list of schemas, and Qwen one in each line."""
    blocks = [piece.rpartition("<tools>")[2] for piece in text_of(content_of(system)).split("</tools>")[:-1]]
    texts = (text for block in blocks for text in (block, f"[{','.join(block.strip().splitlines())}]"))
    found = (as_list(decoded(text, python=True)) for text in texts)
    return next((tools for tools in found if tools and all(isinstance(tool, dict) for tool in tools)), [])


def _share_listed_results(dialogue: Dialogue) -> None:
    """ShareGPT's calls have no ids, and one observation lists the results of parallel ones."""
    for calls in (turn.calls for turn in dialogue.transcript.turns if turn.calls and turn.calls[1:]):
        results, waiting = as_list(decoded(calls[0].result)), [c for c in calls if not c.id and c.result is None]
        if len(results) == len(calls) == len(waiting) + 1:
            calls[:] = [c.model_copy(update={"result": shapes.as_text(r)}) for c, r in zip(calls, results, strict=True)]
            dialogue.doubt(AS_TEXT)


def _greeting(messages: Sequence[Any]) -> int:
    """Where a reply ends that stands before the user's first word. The harness wrote it, as τ²-bench's does."""
    at = next((at for at, message in enumerate(messages) if ROLES.get(role_of(message)) != "system"), 0)
    roles = [role_of(message) for message in messages[at : at + 2]]
    plain = not has_calls(messages[at : at + 1]) and not has_tagged_calls(messages[at : at + 1])
    return at + 1 if roles == ["assistant", "user"] and plain else 0


def _speaker(message: Any) -> Any:
    keys = ("name", "author") if role_of(message) in ROLES else ("role", "from", "speaker")
    return first(shapes.unwrapped(message), str, *keys)


def _is_team(messages: Sequence[Any], record: Any) -> bool:
    """Each agent has a name, or a role of its own. A user and an assistant may have names too."""
    if any(ROLES.get(role_of(message)) == "assistant" and not _speaker(message) for message in messages):
        return False
    named = {_speaker(message) for message in messages} - {None}
    return len(named) > (0 if first(record, str, "question") else 2) or not {*map(role_of, messages)} <= {"", *ROLES}


def _read_team(messages: Sequence[Any], question: str) -> Transcript:
    dialogue = Dialogue("team")
    for message in messages:
        if (speaker := _speaker(message) or "user").lower() in ("user", "human"):
            add_message(dialogue, message)
            continue
        if not dialogue.last and question not in "".join(own.content for own in dialogue.transcript.prompt):
            dialogue.hear(question)
        has_only_thought = bool(dialogue.running and not dialogue.running.reply)
        add_message(dialogue, shapes.unwrapped(message) | {"role": "assistant"}, joins=has_only_thought)
        if (turn := dialogue.transcript.turns[-1]).reply or not turn.thoughts:
            turn.reply = f"{speaker}: {turn.reply}"
    transcript = _as_team(dialogue.transcript.finish())
    transcript.instruction = question or transcript.instruction
    return transcript


def _as_team(transcript: Transcript) -> Transcript:
    """The next agent hears a reply as the user's. Else BASE would end in a reply, and only HINT ask for another."""
    for turn in transcript.turns[:-1]:
        if not turn.calls and not turn.followup:
            turn.added = [Message(role="user", content=turn.reply)]
    transcript.doubt(_TEAM)
    return transcript


def _reply_apart(record: Any, given: list[Any]) -> list[Any]:
    """A log of a request has the last reply in its response."""
    response = first(record, dict | str, "response", "completion") or record
    said = [text_of(content_of(own)).strip() for own in given if ROLES.get(role_of(own)) == "assistant"]
    answered = first(response, object, "choices", "candidates", "output.message") or role_of(response) == "assistant"
    is_new = answered or (isinstance(response, str) and [response.strip()] != said[-1:])
    return replies_in(response) if is_new and ROLES.get(role_of(given[-1])) != "assistant" else []
