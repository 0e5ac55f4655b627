"""Plans, profiles, overlap and exits."""

import gc
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.runtime import work
from fusedcomm.training.api import training_state
from fusedcomm.training.comm import reduce
from fusedcomm.training.grads import proxy
from fusedcomm.transport import streams
from tests.support import ranks
from tests.support.streams import simulated
from tests.training.harness import MODES, Net, Run, assert_same, outcome, quick_plans
from tests.training.loops import Language


def _language(run):
    run.train(*run.build(Language, lambda ps: torch.optim.SGD(ps, 0.02, 0.9)), 2, 5)


def _profile(rank, world, shard):
    run = Run(rank, world, {"shard": shard})
    with quick_plans():
        _language(run)
    return fc.profile_of(run.model)


def _random_plans(rank, world, mode):
    expected, _ = outcome(_language, rank, world, None)
    profile = _profile(rank, world, MODES[mode].get("shard", "none"))
    options, fingerprints = MODES[mode], set()
    for seed in range(20):
        plan = fc.Plan.random(profile, seed, shard=options.get("shard", "none"))
        fingerprints.add(plan.fingerprint)
        actual, _ = outcome(_language, rank, world, {**options, "plan": plan})
        assert_same(actual, expected)
    assert len(fingerprints) == 20


@pytest.mark.parametrize("mode", ["replicated, overlap", "optimizer, overlap", "parameters"])
def test_twenty_random_plans_train_to_the_same_weights(mode):
    ranks.run(2, _random_plans, mode)


def _four(rank, world):
    expected, _ = outcome(_language, rank, world, None)
    for number, mode in enumerate(list(MODES)[1:]):
        for seed in (None, number):
            assert_same(outcome(_language, rank, world, MODES[mode], seed=seed)[0], expected)


def test_four_ranks():
    ranks.run(4, _four)


def _observed(rank, world, shard, folder):
    run = Run(rank, world, {"shard": shard, "overlap_forward": True})
    model, optimizer = run.build()
    assert fc.plan_of(model) is None and fc.profile_of(model) is None
    run.train(model, optimizer, steps=range(4))
    plan, profile = fc.plan_of(model), fc.profile_of(model)
    assert [p.name.split(".")[0] for p in profile.parameters] == (
        ["first"] * 2 + ["middle"] * 2 + ["gain"] + ["out"] * 2
    )
    assert min(profile.forward_seconds, profile.backward_seconds, profile.optimizer_seconds) > 0
    assert plan.fingerprint in str(plan) and "7 parameters" in str(profile)
    profile.save(folder / f"{rank}.json")
    plan.check(fc.Profile.load(folder / f"{rank}.json"))

    session = training_state(model).session
    run.train(model, optimizer, steps=range(13))  # The plan is timed against one without overlap.
    fc.barrier()  # Rank 0 has sent its last answer.
    sent = session.mailbox.sent
    run.train(model, optimizer)
    assert session.mailbox.sent == sent

    plan.save(folder / f"plan{rank}.json")
    replays = [
        outcome(lambda run: run.train(*run.build()), rank, world, {**run.options, "plan": given})[0]
        for given in (plan, folder / f"plan{rank}.json")
    ]
    assert_same(*replays, tolerance=0)
    return plan.fingerprint


@pytest.mark.parametrize("shard", ["none", "optimizer", "parameters"])
def test_the_observed_plan_is_shared_saved_and_replayed_bit_for_bit(shard, tmp_path):
    assert len(set(ranks.run(3, _observed, shard, tmp_path))) == 1


def _overlap(rank, world, shard):
    run = Run(rank, world, {"shard": shard, "overlap_forward": True})
    with quick_plans():
        model, optimizer = run.build()
    run.train(model, optimizer, steps=range(5))
    engine = training_state(model).session.engine
    fc.synchronize(model)
    before = model.out.weight.detach().clone()
    optimizer.zero_grad()
    loss = model(run.batch(5)).sum()
    if shard == "optimizer":
        loss.backward()
    if rank == 1:  # Nothing can arrive until rank 0 has got past all of this.
        torch.distributed.barrier()
    if shard == "none":
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    model.zero_grad()
    assert (model.out.weight.shape, model.out.weight.device.type) == ((3, 13), "cpu")
    if rank == 0:
        assert engine.completed < engine.launched
        torch.distributed.barrier()
    fc.synchronize(model)
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    assert not torch.equal(model.out.weight, before)


@pytest.mark.parametrize("shard", ["none", "optimizer"])
def test_with_overlap_the_step_returns_before_the_transfers(shard):
    ranks.run(2, _overlap, shard)


