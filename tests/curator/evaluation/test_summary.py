import csv
import io
import random

import pytest

from curator.evaluation.gates import check_held_out, thin_coverage
from curator.evaluation.summary import summarise
from curator.report.tables import to_csv, to_markdown
from replay.errors import BadInput


@pytest.fixture
def rows(make_row):
    return [
        make_row("a_1", (1, 1, 0.5), (0.5, 0.5, 0.5)),  # U = 2.25 / 3
        make_row("a_2", (0, 0, 0), (1, 0, 0)),  # U = -1.25 / 3
        make_row("b_1", (1, 0, 0), (1, None, 0)),  # Counts for HINT only.
        make_row("b_2", status="invalid"),
        make_row("c_1", (1, None, 1), (1, 1, 1), status="quarantined"),
        make_row("a_1", (1, 1, 1), (1, 1, 1), actor="B"),  # U = 0
    ]


def test_the_published_metrics_by_hand(rows):
    system = summarise(rows).systems["S"]
    a = {"repair_at_3": 2 / 4, "base_at_3": 1 / 2, "mean_pass_at_3": 3 / 12, "mean_u": 1 / 6, "harmful": 1 / 2}
    b = {"repair_at_3": 1, "base_at_3": 1, "mean_pass_at_3": 1, "mean_u": 0, "harmful": 0}
    both = {"repair_at_3": 0.75, "base_at_3": 0.75, "mean_pass_at_3": 0.625, "mean_u": 1 / 12, "harmful": 0.25}
    a |= {"mean_u_all": 1 / 9, "harmful_all": 1 / 3, "abstained": 0}
    b |= {"mean_u_all": 0, "harmful_all": 0, "abstained": 0}
    both |= {"mean_u_all": 1 / 18, "harmful_all": 1 / 6, "abstained": 0}
    a |= {"u_hint": 0.875 / 2, "u_base": (0.125 + 1.25 / 3) / 2}
    b |= {"u_hint": 1.25, "u_base": 1.25}
    both |= {key: (a[key] + b[key]) / 2 for key in ("u_hint", "u_base")}
    assert system.actors["A"] == pytest.approx(a | {"invalid": 1, "n": 4, "quarantined": 1, "paired": 2, "leaks": 0})
    assert system.actors["B"] == pytest.approx(b | {"invalid": 0, "n": 1, "quarantined": 0, "paired": 1, "leaks": 0})
    assert system.macro == pytest.approx(both | {"invalid": 1, "n": 5, "quarantined": 1, "paired": 3, "leaks": 0})


def test_skipping_hard_failures_raises_mean_u_but_not_the_mean_over_all_rows(make_row):
    def rows(system, fixed, rest, status):
        won = [make_row(f"s{n}_1", (1, 1, 1), (0, 0, 0), system=system) for n in range(fixed)]
        return won + [make_row(f"s{n}_1", rest, rest, status, system) for n in range(fixed, 20)]

    shy, bold = rows("Shy", 2, (), "abstained"), rows("Bold", 10, (0, 0, 0), "ok")
    summary = summarise(shy + bold)
    keys = ("mean_u", "mean_u_all", "repair_at_3", "n", "abstained", "invalid")
    assert [summary.systems["Shy"].macro[key] for key in keys] == [1.25, 0.125, 0.1, 20, 18, 0]
    assert [summary.systems["Bold"].macro[key] for key in keys] == [0.625, 0.625, 0.5, 20, 0, 0]
    assert summary.differences[0].macro["mean_u_all"] == -0.5 and thin_coverage(shy, 1) == []
    assert "| mean U (all) | harmful (all) | N | invalid | quarantined | abstained |" in to_markdown(summary, [])
    assert next(csv.DictReader(io.StringIO(to_csv(summary))))["mean_u_all"] == "0.625"
    assert "only the N failures" in to_markdown(summarise(shy[:1] + bold), [])


def test_what_cannot_be_measured_is_null_and_never_zero(make_row):
    system = summarise([make_row("a_1", status="invalid")]).systems["S"]
    assert [system.macro[key] for key in ("repair_at_3", "base_at_3", "mean_u", "harmful")] == [0, None, None, None]
    assert set(system.intervals.macro.values()) == {None}, "one scenario gives no interval"
    assert summarise([make_row("a_1", status="quarantined")]).systems["S"].macro["repair_at_3"] is None


def test_rounding_does_no_harm(make_row):
    assert summarise([make_row("a_1", (0, 0, 0.3), (0.1, 0.2, 0))]).systems["S"].macro["harmful"] == 0


def test_order_and_repetition_change_nothing(rows):
    shuffled = random.Random(0).sample(rows * 2, 2 * len(rows))
    assert summarise(shuffled) == summarise(rows)


