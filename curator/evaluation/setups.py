"""What differs between the set-ups of two runs: their settings, their prompts and their tools."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from pydantic import JsonValue

from curator.evaluation.actors import Figures
from replay.endpoints.addresses import base_of
from replay.files import digest
from replay.records import Trajectory
from replay.store.migrate import comparable
from replay.store.run import Run
from replay.worlds.footprint import files_read
from replay.worlds.fresh_values import blurred

_DIGEST = re.compile(r"[0-9a-f]{16,}")
_MOST_LINES = 2000
"""Of a prompt, which are compared. That can take time by the square."""


def changed_settings(old: Run, new: Run) -> list[Figures]:
    """What is known only by its digest, such as code or weights, has no values."""
    before, after = _settings(old), _settings(new)
    # Logs tell only a few settings, and one that they leave out is not thereby different.
    keys = before.keys() & after.keys() if old.header.agents or new.header.agents else before.keys() | after.keys()
    changed = []
    for key in sorted(keys):
        values = before.get(key), after.get(key)
        if values[0] != values[1]:
            opaque = any(isinstance(value, str) and _DIGEST.fullmatch(value) for value in values)
            changed.append({"key": key} if opaque else {"key": key, "a": values[0], "b": values[1]})
    old_files, new_files = files_read(old.folder), files_read(new.folder)
    files = sorted(path for path in old_files if new_files.get(path, old_files[path]) != old_files[path])
    return changed + [{"key": f"the file {path}"} for path in files]


def _settings(run: Run) -> dict[str, Any]:
    if agents := run.header.agents.values():
        sampling = {f"actor.{key}": value for agent in agents for key, value in agent.sampling.items()}
        models = sorted({agent.model for agent in agents if agent.model})
        return sampling | ({"actor.model": ", ".join(models)} if models else {})
    found: dict[str, Any] = {}
    for entry in run.header.actors.values():
        actor = entry.settings.get("actor")
        url = base_of(str(actor.get("url", ""))) if isinstance(actor, dict) else ""
        found |= comparable(entry.facts) | {"actor.url": url, "seed": entry.settings.get("seed")}
    return found


def prompt_diff(old: Trajectory, new: Trajectory) -> list[str]:
    """The lines that the prompts of one task have lost ("- ") and gained ("+ ")."""
    if any(trajectory.origin and not trajectory.origin.has_prompt for trajectory in (old, new)):
        return []
    before, after = _lines(old), _lines(new)
    matcher = difflib.SequenceMatcher(None, [*map(blurred, before)], [*map(blurred, after)])  # A clock is no change.
    lines = []
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        if kind != "equal":
            lines += [f"- {line}" for line in before[start:end]] + [f"+ {line}" for line in after[new_start:new_end]]
    return lines


def prompts_of(trajectory: Trajectory) -> list[str]:
    """Its opening messages, and the system prompts of the agents that it was handed to."""
    later = (message for step in trajectory.steps for message in step.saw or () if message.role == "system")
    return list({blurred(message.content): message.content for message in (*trajectory.messages, *later)}.values())


def _lines(trajectory: Trajectory) -> list[str]:
    """A prompt is often one long line, so each sentence counts as one."""
    text = "\n".join(prompts_of(trajectory))
    return [line for line in map(str.strip, re.split(r"\n|(?<=[.!?]) ", text)) if line][:_MOST_LINES]


def tool_marks(trajectory: Trajectory) -> Iterator[tuple[str, str]]:
    """The name of each tool that it was offered, and a digest of its schema."""
    for tool in (*trajectory.tools, *(tool for step in trajectory.steps for tool in step.tools or ())):
        function: JsonValue = tool.get("function")
        yield str((function if isinstance(function, dict) else tool).get("name")), digest(tool)


def changed_tools(old: set[tuple[str, str]], new: set[tuple[str, str]]) -> dict[str, list[str]]:
    before, after = {name for name, _ in old}, {name for name, _ in new}
    changed = {name for name, _ in old ^ new} & before & after
    return {"added": sorted(after - before), "removed": sorted(before - after), "changed": sorted(changed)}
