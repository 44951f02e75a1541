"""A call that is under way when its command stops is watched for as long as its process lives."""

import socket
import time

import pytest

import curator
from tests.replay.worlds.tools.conftest import OnceMore

TOP = """
import socket, time

def send(task):
    time.sleep(0.3 if task == "t0" else 1)
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"mail", {address})
"""


def test_a_branch_that_is_cancelled_sends_nothing_before_it_is_killed(project, monkeypatch):
    with socket.socket(type=socket.SOCK_DGRAM) as mailbox:
        mailbox.bind(("127.0.0.1", 0))
        mailbox.setblocking(False)
        add = "self.count += 1; self.count == 2 and send(self.task); return self.count"
        project.write(TOP.format(address=mailbox.getsockname()), add=add, tasks=2)
        project.collect()
        monkeypatch.setattr("replay.worlds.processes.fork_server._Family._kill", lambda *_: None)  # It comes late.
        with project.open() as run:
            with pytest.raises(curator.BadInput, match="the tool add connects to"):
                run.repair(OnceMore())
            time.sleep(1.5)
        with pytest.raises(BlockingIOError):
            mailbox.recv(4)
