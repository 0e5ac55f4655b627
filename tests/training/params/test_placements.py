"""A placement per parameter: by name, local, chosen by the planner, and changed while training."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import fusedcomm as fc
from fusedcomm.codecs import registry
from fusedcomm.runtime import program_order
from fusedcomm.training.api import training_state
from fusedcomm.training.comm import reduce
from fusedcomm.training.comm.gather import Gather
from fusedcomm.transport.routes import Route, Routes
from tests.support import ranks
from tests.support.delays import delayed
from tests.support.streams import simulated
from tests.training.harness import MODES, STEPS, Net, Run, assert_same, outcome, quick_plans

MIXED = {"": "optimizer", "middle": "parameters", "middle.bias": "none", "gain": "none"}
EVERY = MODES | {"mixed": {"shard": MIXED, "overlap_forward": True}}


def same_as_ddp(rank, world, loop, modes=EVERY, simulate=False):
    expected, _ = outcome(loop, rank, world, None)
    for seed, mode in enumerate(modes):
        try:
            assert_same(outcome(loop, rank, world, EVERY[mode], simulate, seed)[0], expected)
        except Exception as error:
            error.add_note(f"in the mode {mode!r}")
            raise


def _by_name(rank, world):
    run = Run(rank, world, EVERY["mixed"])
    with quick_plans():
        model, optimizer = run.build()
        run.train(model, optimizer)
    plan = fc.plan_of(model)
    placed = dict(zip((entry.name for entry in plan.parameters), plan.placements))
    assert (placed["middle.weight"], placed["middle.bias"]) == ("parameters", "none")
    assert (placed["gain"], placed["out.weight"]) == ("none", "optimizer")
    sizes = [each.numel() for each in optimizer.param_groups[0]["params"]]
    assert sizes == [1, 20, 2, 111, 13, 51, 9]
    with pytest.raises(fc.FusedCommError, match="freed outside a pass"):
        model.middle.weight.sum()
    actual = run.result()

    def loop(run):
        run.train(*run.build())

    assert_same(actual, outcome(loop, rank, world, None)[0])
    assert_same(outcome(loop, rank, world, {**run.options, "plan": plan})[0], actual, tolerance=0)


def test_the_longest_name_wins_and_the_plan_can_be_replayed():
    ranks.run(2, _by_name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": {"midle": "optimizer"}}, "'midle'; did you mean 'middle'"),
        ({"shard": {"out": "optimiser"}}, "did you mean 'optimizer'"),
        ({"shard": "paramters"}, "did you mean 'parameters'"),
        ({"budget_bytes": "1GB"}, 'expected shard="auto"'),
        ({"drift": True}, "drift: expected"),
    ],
)
def test_a_slip_is_named(options, message):
    model = Net()
    with pytest.raises(fc.InputError, match=message):
        fc.parallelize(model, optim.SGD(model.parameters()), **options)


def _adafactor_beside_shards(run):
    torch.manual_seed(run.rank)
    model = Net()
    rest = [p for p in model.parameters() if p is not model.middle.weight]
    optimizers = [optim.Adafactor([model.middle.weight], 0.01), optim.AdamW(rest, 0.01)]
    net = run.wrap(model, optimizers)
    for step in range(STEPS):
        net(run.batch(step)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()


def _whole_matrices(rank, world):
    expected, _ = outcome(_adafactor_beside_shards, rank, world, None)
    for shard in ({"": "parameters", "middle.weight": "none"}, "auto"):
        assert_same(outcome(_adafactor_beside_shards, rank, world, {"shard": shard})[0], expected)


def test_an_optimizer_that_needs_whole_matrices_may_serve_the_replicated_part():
    ranks.run(2, _whole_matrices)


class Experts(Net):
    """Each rank's own has another size."""

    def __init__(self):
        super().__init__()
        size = 4 + (dist.get_rank() if dist.is_initialized() else 0)
        self.experts = nn.Sequential(nn.Linear(3, size), nn.BatchNorm1d(size), nn.Linear(size, 3))

    def forward(self, x):
        return self.experts(super().forward(x))