def test_differences_are_paired_and_set_against_the_parent(make_row):
    """Scenarios differ hugely, but in each the trained system gains the same on the rows that both have."""
    rows = [make_row("only_1", (0, 0, 0), (1, 1, 1), system="Trained", parent="Zero")]
    for scenario in range(12):
        base = (scenario % 2,) * 3
        rows.append(make_row(f"s{scenario}_1", (0, 0, 0), base, system="Zero"))
        rows.append(make_row(f"s{scenario}_1", (0.6, 0.6, 0.6), base, system="Trained", parent="Zero"))
    summary = summarise(rows)
    (difference,) = summary.differences
    assert list(summary.systems) == ["Zero", "Trained"]
    assert (difference.system, difference.against, difference.relation, difference.n) == (
        "Trained",
        "Zero",
        "parent",
        12,
    )
    assert difference.intervals["mean_u"] == pytest.approx((0.0706, 0.2294), abs=1e-4)  # All 12 scenarios agree.
    low, high = summary.systems["Zero"].intervals.macro["mean_u"]
    assert high - low > 0.6


def test_a_higher_u_from_a_weaker_base_is_shown_as_such(make_row):
    rows = [make_row(f"s{n}_1", (1, 1, 0), (1, 0, 0), system="Early") for n in range(3)]
    rows += [make_row(f"s{n}_1", (1, 1, 0), (0, 0, 0), system="Late", parent="Early") for n in range(3)]
    gap = summarise(rows).differences[0].macro
    assert [gap[key] for key in ("mean_u", "u_hint", "u_base")] == pytest.approx([1.25 / 3, 0, -1.25 / 3])
    assert "Where differences in U come from" in to_markdown(summarise(rows), [])


def test_repair_at_k_is_the_chance_that_k_of_the_seeds_hold_a_pass(make_row):
    five = [make_row("a_1", (1, 0, 0, 0, 1), (0,) * 5, seeds=5), make_row("b_1", status="invalid", seeds=5)]
    figures = summarise(five).systems["S"].macro
    keys = ("repair_at_1", "repair_at_3", "repair_at_5", "mean_pass_at_3", "mean_u")
    assert [figures[key] for key in keys] == pytest.approx([0.2, 0.45, 0.5, 0.2, 0.5])
    assert next(csv.DictReader(io.StringIO(to_csv(summarise(five)))))["repair_at_5"] == "0.5"
    single = summarise([make_row("a_1", (1,), (0,), seeds=1)]).systems["S"].macro
    assert (single["repair_at_1"], single["repair_at_3"], single["mean_u"]) == (1, None, 1.25)


def test_a_recipe_is_the_mean_of_its_seeds_and_its_interval_covers_how_they_differ(make_row):
    """All scenarios are alike, so only the training seeds give the interval a width."""

    def system(name, passes, **fields):
        hints = [int(seed < passes) for seed in range(3)]
        return [make_row(f"s{n}_1", hints, (0, 0, 0), system=name, **fields) for n in range(12)]

    rows = system("Old", 1) + [row for n in (1, 2, 3) for row in system(f"New {n}", n, recipe="New", parent="Old")]
    summary = summarise(rows)
    new = summary.systems["New"]
    assert new.training_seeds == ["New 1", "New 2", "New 3"] and new.macro["mean_pass_at_3"] == pytest.approx(2 / 3)
    gaps = {(d.system, d.against): d for d in summary.differences}
    assert gaps["New 2", "Old"].intervals["mean_u"] == pytest.approx((0.1961, 0.6372), abs=1e-4)
    half = 4.3027 * (1.25 / 3) / 3**0.5  # Student's t with two degrees of freedom.
    assert gaps["New", "Old"].intervals["mean_u"] == pytest.approx((1.25 / 3 - half, 1.25 / 3 + half), abs=1e-3)
    assert "| New | Old |" in to_markdown(summary, [])
    assert not {("New", "New 1"), ("New 1", "New")} & set(gaps)


def test_identities_are_not_mixed_in_silence(make_row):
    summary = summarise([make_row("a_1", (1, 1, 1), (0, 0, 0), system=name, identity=name) for name in "xy"])
    assert "2 identities" in summary.warnings[0] and summary.differences == []


def test_csv_and_markdown_keep_names_as_text(make_row):
    names = {"system": '=HYPERLINK("x")', "actor": "@a|<b>\n*c*"}
    summary = summarise([make_row("a_1", (0, 0, 0), (1, 1, 1), **names)])
    macro, actor = csv.DictReader(io.StringIO(to_csv(summary)))
    assert (macro["system"], actor["actor"][:2], float(macro["mean_u"])) == ('\'=HYPERLINK("x")', "'@", -1.25)
    assert r"@a\|\<b\> \*c\*" in to_markdown(summary, [])


def test_the_coverage_gate_counts_quarantined_rows_and_not_invalid_ones(rows):
    assert thin_coverage(rows, 0.5) == []
    assert thin_coverage(rows, 0.51) == ["S on A has 2 of 4 valid rows paired"]


def test_a_shared_scenario_is_refused_and_an_unknown_history_is_said():
    assert check_held_out("S", {"x"}, ["a", "b"]) is None
    assert "cannot be told" in check_held_out("S", None, ["a"])
    with pytest.raises(BadInput, match=r"1 of the pool's 2 scenarios \(b\)"):
        check_held_out("S", {"b"}, ["a", "b"])
