"""The WorkBench world and its teacher, on tasks of our own. The first test to run fetches nemo-gym."""

import csv
import json
from collections import Counter

import pytest

import curator as api
from curator import Call, Message, Reply, Trajectory
from curator.curators.plugins import FileCurator
from curator.curators.protocol import CuratorSettings
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan
from replay.actions.tool_calls import tool_step
from replay.errors import BadInput
from replay.files import bundled
from replay.records import Proposal, StoredProposal
from replay.store.run import write_run
from replay.worlds.tools.definition import define
from tests.examples.tiny_granite import write_tiny_granite

pytestmark = pytest.mark.slow
WORLD, TEACHER = (str(bundled(f"examples/workbench/{name}")) for name in ("world.py:WorkBench", "teacher.py:Teacher"))
CRM = "customer_relationship_manager"
SEARCH = Call(name=f"{CRM}_search_customers", arguments={"customer_name": "Rahul Davis"})


def delete(customer_id):
    return Call(name=f"{CRM}_delete_customer", arguments={"customer_id": customer_id})


def write_tasks(folder, rows, header=("query", "answer", "base_template"), **options):
    with (folder / f"{CRM}_queries_and_answers.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **options).writerows([header, *rows])


def test_the_splits_are_by_template_whatever_the_order_of_the_rows(office_tasks):
    write = [f'{CRM}.delete_customer.func(customer_id="00000004")']
    rows = [(f"Task {n} of {template}", write, f"Template {template}") for template in range(9) for n in range(5)]
    same = [f'{CRM}.update_customer.func(customer_id="00000004", field="customer_name", new_value="rahul davis")']
    write_tasks(office_tasks, [*rows, ("No write", [], "Template 1"), ("No change", same, "Template 2")])
    tasks = define(WORLD, "").tasks
    assert Counter(task["split"] for task in tasks.values()) == {
        "dev": 15,
        "validation": 5,
        "familiar": 15,
        "train": 10,
    }
    scenarios = {(task["scenario"], task["split"]) for task in tasks.values()}
    assert len(scenarios) == len(dict(scenarios)) == 3 + 1 + 5 + 5
    write_tasks(office_tasks, [("Query", " answer", "BASE_TEMPLATE"), (), *reversed(rows), ("", "", "")], header=())
    assert define(WORLD, "").tasks == tasks


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        (
            ("Do it", "[]", "T"),
            {"delimiter": ";"},
            "needs the columns query, answer, base_template, separated by commas",
        ),
        (("Do it", "delete it", "T"), {}, "line 2 is not a query"),
        (("Do it", "[]", " "), {}, "line 2 is not a query"),
        (("Do it", [f'{CRM}.delete_customer.func(id="1")'], "T"), {}, "in the answer to 'Do it'.*argument 'id'"),
        (("Do it", ['email.delete_email.func(email_id="1")'], "T"), {}, "email_delete_email, in the answer to 'Do it'"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(office_tasks, row, options, cause):
    write_tasks(office_tasks, [row], **options)
    with pytest.raises(BadInput, match=cause):
        define(WORLD, "")


def test_a_file_that_is_missing_or_in_another_encoding_is_named(office_tasks):
    (file := office_tasks / "email_queries_and_answers.csv").write_text("query,answer,base_template", encoding="utf-16")
    with pytest.raises(BadInput, match=f"{file.name} is not UTF-8"):
        define(WORLD, "")
    file.unlink()
    with pytest.raises(BadInput, match=f"lacks {file.name}"):
        define(WORLD, "")


def test_without_its_folder_it_says_where_the_tasks_are(monkeypatch):
    monkeypatch.delenv("WORKBENCH_TASKS", raising=False)
    with pytest.raises(BadInput, match="set WORKBENCH_TASKS"):
        define(WORLD, "")


class Hasty:
    """It passes a name as an id, unless it is told to search."""

    name = "hasty"

    async def reply(self, request):
        results = [message.content for message in request.messages if message.role == "tool"]
        if "search_customers" not in "".join(message.content for message in request.messages if message.role == "user"):
            return Reply("Done.", 1) if results else Reply("", 1, calls=[delete("Rahul Davis")])
        if len(results) == 1:
            return Reply("", 1, calls=[delete(json.loads(results[0])["customers"][0]["customer_id"])])
        return Reply("Done.", 1) if results else Reply("", 1, calls=[SEARCH])


def test_the_teacher_repairs_a_task_of_the_demo_with_no_outside(tmp_path):
    with api.open_run(tmp_path / "run", world="examples/workbench/demo.py:Demo", actor=Hasty()) as run:
        (failure,) = run.collect("left")
        (row,) = run.repair(FileCurator(TEACHER))
    assert len(failure.tools) == 5 and failure.steps[0].output == "Customer not found."
    assert "00000004" in failure.verdict.reason and "00000004" not in row.repair.repair_hint
    assert [(pair.hint.passed, pair.base.passed) for pair in row.pairs] == [(True, False)] * 3


def test_the_real_demo_shows_a_proven_repair_with_no_task_files(curator, monkeypatch, tmp_path):
    monkeypatch.delenv("WORKBENCH_TASKS", raising=False)
    actor = ["--actor", write_tiny_granite(tmp_path / "granite"), "--set", "actor.temperature=0.02"]
    shown = curator("demo", "--real", *actor, "--out", tmp_path / "run").stdout
    assert "1 of 3 repairs helped" in shown and "Rahul Davis" in shown


@pytest.mark.parametrize(
    ("scenario", "calls", "repairs"),
    [
        ("crm-a24e15", [delete("Rahul")], [(0, "search"), (0, "vague")]),
        ("crm-a24e15", [SEARCH, delete("4")], [(1, "delete"), (1, "vague"), (0, "search")]),
        ("crm-000000", [delete("Rahul")], []),
    ],
)
async def test_the_teacher_goes_back_to_where_the_procedure_was_left(scenario, calls, repairs):
    steps = [*(tool_step("", [call]) for call in calls), tool_step("Done.", [])]
    about = {"id": "t", "task_id": "t", "actor": "a", "scenario": scenario, "instruction": "Drop our Rahul Davis."}
    failure = Trajectory(**about, steps=steps, verdict=None, messages=[Message(role="user", content="")])
    teacher = FileCurator(TEACHER)
    given = [(await teacher.propose(failure, draw)).repair for draw in range(4)]
    first = {f"Call {SEARCH.name}": "search", f"Call {CRM}_delete_customer": "delete", "Use the": "vague"}
    assert [(r.step_id, first[" ".join(r.repair_hint.split()[:2])]) for r in given if r] == repairs


def test_only_the_command_can_name_a_curators_file(tmp_path):
    (file := tmp_path / "critic.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Critic:\n    def propose(self, trajectory, draw): ..."
    )
    with write_run(tmp_path / "run") as run:
        run.update(settings={"curator": CuratorSettings(name=f"{file}:Critic").model_dump(mode="json")})
        run.proposals.put(StoredProposal(system="s", trajectory_id="t", proposal=Proposal(raw="", repair=None)))
        with pytest.raises(BadInput):
            RunPlan(run, Choices()).curator()
        assert not (tmp_path / "ran").exists()
        chosen = Choices.of({"curator": {"name": f"{file}:Critic"}})
        facts = RunPlan(run, chosen).curator().facts()
        file.write_text(file.read_text() + "\n# Changed.")
        assert RunPlan(run, chosen).curator().facts() != facts
