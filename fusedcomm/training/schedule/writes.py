"""Notices writes to gathered weights. The shards never get them, so they would be lost.

Most show in the parameter's version counter, which its aliases and their views share. One through
the `.data` of a view, through numpy or by a kernel shows only in the values. So where a call has
handed out a view or an address, each rank compares its own part of the weight with its shard.
"""

from collections import deque

import torch

from ... import _torch
from ...buffers.bits import SAME_SIZED_INTEGER
from ...errors import FusedCommError
from ...runtime.session import Session
from ...transport import streams
from ..params.param import SUMMONED, Param
from ..params.unsharded import UnshardedWeights


class WriteCheck:
    """Compares the versions and values of sharded weights across a pass."""

    def __init__(self, session: Session, unsharded: UnshardedWeights) -> None:
        self._session, self._unsharded = session, unsharded
        self._params: list[Param] = []
        self._versions: list[int] = []
        self._exposed: dict[int, tuple[Param, torch.Tensor]] = {}  # By the id of the weights.
        self._verdicts: list[tuple[Param, torch.Tensor]] = []
        self._downloads: deque[tuple[list[Param], torch.Tensor, streams.Moment]] = deque()

    def begin(self, params: list[Param]) -> None:
        """A pass begins, or goes on after writes that are not lost."""
        self._params = params
        self._versions = [_torch.version(param.parameter) for param in params]

    def expose(self, param: Param) -> None:
        """The program can reach the memory of this gathered weight."""
        if (weights := self._unsharded.get(param)) is not None:
            self._exposed[id(weights)] = param, weights

    def let_go(self, everything: bool = False) -> None:
        """Compare and drop the exposed weights that are freed, unless a view of one is left."""
        for key, (param, weights) in list(self._exposed.items()):
            if everything or (
                weights is not self._unsharded.get(param) and not _torch.has_alias(weights)
            ):
                del self._exposed[key]
                if param.shard is not None:
                    self._verdicts.append((param, self._differs(param, param.shard, weights)))

    def end(self) -> None:
        """Raise if the pass has written any. A GPU's comparisons are read once they are there."""
        self.let_go(everything=True)
        verdicts, self._verdicts = self._verdicts, []
        for param, old in zip(self._params, self._versions):
            if old != _torch.version(param.parameter) and param.state is not SUMMONED:
                raise FusedCommError(_lost(param))
        if verdicts:
            params, flags = [each[0] for each in verdicts], [each[1] for each in verdicts]
            copy = streams.download(torch.stack(flags))
            self._downloads.append((params, copy, streams.Moment(params[0].device)))
        while self._downloads and self._downloads[0][2].passed():
            params, copy, _ = self._downloads.popleft()
            for param, differs in zip(params, copy.tolist()):
                if differs:  # Other ranks' parts may be untouched, so they have to be told.
                    self._session.refuse(_lost(param))

    def abandon(self) -> None:
        self._exposed, self._verdicts = {}, []

    def _differs(self, param: Param, shard: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        start = self._session.routes.restricted(param.replicas).sharded.shard * len(shard)
        own = weights.reshape(-1)[start : start + len(shard)]
        kept = shard.detach()[: len(own)]
        if param.narrowed:  # NaNs may be rounded to other bits than the gather gave them.
            return (own.ne(kept.to(own.dtype)) & kept.eq(kept)).any()
        bits = SAME_SIZED_INTEGER[own.itemsize]
        return own.view(bits).ne(kept.view(bits)).any()


def _lost(param: Param) -> str:
    return (
        f'{param.name!r} was written during a pass, which shard="parameters" would lose. Write it '
        "inside fc.gathered(module)."
    )
