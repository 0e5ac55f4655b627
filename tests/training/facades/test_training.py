"""Tensor and expert parallelism beside fc.parallelize, against one process."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.training import wires
from tests.training.facades import meshes
from tests.training.facades.meshes import STEPS, Mixture, alone, build, check, clipping, square
from tests.training.harness import MODES, assert_same, quick_plans


def plain(model, optimizer, loss):
    for step in range(STEPS):
        loss(step).backward()
        optimizer.step()
        model.zero_grad()
    return []


def accumulating_under_a_scaler(model, optimizer, loss):
    """One step overflows, in only one rank's part of one gradient."""
    scaler, seen, overflows = torch.amp.GradScaler("cpu", 64.0), [], []
    spike = torch.ones(model.up.bias.shape)
    spike[-1] = torch.inf
    if isinstance(model.up.bias, DTensor):
        spike = dist.tensor.distribute_tensor(spike, model.up.bias.device_mesh)
    model.up.bias.register_hook(lambda gradient: gradient * spike if overflows else None)
    for step in range(STEPS):
        with getattr(model, "no_sync", contextlib.nullcontext)():
            scaler.scale(loss(step + 50)).backward()
        overflows[:] = [True] * (step in (1, 6))
        scaler.scale(loss(step)).backward()
        overflows.clear()
        scaler.unscale_(optimizer)
        held = optimizer.param_groups[0]["params"]  # As Lightning clips.
        norm = nn.utils.clip_grad_norm_(held, 0.05, torch.inf if step % 2 else 2, foreach=False)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen += [scaler.get_scale(), norm.nan_to_num(-1, -1)]
    return seen


def _plans(rank, world, loop, sequence):
    mesh, expected = square(), alone(loop, build())
    for number, options in enumerate([*MODES.values(), {"shard": "auto"}]):
        model = build().distribute(mesh["tp"], sequence)
        seed = number if sequence and options.get("shard") != "auto" else None
        check(loop, model, mesh["dp"], expected, seed=seed, **options)


@pytest.mark.parametrize(
    ("loop", "sequence"), [(clipping, False), (plain, True), (accumulating_under_a_scaler, True)]
)
def test_column_row_and_sequence_plans_give_the_weights_of_one_process(loop, sequence):
    ranks.run(4, _plans, loop, sequence)


def _experts(rank, world, dispatches):
    mesh, expected = square(), alone(clipping, build(Mixture), 4 if dispatches else 2)
    for options in MODES.values():
        model = build(Mixture).distribute(mesh["tp"], dispatches)
        with wires.in_two_levels():
            data = init_device_mesh("cpu", (4,)) if dispatches else mesh["dp"]
            check(clipping, model, data, expected, ranks_per_node=2, **options)
    if dispatches:  # The experts' dimension is then the one to shard over.
        model = build(Mixture).distribute(mesh["tp"], dispatches)
        check(clipping, model, mesh, expected, shard="parameters")


@pytest.mark.parametrize("dispatches", [False, True])
def test_experts_are_averaged_over_their_replicas_though_some_are_idle(dispatches):
    ranks.run(4, _experts, dispatches)


def _wires(rank, world):
    mesh, start = square(), build(width=128)
    exact = alone(clipping, start)["weights"]
    for wire, slack in (torch.bfloat16, 0.05), (torch.int8, 0.2), (torch.int4, 0.6):
        for options in list(MODES.values())[1:]:
            model = copy.deepcopy(start).distribute(mesh["tp"])
            feedback = wire == torch.int4
            found = meshes.together(
                clipping, model, mesh["dp"], wire_dtype=wire, error_feedback=feedback, **options
            )["weights"]
            everyone = [None] * world
            dist.all_gather_object(everyone, found)
            torch.testing.assert_close(everyone[0], found, rtol=0, atol=0)
            moved = exact["up.weight"] - start.up.weight
            assert 0 < (found["up.weight"] - exact["up.weight"]).norm() < slack * moved.norm()


def test_every_wire_leaves_all_ranks_with_the_same_bits():
    ranks.run(4, _wires)


def _narrow(rank, world):
    mesh, options = square(), {"shard": "parameters", "param_dtype": torch.bfloat16}
    whole, split = (
        meshes.together(clipping, model, mesh["dp"], **options)["weights"]
        for model in (build(), build().distribute(mesh["tp"]))
    )
    for name, start in build().state_dict().items():
        assert split[name].dtype == torch.float32
        assert (split[name] - whole[name]).norm() <= 0.03 * (whole[name] - start).norm(), name


@pytest.mark.full
def test_parts_compute_in_bf16_and_keep_their_masters():
    ranks.run(4, _narrow)


