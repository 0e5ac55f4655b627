"""Matches models with their optimizers, which a program may hand over in any order."""

import weakref
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..optimizers import Optimizer, tensors_of
from . import _shared
from ._shared import Trained


class Roster:
    """Until a model's optimizer has come, its gradients are averaged as DDP would average them.

    It keeps no parallelized model alive, and none stops averaging because of it.
    """

    def __init__(self, fills_early: bool = False) -> None:
        """With `fills_early`, a model on the meta device does not wait for its optimizer."""
        self.waiting: dict[nn.Module, dict[str, Any]] = {}  # With their options.
        self._fills_early = fills_early
        self._begun: list[weakref.ref[Trained]] = []
        self._unclaimed: list[Optimizer] = []
        self._placeholders: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def live(self) -> list[Trained]:
        found = [each for each in (ref() for ref in self._begun) if each and not each.released]
        self._begun = list(map(weakref.ref, found))
        return found

    def find(self, model: nn.Module) -> Trained | None:
        return next((each for each in self.live() if each.has(model)), None)

    def find_stepped_by(self, optimizer: Optimizer) -> Trained | None:
        return next((each for each in self.live() if optimizer in each.training.optimizers), None)

    def make_room(self, model: nn.Module) -> None:
        """If it has new parameters beside those of other models, these have to begin again."""
        live, trainable = self.live(), (p for p in model.parameters() if p.requires_grad)
        if not all(any(each.owns(p) for each in live) for p in trainable):
            while (known := self.find(model)) is not None:
                self._reopen(known)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._unclaimed and self.find_stepped_by(optimizer) is None:
            self._unclaimed.append(optimizer)

    def forget_waiting(self) -> None:
        """Drop the models and optimizers that have yet to find each other."""
        self.waiting.clear()
        self._unclaimed.clear()

    def withdraw(self, model: nn.Module, trained: Trained) -> None:
        """Suspend it. The models that were parallelized as one with it wait for `start`."""
        trained.suspend()
        if others := trained.companions(model):
            self.waiting = others | self.waiting
            theirs = {each for other in others for each in _ids(other)} - _ids(model)
            for each in trained.training.optimizers:
                if each not in self._placeholders and theirs & set(map(id, tensors_of(each))):
                    self.add_optimizer(each)

    def check_optimizers(self, where: str) -> None:
        """Before a backward: a model that is to be sharded must have its optimizer by now."""
        live = self.live()
        if all(o in self._placeholders for each in live for o in each.training.optimizers):
            groups = (self.waiting, *(each.members for each in live))
            if any(_shared.asks_for_shards(own) for each in groups for own in each.values()):
                raise InputError(f"shard: expected the model's optimizer in {where}, too")

    def start(self) -> list[Trained]:
        """Parallelize what is ready, and anew what has got company. Returns those."""
        for trained in self.live():
            training = trained.training
            new = (o for o in self._optimizers_of([training.model]) if o not in training.optimizers)
            if any(new) or any(
                trained.has(model) or any(_steps(o, model) for o in training.sharded_optimizers)
                for model in self.waiting
            ):
                self._reopen(trained)
        started = []
        while models := self._next_models():
            started.append(self._parallelize(models))
        return started

    def _reopen(self, trained: Trained) -> None:
        trained.suspend()
        self.waiting = trained.members | self.waiting
        own = [each for each in trained.training.optimizers if each not in self._placeholders]
        self._unclaimed = list(dict.fromkeys(own + self._unclaimed))

    def _next_models(self) -> list[nn.Module]:
        """Those that have to be parallelized now, as one."""
        for model in self.waiting:
            models = [model]
            for each in models:
                models += [m for m in self.waiting if m not in models and self._tied(each, m)]
            hollow = any(map(_shared.is_hollow, models))
            if self._optimizers_of(models) or self._fills_early or not hollow:
                return models
        return []

    def _tied(self, one: nn.Module, other: nn.Module) -> bool:
        """By a parameter that both have, or by an optimizer of both that is to be sharded."""
        if not _ids(one).isdisjoint(_ids(other)):
            return True
        sharded = any(_shared.asks_for_shards(self.waiting[each]) for each in (one, other))
        return sharded and any(_steps(each, other) for each in self._optimizers_of([one]))

    def _optimizers_of(self, models: list[nn.Module]) -> list[Optimizer]:
        claimed = [o for each in self.live() for o in each.training.optimizers]
        known = (o for o in dict.fromkeys(claimed + self._unclaimed) if o not in self._placeholders)
        return [each for each in known if any(_steps(each, m) for m in models)]

    def _parallelize(self, models: list[nn.Module]) -> Trained:
        outer = [m for m in models if not any(m is not o and m in o.modules() for o in models)]
        options, optimizers = self.waiting[outer[0]], self._optimizers_of(models)
        if any(self.waiting[each] != options for each in outer):
            raise InputError(
                "fusedcomm: expected the same options for models that share a parameter or a "
                "sharded optimizer"
            )
        root = outer[0] if len(outer) == 1 else nn.ModuleList(outer)
        if not optimizers and _shared.is_hollow(root):  # Shards need an optimizer to hold them.
            optimizers = [torch.optim.SGD(root.parameters())]
            self._placeholders.update(optimizers)
        members = {model: self.waiting[model] for model in models}
        options = options if optimizers else _shared.without_shards(options)
        trained = Trained(root, optimizers, options, members)
        self.waiting = {m: own for m, own in self.waiting.items() if m not in members}
        self._unclaimed = [each for each in self._unclaimed if each not in optimizers]
        self._begun.append(weakref.ref(trained))
        return trained


def _ids(model: nn.Module) -> set[int]:
    return set(map(id, model.parameters()))


def _steps(optimizer: Optimizer, model: nn.Module) -> bool:
    return not _ids(model).isdisjoint(map(id, tensors_of(optimizer)))
