import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.model_server import answer
from tests.replay.programs.conftest import HINT, clerk

STRAY = """
import subprocess
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
with open(os.environ["PIDS"], "a") as pids:
    print(os.getpid(), child.pid, file=pids)
"""


def said(done):
    return " ".join((done.stdout + done.stderr).split())


@pytest.fixture
def left(tmp_path, monkeypatch):
    """The processes of `STRAY` that still live."""
    monkeypatch.setenv("PIDS", str(pids := tmp_path / "pids"))
    return lambda: [pid for pid in map(int, pids.read_text().split()) if _lives(pid)]


def _lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("print(json.dumps({'passed': True}))", "never called the model"),
        ("ask('', [])\nraise KeyError('order')", "printed no verdict"),
        ("print('{\"passed\": false}', flush=True); ask('', []); 1 / 0", "ZeroDivisionError"),
        ("ask('', []); print(json.dumps({'passed': 'maybe'}))", "`passed` must be true or false"),
        ("ask('', []); print('Hm.', file=sys.stderr); print({'passed': True})", "its output: {'passed': True}"),
        ("ask('', []); os.kill(0, 15)", "killed by SIGTERM"),
        ("main(); os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("while True: print('x' * 2**20)", "more than the limit of 64 MiB"),
        ("hoard = b'x' * 2**28; time.sleep(600)", "more than 100 MB"),
        ("post(route, ['no', 'object'])", "is not a JSON object"),
        ("while True: post(route, {'model': 'user'}, os.environ['CURATOR_SIDE_URL'])", "limit of 5 side"),
    ],
)  # fmt: skip
def test_a_broken_program_is_quarantined_and_leaves_nothing(desk, left, monkeypatch, program, message):
    monkeypatch.setattr("replay.programs.switchboard.MAX_SIDE_CALLS", 5)
    desk.write(STRAY + program)
    assert message in said(desk.collect("--set", "engine.memory_mb=100", status=3))
    assert [trajectory.verdict for trajectory in desk.stored("trajectories")] == [None]
    assert left() == []


def test_a_program_that_hangs_is_stopped(desk):
    desk.write("time.sleep(600)")
    assert "nor ended for 1 s" in said(desk.collect("--step-timeout", 1, status=3))


def test_a_crash_keeps_the_steps_and_shows_the_error(desk):
    desk.write("import builtins; builtins.print = None; main()")
    assert "'NoneType' object is not callable" in said(desk.collect(status=3))
    assert desk.stored("trajectories")[0].steps[0].output == "ticket T7"


def test_children_and_much_output_do_not_hold_up_a_verdict(desk, left):
    desk.write(STRAY + "main(); print('x' * 2**22); sys.exit(1)")
    desk.collect()
    assert desk.stored("trajectories")[0].failed and left() == []


def test_a_script_may_end_its_children_with_kill_0(desk, left):
    desk.write(STRAY + "main(); sys.stdout.flush(); os.kill(0, 15)")
    desk.collect()
    assert desk.stored("trajectories")[0].failed and left() == []


def test_a_judge_that_is_refused_for_its_own_key_is_no_fail_of_the_actor(desk):
    desk.tasks({"judged": True}, {})
    desk.write("""
try:
    if task.get("judged"):
        post(route, {"model": "judge", "messages": []}, key="sk-the-key-of-the-judge")
finally:
    main()
""")
    assert "with a key of its own" in said(desk.collect(status=3))
    assert {one.task_id: one.verdict is None for one in desk.stored("trajectories")} == {"t0": True, "t1": False}


def test_no_process_outlives_a_command_that_is_killed(desk, left, tmp_path):
    desk.tasks({})
    desk.write(STRAY + "time.sleep(600)")
    flags = ["--agent", desk.command, "--tasks-file", "tasks.jsonl", "--actor-url", desk.server.url, "--out", "run"]
    with subprocess.Popen([*desk.curator.argv, "collect", *flags], stderr=subprocess.DEVNULL) as command:
        while command.poll() is None and not ((tmp_path / "pids").exists() and left()):
            time.sleep(0.05)
        assert len(left()) == 2
        os.kill(command.pid, signal.SIGKILL)
    deadline = time.monotonic() + 120
    while left() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert left() == []


@pytest.mark.parametrize(("ending", "passed"), [("raise", False), ("print(json.dumps({'passed': True}))", True)])
def test_an_actor_that_loops_runs_out_of_turns(desk, ending, passed):
    desk.server.model = lambda heard: ("open", {})
    desk.write(f"try:\n    main()\nexcept RuntimeError:\n    {ending}")
    assert ("actor.max_turns" in said(desk.collect("--max-turns", 4))) != passed
    (episode,) = desk.stored("trajectories")
    assert (len(episode.steps), episode.ending, episode.verdict.passed) == (4, "turns", passed)
    assert desk.curator.json("check", desk.run)["reproduces"] == 1


def test_a_program_that_is_killed_once_starts_again(desk, tmp_path):
    desk.write(f"if not os.path.exists(mark := {str(tmp_path / 'mark')!r}):\n"
               "    os.mkdir(mark); ask('', []); os.kill(os.getpid(), 9)\nmain()")  # fmt: skip
    desk.collect()
    assert len(desk.stored("trajectories")[0].steps) == 3


