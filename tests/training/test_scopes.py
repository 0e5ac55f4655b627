"""fc.release, fc.gathered and fc.join."""

import contextlib
import copy
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import fusedcomm as fc
from fusedcomm.training.api import training_state
from fusedcomm.transport.collective import Collective
from tests.support import ranks
from tests.training.harness import STEPS, Net, Run, assert_same, outcome, quick_plans
from tests.training.params.test_placements import EVERY, Headless, same_as_ddp


def _assert_plain(model, optimizer):
    assert b"fusedcomm" not in pickle.dumps((model, optimizer))
    assert all(
        type(p) is nn.Parameter and not p._post_accumulate_grad_hooks for p in model.parameters()
    )
    assert [id(p) for p in optimizer.param_groups[0]["params"]] == list(map(id, model.parameters()))
    assert type(optimizer) is optim.AdamW and "zero_grad" not in vars(optimizer)


def _released(run):
    """In the middle of a step, and then parallelized in another way."""
    net, optimizer = run.build()
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(STEPS + 4):
        optimizer.zero_grad()
        net(run.batch(step)).square().mean().backward()
        if step in (5, 11) and run.options is not None:
            fc.release(net)
            _assert_plain(net, optimizer)
        if step in (5, 11):
            run.see(run.model.middle.weight.grad)
        optimizer.step()
        scheduler.step()
        if step in (5, 11) and run.options is not None:
            run.options = EVERY["parameters" if run.shard == "none" and step == 5 else "replicated"]
            run.wrap(net, optimizer)


@pytest.mark.parametrize("simulate", [False, True])
def test_release_gives_back_weights_gradients_and_state(simulate):
    ranks.run(2, same_as_ddp, _released, simulate=simulate)


def test_release_ends_the_threads():
    before, run = set(threading.enumerate()), Run(0, 1, EVERY["mixed"])
    run.train(*run.build())
    fc.release(run.model)
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("fusedcomm")]
    with pytest.raises(fc.InputError, match=r"expected a model from fc\.parallelize"):
        fc.release(run.model)


def _survivors(rank, world, mode, folder):
    run = Run(rank, world, EVERY[mode])
    with quick_plans():
        model, optimizer = run.build()
        run.train(model, optimizer, steps=range(6))
        fc.synchronize(model)
        fc.barrier()
        if rank == 2:
            ranks.die()
        with pytest.raises(fc.FusedCommError):
            run.train(model, optimizer)
        fc.release(model)
        _assert_plain(model, optimizer)
        assert {int(own["step"]) for own in optimizer.state.values()} == {6}
        optimizer.state[model.gain]["exp_avg"] += rank  # As if this rank had got further.
        plain = copy.deepcopy((model, optimizer))
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        run.train(run.wrap(model, optimizer), optimizer)
    plain[1].state[plain[0].gain]["exp_avg"] -= rank
    assert_same(
        run.result(), outcome(lambda r: r.train(r.wrap(*plain), plain[1]), rank, 2, None)[0]
    )


@pytest.mark.parametrize("mode", ["replicated", "replicated, overlap"])
def test_survivors_go_on_in_a_new_group(mode, tmp_path):
    ranks.run(3, _survivors, mode, tmp_path, lost=[2])


def _lost_shards(rank, world):
    run = Run(rank, world, {"shard": "parameters", "timeout": 2})
    with quick_plans():
        model, optimizer = run.build()
        fc.barrier()
        if rank:
            ranks.die()
        with pytest.raises(fc.FusedCommError):
            run.train(model, optimizer)
    with pytest.raises(fc.FusedCommError, match=r"shards of every rank.*rank 1.*load a checkpoint"):
        fc.release(model)


def test_shards_that_are_lost_are_not_made_up():
    ranks.run(2, _lost_shards, lost=[1])


def _gathering(run):
    net, optimizer = run.build(Headless, lambda ps: optim.SGD(ps, 0.02, 0.9))
    model, ours = run.model, run.options is not None

    def gathered(module):
        return fc.gathered(module) if ours else contextlib.nullcontext()

    for step in range(STEPS):
        optimizer.zero_grad()
        if ours and step % 3 == 0:  # Backward comes after the block.
            hidden = net(run.batch(step))
            with gathered(model.out):
                loss = nn.functional.linear(hidden, model.out.weight, model.out.bias).square().sum()
        else:
            loss = net(run.batch(step), 1)
        loss.backward()
        optimizer.step()
        if step in (1, 6):
            with gathered(model.middle), torch.no_grad():
                run.see(model.middle.weight)
                if run.rank == 0 or not ours:
                    model.middle.weight.data.mul_(0.5)
                    model.middle.bias.data = torch.ones(13)
        if step == 7:
            with gathered(model), gathered(model.out), torch.no_grad():
                run.see(copy.deepcopy(model).state_dict()["first.weight"])
                for _ in range(run.rank + 1):  # As `generate`, with lengths that differ.
                    run.see(model(run.batch(0)))


