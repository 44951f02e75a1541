"""Build the curator that the settings name: an adapter, a hub model or an endpoint."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from actor_rl.models.files import Weights, find_folder, find_weights
from curator.curators.chat_models import Model, portable, trained_for
from curator.curators.prompt_text import Role
from curator.curators.protocol import PROMPT_KEYS, SEES_REASON, Curator, CuratorSettings, JointCurator, prompts_for
from curator.curators.provenance import Provenance, marked, read_provenance
from replay.errors import BadInput
from replay.protocols import Facts
from replay.records import Trajectory
from replay.settings.layers import Layers, Source
from replay.settings.loader import Table

_ENDPOINT_TOKENS = 4096


class CuratorModel:
    """A curator whose models have been found and checked, but not yet loaded."""

    def __init__(self, given: CuratorSettings, prompts: Table, role: Role | None) -> None:
        """`prompts` are those of its world. With `role`, it is only that part of a curator."""
        if not given.name and not given.url:
            raise BadInput("the curator needs a name: an adapter or a chat model, as a folder or a hub id")
        layers = with_curator_defaults(Layers.of(given), prompts, role)
        settings = portable(layers.read(CuratorSettings))
        if settings.decoder and settings.url:
            raise BadInput(
                "a chat endpoint cannot score a factorized curator's steps. Give a vLLM server as --curator-vllm, "
                "or leave out the URL."
            )
        if settings.abstain_below is not None and settings.url:
            raise BadInput("abstain_below needs the curator's probabilities. Give a vLLM server as --curator-vllm.")
        self.given, self.settings = given, settings
        self._chosen = layers.given(since=Source.MODEL)
        names: dict[Role, str] = {role or "joint": settings.name}
        if settings.decoder:
            names = {"selector": settings.name, "decoder": settings.decoder}
        base = find_weights(settings.base, settings.base_revision) if settings.base else None
        self.parts = {role: self._find(role, name, base) for role, name in names.items()}
        if len({(weights.base or weights).folder.resolve() for weights in self.weights.values()}) > 1:
            raise BadInput(f"{settings.name} and {settings.decoder} are not on one base. Name it as curator.base.")
        for part in self.parts.values():
            part.refuse_mismatches()

    def _find(self, role: Role, name: str, base: Weights | None) -> Model:
        settings, key = self.settings, PROMPT_KEYS[role]
        model = Model(settings.model_copy(update={"name": name, "prompt": getattr(settings, key)}), "curator", base)
        known = model.provenance
        if known and known.role in PROMPT_KEYS and known.role != role:
            usage = "A joint curator is --curator alone; a factorized one is --curator SELECTOR --decoder DECODER."
            raise BadInput(f"{name} was trained as a {known.role}, not as a {role}. {usage}")
        trained = known.settings if known and known.role in PROMPT_KEYS else {}
        for setting, what in (("first_step", "other step numbers"), ("output_chars", "another length of outputs")):
            if trained.get(setting, now := getattr(settings, setting)) != now:
                model.mismatches[what] = f"({setting} = {trained[setting]}, not {now})"
        unknown = model.is_adapter and not (known and known.prompt_sha256)
        if unknown and not {key, "first_step"} <= self._chosen:
            raise BadInput(
                f"{name} does not record the prompt that it was trained with. Give that as curator.{key}, and the "
                "number of its first step, 0 or 1, as curator.first_step. See docs/how-to/train-curator.md."
            )
        return model

    @property
    def weights(self) -> dict[Role, Weights]:
        """Empty for a curator behind a server."""
        return {role: part.weights for role, part in self.parts.items() if part.weights}

    @property
    def chat(self) -> Model | None:
        """Its model, if that can be asked other things too. One that was trained as a curator writes only repairs."""
        model = self.parts.get("joint")
        return None if not model or model.is_adapter or model.provenance else model

    @property
    def provenance(self) -> Provenance | None:
        """Of the part that writes the hint, with the training scenarios of all parts. None unless each has one."""
        known = [part.provenance for part in self.parts.values() if part.provenance]
        if len(known) < len(self.parts):
            return None
        scenarios = sorted({scenario for part in known for scenario in part.training_scenarios})
        return known[-1].model_copy(update={"training_scenarios": scenarios})

    @property
    def mismatches(self) -> list[str]:
        return list(dict.fromkeys(what for part in self.parts.values() for what in part.mismatches))

    @property
    def system(self) -> str:
        """The name that its rows go under, unless the user gives one."""
        return marked(self._plain_name, self.mismatches) + (SEES_REASON if self.settings.sees_reason else "")

    @property
    def _plain_name(self) -> str:
        if self._recorded:
            return str(self._recorded.system)
        if any(part.is_adapter for part in self.parts.values()):
            return " + ".join(part.settings.name for part in self.parts.values())
        return "Factorized zero-shot" if self.settings.decoder else "Joint zero-shot"

    @property
    def parent(self) -> str | None:
        return self._recorded.parent_system if self._recorded else None

    @property
    def _recorded(self) -> Provenance | None:
        """None for parts that were not trained as one system. DPO trains a decoder and keeps its parent's selector."""
        first, last = next(iter(self.parts.values())).provenance, self.provenance
        if first and last and last.system:
            return last if first.system in (last.system, last.method == "dpo" and last.parent_system) else None
        return None

    def facts(self) -> Facts:
        first, *others = (part.facts() for part in self.parts.values())
        return first | {f"{key} of the decoder": v for own in others for key, v in own.items() if first.get(key) != v}

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Curator]:
        if not self.weights:
            async with self.parts["joint"].open() as chat:
                yield JointCurator(chat, self.settings)
        elif self.settings.vllm:
            from curator.curators.from_weights import ServedParts, curator_of

            async with next(iter(self.parts.values())).host() as host:
                served = {role: await host.serve(own) for role, own in self.weights.items()}
                yield curator_of(ServedParts(self.weights, served), self.weights, self.settings)
        else:
            yield await asyncio.to_thread(self._load)

    def _load(self) -> Curator:
        from curator.curators.from_weights import curator_of, load_parts

        return curator_of(load_parts(self.weights, self.settings), self.weights, self.settings)


