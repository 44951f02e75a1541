"""Lays out what a campaign made as CuratorRL published its own: adapters, prompts, results and a manifest."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

from pydantic import Field

from actor_rl.trainer.metrics_log import METRICS
from curator.campaign import manifest
from curator.campaign.arm_results import write_arm_results
from curator.campaign.campaign import Campaign
from curator.campaign.recipe import ARMS, GRPO, OWN, SUPERVISED, TRAINED, CampaignConfig
from curator.curators.provenance import Provenance, read_provenance
from curator.evaluation.summary import Summary, summarise
from curator.repair.repeats import rows_of
from curator.report.tables import to_markdown
from curator.training.model_card import write_actor_card, write_card
from replay.errors import BadInput
from replay.files import file_digest, locate, portable_path, write_atomically
from replay.records import Record, Row
from replay.store.jsonl import read_records, write_record, write_records
from replay.store.output_folder import Fingerprint, fingerprints, merged_into, merging, require_ours
from replay.store.run import read_run

_ORIGIN = "curator campaign"
_RECEIPT = "release"
_RESULTS = ("validation", "dev", "training", "campaign.json")
_TOKENIZER = shutil.ignore_patterns("tokenizer*", "vocab.json", "merges.txt", "*.jinja", "*_tokens*.json")
_MADE = (".json", ".jsonl", ".jinja", ".safetensors", "/README.md", "/tables.md")
_Models = dict[str, tuple[Path, str]]
"""By its place in the release, each model's folder and the stage that made it."""


class Outcome(Record):
    chosen: str
    """On validation."""
    abstain_below: float | None = Field(default=None, exclude_if=lambda value: value is None)
    """For the recommended curator, calibrated on validation."""
    pools: dict[str, str | None]
    seconds: dict[str, float]
    """By stage, summed over the attempts at it."""


def check_release(campaign: Campaign, root: Path) -> None:
    """Refuse, before any stage is run, a `root` in which the release would replace the user's files."""
    if os.path.lexists(root) and not root.is_dir():
        raise BadInput(f"{root} is a file. Give a folder for the release.")
    config = campaign.config
    places = [*_results(config), *([f"adapters/{config.name}"] if config.name else map(_place_of, config.adapters))]
    places += [str(Path("results", config.name, "actors"))] if config.actor_arms else []
    places += ["adapters/trained_actor"] if config.actor_arms and not config.name else []
    if config.build is not None and not config.name:
        places += ["adapters/base", "adapters/actor", "adapters/canopy"]
    at_risk = {(path, found) for path, found in _present(root, places) if path.endswith(_MADE)}
    require_ours(root, at_risk, _released(root) | merged_into(root, _RECEIPT))


def release(campaign: Campaign, root: Path, *, with_arms: bool = True) -> Outcome:
    with _releasing(root) as (draft, origins):
        if with_arms:
            _lay_out_actor(campaign, draft, origins)
        return _lay_out_curators(campaign, draft, origins)


def release_actor(campaign: Campaign, root: Path) -> None:
    """The chosen arm and the results of all arms, which need no curator."""
    with _releasing(root) as (draft, origins):
        _lay_out_actor(campaign, draft, origins)


