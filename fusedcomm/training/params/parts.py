"""The parts into which tensor or expert parallelism has split a parameter.

Note [Meshes]
One session spans the whole mesh, so all its ranks follow one plan, add up one table of norms, write
one checkpoint and watch each other. A parameter that is not split is averaged over all of them:
ranks with the same batch add the same gradient, and their weights cannot drift apart. A split one
travels only among the *replicas* of each part, on the session's routes restricted to those. Parts
are padded to one size, so every rank launches the same transfers.
"""

from typing import NamedTuple

import torch

from ...buffers import boxes
from ...buffers.boxes import Box
from ...transport.collective import Subgroup


class Split(NamedTuple):
    """Of one parameter. Ranks are those of the session."""

    shape: torch.Size  # Of the whole.
    boxes: tuple[Box, ...]  # Of each part,
    holders: tuple[tuple[int, ...], ...]  # and the ranks that have it.
    own: int  # This rank's part,
    replicas: Subgroup  # and its holders.
    batches: int  # Over how many ranks' batches a part's gradient is already summed.

    @property
    def box(self) -> Box:
        return self.boxes[self.own]

    @property
    def padded_shape(self) -> torch.Size:
        return torch.Size(map(max, zip(*map(boxes.shape_of, self.boxes))))

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """A padded copy of this rank's part."""
        padded = whole.new_zeros(self.padded_shape)
        boxes.take(whole, self.box, unpadded(padded, boxes.shape_of(self.box)))
        return padded


def unpadded(tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """The padding follows a part's last element, so the part stays contiguous."""
    return tensor if tensor.shape == shape else tensor.reshape(-1)[: shape.numel()].view(shape)
