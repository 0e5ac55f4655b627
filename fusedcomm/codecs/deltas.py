"""What a quantizing codec has yet to tell the other ranks about this rank's shards.

Note [Deltas]
Weights that are placed as "optimizer" have a copy on every rank, so only their change travels. A
shard's delta is the sum of its steps, less all that the codes have carried. A gather encodes the
delta and leaves its rounding error in it, so rounding never adds up.
"""

import contextlib
from collections.abc import Hashable, Iterator

import torch

from .. import _torch

Tensor = torch.Tensor


class Deltas:
    """The deltas of one model, in fp32, by whatever key the caller has for a weight."""

    def __init__(self) -> None:
        self._shards: dict[Hashable, Tensor] = {}
        self._deltas: dict[Hashable, Tensor] = {}

    def track(self, key: Hashable, shard: Tensor) -> None:
        self._shards[key] = shard
        self._deltas[key] = torch.zeros(len(shard), dtype=torch.float32, device=shard.device)

    def get(self, key: Hashable) -> Tensor | None:
        """None for a weight that travels exactly."""
        return self._deltas.get(key)

    def forget(self, key: Hashable) -> None:
        self._shards.pop(key, None)
        self._deltas.pop(key, None)

    def zero(self) -> None:
        """Call it when all weights have been replaced."""
        if self._deltas:
            _torch.foreach_zero_(list(self._deltas.values()))

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Add to the deltas how far the shards move within the block."""
        shards = list(self._shards.values())
        with _torch.no_torch_function(), torch.no_grad():
            before = _torch.foreach_mul(shards, 1.0) if shards else ()
        yield
        if before:
            with _torch.no_torch_function(), torch.no_grad():
                _torch.foreach_add_(before, shards, alpha=-1)
                _torch.foreach_add_(list(self._deltas.values()), before, alpha=-1)
