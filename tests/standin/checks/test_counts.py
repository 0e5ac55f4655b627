"""What a steady step asks of the device, and which devices a rank opens."""

import pytest
import standin
import torch

import fusedcomm as fc
from tests.codecs.test_quantized_training import FEEDBACK
from tests.support import ranks
from tests.support.gpus import on_gpus
from tests.support.stress import stress
from tests.training import wires
from tests.training.harness import MODES, Run, compare, quick_plans
from tests.training.loops import LOOPS

WARM_UP, COUNTED = 15, 10


def _steady_steps(rank, world, device, mode):
    run = Run(rank, world, MODES[mode], device)
    with quick_plans():
        model, optimizer = run.build()
        batch = run.batch(0)
        run.batch = lambda *_: batch  # An upload is a synchronisation, but not ours.
        run.train(model, optimizer, steps=range(WARM_UP))
        before = standin.counters()
        run.train(model, optimizer, steps=range(COUNTED))
        after = standin.counters()
        for _ in range(COUNTED):  # torch's pool of pinned memory grows with the host's lead.
            torch.cuda.synchronize()
            run.train(model, optimizer, steps=[0])
        pinned = standin.counters()["host alloc"] - after["host alloc"]
        operations = len(fc.plan_of(model).operations)
        run.close()
    torch.cuda.synchronize()
    per_step = {name: (after[name] - before[name]) / COUNTED for name in after}
    return {
        **per_step,
        "pinned": pinned,
        "shard": run.shard,
        "operations": operations,
        "contexts": standin.contexts(),
    }


@pytest.fixture(scope="module", params=MODES)
def steps(request):
    """For each rank, the counts of one step."""
    return on_gpus("nccl", _steady_steps, request.param)


def test_the_host_never_waits_for_the_device(steps):
    assert [(step["sync"], step["blocking copy"]) for step in steps] == [(0, 0)] * len(steps)


def test_no_device_memory_is_allocated(steps):
    assert [step["malloc"] for step in steps] == [0] * len(steps)


def test_no_memory_is_pinned_unless_the_host_gets_further_ahead(steps):
    assert [step["pinned"] for step in steps] == [0] * len(steps)


def test_an_operation_is_one_collective(steps):
    norms = steps[0]["shard"] != "none"  # With shards, one more adds up the table of norms.
    assert [step["nccl"] for step in steps] == [step["operations"] + norms for step in steps]


def test_an_operation_takes_at_most_a_pack_and_an_unpack(steps):
    assert all(step["triton"] for step in steps)
    # With whole weights, one more cuts the shards from them, so that no edit to them is lost.
    cutting = steps[0]["shard"] == "optimizer"
    assert all(step["triton"] <= 2 * step["operations"] + cutting for step in steps)


def test_a_rank_opens_only_its_own_device(steps):
    assert [step["contexts"] for step in steps] == [[0], [1]]


def _waits_of_clipping(rank, world, device, options, scaled):
    run = Run(rank, world, options, device)
    scaler = torch.amp.GradScaler(enabled=scaled)
    with quick_plans():
        model, optimizer = run.build(optimizer=lambda ps: torch.optim.SGD(ps, 0.1, 0.9))
        batch, counts = run.batch(0), []
        for _ in range(WARM_UP + COUNTED):
            scaler.scale(model(batch).square().mean()).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            counts.append(standin.counters())
        run.close()
    torch.cuda.synchronize()
    first, last = counts[WARM_UP - 1], counts[-1]
    return [last[name] - first[name] for name in ("sync", "blocking copy", "malloc")]


def _clipping_beside_ddp(rank, world, device, scaled):
    theirs = _waits_of_clipping(rank, world, device, None, scaled)
    assert any(theirs) == scaled
    for mode, options in MODES.items():
        assert _waits_of_clipping(rank, world, device, options, scaled) == theirs, mode


@pytest.mark.parametrize("scaled", [False, True])
def test_clipping_and_a_scaler_wait_no_more_than_under_ddp(scaled):
    on_gpus("nccl", _clipping_beside_ddp, scaled)


def _on_nccl_alone(rank, world, use, folder):
    torch.cuda.set_device(device := torch.device("cuda", rank))
    if use == "parallelize":
        compare(rank, world, LOOPS["plain_sgd"], seed=0, device=device)
    elif use == "Scheduler":
        stress(rank, world, 1, device, cases=6, timeline=str(folder / "trace.json"))
    elif use == "blocking":
        fc.all_reduce([torch.ones(3, device=device)])
        fc.broadcast([torch.ones(3, device=device)], src=0, check=True)
    else:
        assert len(fc.ragged.all_gather(torch.ones(1 + rank, device=device))) > 1
    torch.cuda.synchronize(device)
    return standin.contexts()


@pytest.mark.parametrize("use", ["parallelize", "Scheduler", "blocking", "ragged"])
def test_so_does_a_rank_of_a_group_without_gloo(use, tmp_path):
    assert ranks.run(2, _on_nccl_alone, use, tmp_path, backend="nccl") == [[0], [1]]


def _all_used():
    model = wires.Wide()
    del model.unused
    return model


def _steady_codes(rank, world, device):
    found = []
    for mode in ("replicated, overlap", "optimizer, overlap", "parameters"):
        run = Run(rank, world, {**MODES[mode], **FEEDBACK}, device)
        with quick_plans():
            model, optimizer = run.build(_all_used)
            batch = run.batch(0, 2, 7, 4, 4)
            run.batch = lambda *_, batch=batch: batch
            run.train(model, optimizer, steps=range(8))
            before = standin.counters()
            run.train(model, optimizer, steps=range(3))
            after = standin.counters()
        step = {name: (after[name] - before[name]) / 3 for name in after}
        found.append((step, len(fc.plan_of(model).operations)))
        run.close()
    return found


def test_on_the_int8_wire_the_host_never_waits_and_an_operation_is_three_launches():
    for step, operations in on_gpus("nccl", _steady_codes)[0]:
        assert (step["sync"], step["blocking copy"]) == (0, 0)
        assert operations < step["triton"] <= 3 * operations + 1
