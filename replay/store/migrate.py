"""What folders of earlier releases hold differently, and how each difference is read today.

Files are never rewritten to migrate them, so their hashes hold. tests/stored has a sample of each kind of folder.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from replay.endpoints.addresses import base_of
from replay.files import digest
from replay.protocols import Facts
from replay.records import FAILURE, Branch, Episode, Step, Trajectory
from replay.settings.schema import ActorSettings
from replay.store.storable import storable

R = TypeVar("R", bound=BaseModel)
WHAT_WAS_READ = "the prompts and outputs"
_HINT_PLACE = "actor.hint_place"
_OWN_WORDS = ("think", "python", "not", "imported")
"""Those that an import puts around what a log says."""


def upgraded(record: R) -> R:
    """A step of code that has no `failed` failed if its output says so."""
    steps = getattr(record, "steps", None)
    if not isinstance(steps, list) or not any(map(_failed_unmarked, steps)):
        return record
    marked = [step.model_copy(update={"failed": True}) if _failed_unmarked(step) else step for step in steps]
    return record.model_copy(update={"steps": marked})


def _failed_unmarked(step: object) -> bool:
    if not isinstance(step, Step) or step.calls is not None or "failed" in step.model_fields_set:
        return False
    return step.output.startswith(FAILURE)


def as_hashed(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Dumped steps as the hashes of pools and labels cover them: without a `failed` that `upgraded` would fill in."""
    for step in steps:
        if "calls" not in step and step.get("failed") == step.get("output", "").startswith(FAILURE):
            del step["failed"]
    return steps


def comparable(facts: Mapping[str, object]) -> dict[str, Any]:
    """Without what identities once held and no longer do: the hint's place, and the keys in `extra_body`."""
    kept: dict[str, Any] = storable({key: value for key, value in facts.items() if key != _HINT_PLACE})
    return kept


def hint_place_of(branch: Branch, actor: Facts) -> object:
    """A branch that does not record where its hint stood had the place that is in its actor's facts."""
    return branch.hint_place or actor.get(_HINT_PLACE, "user")


def thinks_without_echo(episode: Episode, actor: ActorSettings) -> bool:
    """Whether a chat server's model went on without its earlier thinking.

    vLLM's `reasoning` was once not sent back. Such a branch is no control for one that gets it.
    """
    if not actor.url or actor.action_format not in ("tools", "shell_tool"):
        return False
    return any(step.reply.startswith("<think>") and not step.echo for step in episode.steps[:-1])


def with_curator_url(system: Facts, settings: Mapping[str, object]) -> Facts:
    """Runs once kept only the last curator's address, in their `settings`. It stands for each system of that model."""
    last = settings.get("curator")
    if isinstance(last, dict) and last.get("url") and last.get("name") == system.get("curator.model"):
        return system | {"curator.url": system.get("curator.url") or base_of(str(last["url"]))}
    return system


def lora_targets_of(training: Facts) -> object:
    """A training's LoRA keeps the layers that it began with. The default was once the same for every model."""
    lora = training.get("lora")
    return lora.get("target_modules") if isinstance(lora, dict) else None


def drops_thinking(training: Facts) -> bool:
    """A training that began without `keep_thinking` goes on so, although a new one may now turn that on."""
    return training.get("actor.keep_thinking") is False


def with_what_was_read(training: Facts, now: Facts) -> Facts:
    """A distillation once recorded only the replies that it learned. The rest is taken to be as it is `now`."""
    return {WHAT_WAS_READ: now[WHAT_WAS_READ]} | training if WHAT_WAS_READ in now else training


def tokens_of(metrics: Mapping[str, Any]) -> int:
    """A training step's line that has no `tokens` counted only those that were trained on."""
    return int(metrics["tokens" if "tokens" in metrics else "action_tokens"])


class OlderImports:
    """Imported trajectories that have no `origin.entry`, by which a log's episode is told from its repeats.

    Such a one is the episode that said the same. It may also have been read less well, and is then the episode in
    the same place of the same file that has all its words.
    """

    def __init__(self, stored: Iterable[Trajectory]) -> None:
        self._by_mark: defaultdict[str, list[Trajectory]] = defaultdict(list)
        self._claimed: set[str] = set()
        for older in stored:
            for mark in _marks(older) if older.origin and not older.origin.entry else ():
                self._by_mark[mark].append(older)

    def claim(self, new: Trajectory, logged: object, vague: Collection[str | None]) -> Trajectory | None:
        """Each is found once. `logged` is what the log holds, and `vague` the task ids that stand for no task."""
        alike = [older for mark in _marks(new) for older in self._by_mark.get(mark, ())] if self._by_mark else []
        words = {*_words([logged, new.model_dump(mode="json")]), *_OWN_WORDS} if alike else set()
        for older in (own for own in alike if own.id not in self._claimed):
            recorded = older.origin and older.origin.verdict
            same_task = older.task_id in (new.task_id, *vague) or new.task_id == "unknown"
            said = [*(message.content for message in older.messages), *(step.reply for step in older.steps)]
            if same_task and (not recorded or new.verdict in (None, recorded)) and _words(said) <= words:
                self._claimed.add(older.id)
                return older
        return None


def _marks(trajectory: Trajectory) -> tuple[str, str]:
    source = trajectory.origin.source if trajectory.origin else ""
    return digest([step.reply or step.code for step in trajectory.steps]), source.rpartition("/")[2]


def _words(value: object) -> set[str]:
    return set(re.sub(r"\\+[nrt]|\W", " ", json.dumps(value, ensure_ascii=False)).split())


def stage_version(version: int) -> Facts:
    """What the version of its code adds to the hash of a campaign's stage. Stages of version 1 were named without."""
    return {"code_version": version} if version > 1 else {}