@pytest.mark.parametrize("simulate", [False, True])
def test_gathered_weights_can_be_read_written_and_used(simulate):
    ranks.run(2, same_as_ddp, _gathering, simulate=simulate)


def test_gathered_refuses_a_step_and_frees_the_weights_after_an_error():
    run = Run(0, 1, EVERY["parameters"])
    model, optimizer = run.build()
    before = run.result()
    with pytest.raises(fc.InputError, match=r"inside fc\.gathered"), fc.gathered(model):
        optimizer.step()
    with pytest.raises(fc.FusedCommError, match="freed outside a pass"):
        model.gain.item()
    assert_same(run.result(), before, tolerance=0)
    with pytest.raises(fc.InputError, match="expected part of a model"), fc.gathered(Net()):
        pass


def _uneven(rank, world, mode, counts, clips):
    """The reference is one process, which averages over all ranks whatever they have left."""

    def make():
        return nn.Sequential(Net(), nn.BatchNorm1d(3, affine=False))

    def options():
        return EVERY[mode] | (
            {"shard": {"": "optimizer", "0.middle": "parameters", "0.gain": "none"}}
            if mode == "mixed"
            else {}
        )

    torch.manual_seed(0)
    plain = make()
    plain_optimizer = optim.SGD(plain.parameters(), 0.1, 0.9)
    run = Run(rank, world, {**options(), "drift": "error"})
    with quick_plans(1):
        model, optimizer = run.build(make, lambda ps: optim.SGD(ps, 0.1, 0.9))
        for epoch in range(2):
            with fc.join(model):
                for step in range(counts[(rank + epoch) % world]):
                    optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
                    optimizer.zero_grad()
                    model(run.batch(step)).pow(3).mean().backward()
                    if clips and epoch:
                        fc.clip_grad_norm_(model, 0.3)
                    elif clips:
                        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                    optimizer.step()
            for step in range(max(counts)):
                plain_optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
                plain_optimizer.zero_grad()
                for other in (r for r in range(world) if step < counts[(r + epoch) % world]):
                    (plain(Run(other, world, None).batch(step)).pow(3).mean() / world).backward()
                if clips:
                    nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
                plain_optimizer.step()
        actual = run.result()
        run.train(model, optimizer, steps=range(5))  # The ranks are in step again.
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(
            actual["weights"][name], parameter.detach(), atol=1e-4, rtol=1e-4
        )
    torch.testing.assert_close(
        actual["state"][0], plain_optimizer.state_dict()["state"], atol=1e-3, rtol=1e-3
    )
    return actual["weights"]["1.running_mean"]


def _uneven_in_every_mode(rank, world, counts, clips):
    return [_uneven(rank, world, mode, counts, clips) for mode in EVERY]


@pytest.mark.filterwarnings("ignore:fusedcomm")
@pytest.mark.parametrize(("counts", "clips"), [((5, 8), False), ((0, 6, 2), True), ((9, 6), True)])
def test_ranks_may_run_out_of_batches_inside_join(counts, clips):
    first, *others = ranks.run(len(counts), _uneven_in_every_mode, counts, clips)
    for buffers in others:
        torch.testing.assert_close(buffers, first, rtol=0, atol=0)


def _as_ddp_joins(run):
    net, optimizer = run.build(
        lambda: nn.Sequential(Net(), nn.BatchNorm1d(3)), lambda ps: optim.SGD(ps, 0.1)
    )
    with net.join() if run.options is None else fc.join(net):
        run.train(net, optimizer, steps=range(9 - 3 * run.rank))


@pytest.mark.parametrize("simulate", [False, True])
def test_join_gives_what_ddp_s_join_gives(simulate):
    ranks.run(2, same_as_ddp, _as_ddp_joins, list(EVERY)[:5], simulate)


def _new_collective(rank, world):
    run = Run(rank, world, {})
    with quick_plans():
        model, optimizer = run.build()
        with fc.join(model):
            for step in range(2 + 2 * rank):
                run.train(model, optimizer, steps=[step])
                running = torch.ones(3)
                training_state(model).queue.start(Collective("all_reduce", running), "a count")()
                assert running.tolist() == [2 if step < 2 else 1] * 3
    fc.release(model)


def test_join_repeats_a_collective_that_it_knows_nothing_of():
    ranks.run(2, _new_collective)
