"""The starter tokenizer: bytes, whole words for prose, single digits, and one token for each piece of boilerplate."""

import random
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from curator.starter import program
from curator.starter.demonstrations import SILENT
from curator.starter.listings import LISTINGS
from curator.starter.mistakes import option_rates
from curator.starter.scenarios import SCENARIOS
from curator.starter.tasks import draw_task

PAD, END, ASSISTANT = "<|pad|>", "<|end|>", "<|assistant|>"
CONTEXT = 1024
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_FRAMING = (
    *("```python\n", "\n```", "Output:\n```\n", "\n\nGuidance: ", SILENT, "Execution failed. Traceback:\n[cut]"),
    *("\nStep ", ":\n", '{"step_id": ', '{"repair_hint": "', ', "repair_hint": "', '"}', program.GIVE_UP),
)


def train_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    labels = sorted({label for listing in LISTINGS for label in listing.label.values})
    # A label is the same token in prose and in code, which is what makes copying it learnable in minutes.
    whole = [AddedToken(label, single_word=True, normalized=False) for label in labels]
    whole += [AddedToken(piece, normalized=False) for piece in sorted({*_FRAMING, *_code_pieces()} - {*labels})]

    cutter = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    cutter.add_tokens(whole)
    prose = [
        text[start:end]
        for text in texts
        for encoding in [cutter.encode(text)]
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        if token == 0
    ]

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        min_frequency=8,
        special_tokens=[PAD, END, ASSISTANT, "<|user|>", "<|system|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(prose, trainer)
    tokenizer.add_tokens(whole)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, pad_token=PAD, chat_template=_CHAT_TEMPLATE, model_max_length=CONTEXT
    )


def _code_pieces() -> set[str]:
    pieces = set()
    for scenario in SCENARIOS:
        task = draw_task(scenario, "", random.Random(0), draws=1)
        for stage in program.stages(scenario):
            slips = [{decision: option} for decision in stage for option in option_rates(scenario)[decision]]
            for choices in (scenario.right | slip for slip in slips or [{}]):
                if not program.is_dropped(stage, choices):
                    pieces.update(program.pieces(task, stage, choices))
    # As a token of its own, the "not " of code would also cut up the prose.
    return {piece for piece in pieces if len(piece) > 1 and piece != "not "}
