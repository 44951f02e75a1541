import json
import logging
import subprocess
import sys
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

from curator.cli.main import main


class Command:
    """Runs `curator` from its entry point, in this process. Use `process` where a process is the subject."""

    argv = (sys.executable, "-m", "curator")

    def __call__(self, *arguments, status=0, env=None):
        runner = CliRunner()
        with pytest.MonkeyPatch.context() as patch, runner.isolation(env=env) as streams, ExitStack() as stack:
            for logger in map(logging.getLogger, ("replay", "actor_rl", "curator")):  # `main` changes these.
                patch.setattr(logger, "handlers", [])
                patch.setattr(logger, "propagate", True)
                stack.callback(logger.setLevel, logger.level)
            patch.setattr(sys, "argv", ["curator", *map(str, arguments)])
            with pytest.raises(SystemExit) as stopped:
                main()
            sys.stdout.flush()
            sys.stderr.flush()
            stdout, stderr, _ = (stream.getvalue().decode() for stream in streams)
        return _checked(subprocess.CompletedProcess(arguments, stopped.value.code, stdout, stderr), status)

    def process(self, *arguments, status=0, **options):
        done = subprocess.run([*self.argv, *map(str, arguments)], capture_output=True, text=True, **options)
        return _checked(done, status)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


def _checked(done, status):
    assert done.returncode == status, done.stderr
    assert "Traceback (most recent" not in done.stderr, done.stderr
    return done
