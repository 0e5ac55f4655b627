"""A residual of error feedback shares the fate of the gradient that it was rounded off."""

import copy
import math

import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.codecs.test_quantized_collectives import INT8, error
from tests.codecs.test_quantized_training import FEEDBACK, Constant, _average, _gradient
from tests.support import ranks
from tests.training.harness import MODES, WHOLE, quick_plans

SPIKE, STEPS = 1e6, 8
SPIKED = 1, 6  # While steps are observed, and under the plan.


def _start(options, device="cpu"):
    model = Constant().to(device)
    return fc.parallelize(model, torch.optim.SGD(model.parameters(), 1), **options)


def _weight(model):
    return fc.state_dict(model)["model"]["weight"]


def _by_torch(model, spiked):
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3 if spiked else 1e3)


def _by_hand(model, spiked):
    model.weight.grad.mul_(1e-12 if spiked else 1.0)


def _by_value(model, spiked):
    nn.utils.clip_grad_value_(model.parameters(), 1e-5 if spiked else 1e3)


def _replaced(model, spiked):
    if spiked:
        model.weight.grad = model.weight.grad * 1e-12


def _overwritten(model, spiked):
    if spiked:
        model.weight.grad.copy_(model.weight.grad.sign() * 1e-5)


def _set_to_none(model, spiked):
    if spiked:
        model.weight.grad = None
    return spiked


def _zeroed_in_place(model, spiked):
    if spiked:
        model.weight.grad.zero_()
    return spiked


def spikes(rank, world, device="cpu", modes=tuple(MODES)):
    """Each way all but removes the spiked steps. One that returns True skips them."""
    for mode in modes:
        ways = [_by_torch, _by_hand, _by_value, _set_to_none, _zeroed_in_place]
        for way in ways + [_replaced, _overwritten] * mode.startswith("replicated"):
            with quick_plans():
                model, optimizer = _start(MODES[mode] | FEEDBACK, device)
                for step in range(STEPS):
                    model(_gradient(rank).to(device) * (SPIKE if step in SPIKED else 1)).backward()
                    if not way(model, step in SPIKED):
                        optimizer.step()
                        optimizer.zero_grad()
            off = error(_weight(model), (len(SPIKED) - STEPS) * _average(world))
            assert off < 0.01, (mode, way.__name__, off)
            fc.release(model)


def _still_fed_back(rank, world):
    """Accumulation, an unscale, a division by a count and an idle clip shrink no residual."""
    for mode, options in MODES.items():
        with quick_plans():
            model, optimizer = _start(options | FEEDBACK)
            scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            for _ in range(24):
                for _ in range(2):
                    scaler.scale(model(_gradient(rank) * 4)).backward()
                scaler.unscale_(optimizer)
                model.weight.grad.div_(8)
                nn.utils.clip_grad_value_(model.parameters(), 10.0)
                nn.utils.clip_grad_norm_(model.parameters(), 1e3)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert error(_weight(model), -24 * _average(world)) < 0.001, mode
        fc.release(model)


def _saved_after_a_skip(rank, world, folder):
    for mode, options in MODES.items():
        with quick_plans():
            pair, resumed = _start(options | FEEDBACK), _start(options | FEEDBACK)
            gradient = _gradient(rank) * SPIKE
            gradient[0, 0] = math.inf
            pair[0](gradient).backward()
            nn.utils.clip_grad_norm_(pair[0].parameters(), math.inf)  # Its factor is a NaN.
            fc.save_checkpoint(folder, *pair)
            fc.load_checkpoint(folder, *resumed)
            for model, optimizer in (pair, resumed):
                optimizer.zero_grad()
                model(_gradient(rank)).backward()
                optimizer.step()
                assert error(_weight(model), -_average(world)) < 0.015, mode
                fc.release(model)


def _rolled_back(rank, world):
    for options in (MODES[mode] | wire for mode in WHOLE for wire in (FEEDBACK, INT8)):
        with quick_plans():
            model, optimizer = _start(options)
            before = copy.deepcopy(model.state_dict())
            for step in range(7):
                model(_gradient(rank) * (SPIKE if step == 5 else 1)).backward()
                optimizer.step()
                optimizer.zero_grad()
                if step == 5:
                    model.load_state_dict(before)
        assert error(_weight(model), -_average(world)) < 0.02, options
        copy.deepcopy(model).load_state_dict(before)  # A copy's load is no concern of ours.
        if options.get("error_feedback"):
            assert training_state(model).residuals()["weight"].any()
        fc.release(model)


def test_a_spike_that_is_clipped_or_dropped_does_not_come_back():
    ranks.run(2, spikes)


def test_ordinary_edits_keep_the_feedback():
    ranks.run(2, _still_fed_back)


def test_a_save_has_no_residual_of_a_skipped_step(tmp_path):
    ranks.run(2, _saved_after_a_skip, tmp_path)


def test_the_model_s_own_load_drops_what_rounding_has_left():
    ranks.run(2, _rolled_back)
