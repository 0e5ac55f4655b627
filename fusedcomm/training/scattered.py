"""Gradients that lie in shards: receiving and zeroing them, and what the program sees of them."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from .. import _torch
from .._torch import unguarded
from ..buffers.layout import shard_numel
from ..transport.collective import Collective
from .ops import Reduce, alignment
from .params import Param
from .runner import Runner
from .shard_grad import AbsentGrad, ShardGrad


class Scattered:
    def __init__(self, runner: Runner) -> None:
        self.gradients: dict[Param, torch.Tensor] = {}  # Each is its shard's `.grad`.
        self.squares: torch.Tensor | None = None  # The sum over this rank's, if still known.
        self.measures = False  # Whether the loop clips, and so wants that sum.
        self._runner = runner
        self._self = weakref.ref(self)

    def receive(self, sent: list[tuple[Reduce, int]]) -> None:
        """Wait for the reduce-scatters, and add them to the gradients. Call it unguarded."""
        self.follow_shards()
        device = sent[0][0].params[0].device
        measured = self.measures and not self.gradients and len({turn for _, turn in sent}) == 1
        stats = torch.zeros(len(sent), 2, dtype=torch.float64, device=device) if measured else None
        turns: dict[int, dict[Param, torch.Tensor]] = defaultdict(dict)
        for number, (operation, turn) in enumerate(sent):
            incoming, used = turns[turn], operation.arrived()
            new = [p for p, some in zip(operation.params, used) if some and p not in incoming]
            incoming.update(zip(new, self._allocate(new)))
            targets = [incoming[p] if some else None for p, some in zip(operation.params, used)]
            operation.unpack(targets, None if stats is None else stats[number])
        self.squares = None if stats is None else stats[:, 0].sum()
        gradients = self.gradients
        for incoming in turns.values():
            if added := [param for param in incoming if param in gradients]:
                _torch.foreach_add_([gradients[p] for p in added], [incoming.pop(p) for p in added])
            for param, gradient in incoming.items():
                assert param.shard is not None
                gradient.__class__ = ShardGrad
                gradient.__dict__["owner"] = self._self
                param.shard.grad = gradients[param] = gradient
                param.scattered = True
                param.become(param.state)

    def follow_shards(self) -> None:
        """The program may have dropped a gradient through an optimizer's groups."""
        with unguarded():
            dropped = [
                p for p, g in self.gradients.items() if p.shard is None or p.shard.grad is not g
            ]
        for param in dropped:
            self._forget(param)

    def zero(self, params: Iterable[Param], set_to_none: bool) -> None:
        """Also the whole gradients that wait under no_sync. Call it unguarded."""
        zeroed, joining = [], self._runner.joining
        for param in params:
            assert param.shard is not None
            param.parameter.grad = None
            if set_to_none:
                param.shard.grad = None
                self._forget(param)
            elif (gradient := param.shard.grad) is not None:
                zeroed.append(gradient)
            if joining.active:
                joining.zeroed[param.index] = set_to_none or joining.zeroed.get(param.index, False)
        if zeroed:
            _torch.foreach_zero_(zeroed)
        self.squares = None

    def absent(self, param: Param) -> torch.Tensor | None:
        """What the parameter shows as its `.grad`."""
        with unguarded():
            if param.shard is None or param.shard.grad is None:
                return param.parameter.grad
        nan = torch.full((), math.nan, dtype=param.master_dtype, device=param.device)
        absent = nan.expand(param.shape)
        absent.__class__ = AbsentGrad
        vars(absent).update(name_=param.name, clear=functools.partial(self._clear, param))
        return absent

    @contextmanager
    def plain(self) -> Iterator[list[torch.Tensor]]:
        """Within it, they are ordinary tensors."""
        self.follow_shards()
        gradients = list(self.gradients.values())
        for gradient in gradients:
            gradient.__class__ = torch.Tensor
        try:
            yield gradients
        finally:
            for gradient in gradients:
                gradient.__class__ = ShardGrad
            self.squares = None

    def gradients_edited(self, how: str) -> None:
        self.squares = None
        self._runner.joining.refuse(f"{how} on a sharded gradient, as by GradScaler,", ask=False)

    def share_non_finite(self, found: torch.Tensor) -> None:
        flag = Collective("all_reduce", found.view(-1), op="max")
        self._runner.replay.start(flag, "the check of GradScaler")()

    def _forget(self, param: Param) -> None:
        if self.gradients.pop(param, None) is not None:
            param.scattered = False
            param.become(param.state)

    def _clear(self, param: Param) -> None:
        with unguarded():
            self.zero([param], set_to_none=False)

    def _allocate(self, params: list[Param]) -> list[torch.Tensor]:
        """As views of one buffer, which is quicker. They share a dtype."""
        if not params:
            return []
        dtype, device, world = (
            params[0].master_dtype,
            params[0].device,
            self._runner.replay.session.peers.world,
        )
        sizes, align = (
            [shard_numel(param.numel, world) for param in params],
            alignment(dtype, device),
        )
        if align > 1:
            sizes = [each for size in sizes for each in (size, -size % align)]
        pieces = torch.empty(sum(sizes), dtype=dtype, device=device).split_with_sizes(sizes)
        return list(pieces[:: 1 + (align > 1)])
