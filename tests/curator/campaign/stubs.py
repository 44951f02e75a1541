"""Stand-ins for the costly stages. Training copies a shipped adapter, and an evaluation writes the scores below."""

import shutil
from pathlib import Path

from curator.curators.from_settings import find_curator
from curator.curators.protocol import APPWORLD_PROMPTS
from curator.curators.provenance import read_provenance
from curator.evaluation.controls import control_name
from curator.evaluation.pool import read_pool
from curator.training.recipes import DpoConfig
from replay.files import bundled, portable_path
from replay.records import Row
from replay.store.run import write_run

PASSES = {"GRPO R4-SFT": (3, 3), "Joint DPO": (2, 0)}
"""Of three HINT and three BASE branches. The first passes most often, and the second has the highest U."""


class Stubs:
    """Keeps the config that each stage was given, by the stage's name."""

    def __init__(self, monkeypatch):
        self.given = {}
        for name in ("train_offline", "train_by_grpo", "evaluate_systems"):
            monkeypatch.setattr(f"curator.campaign.campaign.{name}", getattr(self, name))

    def train_offline(self, config, progress):
        method = "dpo" if isinstance(config, DpoConfig) else "sft"
        final = self._copy(f"step2_supervision/{config.role}_{method}", config)
        provenance = read_provenance(final)
        changes = {"system": config.system or provenance.system, "training_arguments": {"seed": config.seed}}
        changes |= {"parent": portable_path(config.curator.name)} if method == "dpo" else {}
        provenance.model_copy(update=changes).save(final)

    async def train_by_grpo(self, plan, session):
        self._copy(f"step3_grpo/{plan.settings.system.removeprefix('GRPO ')}", plan.settings)
        return []

    async def evaluate_systems(self, plan, session):
        config = self._note(plan.settings)
        pool, systems = read_pool(Path(config.pool)), {}
        for name, own in config.systems.items():
            table = own.model_dump(include={"name", "decoder"}, exclude_unset=True)
            parent = own.parent or find_curator(table, APPWORLD_PROMPTS).parent
            systems[name] = {"parent": parent, "recipe": own.recipe or None}
        for kind in config.controls.kinds if config.controls else ():
            control = {"of": config.controls.system, "base_step_id": 0, "hint_seeds": list(config.seeds)}
            systems[control_name(config.controls.system, kind)] = {"control": control}
        with write_run(Path(config.out)) as run:
            run.update(pool=pool.header.hash)
            for failure in pool.trajectories():
                for name, fields in systems.items():
                    run.rows.put(_row(name, failure, fields))

    def _copy(self, shipped, config):
        out = Path(self._note(config).out)
        shutil.copytree(bundled(f"adapters/{shipped}"), out / "final")
        (out / "metrics.jsonl").touch()
        return out / "final"

    def _note(self, config):
        self.given[stage_of(config.out)] = config
        return config


def stage_of(path):
    """The name of the stage that made `path`, as its folder has it."""
    parts = Path(path).parts
    return parts[parts.index("stages") + 1].rpartition("-")[0]


def _row(system, failure, fields):
    def verdict(passed):
        return {"passed": passed, "score": float(passed)}

    hints, bases = PASSES.get(system, (1, 0))
    return Row(
        system=system,
        actor=failure.actor,
        identity="stub",
        trajectory_id=failure.id,
        task_id=failure.task_id,
        num_steps=len(failure.steps),
        status="ok",
        repair={"step_id": 0, "repair_hint": "Look again."},
        pairs=[{"seed": 101 + n, "hint": verdict(n < hints), "base": verdict(n < bases)} for n in range(3)],
        **fields,
    )
