import functools
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from benchmarks.rig import fenced, leftovers, serve_chat, sloppy_solver, workers_under

# Its lower priority shows from outside that the step has begun.
ENDLESS = "json.codecs.sys.modules['posix'].nice(1)\nsum(range(10**15))"


@pytest.fixture
def temporary(tmp_path):
    (tmp_path / "tmp").mkdir()
    return tmp_path / "tmp"


def start(curator, temporary, *arguments, **options):
    environment = os.environ | {"TMPDIR": str(temporary)}
    options |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "env": environment}
    return subprocess.Popen([*curator.argv, *map(str, arguments)], **options)


def wait_until(condition, driver):
    deadline = time.monotonic() + 300
    while not condition():
        assert driver.poll() is None, driver.stderr.read()
        if time.monotonic() > deadline:
            driver.kill()
        time.sleep(0.02)


@contextmanager
def actor_up_to(size, file, tasks):
    """An actor that stops answering once `file` has this size, so that a run cannot finish before it is stopped."""
    solver, over = sloppy_solver(list(tasks.values())), threading.Event()

    def answer(request):
        if file.stat().st_size > size:
            over.wait()
        return solver(request)

    with serve_chat(answer) as url:
        try:
            yield url
        finally:
            over.set()


def test_a_run_that_is_stopped_in_every_way_gives_the_same_rows(
    curator, run, solver_url, tasks, temporary, tmp_path, lines
):
    flags = ["--curator", "sloppy", "--curator-url", solver_url]
    calm = shutil.copytree(run, tmp_path / "calm")
    curator("repair", calm, *flags)
    branches, whole = run / "branches.jsonl", (calm / "branches.jsonl").stat().st_size
    flags += ["--concurrency", 2]

    for stop, share, status in ((signal.SIGKILL, 0.15, -9), (signal.SIGINT, 0.35, 130)):
        # A test run that was started in the background ignores Ctrl-C, and its children would too.
        heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with actor_up_to((share + 0.2) * whole, branches, tasks) as url:
            moved = ["--actor-url", url, "--set", f"actor.moved_from={solver_url}"]
            driver = start(curator, temporary, "repair", run, *flags, *moved, preexec_fn=heed)
            wait_until(lambda share=share: branches.stat().st_size > share * whole, driver)
            driver.send_signal(signal.SIGSTOP)
            assert workers_under(temporary)
            assert "another command is writing" in curator("repair", run, *flags, status=1).stderr
            driver.send_signal(stop)
            driver.send_signal(signal.SIGCONT)
            assert "Traceback" not in driver.communicate()[1] and driver.returncode == status
        assert leftovers(temporary) == []
        os.truncate(branches, branches.stat().st_size - 20)

    # A limit on the size of files stands in for a full disk: a write is cut short, and the next one fails.
    room = int(0.8 * whole)
    flags += ["--actor-url", solver_url]
    driver = start(
        curator,
        temporary,
        "repair",
        run,
        *flags,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    message = driver.communicate()[1]
    assert driver.returncode == 1 and "cannot write" in message and "Traceback" not in message
    kept = branches.read_bytes()
    assert len(kept) > 0.7 * whole

    curator("repair", run, *flags)
    assert branches.read_bytes().startswith(kept)
    for name in ("rows.jsonl", "branches.jsonl"):
        assert lines(run / name) == lines(calm / name)


@pytest.mark.parametrize("sandbox", ["auto", "off"])
def test_a_worker_in_an_endless_step_dies_with_its_driver(curator, few, temporary, tmp_path, sandbox):
    def stepping():
        with suppress(psutil.NoSuchProcess):
            return any(worker.nice() > psutil.Process().nice() for worker in workers_under(temporary))

    with serve_chat(lambda _: fenced(ENDLESS)) as url:
        flags = ["--appworld-root", few.path, "--actor", "m", "--actor-url", url, "--set", f"engine.sandbox={sandbox}"]
        driver = start(curator, temporary, "collect", "--tasks", "few", "--out", tmp_path / "run", *flags)
        wait_until(stepping, driver)
        assert len(workers_under(temporary)) > 3
        driver.kill()
        driver.communicate()
    assert leftovers(temporary) == []
