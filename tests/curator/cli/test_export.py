from types import SimpleNamespace

import pytest

from curator.commands.export import _keeping_earlier, export_runs
from replay.errors import BadInput
from replay.importers.trajectories import import_paths
from replay.progress import Progress
from replay.records import Message, Trajectory
from tests.replay.importers import writers


def test_an_export_may_grow_but_never_replaces_that_of_another_run(tmp_path, monkeypatch):
    monkeypatch.setenv("CANOPY_CURATOR_CACHE", str(tmp_path / "cache"))

    def export(name, *tasks, actor="a"):
        prompt = [Message(role="user", content="Go.")]
        played = [
            Trajectory(id=t, task_id=t, actor=actor, instruction="", messages=prompt, steps=[], verdict=None)
            for t in tasks
        ]
        with _keeping_earlier(tmp_path, name, played):
            (tmp_path / f"{name}-1.jsonl").touch()

    export("dev", "t_1")
    export("dev", "t_1", "t_2")
    export("test", "t_3")
    with pytest.raises(BadInput, match="would lose 1 episode"):
        export("dev", "t_1")
    with pytest.raises(BadInput, match="would lose 2 episode"):
        export("dev", "t_1", "t_2", actor="b")
    (tmp_path / "dev-1.jsonl").unlink()
    export("dev", "t_1")


def test_imported_swe_logs_are_not_exported_as_empty_patches(tmp_path, refusal):
    talk = writers.Talk("S", "Fix it.", [writers.Reply("Look.", calls=[("ls", "a")])])
    import_paths(
        [writers.save(tmp_path / "a.json", writers.mini(writers.text_messages(talk), resolved=True))], tmp_path / "run"
    )
    assert "holds no patches" in " ".join(refusal("export", tmp_path / "run", "--out", tmp_path / "out").split())


async def test_an_export_replaces_only_its_own_unchanged_files(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CANOPY_CURATOR_CACHE", str(tmp_path_factory.mktemp("cache")))

    async def export(text):
        async def write(runs, folder, name, progress):
            for number in (1, 2):
                (folder / f"{name}-{number}.jsonl").write_text(text)
            return [f"score {folder}/{name}-1.jsonl"]

        return await export_runs(SimpleNamespace(export=write), [], tmp_path, "dev", Progress())

    (second := tmp_path / "dev-2.jsonl").write_text("mine")
    with pytest.raises(BadInput, match=r"dev-2\.jsonl is not known to be this command's"):
        await export("a")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    second.unlink()
    assert await export("a") == await export("b") == [f"score {tmp_path}/dev-1.jsonl"]
    second.write_text("edited")
    with pytest.raises(BadInput, match="has been changed"):
        await export("c")
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["b", "edited"]
