"""Makes the starter tokenizer, base model and actor from nothing, for `curator starter build`."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, Qwen3Config, Qwen3ForCausalLM

from curator.curators.provenance import Provenance, weights_digest
from curator.starter.corpus import ACTOR_SETTINGS, CURATOR_SETTINGS, Corpus
from curator.starter.pretraining import pretrain
from curator.starter.recipe import BuildConfig, Shape
from curator.starter.tokenizer import CONTEXT, train_tokenizer
from curator.training.folder import training_folder
from replay.progress import Progress
from replay.settings.prompts import Prompt
from replay.store.output_folder import replacing


def build(config: BuildConfig, progress: Progress) -> Path:
    """Returns the folder that holds base/ and actor/."""
    out, arguments = Path(config.out), config.model_dump(mode="json", exclude={"out", "threads"})
    with training_folder(out, arguments, "*/checkpoint.pt"), replacing(out / "final") as final:
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(config.threads)
        torch.manual_seed(config.seed)
        corpus = Corpus(config.seed)
        sample = corpus.draw("tokenizer", 4000, curator_share=0.3)
        tokenizer = train_tokenizer(message.content for conversation in sample for message in conversation)
        model = _new_model(config.model, tokenizer)
        common: dict[str, Any] = {"training_arguments": arguments, "starter": True}

        pretrain(model, tokenizer, corpus, config.base, out / "base", progress)
        base = _save(model, tokenizer, final / "base", role="base", settings=CURATOR_SETTINGS, **common)

        pretrain(model, tokenizer, corpus, config.actor, out / "actor", progress)
        common |= {"base_weights_sha256": base.weights_sha256, "prompt_sha256": Prompt(ACTOR_SETTINGS.prompt).hash}
        settings = ACTOR_SETTINGS.model_dump(exclude_unset=True)
        _save(model, tokenizer, final / "actor", role="actor", settings=settings, **common)
    return out / "final"


def _new_model(shape: Shape, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        num_key_value_heads=shape.num_attention_heads,
        max_position_embeddings=CONTEXT,
        tie_word_embeddings=True,
        **shape.model_dump(),
        **tokens,
    )
    model = Qwen3ForCausalLM(config)
    model.generation_config = GenerationConfig(**tokens)
    return model


def _save(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path, **facts: Any) -> Provenance:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    provenance = Provenance(weights_sha256=weights_digest(folder), **facts)
    provenance.save(folder)
    return provenance
