"""One learner on each rank, which rank 0 uses as one. Its checkpoints are those of a single process."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from actor_rl.busy import Busy
from actor_rl.distributed.fsdp import gathered, spread
from actor_rl.recipe import PolicyGradient
from actor_rl.trainer.micro_batches import Experience, Update, deal, mass_of, updates_of
from actor_rl.trainer.policy_gradient import Learner
from actor_rl.trainer.ranks import Ranks, current_ranks
from replay.errors import Fatal

_MOMENTS = ("exp_avg", "exp_avg_sq")
_State = dict[int, dict[str, Any]]


class RankLearner:
    """One rank's part. All ranks call the same methods in the same order."""

    def __init__(self, learner: Learner[Any], whole: Sequence[torch.nn.Parameter] | None = None) -> None:
        """Rank 0 has the `whole` parameters, which are the learner's own unless it is sharded."""
        self._learner, self._whole, self.tree_limit = learner, whole, learner.tree_limit

    def add(self, update: Update[Any], mass: int) -> None:
        self._learner.add(update, mass)

    def park(self) -> None:
        self._learner.park()
        current_ranks().add({})  # The server may wake only once every rank has made room.

    def restore(self) -> None:
        self._learner.restore()

    def take(self, updates: Sequence[Update[Any]], step: int) -> dict[str, float]:
        metrics = self._learner.take(updates, step)
        for index, parameter in enumerate(self._learner.parameters):
            value = gathered(parameter)
            if self._whole and self._whole[index] is not parameter:
                self._whole[index].detach().copy_(value)
        return metrics

    def take_parameters(self) -> None:
        with torch.no_grad():
            for index, parameter in enumerate(self._learner.parameters):
                parameter.copy_(spread(self._whole[index] if self._whole else None, parameter))

    # Not torch.distributed.checkpoint: it keys the state by module names, and checkpoint.pt keys it by position.
    def give_optimizer(self) -> dict[str, Any]:
        saved = self._learner.optimizer.state_dict()
        state: _State = {}
        for index, own in saved["state"].items():
            moments = {key: gathered(own[key]) for key in _MOMENTS}
            if self._whole:
                state[index] = own | {key: moment.cpu() for key, moment in moments.items()}
        return saved | {"state": state}

    def take_optimizer(self, saved: dict[str, Any]) -> None:
        """Only rank 0's has the moments."""
        parameters = self._learner.parameters
        state = {
            index: own | {key: spread(own[key], parameters[index]) for key in _MOMENTS}
            for index, own in saved["state"].items()
        }
        self._learner.optimizer.load_state_dict(saved | {"state": state})


class DistributedLearner:
    """Rank 0's handle on all the shares of the learner `name`."""

    def __init__(
        self, name: str, share: RankLearner, whole: Sequence[torch.nn.Parameter], settings: PolicyGradient, ranks: Ranks
    ) -> None:
        self._name, self._share, self._whole, self._settings, self._ranks = name, share, whole, settings, ranks
        self.busy = Busy()

    def gather(self, part: Sequence[Experience[Any]]) -> None:
        ranks, mass = self._ranks, mass_of(part, self._settings)
        with self.busy():
            for update in updates_of(part, self._settings, self._share.tree_limit):
                own, *others = self._deal(update)
                ranks.send([(self._name, RankLearner.add, share, mass) for share in others])
                self._share.add(own, mass)

    def learn(self, batch: Sequence[Experience[Any]], step: int) -> dict[str, float]:
        ranks = self._ranks
        with self.busy():
            dealt = [self._deal(own) for own in updates_of(batch, self._settings, self._share.tree_limit) if own]
            own, *others = ([shares[rank] for shares in dealt] for rank in range(ranks.size))
            ranks.send([(self._name, RankLearner.take, updates, step) for updates in others])
            return self._share.take(own, step)

    def _deal(self, update: Update[Any]) -> list[Update[Any]]:
        return deal(update, self._ranks.size, in_step=self._ranks.sharded, tree_limit=self._share.tree_limit)

    def park(self) -> None:
        self._ranks.tell((self._name, RankLearner.park))
        self._share.park()

    def restore(self) -> None:
        self._ranks.tell((self._name, RankLearner.restore))
        self._share.restore()

    def state_dict(self) -> dict[str, Any]:
        self._ranks.tell((self._name, RankLearner.give_optimizer))
        return {"parameters": [p.detach() for p in self._whole], "optimizer": self._share.give_optimizer()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for parameter, value in zip(self._whole, state["parameters"], strict=True):
            parameter.detach().copy_(value)
        self.spread_parameters()
        saved = state["optimizer"]
        outline = {index: own | dict.fromkeys(_MOMENTS) for index, own in saved["state"].items()}
        self._ranks.tell((self._name, RankLearner.take_optimizer, saved | {"state": outline}))
        self._share.take_optimizer(saved)

    def spread_parameters(self) -> None:
        self._ranks.tell((self._name, RankLearner.take_parameters))
        self._share.take_parameters()


def obey(shares: Mapping[str, RankLearner], ranks: Ranks) -> None:
    """What the other ranks do for the leaders, until they are sent None."""
    while order := ranks.receive():
        name, method, *arguments = order
        with suppress(Fatal):  # It follows from sums over all ranks, so rank 0 meets it too, and reports it.
            method(shares[name], *arguments)
