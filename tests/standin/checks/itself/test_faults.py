"""With stock torch, the stand-in finds each fault that is planted."""

import contextlib
import re
import subprocess
import sys

import pytest
import standin
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from tests.support import ranks
from tests.support.gpus import on_gpus

PAUSE = 10**9  # Half a second.


@pytest.fixture
def planted():
    with standin.planted_faults():
        yield


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_wait_is_a_fault_even_if_the_values_are_right(waits, planted):
    side, x = torch.cuda.Stream(), torch.ones(9, device="cuda")
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.mul_(2)
    with (
        contextlib.nullcontext() if waits else pytest.raises(RuntimeError, match="race: aten::mul_")
    ):
        torch.cuda.synchronize()
    assert x.tolist() == [2] * 9


@pytest.mark.parametrize("recorded", [True, False])
def test_memory_reused_too_early_is_a_fault(recorded, planted):
    side, x = torch.cuda.Stream(), torch.ones(5 << 20, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(PAUSE)
        total = x.sum()
    if recorded:
        x.record_stream(side)
    del x
    torch.zeros(5 << 20, device="cuda")
    with contextlib.nullcontext() if recorded else pytest.raises(RuntimeError, match="race"):
        torch.cuda.synchronize()
    assert total.item() == (5 << 20 if recorded else 0)


@triton.jit(do_not_specialize_on_alignment=["x"])
def _double(x):
    places = tl.multiple_of(x + tl.arange(0, 1024), 16)
    tl.store(places, tl.load(places) * 2)


def test_a_false_alignment_hint_is_a_fault(planted):
    x = torch.ones(1025, device="cuda")
    _double[(1,)](x)
    assert x.sum().item() == 2049
    _double[(1,)](x[1:])
    with pytest.raises(RuntimeError, match="misaligned"):
        torch.cuda.synchronize()


def test_mixed_devices_are_refused():
    for other in "cpu", "cuda:1":
        with pytest.raises(RuntimeError, match="same device"):
            torch.ones(3, device="cuda:0") + torch.ones(3, device=other)


def test_a_kernel_that_cannot_run_is_not_skipped(planted):
    gates, state = torch.ones(1, 8, device="cuda"), torch.ones(1, 2, device="cuda")
    with pytest.raises(RuntimeError, match="cannot run"):
        torch.ops.aten._thnn_fused_lstm_cell(gates, gates, state)


def test_the_host_cannot_read_device_memory():
    x = torch.ones(3, device="cuda")
    with open("/proc/self/maps") as maps:
        rows = [line.replace("-", " ", 1).split() for line in maps]
    assert [row[2] for row in rows if int(row[0], 16) <= x.data_ptr() < int(row[1], 16)] == ["---p"]


def _unequal_counts(rank, world, device):
    with standin.planted_faults(), pytest.raises(RuntimeError, match="NCCL mismatch"):
        dist.all_reduce(torch.ones(3 + rank, device=device))
        torch.cuda.synchronize()


def test_ranks_that_disagree_are_a_fault():
    on_gpus("nccl", _unequal_counts)


UNNOTICED = """
import ctypes
driver, memory, side = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
driver.cudaMalloc(ctypes.byref(memory), ctypes.c_size_t(8))
driver.cudaStreamCreateWithFlags(ctypes.byref(side), 1)
for stream in None, side:
    driver.cudaMemsetAsync(memory, 0, ctypes.c_size_t(8), stream)
"""


def test_run_fails_for_a_fault_that_the_program_never_noticed():
    command = [ranks.ROOT / "tests/standin/run", sys.executable, "-c", UNNOTICED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert re.search(r"Faults on the stand-in:\n.* race: memset", done.stderr)
