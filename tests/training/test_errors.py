"""What cannot give DDP's result raises, on every rank, and says why."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import fusedcomm as fc
from fusedcomm.planning.plan import Operation, Part
from fusedcomm.training.api import training_state
from fusedcomm.transport.peers import Peers
from tests.support import ranks
from tests.training.harness import MODES, Net, Run, quick_plans
from tests.training.loops import Branches, Lion, Mapped

SHARDS = ["optimizer", "parameters"]


def _trained(rank, world, options, make=Net, steps=6, **more):
    run = Run(rank, world, {**options, **more})
    with quick_plans(seed=3):
        model, optimizer = run.build(make)
        run.train(model, optimizer, steps=range(steps))
    return run, model, optimizer


class Normalized(Lion):
    def step(self, closure=None):
        for group in self.param_groups:
            norm = sum(p.grad.norm() for p in group["params"])
            for p in group["params"]:
                p.data.sub_(p.grad / norm, alpha=group["lr"])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.LazyLinear(2), {}, "'weight': .* lazy module"),
        (lambda: nn.Linear(2, 2, device="meta"), {}, "'weight': .* meta device"),
        (lambda: Net().requires_grad_(False), {}, "requires a gradient, got none"),
        (Net, {"shard": "all"}, "shard: expected .* got 'all'"),
        (Net, {"wire_dtype": torch.uint8}, "wire_dtype: expected .* torch.uint8"),
        (Net, {"memory_limit_bytes": 5}, 'expected shard="parameters"'),
        (Net, {"shard": "parameters", "memory_limit_bytes": 500}, "at least 884 .*'middle.weight'"),
        (Net, {"timeout": -1}, "timeout: expected"),
    ],
)
def test_refused_at_set_up(make, options, message):
    model = make()
    with pytest.raises(fc.InputError, match=message):
        fc.parallelize(model, optim.SGD(model.parameters()), **options)
    assert not model._forward_pre_hooks or isinstance(model, nn.LazyLinear)


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("kind", [optim.LBFGS, Normalized])
def test_an_optimizer_that_couples_parameters_is_refused(shard, kind):
    model = nn.Linear(4, 4, bias=False)
    with pytest.raises(fc.InputError, match=f"{kind.__name__} cannot be sharded"):
        fc.parallelize(model, kind(model.parameters(), lr=0.1), shard)


def test_only_a_parallelized_model_is_taken_and_only_once():
    _, model, optimizer = _trained(0, 1, {})
    with pytest.raises(fc.InputError, match="already parallelized"):
        fc.parallelize(model, optimizer)
    with pytest.raises(fc.InputError, match=r"expected a model from fc\.parallelize"):
        fc.synchronize(Net())
    other = Branches()
    with pytest.raises(fc.InputError, match=r"another model: .*'sometimes\.weight'"):
        fc.parallelize(other, None, plan=fc.plan_of(model))


def _differ(rank, world):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + rank), nn.Linear(9, 9 + rank))
    with pytest.raises(fc.MismatchError, match=r"'1.weight' is 6 .* rank 0; 8 .* rank 1"):
        fc.parallelize(model, None)
    with pytest.raises(fc.MismatchError, match="overlap_forward is False on rank 0; True on"):
        fc.parallelize(Net(), None, overlap_forward=rank == 1)
    with pytest.raises(fc.MismatchError, match="sparse gradients on rank 1"):
        fc.parallelize(nn.Embedding(3, 2, sparse=rank == 1), None)
    blank = nn.Linear(2, 2, device="meta")
    with (
        mock.patch.object(Peers, "compute_device", lambda _: torch.device(("cpu", "cuda")[rank])),
        pytest.raises(fc.MismatchError, match="type of device is cpu on rank 0; cuda on rank 1"),
    ):
        fc.parallelize(blank, optim.SGD(blank.parameters()), "parameters")


def test_ranks_that_differ_are_refused():
    ranks.run(2, _differ)


def _runs_out(rank, world, mode, closes):
    run, model, optimizer = _trained(rank, world, MODES[mode], timeout=60 if closes else 3)
    if rank == 0:
        with pytest.raises(fc.FusedCommError, match="run out of batches"):
            run.train(model, optimizer)
    elif closes:
        with contextlib.suppress(fc.FusedCommError):  # It may hear of rank 0's failure.
            training_state(model).session.close()
    dist.barrier()


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("mode", ["replicated, overlap", "optimizer", "parameters"])
def test_a_rank_that_runs_out_of_batches(mode, closes):
    ranks.run(2, _runs_out, mode, closes)


class Repeats(Net):
    times = 1

    def forward(self, x):
        hidden = self.gain * self.middle(self.first(x))
        return sum(checkpoint(self.out, hidden, use_reentrant=True) for _ in range(self.times))


def _surprise(rank, world, mode):
    run = Run(rank, world, MODES[mode])
    with quick_plans():
        model, optimizer = run.build(Repeats)
    run.train(model, optimizer, steps=range(5))
    fc.synchronize(model)
    plan = fc.plan_of(model)  # In place of it, one that sends each gradient as soon as it is there.
    alone = [Part(index, 0, entry.numel) for index, entry in enumerate(plan.parameters)][::-1]
    kinds = ["all_reduce"] if plan.shard == "none" else ["gather", "reduce_scatter"]
    operations = tuple(Operation(kind, (part,)) for kind in kinds for part in alone)
    training_state(model).schedule.follow(fc.Plan(plan.shard, plan.parameters, operations), True)
    memory = model.out.weight.detach().untyped_storage().data_ptr(), model.out.weight.tolist()
    model.times += rank
    with pytest.raises(fc.FusedCommError, match=r"rank 1: .* of 'out\.\w+' 2 times"):
        run.train(model, optimizer)
    with torch._C.DisableTorchFunctionSubclass():
        assert (model.out.weight.data_ptr(), model.out.weight.tolist()) == memory


@pytest.mark.parametrize("mode", ["replicated", "replicated, overlap", "optimizer"])
def test_a_gradient_that_grows_after_it_was_sent_reaches_no_weights(mode):
    ranks.run(2, _surprise, mode)


def test_a_cast_after_parallelize_is_named():
    run, model, optimizer = _trained(0, 1, {})
    model.double()
    with pytest.raises(fc.FusedCommError, match="changed its dtype, device"):
        model(run.batch(0).to(model.gain.dtype)).sum().backward()
        optimizer.step()


def test_a_sparse_gradient_is_named():
    _, model, _ = _trained(0, 1, {})
    model.zero_grad()
    with pytest.raises(fc.FusedCommError, match=r"'out\.weight' is sparse"):
        nn.functional.embedding(torch.tensor([1]), model.out.weight, sparse=True).sum().backward()


def _sharded_misuse(rank, world, shard):
    run, model, optimizer = _trained(rank, world, {"shard": shard})
    shards = optimizer.param_groups[0]["params"]
    for misuse in (
        lambda: model.out.weight.grad.sum(),
        lambda: model.out.weight.grad.norm(dim=0),
        lambda: torch.as_tensor(model.out.weight.grad, dtype=torch.float64),
        lambda: shards[0].grad.isfinite().all(),
        lambda: optim.SGD(model.parameters(), 0.1).step(),
    ):
        with pytest.raises(fc.FusedCommError, match=r"which is sharded|fc\.state_dict"):
            misuse()
    states = [None] * world
    with pytest.warns(match="only this rank's shards"):
        dist.all_gather_object(states, optimizer.state_dict())
    optimizer.load_state_dict(states[rank])
    with pytest.raises(fc.InputError, match=f"shards of rank {1 - rank} of 2"):
        optimizer.load_state_dict(states[1 - rank])
    with model.no_sync():
        model(run.batch(0)).sum().backward()
    with pytest.raises(fc.FusedCommError, match="outside no_sync"):
        optimizer.step()
    run.train(model, optimizer)


@pytest.mark.parametrize("shard", SHARDS)
def test_what_would_be_wrong_on_shards_raises_and_training_goes_on(shard):
    ranks.run(2, _sharded_misuse, shard)


def test_a_freed_parameter_cannot_be_read_or_written():
    run, model, _ = _trained(0, 1, MODES["parameters"])
    for read in (model.out.weight.sum, model.state_dict):
        with pytest.raises(fc.FusedCommError, match=r"is freed outside a pass.*fc\.state_dict"):
            read()
    assert sum(p.numel() for p in model.parameters()) == 396
    model.out.register_forward_pre_hook(
        lambda module, _: module.weight.data.mul_(2) is None or None
    )
    with pytest.raises(fc.FusedCommError, match=r"'out\.weight' was written during a pass"):
        model(run.batch(0))


def test_saved_tensors_are_still_checked_for_edits():
    run, model, _ = _trained(0, 1, MODES["parameters"])
    loss = model(batch := run.batch(0)).sum()
    batch.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def _alone(rank, world):
    run, model, _ = _trained(rank, world, MODES["parameters"])
    message = r"a forward pass without gradients .* on rank 0"
    with pytest.raises(fc.MismatchError, match=message), torch.set_grad_enabled(rank != 0):
        model(run.batch(0))


def test_with_sharded_parameters_one_rank_cannot_evaluate_alone():
    ranks.run(2, _alone)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda _, o: o.param_groups[0]["params"][0].data.mul_(2), "hold copies of shards"),
        (lambda _, o: o.param_groups[0]["params"][0].detach().mul_(2), "hold copies of shards"),
        (lambda _, o: o.param_groups[0]["params"][0].requires_grad_(False), "shard of 'gain'"),
        (lambda m, o: o.state[m.gain].clear(), "was asked for 'gain'"),
        (lambda _, o: o.register_step_pre_hook(print), "step hooks of a sharded optimizer"),
        (lambda _, o: fc.parallelize(Net(), o), "only one call"),
    ],
)
def test_what_would_act_on_a_shard_instead_of_the_model(misuse, message):
    run, model, optimizer = _trained(0, 1, MODES["optimizer"], steps=1)
    with pytest.raises(fc.FusedCommError, match=message):
        misuse(model, optimizer)
        run.train(model, optimizer, steps=[1])


def test_an_unseen_read_of_a_freed_parameter():
    with pytest.raises(fc.FusedCommError, match=r"'out\.weight' was read while freed"):
        _trained(0, 1, MODES["parameters"], Mapped)


def _buffers_differ_from_ddp(rank, world):
    def make():
        return nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))

    run, model, _ = _trained(rank, world, {}, make, steps=0)
    with pytest.warns(match="call model"):
        model.forward(run.batch(0)).sum().backward()


def test_where_buffers_would_differ_from_ddp_it_says_so():
    ranks.run(2, _buffers_differ_from_ddp)
