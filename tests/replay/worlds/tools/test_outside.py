"""Tools that connect somewhere or start a program."""

import copy
import json
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

import curator
from curator.cli.main import app
from replay.worlds.outside import ReachesOutside

_ASK = "import urllib.request\nASK = lambda path: int(urllib.request.urlopen({!r} + path).read())"


@pytest.fixture
def on_service(project, service):
    """The count is kept by a server, and each episode resets it."""
    project.write(_ASK.format(service.url), "ASK('/reset')", "return ASK('/add')", "return ASK('/count') == 2")
    return project


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def test_unasked_only_collect_plays_and_one_episode_at_a_time(on_service, service):
    assert [trajectory.steps[0].output for trajectory in on_service.collect()] == ["1"] * 4
    assert service.asked == ["/reset", "/add", "/count"] * 4
    with pytest.raises(curator.BadInput, match=r"connects to 127\.0\.0\.1.*--outside shared"):
        on_service.repair()
    assert command("check", on_service.run).exit_code == 2
    assert len(service.asked) == 12 and on_service.actor.asked == 0


def test_the_first_call_outside_survives_the_end_of_the_checkpoint_that_it_was_forked_from(project, service):
    project.write(_ASK.format(service.url), add="return ASK('/add')", tasks=1)
    with project.open() as run:
        assert [trajectory.fault for trajectory in run.collect("all", episodes=3)] == [None] * 3
    assert service.asked == ["/add"] * 3


def test_on_a_shared_system_branches_take_turns_and_the_run_remembers_it(on_service):
    on_service.collect(outside="shared")
    assert on_service.repair() == (12, 0)


@pytest.mark.parametrize("outside", ["shared", None])
def test_two_commands_on_one_system_take_turns_with_each_other(on_service, service, outside):
    other = copy.copy(on_service)
    other.run = other.folder / "other"
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda project: project.collect(**({"outside": outside} if outside else {})), [on_service, other])
        )
    assert service.asked == ["/reset", "/add", "/count"] * 8


def test_a_run_remembers_what_check_was_told(on_service):
    on_service.collect()
    assert command("check", on_service.run, "--outside", "shared").exit_code == 0
    assert command("check", on_service.run).exit_code == 0


def test_world_check_stops_a_call_and_reports_it(project, service):
    project.write(_ASK.format(service.url), add="return ASK('/count')")
    done = command("world", "check", project.world, "--json")
    assert done.exit_code == 2 and "the tool add connects to 127.0.0.1" in json.loads(done.stdout)["problems"][0]
    assert service.asked == []
    assert command("world", "check", project.world, "--outside", "separate").exit_code == 0


_FROM_C = (
    "libc = ctypes.CDLL(None); libc.sendto(libc.socket(2, 2, 0), b'mail', 4, 0, "
    "struct.pack('H', 2) + struct.pack('!H4B8x', {port}, 127, 0, 0, 1), 16)"
)


@pytest.mark.parametrize(
    ("reach", "named"),
    [
        (_FROM_C, "connects to 127.0.0.1"),
        ("socket.socket(type=socket.SOCK_DGRAM).sendmsg([b'mail'], [], 0, ('127.0.0.1', {port}))", "connects to"),
        ("subprocess.run(['touch', 'sent'])", "starts touch"),
        ("ThreadPoolExecutor().submit(os.system, 'touch sent').result()", "starts sh"),
    ],
    ids=["C", "sendmsg", "program", "thread"],
)
def test_a_call_that_first_reaches_outside_in_a_branch_is_never_sent(project, reach, named):
    with socket.socket(type=socket.SOCK_DGRAM) as mailbox:
        mailbox.bind(("127.0.0.1", 0))
        mailbox.setblocking(False)
        top = "import ctypes, os, socket, struct, subprocess\nfrom concurrent.futures import ThreadPoolExecutor"
        project.write(
            f"{top}\ndef send():\n    {reach.format(port=mailbox.getsockname()[1])}",
            add="self.count += 1; self.count == 2 and send(); return self.count",
        )
        project.collect()
        with pytest.raises(curator.BadInput, match=f"the tool add {named}"):
            project.repair()
        with pytest.raises(BlockingIOError):
            mailbox.recv(4)
    assert not (project.folder / "sent").exists()
    with curator.read_run(project.run) as run:
        assert run.rows() == []


def test_a_connection_that_the_import_leaves_open_counts(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        project.write(f"import socket\nLINE = socket.create_connection({server.getsockname()})", tasks=1)
        done = command("world", "check", project.world, "--json")
        assert "when it is imported" in json.loads(done.stdout)["problems"][0]
        assert project.collect(perfect=True)[0].verdict.passed


def test_what_a_library_asks_about_the_machine_does_not_count(project):
    asks = "ctypes.util.find_library('c'), platform.processor(), socket.getaddrinfo('localhost', 80)"
    project.write("import ctypes.util, platform, socket", add=f"{asks}; self.count += 1; return self.count", tasks=1)
    project.collect()
    assert project.repair() == (3, 0)


def test_a_check_may_connect_freely(project, service):
    project.write(_ASK.format(service.url), check="return self.count + ASK('/count') == 2")
    project.collect()
    assert project.repair() == (12, 0)


def test_a_call_that_was_sent_is_not_made_again_when_its_process_dies(project, service):
    project.write(_ASK.format(service.url) + "\nimport os", add="os._exit(ASK('/add'))", tasks=1)
    assert "not made again" in project.collect()[0].fault and service.asked == ["/add"]


def test_where_nothing_can_be_seen_the_users_word_is_needed(project, monkeypatch):
    monkeypatch.setattr(
        "replay.worlds.tools.watch.watcher.Watcher._try_to_read", lambda s, _: vars(s).update(blind="no")
    )
    project.write()
    project.collect()
    with pytest.raises(curator.BadInput, match="may connect anywhere"):
        project.repair()
    assert project.repair(outside="separate") == (12, 0)


def test_the_refusal_comes_back_whole_from_a_node():
    assert str(pickle.loads(pickle.dumps(refusal := ReachesOutside("it connects")))) == str(refusal)