@pytest.mark.parametrize("failing", ["small", "customer"])
def test_a_failing_server_is_never_the_programs_to_judge(desk, failing):
    clerk, down = desk.server.model, (503, {"error": "busy"})
    desk.tasks({"user": "customer"})
    desk.write("try:\n    main()\nexcept RuntimeError:\n    print(json.dumps({'passed': False}))")
    desk.server.model = lambda heard: down if heard.body["model"] == failing else clerk(heard)
    flags = ("--agent-model", "small", "--set")
    assert "kept failing" in said(desk.collect(*flags, "actor.retry_seconds=0", status=3))
    desk.server.model = lambda heard: down if len(desk.server.heard) % 2 else clerk(heard)
    desk.collect(*flags, "actor.retry_seconds=600")
    assert len(desk.stored("trajectories")[0].steps) == 3


GIVES_UP = """
with socket.create_connection(("127.0.0.1", int(os.environ["OPENAI_BASE_URL"].split(":")[2][:-3]))) as link:
    data = json.dumps(body := {"model": "small", "messages": [{"role": "user", "content": "Hi."}]})
    head = f"POST /v1/chat/completions HTTP/1.0\\r\\nx-api-key: {os.environ['OPENAI_API_KEY']}\\r\\n"
    link.sendall(f"{head}Content-Length: {len(data)}\\r\\n\\r\\n{data}".encode())
    while not os.path.exists(os.environ["MARKS"] + "/asked"):
        time.sleep(0.01)
    link.shutdown(socket.SHUT_WR), link.recv(1)
os.mkdir(os.environ["MARKS"] + "/gone")
"""


@pytest.mark.parametrize("tries_again", [True, False])
def test_a_client_that_times_out_makes_no_second_step_and_no_fail(desk, tmp_path, tries_again):
    def slow(heard):
        (tmp_path / "asked").mkdir()
        while not (tmp_path / "gone").exists():
            time.sleep(0.01)
        return "Hello."

    desk.server.model = slow
    desk.write(GIVES_UP + "post(route, body)\n" * tries_again + "print(json.dumps({'passed': False}))")
    done = desk.collect(env={"MARKS": str(tmp_path)}, status=0 if tries_again else 3)
    assert len(desk.server.heard) == 1 and ("stopped waiting" in said(done)) != tries_again


@pytest.mark.parametrize("recovers", [True, False])
def test_a_full_context_reaches_the_program_as_the_servers_own_error(desk, recovers):
    full = 400, {"error": {"message": "This model's maximum context length is 10 tokens."}}
    desk.server.model = lambda heard: full if heard.called else ("open", {})
    recovery = "ask('', []); print(json.dumps({'passed': 'maximum context' in str(error)}))"
    desk.write(f"try:\n    main()\nexcept RuntimeError as error:\n    {recovery if recovers else 'raise'}")
    desk.collect()
    (episode,) = desk.stored("trajectories")
    assert (episode.verdict.passed, episode.ending) == (recovers, "completed" if recovers else "context")
    assert desk.curator.json("check", desk.run)["reproduces"] == 1


def test_half_a_character_in_a_request_is_no_fault(desk):
    desk.write(
        r"ask('', [{'role': 'user', 'content': 'a\ud83d \U0001f600 \\ud83d'}]); print('{\"passed\": 0}')".replace(
            r"\"", '"'
        )
    )
    desk.collect()
    assert desk.stored("trajectories")[0].messages[-1].content == "a\ufffd \U0001f600 \\ud83d"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-program x", "is no program"),
        ("python a.py | tee log", "no shell"),
        ("python 'a.py", "No closing"),
        (" ", "needs both"),
    ],
)
def test_a_command_that_cannot_run_is_refused(desk, command, message):
    desk.command = command
    assert message in said(desk.collect(status=2)) and not desk.run.exists()


def test_the_starting_program_passes_the_doctor(desk, tmp_path):
    def switcher(heard):
        if heard.body["model"] == "critic":
            return json.dumps({"step_id": 0, "repair_hint": "Go."})
        return ("switch", {"room": "hall", "on": False}) if "tools" in heard.body and not heard.called else "Done."

    desk.server.model = switcher
    desk.curator("init", tmp_path / "new", "--agent", "--actor-url", desk.server.url, "--curator", "critic")
    findings = desk.curator.json("doctor", "--config", tmp_path / "new" / "curator.toml")["findings"]
    found = {finding["subject"]: finding["detail"] for finding in findings}
    assert (found["actor"], found["replay"]) == (
        "The program took 2 step(s) on kitchen, and passed",
        "It repeats itself",
    )


def test_the_doctor_shows_what_does_not_repeat(desk):
    desk.tasks({})
    desk.write("ask(f'You are process {os.getpid()}.', []); print(json.dumps({'passed': True}))")
    flags = ("doctor", "--agent", desk.command, "--tasks-file", "tasks.jsonl")
    assert "It calls small at /chat/completions, with 3 tool(s)" in said(desk.curator(*flags))
    assert "You are process" in said(
        desk.curator(*flags, "--actor-url", desk.server.url, "--outside", "shared", status=1)
    )


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_a_conversation_that_the_server_cut_is_quarantined_and_one_that_the_program_cut_is_not(desk, route):
    def counting(heard):
        body = answer(heard, clerk(heard) if "tools" in heard.body else "Hello.")
        body["usage"]["prompt_tokens" if route == "chat/completions" else "input_tokens"] = min(
            len(heard.text) // 4, 1024
        )
        return 200, body

    desk.server.model = counting
    long, short = (f"{HINT} {'Handle my case. ' * count}" for count in (400, 100))
    desk.tasks({"route": route, "instruction": long}, {"route": route, "instruction": short, "compacts": True})
    assert "cut the conversation: it read only 1,024 tokens" in said(desk.collect(status=3))
    assert {one.task_id: one.verdict and one.verdict.passed for one in desk.stored("trajectories")} == {
        "t0": None,
        "t1": True,
    }
