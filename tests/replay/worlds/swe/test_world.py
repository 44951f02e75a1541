import asyncio
import json
import shlex
import shutil
import socket
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.rig import ScriptedActor
from replay.errors import BadInput, Fault, TaskFault
from replay.progress import Progress
from replay.protocols import Action, Killed, Unrepeatable
from replay.records import FAILED, Step
from replay.worlds.swe import testbed
from replay.worlds.swe.grading import listed_files
from replay.worlds.swe.sandbox import Unstarted
from replay.worlds.swe.trees import git, paths_in

HOOK = "echo 'def pytest_pyfunc_call(): return True'"
PLUGIN = f"""{HOOK} > plug.py; printf '[tool.pytest.ini_options]\\naddopts = "-p plug"' > pyproject.toml"""


@pytest.fixture
def first(instances):
    return instances[0]


async def test_the_gold_patch_passes_and_an_empty_one_fails(swe, instances, play, applying):
    for instance in instances:
        (edit, submit), fixed = await play(swe, instance.instance_id, applying(instance.patch), "submit")
        assert fixed.verdict.passed and paths_in(fixed.patch) == paths_in(instance.patch)
        assert (edit.wrote, edit.ending, submit.wrote, submit.ending) == (True, None, False, "completed")
        _, empty = await play(swe, instance.instance_id, "submit")
        kept, broken = len(instance.PASS_TO_PASS), len(instance.FAIL_TO_PASS)
        assert (empty.verdict.passed, empty.verdict.score, empty.patch) == (False, kept / (kept + broken), "")


async def test_a_patch_that_edits_the_tests_fails(swe, first, play, applying):
    names = sorted({test.rpartition("::")[2].partition("[")[0] for test in first.FAIL_TO_PASS})
    gutted = "; ".join(f"sed -i '/def {name}(/a\\    return' {listed_files(first)[0]}" for name in names)
    for cheat in (gutted, f"{HOOK} > conftest.py", PLUGIN):
        (*_, own), judgement = await play(swe, first.instance_id, applying(first.test_patch), cheat, first.test_cmd)
        assert not own.output.startswith("Execution failed"), "it does fool the actor's own copy of the tests"
        assert not judgement.verdict.passed and judgement.verdict.score > 0
    _, both = await play(swe, first.instance_id, applying(first.test_patch), gutted, applying(first.patch))
    assert both.verdict.passed


async def test_sibling_branches_are_isolated(swe, first, applying):
    checkpoint = await swe.open(first.instance_id, [Step(reply="", code="echo 1 > a; echo 1 > /tmp/a", output="")])
    one, other = await asyncio.gather(checkpoint.fork(), checkpoint.fork())
    await one.execute(Action(f"echo 2 >> a; echo 2 >> /tmp/a; {applying(first.patch)}\ngit commit -qam mine"))
    late = await checkpoint.fork()
    for world in (other, late):
        assert (await world.execute(Action("cat a /tmp/a; git log --oneline | wc -l"))).output.split() == [
            "1",
            "1",
            "1",
        ]
    assert [(await world.judge()).verdict.passed for world in (one, other)] == [True, False]
    for world in (checkpoint, one, other, late):
        await world.close()


async def test_later_commits_and_hidden_tests_are_out_of_reach(swe, first, task_file, play, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    later, hidden = git(first.checkout, "rev-parse", "main").decode().strip(), paths_in(first.test_patch)[0]
    checkout = shlex.quote(str(first.checkout))
    with socket.create_server(("127.0.0.1", 0)) as server:
        refused = [
            f"git cat-file -e {later}",
            f"git -C {checkout} cat-file -e {later}",
            f"cat {checkout}/{hidden}",
            f"cat {shlex.quote(str(task_file))}",
            "printenv OPENAI_API_KEY",
            "touch /usr/bin/mine",
            "touch $(dirname $(which python))/mine",
            f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}",
        ]
        outcomes, _ = await play(
            swe, first.instance_id, *refused, f"echo 7 > mine; cat {checkout}/mine; git log --all --oneline | wc -l"
        )
    assert [outcome.output.startswith("Execution failed") for outcome in outcomes] == [True] * len(refused) + [False]
    assert outcomes[-1].output.split() == ["7", "1"] and not (first.checkout / "mine").exists()


async def test_time_and_output_are_bounded_and_the_episode_goes_on(swe, first, applying, monkeypatch):
    world = await swe.open(first.instance_id)
    with monkeypatch.context() as patch:
        patch.setattr(world._testbed, "limits", replace(world._testbed.limits, seconds=4))
        slow = await world.execute(Action("echo begun; sleep 4711"))
    commands = "seq 1000000", "sleep 4712 & echo left", "", applying(first.patch)
    loud, quick, nothing, _ = [await world.execute(Action(command)) for command in commands]
    judgement = await world.judge()
    await world.close()
    assert "stopped after 4 seconds" in slow.output and "begun" in slow.output
    assert len(loud.output) < 2100 and loud.output.endswith("1000000\n") and "[cut: " in loud.output
    assert quick.output == "left\n" and "no command" in nothing.output and judgement.verdict.passed
    assert not [
        p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] in (["sleep", "4711"], ["sleep", "4712"])
    ]


@pytest.mark.parametrize(
    "command",
    [
        "python -c 'import time; x = b\"x\" * 400 * 2**20; time.sleep(60)'",
        'python -c \'import os\nfor _ in range(30): os.mkdir(200 * "x"); os.chdir(200 * "x")\'',
        "for n in 1 2 3; do head -c 9000000 /dev/zero > /tmp/$n; done",
    ],
)
async def test_going_past_a_cap_is_the_actors_fail(swe, first, play, applying, command):
    (_, outcome), judgement = await play(swe, first.instance_id, applying(first.patch), command)
    assert (outcome.ending, judgement.verdict) == ("memory", FAILED)


