"""One checkpoint for a whole mesh, which loads on another and on none."""

import copy
import itertools
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import fusedcomm as fc
from tests.support import ranks
from tests.training.facades import meshes
from tests.training.facades.meshes import STEPS, alone, build, clipping, prepared, square
from tests.training.harness import MODES, assert_same, quick_plans

HALF = 5


def _on(shape):
    """A model on a mesh of that shape, or on none, and the data-parallel mesh."""
    if shape is None:
        return build(), init_device_mesh("cpu", (4,))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    return build().distribute(mesh["tp"]), mesh["dp"]


def _resumes(rank, world, folder):
    expected, modes = alone(clipping, build()), list(MODES.values())[1:]
    targets = itertools.cycle([(1, 4), None, (2, 2)])
    for saving, loading in zip(modes, modes[::-1]):
        with quick_plans():
            model, optimizer, loss = prepared(*_on((2, 2)), **saving)
            seen = clipping(model, optimizer, loss, range(HALF))
            fc.save_checkpoint(folder / "mesh", model, optimizer, extra=HALF, wait=False).wait()
            saved = meshes.result(model, optimizer, [])
            # By way of another mesh, or none, and back.
            other, stepper, _ = prepared(*_on(next(targets)), **loading)
            assert fc.load_checkpoint(folder / "mesh", other, stepper) == HALF
            assert_same(meshes.result(other, stepper, []), saved, tolerance=0)
            fc.save_checkpoint(folder / "other", other, stepper)
            state = fc.state_dict(other, stepper)
            for by_folder in (True, False):
                model, optimizer, loss = prepared(*_on((2, 2)), **loading)
                if by_folder:
                    fc.load_checkpoint(folder / "other", model, optimizer)
                else:
                    fc.load_state_dict(model, optimizer, state)
                later = clipping(model, optimizer, loss, range(HALF, STEPS))
                assert_same(meshes.result(model, optimizer, seen + later), expected)
    return saved


def test_it_resumes_on_any_mesh_and_in_one_process(tmp_path):
    saved = ranks.run(4, _resumes, tmp_path)[0]
    model = build()
    optimizer = meshes.adamw(model.parameters())
    fc.parallelize(model, optimizer)
    fc.load_checkpoint(tmp_path / "mesh", model, optimizer)
    assert_same(meshes.result(model, optimizer, []), saved, tolerance=0)


def _exports(rank, world, folder):
    mesh, start = square(), build()
    nn.init.normal_(start.unused.weight)
    for shard in "none", "parameters":
        model = copy.deepcopy(start).distribute(mesh["tp"])
        fused = distribute_tensor(
            start.first.weight.data.t(), mesh["tp"], [_StridedShard(1, split_factor=2)]
        )
        model.fused = nn.Parameter(fused)
        expected = {**start.state_dict(), "fused": start.first.weight.t()}
        with quick_plans():
            prepared(model, mesh["dp"], shard=shard)
        fc.save_checkpoint(folder / "checkpoint", model)
        fc.load_checkpoint(folder / "checkpoint", model)
        fc.save_safetensors(model, folder / "export")
        files = (load_file(each) for each in (folder / "export").glob("*.safetensors"))
        torch.testing.assert_close({k: v for each in files for k, v in each.items()}, expected)

    fc.save_safetensors(fc.parallelize(copy.deepcopy(start), None)[0], folder / "plain")
    for shard in "optimizer", "parameters":
        with torch.device("meta"):
            model = meshes.Net()
        meshes.check(
            clipping, model.distribute(mesh["tp"]), mesh["dp"], alone(clipping, start),
            shard=shard, init=folder / "plain",
        )  # fmt: skip
        assert not model.up.weight.is_meta and model.up.weight.to_local().shape == (8, 8)


def test_exports_are_whole_and_fill_a_mesh_on_the_meta_device(tmp_path):
    ranks.run(4, _exports, tmp_path)


def _signalled(rank, world, folder):
    """The first signal finds the ranks of each pair on both sides of a step."""
    model, optimizer, loss = prepared(*_on((2, 2)), overlap_forward=True)
    said = []

    def save(*_):
        try:
            said.append(fc.save_checkpoint(folder / str(len(said)), model, optimizer))
        except fc.FusedCommError as error:
            said.append(str(error))

    signal.signal(signal.SIGUSR1, save)
    loss(0).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    if rank % 2:
        optimizer.step()
    signal.raise_signal(signal.SIGUSR1)
    if not rank % 2:
        optimizer.step()
    signal.raise_signal(signal.SIGUSR1)
    assert said[0].startswith("nothing was saved") and not (folder / "0").exists()


@pytest.mark.full
def test_a_handler_saves_the_parts_of_one_step_or_refuses(tmp_path):
    ranks.run(4, _signalled, tmp_path)
    fc.parallelize(model := build(), optimizer := meshes.adamw(model.parameters()))
    fc.load_checkpoint(tmp_path / "1", model, optimizer)
    expected = alone(lambda *args: clipping(*args, range(1)), build())
    assert_same(meshes.result(model, optimizer, expected["seen"]), expected)


def _keeps_residuals(rank, world, folder):
    torch.use_deterministic_algorithms(True)
    mesh, found = square(), []
    for resumed in False, True:
        model = build(width=128).distribute(mesh["tp"])
        model, optimizer, loss = prepared(
            model, mesh["dp"], wire_dtype=torch.int4, error_feedback=True
        )
        if resumed:
            fc.load_checkpoint(folder, model, optimizer)
        else:
            clipping(model, optimizer, loss, range(1))
            fc.save_checkpoint(folder, model, optimizer)
        clipping(model, optimizer, loss, range(1, 2))
        found.append(meshes.result(model, optimizer, []))
    assert_same(*found, tolerance=0)


@pytest.mark.full
def test_residuals_resume_on_the_same_mesh(tmp_path):
    ranks.run(4, _keeps_residuals, tmp_path)
