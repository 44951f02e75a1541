"""What a user is told of a folder that is full, or is not what a command needs."""

import errno
import os
import tempfile

import pytest

from curator.evaluation.pool import read_pool
from curator.training.folder import training_folder
from curator.training.label_files import find_labels
from replay.errors import BadInput, Fatal
from replay.files import write_atomically
from replay.store.output_folder import replacing, write_view
from replay.store.run import require_run, write_run
from replay.worlds.scratch import scratch_folder


def test_a_full_disk_names_the_file_that_was_being_written(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "pool.jsonl").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError) as failure:
        write_atomically(path, [b"new"])
    assert (failure.value.filename, path.read_text(), len([*tmp_path.iterdir()])) == (str(path), "old", 1)


def test_a_full_temporary_folder_is_named_and_not_the_source_of_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(Fatal, match=f"temporary folder {tmp_path} is full.*TMPDIR"), scratch_folder() as scratch:
        raise OSError(errno.ENOSPC, "No space left on device", "/data/source", None, str(scratch / "copy"))
    with pytest.raises(OSError, match="elsewhere"), scratch_folder():
        raise OSError(errno.ENOSPC, "No space left on device", "/elsewhere/run.json")


@pytest.mark.parametrize("read", [read_pool, require_run, lambda path: find_labels(str(path))])
def test_advice_never_sends_output_to_a_place_that_would_be_refused(tmp_path, read):
    with write_run(run := tmp_path / "run"):
        pass
    for place in (run, run / "rows.jsonl", tmp_path, new := tmp_path / "new"):
        if (read, place) != (require_run, run):
            with pytest.raises(BadInput) as refusal:
                read(place)
            assert str(refusal.value).endswith(f"--out {place}") == (place == new)
    with pytest.raises(BadInput, match=f"curator pool {run} --out {run}-pool"):
        read_pool(run)


@pytest.mark.parametrize("name", ["run.json", "training.json"])
@pytest.mark.parametrize("text", ['{"lr": 0.1}', '[{"prompt": "Hi"}]', '{"a": 1}\n{"a": 2}\n'])
def test_a_users_file_does_not_make_a_folder_ours_by_its_name(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput), write_run(tmp_path) if name == "run.json" else training_folder(tmp_path, {}, "*.pt"):
        pass
    assert (tmp_path / name).read_text() == text


def save(folder, weights):
    with replacing(folder) as draft:
        (draft / "weights").write_text(weights)


@pytest.mark.parametrize("name", ["weights", "notes.md"])
def test_a_model_that_the_user_has_changed_is_refused_before_training(tmp_path, name):
    with training_folder(tmp_path, {}, "*.pt"):
        (tmp_path / "checkpoint.pt").touch()
        save(tmp_path / "final", "1")
        save(tmp_path / "final", "2")
    (tmp_path / "final" / name).write_text("mine")
    with pytest.raises(BadInput, match=name), training_folder(tmp_path, {}, "*.pt"):
        pytest.fail("training began")
    assert (tmp_path / "final" / name).read_text() == "mine"


def test_a_model_with_no_receipt_is_kept_beside_the_new_one(tmp_path):
    (tmp_path / "final").mkdir()
    (tmp_path / "final" / "weights").write_text("1")
    save(tmp_path / "final", "2")
    assert [(tmp_path / name / "weights").read_text() for name in ("final-old", "final")] == ["1", "2"]


def test_a_plot_gets_another_name_once_the_user_has_changed_it(tmp_path):
    write_view(path := tmp_path / "curves.png", [b"1"], keep_older=True).write_text("mine")
    assert {write_view(path, [new], keep_older=True).name for new in (b"2", b"3")} == {"curves-new.png"}
    assert path.read_text() == "mine"
