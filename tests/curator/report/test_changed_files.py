"""A report, a pool, a plot or a training's log that the user has changed is never lost."""

import pytest

import curator
from actor_rl.trainer.metrics_log import open_journal
from curator.evaluation.pool import freeze
from replay.errors import BadInput
from tests.curator.api.desk import Clerk

MINE = "my notes\n"


@pytest.fixture
def run(tmp_path):
    with curator.open_run(tmp_path / "run", actor=Clerk(), world="tests.curator.api.desk:Desk") as opened:
        opened.collect(["Ana"])
    return tmp_path / "run"


def test_a_changed_report_or_pool_stays(run, invoke, tmp_path):
    invoke("report", run)
    freeze([run], pool := tmp_path / "pool")
    for file in (run / "report.html", pool / "pool.jsonl"):
        file.write_text(MINE)
    assert "report-new.html" in invoke("report", run).stderr
    with pytest.raises(BadInput):
        freeze([run], pool)
    assert (run / "report.html").read_text() == (pool / "pool.jsonl").read_text() == MINE


def test_a_changed_log_or_plot_of_a_training_is_kept(tmp_path):
    with open_journal(tmp_path, ()) as log:
        for step in (1, 2):
            log.add({"step": step, "loss": 0.5})
        log.rewind(log.lines[:1])
        assert [file.name for file in tmp_path.iterdir()] == ["metrics.jsonl"]
        log.draw()
        for name in ("metrics.jsonl", "curves.png"):
            (tmp_path / name).write_text(MINE)
        log.rewind(log.lines)
        log.draw()
    assert (tmp_path / "metrics-old-1.jsonl").read_text() == (tmp_path / "curves.png").read_text() == MINE
