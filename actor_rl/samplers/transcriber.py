"""The tokens of steps that were taken in another context, or by another model, as this model would see them."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from actor_rl.models.loader import longest_context
from actor_rl.samplers.token_sampler import Sampled, TokenSampler, stop_tokens
from replay.actions.conversation import exchange
from replay.actions.formats import as_sent
from replay.episode import Start, requests_of
from replay.protocols import Reply, Request
from replay.records import Step
from replay.settings.schema import ActorSettings


class Transcriber(TokenSampler):
    """A sampler that is told what to sample. So its prompts are exactly those of a real one."""

    _settings: ActorSettings
    _next: Sampled

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, settings: ActorSettings) -> None:
        context = settings.context_tokens or longest_context(model.config)
        super().__init__(tokenizer, settings, context, stop_tokens(tokenizer, model.generation_config))

    async def transcribe(self, start: Start, steps: Sequence[Step], sampled: Sequence[Sampled] = ()) -> list[Reply]:
        """A reply for each step that fits the context. Without the `sampled` ids, the steps' text is encoded."""
        replies: list[Reply] = []
        for turn, (step, request) in enumerate(zip(steps, requests_of(start, steps, self._settings), strict=True)):
            self._next = sampled[turn] if sampled else self._encoded(step, request)
            asked = replace(request, max_tokens=len(self._next.ids), previous=replies[-1] if replies else None)
            reply = await self.reply(as_sent(asked, self._settings))
            if reply is None or reply.tokens < len(self._next.ids):
                break
            replies.append(reply)
        return replies

    async def _sample(self, prompt: list[int], room: int, seed: int) -> Sampled:
        return Sampled(self._next.ids[:room], self._next.logprobs[:room])

    def _encoded(self, step: Step, request: Request) -> Sampled:
        said = exchange(step, self._settings.model_copy(update={"keep_thinking": True, "reply_suffix": ""}))[0]
        sent = as_sent(replace(request, messages=[request.messages[0], said]), self._settings)
        ids = self._encode(self._format.write(sent.messages[-1], sent.tools))
        end = next((place for place, token in enumerate(ids, start=1) if token in self._stops), len(ids))
        return Sampled(ids[:end], [])