def find_curator(given: CuratorSettings | Table, prompts: Table, role: Role | None = None) -> CuratorModel:
    settings = given if isinstance(given, CuratorSettings) else Layers.of(given).read(CuratorSettings)
    return CuratorModel(settings, prompts, role)


def with_curator_defaults(chosen: Layers, prompts: Table, role: Role | None = None) -> Layers:
    """Adds the world's prompts, what the models were trained for, and the parts of a folder that GRPO wrote."""
    chosen = chosen.add(Source.WORLD, prompts)
    given = chosen.read(CuratorSettings)
    if not given.name and not given.url:
        return chosen
    if not given.url and not given.decoder and role is None:
        folder, _ = find_folder(given.name, given.revision)
        for parts in ({"name": "joint"}, {"name": "selector", "decoder": "decoder"}):
            if all((folder / part).is_dir() for part in parts.values()):
                found = {key: str(Path(given.name, part)) for key, part in parts.items()}
                chosen = chosen.add(Source.METHOD, found, f"the folder {given.name}")
        given = chosen.read(CuratorSettings)
    # Thinking cannot be turned off on every server, so a model behind one gets room for it.
    usual = {"turn_tokens": _ENDPOINT_TOKENS} if given.url else {"thinking": False}
    decoder = trained_for(given.model_copy(update={"name": given.decoder}), CuratorSettings)
    trained = trained_for(given, CuratorSettings)
    trained |= {key: decoder[key] for key in ("decoder_prompt", "turn_tokens") if key in decoder}
    return chosen.add(Source.WORLD, usual, "default").add(Source.MODEL, trained)


def render_curator_input(
    curator: str | Path,
    trajectory: Trajectory | Mapping[str, Any],
    step_id: int | None = None,
    *,
    role: Role | None = None,
    **settings: Any,
) -> list[dict[str, str]]:
    """The chat messages that the adapter or model `curator` reads for a trajectory, fitted to its context.

    Args:
        curator: A folder or a hub id.
        trajectory: A `Trajectory`, or a parsed line of trajectories.jsonl.
        step_id: For a decoder, the step that it is to write a hint for, from 0.
        role: "joint", "selector" or "decoder". By default, the adapter's own.
        **settings: `curator.*` settings.

    Example:
        ```python
        chat = curator.render_curator_input("adapters/step2_supervision/joint_sft", run.failures()[0])
        ```
    """
    from curator.curators.prompt_tokens import PromptTokenizer

    try:
        failure = Trajectory.model_validate(trajectory)
    except ValidationError as error:
        raise BadInput(f"that is not a record of trajectories.jsonl: {error.errors()[0]['loc']} is wrong") from error
    known = read_provenance(find_folder(str(curator), settings.get("revision", ""))[0])
    recorded = next((own for own in PROMPT_KEYS if known and known.role == own), None)
    role = role or recorded or ("joint" if step_id is None else "decoder")
    if role == "decoder" and step_id not in range(len(failure.steps)):
        raise BadInput(f"a decoder needs a step_id from 0 to {len(failure.steps) - 1}")
    model = find_curator(
        {"name": str(curator), "allow_mismatch": True, **settings}, prompts_for(failure.calls_tools), role
    )
    form = model.settings.form(role, PromptTokenizer(model.weights[role], model.settings).fits)
    for messages in form.inputs(form.task(failure), failure.steps, step_id):
        return [{"role": message.role, "content": message.content} for message in messages]
    raise BadInput(f"{failure.id} does not fit the context of {curator}, even with its outputs cut")
