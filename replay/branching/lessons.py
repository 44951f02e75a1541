"""Lessons: advice that an actor gets with its task, from the file that `--lessons` names."""

import operator
import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, StringConstraints

from replay.actions.conversation import with_advice, with_hint
from replay.files import digest, locate
from replay.limits import MAX_HINT_CHARS, MAX_LESSONS
from replay.protocols import Facts
from replay.records import Message, Record, Value
from replay.secrets import mask
from replay.store.jsonl import read_record

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\w")
_Phrase = Annotated[str, StringConstraints(pattern=r"\w", max_length=200)]
LessonPlace = Literal["system", "task"]
"""Whether lessons end the system prompt, or join the first user message as a hint at step 0 would."""


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


class Lesson(Value):
    model_config = ConfigDict(extra="forbid")  # People edit these, and a mistyped `when` would make it a standing one.

    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_HINT_CHARS)]
    when: Annotated[list[_Phrase], BeforeValidator(lambda v: [v] if v and isinstance(v, str) else v or [])] = Field(
        default=[],
        max_length=MAX_LESSONS,
        description="phrases, of which the instruction must hold one; none is always",
    )
    written_by: str = Field(default="", exclude_if=operator.not_, description="the model, if one wrote it as a rule")
    trial: dict[str, JsonValue] = Field(default={}, description="what `curator lessons` measured")

    def applies_to(self, instruction: str) -> bool:
        """Whole words are compared, whatever their case and the punctuation between them."""
        said = f" {' '.join(words_of(instruction))} "
        return not self.when or any(f" {' '.join(words_of(phrase))} " in said for phrase in self.when)


class LessonFile(Record):
    lessons: list[Lesson] = Field(max_length=MAX_LESSONS)
    place: LessonPlace = "task"
    scenarios: list[str] = Field(default=[], description="those that the lessons came from or were tried on")
    confirmed_on: list[str] = Field(
        default=[], exclude_if=operator.not_, description="those of the scenarios that only confirmed them"
    )

    def advice_for(self, instruction: str) -> str | None:
        texts = (lesson.text for lesson in self.lessons if lesson.applies_to(instruction))
        return mask(("\n" if self.place == "system" else " ").join(texts)) or None

    def added_to(self, messages: Sequence[Message], instruction: str) -> list[Message]:
        advice = self.advice_for(instruction)
        if advice and self.place == "system":
            return with_advice(messages, advice)
        end = next((place for place, message in enumerate(messages, start=1) if message.role == "user"), 0)
        return [*with_hint(messages[:end], advice), *messages[end:]] if advice and end else list(messages)


def read_lessons(path: str) -> LessonFile:
    """No path is no lessons."""
    return read_record(locate(path), LessonFile) if path else LessonFile(lessons=[])


def lesson_facts(path: str) -> Facts:
    file = read_lessons(path)
    facts: Facts = {"actor.lessons": digest([[lesson.text, lesson.when] for lesson in file.lessons])}
    if file.place == "system":
        facts["actor.lessons.place"] = file.place
    return facts if file.lessons else {}
