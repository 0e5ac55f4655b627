"""A plan from training records its codecs and its route, and a replay keeps to them."""

import dataclasses
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm.training.api import training_state
from fusedcomm.training.autotune import nodes
from tests.support import ranks
from tests.training import wires
from tests.training.harness import Run, assert_same, outcome, quick_plans


def _planned(rank, world, options):
    run = Run(rank, world, options)
    with quick_plans(), wires.in_two_levels():
        wires.plain(run)
    plan = fc.Plan.from_json(fc.plan_of(run.model).to_json())
    assert plan == fc.plan_of(run.model)
    fc.release(run.model)
    return plan


def _codecs(rank, world, shard, wire_dtype):
    plan, name = _planned(rank, world, {"shard": shard, "wire_dtype": wire_dtype}), str(wire_dtype)
    assert {f"torch.{each.gradients}" for each in plan.codecs} == {name}
    named, left_out = (
        outcome(wires.plain, rank, world, {"shard": shard, "plan": plan, **more})[0]
        for more in ({"wire_dtype": wire_dtype}, {})
    )
    assert_same(left_out, named, tolerance=0)
    opened = dataclasses.replace(plan, codecs=(), route=None)
    exact, _ = outcome(wires.plain, rank, world, {"shard": shard, "plan": opened})
    assert not torch.equal(exact["weights"]["middle.weight"], named["weights"]["middle.weight"])
    with pytest.raises(fc.InputError, match=f"as {name[6:]}, not as float16"):
        wires.plain(Run(rank, world, {"shard": shard, "plan": plan, "wire_dtype": torch.float16}))


@pytest.mark.parametrize(
    ("shard", "wire_dtype"), [("none", torch.bfloat16), ("optimizer", torch.int8)], ids=str
)
def test_a_plan_brings_its_wire_and_refuses_another(shard, wire_dtype):
    ranks.run(2, _codecs, shard, wire_dtype)


def _mixed(rank, world):
    """With a rank that has no batches, every step runs in the buckets of before the plan."""

    def joined(run):
        model, optimizer = run.build(wires.Wide, lambda each: torch.optim.SGD(each, 0.1))
        with fc.join(model):
            run.train(model, optimizer, 16, 7, 4, 4, steps=range(3 * rank))

    plan = _planned(rank, world, {"shard": "optimizer", "wire_dtype": torch.int8})
    parts = [((index, 0, entry.numel),) for index, entry in enumerate(plan.parameters)]
    operations = [
        plan.operations[0]._replace(kind=kind, parts=each)
        for kind, order in (("gather", parts), ("reduce_scatter", parts[::-1]))
        for each in order
    ]
    codecs = [
        type(each)() if entry.name == "middle.weight" else each
        for entry, each in zip(plan.parameters, plan.codecs)
    ]
    mixed = dataclasses.replace(plan, operations=operations, codecs=codecs)
    actual, expected = (
        outcome(joined, rank, world, {"shard": "optimizer", **more})[0]
        for more in ({"plan": mixed}, {})
    )
    assert_same(actual, expected, tolerance=1e-3)


def test_a_plan_may_have_a_codec_for_each_parameter():
    ranks.run(2, _mixed)


def _exact_plan(rank, world):
    plan = _planned(rank, world, {})
    with pytest.raises(fc.InputError, match="as exact, not as int8"):
        wires.plain(Run(rank, world, {"plan": plan, "wire_dtype": torch.int8}))
    with fc.Scheduler(plan=plan) as scheduler, pytest.raises(fc.InputError, match="not as int8"):
        scheduler.all_reduce(torch.ones(21), name="out.bias", wire_dtype=torch.int8)


def test_an_exact_plan_refuses_a_narrow_wire():
    ranks.run(2, _exact_plan)


def _routes(rank, world):
    def routing(**options):
        run = Run(rank, world, {"shard": "optimizer", **options})
        with mock.patch.object(nodes, "choose", side_effect=AssertionError("it was timed")):
            run.build(wires.Wide)
        found = nodes.routing_of(training_state(run.model).session)
        fc.release(run.model)
        return found

    plan = _planned(rank, world, {"shard": "optimizer", "ranks_per_node": 2, "shard_ranks": 2})
    assert plan.route == (2, 2) == routing(plan=plan)
    flat = dataclasses.replace(plan, route=type(plan.route)())
    assert routing(plan=flat, ranks_per_node=2) == (None, None)
    for name in ("ranks_per_node", "shard_ranks"):
        with pytest.raises(fc.InputError, match=f"{name}: expected the plan's own, 2, got 1"):
            routing(plan=plan, **{name: 1})


def test_a_plan_brings_its_route():
    ranks.run(4, _routes)
