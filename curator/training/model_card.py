"""The README beside a trained curator or actor."""

from pathlib import Path

from curator.curators.provenance import Provenance

_ROLES = {
    "joint": 'A joint curator. It reads a failed trajectory and writes `{"step_id": …, "repair_hint": …}`.',
    "selector": 'The selector of a factorized curator. It scores `{"step_id": i}` for each step of a failure.',
    "decoder": 'The decoder of a factorized curator. It writes `{"repair_hint": …}` for a given step of a failure.',
}
_DATA = {
    "sft": "{examples} repairs that the teacher `{teacher}` proposed and replay showed to help",
    "dpo": "{examples} pairs of repairs, one that helped in replay and one that did not. The teacher was `{teacher}`",
    "grpo": "its own repairs for batches drawn from {examples} failures, with replay utility as the reward",
}
_STARTER = (
    "\n**These weights fit the starter base only, know only the starter tasks, and are not CuratorRL's.** "
    "Their figures are not AppWorld benchmark scores.\n"
)


def write_card(folder: Path, provenance: Provenance, result: str = "") -> None:
    method = str(provenance.method)
    prompt = next(value for key, value in provenance.settings.items() if key.endswith("prompt"))
    start = f", starting from `{provenance.parent}`" if provenance.parent else ""
    text = (
        f"---\nlibrary_name: peft\n---\n\n# {provenance.system}: {provenance.role}\n\n{_ROLES[provenance.role]}\n"
        f"{_STARTER if provenance.starter else ''}\n"
        f"It is a LoRA on `{provenance.base}`{start}. `curator train {method}` trained it on "
        f"{_DATA[method].format(**dict(provenance))}. Its prompt is `{prompt}`, which "
        "`curator.render_curator_input` fills in. `mix_provenance.json` has the arguments and the hashes.\n"
    )
    (folder / "README.md").write_text(text + (f"\n{result}\n" if result else ""), encoding="utf-8")


def write_actor_card(folder: Path, provenance: Provenance, result: str) -> None:
    library = "peft" if (folder / "adapter_config.json").exists() else "transformers"
    text = (
        f"---\nlibrary_name: {library}\n---\n\n# Actor\n\nIt was trained from `{provenance.base}` on "
        f"{len(provenance.training_scenarios)} scenarios. `mix_provenance.json` has the arguments and the hashes.\n"
    )
    (folder / "README.md").write_text(f"{text}\n{result}\n", encoding="utf-8")
