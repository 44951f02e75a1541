"""Branches that repeat one another count once, and quarantined work is counted beside each rate."""

import json

import pytest

import curator
from curator.evaluation.intervals import mean_interval
from curator.evaluation.metrics import Metric
from curator.evaluation.summary import summarise
from curator.evaluation.sweep import Rate
from replay.records import Branch, Step, Verdict
from tests.curator.api.desk import CUSTOMERS, Adviser, BrokenDesk, Clerk

DESK = "tests.curator.api.desk:Desk"


def test_seeds_that_repeat_give_the_interval_of_one_seed(make_row):
    def interval(seeds, branch):
        rows = [
            make_row(
                f"s{scenario}_{task}",
                [int(task < 2 + (scenario == 0))] * seeds,
                [0] * seeds,
                seeds=seeds,
                digests=[(branch(seed), "base") for seed in range(seeds)],
            )
            for scenario in range(10)
            for task in range(4)
        ]
        return summarise(rows).systems["S"].intervals.macro["mean_pass_at_3"]

    once, repeated, sampled = interval(1, str), interval(3, lambda seed: "same"), interval(3, str)
    assert repeated == pytest.approx(once) and once[0] < sampled[0] - 0.03


def test_a_sweep_says_how_many_branches_were_distinct():
    def branch(reply):
        played = {"steps": [Step(reply=reply, code="", output="")], "verdict": Verdict(passed=True, score=1)}
        return Branch(**played, trajectory_id="t", identity="i", step_id=0, seed=1, hint=None)

    rate = Rate.of([branch("a"), branch("a"), branch("b")])
    assert (rate.passed, rate.judged, rate.distinct) == (3, 3, 2)


def test_scenarios_that_all_agree_are_not_certain():
    lows = {n: mean_interval([(str(s), 1) for s in range(n)], Metric("gain", "gain", -1, 1))[0] for n in (5, 6)}
    assert lows[5] < 0 < lows[6] == pytest.approx(2 * 0.025 ** (1 / 6) - 1)


def test_an_actor_that_repeats_itself_gives_one_sample_a_task(tmp_path, invoke):
    with curator.open_run(tmp_path, actor=Clerk(), world=DESK) as run:
        run.collect(CUSTOMERS[:8], episodes=2)
        assert len(run.repair(Adviser())) == 14 and len(run.branches()) == 14 * 6
    assert len(curator.make_dataset(tmp_path)) > 0
    assert "from one sample" in invoke("show", tmp_path, "--id", curator.read_run(tmp_path).failures()[0].id).stdout

    # The rows of earlier releases have no digests.
    lines = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    for rows in (lines, [{key: line[key] for key in line if key != "digests"} for line in lines]):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        said = " ".join(invoke("report", tmp_path).stdout.split())
        assert "too few cases to say" in said and "rests on 7 failures" in said and "count as one sample" in said


def test_repeated_episodes_of_two_tasks_do_not_show_a_better_actor(tmp_path):
    actors = Clerk(), Clerk("Diligent", diligent=True)
    few = curator.compare_actors(*actors, world=DESK, tasks="dev", episodes=4, out=tmp_path)
    assert few["difference"]["interval"][0] < 0 and (few["better"], few["b"]["repeats"]) == (None, 6)
    assert curator.compare_actors(*actors, world=DESK, tasks=CUSTOMERS, episodes=1, out=tmp_path)["better"] == "b"


def test_an_episode_whose_check_raised_is_counted_and_explained(tmp_path, invoke):
    diligent = Clerk("Diligent", diligent=True)
    given = {"world": BrokenDesk, "tasks": ["Ana", "Ben"], "episodes": 2, "out": tmp_path / "compare"}
    figures = curator.compare_actors(Clerk(), diligent, **given)
    assert [(figures[side]["tgc"], figures[side]["quarantined"]) for side in "ab"] == [(0, 0), (1, 2)]

    lost = figures["b"]["run"]
    assert "ledgr" in invoke("show", lost).stdout and "ledgr" in invoke("report", lost).stdout
    assert json.loads(invoke("report", lost, "--json").stdout)["quarantined"]["episodes"] == 2
    page = (tmp_path / lost / "report.html").read_text()
    assert "2 quarantined" in page and "ledgr" in page and not curator.read_run(lost).failures()

    with curator.open_run(tmp_path / "run", actor=Clerk(), world=BrokenDesk) as run:
        run.collect(["Ana", "Ben"])
        assert [row.status for row in run.repair(Adviser())] == ["quarantined", "ok"]
    said = invoke("report", tmp_path / "run").stdout
    assert "repaired 1 of 1 failure" in said and "0 episodes and 3 replays" in said and "ledgr" in said
