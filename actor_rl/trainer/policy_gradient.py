"""The one policy-gradient update, for actors and for curators."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch

from actor_rl.busy import Busy
from actor_rl.recipe import PolicyGradient
from actor_rl.trainer.micro_batches import Experience, MicroBatch, S, Sample, Update, mass_of, updates_of
from actor_rl.trainer.parking import Parking
from actor_rl.trainer.ranks import Ranks
from replay.errors import Fatal

_Sums = defaultdict[str, float]
S_contra = TypeVar("S_contra", bound=Sample, contravariant=True)


class Policy(Protocol[S_contra]):
    @property
    def tree_limit(self) -> float:
        """The longest sample whose prefix it reads once for all that share it."""

    def score(self, samples: Sequence[S_contra], *, reference: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """The log-probability and the entropy at every action, one sample after the other."""


class Learning(Protocol):
    """A `Learner`, or one on each of several ranks."""

    @property
    def busy(self) -> Busy: ...

    def gather(self, part: Sequence[Experience[Any]]) -> None: ...

    def learn(self, batch: Sequence[Experience[Any]], step: int) -> dict[str, float]: ...

    def park(self) -> None: ...

    def restore(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def k3(policy: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Schulman's estimate of the KL from the policy to the reference, from their log-probabilities."""
    difference = reference - policy
    return difference.exp() - difference - 1


def hint_weights(unhinted: torch.Tensor, hinted: torch.Tensor, floor: torch.Tensor) -> torch.Tensor:
    """The correction for having sampled with a hint: each token's importance ratio, kept from `floor` to 1.

    The token that the hint changed most has the smallest ratio, and without the floor it would hardly be learned.
    """
    return torch.maximum((unhinted - hinted).exp().clamp(max=1), floor)


