import pytest

from benchmarks.coverage import coverage
from curator.evaluation.actors import percent
from curator.evaluation.summary import summarise


@pytest.mark.slow
def test_intervals_cover_at_least_93_percent_with_13_to_19_unequal_scenarios():
    shares = coverage(trials=2000)
    assert len(shares) == 9
    assert all(0.93 <= share["ours"] <= 0.99 for share in shares.values()), shares
    assert shares["mean U"]["percentile"] < 0.93, "the simulation must be hard enough to fail the plain method"


def test_copies_of_a_row_add_no_certainty(make_row):
    def interval(copies):
        rows = [make_row(f"s{s}_{n}", (s % 2,) * 3, (0, 0, 0)) for s in range(10) for n in range(copies)]
        return summarise(rows).systems["S"].intervals.macro["mean_u"]

    assert interval(20) == interval(1)


def test_a_rate_of_zero_still_has_an_upper_bound(make_row):
    rows = [make_row(f"s{scenario}_1", (1, 1, 1), (0, 0, 0)) for scenario in range(10)]
    low, high = summarise(rows).systems["S"].intervals.macro["harmful"]
    assert (low, round(high, 4)) == (0, round(1 - 0.025**0.1, 4))


def test_a_figure_that_rounds_to_zero_keeps_its_sign_only_as_the_end_of_an_interval():
    assert percent(-0.0001, (-0.0004, 0.1)) == "0.0 [-0.0, 10.0]"
