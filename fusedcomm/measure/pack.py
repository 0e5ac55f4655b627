"""The jobs of packing and unpacking, each done by fusedcomm and by torch's best for it.

A job maps names to calls that can be repeated for ever. Every peer gets its buffers and views
made in advance. `COPY` is no peer but the ceiling: plain copies that move as many bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .. import _torch
from ..buffers.flatten import flatten
from ..buffers.fused import FusedBuffer
from ..errors import FusedCommError

OURS = "fusedcomm"
COPY = "copy"
IDIOM = "idiom"
FOREACH = "foreach"

Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Job:
    """Each contender returns what it wrote, so that `verify` can compare them."""

    contenders: dict[str, Callable[[], Tensors]]
    moved_bytes: int  # Read and written, by one pass each way.
    reset: Callable[[], object] = lambda: None  # Spoils or restores what the contenders share.

    @property
    def peers(self) -> list[str]:
        return [name for name in self.contenders if name not in (OURS, COPY)]

    def verify(self) -> None:
        """Raise unless every peer gives our result: bit for bit, but for a 0-d sum."""
        self.reset()
        ours = [tensor.clone() for tensor in self.contenders[OURS]()]
        for name in self.peers:
            self.reset()
            for own, other in zip(ours, self.contenders[name](), strict=True):
                if not _same(own, other):
                    raise FusedCommError(f"{OURS} and {name} give different results")


def round_trip(tensors: Tensors) -> Job:
    """Pack with a scale, then unpack: what surrounds an all-reduce of gradients.

    The scale is -1, so that the values never shrink into denormals, which are slow.
    """
    buffer = FusedBuffer(tensors)
    flat, views = _flat_and_views(tensors)
    other = torch.zeros_like(flat)
    original = [tensor.clone() for tensor in tensors]

    def ours() -> Tensors:
        buffer.pack(tensors, -1.0)
        buffer.unpack(tensors)
        return tensors

    def idiom() -> Tensors:
        joined = _torch.flatten_dense(tensors).div_(-1.0)
        for tensor, view in zip(tensors, _torch.unflatten_dense(joined, tensors)):
            tensor.copy_(view)
        return tensors

    def foreach() -> Tensors:
        _torch.foreach_copy_(views, tensors)
        flat.mul_(-1.0)
        _torch.foreach_copy_(tensors, views)
        return tensors

    return Job(
        {OURS: ours, IDIOM: idiom, FOREACH: foreach, COPY: lambda: [flat.copy_(other.copy_(flat))]},
        4 * flat.nbytes,
        lambda: _torch.foreach_copy_(tensors, original),
    )


def pack(tensors: Tensors) -> Job:
    buffer = FusedBuffer(tensors)
    flat, views = _flat_and_views(tensors)
    # cat takes 1-D tensors. Views last only while the addresses do, which favours it.
    lines = [tensor.view(-1) for tensor in tensors if tensor.is_contiguous()]

    def foreach() -> Tensors:
        _torch.foreach_copy_(views, tensors)
        return [flat]

    contenders = {OURS: lambda: [buffer.pack(tensors)], FOREACH: foreach}
    if len(lines) == len(tensors):
        contenders["cat"] = lambda: [torch.cat(lines, out=flat)]
        contenders["chunk_cat"] = lambda: [_chunk_cat(lines, 1, flat)]
    return Job(contenders | _copy(2 * flat.nbytes, flat.device), 2 * flat.nbytes, flat.zero_)


def unpack(tensors: Tensors) -> Job:
    buffer = FusedBuffer(tensors)
    flat, views = buffer.pack(tensors), list(buffer.views)
    targets = [torch.empty_like(tensor) for tensor in tensors]
    lines = [tensor.view(-1) for tensor in targets if tensor.is_contiguous()]
    sizes = [tensor.numel() for tensor in targets]

    def ours() -> Tensors:
        buffer.unpack(targets)
        return targets

    def foreach() -> Tensors:
        _torch.foreach_copy_(targets, views)
        return targets

    def split_copy() -> Tensors:
        torch.split_with_sizes_copy(flat, sizes, out=lines)
        return targets

    contenders = {OURS: ours, FOREACH: foreach}
    if len(lines) == len(targets):
        contenders["split_with_sizes_copy"] = split_copy
    ceiling = _copy(2 * flat.nbytes, flat.device)
    return Job(contenders | ceiling, 2 * flat.nbytes, lambda: _torch.foreach_zero_(targets))


def pack_shards(tensors: Tensors, shards: int = 8) -> Job:
    """The input of a reduce-scatter: rank-major and padded."""
    buffer = FusedBuffer(tensors, shards=shards)
    flat = torch.zeros_like(buffer.flat)
    lines = [tensor.view(-1) for tensor in tensors]
    contenders = {
        OURS: lambda: [buffer.pack(tensors)],
        "chunk_cat": lambda: [_chunk_cat(lines, shards, flat)],
    }
    return Job(contenders | _copy(2 * flat.nbytes, flat.device), 2 * flat.nbytes)


def cast_scale_norm(tensors: Tensors, dtype: torch.dtype = torch.bfloat16) -> Job:
    """Pack fp32 into 16 bits with a scale, and take the norm of the result.

    The peers cast first, which moves fewer bytes. The scale is a power of two, so the bits agree.
    """
    buffer = FusedBuffer(tensors, dtype)
    flat, views = _flat_and_views(tensors, dtype)
    lines = [tensor.view(-1) for tensor in tensors]

    def ours() -> Tensors:
        return [buffer.pack(tensors, 0.125, stats=True), buffer.sum_of_squares.sqrt()]

    def after(fill: Callable[[], object]) -> Callable[[], Tensors]:
        def run() -> Tensors:
            fill()
            return [flat.mul_(0.125), torch.linalg.vector_norm(flat, dtype=torch.float32)]

        return run

    contenders = {
        OURS: ours,
        FOREACH: after(lambda: _torch.foreach_copy_(views, tensors)),
        "chunk_cat": after(lambda: _chunk_cat(lines, 1, flat)),
    }
    moved = flat.nbytes + sum(tensor.nbytes for tensor in tensors)
    return Job(contenders | _copy(moved, flat.device), moved, flat.zero_)


def drop_in(tensors: Tensors) -> Job:
    """`flatten`, which allocates its result, against the function that it replaces."""
    moved = 2 * sum(tensor.nbytes for tensor in tensors)
    contenders = {
        OURS: lambda: [flatten(tensors)],
        IDIOM: lambda: [_torch.flatten_dense(tensors)],
    }
    return Job(contenders | _copy(moved, tensors[0].device), moved)


def _flat_and_views(
    tensors: Tensors, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, Tensors]:
    flat = tensors[0].new_zeros(sum(tensor.numel() for tensor in tensors), dtype=dtype)
    return flat, list(_torch.unflatten_dense(flat, tensors))


def _copy(moved_bytes: int, device: torch.device) -> dict[str, Callable[[], Tensors]]:
    source, target = (
        torch.ones(moved_bytes // 8, dtype=torch.float32, device=device) for _ in range(2)
    )
    return {COPY: lambda: [target.copy_(source)]}


def _chunk_cat(lines: Tensors, chunks: int, flat: torch.Tensor) -> torch.Tensor:
    _torch.chunk_cat(lines, 0, chunks, out=flat.view(chunks, -1))
    return flat


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    if one.dim():
        return torch.equal(one, other)
    return torch.allclose(one.double(), other.double(), rtol=1e-2)  # torch sums in fp32.