class Learner(Generic[S]):
    def __init__(
        self,
        policy: Policy[S],
        parameters: Sequence[torch.nn.Parameter],
        settings: PolicyGradient,
        max_gap: float = math.inf,
        ranks: Ranks | None = None,
        parking: Parking | None = None,
    ) -> None:
        """A batch whose mean `logprob_gap` is above `max_gap` was not sampled from this policy, and is refused."""
        self._policy, self._settings, self._max_gap, self._ranks = policy, settings, max_gap, ranks or Ranks()
        self.parameters, self.tree_limit = parameters, policy.tree_limit
        self.optimizer = torch.optim.AdamW(parameters, settings.learning_rate, weight_decay=settings.weight_decay)
        self.busy, self._parking = Busy(), parking
        self._sums = _Sums(float)
        self._mass = 0
        """What the gradient so far is to be divided by."""

    def gather(self, part: Sequence[Experience[S]]) -> None:
        """Add the gradient of a part of the next batch, while the rest is sampled. Only with one update per batch."""
        with self.busy():
            for update in updates_of(part, self._settings, self.tree_limit):
                self.add(update, mass_of(part, self._settings))

    def learn(self, batch: Sequence[Experience[S]], step: int) -> dict[str, float]:
        """One optimizer step on the whole batch; with `updates` above 1, one on each part of it. Returns metrics.

        If parts were gathered, they are the batch.
        """
        with self.busy():
            return self.take([*filter(None, updates_of(batch, self._settings, self.tree_limit))], step)

    def add(self, update: Update[S], mass: int) -> None:
        """Every rank calls this, with its own share of a part."""
        self._sums["loss"] += sum(self._prepare(micro_batch, mass, moved=False)() for micro_batch in update)
        self._mass += mass

    def take(self, updates: Sequence[Update[S]], step: int) -> dict[str, float]:
        """Every rank calls this, with its own share of each update."""
        assert not (updates and self._mass)
        try:
            norms = [self._step(step)] if self._mass and self._ranks.add(self._sums)["actions"] else []
            scored = [[self._prepare(own, 1, moved=bool(n)) for own in update] for n, update in enumerate(updates)]
            for passes in scored:
                self._sums["loss"] += sum(backward() for backward in passes) / len(updates)
                norms.append(self._step(step))
            if self._settings.share_gpus:
                torch.cuda.empty_cache()  # The server's weights come back before this training is parked.
            total, mass = self._ranks.add(self._sums), self._mass or 1
        finally:
            self.optimizer.zero_grad()
            self._sums, self._mass = _Sums(float), 0
        actions = round(total["actions"])
        means = {key: total[key] / max(1, actions) for key in ("entropy", "kl", "clip_fraction", "ppo_kl")}
        return {
            "loss": total["loss"] / mass,
            "grad_norm": sum(norms) / max(1, len(norms)),
            **means,
            "logprob_gap": _gap(total),
            "action_tokens": actions,
            "updates": len(norms),
        }

    def park(self) -> None:
        """Nothing but `restore` may follow."""
        assert self._parking
        self._parking.park(moment for state in self.optimizer.state.values() for moment in state.values())

    def restore(self) -> None:
        assert self._parking
        self._parking.restore()

    def state_dict(self) -> dict[str, Any]:
        return {"parameters": [p.detach() for p in self.parameters], "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, saved in zip(self.parameters, state["parameters"], strict=True):
            parameter.detach().copy_(saved)  # A sampler would not notice a change through `.data`.
        self.optimizer.load_state_dict(state["optimizer"])

    def _step(self, step: int) -> float:
        """Takes the gradient that has been added up. Returns its norm."""
        settings = self._settings
        self._require_on_policy(step)
        self._ranks.add_gradients(self.parameters)
        for parameter in self.parameters if self._mass else ():
            if parameter.grad is not None:
                parameter.grad /= self._mass
        own = torch.nn.utils.clip_grad_norm_(self.parameters, settings.max_grad_norm)
        if not math.isfinite(norm := float(own.full_tensor() if hasattr(own, "full_tensor") else own)):
            raise Fatal(f"the gradient of step {step} is not finite. Start again with a lower learning_rate.")
        self.optimizer.param_groups[0]["lr"] = settings.learning_rate * min(1, step / max(1, settings.warmup_steps))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _require_on_policy(self, step: int) -> None:
        if (gap := _gap(self._ranks.add(self._sums))) > self._max_gap:
            raise Fatal(
                f"the sampler of step {step} is not on the current policy: its log-probabilities differ from the "
                f"trainer's by {gap:.3g} on average, and train.max_logprob_gap is {self._max_gap:g}. Nothing was "
                "learned from them. Check the sampler's model and precision, and run the command again."
            )

    def _prepare(self, micro_batch: MicroBatch[S], mass: int, *, moved: bool) -> Callable[[], float]:
        """Returns the pass that adds its gradient, and gives its loss. If the policy will have `moved` by then, it is
        scored now. Otherwise that pass itself has the log-probabilities that it was sampled with."""
        samples = [own.sample for own in micro_batch]
        with torch.no_grad():
            reference, _ = self._policy.score(samples, reference=True)
            early = self._compare(micro_batch, *self._policy.score(samples)) if moved else None

        def backward() -> float:
            settings, (logprobs, entropy) = self._settings, self._policy.score(samples)
            old, advantage, weight, count = early or self._compare(micro_batch, logprobs.detach(), entropy)
            ratio = (logprobs - old).exp()
            plain, clipped = (-advantage * r for r in (ratio, ratio.clamp(1 - settings.clip, 1 + settings.clip)))
            kl = k3(logprobs, reference)
            losses = torch.maximum(plain, clipped)
            loss = (weight * mass * count * (losses + settings.kl * kl if settings.kl else losses)).sum()
            loss.backward()
            _add(self._sums, count, kl=kl, clip_fraction=clipped > plain, ppo_kl=old - logprobs)
            return float(loss.detach())

        return backward

    def _compare(self, micro_batch: MicroBatch[S], old: torch.Tensor, entropy: torch.Tensor) -> list[torch.Tensor]:
        """Sets `old` against the sampler's values. Returns it, with each action's advantage, weight and copies."""
        values = [
            (own.advantage, own.weight, own.copies, own.floor is None, 1 if own.floor is None else own.floor, logprob)
            for own in micro_batch
            for logprob in own.sample.logprobs
        ]
        advantage, weight, count, on_policy, floor, sampled = old.new_tensor(values).T
        _add(self._sums, count, actions=torch.ones_like(old), entropy=entropy)
        _add(self._sums, count * on_policy, on_policy=torch.ones_like(old), logprob_gap=(old - sampled).abs())
        return [old, advantage * hint_weights(old, sampled, floor), weight, count]


class Imitator(Learner[S]):
    """Supervised learning: the loss is the negative log-likelihood of the actions, whoever took them."""

    def _prepare(self, micro_batch: MicroBatch[S], mass: int, *, moved: bool) -> Callable[[], float]:
        def backward() -> float:
            logprobs, entropy = self._policy.score([own.sample for own in micro_batch])
            values = [(own.weight, own.copies) for own in micro_batch for _ in own.sample.actions]
            weight, count = logprobs.new_tensor(values).T
            loss = -(weight * mass * count * logprobs).sum()
            loss.backward()
            _add(self._sums, count, actions=torch.ones_like(count), entropy=entropy)
            return float(loss.detach())

        return backward


def _gap(total: Mapping[str, float]) -> float:
    return total["logprob_gap"] / max(1, total["on_policy"])


def _add(sums: _Sums, copies: torch.Tensor, **values: torch.Tensor) -> None:
    for key, value in values.items():
        sums[key] += float((copies * value.detach()).sum())
