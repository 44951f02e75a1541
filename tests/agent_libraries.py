"""An environment with the real agent libraries. They cannot share ours, and a user's program never does."""

import shlex
import sys
from pathlib import Path

from replay.files import file_digest
from replay.worlds.environments import cached_environment

REQUIREMENTS = Path(__file__).with_name("examples") / "agents" / "requirements.txt"
OFFLINE = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
"""Without these, the libraries would upload traces and fetch prices."""


def agent_command(*words):
    """For --agent. The environment is installed into the cache on first use."""

    def install(python):
        yield [sys.executable, "-m", "uv", "pip", "install", "-p", python, "-r", REQUIREMENTS]

    return shlex.join([str(cached_environment("agent-libraries", file_digest(REQUIREMENTS)[:8], install)), *words])
