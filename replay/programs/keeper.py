"""Runs one program, and leaves none of its processes behind, even if the command that started it is killed.

It is run by its path, with only the standard library: `keeper.py INPUT COMMAND...`. The end of its own input ends
the program. It exits as a shell does, with the program's status or with 128 and the signal.
"""

import _thread
import ctypes
import os
import signal
import sys

_PR_SET_CHILD_SUBREAPER = 36


def _children() -> list[int]:
    found, me = [], str(os.getpid()).encode()
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        try:
            with open(f"/proc/{name}/stat", "rb") as file:  # noqa: PTH123
                if file.read().rpartition(b")")[2].split()[1] == me:
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def _end_orphans() -> None:
    """Each process whose parent ends becomes our child, also one that has left our session."""
    try:
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            children = _children()
            for child in children:
                os.kill(child, signal.SIGKILL)
            for child in children:
                os.waitpid(child, 0)
    except (ChildProcessError, PermissionError):
        return


def main(task_file: str, *command: str) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: None)  # A shell script may end with `kill 0`.
    reads_task = [(os.POSIX_SPAWN_OPEN, 0, task_file, os.O_RDONLY, 0)]
    try:
        program = os.posix_spawnp(command[0], command, os.environ, file_actions=reads_task, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127

    def stop_when_told() -> None:
        os.read(0, 1)
        if sys.platform == "linux":
            os.kill(program, signal.SIGKILL)
        else:
            os.killpg(0, signal.SIGKILL)

    _thread.start_new_thread(stop_when_told, ())
    while (ended := os.wait())[0] != program:
        pass
    _end_orphans()
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
