"""The benchmarks' own code: a contender that does less than the others would win unfairly."""

import gc

import pytest
import torch

import fusedcomm as fc
from fusedcomm.measure import pack, turns
from fusedcomm.measure.workloads import WORKLOADS, make_tensors

JOBS = [
    pack.round_trip,
    pack.pack,
    pack.unpack,
    pack.pack_shards,
    pack.cast_scale_norm,
    pack.drop_in,
]


@pytest.mark.parametrize("make_job", JOBS, ids=lambda job: job.__name__)
def test_every_contender_does_the_same_job(make_job):
    job = make_job([torch.randn(shape) for shape in [(9, 3, 2, 2), (5,), (100, 100)]])
    job.verify()
    assert set(turns.in_turns(job.contenders, rounds=1)) == {pack.OURS, pack.COPY, *job.peers}
    idle = job.peers[0]
    result = job.contenders[idle]()
    job.contenders[idle] = lambda: [tensor + 1 for tensor in result]
    with pytest.raises(fc.FusedCommError, match=f"{idle} give different results"):
        job.verify()


def test_workloads_have_the_real_models_sizes():
    sizes = {
        name: (len(shapes()), sum(torch.Size(shape).numel() for shape in shapes().values()))
        for name, shapes in WORKLOADS.items()
    }
    assert sizes == {
        "resnet50": (161, 25_557_032),
        "densenet201": (604, 20_013_928),
        "gpt2": (148, 124_439_808),
        "2000x256": (2000, 512_000),
    }
    with pytest.raises(fc.InputError, match="expected one of resnet50"):
        make_tensors("resnet")


def test_turns_alternate_and_charge_each_contender_its_own_time(monkeypatch):
    log = []
    costs = {"a": 1.0, "b": 3.0, "barrier": 100.0}
    monkeypatch.setattr(turns, "perf_counter", lambda: sum(costs[name] for name in log))
    contenders = {name: lambda name=name: log.append(name) for name in "ab"}
    results = turns.in_turns(
        contenders, rounds=2, calls=2, warmup=0, before=lambda: log.append("barrier")
    )
    assert "".join(name for name in log if name != "barrier") == "aabbbbaa"
    assert (results["a"].wall.median, results["b"].wall.median) == (1.0, 3.0)
    assert turns.speedup(results["a"].wall, results["b"].wall) == 3.0
    assert gc.isenabled()
    assert turns.Timing((1.0, 2.0, 3.0, 4.0, 5.0)).spread == pytest.approx(2 / 3)
