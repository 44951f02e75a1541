import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curator.evaluation.pool import read_pool
from curator.evaluation.summary import summarise
from curator.training.label_files import find_labels
from replay.errors import BadInput, Fatal
from replay.limits import MAX_RECORDS_FILE_BYTES, MAX_STEPS
from replay.records import FAILED, Message, Proposal, Step, StoredProposal, Trajectory
from replay.store.jsonl import Log, read_records
from replay.store.run import read_run, write_run

FORMAT_1 = Path(__file__).parents[2] / "stored" / "format_1"


def stored(key, text=""):
    return StoredProposal(system="s", trajectory_id=key, proposal=Proposal(raw=text, repair=None))


def open_log(path):
    return Log(path, StoredProposal, lambda record: record.trajectory_id, writable=True)


def trajectory(name, task_id="t_1", verdict=FAILED):
    opening = [Message(role="user", content="")]
    return Trajectory(id=name, task_id=task_id, actor="a", messages=opening, steps=[], verdict=verdict)


@given(st.lists(st.text(max_size=20), min_size=1, max_size=4), st.data())
def test_a_file_cut_anywhere_loses_only_the_torn_line(tmp_path_factory, texts, data):
    path, records = tmp_path_factory.mktemp("log") / "log.jsonl", [stored(str(n), text) for n, text in enumerate(texts)]
    log = open_log(path)
    for record in records:
        log.put(record)
    assert list(read_records(path, StoredProposal)) == records, "each is on disk before the log is closed"
    log.close()
    whole = path.read_bytes()
    size = data.draw(st.integers(0, len(whole)))
    os.truncate(path, size)

    log = open_log(path)
    log.put(stored("new"))
    log.close()
    assert list(read_records(path, StoredProposal)) == [*records[: whole[: size + 1].count(b"\n")], stored("new")]


def test_a_replaced_record_ends_up_on_one_line_and_unknown_fields_are_kept(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text(json.dumps(stored("a").model_dump() | {"later": 1}) + "\n")
    log = open_log(path)
    for record in (stored("b", "old"), stored("b", "new")):
        log.put(record)
    log.close()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(line.get("later"), line["proposal"]["raw"]) for line in lines] == [(1, ""), (None, "new")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"format": 1, "sys', r"line 2 is not valid JSON \(Unterminated string starting at column 15"),
        ('{"format": 2}', "line 2 has format 2.*Upgrade"),
        ('{"system": "s"}', "line 2 is not a valid StoredProposal record: trajectory_id"),
    ],
)
def test_damage_before_the_end_is_named_and_nothing_is_touched(tmp_path, line, message):
    path, good = tmp_path / "log.jsonl", stored("a").model_dump_json()
    path.write_text(content := f"{good}\n{line}\n{good}\n")
    with pytest.raises(BadInput, match=message):
        open_log(path)
    assert path.read_text() == content


def test_a_file_whose_lines_end_in_cr_is_not_taken_for_one_torn_line(tmp_path):
    (tmp_path / "log.jsonl").write_bytes((stored("a").model_dump_json() + "\r").encode() * 2)
    with pytest.raises(BadInput, match="line 1 is not one JSON object"):
        open_log(tmp_path / "log.jsonl")


def test_what_is_past_a_limit_is_refused(tmp_path):
    path = tmp_path / "trajectories.jsonl"
    long = trajectory("a").model_dump() | {"steps": [Step(reply="", code="", output="").model_dump()] * (MAX_STEPS + 1)}
    path.write_text(json.dumps(long) + "\n")
    with pytest.raises(BadInput, match="at most 1000"):
        list(read_records(path, Trajectory))
    for size, message in ((2**27, "64 MiB"), (MAX_RECORDS_FILE_BYTES + 1, "4 GiB")):
        os.truncate(path, 0)
        os.truncate(path, size)
        with pytest.raises(BadInput, match=message):
            list(read_records(path, Trajectory))


def test_a_run_has_one_writer_and_any_readers(tmp_path):
    with write_run(tmp_path) as run:
        run.trajectories.put(trajectory("a"))
        with pytest.raises(Fatal, match="another command"), write_run(tmp_path):
            pass
        with read_run(tmp_path) as reader:
            assert len(reader.trajectories) == 1
    with write_run(tmp_path) as again:
        assert len(again.trajectories) == 1


def test_a_folder_of_other_things_is_not_made_a_run(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(BadInput, match="holds other files"), write_run(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_an_identity_is_fixed_by_the_first_verdict(tmp_path):
    with write_run(tmp_path) as run:
        run.bind("a", {"actor.temperature": 6}, {})
        run.trajectories.put(trajectory("x", verdict=None))
        run.bind("a", {"actor.temperature": 0.6}, {})
        run.trajectories.put(trajectory("x"))
        with pytest.raises(BadInput, match=r"actor\.temperature was 0\.6 and is now 0\.9"):
            run.bind("a", {"actor.temperature": 0.9}, {})


def test_a_task_stands_for_its_only_failure(tmp_path):
    with write_run(tmp_path) as run:
        for record in (trajectory("x"), trajectory("y", verdict=None), trajectory("p", "u_1"), trajectory("q", "u_1")):
            run.trajectories.put(record)
        assert run.find("t_1").id == "x"
        with pytest.raises(BadInput, match="p, q"):
            run.find("u_1")


def test_what_format_1_stored_opens_whole(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "stored")
    with read_run(folder / "run") as run:
        assert run.header.model_dump(exclude_unset=True) == json.loads((folder / "run/run.json").read_text())
        for name in ("trajectories", "branches", "proposals", "rows"):
            lines = [json.loads(line) for line in (folder / "run" / f"{name}.jsonl").read_text().splitlines()]
            assert lines and [record.model_dump(exclude_unset=True) for record in getattr(run, name)] == lines
        assert summarise(run.rows).systems["Curator"].macro["n"] == 1
    assert len(list(read_pool(folder / "pool").trajectories())) == 1
    assert len(find_labels(str(folder / "labels")).examples()) == 1


def test_a_long_file_takes_no_memory_for_its_records_and_is_counted_after_closing(tmp_path):
    class Uncached(Step, cache_strings=False):
        """Pydantic otherwise keeps a fixed number of short strings."""

    path = tmp_path / "steps.jsonl"
    path.write_text("".join(f'{{"reply": "{n % 20_000}", "code": "{n}", "output": ""}}\n' for n in range(20_001)))
    tracemalloc.start()
    log = Log(path, Uncached, lambda step: (step.reply, 1, None), writable=False)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 10 * len(log) and next(iter(log)).code == "20000" and log.get(("7", 1, None)).code == "7"
    log.close()
    assert len(log) == 20_000


def test_a_full_temporary_folder_is_named_and_loses_no_record(tmp_path):
    log = Log(path := tmp_path / "steps.jsonl", Step, lambda step: step.reply, writable=True)
    log.put(Step(reply="twice", code="", output=""))
    log.put(Step(reply="twice", code="", output=""))
    log._spans._index.execute("PRAGMA max_page_count = 1")
    with pytest.raises(Fatal, match="index in the temporary folder"):
        log.put(Step(reply="long" * 10_000, code="", output=""))
    log.close()
    assert len(list(read_records(path, Step))) == 3