def _narrow(rank, world, shard):
    results, sent = [], []
    for wire_dtype in (None, torch.bfloat16):
        run = Run(rank, world, {"shard": shard, "wire_dtype": wire_dtype})
        with quick_plans():
            model, optimizer = run.build(
                lambda: nn.Linear(100, 100), lambda ps: torch.optim.SGD(ps, 0.5)
            )
        engine = training_state(model).session.engine
        run.train(model, optimizer, 4, 100)
        loss = model(run.batch(0, 4, 100)).sum()
        before = engine.launched_bytes
        with mock.patch.object(reduce, "ReduceWork", wraps=reduce.ReduceWork) as made:
            loss.backward()
        assert {call.args[1].local.dtype for call in made.mock_calls} == {
            wire_dtype or torch.float32
        }
        assert {p.dtype for p in optimizer.param_groups[0]["params"]} == {torch.float32}
        sent.append(engine.launched_bytes - before)
        results.append(run.result())
    assert shard == "parameters" or sent[1] < 0.51 * sent[0]
    assert_same(*results, tolerance=1e-3)


@pytest.mark.parametrize("shard", ["none", "optimizer", "parameters"])
def test_wire_dtype_halves_the_gradients(shard):
    ranks.run(2, _narrow, shard)


def _norm_from_the_table(rank, world, mode):
    run = Run(rank, world, MODES[mode])
    with quick_plans():
        model, optimizer = run.build()
    for step in range(6):
        optimizer.zero_grad()
        model(run.batch(step)).sum().backward()
        with mock.patch.object(proxy, "whole_of", wraps=proxy.whole_of) as spy:
            assert fc.clip_grad_norm_(model, 1.0) > 0
        optimizer.step()
    assert not spy.called


@pytest.mark.parametrize("mode", ["replicated, overlap", "optimizer", "parameters"])
def test_our_clipping_reads_no_whole_gradient(mode):
    ranks.run(2, _norm_from_the_table, mode)


def _side_streams(rank, world, mode, mutate):
    without = mock.Mock(wraps=streams, wait=lambda *_: None)
    with simulated(rank, strict=not mutate) as gpu, quick_plans(seed=1):
        run = Run(rank, world, MODES[mode])
        model, optimizer = run.build()
        side = gpu.Stream()
        if mutate:
            mock.patch.object(work, "streams", without).start()
        for step in range(8):
            run.train(model, optimizer, steps=[step])
            side.wait_stream(gpu.default)
            with gpu.stream(side), torch.no_grad():
                model(run.batch(step))
            gpu.default.wait_stream(side)
        run.close()
    return gpu.faults


@pytest.mark.parametrize("mode", ["replicated, overlap", "optimizer, overlap", "parameters"])
def test_a_pass_on_another_stream_waits_too(mode):
    assert ranks.run(2, _side_streams, mode, False) == [[], []]
    assert all(ranks.run(2, _side_streams, mode, True))


def _forward_on_a_side_stream(rank, world, mode):
    with simulated(rank, delay=0) as gpu, quick_plans(seed=1):
        run = Run(rank, world, MODES[mode])
        model, optimizer = run.build()
        side = gpu.Stream()
        for step in range(6):
            side.wait_stream(gpu.default)
            optimizer.zero_grad()
            with gpu.stream(side):
                loss = model(run.batch(step)).square().mean()
            gpu.backward(loss, side)
            optimizer.step()
        fc.synchronize(model)
        side.wait_stream(gpu.default)
        run.close()


@pytest.mark.parametrize("mode", MODES)
def test_backward_may_end_on_another_stream_than_its_hooks_run_on(mode):
    ranks.run(2, _forward_on_a_side_stream, mode)


@pytest.mark.parametrize("mode", MODES)
def test_alone_it_trains_as_plain_torch_does_and_leaves_no_thread(mode):
    def threads():
        return {each for each in threading.enumerate() if each.name.startswith("fusedcomm")}

    before, run = threads(), Run(0, 1, MODES[mode])
    run.train(*run.build())
    torch.manual_seed(0)
    plain = Net()
    run.train(plain, torch.optim.AdamW(plain.parameters(), 0.01))
    torch.testing.assert_close(fc.state_dict(run.model)["model"], plain.state_dict())
    started = threads() - before
    del run
    gc.collect()
    for thread in started:
        thread.join(3)
    assert started and not threads() & started


SCRIPT = """
import atexit
from tests.training.harness import Run, outcome, quick_plans
def loop(run):
    run.train(*run.build())
expected = outcome(loop, rank, world, None)[0]["weights"]
run = Run(rank, world, {{"shard": {shard!r}, "overlap_forward": True}})
def check():
    same = all(torch.allclose(v, expected[k], atol=1e-5) for k, v in run.model.state_dict().items())
    print("same weights:", same)
atexit.register(check)  # It runs after fusedcomm's own.
loop(run)
{then}
"""


def test_a_script_that_ends_with_steps_pending_loses_none():
    endings = [("none", ""), ("none", "dist.destroy_process_group()"), ("optimizer", "")]
    scripts = {ending: SCRIPT.format(shard=ending[0], then=ending[1]) for ending in endings}
    for results in ranks.run_scripts(2, scripts).values():
        assert results == [(0, "same weights: True\n")] * 2
