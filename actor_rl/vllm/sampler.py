"""A model on a vLLM server as an actor: token ids go in, and ids and log-probabilities come out."""

from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerBase

from actor_rl.models.files import Weights, explained
from actor_rl.models.loader import context_length
from actor_rl.samplers.token_sampler import Sampled, TokenSampler, stop_tokens
from actor_rl.vllm.host import Served
from replay.settings.schema import ModelSettings


class VllmSampler(TokenSampler):
    def __init__(
        self, served: Served, weights: Weights, tokenizer: PreTrainedTokenizerBase, settings: ModelSettings
    ) -> None:
        with explained(whole := weights.base or weights):
            generation = (
                GenerationConfig.from_pretrained(whole.folder)
                if (whole.folder / "generation_config.json").exists()
                else GenerationConfig.from_model_config(AutoConfig.from_pretrained(whole.folder))
            )
        super().__init__(tokenizer, settings, context_length(weights, settings), stop_tokens(tokenizer, generation))
        self._served = served

    async def _sample(self, prompt: list[int], room: int, seed: int) -> Sampled:
        sampling = self._settings.model_dump(include={"temperature", "top_p", "top_k"})
        with self.busy():
            completion = await self._served.complete(
                prompt, max_tokens=room, seed=seed, stop_token_ids=sorted(self._stops), **sampling
            )
        return Sampled(completion.token_ids, completion.logprobs.token_logprobs, cached_tokens=completion.cached_tokens)
