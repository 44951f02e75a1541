"""Curators as users name and load them."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from curator.curators.from_settings import find_curator, render_curator_input
from curator.curators.prompt_text import PromptFormat
from curator.curators.protocol import APPWORLD_PROMPTS, FactorizedCurator
from curator.starter.program import solution
from replay.errors import BadInput
from replay.files import bundled
from replay.records import FAILED, Message, Proposal, Repair, Step, Trajectory

STEP2 = "adapters/step2_supervision"
FACTORIZED = {"name": f"{STEP2}/selector_sft", "decoder": f"{STEP2}/decoder_dpo"}


@pytest.fixture(scope="module")
def failure(tasks):
    """Twelve steps, so that some take two digits."""
    task = tasks["notes-08_1"]
    steps = [Step(reply="", code=code, output="3") for code in (solution(task) * 3)[:12]]
    opening = [Message(role="user", content="")]
    return Trajectory(
        id="t", task_id=task.id, actor="a", instruction=task.instruction, messages=opening, steps=steps, verdict=FAILED
    )


@pytest.fixture
def foreign(tmp_path):
    """An adapter as CuratorRL's are: with a provenance file of another kind."""
    folder = shutil.copytree(bundled(f"{STEP2}/joint_sft"), tmp_path / "0a1b2c" / "step2" / "joint")
    (folder / "mix_provenance.json").write_text('{"seed": 42}')
    return folder


async def test_a_factorized_curator_equals_plain_peft(failure):
    async with find_curator(FACTORIZED, APPWORLD_PROMPTS).open() as curator:
        proposal = await curator.propose(failure)

    base, tokenizer = (kind.from_pretrained(bundled("adapters/base")) for kind in (AutoModelForCausalLM, AutoTokenizer))
    model = PeftModel.from_pretrained(base, str(bundled(STEP2)), subfolder="selector_sft", adapter_name="selector")
    model.load_adapter(str(bundled(STEP2)), subfolder="decoder_dpo", adapter_name="decoder")

    def prompt(*arguments):
        chat = render_curator_input(*arguments)
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    asked, scores = prompt(FACTORIZED["name"], failure.model_dump()), []
    for step_id in range(12):
        answer = [*tokenizer.encode(json.dumps({"step_id": step_id})), tokenizer.eos_token_id]
        with torch.no_grad():
            logprobs = model(torch.tensor([asked + answer])).logits[0, len(asked) - 1 : -1].log_softmax(1)
        scores.append(logprobs[range(len(answer)), answer].sum())
    separately = torch.stack(scores).log_softmax(0)
    assert torch.tensor(proposal.step_probabilities).log().tolist() == pytest.approx(separately.tolist(), abs=1e-3)

    model.set_adapter("decoder")
    asked = prompt(FACTORIZED["decoder"], failure, int(separately.argmax()))
    written = model.generate(torch.tensor([asked]), max_new_tokens=192, do_sample=False)[0, len(asked) : -1]
    assert proposal.raw == tokenizer.decode(written)
    assert proposal.repair == Repair(step_id=int(separately.argmax()), **json.loads(proposal.raw))


async def test_a_tie_goes_to_the_earliest_step(failure):
    class Parts:
        async def probabilities(self, trajectory):
            return [0.2, 0.4, 0.4]

        async def write(self, trajectory, draw, step_id):
            return Proposal(raw="", repair=Repair(step_id=step_id, repair_hint="Go.")), None

    assert (await FactorizedCurator(Parts(), Parts()).propose(failure)).repair.step_id == 1
    sampling = FactorizedCurator(Parts(), Parts(), greedy=False)
    assert {(await sampling.propose(failure, draw)).repair.step_id for draw in range(30)} == {0, 1, 2}


def test_a_long_trajectory_is_fitted_with_every_step(failure):
    long = failure.model_copy(
        update={"steps": [step.model_copy(update={"output": "x " * 999}) for step in failure.steps]}
    )
    (message,) = render_curator_input(FACTORIZED["name"], long, output_chars=2000)
    assert all(f"Step {step_id}:" in message["content"] for step_id in range(12))
    assert len(AutoTokenizer.from_pretrained(bundled("adapters/base")).encode(message["content"])) <= 1024 - 192
    with pytest.raises(BadInput, match="does not fit"):
        render_curator_input(FACTORIZED["name"], long, context_tokens=50)


