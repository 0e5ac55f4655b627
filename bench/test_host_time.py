"""What a repeated pack costs the host, through the real launcher and a stub of the GPU's driver.

The stub leaves out the driver's own work: the launch call and, when addresses move, one small
transfer from pinned memory. `test_pack.py` measures the whole on a GPU.
"""

import itertools

import pytest
import torch

import fusedcomm as fc
from fusedcomm.measure.turns import in_turns
from fusedcomm.measure.workloads import WORKLOADS

pytest.importorskip("triton")

from tests.support.stub_driver import stub_driver

SETS_OF_ADDRESSES = 7  # More than any cache keeps.


@pytest.mark.benchmark(group="host time of a repeated pack")
@pytest.mark.parametrize("workload", ["one tensor", *WORKLOADS])
def test_host_time(benchmark, targets, workload):
    shapes = WORKLOADS[workload]().values() if workload in WORKLOADS else [(1024,)]
    # The memory is never touched, so it is never really allocated.
    sets = [[torch.empty(shape) for shape in shapes] for _ in range(SETS_OF_ADDRESSES)]
    moving = itertools.cycle(sets)
    with stub_driver() as driver:
        still, moved = fc.FusedBuffer(sets[0]), fc.FusedBuffer(sets[0])
        driver.runtime.recording = False
        calls = {
            "pack": lambda: still.pack(sets[0], 0.5),
            "unpack": lambda: still.unpack(sets[0]),
            "pack, addresses moving": lambda: moved.pack(next(moving), 0.5),
            "unpack, addresses moving": lambda: moved.unpack(next(moving)),
        }
        results = in_turns(calls, rounds=20, calls=20, warmup=SETS_OF_ADDRESSES)
        benchmark.pedantic(calls["pack"], rounds=20, iterations=20)
    for name, result in results.items():
        targets.at_most(
            f"host time (stub), {workload}: {name}",
            40 + 0.5 * len(shapes),
            result.host.median * 1e6,
            " us",
            f"spread {result.host.spread:.0%}",
        )
