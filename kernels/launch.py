"""Launches the kernel, and keeps its tables on the device.

Note [Table lifetime]
A table is never written after its upload: new addresses get a new one. Each is uploaded on the
stream that reads it, and is used on no other. So when it is dropped, torch's allocator hands its
memory only to later work of that stream, behind every launch that reads it. A CUDA graph reads
its tables at any time, so those are kept for good.
"""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import triton

from . import gpu
from .move import move
from .table import WORDS, Geometry, Segment, address_array, build_table

# Triton is changing its default for fusion, which would move the last bits of the stats.
# Its overflow checks never run without `debug`, but take time to compile.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False, "sanitize_overflow": False}
_STREAMS_KEPT = 4
# The allocator tends to alternate between a few sets of addresses from step to step.
_ADDRESS_SETS_KEPT = 4
_held_for_graphs: dict[int, torch.Tensor] = {}


@dataclass
class Resident:
    """What one stream has on the device."""

    table: torch.Tensor
    address_sets: list[tuple[list[int], torch.Tensor]] = field(default_factory=list)
    scratch: torch.Tensor | None = None

    def find(self, addresses: list[int]) -> torch.Tensor | None:
        for known, uploaded in self.address_sets:
            if known == addresses:
                return uploaded
        return None


class Tables:
    """One table, and the addresses that go with it. See Note [Table lifetime]."""

    def __init__(self, entries: npt.NDArray[np.int64], device: torch.device) -> None:
        self._entries, self._device = entries, device
        self._streams: dict[int, Resident] = {}

    def find(self, stream: int, addresses: list[int]) -> tuple[Resident, torch.Tensor] | None:
        """None if a graph is being captured, and an upload is needed."""
        if gpu.capturing():
            return self._for_graph(addresses)
        resident = self._streams.get(stream)
        if resident is None:
            resident = Resident(gpu.upload(self._entries, self._device))
            self._streams = dict([*self._streams.items(), (stream, resident)][-_STREAMS_KEPT:])
        uploaded = resident.find(addresses)
        if uploaded is None:
            uploaded = gpu.upload(address_array(addresses), self._device)
            kept = resident.address_sets[: _ADDRESS_SETS_KEPT - 1]
            resident.address_sets = [(addresses, uploaded), *kept]
        return resident, uploaded

    def _for_graph(self, addresses: list[int]) -> tuple[Resident, torch.Tensor] | None:
        """Any stream's tables will do: `torch.cuda.graph` waits for the device as it begins."""
        for resident in self._streams.values():
            uploaded = resident.find(addresses)
            if uploaded is not None:
                _held_for_graphs.update({id(held): held for held in (resident.table, uploaded)})
                # Scratch comes from the graph's own pool, so replays share it with no one.
                return Resident(resident.table), uploaded
        return None


class Launcher:
    """Moves fixed segments of tensors of fixed geometry, wherever those lie, in one launch."""

    def __init__(
        self,
        segments: Sequence[Segment],
        tensors: Sequence[Geometry],
        flat_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._table = build_table(segments, tensors, flat_dtype)
        self._tables, self._device = Tables(self._table.entries, device), device
        self._compiled: dict[tuple[bool, bool], Any] = {}

    def run(
        self,
        addresses: list[int],
        flat: int,
        *,
        pack: bool,
        scale: float = 1.0,
        stats: torch.Tensor | None = None,
    ) -> bool:
        """Launch on the current stream. The caller vouches for the memory at every address.

        An address of zero stands for an absent tensor: zeros are packed, nothing is unpacked.
        `stats`, two float64 values, receives the sum of squares and the non-finite flag.
        Returns False, with nothing done, if a graph is being captured and an upload is needed.
        """
        table = self._table
        if not table.blocks:
            if stats is not None:
                stats.zero_()
            return True
        previous = gpu.select(self._device)
        try:
            stream, measured = gpu.stream_id(self._device), stats is not None
            if (found := self._tables.find(stream, addresses)) is None:
                return False
            resident, uploaded = found
            if measured and resident.scratch is None:
                resident.scratch = self._new_scratch()
            entries, scratch = resident.table, resident.scratch if measured else None
            (scale_bits,) = struct.unpack("q", struct.pack("d", scale))
            arguments = (
                entries, uploaded, flat, scale_bits, scratch, stats,
                pack, table.tensor_words, table.flat_word, measured, table.block_words,
                self._direct,
            )  # fmt: skip
            grid = (table.blocks, 1, 1)
            # Nothing is specialised on a value, so Triton's search for the variant can be skipped.
            if (compiled := self._compiled.get((pack, measured))) is not None:
                compiled[grid](*arguments, stream=stream)
            else:
                self._compiled[pack, measured] = move[grid](*arguments, **OPTIONS)
        finally:
            gpu.restore(previous)
        return True

    @functools.cached_property
    def _direct(self) -> int:
        """The kernel's DIRECT. First read outside any capture, which needs an earlier launch."""
        words = self._table.tensor_words | 1 << self._table.flat_word
        if not words >> WORDS.index(torch.float64) & 1:
            return 0
        narrow = (word for word in range(2) if words >> word & 1)
        return sum(_rounds_directly(WORDS[word], self._device) << word for word in narrow)

    def _new_scratch(self) -> torch.Tensor:
        return torch.zeros(1 + self._table.blocks, dtype=torch.float64, device=self._device)


@functools.cache
def _rounds_directly(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch casts fp64 to `dtype` in one rounding. Older versions go by way of fp32."""
    just_above_a_tie = 1 + torch.finfo(dtype).eps / 2 + 2.0**-40
    value = torch.full((), just_above_a_tie, dtype=torch.float64, device=device)
    return bool(value.to(dtype) > 1)


def self_test(device: torch.device) -> None:
    """Raise unless the kernel compiles for `device`, runs, and gives the right values.

    Triton also needs a C compiler and a GPU that it supports. This waits for the current stream.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter cannot reach GPU memory")
    count = 67  # Some words for the aligned path, and a tail.
    source = torch.arange(count, dtype=torch.float32, device=device)
    flat = torch.zeros_like(source)
    geometry = Geometry(source.dtype, source.shape, source.stride())
    launcher = Launcher([Segment(0, 0, count, 0)], [geometry], flat.dtype, flat.device)
    launcher.run([source.data_ptr()], flat.data_ptr(), pack=True, scale=2.0)
    if not torch.equal(flat, source * 2):
        raise RuntimeError("a trial launch gave wrong values")
