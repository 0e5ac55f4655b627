"""What the compiled kernel does, by the PTX interpreter's counts. `-s` prints the figures."""

import ctypes
from collections import Counter

import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers.copier import Copier
from fusedcomm.buffers.layout import storage_order
from fusedcomm.measure.workloads import WORKLOADS
from tests.kernels.cases import BF16, F32, end_to_end, short

NAMES = ("triton", "blocks", "shared loads", "shared passes")
WIDTHS = (16, 32, 128)  # Of the data here. The table is read 64 bits at a time.


def counted(call, *args, **kwargs):
    read = ctypes.CDLL("libcuda.so.1").standin_count
    read.restype = ctypes.c_long
    names = {name: name for name in NAMES} | {bits: f"bytes by {bits} bits" for bits in WIDTHS}

    def now():
        torch.cuda.synchronize()
        return Counter({key: read(name.encode()) for key, name in names.items()})

    before = now()
    call(*args, **kwargs)
    return now() - before


def wide_share(counts, tensor_and_buffer_bytes):
    assert sum(counts[bits] for bits in WIDTHS) == tensor_and_buffer_bytes
    return counts[128] / tensor_and_buffer_bytes


def stored(shape, dtype):
    form = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device="cuda", memory_format=form)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short)
@pytest.mark.parametrize("model", ["gpt2", "resnet50"])
def test_a_model_in_channels_last_moves_128_bits_at_a_time(model, dtype):
    """Each shape is moved once for each alignment that it has in the buffer, and weighted."""
    cases, offset = Counter(), 0
    for shape in WORKLOADS[model]().values():
        cases[shape, offset % (16 // dtype.itemsize)] += 1
        offset += torch.Size(shape).numel()
    totals = {"pack": Counter(), "unpack": Counter()}
    for (shape, shift), times in cases.items():
        tensors = [stored((shift,), dtype), stored(shape, dtype)]
        buffer = fc.FusedBuffer(tensors)
        for name, total in totals.items():
            counts = counted(getattr(buffer, name), tensors, partition=buffer.flat[shift:])
            total.update({bits: counts[bits] * times for bits in WIDTHS})
    for name, total in totals.items():
        share = wide_share(total, 2 * offset * dtype.itemsize)
        print(f"{model}, {short(dtype)}, {name}: {share:.2%} by 128 bits")
        assert share >= 0.99


@pytest.mark.parametrize(
    ("dtype", "flat_dtype"), [(F32, F32), (BF16, BF16), (F32, BF16)], ids=short
)
def test_tiny_tensors_share_blocks_and_stay_wide(dtype, flat_dtype):
    tensors = [stored(shape, dtype) for shape in WORKLOADS["2000x256"]().values()]
    buffer = fc.FusedBuffer(tensors, flat_dtype)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    for call in (buffer.pack, buffer.unpack):
        counts = counted(call, tensors)
        assert (counts["triton"], counts["blocks"]) == (1, -(-nbytes // 16384))
        assert wide_share(counts, nbytes + buffer.flat.nbytes) == 1


def test_a_misaligned_piece_does_not_narrow_the_others_of_its_block():
    tensors = [stored((64,), F32), stored((65,), F32)[1:], stored((66,), F32)]
    counts = counted(fc.FusedBuffer(tensors).pack, tensors)
    assert (counts["blocks"], counts[128], counts[32]) == (1, 2 * 128 * 4, 2 * 66 * 4)


@pytest.mark.parametrize(
    ("dtype", "flat_dtype"), [(F32, F32), (BF16, BF16), (F32, BF16)], ids=short
)
def test_a_transposed_matrix_is_wide_on_both_sides_with_few_bank_conflicts(dtype, flat_dtype):
    matrix = torch.randn(256, 192).to("cuda", dtype).t()
    buffer = fc.FusedBuffer(matrix, flat_dtype, shards=2)
    for call in (buffer.pack, buffer.unpack):
        counts = counted(call, matrix)
        assert wide_share(counts, matrix.nbytes + buffer.flat.nbytes) == 1
        print(f"{counts['shared passes'] / counts['shared loads']:.2f} passes a shared load")
        assert counts["shared passes"] <= 4 * counts["shared loads"]
    assert torch.equal(buffer.flat, matrix.flatten().to(flat_dtype))


def test_in_storage_order_even_odd_sizes_move_as_contiguous_ones_do():
    tensors = [stored((64, 3, 7, 7), F32), stored((1001, 52), F32).t()]
    orders = [storage_order(tensor) for tensor in tensors]
    copier = Copier.of(end_to_end(tensors), tensors, F32, orders=orders)
    flat = stored((copier.layout.numel,), F32)
    for call in (copier.pack, copier.unpack):
        counts = counted(call, tensors, flat)
        assert wide_share(counts, 2 * flat.nbytes) == 1
        assert (counts["blocks"], counts["shared loads"]) == (3 + 13, 0)
