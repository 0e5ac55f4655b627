"""fc.parallelize on the int8 and int4 wires."""

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.codecs.test_quantized_collectives import (
    INT4,
    INT8,
    assert_same_on_all,
    both_wires,
    error,
)
from tests.support import ranks
from tests.training import wires
from tests.training.harness import MODES, quick_plans

FEEDBACK = {**INT8, "error_feedback": True}
INT4_FEEDBACK = {**INT4, "error_feedback": True}


@pytest.mark.parametrize("loop", wires.LOOPS)
@pytest.mark.parametrize(
    ("world", "options", "simulate", "seed"),
    [
        (2, INT8, False, None),
        (3, FEEDBACK, False, 1),
        (2, FEEDBACK, True, 6),
        (2, INT4, False, None),
        (3, INT4_FEEDBACK, True, 5),
    ],
    ids=["searched", "feedback", "streams", "int4", "int4 with feedback"],
)
def test_close_to_ddp_in_every_mode(loop, world, options, simulate, seed):
    ranks.run(world, wires.compare, loop, options, simulate=simulate, seed=seed)


def _gradient(rank):
    return torch.randn(48, 67, generator=torch.Generator().manual_seed(rank))


class Constant(nn.Module):
    """Its gradient is the same in every step, and so is what rounding takes from that."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(48, 67))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def _constant(fused=False, **options):
    model = Constant()
    return fc.parallelize(model, torch.optim.SGD(model.parameters(), 1, fused=fused), **options)


def _train(model, optimizer, rank, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(_gradient(rank)).backward()
        optimizer.step()
    return fc.state_dict(model)["model"]["weight"]


def _average(world):
    return sum(map(_gradient, range(world))) / world


def feedback_beside_none(rank, world, plain=INT8, **more):
    for mode, options in MODES.items():
        errors = []
        for wire in (plain, {**plain, "error_feedback": True}):
            with quick_plans(3), wires.in_two_levels():
                model, optimizer = _constant(**options, **wire, **more)
                errors.append(error(_train(model, optimizer, rank, 24), -24 * _average(world)))
            fc.release(model)
        assert errors[0] > 0.004 and errors[1] < errors[0] / 8, (mode, errors)


@both_wires
def test_feedback_makes_up_for_both_roundings(wire):
    ranks.run(3, feedback_beside_none, wire)


def _only_weights_rounded(rank, world):
    """Each gradient is a whole number of steps, but the changes of the weights are not."""
    gradient = torch.randint(-127, 128, (48, 64), generator=torch.Generator().manual_seed(0))
    gradient[:, ::16] = 127  # In every block, wherever the plan cuts.
    weights = []
    for wire in ({}, INT8):
        torch.manual_seed(0)
        model = Constant()
        model.weight = nn.Parameter(torch.randn(48, 64))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, weight_decay=30)
        with quick_plans():
            fc.parallelize(model, optimizer, "optimizer", overlap_forward=True, **wire)
            for step in range(40):
                optimizer.zero_grad()
                model(gradient.float()).backward()
                optimizer.step()
                if step == 9:
                    with torch.no_grad():
                        model.weight[0] += 5
        weights.append(model.weight.detach().clone())
    assert_same_on_all(weights)
    assert 0 < error(weights[1], weights[0]) < 1e-4


def test_gathered_weights_keep_edits_and_their_rounding_does_not_add_up():
    ranks.run(2, _only_weights_rounded)


def _owned(rank, world):
    weights = []
    for wire in ({}, INT8):
        model = Constant()
        nn.init.ones_(model.weight)
        optimizer = torch.optim.Adafactor(model.parameters(), 0.01)
        with quick_plans():
            fc.parallelize(model, optimizer, "optimizer", overlap_forward=True, **wire)
            weights.append(_train(model, optimizer, rank, 7))
    assert_same_on_all(weights)
    assert error(weights[1] - 1, weights[0] - 1) < 0.013


def test_an_owner_takes_its_step_once():
    ranks.run(2, _owned)


def _fused_skip(rank, world):
    for options in MODES.values():
        with quick_plans():
            model, optimizer = _constant(fused=True, **options, **FEEDBACK)
            scaler = torch.amp.GradScaler("cpu", init_scale=1.0, backoff_factor=0.999)
            for step in range(8):
                gradient = _gradient(rank) * (1e20 if step == 5 else 1)
                gradient[0, 0] *= torch.inf if step == 5 else 1
                scaler.scale(model(gradient)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert error(fc.state_dict(model)["model"]["weight"], -7 * _average(world)) < 0.004


def test_a_step_that_a_fused_optimizer_skips_leaves_no_residual():
    ranks.run(2, _fused_skip)


class Branched(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.mostly = Constant(), Constant()

    def forward(self, gradient, both):
        return self.always(gradient) + (self.mostly(gradient) if both else 0)


def _unused_after_a_skip(rank, world):
    for more in ({}, {"shard_ranks": 1}):
        model = Branched()
        optimizer = torch.optim.SGD(model.parameters(), 1)
        with quick_plans():
            fc.parallelize(model, optimizer, "parameters", **FEEDBACK, **more)
            for step in range(8):
                model(_gradient(rank) * (1 if step else 1e6), both=step != 1).backward()
                if step:
                    optimizer.step()
                optimizer.zero_grad()
        assert error(fc.state_dict(model)["model"]["mostly.weight"], -6 * _average(world)) < 0.004


def test_a_skipped_step_leaves_no_residual_in_a_layer_that_the_next_does_not_use():
    ranks.run(2, _unused_after_a_skip)


def _resume(rank, world, folder):
    for shard in ("none", "parameters"):
        with quick_plans(3):  # The rounding follows the plan's cuts, so both need the same.
            pair, again = (_constant(shard=shard, **FEEDBACK) for _ in range(2))
            _train(*again, rank, 5)
            _train(*pair, rank, 6)
            fc.save_checkpoint(folder, *pair)
            fc.load_checkpoint(folder, *again)
            assert torch.equal(_train(*again, rank, 3), _train(*pair, rank, 3))
    fc.load_checkpoint(folder, *again)
    return training_state(again[0]).residuals()["weight"]


def _elsewhere(rank, world, folder):
    model, optimizer = _constant(**FEEDBACK)
    fc.load_checkpoint(folder, *_constant())  # A model without feedback leaves them out.
    fc.load_checkpoint(folder, model, optimizer)
    return training_state(model).residuals().get("weight", torch.zeros(48, 67))


def test_checkpoints_keep_the_residuals_and_on_other_ranks_their_average(tmp_path):
    saved = sum(ranks.run(2, _resume, tmp_path)) / 2
    assert saved.abs().max() > 1e-3
    torch.testing.assert_close(sum(ranks.run(3, _elsewhere, tmp_path)) / 3, saved)


def _other_dtypes(rank, world):
    for dtype, options in [
        (torch.float64, {"shard": "optimizer"}),
        (torch.bfloat16, {"shard": "optimizer"}),
        (torch.float16, {"overlap_forward": True}),
        (torch.float32, {"shard": "parameters", "param_dtype": torch.bfloat16}),
    ]:
        model = Constant().to(dtype)
        with quick_plans():
            fc.parallelize(model, optimizer := torch.optim.SGD(model.parameters(), 1), **options,
                           **FEEDBACK)  # fmt: skip
            off = error(_train(model, optimizer, rank, 6), -6 * _average(world))
        assert off < (1e-6 if dtype == torch.float64 else 0.013), (dtype, off)


def test_other_dtypes():
    ranks.run(2, _other_dtypes)


def joined(rank, world, **more):
    for mode, options in MODES.items():
        with quick_plans(2), wires.in_two_levels():
            model, optimizer = _constant(**options, **FEEDBACK, **more)
            with fc.join(model):
                for _ in range(9 if rank else 6):
                    optimizer.zero_grad()
                    model(_gradient(rank)).backward()
                    nn.utils.clip_grad_norm_(model.parameters(), 1e6)
                    optimizer.step()
        weight = fc.state_dict(model)["model"]["weight"]
        assert error(weight, 3 * _gradient(0) / world - 9 * _average(world)) < 0.004, mode
        assert_same_on_all([weight])
        fc.release(model)


def test_a_rank_may_run_out_of_batches():
    ranks.run(2, joined)


def skip_while_joined(rank, world, **more):
    for mode, options in MODES.items():
        with quick_plans(), wires.in_two_levels():
            model, optimizer = _constant(**options, **FEEDBACK, **more)
            with fc.join(model):
                for step in range(9 if rank else 6):
                    optimizer.zero_grad()
                    model(_gradient(rank) * (1e6 if step == 7 else 1)).backward()
                    if step != 7:
                        optimizer.step()
        expected = 2 * _gradient(0) / world - 8 * _average(world)
        assert error(fc.state_dict(model)["model"]["weight"], expected) < 0.004, mode
        fc.release(model)


def test_a_rank_that_has_run_out_keeps_nothing_of_a_step_that_the_others_skip():
    ranks.run(3, skip_while_joined)


def test_feedback_needs_the_wire():
    with pytest.raises(fc.InputError, match=r"error_feedback: expected wire_dtype=torch\.int8"):
        _constant(error_feedback=True, wire_dtype=torch.bfloat16)
