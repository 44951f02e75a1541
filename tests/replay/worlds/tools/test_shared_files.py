"""Episodes that use one file take turns, and all others run at once."""

import pytest

_JSON = {
    "top": "from pathlib import Path\nSTATE = Path('state')",
    "init": "STATE.write_text('0')",
    "add": "STATE.write_text(str(count := int(STATE.read_text()) + 1)); return count",
    "check": "return STATE.read_text() == '2'",
}
_ADD = "DB.execute('INSERT INTO added VALUES (1)'); DB.commit(); return COUNT(DB)"
_SQL = "import sqlite3\nCOUNT = lambda db: db.execute('SELECT count(*) FROM added').fetchone()[0]\n"
_RESET = "DB.executescript('PRAGMA journal_mode = {}; CREATE TABLE IF NOT EXISTS added (n); DELETE FROM added')"
_CONNECT = "DB = sqlite3.connect('state.db'); "


def in_sqlite(top="", init=""):
    return {"top": _SQL + top, "init": init, "add": _ADD, "check": "return COUNT(DB) == 2"}


WORLDS = {
    "a file": _JSON,
    "a file that is replaced": _JSON
    | {"add": "Path(self.task).write_text(str(int(STATE.read_text()) + 1)); Path(self.task).replace(STATE); return 0"},
    "a log that the check reads": _JSON
    | {
        "init": "STATE.unlink(missing_ok=True)",
        "add": "STATE.open('ab', buffering=0).write(b'+'); return 0",
        "check": "return STATE.exists() and STATE.read_text() == '++'",
    },
    "a log that the import opens": {
        "top": "LOG = open('log', 'a', buffering=1)",
        "init": "LOG.truncate(0)",
        "add": "LOG.write('added\\n'); return 0",
        "check": "return len(open('log').readlines()) == 2",
    },
    "memory that the import maps": {
        "top": "import mmap\nCOUNT = mmap.mmap(-1, 1)",
        "add": "COUNT[0] += 1; return COUNT[0]",
        "check": "return COUNT[0] == 2",
    },
    "a queue that the import makes": {
        "top": "import os\nOUT, IN = os.pipe()",
        "add": "return os.write(IN, b'+')",
        "check": "os.write(IN, b'.'); return os.read(OUT, 99) == b'++.'",
    },
    "a place in a file that no attribute holds": {
        "init": "global FILE; FILE = open(__file__, 'rb', buffering=0)",
        "add": "return len(FILE.read(1))",
        "check": "return FILE.tell() == 2",
    },
    "a folder": {
        "top": "import os, shutil, uuid",
        "init": "shutil.rmtree('box', ignore_errors=True); os.mkdir('box')",
        "add": "open(f'box/{uuid.uuid4()}', 'w').close(); return 0",
        "check": "return len(os.listdir('box')) == 2",
    },
    **{
        f"sqlite, {mode}": in_sqlite(init="global DB; " + _CONNECT + _RESET.format(mode))
        for mode in ("DELETE", "WAL", "OFF")
    },
    "a transaction that is never committed": in_sqlite(
        top=f"import os\nif not os.path.exists('state.db'): {_CONNECT}{_RESET.format('WAL')}; DB.close()",
        init="global DB; DB = sqlite3.connect('state.db', timeout=0.1)",
    )
    | {"add": _ADD.replace("DB.commit(); ", "")},
    "a connection made at import": in_sqlite(top=_CONNECT, init=_RESET.format("DELETE")),
    "a database reset at import": in_sqlite(top=_CONNECT + _RESET.format("DELETE")),
}


@pytest.mark.parametrize("kept_in", WORLDS)
def test_a_hint_that_always_works_always_passes(project, kept_in):
    project.write(**WORLDS[kept_in], tasks=2 if "import" in kept_in else 4)
    played = project.collect()
    assert [trajectory.verdict.passed for trajectory in played] == [False] * len(played)
    assert project.repair() == (3 * len(played), 0)


def test_a_thread_that_the_import_starts_serves_every_episode(project):
    project.write(
        top="from concurrent.futures import ThreadPoolExecutor\n(POOL := ThreadPoolExecutor(1)).submit(int).result()",
        add="self.count = POOL.submit(sum, [self.count, 1]).result(20); return self.count",
        tasks=2,
    )
    assert all(trajectory.verdict.passed for trajectory in project.collect(perfect=True))


@pytest.mark.parametrize(
    "init",
    [
        "pass",
        "open(tempfile.mkdtemp(dir='.') + '/mine', 'w').close()",
        "open('log', 'a').write('opened')",
        "tempfile.mkdtemp(dir='.'); importlib.util.find_spec('not_installed')",
        "sqlite3.connect('catalogue.db').execute('SELECT * FROM sqlite_master').fetchall()",
    ],
    ids=["memory", "files of its own", "one log", "an import beside them", "one database that is only read"],
)
def test_episodes_that_share_nothing_wait_together_whatever_the_cores(project, meeting, init):
    """No tool returns until all 24 have been called."""
    project.write(
        top="import importlib.util, sqlite3, tempfile, urllib.request\n"
        "with sqlite3.connect('catalogue.db') as db: db.execute('CREATE TABLE IF NOT EXISTS items (n)')\ndb.close()",
        init=init,
        add=f"return urllib.request.urlopen({meeting(24)!r}).status",
        tasks=24,
    )
    assert {trajectory.steps[0].output for trajectory in project.collect(outside="separate")} == {"200"}
