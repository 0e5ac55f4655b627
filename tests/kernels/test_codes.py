"""The int8 and int4 kernels in Triton's interpreter and compiler, and their ATen path."""

import re

import pytest
import torch

from fusedcomm.buffers import layout
from fusedcomm.codecs.integers import aten
from fusedcomm.codecs.integers.codec import INT4, INT8
from fusedcomm.codecs.integers.quantizer import Quantizer
from fusedcomm.kernels.codes import BLOCK, TILE
from tests.kernels.cases import BF16, F16, F32, KINDS, Arena, short
from tests.kernels.code_cases import CodeCases

pytest.importorskip("triton")

from fusedcomm.kernels import formats
from tests.kernels.test_machine_code import cuobjdump, resources
from tests.support.interpreter import codes_interpreted
from tests.support.stub_driver import TARGETS, stub_driver

CPU = torch.device("cpu")
MOST_REGISTERS = 128  # Two programs to a multiprocessor.
both_codecs = pytest.mark.parametrize("codec", [INT8, INT4], ids=["int8", "int4"])


class TestInterpreter(CodeCases):
    @pytest.fixture
    def device(self, monkeypatch):
        monkeypatch.delattr(aten, "AtenQuantizer")
        monkeypatch.delattr(aten, "recode")
        # The interpreter runs no PTX, whatever GPU the machine has.
        monkeypatch.setattr(formats, "cuda_capability_geq", lambda *_: False)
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


def coder_of(codec, tensors, rows=2):
    shapes = [tensor.shape for tensor in tensors]
    spans = layout.whole(shape.numel() for shape in shapes)
    image = codec.lay_out(spans, list(map(codec.is_exact, shapes)), rows)
    return Quantizer(image, shapes, tensors[0].dtype, CPU), image.empty(CPU)


@both_codecs
def test_any_tensors_take_one_launch_of_each_kind_and_no_compiling(codec):
    arena = Arena(CPU)
    with stub_driver() as driver:
        codec.precompile(F32, CPU)
        variants, before = len(driver.kernels), len(driver.launches)
        for rows in (1, 2, 16):
            tensors = [arena.tensor((8, 16, 3, 3 + rows), F32, kind) for kind in KINDS]
            coder, buffer = coder_of(codec, [*tensors, torch.ones(5)], rows)
            coder.encode([*tensors, None], buffer, 1 / rows)
            codec.recode(coder.image.row, buffer, buffer[0])
            coder.decode([*tensors, None], buffer)
        assert len(driver.launches) - before == 3 * 3
        assert len(driver.kernels) == variants


@pytest.mark.parametrize(
    ("target", "dtype", "add"),
    [*((target, F32, False) for target in TARGETS), ("sm_90", BF16, True), ("sm_90", F16, False)],
    ids=short,
)
@both_codecs
def test_wide_accesses_and_no_spills(tmp_path, codec, target, dtype, add):
    tensors = [torch.ones(4, BLOCK, dtype=dtype)]
    with stub_driver(target) as driver:
        coder, buffer = coder_of(codec, tensors)
        coder.encode(tensors, buffer, residuals=[None] if add else None)
        coder.decode(tensors, buffer, add)
        codec.recode(coder.image.row, buffer)
    kernels = [launch.kernel for launch in driver.launches]
    # The 128-bit accesses of one thread, for each byte of an element.
    each = TILE * BLOCK / 16 / (kernels[0].metadata.num_warps * TARGETS[target].warp_size)
    size, code = dtype.itemsize, codec.bits // 8  # A thread's int4 codes are only 64 bits.
    widths = [(size + 4 * add, code + 4 * add), (code + size * add, size)]
    widths.append((2 * (code + 4), code + 4 * 4))
    for kernel, (read, written) in zip(kernels, widths, strict=True):
        registers, spilled, loads, stores = resources(kernel, target, tmp_path)
        assert spilled == 0
        assert registers <= MOST_REGISTERS
        assert loads >= int(read * each)
        assert stores >= int(written * each)
        if target.startswith("sm"):
            assert not re.search(r"\.ftz|\bfma\.|div\.(full|approx)", kernel.asm["ptx"])
        if target == "sm_100":  # No pair of products is added: see `formats._product`.
            products = re.findall(r"mul\.rn\.f32x2\s+(%\w+)", kernel.asm["ptx"])
            added = re.findall(r"(?:add|sub)\.rn\.f32x2\s+%\w+, (\S+), (\S+);", kernel.asm["ptx"])
            assert not any(operand in products for pair in added for operand in pair)
            assert "FFMA2" not in cuobjdump(kernel, tmp_path, "-sass")
