"""Launches the kernels of the int8 and int4 wires, on the current stream."""

import struct
from collections.abc import Sequence
from typing import Any

import torch

from . import gpu, quantize
from .codes import BLOCK, DTYPES, LINE, TILE, Row, build_table
from .launch import OPTIONS, Tables
from .table import Geometry, Segment

# Nothing is specialised on a value, so Triton's search for the variant can be skipped.
_recoders: dict[tuple[torch.device, int], Any] = {}
# Left to choose, the assembler of Triton 3.6 spills in the encoder. AMD's has no such option.
_ENCODER_OPTIONS = {**OPTIONS, "maxnreg": 80}


class CodeLauncher:
    """Codes fixed segments of tensors of one dtype and fixed geometry, in one launch."""

    def __init__(
        self,
        segments: Sequence[Segment],
        tensors: Sequence[Geometry],
        row: Row,
        rows: int,
        device: torch.device,
    ) -> None:
        entries, self._programs = build_table(segments, tensors, row, rows)
        self._tables, self._device = Tables(entries, device), device
        self._word, self._bits = DTYPES.index(tensors[0].dtype), row.bits
        self._compiled: dict[tuple[bool, bool], Any] = {}

    def run(
        self,
        addresses: list[int],
        buffer: int,
        *,
        encode: bool,
        add: bool,
        scale: float = 1.0,
        residuals: Sequence[int] = (),
    ) -> bool:
        """As `Launcher.run`. A residual, too, is absent if its address is zero."""
        previous = gpu.select(self._device)
        try:
            stream = gpu.stream_id(self._device)
            both = [*addresses, 0, *residuals] if residuals else addresses
            if (found := self._tables.find(stream, both)) is None:
                return False
            resident, uploaded = found
            (scale_bits,) = struct.unpack("i", struct.pack("f", scale))
            arguments = (
                resident.table, uploaded, buffer, len(addresses) + 1, scale_bits,
                self._word, encode, add, self._bits,
            )  # fmt: skip
            grid = (self._programs, 1, 1)
            if (compiled := self._compiled.get((encode, add))) is not None:
                compiled[grid](*arguments, stream=stream)
            else:
                options = _ENCODER_OPTIONS if encode and gpu.is_nvidia() else OPTIONS
                self._compiled[encode, add] = quantize.code[grid](*arguments, **options)
        finally:
            gpu.restore(previous)
        return True


def recode(row: Row, received: torch.Tensor, *outputs: torch.Tensor | None) -> None:
    """As `reference.recode`."""
    device = received.device
    addresses = [0 if each is None else each.data_ptr() for each in (received, *outputs)]
    assert not any(address % 16 for address in addresses)
    sizes = len(received), row.blocks, 4 * row.exact // LINE
    arguments = *addresses, *sizes, row.bits, row.step_bytes
    grid = (-(-row.blocks // TILE) + -(-row.exact // (TILE * BLOCK)), 1, 1)
    previous = gpu.select(device)
    try:
        if (compiled := _recoders.get((device, row.bits))) is not None:
            compiled[grid](*arguments, stream=gpu.stream_id(device))
        else:
            _recoders[device, row.bits] = quantize.recode[grid](*arguments, **OPTIONS)
    finally:
        gpu.restore(previous)
