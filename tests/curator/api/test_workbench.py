import subprocess
import sys
import warnings

import pytest

import curator as api
from benchmarks.rig import fenced
from curator.starter.program import solution
from replay.files import bundled
from replay.worlds.outside import is_collecting
from tests.curator.api.desk import Adviser, Clerk

TASK = "notes-01_1"


async def test_an_own_actor_and_curator_work_where_a_loop_is_running(root, tasks, solver_url, tmp_path):
    codes = solution(tasks[TASK])

    class Agent:
        def reply(self, request):
            turn, hinted = len(request.messages) // 2, "Guidance" in request.messages[-1].content
            return fenced(codes[turn] if hinted or turn < len(codes) - 1 else "apis.supervisor.complete_task()")

    class Critic:
        name = "Last step"

        async def propose(self, trajectory, draw=0):
            return api.Repair(step_id=len(trajectory.steps) - 1 + draw, repair_hint="Give the answer.")

    with api.open_run(tmp_path, actor=Agent(), settings={"actor.max_turns": 9}) as run:
        (failure,) = run.collect([TASK])
        assert run.failures() == [failure]
        (row,) = run.repair(Critic())
        assert row.system == "Last step" and api.utility(row) > 1
        assert "step_id is not between" in run.propose(Critic(), failure, draw=1).reason

        proposal = run.propose(api.load_curator("sloppy", solver_url), TASK)
        assert run.replay(failure, proposal, system="Served").repair == proposal.repair
        with pytest.raises(api.BadInput, match="step 40 is out of range"):
            run.replay(failure, api.Repair(step_id=40, repair_hint="Go."))
        with pytest.raises(api.BadInput, match="a method `propose`"):
            run.repair(Critic)
        systems = api.summarise(run.rows())["systems"]
        assert list(systems) == ["Last step", "Served"] and systems["Last step"]["macro"]["repair_at_3"] == 1
        assert run.usage["curator"].requests == 3 and "Last step" in run.report().read_text()
    with pytest.raises(api.BadInput, match="is closed"):
        run.rows()
    with api.open_run(tmp_path) as again, pytest.raises(api.BadInput, match="python:Agent is a Python object"):
        again.replay(TASK, row.repair)


def test_a_run_that_is_never_closed_can_be_opened_again_and_lets_python_exit(tmp_path):
    script = "import curator, sys\nfor _ in range(2): run = curator.open_run(sys.argv[1])\nprint(run.rows())"
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


def test_the_manual_s_own_actor_and_curator_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(bundled("examples"))
    blocks = [part.partition("```")[0] for part in bundled("docs/how-to/python.md").read_text().split("```python")[1:]]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        exec(next(block for block in blocks if "class Forgetful" in block), names := {})
    assert [api.utility(row) for row in names["rows"]] == [1.25] * 3


def test_every_public_name_exists_and_no_other():
    assert all(getattr(api, name).__name__ == name for name in api.__all__) and not hasattr(api, "ActorSetup")


def test_only_collect_may_reach_outside_unasked(tmp_path):
    marks = []

    class Watching(Clerk):
        async def reply(self, request):
            marks.append(is_collecting())
            return super().reply(request)

    with api.open_run(tmp_path, actor=Watching(), world="tests.curator.api.desk:Desk", outside="separate") as run:
        run.collect(["Ana"])
        assert marks == [True, True]
        run.repair(Adviser())
        assert set(marks[2:]) == {False}
    assert '"outside": "separate"' in (tmp_path / "run.json").read_text()


def test_a_world_can_raise_fault_without_importing_the_api():
    code = "import curator, sys; curator.Fault; sys.exit('curator.api' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