def _three_dimensions(rank, world):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("replicate", "shard", "tp"))
    data, expected = mesh["replicate", "shard"], alone(clipping, build(), 4)
    with wires.in_two_levels():
        for options in list(MODES.values())[1:]:
            model = build().distribute(mesh["tp"])
            check(clipping, model, data, expected, ranks_per_node=4, **options)
    with quick_plans():
        model, *_ = meshes.prepared(build().distribute(mesh["tp"]), data, shard="parameters")
    sizes = {param.name: len(param.shard) for param in training_state(model).params}
    assert (sizes["up.weight"], sizes["first.weight"]) == (16 * 8 // 4, 6 * 8 // 4)


def test_replicas_of_shards_beside_tensor_parallelism():
    ranks.run(8, _three_dimensions)


def _plain_models(rank, world):
    mesh = square()
    check(clipping, build(), mesh["dp"], alone(clipping, build()), shard="optimizer")
    check(clipping, build(), mesh, alone(clipping, build(), 4), shard="parameters")
    model, *_ = meshes.prepared(build(), mesh, shard="parameters")
    assert training_state(model).session.routes.sharded.among.ranks == (rank & 2, rank | 1)


def test_a_mesh_is_a_group_for_a_model_without_dtensors():
    ranks.run(4, _plain_models)


def _compiled(rank, world):
    mesh, expected = square(), alone(clipping, build())
    for options in list(MODES.values())[1:]:
        model = build().distribute(mesh["tp"], sequence=True)
        model.compile(backend="aot_eager", fullgraph=True)
        check(clipping, model, mesh["dp"], expected, **options)


def _pending_input(rank, world):
    """The first layer's output is still being reduced when the compiled one takes it."""
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    reference, x = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8)), torch.randn(4, 6)
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "1": ColwiseParallel(output_layouts=Replicate()),
    }
    model = parallelize_module(copy.deepcopy(reference), mesh["tp"], plan)
    model[1].compile(backend="aot_eager")
    fc.parallelize(model, None, mesh=mesh["dp"])
    for each in model, reference:
        each(x).square().sum().backward()
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), reference[0].weight.grad)


def test_gradients_pass_through_a_compiled_block_whose_input_is_pending():
    ranks.run(2, _pending_input)


def test_a_model_is_compiled_whole():
    ranks.run(4, _compiled)


class Scale(torch.autograd.Function):
    """As a fused kernel does, it takes a parameter itself."""

    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.square().sum()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0] * 2 * gradient


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def touching_weights_and_gradients(model, optimizer, loss):
    """With the parameters that the program had before fc.parallelize."""
    seen = []
    for step in range(STEPS):
        model.down.weight.requires_grad_(step != 6)
        optimizer.zero_grad()
        (loss(step) + whole(Scale.apply(model.up.weight)) / 50).backward()
        model.up.weight.grad *= 2
        model.head.weight.grad = model.head.weight.grad / 3
        model.head.bias.grad.add_(model.head.bias.detach(), alpha=0.1)
        seen += [whole(model.up.weight.grad).clone(), model.head.weight.grad.norm(1)]
        seen.append(nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.05))
        optimizer.step()
        with torch.no_grad():
            model.up.weight.mul_(0.99)
            model.up.bias.data = model.up.bias.data + 0.01
            seen += [whole(copy.deepcopy(model.head.weight)), model.up.weight.grad.norm()]
    seen.append(whole(torch.autograd.grad(whole(model.up.bias.sum()), [model.up.bias])[0]))
    return seen


def _as_dtensors(rank, world):
    mesh, loop = square(), touching_weights_and_gradients
    for options in list(MODES.values())[:2]:
        check(loop, build().distribute(mesh["tp"]), mesh["dp"], alone(loop, build()), **options)
    model = build().distribute(mesh["tp"])
    before = [(each, each.shape, getattr(each, "placements", None)) for each in model.parameters()]
    with quick_plans():
        model, optimizer, loss = meshes.prepared(model, mesh["dp"], shard="parameters")
        seen = clipping(model, optimizer, loss, range(5))
    for _ in range(2):
        for each, (old, shape, placements) in zip(model.parameters(), before):
            assert each is old and each.shape == shape
            assert getattr(each, "placements", None) == placements
        if type(model.up.weight) is not DTensor:
            fc.release(model)
    assert optimizer.state[model.head.weight]["exp_avg"].shape == (5, 8)
    with quick_plans():
        fc.parallelize(model, optimizer, mesh=mesh["dp"], overlap_forward=True)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        with pytest.raises(fc.FusedCommError, match=r"Use fc\.state_dict"):
            get_state_dict(model, optimizer)
        assert type(optimizer.state_dict()["state"][4]["exp_avg"]) is DTensor
        seen += clipping(model, optimizer, loss, range(5, STEPS))
    assert_same(meshes.result(model, optimizer, seen), alone(clipping, build()))


def test_the_program_keeps_its_dtensors():
    ranks.run(4, _as_dtensors)
