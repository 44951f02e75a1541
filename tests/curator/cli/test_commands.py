import json
import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from benchmarks.rig import Raw, serve_chat, sloppy_solver
from replay.files import bundled


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "curator", "--help"], capture_output=True, text=True
    )
    assert "replay" in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


def test_the_demo_runs_from_a_wheel_outside_the_checkout(curator, tmp_path, lines):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=bundled(""), check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = "from replay.files import bundled; print(bundled('adapters'))"
    assert str(tmp_path) in subprocess.check_output([sys.executable, "-c", where], text=True, **options)

    printed = curator.process("demo", **options).stdout
    for part in ("not AppWorld benchmark scores", "Guidance: ", "HINT branch", "BASE branch"):
        assert part in printed
    assert (tmp_path / printed.splitlines()[-1].removeprefix("The report: ")).is_file()
    system = curator.json("report", tmp_path / "runs/demo")["systems"]["Joint SFT"]
    assert system["macro"]["n"] >= 30 and system["intervals"]["macro"]["mean_u"][0] > 0
    assert len(lines(tmp_path / "runs/demo/branches.jsonl")) == 6 * system["macro"]["paired"]


def test_replay_prints_and_stores_its_row(curator, run, failure, lines):
    step = len(failure["steps"]) - 1
    row = curator.json("replay", run, "--id", failure["id"], "--step", step, "--hint", "One. Two. Three is allowed.")
    assert (row["status"], [pair["seed"] for pair in row["pairs"]]) == ("ok", [101, 102, 103])
    assert lines(run / "rows.jsonl") == [row]
    shown = curator("show", run, "--id", failure["id"]).stdout
    assert all(step["code"] in shown for step in failure["steps"]) and "Three is allowed" in shown


def test_repair_with_an_endpoint_keeps_invalid_output_and_retries_only_quarantines(curator, run, tasks, lines):
    solver, asked, down = sloppy_solver(list(tasks.values())), [], True

    def answer(request):
        asked.append(request)
        text, curating = json.dumps(request["messages"]), request["model"] == "curator"
        if curating and "Spotify library" in text:
            return "I would rather not."
        lost = "vibrating" in text if curating else "pinned notes" in text and "Guidance" in text
        return Raw(503) if lost and down else solver(request)

    with serve_chat(answer) as url:
        flags = ["--curator", "curator", "--curator-url", url, "--actor-url", url]
        flags += ["--set", "actor.retry_seconds=0.2", "--set", "curator.retry_seconds=0.2"]
        secret = {"OPENAI_API_KEY": "sk-never-stored"}
        macro = curator.json("repair", run, *flags, status=3, env=secret)["systems"]["Joint zero-shot"]["macro"]
        rows = lines(run / "rows.jsonl")
        statuses = {row["task_id"]: row["status"] for row in rows}
        expected = {
            "songs-01_1": "invalid",
            "alarms-01_1": "quarantined",
            "notes-01_1": "quarantined",
            "notes-04_1": "ok",
        }
        assert statuses.items() >= expected.items() and macro["n"] + macro["quarantined"] == len(rows)
        assert {row["raw"] for row in rows if row["status"] == "invalid"} == {"I would rather not."}
        assert not any("sk-never" in path.read_text() for path in run.iterdir())

        down, asked[:] = False, []
        macro = curator.json("repair", run)["systems"]["Joint zero-shot"]["macro"]
    assert (macro["n"], macro["quarantined"], len(lines(run / "rows.jsonl"))) == (len(rows), 0, len(rows))
    texts = [json.dumps(request["messages"]) for request in asked]
    assert texts and all("vibrating" in text or ("pinned notes" in text and "Guidance" in text) for text in texts)