@contextmanager
def _releasing(root: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    """Gives an empty folder to fill, and a table for the origin of each place in it. Other files in `root` stay."""
    earlier, origins = _released(root), dict[str, str]()
    with merging(root, _RECEIPT, earlier) as draft:
        yield draft, origins
        files = {
            file.relative_to(draft).as_posix(): origin
            for place, origin in origins.items()
            for file in (draft / place, *(draft / place).rglob("*"))
        }
    for path, _ in _present(root, origins) & earlier:
        if path not in files:  # Such as the curve of an adapter that the campaign no longer trains.
            (root / path).unlink()
    manifest.record(root, "canopy-curator", files)


def _released(root: Path) -> set[Fingerprint]:
    """The files that the manifest lists as a campaign's."""
    return {(entry.path, entry.sha256) for entry in manifest.listed(root).values() if entry.origin.startswith(_ORIGIN)}


def _present(root: Path, places: Iterable[str]) -> set[Fingerprint]:
    return {(Path(place, file).as_posix(), found) for place in places for file, found in fingerprints(root / place)}


def _lay_out_actor(campaign: Campaign, root: Path, origins: dict[str, str]) -> None:
    if not (arms := campaign.arms):
        return
    name = campaign.config.name
    results = write_arm_results(arms, root / (home := Path("results", name, "actors")))
    origins[home.as_posix()] = _ORIGIN
    if weights := arms.trained[arms.chosen].weights:
        place = f"adapters/{name}/actor" if name else "adapters/trained_actor"
        provenance = _copy(campaign, weights, root, place, _names(_starter_models(campaign)))
        write_actor_card(root / place, provenance, f"{results.describe_chosen()} `{home}` has the rows.")
        origins[place] = f"{_ORIGIN}, stage {arms.chosen}"


def _lay_out_curators(campaign: Campaign, root: Path, origins: dict[str, str]) -> Outcome:
    origins |= dict.fromkeys(_results(campaign.config), _ORIGIN)
    home, pools, summaries = Path("results", campaign.config.name), {}, {}
    for split, folder in {"validation": campaign.validation, "dev": campaign.dev}.items():
        (results := root / home / split).mkdir(parents=True)
        with read_run(folder) as run:
            rows = sorted(rows_of(run), key=lambda row: (row.system, row.actor, row.trajectory_id))
            write_records(results / "rows.jsonl", map(_without_reasons, rows))
            summaries[split] = summarise(read_records(results / "rows.jsonl", Row))
            pools[split] = run.header.pool
            tables = to_markdown(summaries[split], list(run.header.notes.values()))
            write_atomically(results / "tables.md", [tables.encode()])
        origins[f"{home}/{split}"] = f"{_ORIGIN}, stage {split}"

    models = _curators(campaign) | _starter_models(campaign)
    for place, (source, stage) in models.items():
        provenance = _copy(campaign, source, root, place, _names(models))
        if provenance.system:
            write_card(root / place, provenance, _result(provenance, summaries["dev"], home))
        origins[place] = f"{_ORIGIN}, stage {stage}"

    (curves := root / home / "training").mkdir()
    for name in campaign.adapters:
        shutil.copyfile(Path(campaign.adapter(name)).with_name(METRICS), curves / f"{name}.jsonl")
    seconds = {name: receipt.seconds for name, receipt in campaign.stages.receipts.items()}
    outcome = Outcome(chosen=campaign.chosen, abstain_below=campaign.threshold, pools=pools, seconds=seconds)
    write_record(root / home / "campaign.json", outcome)
    return outcome


def _without_reasons(row: Row) -> Row:
    """A check's reasons may state the answers of held-out tasks, and a release is made to be shared."""
    hidden = {"pairs": {"__all__": {"hint": {"reason"}, "base": {"reason"}}}}
    return Row.model_validate(row.model_dump(exclude=hidden))


def _copy(campaign: Campaign, source: Path, root: Path, place: str, names: dict[str, str]) -> Provenance:
    # An adapter's tokenizer is its base's, and may be as large as the adapter.
    is_slim = campaign.config.name and (source / "adapter_config.json").exists()
    shutil.copytree(source, root / place, ignore=_TOKENIZER if is_slim else None)
    return _relocate(root / place, root, names)


def _names(models: _Models) -> dict[str, str]:
    return {portable_path(str(source)): place for place, (source, _) in models.items()}


def _results(config: CampaignConfig) -> list[str]:
    return [str(Path("results", config.name, name)) for name in _RESULTS]


def _place_of(adapter: str) -> str:
    return f"adapters/{OWN}" if adapter == OWN else f"adapters/{GRPO if adapter in ARMS else SUPERVISED}/{adapter}"


def _curators(campaign: Campaign) -> _Models:
    if campaign.config.name:
        return _chosen_curator(campaign, f"adapters/{campaign.config.name}/curator")
    models: _Models = {}
    for name in campaign.adapters:
        folder = Path(campaign.adapter(name))
        if name in ARMS:
            models |= {f"{_place_of(name)}/{part.name}": (part, name) for part in folder.iterdir()}
        else:
            models[_place_of(name)] = folder, name
    return models


def _starter_models(campaign: Campaign) -> _Models:
    """Full-size actors stay where they were trained."""
    if campaign.config.name or not campaign.built:
        return {}
    models = {f"adapters/{name}": (campaign.built / name, "build") for name in ("base", "actor")}
    trained = (campaign.canopy / "steps").iterdir() if campaign.canopy else ()
    return models | {f"adapters/canopy/step_{step.name}": (step, "canopy") for step in trained if step.name.isdigit()}


def _chosen_curator(campaign: Campaign, place: str) -> _Models:
    """A joint curator is the folder itself. A factorized one has a folder for each part, as GRPO leaves it."""
    stages = [name for name in astuple(TRAINED[campaign.chosen]) if name]
    parts = [(Path(campaign.adapter(name)), name) for name in stages]
    if stages[0] in ARMS:
        parts = [(part, stages[0]) for part in sorted(parts[0][0].iterdir(), reverse=True)]
    if len(parts) == 1:
        return {place: parts[0]}
    return {f"{place}/{role}": part for role, part in zip(("selector", "decoder"), parts, strict=True)}


def _relocate(folder: Path, root: Path, names: dict[str, str]) -> Provenance:
    """Name its base, its parent and its prompts by their places in the release, and put the prompts there."""
    provenance = read_provenance(folder)
    assert provenance
    moved: dict[str, str | None] = {
        key: names.get(value, value) for key in ("base", "parent") if (value := getattr(provenance, key))
    }
    if provenance.parent and provenance.parent not in names:  # An earlier round, which is not released.
        moved["parent"] = None
    prompts = {
        key: _place_prompt(str(path), root) for key, path in provenance.settings.items() if key.endswith("prompt")
    }
    provenance = provenance.model_copy(update=moved | {"settings": provenance.settings | prompts})
    provenance.save(folder)
    if (path := folder / "adapter_config.json").exists():
        config = json.loads(path.read_bytes()) | {"base_model_name_or_path": provenance.base}
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    return provenance


def _place_prompt(name: str, root: Path) -> str:
    place = f"prompts/own/{file_digest(Path(name))[:8]}-{Path(name).name}" if Path(name).is_absolute() else name
    (root / place).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(root / place, [locate(name).read_bytes()])
    return place


def _result(provenance: Provenance, dev: Summary, home: Path) -> str:
    own = dev.systems.get(str(provenance.system))
    if own and own.training_seeds:
        own = dev.systems[f"{provenance.system}, seed {provenance.training_arguments['seed']}"]
    if own is None or own.macro["mean_u"] is None:
        return ""
    interval = own.intervals.macro["mean_u"]
    spread = f" (95% interval {interval[0]:+.3f} to {interval[1]:+.3f})" if interval else ""
    return (
        f"On {own.macro['n']} Dev failures, {provenance.system} has a mean U of {own.macro['mean_u']:+z.3f}{spread}, "
        f"and {own.macro['mean_pass_at_3']:.0%} of the replays with its hints pass "
        f"({own.macro['quarantined']} quarantined). "
        f"`curator report {home}/dev/rows.jsonl` recomputes it."
    )
