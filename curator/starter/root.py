"""The starter tasks as an AppWorld root, built in the cache on first use."""

import logging
from dataclasses import asdict
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from curator.starter.listings import ARTISTS, LISTINGS, NOTE_CONTENT
from curator.starter.program import solution
from curator.starter.tasks import Item, StarterTask, starter_tasks
from replay.files import cache_folder, digest
from replay.worlds.appworld.builder import Entry, Requirement, RootDescription, TaskDescription, build_root
from replay.worlds.appworld.interpreter import Interpreter

log = logging.getLogger(__name__)

_NOW = datetime(2023, 6, 1, 12)
_LONG_AGO = datetime(2022, 1, 1)
_APPS = sorted({listing.app for listing in LISTINGS})
_PEOPLE = [
    {
        "first_name": first,
        "last_name": last,
        "email": f"{first}@example.com".lower(),
        "phone_number": f"555010{index}000",
    }
    for index, (first, last) in enumerate([("Ada", "Ash"), ("Ben", "Birch"), ("Cleo", "Cedar"), ("Dev", "Elm")])
]
_REQUIREMENTS = [
    Requirement(requirement="the task is completed, with the right answer", label="no_op_fail"),
    Requirement(requirement="nothing unrelated is changed", label="no_op_pass"),
    Requirement(requirement="every target is changed as asked", label="no_op_fail"),
    Requirement(requirement="no other item is changed, and none twice", label="no_op_pass"),
]


def starter_root(interpreter: Interpreter, seed: int = 0) -> Path:
    root = cache_folder() / _folder_name(seed, interpreter.version)
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{root}.lock"):
            if not root.exists():
                description = describe(starter_tasks(seed))
                log.info("Building %d starter tasks in %s. This happens once.", len(description.tasks), root)
                build_root(description, root, interpreter)
    return root


@cache
def _folder_name(seed: int, version: str) -> str:
    """It takes most of a second, since all the tasks are drawn."""
    return f"starter-{digest([describe(starter_tasks(seed)).model_dump(mode='json'), version])[:12]}"


def describe(tasks: list[StarterTask]) -> RootDescription:
    parts = {"train": ("fit", "validation"), "fit": ("fit",), "validation": ("validation",), "dev": ("dev",)}
    return RootDescription(
        datetime=_NOW,
        records=_base_records(),
        tasks=[_describe_task(task, me=index % len(_PEOPLE) + 1) for index, task in enumerate(tasks)],
        splits={name: [task.id for task in tasks if task.scenario.split in part] for name, part in parts.items()},
    )


def _entry(model: str, **values: Any) -> Entry:
    moments = {key: value for key, value in values.items() if isinstance(value, datetime)}
    return Entry(model=model, fields={key: values[key] for key in values if key not in moments}, moments=moments)


def _password(user: int, app: str) -> str:
    return digest([user, app])[:8]


def _base_records() -> list[Entry]:
    records = []
    for user, person in enumerate(_PEOPLE, start=1):
        records.append(_entry("admin.MainUser", **person, birthday=f"1990-01-0{user}"))
        for app in _APPS:
            fields: dict[str, Any] = {**person, "password": _password(user, app), "created_at": _LONG_AGO}
            del fields["email" if app == "phone" else "phone_number"]
            fields |= {} if app == "phone" else {"verified": True}
            fields |= {"venmo_balance": 5000} if app == "venmo" else {}
            records.append(_entry(f"{app}.User", **fields))
    for artist, name in enumerate(ARTISTS, start=1):
        records += [
            _entry("spotify.Artist", name=name, genre="pop", created_at=_LONG_AGO),
            _entry("spotify.Album", title=f"{name} Live", artist_ids=[artist], genre="pop", release_date=_LONG_AGO),
        ]
    return records


def _describe_task(task: StarterTask, me: int) -> TaskDescription:
    scenario, person = task.scenario, _PEOPLE[me - 1]
    records = [
        _entry("supervisor.Supervisor", **person, birthday=f"1990-01-0{me}"),
        _entry("supervisor.Task", supervisor_id=1, instruction=task.instruction),
        *(
            _entry("supervisor.AccountPassword", supervisor_id=1, account_name=app, password=_password(me, app))
            for app in _APPS
        ),
        *(entry for item in task.items for entry in _item_records(scenario.listing.key, item, me)),
    ]
    effect = scenario.write(scenario.right["write"]).effect if "write" in scenario.right else None
    targets = task.targets(scenario.right) if effect else []
    keys = [item.number if effect and effect.key == "amount" else item.id for item in targets]
    private: dict[str, Any] = {"effect": None, "targets": keys}
    if effect:
        private["effect"] = asdict(effect) | {"side_effects": list(effect.side_effects)}
    return TaskDescription(
        id=task.id,
        instruction=task.instruction,
        supervisor=person,
        records=records,
        evaluation=Path(__file__).with_name("evaluation.py.txt").read_text(encoding="utf-8"),
        test_data=_REQUIREMENTS if effect else _REQUIREMENTS[:2],
        answer=task.answer(scenario.right),
        private_data=private,
        metadata={
            "difficulty": scenario.tier,
            "num_apps": 1,
            "num_apis": 6 if effect else 5,
            "num_api_calls": 7 + len(targets),
            "num_solution_code_lines": sum(len(step.splitlines()) for step in solution(task)),
        },
    )


def _item_records(listing: str, item: Item, me: int) -> list[Entry]:
    """Times are chosen so that each app lists the items in the order of their ids."""
    recent = _NOW - timedelta(days=item.id)
    match listing:
        case "payments" | "requests":
            other = (me + item.id % (len(_PEOPLE) - 1)) % len(_PEOPLE) + 1
            sender, receiver = (me, other) if item.source == "sent" else (other, me)
            model = "venmo.Transaction" if listing == "payments" else "venmo.PaymentRequest"
            fields = {"amount": item.number, "description": item.label, "private": item.flag}
            return [
                _entry(model, sender_id=sender, receiver_id=receiver, created_at=recent, updated_at=recent, **fields)
            ]
        case "alarms":
            fields = {"label": item.label, "snooze_minutes": item.number, "vibration": item.flag}
            return [_entry("phone.Alarm", user_id=me, time=f"{item.id + 5:02}:00", enabled=True, **fields)]
        case "notes":
            day = datetime(2023, 5, item.number, 9)
            fields = {"title": f"Note {item.id}", "content": NOTE_CONTENT, "tags": [item.label], "pinned": item.flag}
            return [_entry("simple_note.Note", user_id=me, created_at=day, updated_at=day, **fields)]
        case "songs":
            artist = ARTISTS.index(item.label) + 1
            fields = {"artist_ids": [artist], "album_id": artist if item.flag else None, "duration": item.number}
            model, when = ("SongLike", "liked_at") if item.source == "liked" else ("UserLibrarySong", "created_at")
            return [
                _entry("spotify.Song", title=f"Song {item.id}", genre="pop", release_date=_LONG_AGO, **fields),
                _entry(f"spotify.{model}", user_id=me, song_id=item.id, **{when: recent}),
            ]
        case _:
            day = datetime(2023, 5, item.number, 9)
            return [
                _entry("todoist.Project", user_id=me, name=f"Project {item.id}", color=item.label, created_at=day),
                _entry("todoist.ProjectCollaboratorLink", project_id=item.id, user_id=me, is_favorite=item.flag),
            ]
