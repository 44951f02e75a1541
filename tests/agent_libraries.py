"""An environment with the real agent libraries. They cannot share ours, and a user's program never does."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from replay.files import file_digest
from replay.worlds.environments import cached_environment

REQUIREMENTS = Path(__file__).with_name("examples") / "agents" / "requirements.txt"
OFFLINE = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
"""Without these, the libraries would upload traces and fetch prices."""
OFFLINE |= {"SSL_CERT_FILE": "", "SSL_CERT_DIR": os.devnull}  # No test needs certificates, which are slow to load.
OFFLINE |= {"PYTHONDONTWRITEBYTECODE": ""}  # uv compiles nothing, so the first start must keep its bytecode.


def agent_command(*words):
    """For --agent. The environment is installed into the cache on first use."""

    def install(python):
        yield [sys.executable, "-m", "uv", "pip", "install", "-p", python, "-r", REQUIREMENTS]

    return shlex.join([str(cached_environment("agent-libraries", file_digest(REQUIREMENTS)[:8], install)), *words])


@contextmanager
def warm_python(folder, *modules):
    """A command that stands in for that environment's `python`, with `modules` already imported."""
    script, address = str(REQUIREMENTS.parents[1] / "warm_python.py"), str(folder / "socket")
    command = shlex.split(agent_command(script, "serve", address, *modules))
    with mock.patch.dict(os.environ, OFFLINE), subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline() == b"ready\n"
            yield shlex.join([sys.executable, "-IS", script, address])
        finally:
            server.kill()
