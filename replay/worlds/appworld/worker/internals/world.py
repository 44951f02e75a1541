"""A world that opens quickly in a fork of a warm parent, and writes no files."""

import re
from contextlib import suppress
from typing import Any, ClassVar

from appworld import AppWorld, environment, evaluator
from appworld import requester as requesting
from appworld.collections.apis import ApiCollection
from appworld.environment import TRUE_AVAILABLE_IMPORTS, Config, InteractiveShellEmbed, SafetyGuard
from appworld.ground_truth import GroundTruth
from appworld.requester import Requester
from appworld.task import Task

from . import calls, routes, tables
from .deferring import deferred
from .layout import APPS, LACKING, TESTED, databases, imports

_INSERT = re.compile(r"INSERT INTO (\w+)")
_A_TASK = """
INSERT INTO supervisors (id, first_name, last_name, email, phone_number, birthday)
VALUES (1, 'A', 'B', 'a@example.com', '5550100000', '1990-01-01');
INSERT INTO tasks (supervisor_id, instruction, answer) VALUES (1, 'Rehearse.', 'null');
"""
VERIFIER_DOORS = ((GroundTruth, "load"), (Task, "load"), (evaluator, "evaluate_task"), (AppWorld, "evaluate"))


class QuietWorld(AppWorld):  # type: ignore[misc]
    """AppWorld without the files that it otherwise writes after every step."""

    clients: ClassVar[dict[tuple[str, ...], Any]] = {}
    """The apps' client, built in the warm parent. Opening a world would otherwise build it again."""

    def __init__(self, task_id: str, base: tables.Base, **arguments: Any) -> None:
        base.adopt(task_id)
        self._adopted = dict(databases.CachedDBHandler.cache)
        # AppWorld loads a start state too, only to close it at once.
        start, end = tables.home(task_id, tables.START), tables.home(task_id)
        for path, database in self._adopted.items():
            databases.CachedDBHandler.set(path.replace(end, start), *database)
        super().__init__(task_id, **arguments)

    def initialize(self) -> None:
        """It begins by closing every database in the cache."""
        cache = databases.CachedDBHandler.cache
        for path in [path for path, database in cache.items() if database in self._adopted.values()]:
            del cache[path]
        super().initialize()

    def _execute_preamble(self) -> None:
        databases.CachedDBHandler.cache.update(self._adopted)
        Requester.clients.update({apps: client.__enter__() for apps, client in self.clients.items()})
        super()._execute_preamble()

    def _prepare_directories(self) -> None:
        pass

    def _save_state(self, directory: str) -> None:
        pass

    def save_logs(self) -> None:
        self.environment_io.clear()

    def task_completed(self) -> bool:
        """A task that has a status is what the API call would find."""
        if TESTED and (task := imports.import_models_module("supervisor").Task.first()):
            return task.status is not None
        return bool(super().task_completed())


class Validators:
    """A model builds its validator when its first record is created, which takes longer than most steps."""

    def __init__(self) -> None:
        self._marks = {}
        with suppress(*LACKING):
            for app in APPS:
                for _, model in imports.import_models_module(app).SQLModel.names_and_models():
                    self._marks[app, model.__tablename__] = deferred.add(model.validator)

    def mark(self, app: str, changes: list[Any]) -> None:
        for statement, _, _ in changes:
            if (insert := _INSERT.match(statement)) and (app, insert[1]) in self._marks:
                self._marks[app, insert[1]]()


def warm_apis() -> None:
    """Import and start the apps, which load much on first use."""
    if TESTED:
        from . import plain_http

        routes.defer_routes()
        routes.skip_docs()
        calls.answer_directly()
        plain_http.skip_http()
        plain_http.remember_tokens()
    # Starting them reads no table, so empty databases do.
    source = ":memory:warm" if TESTED else "data/base_dbs"
    apis, requester = ApiCollection.load(":memory:warm", source, load_apps=APPS)
    for app in APPS:
        requester.get(f"/{app}/", raise_on_failure=False)
        with suppress(*LACKING):
            requesting._get_api_name_to_doc(app, include_private_apis=True)
    QuietWorld.clients[requester.apps] = requester.client
    apis.close()
    tables.forget_databases()


def warm_completion(base: tables.Base) -> None:
    """Nearly every branch completes its task, which no prefix has done. So each would compile that SQL itself."""

    def complete() -> None:
        for client in QuietWorld.clients.values():
            client.post("/supervisor/message", json={"answer": "done"})
        imports.import_models_module("supervisor").Task.first()

    base.rehearse("supervisor", _A_TASK, complete)


def warm_shell() -> None:
    """IPython too loads much on first use. A second shell is left unused, for a fork to open its world with."""
    config = Config(HistoryManager={"enabled": False})
    InteractiveShellEmbed(config=config).run_cell(TRUE_AVAILABLE_IMPORTS)
    SafetyGuard().is_syntax_safe("print(1)")
    if TESTED:
        from .syntax import QuickGuard

        shell, guard = InteractiveShellEmbed(config=config), QuickGuard()
        environment.InteractiveShellEmbed, environment.SafetyGuard = lambda config: shell, lambda: guard
