"""Generation. Requests take turns token by token, so a pause or a reload can land in the middle of one."""

import random
import threading
import time
from argparse import Namespace
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import torch
from transformers import AutoTokenizer, DynamicCache, GenerationConfig

from .model import BLOCK, Adapter, Model
from .protocol import Completion, Refusal
from .sampling import draw, process, reported

DEAD = "The server had an error while processing your request."


@dataclass(eq=False)
class Sequence:
    request: Completion
    prompt: list[int]
    adapter: Adapter | None
    generator: torch.Generator
    cache: DynamicCache | None = None
    cached: int = 0
    output: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[dict | None] | None = None
    versions: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Engine:
    def __init__(self, args: Namespace):
        self.args, self.model = args, Model(args)
        config = self.model.config
        self.max_length = args.max_model_len or config.max_position_embeddings
        if self.max_length > config.max_position_embeddings:
            raise ValueError(f"max_model_len ({self.max_length}) is greater than the derived max_model_len")
        if config.num_attention_heads % args.tensor_parallel_size:
            raise ValueError("the number of attention heads must be divisible by tensor parallel size")
        self.tokenizer = AutoTokenizer.from_pretrained(args.model, revision=args.revision, local_files_only=True)
        own = args.generation_config in ("auto", "vllm")
        generation = self.model.network.generation_config
        if not own:
            generation = GenerationConfig.from_pretrained(args.generation_config, local_files_only=True)
        self.defaults = {} if args.generation_config == "vllm" else generation.to_diff_dict()
        self.max_new_tokens = (not own and generation.max_new_tokens) or self.max_length
        ends = generation.eos_token_id  # These stop a reply under `--generation-config vllm` too.
        self.ends = [ends] if isinstance(ends, int) else ends or []
        self.turn = threading.Condition()
        self.seeds = random.Random(0)
        self.running: set[Sequence] = set()
        self.paused: str | None = None
        self.version = "default"
        self.dead: Exception | None = None

    def generate(self, request: Completion, prompt: list[int], adapter: Adapter | None) -> Sequence:
        with self.turn:
            if self.paused in ("abort", "wait"):
                raise Refusal("Generation is paused. Please retry after it resumes.", 503, "ServiceUnavailableError")
            seed = self.seeds.getrandbits(63) if request.seed in (None, -1) else request.seed
            # The CPU generator reads only 32 bits of a seed.
            generator = torch.Generator().manual_seed(random.Random(str(seed)).getrandbits(32))
            sequence = Sequence(request, prompt, adapter, generator)
            self.running.add(sequence)
        while True:
            with self.turn:
                self.turn.wait_for(lambda: self.paused != "keep" or sequence.finish_reason)
                try:
                    if not (sequence.finish_reason or self.dead):
                        self.step(sequence)
                except Exception as error:
                    self.dead = error  # A failed step, such as an evicted adapter whose folder is gone, is fatal.
                if sequence.finish_reason or self.dead:
                    self.running.discard(sequence)
                    self.turn.notify_all()
                    self.check_alive()
                    return sequence
            time.sleep(0)

    def check_alive(self) -> None:
        if self.dead:
            raise Refusal(f"{DEAD} {self.dead!r}", 500, "InternalServerError")

    def step(self, sequence: Sequence) -> None:
        request, model, mode = sequence.request, self.model, self.args.logprobs_mode
        tokens = sequence.prompt + sequence.output
        scored = request.prompt_logprobs is not None and not sequence.output
        starting = sequence.cache is None
        if starting:
            keys = [] if scored else model.keys(tokens[:-1], sequence.adapter, request.cache_salt)
            sequence.cache = model.recall(keys)
            sequence.cached = min(sequence.cache.get_seq_length(), len(sequence.prompt))
        rows = model.logits(tokens, sequence.cache, sequence.adapter, scored)
        if starting or len(tokens) % BLOCK == 0:
            model.remember(model.keys(tokens, sequence.adapter, request.cache_salt), sequence.cache)
        if scored:
            pairs = zip(rows[:-1], tokens[1:], strict=True)
            sequence.prompt_logprobs = [None, *(self.ranked(*pair, request.prompt_logprobs) for pair in pairs)]
        processed = process(rows[-1], request, sequence.prompt, sequence.output)
        token = draw(processed, request, sequence.generator)
        sequence.output.append(token)
        sequence.versions.append(self.version)
        if request.logprobs is not None:
            shown = processed if mode.startswith("processed") else rows[-1]
            sequence.logprobs.append(reported(shown, mode, token, request.logprobs, request.logprob_token_ids))
        sequence.finish_reason, sequence.stop_reason = self.ending(sequence)

    def ranked(self, logits: torch.Tensor, token: int, top: int) -> dict:
        """A prompt's token is scored before temperature and every other processor, in all modes."""
        return {
            one: {"logprob": value, "rank": int((logits >= logits[one]).sum()), "decoded_token": self.piece(one)}
            for one, value in reported(logits, self.args.logprobs_mode, token, top, None).items()
        }

    def piece(self, token: int) -> str:
        return self.tokenizer.decode([token]).rstrip("\ufffd")

    def ending(self, sequence: Sequence) -> tuple[str | None, int | str | None]:
        request, token = sequence.request, sequence.output[-1]
        if token == self.tokenizer.eos_token_id and not request.ignore_eos:
            return "stop", None
        if token in (request.stop_token_ids or []) or (token in self.ends and not request.ignore_eos):
            return "stop", token
        if request.stops:
            text = self.tokenizer.decode(sequence.output, skip_special_tokens=request.skip_special_tokens)
            if found := [stop for stop in request.stops if stop in text]:
                return "stop", min(found, key=lambda stop: text.index(stop) + len(stop))
        limit = min(request.max_tokens, self.max_new_tokens, self.max_length - len(sequence.prompt))
        return "length" if len(sequence.output) >= limit else None, None

    def choice(self, sequence: Sequence) -> dict:
        """What ended a reply is cut from its text, but stays in its token ids and log-probabilities."""
        request, output, stop = sequence.request, sequence.output, sequence.stop_reason
        shown = output[:-1] if sequence.finish_reason == "stop" and not isinstance(stop, str) else output
        text = self.tokenizer.decode(shown, skip_special_tokens=request.skip_special_tokens)
        label = "token_id:{}".format if request.return_tokens_as_token_ids else self.piece
        logprobs = {
            "text_offset": list(accumulate((len(label(token)) for token in output), initial=0))[:-1],
            "token_logprobs": [next(iter(row.values())) for row in sequence.logprobs],
            "tokens": [label(token) for token in output],
            # Ids with the same text share an entry, which keeps the highest value.
            "top_logprobs": [{label(one): row[one] for one in sorted(row, key=row.get)} for row in sequence.logprobs],
        }
        spans, start = [], 0
        for version, run in groupby(sequence.versions):
            spans.append({"version": version, "start": start, "end": (start := start + len(list(run)))})
        return {
            "text": text.partition(stop)[0] if isinstance(stop, str) else text,
            "logprobs": None if request.logprobs is None else logprobs,
            "finish_reason": sequence.finish_reason,
            "stop_reason": stop,
            "token_ids": output if request.return_token_ids else None,
            "prompt_token_ids": sequence.prompt if request.return_token_ids else None,
            "prompt_logprobs": sequence.prompt_logprobs,
            "weight_versions": spans if request.return_weight_versions else None,
        }

    def pause(self, mode: str, clear_cache: bool) -> None:
        with self.turn:
            self.paused = mode
            for sequence in self.running if mode == "abort" else ():
                sequence.finish_reason = sequence.finish_reason or "abort"
            self.turn.notify_all()
            self.turn.wait_for(lambda: self.paused in (None, "keep") or not self.running)
            if clear_cache:
                self.clear_cache(preempt=True)

    def resume(self) -> None:
        with self.turn:
            self.paused = None
            self.turn.notify_all()

    def clear_cache(self, preempt: bool) -> bool:
        """Fails while a request holds blocks, unless that request is made to start again."""
        with self.turn:
            if not preempt and any(sequence.cache is not None for sequence in self.running):
                return False
            for sequence in self.running:
                sequence.cache = None
            self.model.blocks.clear()
            return True
