"""Write an AppWorld root from a JSON description, through AppWorld's own models. See ../builder.py."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from appworld.apps import get_all_apps
from appworld.collections.api_docs import ApiDocCollection
from appworld.collections.models import ModelCollection
from appworld.common.constants import DB_VERSION

from .internals.layout import local_apps

DATA = Path("data")


def build(description: dict[str, Any]) -> None:
    # Records are stamped with the time of their creation, so a frozen clock makes every build identical.
    local_apps.set_local_date_and_time(datetime.fromisoformat(description["datetime"]))
    for app, docs in ApiDocCollection.build(tuple(get_all_apps(skip_admin=True))).items():
        signed = {name: {**doc, "canary_string": ""} for name, doc in docs.items()}
        _write(DATA / "api_docs" / "standard" / f"{app}.json", json.dumps(signed))

    base = ModelCollection.load(":memory:base", load_apps=get_all_apps(), create_db=True)
    _create(base, description["records"])
    base.save(str(DATA / "base_dbs"), format="full")

    for task in description["tasks"]:
        _build_task(task, description["datetime"])
    for split, task_ids in description["splits"].items():
        _write(DATA / "datasets" / f"{split}.txt", "\n".join(task_ids) + "\n")


def _build_task(task: dict[str, Any], now: str) -> None:
    folder = DATA / "tasks" / task["id"]
    apps = sorted({record["model"].partition(".")[0] for record in task["records"]})
    models = ModelCollection.load(":memory:draft", str(DATA / "base_dbs"), load_apps=apps)
    models.restart_db_tracker()
    _create(models, task["records"])
    models.save(str(folder / "dbs"), format="changes")
    local_apps.clear_local_dbs_cache(":memory:draft")
    for app in get_all_apps():
        (folder / "dbs" / f"{app}.jsonl").touch()

    specs = {"instruction": task["instruction"], "supervisor": task["supervisor"], "datetime": now}
    _write(folder / "specs.json", json.dumps({**specs, "db_version": DB_VERSION}))
    _write(folder / "ground_truth" / "evaluation.py", task["evaluation"])
    for name in ("public_data", "private_data", "answer", "test_data"):
        _write(folder / "ground_truth" / f"{name}.json", json.dumps(task[name]))
    _write(folder / "ground_truth" / "metadata.json", json.dumps({"mode": "minimal", **task["metadata"]}))


def _create(models: Any, records: list[dict[str, Any]]) -> None:
    for record in records:
        app, name = record["model"].split(".")
        moments = {key: datetime.fromisoformat(value) for key, value in record["moments"].items()}
        models[app][name].create_save(**record["fields"], **moments)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
