from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.rig import Raw, serve_chat
from curator.cli.main import app
from curator.cli.training import _print_adapter
from replay.files import bundled
from replay.progress import Progress


@pytest.mark.parametrize("episodes", [1, 20])
def test_a_prompt_that_does_not_fit_is_not_told_to_run_again(tmp_path, episodes):
    with serve_chat(lambda _: Raw(400, "maximum context length")) as url:
        flags = ["--world", f"{bundled('examples/shop.py')}:Shop", "--actor", "m", "--actor-url", url, "--tasks", "dev"]
        done = CliRunner().invoke(app, ["collect", *flags, "--episodes", str(episodes), "--out", str(tmp_path / "run")])
    said = " ".join(done.output.split())
    assert done.exit_code in (1, 3) and "actor.prompt" in said and "same command" not in said


def test_a_path_in_advice_is_quoted_for_the_shell(capfd):
    _print_adapter(Path("my sft/final"), "joint", Progress(), as_json=False)
    assert "--curator 'my sft/final'" in capfd.readouterr().out