@pytest.mark.parametrize(
    ("table", "system", "parent"),
    [
        (FACTORIZED, "Factorized SFT + DPO decoder", "Factorized SFT"),
        ({"name": "adapters/base", "decoder": "adapters/base"}, "Factorized zero-shot", None),
        ({"name": "adapters/step3_grpo/R2-DPO"}, "GRPO R2-DPO", "Factorized SFT + DPO decoder"),
        ({"name": "adapters/step3_grpo/R6-SFT"}, "GRPO R6-SFT", "Joint SFT"),
        ({**FACTORIZED, "decoder": "adapters/base"}, f"{STEP2}/selector_sft + adapters/base", None),
    ],
)
def test_a_curator_knows_its_system(table, system, parent, caplog):
    model = find_curator(table, APPWORLD_PROMPTS)
    assert (model.system, model.parent, caplog.text) == (system, parent, "")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"name": FACTORIZED["name"]}, "trained as a selector, not as a joint"),
        ({"name": FACTORIZED["decoder"], "decoder": FACTORIZED["name"]}, "trained as a decoder"),
        ({**FACTORIZED, "decoder": "adapters/actor"}, "not on one base"),
        ({**FACTORIZED, "url": "http://127.0.0.1:1/v1"}, "Give a vLLM server as --curator-vllm"),
        ({"name": f"{STEP2}/joint_sfx"}, "is not a folder"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(table, message):
    with pytest.raises(BadInput, match=message):
        find_curator(table, APPWORLD_PROMPTS)


def test_a_hub_adapter_with_no_prompt_hash_needs_the_users_prompt(foreign, failure, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *a, **k: asked.append((a, k)) or foreign.parents[1]
    )
    name, prompt = "someone/curators/step2/joint", tmp_path / "mine.txt"
    prompt.write_text("Be brief.\n--- user ---\n{% for step in steps %}[{{ step.id }}]{% endfor %}")
    for given in ({}, {"prompt": str(prompt)}, {"first_step": 1}):
        with pytest.raises(BadInput, match=r"does not record the prompt.*curator\.first_step"):
            find_curator({"name": name, **given}, APPWORLD_PROMPTS)
    assert (
        find_curator({"name": name, "prompt": str(prompt), "first_step": 1}, APPWORLD_PROMPTS).facts()["curator.model"]
        == f"{name}@0a1b2c"
    )
    find_curator({"name": name, "prompt": str(prompt), "first_step": 1}, APPWORLD_PROMPTS).weights["joint"].fetch()
    ((repository,), small), (_, whole) = asked
    assert (repository, whole["revision"]) == ("someone/curators", "0a1b2c")
    assert set(whole["allow_patterns"]) - set(small["allow_patterns"]) == {"step2/joint/*.safetensors"}
    system, user = render_curator_input(name, failure, prompt=str(prompt), first_step=1)
    assert system == {"role": "system", "content": "Be brief."} and user["content"].startswith("[1][2]")


def test_steps_may_count_from_one():
    joint, decoder = (
        PromptFormat(role, f"prompts/starter/{role}_v1.txt", 9, first_step=1) for role in ("joint", "decoder")
    )
    assert joint.output(0, "Go.") == '{"step_id": 1, "repair_hint": "Go."}'
    assert joint.parse(joint.output(2, "Go."), 3).repair == decoder.parse(decoder.output(2, "Go."), 3, 2).repair
    assert joint.parse('{"step_id": 0, "repair_hint": "Go."}', 3).reason == "step_id is not between 1 and 3"
    assert decoder.parse(joint.output(2, "Go."), 3, 2).repair is None
    assert next(decoder.inputs("", [Step(reply="", code="", output="")], 0))[0].content.endswith("for Step 1:")
