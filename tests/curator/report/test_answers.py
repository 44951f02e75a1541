import json
import re

import pytest

from curator.report.answers import Gain
from curator.report.findings import Findings
from replay.records import Proposal, Repair, Search, StoredProposal
from replay.store.run import read_run

WON, LOST = (1, 1, 1), (0, 0, 0)


@pytest.mark.parametrize(
    ("outcomes", "scenarios", "clarity"),
    [
        ([(WON, LOST)] * 10, 6, "gain"),
        ([(LOST, WON)] * 10, 6, "loss"),
        ([(WON, LOST)] * 6 + [(LOST, WON)] * 4, 10, "unclear"),
        ([(WON, WON)] * 40, 20, "unclear"),
        ([(WON, LOST)] * 9, 9, "few"),
        ([(WON, LOST)] * 50, 5, "few"),
    ],
)
def test_only_enough_cases_that_agree_are_clear(make_row, outcomes, scenarios, clarity):
    rows = [make_row(f"s{n % scenarios}_{n}", *outcome) for n, outcome in enumerate(outcomes)]
    assert Findings(rows).answers[0].clarity == clarity


def test_the_sentences_count_each_status_and_compare_on_shared_failures(make_row):
    rows = [make_row("a_1", (1, 0, 0), LOST), make_row("b_1", WON, (0, 1, 0)), make_row("c_1", LOST, LOST)]
    rows += [make_row(f"{status}_1", status=status) for status in ("invalid", "abstained", "quarantined")]
    rows += [make_row("a_1", WON, LOST, system="Child", parent="S"), make_row("z_1", LOST, LOST, system="Child")]
    said = {answer.system: " ".join(answer.paragraphs()) for answer in Findings(rows).answers}
    assert said["S"].startswith("It repaired 2 of 5 failures. With no hint, 1 of the 3 that were replayed")
    assert "26.7% passed with the hint. The gain over no hint is +20 points." in said["S"]
    assert "50.0% passed with the hint and 0.0% without: +50 points." in said["Child"]
    assert all(f"({status})" in said["S"] for status in ("invalid", "abstained", "quarantined"))
    assert (
        "Against S, on only the 1 failure that both tried, its pass rate differs by +67 points: too few"
        in said["Child"]
    )


def test_the_top_counts_as_the_tables_do_and_says_only_what_the_json_has(sketch, invoke):
    outcomes = [(WON, LOST)] * 13 + [(LOST, WON)] * 4 + [((1, 0, 0), LOST)] * 6 + [()] * 20
    for n, outcome in enumerate(outcomes):
        failure = sketch.failure(f"s{n}_1", ["a", "b"], actor="B" if n % 7 == 0 else "A")
        status = "ok" if outcome else ("invalid", "abstained")[n % 2]
        sketch.row(failure, "Hint." if outcome else None, *outcome, hinted=["c"], status=status)
        sketch.row(failure, "Other.", WON, LOST, system="Best")
    result = json.loads(invoke("report", sketch.save(), "--json").stdout)
    answer, macro, (difference,) = result["answers"]["S"], result["systems"]["S"]["macro"], result["differences"]
    assert answer["mean_pass_at_3"] == pytest.approx(macro["mean_pass_at_3"])
    assert answer["gain"]["mean"] == pytest.approx(macro["mean_u_all"] / 1.25), "each score here is 0 or 1"
    assert answer["against"]["gain"]["mean"] == pytest.approx(difference["macro"]["mean_pass_at_3"])
    assert (answer["n"], answer["helped"], answer["harmed"]) == (macro["n"], 19, 4)

    printed = " ".join(invoke("report", sketch.folder).stdout.split())
    top = printed[printed.index(" S: ") : printed.index("A system is")].replace("95% interval", "")
    assert "19 helped and 4 did harm" in top and f"{100 * macro['mean_pass_at_3']:.1f}% passed" in top
    fields = [abs(float(n)) for n in re.findall(r"-?\d+\.?\d*", json.dumps([answer, result["totals"]]))]
    known = {shown for n in fields for shown in (n, round(100 * n), round(100 * n, 1))}
    assert {float(n) for n in re.findall(r"\d+\.?\d*", top.replace(",", ""))} <= known


def test_a_system_pays_for_its_curator_and_its_hint_replays_those_of_a_search_too(sketch):
    failure = sketch.failure("a_1", ["a", "b"])
    sketch.row(failure, "Best.", WON, LOST, ["c", "d"], ["e"], search=Search(candidates=2, distinct=2, seeds=[7]))
    sketch.records["branches"].append(sketch.records["branches"][0].model_copy(update={"hint": "Other.", "seed": 7}))
    for draw, hint in enumerate(("Best.", "Other.")):
        proposal = Proposal(raw="", repair=Repair(step_id=1, repair_hint=hint), tokens=5, prompt_tokens=20)
        sketch.records["proposals"].append(
            StoredProposal(system="S", trajectory_id="a_1", proposal=proposal, draw=draw)
        )
    with read_run(sketch.save()) as run:
        findings = Findings(run.rows, [run])
        cost = findings.paragraphs(findings.answers[0])[-1]
    assert cost.startswith("It cost 850 tokens") and "wrote 50, and the replays with its hints 800" in cost


def test_an_end_of_an_interval_keeps_its_side_of_zero():
    assert str(Gain(20, 10, -0.11, (-0.218, -0.003))) == "-11 points (95% interval -22 to -0.3)"
