"""QLoRA: frozen 4-bit weights of bitsandbytes in shards, under adapters that train as under DDP."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.training.harness import assert_same, outcome, quick_plans

bnb = pytest.importorskip("bitsandbytes")
WIDTH = 128


class Adapted(nn.Module):
    def __init__(self, **how):
        super().__init__()
        self.base = bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, **how)
        self.a, self.b = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)

    def forward(self, x):
        return (self.base(x) + self.b(self.a(x))).tanh()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)  # DDP would not share the scales.
        self.layers = nn.ModuleList(
            Adapted(quant_type=kind, compress_statistics=nested, quant_storage=storage)
            for kind in ("nf4", "fp4")
            for nested, storage in [
                (True, torch.uint8),
                (False, torch.uint8),
                (True, torch.bfloat16),
            ]
        )
        self.recomputes = False

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.recomputes else layer(x)
        return x


def trained(parameters):
    return torch.optim.AdamW([each for each in parameters if each.requires_grad], 0.01)


def _as_bits(found):
    """Codes that are stored as floats may look like NaN."""
    found["weights"] = {
        name: each.data.view(torch.uint8) if each.dtype == torch.bfloat16 else each
        for name, each in found["weights"].items()
    }
    return found


def like_ddp(rank, world, recomputes, compiled, device="cpu"):
    def loop(run):
        model, optimizer = run.build(Stack, trained)
        run.model.recomputes = recomputes
        for layer in run.model.layers if compiled and run.options else ():
            layer.compile(backend="aot_eager")
        run.train(model, optimizer, 4, WIDTH, steps=range(7))

    expected = _as_bits(outcome(loop, rank, world, None, device=device)[0])
    for options in {"shard": "parameters"}, {"shard": "auto"}:
        actual, said = outcome(loop, rank, world, options, device=device)
        assert_same(_as_bits(actual), expected)
        assert not said


@pytest.mark.parametrize(("recomputes", "compiled"), [(False, False), (True, False), (False, True)])
def test_adapters_come_out_as_under_ddp(recomputes, compiled):
    ranks.run(3, like_ddp, recomputes, compiled)


def _memory(rank, world, folder):
    model, x = Stack().to("cpu"), torch.randn(4, WIDTH)
    start, expected = copy.deepcopy(model), model(x)
    with quick_plans():
        fc.parallelize(model, optimizer := trained(model.parameters()), shard="parameters")
        training = training_state(model)
        frozen = [param for param in training.params if not param.trainable]
        assert len(frozen) == 12 and all(p.shard.nbytes * world == p.nbytes for p in frozen)
        gathered, allocate = [], training.schedule.prefetcher.unsharded.allocate

        def noting(param):
            allocate(param)
            memory = training.schedule.prefetcher.unsharded.get(param).untyped_storage()
            gathered.append(torch.multiprocessing.reductions.StorageWeakRef(memory))

        training.schedule.prefetcher.unsharded.allocate = noting
        output = model(x)
        torch.testing.assert_close(output, expected)
        assert sum(not each.expired() for each in gathered) < len(gathered) / 2
        output.sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), expected)
    fc.save_checkpoint(folder, model, optimizer)
    for param in frozen:
        param.shard.zero_()
    fc.load_checkpoint(folder, model, optimizer)
    with fc.gathered(model):
        torch.testing.assert_close(copy.deepcopy(model).train()(x), expected)
    fc.release(model)
    assert type(model.layers[0].base.weight) is bnb.nn.Params4bit
    found, wanted = (_as_bits({"weights": each.state_dict()}) for each in (model, start))
    torch.testing.assert_close(found, wanted)


def test_no_rank_keeps_the_weights_until_backward_and_all_come_back(tmp_path):
    ranks.run(2, _memory, tmp_path)
