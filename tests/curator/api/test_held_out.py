"""What is learned from, and what is written over, in a world with many kinds of split."""

import json
import shutil
from pathlib import Path

import pytest

import curator
from benchmarks.rig import serve_chat
from curator.commands.train_curator import labels_for
from curator.training.recipes import SftConfig
from replay.files import digest
from tests.curator.api.desk import HINT, Adviser

pytestmark = pytest.mark.slow
WORLD = '''
import curator

class Till:
    @staticmethod
    def tasks():
        return [{{"id": name, "instruction": f"Refund {{name}}.", **more}} for name, more in {tasks!r}.items()]

    def __init__(self, task):
        pass

    @curator.tool
    def look(self) -> str:
        """Look."""
        return "nothing"

    def check(self, reply):
        return reply == "Refunded."
'''
TRAINED = {f"t{number}": {"split": "train"} for number in range(6)} | {"f": {"split": "fit"}, "none": {}}
HELD = {name: {"split": name} for name in ("dev", "val", "eval", "holdout", "blind")}
TASKS = TRAINED | HELD | {"v": {"split": "validation"}}


class Teller:
    """It passes if it is told `HINT`. With `moody`, any other advice tosses a coin that no seed changes."""

    def __init__(self, name="Teller", moody=False):
        self.name, self.moody, self.asked = name, moody, []

    def reply(self, request):
        self.asked.append(asked := " ".join(m.content for m in request.messages if m.role in ("system", "user")))
        return "Refunded." if HINT in asked or (self.moody and int(digest(asked), 16) % 2) else "No."


def write_world(folder, tasks):
    (file := folder / f"till_{digest(str(folder))[:8]}.py").write_text(WORLD.format(tasks=tasks))
    return f"{file}:Till"


def repair(folder, tasks, actor=None):
    with curator.open_run(folder / "run", actor=actor or Teller(), world=write_world(folder, tasks)) as run:
        run.collect("all")
        run.repair(Adviser())
    return folder / "run"


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    return repair(tmp_path_factory.mktemp("till"), TASKS)


@pytest.fixture
def run(repaired, tmp_path):
    return shutil.copytree(repaired, tmp_path / "run")


def labelled_tasks(folder, **more):
    labels = labels_for(SftConfig(out="o", labels=str(folder), curator={"name": "m"}, **more))
    return {example.task_id for example in labels.examples()}


def test_data_sets_and_labels_hold_only_training_tasks(repaired):
    assert {row["task_id"] for row in curator.make_dataset(repaired)} == labelled_tasks(repaired) == set(TRAINED)


def test_a_scenario_in_two_splits_is_refused(tmp_path, invoke):
    tasks = {"a": {"split": "train", "scenario": "refunds"}, "b": {"split": "holdout", "scenario": "refunds"}}
    said = invoke("dataset", repair(tmp_path, tasks), "--out", tmp_path / "data.jsonl", status=2).output
    assert "refunds has tasks in both train and holdout" in " ".join(said.split())
    assert not (tmp_path / "data.jsonl").exists()


