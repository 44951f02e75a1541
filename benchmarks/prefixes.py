"""One update on samples that share prefixes, against TRL's trainers. See docs/reference/benchmarks.md."""

import argparse
import json
import math
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from actor_rl.distributed.learners import LearnersSpec, PolicySpec, assemble
from actor_rl.models.files import find_weights
from actor_rl.models.token_tree import distinct_tokens
from actor_rl.recipe import Lora, PolicyGradient
from actor_rl.trainer.micro_batches import Experience
from actor_rl.trainer.policy_gradient import Imitator, Learner
from actor_rl.trainer.token_policy import TokenPolicy
from actor_rl.trainer.token_traces import Tokens
from replay.settings.schema import ModelSettings

TARGETS = {"grpo": 5, "distillation": 3}
TRAIN = PolicyGradient(kl=0.04, temperature=1, max_grad_norm=1e9, max_logprob_gap=1e9)
# On a CPU, TRL is no faster with more sequences in a pass, and recomputing layers would only slow it.
TRL = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "max_grad_norm": 1e9}


def workload(name: str, scale: float) -> list[Experience[Tokens]]:
    """The tokens are random: the work does not depend on what they say."""
    rng = random.Random(0)

    def text(count: int) -> tuple[int, ...]:
        return tuple(rng.randrange(100, 1000) for _ in range(math.ceil(count * scale)))

    if name == "grpo":
        pairs = [(failure, text(50)) for failure in [text(2000)] for _ in range(8)]
    else:
        prompt = text(1000)
        pairs = [(checkpoint, text(100)) for checkpoint in [prompt + text(200) for _ in range(8)] for _ in range(3)]
    return [
        Experience(
            [Tokens(read + reply, tuple(range(len(read), len(read + reply))), (0.0,) * len(reply))],
            rng.uniform(-1, 1) if name == "grpo" else 1.0,
        )
        for read, reply in pairs
    ]


def measured(update) -> tuple[float, torch.Tensor]:
    """The CPU seconds of one update, and the gradient that its optimizer got, in order of size."""
    gradients = []

    def note(optimizer, *_):
        gradients.extend(p.grad.flatten() for group in optimizer.param_groups for p in group["params"])
        gradients[:] = [torch.cat(gradients).sort().values]

    hook, began = register_optimizer_step_pre_hook(note), time.process_time()
    update()
    hook.remove()
    return time.process_time() - began, gradients[0]


def ours(name: str, model: str, batch: list[Experience[Tokens]], adapter: Path) -> tuple[float, torch.Tensor]:
    """Leaves the new adapter, as it was before the update, in `adapter`."""
    policy = {"it": PolicySpec(find_weights(model), partial(TokenPolicy, temperature=1))}
    settings, learner = ModelSettings(device="cpu", dtype="float32"), Learner if name == "grpo" else Imitator
    with assemble(LearnersSpec(policy, settings, TRAIN, Lora(lora_dropout=0), learner=learner)) as learners:
        trainable = learners.trainables["it"]
        for parameter in trainable.parameters:  # So that it differs from its reference.
            parameter.data += 0.003 * torch.randn_like(parameter)
        trainable.save(adapter)
        return measured(lambda: learners.by_name["it"].learn(batch, 1))


def theirs(name: str, model: str, batch: list[Experience[Tokens]], adapter: Path) -> tuple[float, torch.Tensor]:
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = PeftModel.from_pretrained(base, adapter, is_trainable=True)
    tokenizer, samples = AutoTokenizer.from_pretrained(model), [experience.parts[0] for experience in batch]
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(batch), "max_steps": 1}
    if name == "distillation":
        rows = [{"input_ids": s.ids, "completion_mask": [n >= s.actions[0] for n in range(s.length)]} for s in samples]
        config = SFTConfig(str(adapter), **TRL, **sizes, max_length=None, completion_only_loss=True, save_strategy="no")
        return measured(SFTTrainer(adapted, config, None, Dataset.from_list(rows), processing_class=tokenizer).train)

    loss = {"beta": TRAIN.kl, "loss_type": "bnpo", "use_bias_correction_kl": False, "num_generations": len(batch)}
    prompts, config = Dataset.from_list([{"prompt": "unused"}]), GRPOConfig(str(adapter), **TRL, **sizes, **loss)
    trainer = GRPOTrainer(adapted, lambda **_: [], config, prompts, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps = len(batch)
    optimizer = torch.optim.AdamW([parameter for parameter in adapted.parameters() if parameter.requires_grad])

    def update() -> None:
        """What its training step does once it has sampled."""
        for sample, experience in zip(samples, batch, strict=True):
            ids, count = torch.tensor([sample.ids]), len(sample.actions)
            with torch.no_grad(), adapted.disable_adapter():
                reference, *_ = trainer._get_per_token_logps_and_entropies(adapted, ids, torch.ones_like(ids), count)
            inputs = {"advantages": torch.tensor([experience.advantage]), "ref_per_token_logps": reference}
            for part, tokens in (("prompt", ids[:, :-count]), ("completion", ids[:, -count:])):
                inputs |= {f"{part}_ids": tokens, f"{part}_mask": torch.ones_like(tokens)}
            trainer.compute_loss(adapted.train(), inputs).backward()
        optimizer.step()

    return measured(update)


def compare(name: str, model: str, scale: float) -> dict[str, float]:
    batch = workload(name, scale)
    sequences = [experience.parts[0].ids for experience in batch]
    with tempfile.TemporaryDirectory() as adapter:
        (seconds, gradient), (trl, expected) = (side(name, model, batch, Path(adapter)) for side in (ours, theirs))
    return {
        "cpu_seconds": round(seconds, 1),
        "trl_cpu_seconds": round(trl, 1),
        "ratio": round(trl / seconds, 1),
        "limit": round(sum(map(len, sequences)) / distinct_tokens(sequences), 1),
        "gradient_error": float(f"{(gradient - expected).norm() / expected.norm():.1g}"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=float, default=1, help="of every length, for a quick try")
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    torch.set_num_threads(1)
    figures = {name: compare(name, given.model, given.scale) for name in TARGETS}
    print(text := json.dumps({"format": 1, "model": given.model, "scale": given.scale} | figures, indent=2))
    if given.out:
        given.out.write_text(text + "\n")
    if any(figures[name]["ratio"] < TARGETS[name] or figures[name]["gradient_error"] > 1e-3 for name in TARGETS):
        raise SystemExit(f"missed: the targets are {TARGETS}, with equal gradients")
