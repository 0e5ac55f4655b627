import random
import time
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm.planning.profile import Link, Parameter
from fusedcomm.runtime import program_order
from fusedcomm.runtime.work import FlatWork
from fusedcomm.transport.collective import Collective
from fusedcomm.transport.peers import Peers
from tests.support import ranks
from tests.support.data import reduced, values
from tests.support.streams import maybe_simulated, simulated

NUMELS = {"a": 1000, "b": 1, "c": 77, "d": 300, "e": 12}
PROFILE = fc.Profile(
    tuple(Parameter(name, n, "float32", 4, i, 5 - i) for i, (name, n) in enumerate(NUMELS.items())),
    5, 5, 1, 2, {"all_reduce": Link(1e-4, 1e8)},
)  # fmt: skip


def _replay(rank, world, simulate):
    shuffler = random.Random(rank)
    with maybe_simulated(simulate):
        for seed in range(4):
            plan = fc.Plan.random(PROFILE, seed)
            with fc.Scheduler(plan=plan, timeout=60) as s:
                for step in range(3):
                    names = shuffler.sample(list(NUMELS), len(NUMELS))
                    tensors = {name: values(step, rank, (NUMELS[name],)) for name in names}
                    for handle in [s.all_reduce(t, name=name) for name, t in tensors.items()]:
                        handle.wait()
                    for tensor in tensors.values():
                        parts = [values(step, r, tensor.shape) for r in range(world)]
                        assert torch.equal(tensor, reduced(parts, "sum"))
                assert s.counters()["collectives"] == 3 * len(plan.operations)
                assert s.counters()["control_messages"] == 0
                torch.distributed.barrier()


@pytest.mark.parametrize(("world", "simulate"), [(2, False), (3, False), (2, True)])
def test_random_plans_replay_without_control_messages(world, simulate):
    ranks.run(world, _replay, simulate)


def _sharded(rank, world):
    sizes = {name: -(-numel // world) for name, numel in NUMELS.items()}
    for seed in range(4):
        with fc.Scheduler(plan=fc.Plan.random(PROFILE, seed, shard="optimizer"), timeout=60) as s:
            wholes = {name: torch.zeros(world, size) for name, size in sizes.items()}
            shards = {name: values(1, rank, (size,)) for name, size in sizes.items()}
            for handle in [s.all_gather(wholes[n], shards[n], name=n) for n in sizes]:
                handle.wait()
            for name in sizes:
                s.reduce_scatter(shards[name], wholes[name], name=name)
        for name, size in sizes.items():
            assert torch.equal(shards[name], world * values(1, rank, (size,)))


def test_a_sharded_plan_replays():
    ranks.run(3, _sharded)


def _mixed(rank, world):
    first, second, *rest = NUMELS
    shard = {first: "none", second: "optimizer"} | dict.fromkeys(rest, "local")
    size = -(-NUMELS[second] // world)
    tensor, own = values(1, rank, (NUMELS[first],)), values(1, rank, (size,))
    whole = torch.zeros(world, size)
    plan = fc.Plan.random(PROFILE, 0, shard=shard)
    with fc.Scheduler(plan=plan, timeout=60) as s:
        s.all_gather(whole, own, name=second).wait()
        s.reduce_scatter(own, whole, name=second)
        s.all_reduce(tensor, name=first)
    assert torch.equal(own, world * values(1, rank, (size,)))
    assert torch.equal(tensor, sum(values(1, each, tensor.shape) for each in range(world)))


def test_a_mixed_plan_replays():
    ranks.run(2, _mixed)


def _other_plans(rank, world):
    with pytest.raises(fc.MismatchError, match=r"the plan is \w+ on rank 0; \w+ on rank 1"):
        fc.Scheduler(plan=fc.Plan.random(PROFILE, rank))


def test_ranks_compare_fingerprints():
    ranks.run(2, _other_plans)


def test_what_the_plan_lacks_is_named(tmp_path):
    plan = fc.Plan.random(PROFILE, 0)
    plan.save(tmp_path / "plan.json")
    last = plan.parameters[plan.operations[-1].parts[0].parameter]
    s = fc.Scheduler(plan=tmp_path / "plan.json", timeout=0.3)
    with pytest.raises(fc.InputError, match="'z': the plan has no all_reduce of that name"):
        s.all_reduce(torch.ones(1), name="z")
    with pytest.raises(fc.InputError, match=r"'a': the plan expects one tensor of 1000 .* got 3"):
        s.all_reduce(torch.ones(3), name="a")
    with pytest.raises(
        fc.DeadlineError, match=r"next all_reduce needs '.', which is not submitted"
    ):
        s.all_reduce(torch.ones(last.numel), name=last.name).wait()
    s.close()
    with pytest.raises(fc.FusedCommError, match="was not sent"), fc.Scheduler(plan=plan) as s:
        s.all_reduce(torch.ones(last.numel), name=last.name)


def _gloo_ahead_of_nccl(rank, world):
    host, device = torch.device("cpu"), torch.device("cpu", 1)
    with (
        simulated(rank) as gpu,
        mock.patch.object(Peers, "uses_nccl", lambda _, where: where == device),
        mock.patch.object(program_order, "_CREDIT_BYTES", 0),
        fc.Scheduler(plan=fc.Plan.random(PROFILE, 0), timeout=60) as s,
    ):
        time.sleep(0.5 * rank)  # So no credit returns to rank 0 in the meantime.
        for where in (host, host, host, device):
            ticket = FlatWork(s._session, Collective("all_reduce", torch.ones(3)), "a test")
            ticket.device = where
            s._order.put(ticket)
        assert len(gpu.launches) == 1
        ticket.wait_complete()


def test_gloo_without_credit_does_not_move_a_launch_on_nccl_from_its_fixed_point():
    ranks.run(2, _gloo_ahead_of_nccl)
