"""`wire_dtype` as a dict: each parameter travels on the wire of its longest key."""

import pytest
import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.codecs.test_quantized_collectives import assert_same_on_all, error
from tests.support import ranks
from tests.training.harness import MODES, quick_plans

STEPS = 8
WIRES = {"": torch.int4, "head": torch.int8, "body.router": None, "body.b.weight": torch.bfloat16}
ERRORS = {  # The least and the most, after STEPS equal gradients.
    "body.a.weight": (0.05, 0.2), "body.router.weight": (-1, 1e-6), "body.b.weight": (1e-4, 0.005),
    "body.c.weight": (0.05, 0.2), "head.weight": (0.005, 0.02),
}  # fmt: skip
CODECS = dict(zip(ERRORS, ("int4", "exact", "bfloat16", "int4", "int8")))


class Given(nn.Linear):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__(67, 48, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, gradient):
        return (self.weight * gradient).sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.ModuleDict({name: Given() for name in ("a", "router", "b", "c")})
        self.head = Given()

    def forward(self, gradient):
        return sum(layer(gradient) for layer in (*self.body.values(), self.head))


def _gradient(rank):
    return torch.randn(48, 67, generator=torch.Generator().manual_seed(rank))


def _parallel(model=None, **options):
    model = model or Model()
    return fc.parallelize(model, torch.optim.SGD(model.parameters(), 1), **options)


def _train(rank, device="cpu", **options):
    model, optimizer = _parallel(Model().to(device), **options)
    for _ in range(STEPS):
        model(_gradient(rank).to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e6)
        optimizer.step()
        optimizer.zero_grad()
    found = fc.state_dict(model)["model"], fc.plan_of(model), fc.profile_of(model)
    fc.release(model)
    return found


def each_on_its_wire(rank, world, modes=MODES, device="cpu"):
    expected = -STEPS * sum(map(_gradient, range(world))) / world
    for seed, mode in ((seed, mode) for seed in (None, 3) for mode in modes):
        with quick_plans(seed):
            weights, plan, profile = _train(rank, device, wire_dtype=WIRES, **MODES[mode])
        assert_same_on_all(weights.values())
        for name, (least, most) in ERRORS.items():
            assert least < error(weights[name].cpu(), expected) < most, (mode, name)
        assert {p.name: own.gradients for p, own in zip(plan.parameters, plan.codecs)} == CODECS
        assert {p.name: profile.codec_of(p).name for p in profile.parameters} == CODECS
        assert fc.Profile.from_json(profile.to_json()) == profile


def test_each_parameter_travels_on_its_wire():
    ranks.run(2, each_on_its_wire)


def test_keys_hold_for_a_compiled_model_with_or_without_its_prefix():
    wires = {"": torch.int4, "head": None, "_orig_mod.body.a": torch.int8}
    compiled = torch.compile(Model(), backend="eager")
    state = training_state(_parallel(compiled, wire_dtype=wires, shard={"body.b": "local"})[0])
    params = {param.name.split(".")[-2]: param for param in state.params}
    found = [state.options.wires.gradients(params[name]).spec.name for name in ("head", "a", "c")]
    assert found == ["exact", "int8", "int4"] and params["b"].placement == "local"


def _plans_and_feedback(rank, world):
    with quick_plans():
        _, plan, _ = _train(rank, wire_dtype=WIRES, shard="optimizer")
        plan = fc.Plan.from_json(plan.to_json())
        given = [
            _train(rank, plan=plan, shard="optimizer", **more)[0]
            for more in ({}, {"wire_dtype": WIRES})
        ]
        torch.testing.assert_close(*given, rtol=0, atol=0)
        with pytest.raises(fc.InputError, match=r"'head\.weight' as int8, not as exact"):
            _parallel(plan=plan, shard="optimizer", wire_dtype=WIRES | {"head": None})
        fed = _train(rank, wire_dtype=WIRES, error_feedback=True)[0]
    expected = -STEPS * sum(map(_gradient, range(world))) / world
    for name, (_, most) in ERRORS.items():
        assert error(fed[name], expected) < most / (5 if "int" in CODECS[name] else 1)
    with pytest.raises(fc.MismatchError, match="wire_dtype"):
        _parallel(wire_dtype={"": torch.int4, "head" if rank else "body.a": None})
    fc.release(_parallel(wire_dtype=dict(sorted(WIRES.items(), reverse=bool(rank))))[0])


def test_plans_feedback_and_agreement():
    ranks.run(2, _plans_and_feedback)


def _frozen_under_ddp(rank, world):
    ddp = nn.parallel.DistributedDataParallel(model := Model(), find_unused_parameters=True)
    model.body.requires_grad_(False)
    fc.register_ddp_hook(ddp, wire_dtype={"": torch.int4, "head": None})
    ddp(_gradient(rank)).backward()
    assert error(model.head.weight.grad, sum(map(_gradient, range(world))) / world) < 1e-6


def test_the_hook_takes_what_was_frozen_after_ddp_was_built():
    ranks.run(2, _frozen_under_ddp)


@pytest.mark.parametrize(
    ("wire_dtype", "words"),
    [
        ({"router": None}, "no module or parameter is named 'router'; did you mean 'body.router'"),
        ({0: torch.int8}, "wire_dtype: expected the name of a module or a parameter as a key"),
        ({"head": "int8"}, r"wire_dtype\['head'\]: expected torch.int8, torch.int4, .* got 'int8'"),
        ({"head": torch.int8, "body.a": torch.int4}, "one parameter, but 'body.a' sends it as"),
    ],
)
def test_a_dict_that_does_not_fit_is_refused(wire_dtype, words):
    model = Model()
    model.head.weight = model.body["a"].weight
    with pytest.raises(fc.InputError, match=words):
        _parallel(model, wire_dtype=wire_dtype)
