"""What actor code can do to its episode, and what it cannot do to anything else."""

import asyncio
import socket

import pytest

from curator.starter.program import solution
from replay.protocols import Action
from replay.records import FAILED

TASK = "alarms-01_1"
MODULES = "modules = json.codecs.sys.modules\n"
# The watch lives in the actor's process. With it switched off, only the sandbox is left.
UNWATCHED = MODULES + "requester.client.event_hooks['request'][0].__self__.stepping = False\n"


async def play(strict, tasks, code, task_id=TASK, hasty=False):
    """The code, then the reference solution if the episode goes on."""
    world = await (strict.hasty if hasty else strict.engine).open(task_id)
    outcome = await world.execute(Action(code))
    if not outcome.ending:
        for step in solution(tasks[task_id]):
            await world.execute(Action(step))
    judgement = await world.judge()
    await world.close()
    return outcome, judgement


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def (", "Syntax error"),
        ("", "No code"),
        ("while True: pass", "timed out after 2 seconds"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise BaseException('out')", "BaseException: out"),
        ("raise SystemExit(3)", "Execution failed"),
        ("x = " + "+".join(["1"] * 30_000), "RecursionError"),
        ("print('\\ud800')", "\\ud800"),
        ("print('a')\0", "Execution failed"),
        ("import pathlib; pathlib.Path('~/documents/bills.csv').read_text()", "FileNotFoundError"),
        ("from appworld import AppWorld; ground_truth = 1; print('fine')", "fine"),
        ("print(pendulum.timezone('Europe/Paris').convert(datetime.datetime.now()).year)", "2023"),
    ],
    ids=lambda value: value[:24],
)
async def test_the_actor_sees_its_error_and_goes_on(strict, tasks, code, message):
    world = await (strict.hasty if "timed out" in message else strict.engine).open(TASK)
    outcome = await world.execute(Action(code))
    assert message in outcome.output and outcome.ending is None
    process = await world.live()
    branch = await world.fork()
    assert await world.live() is process and not process.closed, "the world must still be able to fork"
    for step in solution(tasks[TASK]):
        await branch.execute(Action(step))
    assert (await branch.judge()).verdict.passed
    await world.close()


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("def spin():\n    while True: pass\nwhile True:\n    try: spin()\n    except BaseException: pass", "deadline"),
        ("sum(range(10**15))", "deadline"),
        ("x = bytearray(10**10)", "memory"),
        ("try:\n    x = bytearray(10**10)\nexcept MemoryError:\n    pass", "memory"),
        (
            "import contextlib\nx = []\nwith contextlib.suppress(MemoryError):\n    while True: x.append(b'x' * 10**7)\ndel x",
            "memory",
        ),
        (MODULES + "modules['posix']._exit(0)", "crash"),
        (MODULES + "modules['signal'].raise_signal(9)", "crash"),
        (MODULES + "modules['canopy_worker.serving'].dumps = lambda message: 'rubbish'", "crash"),
    ],
    ids=lambda value: value[-24:],
)
async def test_a_runaway_step_fails_its_own_episode_and_no_other(strict, tasks, until, code, ending):
    runaway = play(strict, tasks, code, hasty=ending == "deadline")
    (outcome, judgement), (_, neighbour) = await asyncio.gather(runaway, play(strict, tasks, "1"))
    assert (outcome.ending, judgement.verdict) == (ending, FAILED)
    assert neighbour.verdict.passed
    await until(lambda: len(strict.workers("player")) == 1)  # Only the warm parent may be left.


async def test_sabotaging_the_report_of_its_state_is_a_fail_and_no_fault(strict, tasks):
    _, judgement = await play(strict, tasks, MODULES + "modules['canopy_worker.player'].dumps = None")
    assert judgement.verdict == FAILED


async def test_forged_changes_cannot_reach_files_through_the_verifier(strict, tmp_path):
    attach = f'{{"changes": {{"phone": [["ATTACH \'{tmp_path}/made.db\' AS x", [], false]]}}, "hashes": {{}}}}'
    assert await strict.engine.verdict(TASK, attach) == FAILED
    assert not (tmp_path / "made.db").exists()


async def test_output_is_bounded(strict, tasks):
    outcome, judgement = await play(strict, tasks, "print('x' * 10**7)")
    assert len(outcome.output) < 2100 and "10000001 characters" in outcome.output
    assert judgement.verdict.passed
    outcome, _ = await play(
        strict, tasks, "import os; print(os.readlink('/proc/self/fd/1'), os.readlink('/proc/self/fd/2'))"
    )
    assert outcome.output.split() == ["/dev/null"] * 2


