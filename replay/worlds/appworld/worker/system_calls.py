"""The seccomp filter for actor code. It lists what is allowed, so a call that a later kernel adds is refused too."""

import errno
import os
import struct
from collections.abc import Sequence

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
"""Each with the number by which seccomp knows its calling convention."""

# NAME=NUMBER on x86_64/NUMBER on aarch64.
_FREE = """
    read=0/63 write=1/64 readv=19/65 writev=20/66 pread64=17/67 pwrite64=18/68 lseek=8/62 close=3/57 dup=32/23
    dup2=33/- dup3=292/24 pipe=22/- pipe2=293/59 fsync=74/82 fdatasync=75/83 ftruncate=77/46 stat=4/- lstat=6/-
    fstat=5/80 newfstatat=262/79 statx=332/291 access=21/- faccessat=269/48 faccessat2=439/439 readlink=89/-
    readlinkat=267/78 getdents64=217/61 getcwd=79/17 unlink=87/- unlinkat=263/35
    brk=12/214 mmap=9/222 munmap=11/215 mremap=25/216 mprotect=10/226 madvise=28/233
    fork=57/- futex=202/98 rseq=334/293 set_robust_list=273/99 sched_yield=24/124 wait4=61/260 exit=60/93
    exit_group=231/94 rt_sigaction=13/134 rt_sigprocmask=14/135 rt_sigreturn=15/139 sigaltstack=131/132
    restart_syscall=219/128
    clock_gettime=228/113 clock_getres=229/114 gettimeofday=96/169 time=201/- times=100/153 nanosleep=35/101
    clock_nanosleep=230/115 alarm=37/- setitimer=38/103 getitimer=36/102 pause=34/-
    poll=7/- ppoll=271/73 select=23/- pselect6=270/72 epoll_create1=291/20 epoll_ctl=233/21 epoll_wait=232/-
    epoll_pwait=281/22 eventfd2=290/19 sendto=44/206 recvfrom=45/207 sendmsg=46/211 recvmsg=47/212 shutdown=48/210
    getsockname=51/204 getpeername=52/205 getsockopt=55/209
    getpid=39/172 getppid=110/173 gettid=186/178 getuid=102/174 geteuid=107/175 getgid=104/176 getegid=108/177
    getrusage=98/165 getrlimit=97/163 setrlimit=160/164 getrandom=318/278 sched_getaffinity=204/123 sysinfo=99/179
    uname=63/160
"""
_OTHERS = """
    open=2/- openat=257/56 clone=56/220 socketpair=53/199 fcntl=72/25 ioctl=16/29 prlimit64=302/261 kill=62/129
    tgkill=234/131 seccomp=317/277 capset=126/91
"""

# Instructions of classic BPF, places in `struct seccomp_data`, and answers.
_LOAD, _AND, _IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER, _CONVENTION, _ARGUMENTS = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000

_ALL = 0xFFFFFFFF
_ACCESS_MODE, _NEW_NAMESPACES = 0o3, 0x7E020000
_AF_UNIX, _SOCK_STREAM, _SOCKET_TYPE = 1, 1, 0xF
# F_DUPFD to F_SETLKW, and F_DUPFD_CLOEXEC. F_SETOWN would have the kernel signal any process.
_FCNTLS = (*range(8), 1030)
# TCGETS, FIONREAD, FIONBIO, FIONCLEX and FIOCLEX.
_IOCTLS = (0x5401, 0x541B, 0x5421, 0x5450, 0x5451)

Condition = tuple[int, int, Sequence[int]]
"""The position of an argument, a mask, and the values that it may have under that mask."""


def numbers(machine: str) -> dict[str, int]:
    """Of the calls that the machine has."""
    column = list(MACHINES).index(machine)
    entries = (entry.split("=") for entry in (_FREE + _OTHERS).split())
    return {name: int(number) for name, both in entries if (number := both.split("/")[column]) != "-"}


def _allowed(scoped_signals: bool) -> dict[str, list[Condition]]:
    # Landlock takes no notice of access mode 3, nor before Linux 6.2 of O_TRUNC on a file that is opened to be read.
    modes = [os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_WRONLY | os.O_TRUNC, os.O_RDWR | os.O_TRUNC]
    allowed: dict[str, list[Condition]] = {
        "open": [(1, _ACCESS_MODE | os.O_TRUNC, modes)],
        "openat": [(2, _ACCESS_MODE | os.O_TRUNC, modes)],
        "clone": [(0, _NEW_NAMESPACES, [0])],
        # A pair of datagram sockets could still send to any address.
        "socketpair": [(0, _ALL, [_AF_UNIX]), (1, _SOCKET_TYPE, [_SOCK_STREAM])],
        "fcntl": [(1, _ALL, _FCNTLS)],
        "ioctl": [(1, _ALL, _IOCTLS)],
        # Process 0 is the caller, and for `kill` its group, which it cannot leave.
        "prlimit64": [(0, _ALL, [0])],
        "kill": [(0, _ALL, [0])],
    }
    if scoped_signals:
        allowed |= {"kill": [], "tgkill": []}
    return {entry.partition("=")[0]: [] for entry in _FREE.split()} | allowed


def program(machine: str, *, scoped_signals: bool) -> bytes:
    """With `scoped_signals`, Landlock keeps signals inside. Other calls seem not to exist, so libc tries older ones."""
    known = numbers(machine)
    unknown = _instruction(_RETURN, _FAIL | errno.ENOSYS)
    code = [_instruction(_LOAD, _CONVENTION), _instruction(_IF_EQUAL, MACHINES[machine], if_so=1), unknown]
    code.append(_instruction(_LOAD, _NUMBER))
    for name, conditions in _allowed(scoped_signals).items():
        if name in known:
            body = [step for condition in conditions for step in _require(*condition)]
            body.append(_instruction(_RETURN, _ALLOW))
            code += [_instruction(_IF_EQUAL, known[name], if_not=len(body)), *body]
    return b"".join([*code, unknown])


def _require(position: int, mask: int, values: Sequence[int]) -> list[bytes]:
    """The kernel reads only the low 32 bits of these arguments, which come first on both machines."""
    tests = [_instruction(_IF_EQUAL, value, if_so=len(values) - index) for index, value in enumerate(values)]
    refusal = _instruction(_RETURN, _FAIL | errno.EPERM)
    return [_instruction(_LOAD, _ARGUMENTS + 8 * position), _instruction(_AND, mask), *tests, refusal]


def _instruction(operation: int, value: int, if_so: int = 0, if_not: int = 0) -> bytes:
    """`if_so` and `if_not` are how many instructions a test skips."""
    return struct.pack("=HBBI", operation, if_so, if_not, value)
