"""A world that makes ids, reads the clock and works in a temporary folder can be repaired."""

import json
import uuid

import pytest

import curator
from curator import Call, Repair, Reply
from replay.protocols import Outcome, Result
from replay.records import Step
from replay.worlds.fresh_values import FreshValues
from replay.worlds.prefix import Diverged, replay_steps

DESK = '''
import tempfile, uuid
from datetime import datetime
from pathlib import Path

import curator


class Desk:
    @staticmethod
    def tasks():
        return [{"id": "t", "instruction": "Open a ticket, note it, close it and give its id."}]

    def __init__(self, task):
        self.tickets = {}

    @curator.tool
    def open(self) -> dict:
        """Open a ticket."""
        self.tickets[ticket := str(uuid.uuid4())] = "open"
        return {"id": ticket, "at": datetime.now(), "folder": tempfile.mkdtemp() if FILES else ""}

    @curator.tool
    def change(self, id: str, folder: str, state: str) -> str:
        """Change a ticket's state."""
        before, self.tickets[id] = self.tickets[id], state
        assert Path(folder).is_dir()
        return f"{id} was {before}"

    def check(self, reply):
        return self.tickets == {reply: "closed"}
'''


class Clerk:
    """It closes the ticket only if it has a hint."""

    name = "clerk"

    def __init__(self):
        self.read = []

    async def reply(self, request):
        results = [message.content for message in request.messages if message.role == "tool"]
        self.read += results
        if not results:
            return Reply("", 1, calls=[Call(name="open", arguments={})])
        ticket = json.loads(results[0])
        states = ["noted", "closed"][: 1 + any("Guidance:" in message.content for message in request.messages)]
        if len(results) > len(states):
            return Reply(ticket["id"], 1)
        arguments = {"id": ticket["id"], "folder": ticket["folder"], "state": states[len(results) - 1]}
        return Reply("", 1, calls=[Call(name="change", arguments=arguments)])


@pytest.mark.parametrize(("files", "fork"), [(False, True), (True, False)])
def test_it_is_repaired_and_both_sides_read_the_recorded_values(project, monkeypatch, files, fork):
    monkeypatch.setenv("TMPDIR", str(project.folder))
    (project.folder / "desk.py").write_text(f"FILES = {files}\n{DESK}")
    actor = Clerk()
    with curator.open_run(project.run, world="desk.py:Desk", actor=actor, settings={"engine.fork": fork}) as run:
        (failure,) = run.collect("all")
        (checked,) = run.check()
        rows = [run.replay(failure, Repair(step_id=step_id, repair_hint="Close it.")) for step_id in (1, 2)]
    assert (checked.status, checked.drift) == ("drifts", [0, 1])
    assert [row.drift for row in rows] == [[0], [0, 1]]
    assert all(pair.hint.passed and not pair.base.passed for row in rows for pair in row.pairs)
    ticket = json.loads(failure.steps[0].output)["id"]
    assert set(actor.read) == {failure.steps[0].output, f"{ticket} was open", f"{ticket} was noted"}


async def rerun(arguments, recorded, now):
    async def execute(action):
        return Outcome(results=[Result(now)])

    step = Step(reply="", code="", output="", calls=[Call(name="get", arguments=arguments, result=recorded)])
    return await replay_steps(execute, [step], fresh=FreshValues())


async def test_another_id_than_the_actor_asked_for_diverges():
    asked, other = str(uuid.uuid4()), str(uuid.uuid4())
    assert await rerun({}, asked, other) == [0]
    with pytest.raises(Diverged):
        await rerun({"id": asked}, asked, other)


async def test_a_result_may_be_cut_within_an_id_or_written_by_another_harness():
    old, new = str(uuid.uuid4()), str(uuid.uuid4())
    cut = "\n[cut: 90 characters in all]"
    assert await rerun({}, f"{old} {old[:11]}{cut}", f"{new} {new[:11]}{cut}") == [0]
    assert await rerun({}, repr({"id": old, "ok": True}), json.dumps({"ok": True, "id": new})) == [0]
