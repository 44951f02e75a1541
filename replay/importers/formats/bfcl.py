"""BFCL's result files: a line per task, whose `inference_log` has each turn's question and steps."""

import ast
import json
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from replay.endpoints.dialects import content_text
from replay.errors import BadInput
from replay.importers.bodies import read_request
from replay.importers.shapes import as_list, as_text, read_call
from replay.importers.transcript import Transcript, Turn, count, first
from replay.records import Call
from replay.worlds.bfcl.task_ids import TASK_ID, scenario_of, split_of

NOT_RESULTS = "holds BFCL's scores or tasks. The episodes are in the files under result/."
_ROLES = ("assistant", "handler_log", "inference_input", "state_info")
_APPROXIMATE = "BFCL's logs hold neither the tool schemas that were sent nor all of a reply's text"


def is_not_results(line: Any) -> bool:
    """From the first line of a score file, or of a file of tasks or answers."""
    if not isinstance(line, dict) or "result" in line:
        return False
    is_task = TASK_ID.fullmatch(first(line, str, "id") or "") and not line.keys() & {"messages", "steps"}
    return {"accuracy", "correct_count"} <= line.keys() or bool(is_task)


def read(record: Any, path: Path) -> Transcript | None:
    task_id = first(record, str, "id") or ""
    if not TASK_ID.fullmatch(task_id) or record.keys() & {"messages", "steps"}:
        return None
    if "result" not in record:
        raise BadInput(NOT_RESULTS)
    transcript = Transcript("bfcl", [], task_id=task_id, world="bfcl", doubts=[_APPROXIMATE])
    transcript.scenario, transcript.split = scenario_of(task_id), split_of(task_id)
    transcript.model = first(record, str, "model") or _model_in(path)
    if not isinstance(record["result"], list):
        transcript.interruption = transcript.obstacle = "a server's error ended it, and BFCL kept none of its steps"
        return transcript
    if not isinstance(log := record.get("inference_log"), list):
        # Its questions and results come from the task, at the check.
        transcript.turns = [_bare_step(step) for turn in record["result"] for step in as_list(turn)]
        return transcript
    for number, turn in enumerate(part for part in log if isinstance(part, dict)):
        if not isinstance(query := turn.get("begin_of_turn_query"), list):
            raise BadInput("has a turn without its begin_of_turn_query")
        asked = read_request({"messages": query}).messages
        if transcript.turns:
            transcript.turns[-1].followup += asked
        else:
            transcript.prompt = asked
        steps = sorted((key for key in turn if key.startswith("step_")), key=lambda key: (len(key), key))
        for position, key in enumerate(steps):
            step = _step(turn[key])
            transcript.logged += [own for own in as_list(turn[key]) if first(own, str, "role") not in _ROLES]
            with suppress(TypeError, LookupError):
                counts = {side: record[f"{side}_token_count"][number][position] for side in ("input", "output")}
                step.prompt_tokens, step.tokens = count(counts, "input"), count(counts, "output")
            transcript.turns.append(step)
    transcript.instruction = "\n".join(message.content for message in transcript.prompt if message.role == "user")
    return transcript


def _model_in(path: Path) -> str | None:
    """In result/MODEL/multi_turn/FILE, or in older versions result/MODEL/FILE. BFCL writes a slash as _."""
    folder = path.absolute().parent
    older = folder.name if folder.parent.name.startswith("result") else ""
    return (folder.parent.name if folder.name == "multi_turn" else older).replace("_", "/", 1) or None


def _step(entries: Any) -> Turn:
    """The calls are those that BFCL decoded, and so ran. A reply that it could not decode ended the turn."""
    entries = [entry for entry in as_list(entries) if isinstance(entry, dict)]
    said: Any = next((entry for entry in entries if entry.get("role") == "assistant"), {})
    content = said.get("content")
    decoded: Any = next(filter(None, (e.get("model_response_decoded") for e in entries)), [])
    results = [content_text(entry.get("content")) for entry in entries if entry.get("role") == "tool"]
    texts = [str(text) for text in decoded] if isinstance(decoded, list) and results else []
    native = _native_calls(content)
    calls = native if len(native) == len(texts) else [*map(_decoded_call, texts)]
    if isinstance(content, str):
        # A prompted model's text is its calls.
        reply = "" if calls and content.strip().strip("`").startswith("[") else content_text(content)
    else:
        reply = json.dumps(content) if content and not calls else ""
    thinking = content_text(said.get("reasoning_content"))
    answered = [
        call.model_copy(update={"result": result, "failed": (result or "").startswith("Error during execution")})
        for call, result in zip_longest(calls, results[: len(calls)])
    ]
    return Turn(reply, calls=answered, thoughts=[thinking] if thinking else [])


def _bare_step(said: Any) -> Turn:
    """From `result`, which has only what the model said. A prompted model wrote its calls as a list in Python."""
    calls = _native_calls(said)
    with suppress(SyntaxError, ValueError, AttributeError, RecursionError, MemoryError):
        listed: Any = ast.parse(said.strip("`\n "), mode="eval").body
        calls = [_decoded_call(ast.unparse(call)) for call in listed.elts if isinstance(call, ast.Call)]
    return Turn("" if calls or not said else as_text(said), calls=calls)


def _native_calls(content: Any) -> list[Call]:
    """From a list of {name: arguments}."""
    if not isinstance(content, list) or not all(isinstance(item, dict) and len(item) == 1 for item in content):
        return []
    return [read_call({"name": name, "arguments": own}) for item in content for name, own in item.items()]


def _decoded_call(text: str) -> Call:
    """From Python text, of which only literals are read."""
    name, _, rest = content_text(text).partition("(")
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        call = ast.parse(f"f({rest}", mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return read_call({"name": name, "args": {own.arg: ast.literal_eval(own.value) for own in call.keywords}})
    return Call(name=name, arguments=rest.removesuffix(")"))
