import math

import pytest
import torch

from actor_rl.models.loader import load_model
from curator.commands.train_curator import labels_for, train_offline
from curator.curators.from_settings import find_curator
from curator.curators.prompt_tokens import PromptTokenizer
from curator.curators.protocol import APPWORLD_PROMPTS
from curator.curators.provenance import read_provenance, weights_digest
from curator.training.label_files import EXAMPLES, Labels, Manifest, find_labels, write_labels
from curator.training.offline import train_sft
from curator.training.recipes import DpoConfig, SftConfig
from replay.errors import BadInput
from replay.files import bundled, file_digest
from replay.progress import Progress
from replay.records import Repair
from replay.store.run import ActorEntry, write_run

PARENT = "adapters/step2_supervision/decoder_sft"


@pytest.fixture
def resumed(labels, tmp_path, stop_at, metrics):
    """Trains for six steps, once unbroken and once stopped in between. Returns the adapter and its losses."""

    def train(schema, **chosen):
        table = {"labels": str(labels), "epochs": 6, "batch_size": 64, "checkpoint_steps": 2, **chosen}
        table["include_held_out"] = True
        unbroken = train_offline(schema(out=str(tmp_path / "a"), **table), Progress())
        with pytest.raises(stop_at.Stopped):
            train_offline(schema(out=str(tmp_path / "b"), **table), stop_at(3))
        final = train_offline(schema(out=str(tmp_path / "b"), **table), Progress())
        assert weights_digest(final) == weights_digest(unbroken) == read_provenance(final).weights_sha256
        assert read_provenance(final).training_manifest_sha256 == file_digest(labels / "manifest.json")
        assert [line["step"] for line in metrics(final.parent)] == [1, 2, 3, 4, 5, 6]
        assert (final.parent / "curves.png").exists() and not (final / "ref").exists()
        return final, [line["loss"] for line in metrics(final.parent)]

    return train


def answer_logprobs(name, role, examples, side="repair"):
    """By the code that inference uses."""
    found = find_curator({"name": str(name)}, APPWORLD_PROMPTS, role)
    (model, _), reader = (
        load_model(found.weights[role], found.settings),
        PromptTokenizer(found.weights[role], found.settings),
    )
    form = found.settings.form(role, reader.fits)
    for example in examples:
        repair = getattr(example, side)
        prompt = reader.prompt(next(form.inputs(example.task, example.steps, repair.step_id)))
        answer = reader.answer(form.output(repair.step_id, repair.repair_hint))
        with torch.no_grad():
            logprobs = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        yield logprobs[range(len(answer)), answer]


def test_sft_trains_on_what_inference_reads_and_resumes(resumed, labels):
    final, losses = resumed(SftConfig, role="selector", curator={"name": "adapters/base"}, learning_rate=3e-3)
    expected = torch.cat(list(answer_logprobs("adapters/base", "selector", find_labels(str(labels)).examples())))
    assert losses[0] == pytest.approx(-float(expected.mean()), rel=1e-3) and losses[-1] < losses[0]
    assert (read_provenance(final).role, read_provenance(final).system) == ("selector", "Factorized SFT")


@pytest.mark.curves
def test_the_reference_of_dpo_is_the_parent_adapter(resumed, labels, metrics):
    final, losses = resumed(DpoConfig, role="decoder", curator={"name": PARENT}, learning_rate=3e-4)
    pairs = [pair for pair in find_labels(str(labels)).preferences() if pair.repair.step_id == pair.rejected.step_id]
    parent, base = (
        sum(map(sum, answer_logprobs(name, "decoder", pairs))) / len(pairs) for name in (PARENT, "adapters/base")
    )
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[-1] < losses[0]
    last = metrics(final.parent)[-1]
    assert last["logps/chosen"] - last["rewards/chosen"] / 0.1 == pytest.approx(float(parent), abs=0.01)
    assert abs(parent - base) > 0.1
    provenance = read_provenance(final)
    assert (provenance.parent, provenance.parent_weights_sha256) == (PARENT, weights_digest(bundled(PARENT)))
    assert (provenance.system, provenance.examples) == ("Factorized SFT + DPO decoder", len(pairs))


def test_a_start_of_the_wrong_kind_is_refused(labels, tmp_path):
    common = {"out": str(tmp_path / "out"), "labels": str(labels), "role": "decoder"}
    with pytest.raises(BadInput, match="SFT starts from a base model"):
        train_offline(SftConfig(curator={"name": PARENT}, **common), Progress())
    with pytest.raises(BadInput, match="DPO starts from an adapter"):
        train_offline(DpoConfig(curator={"name": "adapters/base"}, **common), Progress())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("words", [3, 300])
def test_a_trained_curator_has_room_for_the_answers_that_it_learned(labels, tmp_path, words):
    found, repair = find_labels(str(labels)), Repair(step_id=0, repair_hint="Read " * words)
    example = found.examples()[0].model_copy(update={"repair": repair})
    config = SftConfig(out=str(tmp_path), labels="", epochs=1, curator={"name": "adapters/base"})
    final = train_sft(config, Labels(found.manifests, {labels: {EXAMPLES: [example]}}), Progress())
    trained = find_curator({"name": str(final)}, APPWORLD_PROMPTS)
    answer = PromptTokenizer(trained.weights["joint"], trained.settings).answer(repair.model_dump_json())
    assert len(answer) < trained.settings.turn_tokens and (trained.settings.turn_tokens == 192) == (words == 3)
    assert find_curator({"name": str(final), "turn_tokens": 5}, APPWORLD_PROMPTS).settings.turn_tokens == 5


@pytest.mark.parametrize(
    ("worlds", "prompts"),
    [(["swe"], "swe"), (["appworld"], "factorized_curator"), (["bfcl"], "curator"), (["swe", "appworld"], "curator")],
)
def test_a_curator_is_trained_with_the_prompts_of_its_labels_world(tmp_path, worlds, prompts):
    counts = dict.fromkeys(("failures", "candidates", "examples", "quarantined"), 0)
    for world in worlds:
        with write_run(tmp_path / world) as run:
            run.update(actors={"a": ActorEntry(identity="", facts={}, settings={"engine": {"world": world}})})
        write_labels(run.folder, [], [], Manifest(teacher="", identity="", tasks=[], scenarios=[], files={}, **counts))
    folders = [str(tmp_path / world) for world in worlds]
    config = SftConfig(
        out="", labels=folders, include_held_out=True, curator={"name": "m", "url": "http://127.0.0.1:1"}
    )
    assert labels_for(config).curator(config.curator).settings.prompt == f"prompts/{prompts}/joint_v1.txt"
