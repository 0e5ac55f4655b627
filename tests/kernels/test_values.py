"""The kernel's values, in Triton's interpreter and through the real launcher."""

import numpy as np
import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers.overlap import extent_bytes
from fusedcomm.kernels.table import Geometry, Segment
from tests.kernels.cases import KINDS, Arena, ValueCases, assert_same, assert_stats

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fusedcomm.kernels import gpu, launch  # noqa: E402
from tests.support.interpreter import Interpreted  # noqa: E402

CPU = torch.device("cpu")
FAR = 2**31


class TestInterpreter(ValueCases):
    @pytest.fixture
    def device(self, kernel):
        return CPU

    @pytest.fixture
    def seeds(self):
        return 8


def test_the_kernel_does_the_work_and_not_aten(kernel, monkeypatch):
    monkeypatch.delattr("fusedcomm.buffers.copier.AtenCopier")
    tensors = [Arena(CPU).tensor((2, 3, 4, 5), torch.float32, kind) for kind in KINDS]
    buffer = fc.FusedBuffer(tensors, torch.bfloat16, shards=7)
    before = kernel.launches
    buffer.pack(tensors, 0.5, stats=True)
    buffer.unpack(tensors, 2.0)
    fc.flatten(tensors)
    assert kernel.launches == before + 3


def test_a_partition_that_starts_anywhere_is_mostly_aligned(kernel):
    tensor = torch.randn(3 * 4096 + 16)
    buffer = fc.FusedBuffer(tensor)
    before = kernel.aligned_pointers
    buffer.pack(tensor, partition=buffer.flat[5:])
    assert kernel.aligned_pointers - before == 2 * 4  # Both sides of the head and three blocks.


@pytest.mark.parametrize("direct", [False, True])
def test_fp64_reaches_fp16_in_one_rounding_or_two(kernel, monkeypatch, direct):
    """The installed torch does one or the other, so numpy is the reference for both."""
    monkeypatch.setattr(launch, "_rounds_directly", lambda dtype, device: direct)
    halves = np.arange(0, 0x7C00, 31, dtype=np.uint16).view(np.float16)
    ties = (halves.astype(np.float64) + np.nextafter(halves, np.float16("inf"))) / 2
    values = np.concatenate([ties * (1 + side * 2.0**-40) for side in (-1, 0, 1)])
    values = np.concatenate([values, -values, [0.0, 1e300, 1e-300, np.inf, np.nan]])
    with np.errstate(over="ignore"):
        expected = (values if direct else values.astype(np.float32)).astype(np.float16)
    tensor = torch.from_numpy(values)
    packed = fc.FusedBuffer(tensor, torch.float16).pack(tensor)
    assert_same(packed, torch.from_numpy(expected), any_nan=True)


def test_nothing_outside_the_tensors_and_tables_is_read(kernel, monkeypatch):
    arena = Arena(CPU)
    tensors = [arena.tensor((5, 3, 7), torch.float16, kind) for kind in KINDS]
    tensors.append(arena.tensor((8195,), torch.float16))
    tensors.append(arena.tensor((4, 24, 3, 3), torch.float16, "channels_last"))
    tensors.reverse()  # So that the tiles are aligned.
    buffer = fc.FusedBuffer(tensors, torch.float32, shards=4)
    allowed, upload = [*tensors, buffer.flat], gpu.upload
    monkeypatch.setattr(gpu, "upload", lambda *args: allowed.append(upload(*args)) or allowed[-1])
    # The interpreter would read copies of the tables, at other addresses.
    executor = "triton.runtime.interpreter.GridExecutor._init_args_hst"
    monkeypatch.setattr(executor, lambda self, args, kwargs: (args, kwargs))
    kernel.reads = []
    buffer.pack(tensors)
    buffer.unpack(tensors)
    monkeypatch.undo()
    reads = np.concatenate(kernel.reads)
    assert len(reads) > 2 * 8195
    for tensor in allowed:
        start = tensor.data_ptr()
        reads = reads[(reads < start) | (reads >= start + extent_bytes(tensor))]
    assert not len(reads)


