from contextlib import ExitStack

import pytest

from benchmarks.rig import serve_chat


@pytest.fixture
def listen(tmp_path, monkeypatch):
    """Serves a scripted model on loopback, and gives it its `url`. The test's commands run in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start(model):
            model.url = stack.enter_context(serve_chat(model))
            return model

        yield start
