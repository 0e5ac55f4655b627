"""What the compiler made of the kernel: wide accesses where they are safe, and no spills."""

import heapq
import re
import subprocess
from collections import Counter

import pytest
import torch

from fusedcomm.buffers.copier import Copier
from fusedcomm.kernels.table import TILE_WORDS
from tests.kernels.cases import BF16, F16, F32, F64, end_to_end, short

triton = pytest.importorskip("triton")

from tests.support.stub_driver import TARGETS, stub_driver  # noqa: E402

# At 64 registers, four programs of 256 threads share a multiprocessor: enough loads in flight.
MOST_REGISTERS = 64
# Target, the tensors' dtypes, the buffer's, whether to pack, and whether to take stats.
VARIANTS = [
    *(
        (target, (F32,), BF16, pack, stats)
        for target in TARGETS
        for pack in (True, False)
        for stats in (True, False)
    ),
    *((target, (F32,), F32, True, False) for target in TARGETS),
    *(("sm_90", (dtype,), dtype, True, False) for dtype in (BF16, torch.int8, torch.int64)),
    ("sm_90", (F16, BF16, F32), F32, False, False),
    ("sm_90", (F64,), F16, True, False),
    ("sm_90", (F16,), BF16, False, True),  # The most values to a thread, and the most work on each.
]


def compiled(target, dtypes, flat_dtype, pack, stats):
    tensors = [torch.ones(1, dtype=dtype) for dtype in dtypes]
    with stub_driver(target) as driver:
        copier = Copier.of(end_to_end(tensors), tensors, flat_dtype)
        flat = torch.empty(len(tensors), dtype=flat_dtype)
        totals = torch.empty(2, dtype=F64) if stats else None
        (copier.pack if pack else copier.unpack)(tensors, flat, stats=totals)
        return driver.launches[0]


def cuobjdump(kernel, folder, *options):
    (folder / "move.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, *options, folder / "move.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def resources(kernel, target, folder):
    """Registers, spills, and the 128-bit loads and stores."""
    if target.startswith("sm"):
        code = cuobjdump(kernel, folder, "-sass", "-res-usage")
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", code).groups())
        loads, stores = (len(re.findall(rf"{op}\.E\S*\.128", code)) for op in ("LDG", "STG"))
    else:
        code = kernel.asm["amdgcn"]
        registers = int(re.search(r"\.vgpr_count:\s+(\d+)", code)[1])
        spills = re.findall(r"\.(?:.gpr_spill_count|private_segment_fixed_size):\s+(\d+)", code)
        assert len(spills) == 3
        spilled = sum(map(int, spills))
        loads, stores = (len(re.findall(rf"_{op}_dwordx4", code)) for op in ("load", "store"))
    return registers, spilled, loads, stores


@pytest.mark.parametrize(("target", "dtypes", "flat_dtype", "pack", "stats"), VARIANTS, ids=short)
def test_wide_accesses_and_no_spills(tmp_path, target, dtypes, flat_dtype, pack, stats):
    launch = compiled(target, dtypes, flat_dtype, pack, stats)
    kernel = launch.kernel
    registers, spilled, loads, stores = resources(kernel, target, tmp_path)
    assert spilled == 0
    assert registers <= MOST_REGISTERS

    # Just so many that each thread moves its share of a block, of a shared block and of a tile,
    # for each dtype.
    threads = kernel.metadata.num_warps * TARGETS[target].warp_size
    block = launch.arguments["BLOCK"]
    words = (2 * block + min(block, TILE_WORDS)) // threads
    in_tensors = sum(words * dtype.itemsize // 16 for dtype in dtypes)
    in_flat = len(dtypes) * (words * flat_dtype.itemsize // 16)
    expected = (in_tensors, in_flat) if pack else (in_flat, in_tensors)
    assert min(expected) > 0
    if target.startswith("sm"):
        assert (loads, stores) == expected
    else:  # AMD needs no alignment, and also merges neighbouring words of the table.
        assert loads >= expected[0]
        assert stores >= expected[1]


def waits_before_wide_loads(sass):
    """How often a thread must wait for the table before it reaches each path's 128-bit loads.

    Instructions issue in order, and the first to name the register of a pending load waits. All
    loads that are pending then are taken to arrive together. Each count is the least of any route.
    """
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,})\*/\s+(.*?) ?;", sass)}
    found, seen, routes = {}, set(), [(0, 0, frozenset())]
    while routes:
        waits, at, pending = heapq.heappop(routes)
        if (at, pending) in seen:
            continue
        seen.add((at, pending))
        guard, name, operands = re.match(r"(@\S+ )?(\S+)(.*)", code[at]).groups()
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if pending.intersection(registers):
            waits, pending = waits + 1, frozenset()
        if name.startswith("LDG") and ".128" in name:
            found.setdefault(at, waits)
            continue
        if name.startswith("LDG"):
            pending |= {registers[0], registers[0] + (".64" in name)}
        if name.startswith("BRA"):
            heapq.heappush(routes, (waits, int(operands.split()[-1], 16), pending))
        if guard or "," in operands or not name.startswith(("BRA", "EXIT", "RET")):
            heapq.heappush(routes, (waits, at + 16, pending))
    return sorted(found.values())


@pytest.mark.parametrize(
    ("target", "dtypes", "flat_dtype", "pack", "stats"),
    [variant for variant in VARIANTS if variant[0].startswith("sm") and variant[1] == (F32,)],
    ids=short,
)
def test_few_dependent_loads_precede_the_data(tmp_path, target, dtypes, flat_dtype, pack, stats):
    kernel = compiled(target, dtypes, flat_dtype, pack, stats).kernel
    contiguous, *others = waits_before_wide_loads(cuobjdump(kernel, tmp_path, "-sass"))
    assert contiguous == 2  # The block's entry, and the tensor's address.
    assert len(others) == 2
    assert max(others) <= 4


@pytest.mark.parametrize("pack", [True, False])
def test_only_the_aligned_branches_carry_hints(pack):
    """A hint that reached another access would make it wide, and fault on a misaligned tensor."""
    kernel = compiled("sm_90", (F32,), BF16, pack, False).kernel
    assert kernel.asm["ttir"].count("tt.divisibility") == 3 * 2
    vectors = Counter(re.findall(r"\b(ld|st)\.global\S*\.(v\d)\.", kernel.asm["ptx"]))
    wide, narrow = ("ld", "st") if pack else ("st", "ld")
    assert vectors == {(wide, "v4"): 3 * 4, (narrow, "v4"): 3 * 2}


def test_casts_round_to_nearest_by_way_of_fp32_and_keep_denormals():
    """The interpreter's arithmetic is numpy's, so it cannot show this."""
    for dtypes, flat_dtype, expected in [
        ((F32,), BF16, {"cvt.rn.bf16.f32", "cvt.rn.f32.f64"}),
        ((F64,), F16, {"cvt.rn.f16.f32", "cvt.rn.f32.f64"}),
    ]:
        ptx = compiled("sm_90", dtypes, flat_dtype, True, False).kernel.asm["ptx"]
        casts = set(re.findall(r"cvt\S*\.b?f\d+(?:x2)?\.f\d+", ptx))
        assert {cast.replace("x2", "") for cast in casts} - {"cvt.f64.f32"} == expected
        assert ".ftz" not in ptx
