"""Each result is compared with that of Fabric's own DDP, on the same ranks."""

import pytest
import torch
from torch import nn

import fusedcomm as fc
from tests.integrations.common import MODES, as_launched, assert_same, is_overlapping, no_notices
from tests.support.ranks import run


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 8))

    def training_step(self, batch):
        return (self(batch).float() - batch.float()).square().mean()


def launched(mode, precision="32-true"):
    import lightning

    from fusedcomm.integrations.fabric import FusedCommStrategy

    strategy = "ddp" if mode is None else FusedCommStrategy(**mode)
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2, precision=precision)
    fabric.launch()
    return fabric


def set_up(fabric, apart=False, seed=0, compiled=False, empty=False):
    torch.manual_seed(seed)
    with fabric.init_module(empty_init=empty):
        model = torch.compile(Net(), backend="eager") if compiled else Net()
    if apart:
        model = fabric.setup_module(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    return (model, fabric.setup_optimizers(optimizer)) if apart else fabric.setup(model, optimizer)


def train(fabric, model, optimizer, steps, clip):
    for step in steps:
        for last in (False, True):
            torch.manual_seed(100 * step + 10 * last + fabric.global_rank)
            with fabric.no_backward_sync(model, enabled=not last):
                fabric.backward(model.training_step(torch.randn(4, 8)))
        if clip:
            fabric.clip_gradients(model, optimizer, **clip)
        optimizer.step()
        (optimizer if step % 2 else model).zero_grad()


def saved(fabric, model, optimizer, file):
    fabric.save(file, {"model": model, "optimizer": optimizer, "step": 8})
    return torch.load(file)["model"]


def _as_ddp(rank, world, folder, settings):
    as_launched(rank, world)
    for precision, clip, building, tolerance in settings:
        results = {}
        for name, mode in {"stock": None, **MODES}.items():
            fabric = launched(mode, precision)
            model, optimizer = set_up(fabric, **building)
            with no_notices():
                train(fabric, model, optimizer, range(8), clip)
            if "overlap_forward" in (mode or ()) and "clip_val" not in clip:
                assert is_overlapping(model), (name, clip)
            first = saved(fabric, model, optimizer, folder / name)
            model, optimizer = set_up(fabric, seed=1, **building)
            assert fabric.load(folder / name, {"model": model, "optimizer": optimizer}) == {
                "step": 8
            }
            train(fabric, model, optimizer, range(8, 10), clip)
            results[name] = first, saved(fabric, model, optimizer, folder / "resumed")
            fabric.barrier()
            for ours, theirs in zip(results[name], results["stock"]):
                assert_same(ours, theirs, f"{name}, {precision}, {clip}", tolerance)


def test_the_weights_and_checkpoints_are_those_of_ddp(tmp_path):
    settings = [
        ("32-true", {}, {}, 2e-5),
        ("32-true", {"max_norm": 0.3}, {"apart": True}, 2e-5),
        ("bf16-mixed", {"clip_val": 0.02}, {}, 2e-3),
    ]
    run(2, _as_ddp, tmp_path, settings)


@pytest.mark.full
def test_compiled_and_in_true_bf16(tmp_path):
    settings = [
        ("32-true", {"max_norm": 0.3}, {"compiled": True}, 2e-5),
        ("32-true", {}, {"compiled": True, "apart": True}, 2e-5),
        ("bf16-true", {}, {}, 2e-2),
    ]
    run(2, _as_ddp, tmp_path, settings)


def _never_whole(rank, world, folder):
    as_launched(rank, world)
    stock = launched(None)
    model, optimizer = set_up(stock)
    stock.save(folder / "start", {"model": model})
    train(stock, model, optimizer, range(6), {})
    expected = saved(stock, model, optimizer, folder / "stock")

    for apart in (False, True):
        fabric = launched({"shard": "parameters"})
        with fabric.init_module(empty_init=True):
            blank = Net()
        with pytest.raises(fc.InputError, match=r"load it after fabric\.setup"):
            fabric.load(folder / "start", {"model": blank})
        model, optimizer = set_up(fabric, apart, empty=True)
        fabric.load(folder / "start", {"model": model})
        train(fabric, model, optimizer, range(6), {})
        assert_same(fc.state_dict(model)["model"], expected, f"apart={apart}")

    with pytest.raises(fc.InputError, match="did you mean 'shard'"):
        launched({"shards": "optimizer"})


def test_a_model_on_the_meta_device(tmp_path):
    run(2, _never_whole, tmp_path)
