from curator.lessons.candidates import Hint, draft_lessons

INSTRUCTIONS = {
    "songs": ["Count songs with at least 5 plays."],
    "notes": ["Delete notes of at least 9 words."],
    "alarms": ["Turn off all my alarms."],
    "bills": ["Pay all my bills."],
    "mails": ["Archive old mails."],
}


def hint(scenario, text):
    return Hint(text, 1, scenario, INSTRUCTIONS[scenario][0])


def test_like_hints_make_one_whole_lesson_which_is_tied_to_the_words_of_their_tasks():
    bound, pages = "The bound counts too. Include it.", "Read every page of the list."
    hints = [hint("songs", bound), hint("notes", bound), hint("mails", "Log in first.")]
    hints += [hint("alarms", pages), hint("mails", pages), hint("bills", "Read every page of the whole list.")]
    assert [(own.lesson.text, own.lesson.when, own.hints) for own in draft_lessons(hints, INSTRUCTIONS)] == [
        (pages, [], 3),
        (bound, ["at least"], 2),
        ("Log in first.", [], 1),
    ]
    assert not any(own.lesson.when for own in draft_lessons(hints))


def test_common_words_are_no_trigger():
    (draft,) = draft_lessons([hint("alarms", "Log in first."), hint("bills", "Log in first.")], INSTRUCTIONS)
    assert draft.lesson.when == []
