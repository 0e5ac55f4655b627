"""torch's own clipping and GradScaler give DDP's result in every mode, and keep the overlap."""

import functools
import math

import pytest
import torch
from torch import nn

import fusedcomm as fc
from tests.support import ranks
from tests.support.gpus import full_except
from tests.training.clipping_loops import CLIPPING, sgd
from tests.training.harness import MODES, Net, Run, assert_same, compare, outcome, quick_plans
from tests.training.loops import OVERLAP

SETTINGS = {"3 ranks": (3, False), "streams": (2, True)}
CASES = [(setting, name) for setting in SETTINGS for name in CLIPPING]
# Every fourth on streams, so that they have both searched and random plans.
CHOSEN = [case for number, case in enumerate(CASES) if case[0] == "3 ranks" or number % 4 == 0]


def _compare(rank, world, name, simulate, seed):
    compare(rank, world, CLIPPING[name], simulate, seed)


@pytest.mark.parametrize("case", full_except(CHOSEN, CASES), ids="-".join)
def test_same_result_as_ddp(case):
    setting, name = case
    world, simulate = SETTINGS[setting]
    number = CASES.index(case)
    ranks.run(world, _compare, name, simulate, number if number % 3 else None)


def _mixed(rank, world):
    shard = {"": "none", "middle": "parameters", "first": "optimizer"}
    for name in ("by_norm", "by_other_norms_one_tensor_at_a_time", "by_value", "scaled"):
        expected, _ = outcome(CLIPPING[name].function, rank, world, None)
        for seed, overlap in enumerate((False, True, True)):
            options = {"shard": shard, "overlap_forward": overlap}
            actual, said = outcome(CLIPPING[name].function, rank, world, options, seed=seed)
            assert_same(actual, expected)
            assert not said


def test_placements_may_be_mixed():
    ranks.run(3, _mixed)


def _one_rank_reads(rank, world):
    run = Run(rank, world, MODES[OVERLAP])
    with quick_plans():
        model, optimizer = run.build(optimizer=sgd)
        for step in range(12):
            model(run.batch(step)).square().mean().backward()
            if rank == 1 and step in (6, 9):
                assert model.middle.weight.grad.abs().sum() > 0
            run.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
    return [each.tolist() for each in (*model.parameters(), *run.seen)]


@pytest.mark.filterwarnings("ignore:fusedcomm")
def test_a_rank_that_alone_reads_a_gradient_keeps_the_bits_of_the_others():
    first, *others = ranks.run(3, _one_rank_reads)
    assert others == [first, first]


def _scaled_steps(backward, parameters, optimizer):
    scaler, norms = torch.amp.GradScaler("cpu", 64.0), []
    for step in range(8):
        backward(step, scaler)
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(parameters, 0.1).nan_to_num(math.inf))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return norms, scaler.get_scale()


def _with_a_local_head(rank, world):
    """The reference is one process with a head for each rank. Only that of rank 1 overflows."""

    def net(seed):
        torch.manual_seed(seed)
        return Net()

    def run_backward(model, owner, step, scaler):
        spike = math.inf if (owner, step) == (1, 6) else 1.0
        with model.out.bias.register_hook(lambda gradient: gradient * spike):
            loss = model(Run(owner, world, None).batch(step)).square().mean()
            scaler.scale(loss).backward()

    def plain_backward(step, scaler):
        for owner, head in enumerate(heads):
            plain.out = head
            run_backward(plain, owner, step, scaler)
        for each in shared:
            each.grad /= world

    plain, heads = net(0), [net(owner).out for owner in range(world)]
    shared = [p for name, p in plain.named_parameters() if not name.startswith("out")]
    every = [*shared, *nn.ModuleList(heads).parameters()]
    expected = _scaled_steps(plain_backward, every, sgd(every))
    plain.out = heads[rank]
    for options in MODES.values():
        run = Run(
            rank, world, options | {"shard": {"": options.get("shard", "none"), "out": "local"}}
        )
        with quick_plans():
            model, optimizer = run.build(optimizer=sgd)
            actual = _scaled_steps(
                functools.partial(run_backward, model, rank), list(model.parameters()), optimizer
            )
        torch.testing.assert_close(actual, expected)
        with fc.gathered(model):
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
        run.close()


def test_the_local_gradients_of_all_ranks_count_in_the_norm_and_in_the_scaler_s_flag():
    ranks.run(2, _with_a_local_head)
