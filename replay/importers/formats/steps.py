"""One record per episode, with a list of steps: a run's own trajectories.jsonl, or inputs and outputs."""

from typing import Any

from replay.actions.thinking import split_thinking
from replay.importers.bodies import read_request
from replay.importers.dialogue import Dialogue, reasoning_in
from replay.importers.formats.tool_chat import add_message, add_messages
from replay.importers.messages import find_instruction
from replay.importers.metadata import describe
from replay.importers.transcript import Transcript, Turn, fenced, first

_CODE, _OUTPUT = ("code", "input", "action"), ("output", "observation")


def read(record: Any) -> Transcript | None:
    steps = first(record, list, "steps", "environment_io", "trajectory")
    if not steps or not all(isinstance(step, dict) and step.keys() & {"reply", *_CODE} for step in steps):
        return None
    if all(isinstance(step.get("calls"), list) for step in steps):
        return describe(_with_calls(record, steps), record)
    turns = []
    for step in steps:
        code = first(step, str, *_CODE) or ("" if "code" in step else None)
        turn = Turn(first(step, str, "reply") or fenced(code or ""), code, first(step, str, *_OUTPUT))
        turn.added, turn.saw = (read_request({"messages": step.get(key)}).messages or None for key in ("added", "saw"))
        turns.append(turn)
    prompt = [message for message in read_request({"messages": record.get("messages")}).messages if message.content]
    return describe(Transcript("steps", turns, prompt, instruction=find_instruction(prompt)), record)


def _with_calls(record: dict[str, Any], steps: list[dict[str, Any]]) -> Transcript:
    dialogue = Dialogue("steps")
    dialogue.offer(first(record, list, "tools"))
    add_messages(dialogue, first(record, list, "messages") or [])
    dialogue.end_examples()
    for step in steps:
        thinking, said = split_thinking(first(step, str, "reply") or "")
        thought = thinking.strip().removeprefix("<think>").removesuffix("</think>")
        reply = {"content": said.removeprefix("\n\n") if thinking else said, "thinking": thought}
        add_message(dialogue, {"role": "assistant", "tool_calls": step["calls"], **reply})
        dialogue.transcript.turns[-1].echo = reasoning_in(step.get("echo"))
        add_messages(dialogue, first(step, list, "followup") or [])
    return dialogue.transcript.finish()