def _with_experts(ignoring):
    model = Experts()
    if ignoring:
        names = [f"experts.{name}" for name in model.experts.state_dict()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return model


def _local(rank, world, folder):
    def loop(run, ignoring=True):
        model, optimizer = run.build(
            lambda: _with_experts(ignoring), lambda ps: optim.SGD(ps, 0.1, 0.9)
        )
        run.train(model, optimizer)
        run.see(run.model.experts[1].running_mean)
        if run.options is None:  # `result` would broadcast them.
            run.model.experts[1]._buffers.clear()
        return model, optimizer

    expected, _ = outcome(loop, rank, world, None)
    for options in MODES.values():
        named = {**options, "shard": {"": options.get("shard", "none"), "experts": "local"}}
        for actual, _ in (
            outcome(loop, rank, world, options),
            outcome(lambda run: loop(run, False), rank, world, named),
        ):
            actual["weights"] = {name: actual["weights"][name] for name in expected["weights"]}
            assert_same(actual, expected)

    first, second = (Run(rank, world, {"shard": shard}) for shard in ("parameters", "none"))
    with quick_plans():
        fc.save_checkpoint(folder, *loop(first))
        model, optimizer = second.build(
            lambda: _with_experts(True), lambda ps: optim.SGD(ps, 0.1, 0.9)
        )
    fc.load_checkpoint(folder, model, optimizer)
    second.seen = first.seen
    assert_same(second.result(), first.result(), tolerance=0)

    model.zero_grad()
    model(second.batch(0)).sum().backward()
    own = sum(p.grad.square().sum() for p in model.experts.parameters())
    shared = sum(p.grad.square().sum() for p in model.parameters()) - own
    dist.all_reduce(own)
    torch.testing.assert_close(fc.clip_grad_norm_(model, 1.0), (shared + own).sqrt())


def test_local_parameters_are_each_rank_s_own_in_training_clipping_and_checkpoints(tmp_path):
    ranks.run(2, _local, tmp_path)
    model = _with_experts(True)
    fc.parallelize(model, None)
    with pytest.raises(fc.InputError, match="local parameters of 2 ranks"):
        fc.load_checkpoint(tmp_path, model)


class Table(Net):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(9, 6, sparse=sparse)

    def forward(self, x):
        return super().forward(x + self.table(x.argmax(1)))


def _sparse(rank, world, folder):
    def loop(run, sparse):
        def build():
            return run.build(lambda: Table(sparse), lambda ps: optim.SGD(ps, 0.1, 0.9))

        with delayed(rank):  # So that some steps run while averages are on their way.
            run.train(*build())
        fc.report(run.model)
        fc.save_checkpoint(folder, run.model, run.optimizer)
        run.close()
        model, optimizer = build()
        fc.load_checkpoint(folder, model, optimizer)
        run.train(model, optimizer, steps=range(2))

    for options in MODES.values():
        named = {**options, "shard": {"": options.get("shard", "none"), "table": "local"}}
        actual, _ = outcome(lambda run: loop(run, True), rank, world, named)
        expected, _ = outcome(lambda run: loop(run, False), rank, world, named)
        assert_same({"weights": actual["weights"]}, expected)


def test_a_local_table_trains_the_same_with_sparse_gradients_and_momentum(tmp_path):
    ranks.run(2, _sparse, tmp_path)


def _late_buffer(rank, world):
    def make():
        model = Net()
        model.register_buffer("cache", None)
        return model

    run = Run(rank, world, {"shard": {"cache": "local", "out": "local"}})
    with quick_plans():
        model, optimizer = run.build(make)
    model.cache, model.out = torch.full((1 + rank,), rank), nn.Linear(13, 3)
    model.out.register_buffer("count", torch.tensor(rank))
    run.train(model, optimizer, steps=range(3))
    assert model.cache.tolist() == [rank] * (1 + rank) and model.out.count == rank


def test_what_comes_later_under_a_local_name_is_local_too():
    ranks.run(2, _late_buffer)


def _deep():
    return nn.Sequential(*(nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(12)))


def _auto(rank, world):
    def loop(run):
        run.train(*run.build(_deep, lambda ps: optim.AdamW(ps, 0.01, eps=1e-3)), 2, 48)
        if run.options is not None:
            plans.append(fc.plan_of(run.model))

    plans, model = [], _deep()
    with pytest.raises(fc.InputError, match="least budget") as refusal:
        fc.parallelize(model, optim.AdamW(model.parameters()), "auto", budget_bytes=1000)
    least = int(re.search(r"does is (\d+)", str(refusal.value))[1])
    expected, _ = outcome(loop, rank, world, None)
    for budget in (least, int(1.35 * least), "1GiB"):
        options = {"shard": "auto", "budget_bytes": budget, "overlap_forward": True}
        assert_same(outcome(loop, rank, world, options)[0], expected)
    assert "parameters" in plans[0].placements and "parameters" not in plans[2].placements
    assert_same(outcome(loop, rank, world, {"shard": "auto", "plan": plans[1]})[0], expected)


def test_auto_fits_the_budget_and_names_the_least_that_it_can():
    ranks.run(3, _auto)


def _unfreezing(run):
    """DDP can only thaw what was trained when it was made."""

    def freeze(model):
        for part in (model.first, model.gain):
            part.requires_grad_(False)
        return model

    torch.manual_seed(run.rank)
    model = Net() if run.options is None else freeze(Net())
    optimizer = optim.AdamW([*model.out.parameters(), *model.middle.parameters(), model.gain], 0.01)
    net = run.wrap(model, optimizer, find_unused_parameters=True)
    freeze(model)
    run.train(net, optimizer, steps=range(6))
    model.first.requires_grad_(True)
    optimizer.add_param_group({"params": model.first.parameters(), "lr": 0.02})
    run.train(net, optimizer, steps=range(6, 8))
    model.gain.requires_grad_(True)
    run.train(net, optimizer, steps=range(8, 14))
    assert run.options is None or all(p.trainable for p in fc.plan_of(model).parameters)


@pytest.mark.parametrize("simulate", [False, True])
def test_unfreezing_later_and_adding_a_group(simulate):
    ranks.run(2, same_as_ddp, _unfreezing, simulate=simulate)


def _groups_edited_by_hand(run):
    torch.manual_seed(run.rank)
    model = Net()
    optimizer = optim.SGD(model.out.parameters(), 0.1, 0.9)
    net = run.wrap(model, optimizer)
    for step in range(STEPS):
        if step == 5:
            optimizer.param_groups[0]["params"].extend(model.middle.parameters())
        net.zero_grad()
        net(run.batch(step)).square().mean().backward()
        optimizer.step()


def test_a_group_that_is_edited_by_hand():
    ranks.run(2, same_as_ddp, _groups_edited_by_hand)


class Headless(Net):
    def forward(self, x, chunks=0):
        hidden = self.gain * self.middle(self.first(x).tanh())
        return (
            sum(self.out(part).square().sum() for part in hidden.chunk(chunks))
            if chunks
            else hidden
        )


def _chunked_loss(run):
    net, optimizer = run.build(Headless, lambda ps: optim.SGD(ps, 0.02))
    model = run.model
    for step in range(STEPS + 2):
        optimizer.zero_grad()
        if step == 9 and run.options is not None:
            meetings = training_state(model).queue._barriers
        if run.options is None:
            loss = net(run.batch(step), 2)
        else:
            loss = sum(model.out(part).square().sum() for part in net(run.batch(step)).chunk(2))
        loss.backward()
        optimizer.step()
    assert run.options is None or training_state(model).queue._barriers == meetings
    with torch.no_grad():  # As a hand-written `generate` does.
        for _ in range(2):
            run.see(model.out(model.middle(model.first(run.batch(0)))))


@pytest.mark.parametrize("simulate", [False, True])
def test_a_submodule_may_be_called_outside_the_model_and_steady_steps_hold_no_meeting(simulate):
    ranks.run(2, same_as_ddp, _chunked_loss, ["parameters", "mixed"], simulate)


def _buffers(rank, world):
    def make():
        model = nn.Linear(6, 3)
        model.register_buffer("count", torch.tensor(10.0 * (rank + 1)))
        return model

    seen = []
    for options in ({}, {"forward_sync_buffers": False}, {"broadcast_buffers": False}):
        run = Run(rank, world, options)
        with quick_plans():
            model, optimizer = run.build(make)
        model.count += rank
        run.train(model, optimizer, steps=range(2))
        seen.append(model.count.item())
    return seen


def test_forward_sync_buffers_off_still_broadcasts_at_set_up():
    assert ranks.run(2, _buffers) == [[10, 10, 10], [10, 11, 21]]


def _flag(run):
    net, optimizer = run.build()
    for step in range(2 * STEPS):
        net.require_backward_grad_sync = step % 2 == 1
        net(run.batch(step)).square().mean().backward()
        if step % 2:
            optimizer.step(), optimizer.zero_grad()
    with net.no_sync():
        assert net.require_backward_grad_sync is False
    assert net.require_backward_grad_sync is True


def test_require_backward_grad_sync():
    ranks.run(2, same_as_ddp, _flag)


@pytest.mark.parametrize("world", [2, 3, 8, 64])
@pytest.mark.parametrize(
    ("dtype", "wire_dtype"),
    [(torch.float32, torch.bfloat16)]
    + [
        (d, None)
        for d in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
    ],
    ids=str,
)
def test_every_region_of_a_transfer_starts_on_a_line(world, dtype, wire_dtype):
    """The transfers are made as rank 0 of that many would, and are never launched."""
    model = nn.ParameterList(torch.ones(n, dtype=dtype) for n in (1, 33, 768, 50257, 5))
    fc.parallelize(model, None)
    params = training_state(model).params
    wire = mock.Mock(
        spec=program_order.ProgramOrderQueue,
        session=mock.Mock(routes=Routes(*[Route(0, world)] * 2)),
    )
    ranges = [reduce.Range(p, 1001 if p.numel > 1001 else 0, p.numel) for p in params]
    with simulated():
        copiers = []
        for placement in ("none", "optimizer"):
            for param in params:
                param.place(placement)
            codec = registry.find(wire_dtype, casts=True)
            reducer = reduce.Reduce(wire, ranges, codec, extra=130).reducer
            copiers += [(each, wire_dtype or dtype) for each in (reducer.packer, reducer.unpacker)]
        (part,) = Gather(wire, ranges).parts
        copiers += [(part.gatherer.packer, dtype), (part.gatherer.unpacker, dtype)]
    for copier, travelling in copiers:
        assert copier.layout.numel * travelling.itemsize % 128 == 0
        filled = [segment for segment in copier.layout.segments if segment.tensor >= 0]
        assert filled and all(s.offset * travelling.itemsize % 128 == 0 for s in filled)
    for copier, travelling in (copiers[0], copiers[3], copiers[4]):  # Wholes, and shards.
        filled = [segment for segment in copier.layout.segments if segment.tensor >= 0]
        assert all(s.start * travelling.itemsize % 128 == 0 for s in filled)
