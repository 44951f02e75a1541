import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from replay.store.run import read_run
from tests.model_server import model_server

HINT = "Write a note before you close it."


def clerk(heard):
    """It opens a ticket and closes it. Only with the hint in sight does it write a note first, and then close."""
    if heard.body["model"] == "critic":
        return json.dumps({"step_id": 1, "repair_hint": HINT})
    if "tools" not in heard.body:
        return "It is urgent."
    ticket = {"ticket": "".join(re.findall(r"ticket (T7|\w{32})", heard.text)[:1])}
    if "So far" in heard.text:
        return "Closed." if "close" in heard.text else ("close", ticket)
    plan = ["open", "note", "close"] if HINT in heard.text else ["open", "close"]
    return (plan[len(heard.called)], ticket) if len(heard.called) < len(plan) else "Closed."


class Desk:
    """A folder with a program in it, and the commands on it."""

    hint = HINT

    def __init__(self, curator, server, folder):
        self.curator, self.server, self.folder, self.run = curator, server, folder, folder / "runs" / "first"
        self.command = f"{shlex.quote(sys.executable)} -S agent.py"
        shutil.copy(Path(__file__).with_name("plain_agent.py"), folder / "plain_agent.py")
        self.write("main()")

    def write(self, program):
        (self.folder / "agent.py").write_text(f"from plain_agent import *\n{program}\n")

    def tasks(self, *tasks):
        lines = ({"id": f"t{number}", "instruction": "Handle my case."} | task for number, task in enumerate(tasks))
        (self.folder / "tasks.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def collect(self, *flags, outside="separate", url=True, **options):
        if not (self.folder / "tasks.jsonl").exists():
            self.tasks({})
        flags = (*flags, *(["--outside", outside] if outside else []), *(["--actor-url", self.server.url] * url))
        given = ("--agent", self.command, "--tasks-file", "tasks.jsonl", "--out", self.run)
        return self.curator("collect", *given, *flags, **options)

    def repair(self, *flags, **options):
        return self.curator(
            "repair", self.run, "--curator", "critic", "--curator-url", self.server.url, *flags, **options
        )

    def stored(self, kind):
        with read_run(self.run) as run:
            return list(getattr(run, kind))

    def outcomes(self):
        """For each row, how many of its HINT branches passed, and how many of its BASE branches."""
        rows = sorted((row for row in self.stored("rows") if row.complete), key=lambda row: row.task_id)
        return [(sum(p.hint.passed for p in row.pairs), sum(p.base.passed for p in row.pairs)) for row in rows]


@pytest.fixture
def desk(curator, tmp_path, monkeypatch):
    (folder := tmp_path / "agent").mkdir()
    monkeypatch.chdir(folder)
    with model_server(clerk) as server:
        yield Desk(curator, server, folder)
