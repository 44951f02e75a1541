from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from benchmarks.logs import Played, message, write_lines
from benchmarks.rig import fenced
from curator.commands.check import check_run
from curator.commands.stored_runs import bound_setup
from curator.plan.choices import Choices
from curator.plan.runs import RunPlan
from curator.starter.program import solution
from replay.errors import BadInput
from replay.importers.reproduction import check_all
from replay.importers.trajectories import import_paths
from replay.progress import Progress
from replay.protocols import Outcome, Task
from replay.records import FAILED, Branch, Verdict
from replay.settings.engines import AppWorldSettings
from replay.store.run import write_run

TASK = "notes-01_1"


@pytest.fixture
def check(engine, tmp_path):
    async def run_check(messages, **fields):
        source = write_lines(tmp_path / "chat.jsonl", [{"task_id": TASK, "messages": messages, **fields}])
        import_paths([source], tmp_path / "run")
        with write_run(tmp_path / "run") as run:
            (name,) = (trajectory.id for trajectory in run.trajectories)
            await check_all(run, engine, "engine", [name], 1, Progress())
            return run.checks.get(name), run.find(name), run.header.agents["unknown"]

    return run_check


async def test_a_missing_output_and_verdict_are_filled_in(check, record, tasks):
    real = await record(TASK, ["print('x' * 30000)", *solution(tasks[TASK])])
    played = Played("Unknown.", [step.code for step in real.steps], [step.output for step in real.steps])
    result, trajectory, _ = await check(played.messages()[:-1])
    assert (result.status, result.filled) == ("reproduces", [f"output {len(real.steps) - 1}", "verdict"])
    assert [step.output for step in trajectory.steps] == played.outputs
    assert trajectory.verdict.passed and trajectory.instruction == tasks[TASK].instruction


@pytest.mark.parametrize(
    ("output", "fields", "status", "step_id", "reason"),
    [
        ("3\n", {}, "drifts", 1, None),
        ("Execution failed. Traceback:\nNameError", {}, "diverges", 1, "step 1 now succeeds where it failed"),
        ("2\n", {"success": True}, "diverges", None, "it passed on record and failed"),
        ("2\n", {"task_id": "gone_1"}, "quarantined", None, "task gone_1"),
    ],
)
async def test_a_difference_is_placed_and_gives_no_verdict(check, output, fields, status, step_id, reason):
    result, trajectory, _ = await check(Played("Go.", ["print(1)", "print(2)"], ["1\n", output]).messages(), **fields)
    assert (result.status, result.step_id) == (status, step_id) and (reason is None or reason in result.reason)
    assert trajectory.steps[1].output == output
    assert trajectory.verdict == (result.verdict if status == "drifts" else trajectory.origin.verdict)


async def test_a_wrong_guess_at_the_code_rule_is_put_right(check):
    reply = f"{fenced('print(1)')}\nand\n{fenced('print(2)')}"
    result, trajectory, agent = await check(
        [message("user", "Go."), message("assistant", reply), message("user", "1\n2\n")]
    )
    assert (result.status, trajectory.steps[0].code) == ("reproduces", "print(1)\nprint(2)")
    assert (agent.settings["code_rule"], agent.settings["cut_reply"]) == ("all_python", False)


async def test_appworlds_own_arguments_are_passed_on(engine, record, monkeypatch):
    code = ["apis.supervisor.show_profile(colour='red')"]
    lenient = await record(TASK, code)
    monkeypatch.setattr(engine, "settings", AppWorldSettings(raise_on_extra_parameters=True))
    strict = await record(TASK, code)
    assert lenient.steps[0].output == "Execution successful." and "colour" in strict.steps[0].output
    assert set(engine.settings.facts("e")) - set(AppWorldSettings().facts("e")) == {"e.raise_on_extra_parameters"}


async def test_the_engine_that_was_given_last_is_the_runs(tmp_path, monkeypatch):
    def tasks(settings):
        return SimpleNamespace(
            facts=lambda: settings.facts("engine"), task_ids=lambda: {TASK}, splits=dict, scenario=str
        )

    def plan(seed=None, **actor):
        return RunPlan(run, Choices.of({"actor": actor, "engine": {"random_seed": seed} if seed else {}}))

    for module in ("session.containment", "commands.check"):
        monkeypatch.setattr(f"curator.{module}.find_tasks", tasks)
    chat = {"task_id": TASK, "model": "m", "messages": Played("Go.", ["f()"], ["1\n"]).messages()}
    import_paths([write_lines(tmp_path / "chat.jsonl", [chat])], tmp_path / "run")
    with write_run(tmp_path / "run") as run:
        await check_run(run, plan(5).engine, [], 1, Progress())
        bound_setup(plan(7, name="m", url="http://127.0.0.1/v1"), "m")
        identity = run.header.actors["m"].identity
        run.branches.put(
            Branch(steps=[], verdict=FAILED, trajectory_id="t", identity=identity, step_id=0, seed=0, hint=None)
        )
        assert bound_setup(plan(), "m").settings.engine.random_seed == 7
        await check_run(run, plan(123).engine, [], 1, Progress())
        with pytest.raises(BadInput, match="random_seed was 7 and is now 123"):
            bound_setup(plan(), "m")


@pytest.mark.parametrize(
    ("end", "ending", "passed", "judged"),
    [
        ("RateLimitError", None, False, False),
        ("torn", None, False, False),
        ("RateLimitError", None, True, True),
        ("RateLimitError", "completed", False, True),
        ("This model's maximum context length is 8 tokens", None, False, True),
    ],
)
async def test_a_log_that_ends_in_a_fault_gets_no_failing_verdict(tmp_path, end, ending, passed, judged):
    *calls, last = Played("Go.", ["f()", "g()", "h()"], ["1\n"] * 3).calls()
    source = write_lines(tmp_path / f"{TASK}.jsonl", [*calls, last | {"output": {"error": end}}])
    source.write_text(source.read_text()[: -9 if end == "torn" else None])
    import_paths([source], tmp_path / "run")
    verdict = Verdict(passed=passed, score=passed)
    world = AsyncMock()
    world.execute.return_value = Outcome("1\n", ending)
    world.judge.return_value = SimpleNamespace(verdict=verdict, flags=[])
    engine = SimpleNamespace(task=lambda name: Task(name, "Go."), open=AsyncMock(return_value=world))
    with write_run(tmp_path / "run") as run:
        await check_all(run, engine, "engine", [TASK], 1, Progress())
        (trajectory,), (result,) = run.trajectories, run.checks
    assert trajectory.verdict == result.verdict == (verdict if judged else None)
    assert ("verdict" in result.filled, result.reason is None) == (judged, judged)
