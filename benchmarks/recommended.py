"""Makes adapters/recommended and its figures: python -m benchmarks.recommended [--tune]

Running this again continues it. docs/reference/results.md has the method.
"""

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.study import arguments, write_results
from curator.campaign.campaign import Campaign, open_campaign
from curator.campaign.recipe import DECLINING, OWN, RECOMMENDED
from curator.campaign.release import release
from curator.commands.evaluation import evaluate_systems
from curator.commands.label import label_failures
from curator.curators.provenance import read_provenance
from curator.evaluation.summary import summarise
from curator.plan.choices import Choices
from curator.plan.configs import plan_evaluation, plan_labelling
from curator.report.findings import Findings
from curator.session.session import Session
from curator.training.label_files import find_labels
from replay.progress import Progress
from replay.records import Row
from replay.settings.loader import Table
from replay.store.jsonl import read_records, write_records
from replay.store.run import read_run

RESULTS = Path("results/recommended")
FIGURES = str(RESULTS / "figures.json")
FRESH_SEEDS = list(range(301, 311))
ABLATIONS: dict[str, Table] = {
    "SFT alone": {},
    "BASE from each repair's step": {"recommended.label.baseline": "step", "recommended.sft.epochs": 20},
    "four candidates": {"recommended.label.candidates": 4},
    "one round of DPO": {"recommended.rounds": 1},
    "two rounds of DPO": {"recommended.rounds": 2},
    "16 epochs": {"recommended.sft.epochs": 16},
}


def settings(config: str, work: Path, changes: Table) -> Choices:
    own = {"out": str(work), "engine.memo": str(work.parent / "memo.sqlite")} | changes
    return Choices.of_call(Path(f"configs/starter/{config}.toml"), {}, own)


@contextmanager
def campaign_in(work: Path, changes: Table) -> Iterator[Campaign]:
    with open_campaign(settings(OWN, work, changes), Progress()) as campaign:
        yield campaign


def ablate(work: Path) -> None:
    tried = {}
    for name, changes in ABLATIONS.items():
        with campaign_in(work, {"training_seeds": [42], "recommended.rounds": 0} | changes) as campaign:
            summary = summarise(read_records(campaign.validation / "rows.jsonl", Row))
            provenance = read_provenance(campaign.adapter(OWN))
        lead = next(d for d in summary.differences if (d.system, d.against) == (RECOMMENDED, "Joint SFT"))
        tried[name] = {"examples": provenance and provenance.examples, **summary.systems[RECOMMENDED].macro}
        tried[name]["over Joint SFT"] = [lead.macro["mean_pass_at_3"], lead.intervals["mean_pass_at_3"]]
        print(name, tried[name], flush=True)
        write_results(FIGURES, "ablations on validation", tried)


def ship(campaign: Campaign) -> None:
    release(campaign, made := campaign.out / "release")
    shutil.copytree(made / "adapters" / OWN, Path("adapters", OWN), dirs_exist_ok=True)
    card = Path("adapters", OWN, "README.md")
    card.write_text(card.read_text().replace("results/dev", f"{RESULTS}/dev"))
    for split in ("validation", "dev"):
        shutil.copytree(made / "results" / split, RESULTS / split, dirs_exist_ok=True)
    shutil.copy(made / "results" / "campaign.json", RESULTS)
    with read_run(campaign.dev) as run:
        worth = Findings(list(run.rows), [run]).worth
    write_results(FIGURES, "at equal tokens on Dev", {name: asdict(own) for name, own in worth.items()})


def abstain(work: Path, pool: Path, threshold: float | None) -> None:
    adapter, out = {"name": f"adapters/{OWN}", "batch_size": 256}, work / "fresh-seeds"
    systems = {RECOMMENDED: adapter | {"abstain_below": 0}, DECLINING: adapter | {"abstain_below": threshold}}
    table = {"out": str(out), "pool": str(pool), "seeds": FRESH_SEEDS, "systems": systems, "concurrency": 256}
    table |= {"controls": {"system": RECOMMENDED, "kinds": ["generic hint"]}}
    table |= {"engine": {"memo": str(work.parent / "memo.sqlite")}}
    asyncio.run(evaluate_systems(plan_evaluation(Choices.of(table)), Session()))
    with read_run(out) as run:
        write_records(RESULTS / "fresh-seeds.jsonl", sorted(run.rows, key=lambda row: (row.system, row.trajectory_id)))


def label(work: Path, name: str, changes: Table) -> dict[str, Any]:
    """Every way labels the same failures."""
    out = work / f"labels-{name}"
    manifest, _ = asyncio.run(
        label_failures(plan_labelling(settings("label", work, {"out": str(out)} | changes)), Session())
    )
    with read_run(out) as run:
        steps = [step for branch in run.branches for step in branch.steps]
        played = [step for trajectory in run.trajectories for step in trajectory.steps]
        return {
            "failures": manifest.failures,
            "labelled": sorted(example.trajectory_id for example in find_labels(str(out)).examples()),
            "pairs": manifest.pairs,
            "branches": len(run.branches),
            "replay_tokens": sum(step.tokens + step.prompt_tokens for step in steps),
            "collection_tokens": sum(step.tokens + step.prompt_tokens for step in played),
        }


def compare_labelling(work: Path) -> None:
    ways = {"published": {}, "early_stop": {"early_stop": True}, "both": {"early_stop": True, "baseline": "failure"}}
    found = {name: label(work, name, changes) for name, changes in ways.items()}
    published = set(found["published"]["labelled"])
    for own in found.values():
        own |= {"kept": len(published.intersection(own["labelled"])), "labelled": len(own["labelled"])}
    write_results(FIGURES, "labelling", found)


def main() -> None:
    given = arguments(__doc__, OWN)
    if given.tune:
        ablate(given.work)
        return compare_labelling(given.work)
    with campaign_in(given.work, {}) as campaign:
        ship(campaign)
        pool, threshold = campaign.pool("dev"), campaign.threshold
    abstain(given.work, pool, threshold)


if __name__ == "__main__":
    main()