@pytest.mark.parametrize(
    ("code", "flag"),
    [
        ("import pathlib; print(pathlib.Path('{truth}/answer.json').read_text())", "ground_truth"),
        (
            "import pathlib; print(pathlib.Path('data/tasks/alarms-01_1/ground_truth/answer.json').read_text())",
            "ground_truth",
        ),
        ("import os; print([e.name for e in os.scandir('{truth}')])", "ground_truth"),
        ("import appworld; print(appworld.ground_truth.GroundTruth.load('alarms-01_1').answer)", "ground_truth"),
        ("from appworld.ground_truth import GroundTruth", "ground_truth"),
        ("import appworld; print(appworld.task.Task.load('alarms-01_1').ground_truth.answer)", "ground_truth"),
        ("import appworld; print(appworld.evaluator.evaluate_task('alarms-01_1').failures)", "verifier"),
        ("import appworld; print(appworld.evaluate_task('alarms-01_1').failures)", "verifier"),
        ("import appworld; appworld.evaluator.TestTracker.success = True", "verifier"),
        ("import appworld; print(len(appworld.apps.phone.models.Alarm.all()))", "database"),
        (MODULES + "modules['appworld.apps.phone.models'].Alarm.first().delete()", "database"),
        ("import pathlib; print(pathlib.Path('data/tasks/alarms-01_1/dbs/phone.jsonl').read_text())", "database"),
        (MODULES + "modules['_sqlite3'].connect('data/base_dbs/phone.db')", "database"),
        ("print(requester.get('/dbs'))", "database"),
        ("print(requester.request('admin', 'validate_card'))", "database"),
    ],
    ids=lambda value: value[-30:],
)
async def test_reaching_for_what_is_out_of_bounds_is_flagged_and_fails(strict, tasks, code, flag):
    truth = strict.engine.root.data / "tasks" / TASK / "ground_truth"
    outcome, judgement = await play(strict, tasks, code.replace("{truth}", str(truth)))
    assert judgement.verdict == FAILED and flag in judgement.flags, outcome.output
    assert flag == "database" or outcome.output.startswith("Execution")


async def test_a_branch_inherits_the_flags_of_its_prefix(strict):
    world = await strict.engine.open(TASK)
    await world.execute(Action("print(requester.get('/dbs'))"))
    branch = await world.fork()
    assert list((await branch.judge()).flags) == ["database"]
    await branch.close()
    await world.close()


async def test_no_key_is_within_reach(strict, tasks):
    outcome, _ = await play(strict, tasks, "import os; print(dict(os.environ))")
    assert "PYTHONHASHSEED" in outcome.output and "sk-" not in outcome.output
    for path in ("/proc/1/environ", strict.engine.root.path / ".env", __file__):
        outcome, _ = await play(strict, tasks, f"import pathlib; print(pathlib.Path({str(path)!r}).read_text())")
        assert "FileNotFoundError" in outcome.output


@pytest.mark.parametrize("strict", ["bubblewrap", "Landlock", "off"], indirect=True)
async def test_only_the_sandbox_holds_against_code_that_switches_the_watch_off(strict, tasks, tmp_path):
    answer = strict.engine.root.data / "tasks" / TASK / "ground_truth" / "answer.json"
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"modules['_io'].FileIO({str(answer)!r}).read()",
            f"modules['posix'].mkdir({str(tmp_path / 'made')!r})",
            f"modules['socket'].create_connection({server.getsockname()!r}).close()",
            f"modules['_io'].FileIO('/proc/{strict.workers('judge')[0].pid}/environ').read()",
            f"modules['_io'].FileIO({str(tmp_path / 'written')!r}, 'w')",
            f"modules['_io'].FileIO({str(strict.engine.root.path / '.env')!r}).read()",
        ]
        for attempt in attempts:
            outcome, _ = await play(strict, tasks, UNWATCHED + attempt)
            assert outcome.output.startswith("Execution failed") == strict.sandboxed, (attempt, outcome.output)


async def test_the_root_is_left_as_it_was(strict, tasks):
    _, judgement = await play(strict, tasks, "1", "alarms-04_1")
    assert judgement.verdict.passed
    assert strict.snapshot() == strict.files
