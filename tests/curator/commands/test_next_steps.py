"""From a served actor's failures to the gate, by pasting what the report says."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import curator as api
from curator.cli import terminal
from tests.curator.api.desk import Adviser
from tests.model_server import model_server

HINT, REASON, SENTENCE = "Pay before you finish.", "The bill is still open", "It finishes without paying."
WORLD = f"""
import curator

class Till:
    @staticmethod
    def tasks():
        splits = ["train"] * COUNT + ["dev"]
        return [{{"id": f"t{{n}}", "instruction": f"Settle {{n}}.", "split": own}} for n, own in enumerate(splits)]

    def __init__(self, task):
        self.paid = False

    @curator.tool
    def pay(self) -> str:
        "Pay the bill."
        self.paid = True
        return "paid"

    def check(self, reply):
        return {{"passed": self.paid, "reason": "Fine" if self.paid else "{REASON}"}}
"""


@pytest.fixture
def till(invoke, tmp_path, monkeypatch):
    """Collects a run, and gives what its model is asked other than as the actor."""
    asked = []

    def model(heard):
        if "tools" in heard.body:
            return ("pay", {}) if HINT in heard.text and not heard.called else "Done."
        asked.append(heard.text)
        return json.dumps({"step_id": 0, "repair_hint": HINT}) if "repair_hint" in heard.text else SENTENCE

    def collect(count, tasks):
        Path("till.py").write_text(WORLD.replace("COUNT", str(count)))
        flags = "--world", "till.py:Till", "--actor", "m", "--actor-url", server.url, "--set", "actor.top_p=0.9"
        invoke("collect", *flags, "--tasks", tasks, "--out", "my run")
        return asked

    monkeypatch.chdir(tmp_path)
    with model_server(model) as server:
        collect.curator = "--curator", "m", "--curator-url", server.url
        yield collect


def advice(invoke, folder="my run"):
    printed = invoke("report", folder).stdout.partition("What to do next")[2]
    return printed, re.findall(r"^   curator (.*)", printed, re.MULTILINE)


def test_every_command_works_when_pasted(till, invoke):
    asked = till(8, "t0,t1")
    invoke(*shlex.split(next(line for line in advice(invoke)[1] if line.startswith("repair"))))
    commands = [shlex.split(line) for line in advice(invoke)[1]]
    assert [words[0] for words in commands] == ["show", "lessons", "dataset", "report", "collect", "compare"]
    printed = [invoke(*words, *(["--episodes", 1] if words[0] == "lessons" else [])).stdout for words in commands]
    assert re.search(f"Model-written +{SENTENCE}", printed[3]) and "differ" in printed[-1]
    page = Path("my run/report.html").read_text()
    assert "Model-written, by m" in page and f"(cd {Path.cwd()} &amp;&amp; curator collect --" in page

    count = len(asked)
    (kind,) = json.loads(invoke("report", "my run", "--describe", "--json", "--kinds").stdout)["kinds"]
    assert kind["model_written"] == {"text": SENTENCE, "model": "m"} and len(asked) == count
    assert not any(REASON in text for text in asked)


def test_it_says_what_lessons_still_need_and_pastes_no_strangers_flags(till, invoke):
    till(3, "dev")
    invoke("repair", "my run", *till.curator)
    printed, commands = advice(invoke)
    assert "on a held-out task" in printed
    invoke(*shlex.split(next(line for line in commands if "--tasks train" in line)))
    invoke("repair", "my run-train", "--limit", 1, *till.curator)
    printed, commands = advice(invoke, "my run-train")
    assert "Add tasks of 5 more scenarios" in printed and not any(line.startswith("lessons") for line in commands)

    record = shutil.copytree("my run", Path("theirs")) / ".collection.json"
    record.write_text(record.read_text().replace("till.py", "theirs/till.py"))
    assert "till.py" not in advice(invoke, "theirs")[0]


def test_a_curator_sees_the_reason_only_when_told_to_and_its_rows_say_so(till, invoke):
    asked = till(1, "t0")
    assert "saw the check's reason" in invoke("repair", "my run", "--with-reason", *till.curator).stderr
    invoke("repair", "my run")
    assert [REASON in text for text in asked] == [True, False]
    rows = {row.system: row.saw_reason for row in api.read_run("my run").rows()}
    assert rows == {"Joint zero-shot": False, "Joint zero-shot (sees the check's reason)": True}


def test_a_curator_in_python_sees_the_reason_only_if_it_asks(till):
    class Reader(Adviser):
        def propose(self, trajectory, draw=0):
            return api.Repair(step_id=0, repair_hint=trajectory.verdict.reason or "None.")

    till(1, "t0")
    told = Reader("Told")
    told.sees_reason = True
    with api.open_run("my run") as run:
        rows = [run.repair(reader)[0] for reader in (Reader("Blind"), told)]
    assert [(row.repair.repair_hint, row.saw_reason) for row in rows] == [("None.", False), (REASON, True)]


def test_the_page_is_written_and_kept_fresh_though_nobody_reads_the_output(till, invoke, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    till(2, "t0")
    with monkeypatch.context() as patch:
        patch.setattr("curator.cli.report.print_summary", closed)
        invoke("report", "my run", status=1)
    page = Path("my run/report.html")
    assert "Settle 0." in page.read_text()
    monkeypatch.setattr("curator.cli.repair.print_repair", closed)
    invoke("replay", "my run", "--id", "t0", "--step", 0, "--hint", HINT, status=1)
    till(2, "t1")
    assert HINT in page.read_text() and "Settle 1." in page.read_text()


def test_redirected_progress_counts_branches_before_any_repair_is_done(till, invoke, monkeypatch):
    def flushed(lines):
        played(lines)
        lines.flush()

    till(1, "t0")
    played = terminal._Lines.branch_played
    monkeypatch.setattr(terminal._Lines, "branch_played", flushed)
    lines = invoke("repair", "my run", *till.curator).stderr.splitlines()
    assert {"Replaying repairs: 0/1, 2 branches played", "Replaying repairs: 1/1, 6 branches played"} <= set(lines)