def test_sweep_shows_where_a_wrong_write_made_it_unrecoverable(curator, few, tasks, tmp_path):
    solver = sloppy_solver([tasks["alarms-04_1"]])

    def answer(request):
        hinted = "Guidance" in json.dumps(request["messages"])
        return solver(request).replace(
            "for r in rows:", "for r in rows:" if hinted else "for r in rows + [dict(alarm_id=n) for n in range(1, 8)]:"
        )

    with serve_chat(answer) as url:
        curator(
            "collect",
            "--tasks",
            "alarms-04_1",
            "--out",
            tmp_path,
            "--appworld-root",
            few.path,
            "--actor",
            "m",
            "--actor-url",
            url,
        )
        sweep = curator.json("sweep", tmp_path, "--id", "alarms-04_1", "--hint", "Only those.", "--samples", 4)
    assert [point["base"]["passed"] for point in sweep["steps"]] == [0] * 5
    assert [point["hint"]["passed"] > 0 for point in sweep["steps"]] == [True, True, True, True, False]
    assert sweep["last_recoverable"] == 3 and sweep["seeds"] == [101, 102, 103, 104]
    assert [step["wrote"] for step in curator.json("show", tmp_path, "--id", "alarms-04_1")["steps"]] == [0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show {new}", "is not a run"),
        ("repair {new}", "is not a run"),
        ("report {new}.jsonl", "cannot read"),
        ("report {run}/trajectories.jsonl", "line 1 is not a valid Row"),
        ("eval {new}.toml", "cannot read"),
        ("collect --tasks dev --out {new} --appworld-root {new}", "is not a folder"),
        ("collect --tasks dev --out {new} --appworld-root {root}", "no default actor"),
        ("collect --tasks dev --out {new} --appworld-python {new}", "not an executable"),
        ("collect --tasks dev --out {new} --actor {new}", "is not a folder"),
        ("collect --tasks dev --out {new} --actor {run}", "holds no model"),
        ("collect --tasks dev --out {new} --actor-url http://127.0.0.1/v1", "needs --actor"),
        ("collect --tasks devv --out {new}", "Did you mean dev?"),
        ("collect --tasks alarms-01_1,82e2fac_1 --out {new}", "'82e2fac_1' is neither a split nor a task"),
        ("collect --tasks dev --out {run}/run.json", "is a file"),
        ("collect --tasks few --out {run} --max-turns 7", "actor.max_turns was 50 and is now 7"),
        (
            "repair {run} --curator adapters/base --set actor.temperature=0.9",
            "actor.temperature was 0.6 and is now 0.9",
        ),
        ("repair {run}", "no default curator"),
        ("repair {run} --set curator=3", "curator = 3"),
        ("repair {run} --set seeds=[1,1,2]", "different seeds"),
        ("replay {run} --id nothing_1 --step 0 --hint Go.", "no trajectory or task 'nothing_1'"),
        ("replay {run} --id {id} --step 14 --hint Go.", "step 14 is out of range"),
        ("replay {run} --id {id} --step -1 --hint Go.", "step -1 is out of range"),
        ("replay {run} --id {id} --step 0 --hint=", "the hint is empty"),
        ("replay {run} --id {id} --step 0 --hint " + "x" * 8001, "the limit is 8000"),
    ],
    ids=lambda value: value[:50],
)
def test_bad_input_gets_one_line_and_changes_nothing(refusal, run, few, failure, tmp_path, command, message):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before, names = contents(), {"new": tmp_path / "new", "run": run, "root": few.path, "id": failure["id"]}
    said = refusal(*(word.format(**names) for word in command.split()))
    (line,) = (line for line in said.splitlines() if not line.startswith("warning"))
    assert line.startswith("error: ") and message in line
    assert contents() == before


def test_an_unreachable_endpoint_stops_the_run_and_is_not_remembered(curator, tmp_path, monkeypatch):
    monkeypatch.setattr("replay.endpoints.retries._FIRST_CONTACT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        done = curator("collect", "--tasks", "dev", "--out", tmp_path, "--actor", "m", "--actor-url", url, status=1)
    assert done.stderr.count("error:") == 1 and f"cannot reach {url}" in done.stderr
    assert Path(tmp_path / "trajectories.jsonl").read_text() == ""
    assert curator.json("collect", "--tasks", "notes-01_1", "--out", tmp_path)["quarantined"] == 0
