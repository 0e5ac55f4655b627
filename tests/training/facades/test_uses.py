"""What a program may do with the DTensors of a parallelized model, on one pair of ranks."""

import copy
import functools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import fusedcomm as fc
from tests.support import ranks
from tests.training.facades import meshes
from tests.training.facades.meshes import build, clipping
from tests.training.harness import quick_plans


def _pair():
    return init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))


def _prepared(model, mesh, **options):
    with quick_plans():
        return meshes.prepared(model.distribute(mesh["tp"]), mesh["dp"], **options)


def _swaps_data(rank, world):
    mesh = _pair()
    for shard in "none", "optimizer", "parameters":
        model, *_ = _prepared(build(), mesh, shard=shard)
        with fc.gathered(model):
            kept = [each.data for each in model.parameters()]
            for each in model.parameters():
                each.data = each.data * 0
            assert not model.head.weight.to_local().any()
            for each, old in zip(model.parameters(), kept):
                each.data = old
            with pytest.raises(fc.InputError, match="expected the DTensor's shape"):
                model.up.bias.data = torch.zeros(32)
        torch.testing.assert_close(fc.state_dict(model)["model"], build().state_dict())


def test_weights_that_are_swapped_out_by_data_come_back():
    ranks.run(2, _swaps_data)


def _initializes(rank, world):
    def normal(module):
        for each in module.parameters(recurse=False):
            each.data.normal_()

    mesh = _pair()
    for init in None, normal:
        model = build(device="meta")
        _prepared(model, mesh, shard="parameters", init=init)
        weights = fc.state_dict(model)["model"]
        for name in "up.weight", "down.weight", "head.weight":
            assert len(weights[name].unique()) == weights[name].numel()
    return torch.rand(())


def test_the_parts_of_a_model_on_the_meta_device_start_from_different_values():
    first, second = ranks.run(2, _initializes)
    assert first == second  # They would still draw the same dropout.


class Local(meshes.Net):
    """It also computes with a part by itself, as experts do."""

    def forward(self, x):
        own = torch.nn.functional.linear(self.first(x), self.head.weight.to_local())
        return super().forward(x) + own.mean() / 8


def _autocasts(rank, world):
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten._to_copy.default and result.ndim == 2:
                local = result._local_tensor if isinstance(result, DTensor) else result
                copies.append(StorageWeakRef(local.untyped_storage()))
            return result

    mesh, found, copies = _pair(), {}, []
    for shard in "none", "parameters":
        model, optimizer, loss = _prepared(build(Local), mesh, shard=shard)
        copies.clear()
        with torch.autocast("cpu", cache_enabled=False), Copies():
            output = loss(0)
        kept = [each for each in copies if not each.expired()]
        output.backward()
        optimizer.step()
        found[shard] = meshes.result(model, optimizer, [])
    assert len(copies) == 6 and not kept
    torch.testing.assert_close(found["parameters"], found["none"])


def test_the_copies_that_autocast_makes_of_sharded_weights_are_not_kept_for_backward():
    ranks.run(2, _autocasts)


def _converts(rank, world):
    model, optimizer, loss = _prepared(build(), _pair(), overlap_forward=True)
    clipping(model, optimizer, loss, range(1))
    model.to("cpu").float()
    with pytest.raises(fc.InputError, match=r"'up\.weight' is a DTensor, which cannot be moved"):
        model.up.double()
    assert copy.deepcopy(model).double().up.weight.dtype == torch.float64
    clipping(model, optimizer, loss, range(1, 2))
    expected = meshes.alone(functools.partial(clipping, steps=range(2)), build(), 1)["weights"]
    torch.testing.assert_close(fc.state_dict(model)["model"], expected, rtol=0, atol=1e-4)
    fc.release(model)
    assert model.double().up.weight.dtype == torch.float64


def test_a_conversion_of_the_model_changes_nothing_or_is_refused():
    ranks.run(2, _converts)