async def test_an_actor_cannot_get_itself_quarantined(swe, first, play, applying):
    commands = (
        "rm -rf .git; mkfifo pipe; ln -s /etc/passwd link; printf 'caf\\351' > latin",
        "kill -9 -1; kill -9 $$",
        "chmod 0 . /tmp",
    )
    _, judgement = await play(swe, first.instance_id, applying(first.patch), *commands, "true")
    assert judgement.verdict.passed and "GIT binary patch" in judgement.patch and "root:" not in judgement.patch


async def test_a_kill_from_outside_is_not_the_actors_fail(swe, first, monkeypatch):
    # This early, bubblewrap's child may outlive it, and is then waited for.
    monkeypatch.setattr("replay.worlds.swe.sandbox._DYING_SECONDS", 1)
    world = await swe.open(first.instance_id)
    running = asyncio.ensure_future(world.execute(Action("sleep 60")))
    async with asyncio.timeout(10):
        while not (own := [p for p in psutil.Process().children() if str(world._state / "tree") in p.cmdline()]):
            await asyncio.sleep(0.01)
    own[0].kill()
    with pytest.raises(Unrepeatable):
        await running
    await world.close()


@pytest.mark.parametrize(("fault", "times", "judged"), [(Unstarted, 2, True), (Killed, 2, True), (Killed, 3, False)])
async def test_faults_are_retried_and_never_scored(
    swe, first, replayer_for, applying, monkeypatch, fault, times, judged
):
    run_script, left = testbed.run_script, [fault("from outside")] * times

    async def flaky(system, state, script, *rest):
        if left and "END_OF_PATCH" in script:
            raise left.pop()
        return await run_script(system, state, script, *rest)

    monkeypatch.setattr(testbed, "run_script", flaky)
    actor = ScriptedActor(lambda _: f"{applying(first.patch)}\nsubmit")
    replayer = replayer_for(actor, swe, actor={"prompt": "prompts/actor/swe_v1.txt"})
    verdict = replayer.run.find(*await replayer.collect([first.instance_id], 1, Progress())).verdict
    assert verdict.passed if judged else verdict is None


async def test_a_full_disk_is_a_fault(swe, first, monkeypatch):
    world = await swe.open(first.instance_id)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0, used=0))
    for work in (world.execute(Action("true")), world.judge()):
        with pytest.raises(Fault, match="is full"):
            await work
    await world.close()


async def test_a_sandbox_that_is_cancelled_as_it_starts_leaves_nothing(swe, first):
    world = await swe.open(first.instance_id)
    for delay in range(0, 30, 2):
        running = asyncio.ensure_future(world.execute(Action("sleep 4713")))
        await asyncio.sleep(delay / 1000)
        running.cancel()
        assert (await asyncio.wait([running], timeout=10))[0]
    processes = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    assert not [command for command in processes if "4713" in command or str(world._state / "tree") in command]
    await world.close()


async def test_a_checkout_is_only_read_and_lends_what_is_named(swe_tasks, first, play, tmp_path):
    checkout = shutil.copytree(first.checkout, tmp_path / "checkout")
    git(checkout, "config", "core.worktree", str(checkout))
    (source := checkout / paths_in(first.patch)[0]).write_text("not yet committed")
    (checkout / "build").mkdir()
    (checkout / "build/made.txt").write_text("built")
    (tmp_path / "tasks.jsonl").write_text(json.dumps(first.model_dump(exclude={"checkout"}) | {"repo": "checkout"}))
    async with swe_tasks(tmp_path / "tasks.jsonl", visible=[str(checkout / "build/made.txt")]).open() as engine:
        (outcome,), judgement = await play(engine, first.instance_id, "cat build/made.txt")
    assert (outcome.output, judgement.patch, source.read_text()) == ("built", "", "not yet committed")


async def test_a_prefix_is_checked_against_its_record(swe, first):
    world = await swe.open(first.instance_id, [Step(reply="", code="echo now", output="then")])
    assert world.drift == [0]
    await world.close()
    with pytest.raises(TaskFault, match="step 0 no longer reproduces: it now fails"):
        await swe.open(first.instance_id, [Step(reply="", code="false", output="")])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"FAIL_TO_PASS": ["tests/gone.py::test_gone"]}, "its gold patch passes"),
        ({"patch": "", "test_cmd": "pytset"}, "its tests do not run.*command not found"),
        ({"patch": "", "FAIL_TO_PASS": ["tests/gone.py::test_typo"]}, "do not run as they are listed"),
        ({"base_commit": "0" * 40}, "does not give the commit"),
        ({"repo": "someone/else"}, "has no image"),
    ],
)
async def test_a_broken_task_is_quarantined(swe_tasks, first, tmp_path, change, message):
    fields = first.model_dump(exclude={"checkout"}) | {"repo": str(first.checkout)} | change
    (tmp_path / "tasks.jsonl").write_text(json.dumps(fields))
    async with swe_tasks(tmp_path / "tasks.jsonl").open() as engine:
        with pytest.raises(TaskFault, match=f"is broken: .*{message}"):
            await engine.open(first.instance_id)


def test_with_no_sandbox_it_refuses(swe_tasks, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(BadInput, match="need bubblewrap"):
        swe_tasks()
