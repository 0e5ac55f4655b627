"""The bytes that a training step puts on the link, read from the interface."""

import pytest
import torch
import torch.distributed as dist

from bench.ranks import on_ranks, once
from fusedcomm.measure import network
from fusedcomm.measure.train import Contender, make_workload

PAIRS = {
    "fc none overlap int8": "DDP 25 MB",
    "fc optimizer overlap int8": "DDP 25 MB",
    "DDP 25 MB int8": "DDP 25 MB",
    "fc none overlap int4": "DDP 25 MB",
    "fc optimizer overlap int4": "DDP 25 MB",
    "DDP 25 MB int4": "DDP 25 MB",
    "fc parameters int8": "fc parameters",
}


def sent():
    workload, found = make_workload("small-transformer", 0.1, torch.device("cpu")), {}
    for name in dict.fromkeys([*PAIRS.values(), *PAIRS]):
        contender, marks = Contender(name, workload, clip=True), []
        contender.warm_up()
        for steps in (0, 3):
            for _ in range(steps):
                contender.step()
            contender.finish()
            dist.barrier()
            marks.append(network.sent_bytes())
        found[name] = (marks[1] - marks[0]) / 3
    return found


def test_bytes(benchmark, targets):
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    _, [found, _] = once(benchmark, on_ranks, 2, sent, 10)
    for name, peer in PAIRS.items():
        target, ratio = f"bytes of {name}, over {peer}", found[name] / found[peer]
        detail = f"{found[name] / 1e6:.2f} MB a step"
        if "parameters" in name:  # Its weights have no lasting copy, and so travel as they are.
            targets.record(target, "", f"{ratio:.3f}x", detail=detail)
        else:
            most = 0.15 if "int4" in name else 0.3
            targets.record(target, f"< {most}x", f"{ratio:.3f}x", ratio < most, detail)
