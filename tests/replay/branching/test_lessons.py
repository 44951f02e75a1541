import json

import pytest

from replay.branching.lessons import Lesson, LessonFile, lesson_facts, read_lessons
from replay.errors import BadInput
from replay.records import Message


@pytest.mark.parametrize(
    ("when", "instruction", "applies"),
    [
        ([], "Anything.", True),
        (["at least"], "Songs with AT  LEAST, five plays", True),
        ("at least", "Do that least of all.", False),
        (["total", "sum"], "Sum them.", True),
        (["退款"], "请给我退款。", True),
    ],
)
def test_a_lesson_applies_where_its_whole_words_stand(when, instruction, applies):
    assert Lesson(text="Look.", when=when).applies_to(instruction) == applies


def test_the_lessons_that_apply_join_the_first_user_message():
    messages = [Message(role=role, content=role) for role in ("system", "user", "assistant", "user")]
    lessons = [Lesson(text="Look."), Lesson(text="Count.", when=["how many"]), Lesson(text="Add.", when=["sum"])]
    given = [message.content for message in LessonFile(lessons=lessons).added_to(messages, "How many?")]
    assert given == ["system", "user\n\nGuidance: Look. Count.", "assistant", "user"]
    assert LessonFile(lessons=lessons[1:]).added_to(messages, "Go.") == messages


def test_lessons_for_the_system_prompt_end_it_or_become_it():
    system, user = (Message(role=role, content=role) for role in ("system", "user"))
    file = LessonFile(lessons=[Lesson(text="Look."), Lesson(text="Count.")], place="system")
    assert file.added_to([system, user], "Go.") == [Message(role="system", content="system\n\nLook.\nCount."), user]
    assert file.added_to([user], "Go.") == [Message(role="system", content="Look.\nCount."), user]


def test_an_identity_covers_what_the_lessons_say_and_nothing_else(tmp_path):
    def facts(*lessons, **place):
        (file := tmp_path / "lessons.json").write_text(json.dumps({"lessons": lessons, **place}))
        return lesson_facts(str(file))

    assert facts() == lesson_facts("") == {}
    assert facts({"text": "Look."}) == facts({"text": "Look.", "trial": {"gain": 1}}) != facts({"text": "See."})
    assert (
        facts({"text": "Look."}, place="task") == facts({"text": "Look."}) != facts({"text": "Look."}, place="system")
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"lessons": [{"text": "Look.", "wehn": "sum"}]}', "wehn"), ('{"lessons": [{"text": " "}]}', "text")],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, cause):
    (file := tmp_path / "lessons.json").write_text(text)
    with pytest.raises(BadInput, match=cause):
        read_lessons(str(file))
