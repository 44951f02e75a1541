import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from replay.errors import BadInput, TaskFault
from replay.records import FAILED
from replay.worlds.swe.grading import grade, withheld
from replay.worlds.swe.instances import Instance, read_instances
from replay.worlds.swe.runners import runner_of
from replay.worlds.swe.tasks import source_of


def row(repo, number=1, **fields):
    common = {"base_commit": "0a1b", "problem_statement": "Fix it.", "test_patch": "", "PASS_TO_PASS": "[]"}
    return common | {
        "instance_id": f"bug_{repo[-1]}{number}",
        "repo": repo,
        "FAIL_TO_PASS": '["tests/t.py::a"]',
        **fields,
    }


def test_every_source_gives_the_same_tasks(tmp_path, monkeypatch):
    rows, asked = [row("o/a", difficulty="1-4 hours"), row("o/b", difficulty="2", version=None)], []
    (tmp_path / "t.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, split: asked.append((name, split)) or datasets.Dataset.from_list(rows)
    )
    first, *others = (
        read_instances(str(source)) for source in (tmp_path / "t.jsonl", tmp_path / "t.parquet", "o/set:dev")
    )
    assert others == [first, first] and asked == [("o/set", "dev")]
    assert [(instance.tier, instance.FAIL_TO_PASS) for instance in first.values()] == [
        (3, ["tests/t.py::a"]),
        (2, ["tests/t.py::a"]),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (json.dumps(row("o/b", FAIL_TO_PASS="[]")), "line 2 is not a task.*FAIL_TO_PASS"),
        (json.dumps(row("o/b", PASS_TO_PASS="a, b")), "line 2 is not a task.*PASS_TO_PASS"),
        (json.dumps(row("o/a", patch="other")), "line 2 gives a second, different task"),
        ('{"instance_id": "cut', "line 2 was cut off"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(row('o/a'))}\n{line}")
    with pytest.raises(BadInput, match=message):
        read_instances(str(tmp_path / "t.jsonl"))


def test_training_and_dev_never_share_a_repository(swe_tasks, tmp_path):
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps(row(f"o/{name}", n)) for name in "abc" for n in (1, 2)))
    tasks = swe_tasks(tmp_path / "t.jsonl")
    assert tasks.select("dev") == tasks.select("o/b") == ["bug_b1", "bug_b2"]
    assert set(map(tasks.scenario, tasks.select("train"))) == {"o/a", "o/c"}
    (tmp_path / "t.jsonl").write_text(
        "\n".join(json.dumps(row("o/a", n, split=s)) for n, s in enumerate(("train", "dev")))
    )
    with pytest.raises(BadInput, match="o/a into both train and dev"):
        swe_tasks(tmp_path / "t.jsonl").select("train")


def test_a_log_is_read_by_its_repositorys_parser():
    tests = {"FAIL_TO_PASS": ["test_new (app.tests.Case)"], "PASS_TO_PASS": ["test_old (app.tests.Case)"]}
    django, log = (
        Instance(**row("django/django", **tests)),
        "test_new (app.tests.Case) ... {}\ntest_old (app.tests.Case) ... ok\n",
    )
    assert runner_of(django, ["tests/app/tests.py"]).tests.endswith("--parallel 1 app.tests")
    assert grade(django, log.format("ok"), 0).passed and grade(django, log.format("FAIL"), 1).score == 0.5
    assert grade(django, log.format("ok"), 1) == grade(django, "", 0) == FAILED


def test_only_tests_and_what_steers_them_are_withheld():
    changed = [
        "tests/t.py",
        "tests/helpers.py",
        "tests/needed.py",
        "pkg/conftest.py",
        "pytest.py",
        "pkg/test/client.py",
        "pkg/a.py",
    ]
    assert withheld(changed, Instance(**row("o/a")), [], ["tests/needed.py"]) == [
        "tests/t.py",
        "tests/helpers.py",
        "pkg/conftest.py",
        "pytest.py",
    ]
    own = Instance(**row("o/a", test_cmd="sh ./run.sh", PASS_TO_PASS=["pkg/a.py::pkg.a.doctest"]))
    assert withheld(["run.sh", "setup.cfg", "pkg/a.py"], own, [], []) == ["run.sh", "setup.cfg"]
    assert withheld(["pom.xml", "web/package.json", "a_test.go", "a.go"], own, [], ["pom.xml"]) == [
        "web/package.json",
        "a_test.go",
    ]


def test_a_file_that_sets_the_tests_environment_is_withheld_and_a_source_that_is_built_is_not():
    script = "source ./env.sh\ncc main.c\n: '>>>>> Start Test Output'\n./a.out\n: '>>>>> End Test Output'\n"
    assert withheld(["env.sh", "main.c"], Instance(**row("o/a", eval_script=script)), [], []) == ["env.sh"]


def test_the_identity_of_stored_tasks_stands(swe_tasks, tmp_path):
    config = {"python": "3.9", "test_cmd": "pytest -rA", "log_parser": "parse_log_pytest", "install": None}
    rows = [row("o/a", version=4.1, image="o/a:1"), row("o/b", install_config=config, docker_image="o/b", workdir="/b")]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    facts = swe_tasks(tmp_path / "t.jsonl", registry="localhost").facts()
    assert facts.pop("engine.testbed") and "engine.testbed" not in swe_tasks().facts()
    assert facts == {
        "engine.world": "swe",
        "engine.step_timeout": 100,
        "engine.memory_mb": 6144,
        "engine.output_chars": 100000,
        "engine.disk_mb": 2048,
        "engine.test_timeout": 1800,
        "engine.data": "93251c06969bd802a6f5a71c16806270779c54fe83d7aecf14d215b93e2b7ec1",
    }


async def test_an_unknown_task_is_named(swe_tasks, tmp_path):
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps(row(f"o/r{n}", n)) for n in range(40)))
    tasks = swe_tasks(tmp_path / "t.jsonl")
    async with tasks.open() as engine:
        for ask in (tasks.task, tasks.scenario, tasks.difficulty, engine.task):
            with pytest.raises(TaskFault, match=r"there is no task gone in .*t\.jsonl"):
                ask("gone")
    with pytest.raises(BadInput, match=r"Did you mean bug_939\? The splits are: all, train, dev$"):
        tasks.select("bug_9399")
    (ids := tmp_path / "ids.txt").write_text("bug_33\n")
    assert source_of(str(tmp_path / "t.jsonl"), str(ids)) == str(tmp_path / "t.jsonl")
    assert tasks.select(f"{ids}, o/r7") == ["bug_33", "bug_77"]


def test_a_bad_row_of_the_hub_is_left_out_with_a_warning(monkeypatch, caplog):
    rows = [row("o/a"), row("o/b", FAIL_TO_PASS="[]")]
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: datasets.Dataset.from_list(rows))
    assert list(read_instances("o/set")) == ["bug_a1"] and "1 row(s) are left out" in caplog.text
    del rows[0]
    with pytest.raises(BadInput, match=r"row 1 is not a task.*FAIL_TO_PASS"):
        read_instances("o/set")