def test_an_actor_is_not_trained_on_held_out_tasks(tmp_path):
    given = {"world": write_world(tmp_path, TASKS), "settings": {"actor.name": "adapters/actor", "train.tasks": "val"}}
    with pytest.raises(curator.BadInput, match="every task of val is held out"):
        curator.train_actor(out=tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("tasks", [(), "all"])
def test_a_lesson_is_never_tried_on_held_out_tasks_and_is_confirmed_on_other_scenarios(run, tmp_path, tasks):
    given = {"actor": (actor := Teller()), "tasks": tasks, "episodes": 1}
    report = curator.learn_lessons(run, file := tmp_path / "lessons.json", **given)
    assert not any(f"Refund {name}." in asked for name in HELD for asked in actor.asked)
    assert [(lesson["text"], lesson["status"]) for lesson in report["lessons"]] == [(HINT, "kept")]
    assert sorted(report["choosing"] + report["confirming"]) == sorted([*TRAINED, "v"])

    played = len(actor.asked)
    again = curator.learn_lessons(run, file, **given, candidates=0, settings={"actor.lessons": str(file)})
    assert (len(actor.asked), again["reused"], report["reused"]["branches"]) == (played, {"branches": played}, 0)
    assert (again["lessons"][0]["status"], sorted(again["confirming"])) == ("kept", report["confirming"])


def test_an_actor_with_no_name_plays_its_trials_again(run, tmp_path):
    for _ in range(2):
        del (actor := Teller()).name
        assert curator.learn_lessons(run, tmp_path / "lessons.json", actor=actor, episodes=1)["together"]["gain"] == 1
        assert actor.asked


def test_useless_lessons_are_not_kept_for_an_actor_that_repeats_itself(tmp_path):
    actor = Teller(moody=True)
    run = repair(tmp_path, {f"t{number}": {} for number in range(10)}, actor)
    useless = [f"My favourite number is {number}." for number in range(6)]
    report = curator.learn_lessons(run, tmp_path / "l.json", actor=actor, candidates=0, also_try=useless, episodes=4)
    assert report["together"] is None and any(lesson["alone"]["gain"] > 0 for lesson in report["lessons"])


@pytest.mark.parametrize("tasks", ["dev", "train"])
def test_too_few_scenarios_are_refused_before_anything_is_spent(run, tmp_path, tasks):
    with pytest.raises(curator.BadInput, match="too few scenarios"):
        curator.learn_lessons(run, tmp_path / "lessons.json", actor=(actor := Teller()), tasks=tasks)
    assert not actor.asked and not (run / "trials").exists() and not (tmp_path / "lessons.json").exists()


def test_a_data_set_replaces_only_its_own_unchanged_file(repaired, tmp_path, invoke):
    (mine := tmp_path / "mine.jsonl").write_text(rows := '{"prompt": "Hi", "completion": "Ho"}\n' * 50)
    assert "stays as it is" in " ".join(invoke("dataset", repaired, "--out", mine, status=2).output.split())
    invoke("dataset", repaired, "--out", ours := tmp_path / "ours.jsonl")
    invoke("dataset", repaired, "--out", ours, "--as", "preferences")
    ours.write_text(edited := ours.read_text() + rows)
    assert "has been changed" in " ".join(invoke("dataset", repaired, "--out", ours, status=2).output.split())
    assert (mine.read_text(), ours.read_text()) == (rows, edited)


def test_a_file_of_ones_own_lessons_is_refused_before_anything_is_spent(run, tmp_path):
    (mine := tmp_path / "mine.json").write_text(text := '{"lessons": [{"text": "Be brief."}]}')
    with pytest.raises(curator.BadInput, match="stays as it is"):
        curator.learn_lessons(run, mine, actor=(actor := Teller()))
    assert mine.read_text() == text and not actor.asked


@pytest.fixture(scope="module")
def server():
    """It is the actor and the teacher."""

    def answer(request):
        if request["model"] == "teacher":
            return json.dumps({"step_id": 0, "repair_hint": HINT})
        return "Refunded." if HINT in json.dumps(request["messages"]) else "No."

    with serve_chat(answer) as url:
        yield url


@pytest.fixture
def label(server, tmp_path, invoke):
    (config := tmp_path / "label.toml").write_text('tasks = "t0,dev,v"\ncandidates = 1')
    given = ["--world", write_world(tmp_path, TASKS), "--actor", "actor", "--actor-url", server, "--teacher", "teacher"]

    def run(*more, teacher=server, status=0):
        arguments = [*given, "--teacher-url", teacher, "--out", tmp_path / "labels", "--json", *more]
        done = invoke("label", config, *arguments, status=status)
        return " ".join(done.output.split()) if status else json.loads(done.stdout)

    return run


def test_labels_leave_out_held_out_tasks_and_so_do_their_trainers(label, tmp_path):
    assert label()["tasks"] == ["t0"]
    more = label("--set", "include_held_out=true")
    assert (more["examples"], more["reused"]["trajectories"]) == (3, 1)
    assert labelled_tasks(tmp_path / "labels") == {"t0"}
    next(tmp_path.glob("till_*.py")).unlink()
    assert labelled_tasks(tmp_path / "labels") == {"t0"}
    assert labelled_tasks(tmp_path / "labels", include_held_out=True) == {"t0", "dev", "v"}


def test_labels_that_were_edited_or_are_another_teachers_stay(label, server, tmp_path):
    label()
    assert "another" in label(teacher=server.replace("127.0.0.1", "localhost"), status=2)
    for name in ("sft.jsonl", "manifest.json"):
        file = Path(tmp_path, "labels", name)
        file.write_text(edited := (before := file.read_text()).replace('"t0"', '"mine"'))
        assert "has been changed" in label(status=2) and file.read_text() == edited
        file.write_text(before)
    (tmp_path / "labels" / ".labels.written").unlink()  # As an earlier release left the folder.
    assert label("--set", "tasks=t1")["examples"] == 2
