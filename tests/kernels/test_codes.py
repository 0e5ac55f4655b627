"""The int8 wire's kernels in Triton's interpreter and compiler, and its ATen path."""

import re

import pytest
import torch

from fusedcomm.buffers import layout
from fusedcomm.codecs.int8 import aten
from fusedcomm.codecs.int8.codec import INT8
from fusedcomm.codecs.int8.quantizer import Quantizer
from fusedcomm.kernels.codes import BLOCK, TILE
from tests.kernels.cases import BF16, F16, F32, KINDS, Arena, short
from tests.kernels.code_cases import CodeCases

pytest.importorskip("triton")

from tests.kernels.test_machine_code import resources
from tests.support.interpreter import codes_interpreted
from tests.support.stub_driver import TARGETS, stub_driver

CPU = torch.device("cpu")
MOST_REGISTERS = 128  # Two programs to a multiprocessor.


class TestInterpreter(CodeCases):
    @pytest.fixture
    def device(self, monkeypatch):
        monkeypatch.delattr(aten, "AtenQuantizer")
        monkeypatch.delattr(aten, "recode")
        with codes_interpreted():
            yield CPU

    @pytest.fixture
    def seeds(self):
        return 4


class TestAten(CodeCases):
    @pytest.fixture(params=[3, 512])
    def device(self, request, monkeypatch):
        monkeypatch.setattr(aten, "_CPU_BLOCKS", request.param)
        return CPU

    @pytest.fixture
    def seeds(self):
        return 24


def coder_of(tensors, rows=2):
    shapes = [tensor.shape for tensor in tensors]
    spans = layout.whole(shape.numel() for shape in shapes)
    image = INT8.lay_out(spans, list(map(INT8.is_exact, shapes)), rows)
    return Quantizer(image, shapes, tensors[0].dtype, CPU), image.empty(CPU)


def test_any_tensors_take_one_launch_of_each_kind_and_no_compiling():
    arena = Arena(CPU)
    with stub_driver() as driver:
        INT8.precompile(F32, CPU)
        variants, before = len(driver.kernels), len(driver.launches)
        for rows in (1, 2, 16):
            tensors = [arena.tensor((8, 16, 3, 3 + rows), F32, kind) for kind in KINDS]
            coder, buffer = coder_of([*tensors, torch.ones(5)], rows)
            coder.encode([*tensors, None], buffer, 1 / rows)
            INT8.recode(coder.image.row, buffer, buffer[0])
            coder.decode([*tensors, None], buffer)
        assert len(driver.launches) - before == 3 * 3
        assert len(driver.kernels) == variants


@pytest.mark.parametrize(
    ("target", "dtype", "add"),
    [*((target, F32, False) for target in TARGETS), ("sm_90", BF16, True), ("sm_90", F16, False)],
    ids=short,
)
def test_wide_accesses_and_no_spills(tmp_path, target, dtype, add):
    tensors = [torch.ones(4, BLOCK, dtype=dtype)]
    with stub_driver(target) as driver:
        coder, buffer = coder_of(tensors)
        coder.encode(tensors, buffer, residuals=[None] if add else None)
        coder.decode(tensors, buffer, add)
        INT8.recode(coder.image.row, buffer)
    kernels = [launch.kernel for launch in driver.launches]
    # The 128-bit accesses of one thread, for each byte of an element.
    each = TILE * BLOCK / 16 / (kernels[0].metadata.num_warps * TARGETS[target].warp_size)
    size = dtype.itemsize
    widths = [(size + 4 * add, 1 + 4 * add), (1 + size * add, size), (2 * (1 + 4), 1 + 4 * 4)]
    for kernel, (read, written) in zip(kernels, widths, strict=True):
        registers, spilled, loads, stores = resources(kernel, target, tmp_path)
        assert spilled == 0
        assert registers <= MOST_REGISTERS
        assert loads >= int(read * each)
        assert stores >= int(written * each)
        if target.startswith("sm"):
            assert not re.search(r"\.ftz|\bfma\.|div\.(full|approx)", kernel.asm["ptx"])
