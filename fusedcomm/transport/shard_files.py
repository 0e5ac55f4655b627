"""Flat tensors, whole or in shards, saved and loaded by torch.distributed.checkpoint."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..buffers.layout import shard_numel
from ..errors import FusedCommError
from .peers import Peers


class Flats:
    """Our shards are those of `torch.chunk` plus padding, so they can be shown as DTensors."""

    def __init__(self, peers: Peers, device: torch.device) -> None:
        self._peers = peers
        self._device = device
        self._tensors: dict[str, torch.Tensor] = {}
        self._expected: dict[str, torch.Tensor] = {}
        self._mesh: Any = None

    def add(self, name: str, tensor: torch.Tensor, numel: int, sharded: bool) -> None:
        """`tensor` is this rank's padded shard of `numel` elements, or all of them."""
        peers = self._peers
        if not sharded or peers.world == 1:
            self._tensors[name] = tensor.reshape(-1)
            return
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # Slow to import.

        assert peers.group is not None
        self._mesh = self._mesh or DeviceMesh.from_group(peers.group, self._device.type)
        own = tensor[: max(numel - peers.rank * len(tensor), 0)]
        self._tensors[name] = DTensor.from_local(
            own, self._mesh, [Shard(0)], shape=torch.Size([numel]), stride=(1,)
        )

    def expect(
        self, name: str, shape: torch.Size, dtype: torch.dtype, sharded: bool
    ) -> torch.Tensor:
        """New memory that `load` will fill: a padded shard, or a whole tensor on the CPU."""
        if name not in self._expected:
            size = (shard_numel(shape.numel(), self._peers.world),) if sharded else shape
            tensor = torch.zeros(size, dtype=dtype, device=self._device if sharded else "cpu")
            self.add(name, tensor, shape.numel(), sharded)
            self._expected[name] = tensor
        return self._expected[name]

    def save(self, folder: Path) -> None:
        from torch.distributed import checkpoint

        self._run(checkpoint.save, folder, "write")

    def load(self, folder: Path) -> None:
        from torch.distributed import checkpoint

        self._run(checkpoint.load, folder, "read")

    def _run(self, call: Callable[..., object], folder: Path, verb: str) -> None:
        from torch.distributed.checkpoint import CheckpointException

        alone = self._peers.world == 1
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
                call(
                    self._tensors,
                    checkpoint_id=folder,
                    process_group=self._peers.group,
                    no_dist=alone,
                )
        except CheckpointException as error:  # It is no Exception, so `except` would miss it.
            rank, (cause, _) = next(iter(error.failures.items()))
            raise FusedCommError(
                f"rank {rank} could not {verb} {folder}: {type(cause).__name__}: {cause}"
            ) from error
