from curator.lessons.candidates import Hint, draft_lessons

INSTRUCTIONS = {
    "songs": ["Count songs with at least 5 plays."],
    "notes": ["Delete notes of at least 9 words."],
    "alarms": ["Turn off my alarms."],
    "bills": ["Pay my bills."],
    "mails": ["Archive old mails."],
}


def hint(scenario, text):
    return Hint(text, 1, scenario, INSTRUCTIONS[scenario][0])


def test_like_sentences_make_one_lesson_which_is_tied_to_the_words_of_their_tasks():
    hints = [
        hint("songs", "Include the bound itself. Read every page of the list."),
        hint("notes", "Include the bound itself."),
        hint("alarms", "Read every page of the list."),
        hint("bills", "Read every page of the whole list."),
        hint("mails", "Log in first."),
    ]
    assert [(own.lesson.text, own.lesson.when, own.hints) for own in draft_lessons(hints, INSTRUCTIONS)] == [
        ("Read every page of the list.", [], 3),
        ("Include the bound itself.", ["at least"], 2),
        ("Log in first.", [], 1),
    ]