def test_stats_of_more_blocks_than_one_pass_adds(kernel):
    """All but the last programs are taken to have run, and to have left a sum of one."""
    tensors = [torch.full((4,), 3.0)[::2] for _ in range(2100)]  # Strided, so a block each.
    segments = [Segment(index, 0, 2, 2 * index) for index in range(2100)]
    flat, stats = torch.zeros(4200), torch.zeros(2, dtype=torch.float64)
    launcher = launch.Launcher(segments, [_geometry(t) for t in tensors], flat.dtype, CPU)
    scratch = torch.ones(2101, dtype=torch.float64)
    scratch.view(torch.int64)[0] = 2098
    launcher._new_scratch = lambda: scratch
    kernel.last_programs = 2
    launcher.run([t.data_ptr() for t in tensors], flat.data_ptr(), pack=True, stats=stats)
    assert_stats(stats, [torch.ones(2098), flat])
    assert scratch[0] == 0


class TestPast2To31:
    """The memory is reserved, but only its ends are ever touched."""

    @pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "misaligned"])
    @pytest.mark.parametrize("dtype", [torch.int8, torch.float16], ids=str)
    def test_the_last_blocks_of_one_long_segment(self, kernel, dtype, shift):
        numel = FAR + 20000
        tensor, flat = (
            torch.empty(numel + shift, dtype=dtype)[shift:],
            torch.empty(numel, dtype=dtype),
        )
        kernel.last_programs = 3
        _round_trip(Segment(0, 0, numel, 0), tensor, flat, tensor[FAR:], flat[FAR:])

    def test_a_segment_that_starts_there_on_both_sides(self, kernel):
        tensor, flat = (torch.empty(FAR + 200, dtype=torch.int8) for _ in range(2))
        segment = Segment(0, FAR + 7, 100, FAR + 90)
        _round_trip(segment, tensor, flat, tensor[FAR + 7 :][:100], flat[FAR + 90 :][:100])

    def test_strides_and_indices(self, kernel):
        tensor = torch.empty(FAR // 2 + 50, 2, dtype=torch.int8).t()
        flat = torch.empty(40, dtype=torch.int8)
        _round_trip(Segment(0, tensor.numel() - 40, 40, 0), tensor, flat, tensor[1, -40:], flat)

    def test_the_last_tiles_of_a_matrix(self, kernel):
        tensor = torch.empty(32, FAR // 32 + 64, dtype=torch.int8).t()
        flat = torch.empty(tensor.shape, dtype=torch.int8)
        kernel.last_programs = 2
        segment = Segment(0, 0, tensor.numel(), 0)
        _round_trip(segment, tensor, flat, tensor[-100:], flat[-100:])


def test_a_false_alignment_hint_would_be_caught(kernel):
    @triton.jit
    def hint(address):
        tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(tl.int8)), 16)

    Interpreted(hint)[(1,)](4096)
    with pytest.raises(Exception, match=r"false tl\.multiple_of"):
        Interpreted(hint)[(1,)](4104)


def test_a_write_past_the_end_would_be_caught():
    arena = Arena(CPU)
    tensor = arena.tensor((5,), torch.int32).zero_()
    arena.assert_guards_intact()
    tensor.as_strided((6,), (1,))[5] += 1
    with pytest.raises(AssertionError, match="wrote outside"):
        arena.assert_guards_intact()


def _geometry(tensor):
    return Geometry(tensor.dtype, tensor.shape, tensor.stride())


def _round_trip(segment, tensor, flat, in_tensor, in_flat):
    launcher = launch.Launcher([segment], [_geometry(tensor)], flat.dtype, CPU)
    values = Arena(CPU).tensor(in_flat.shape, flat.dtype)
    for pack, source, target in [(True, in_tensor, in_flat), (False, in_flat, in_tensor)]:
        source.copy_(values)
        target.zero_()
        launcher.run([tensor.data_ptr()], flat.data_ptr(), pack=pack)
        assert_same(target, values)
