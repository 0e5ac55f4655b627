"""Models that are compiled in each way there is, compared with eager DDP."""

import contextlib
from typing import NamedTuple

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from fusedcomm.training.api import training_state
from tests.training.harness import MODES, assert_same, outcome

WIDTH, STEPS = 8, 8
MIXED = {"": "optimizer", "blocks.0": "parameters", "blocks.1": "none"}
OPTIONS = MODES | {
    "mixed": {"shard": MIXED, "overlap_forward": True},
    "auto": {"shard": "auto", "overlap_forward": True},
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down = nn.Linear(width, width)  # Registered against the order of use.
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, width)
        self.norm.weight.requires_grad = False

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    def __init__(self, width=WIDTH, reentrant=None):
        super().__init__()
        self.reentrant = reentrant  # None is without checkpoints.
        self.head, self.stem = nn.Linear(width, 3), nn.Linear(6, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            if self.reentrant is None or not torch.is_grad_enabled():
                x = block(x)
            else:
                x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def block_method(model, **how):
    for block in model.blocks:
        block.compile(**how)
    return model


def block_wrapper(model, **how):
    for at, block in enumerate(model.blocks):
        model.blocks[at] = torch.compile(block, **how)
    return model


def block_forward(model, **how):
    for block in model.blocks:
        block.forward = torch.compile(block.forward, **how)
    return model


def model_method(model, **how):
    model.compile(**how)
    return model


def model_wrapper(model, **how):
    return torch.compile(model, **how)


def model_forward(model, **how):
    model.forward = torch.compile(model.forward, **how)
    return model


class Way(NamedTuple):
    compile: object
    before: bool  # Than fc.parallelize.
    backend: str = "aot_eager"
    fullgraph: bool = True
    reentrant: bool | None = None
    width: int = WIDTH
    evaluates: bool = True


def graphs():
    return counters["stats"]["unique_graphs"]


def train(way, run):
    """Accumulates, and evaluates. The reference is not compiled."""
    ours, how = run.options is not None, {"backend": way.backend, "fullgraph": way.fullgraph}
    torch.manual_seed(run.rank)
    plain = model = Stack(way.width, way.reentrant).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    if ours and way.before:
        model = way.compile(model, **how)
        if model is not plain and isinstance(shard := run.options.get("shard"), dict):
            named = {f"_orig_mod.{name}" if name else "": value for name, value in shard.items()}
            run.options = run.options | {"shard": named}
    model = run.wrap(model, optimizer)
    if ours and not way.before:
        model = way.compile(model, **how)
    for step in range(STEPS):
        with model.no_sync() if step % 4 == 2 else contextlib.nullcontext():
            model(run.batch(step)).square().mean().backward()
        if step % 4 == 2:
            continue
        optimizer.step()
        if step % 2:  # Otherwise sharded gradients are there during the next forward pass.
            (model if ours else plain).zero_grad()
        if way.evaluates and step % 5 == 1:
            with torch.no_grad():
                run.see(model(run.batch(99)))
    if ours and run.options.get("overlap_forward") and run.options.get("shard") != "auto":
        parallel = training_state(run.model)
        assert any(p.hidden is not None for p in parallel.params), "nothing is left pending"


def same_as_ddp(rank, world, way, modes=OPTIONS, device="cpu", seed=0):
    """Returns how many graphs each mode has added. None may warn."""

    def result(options, seed=None):
        got, said = outcome(lambda run: train(way, run), rank, world, options, False, seed, device)
        got["weights"] = {k.replace("_orig_mod.", ""): v for k, v in got["weights"].items()}
        assert not said, said
        return got

    expected, added = result(None), []
    torch.compiler.reset()
    for at, mode in enumerate(modes):
        before = graphs()
        try:
            searched = mode in ("auto", "mixed") or (at + seed) % 3 == 0
            assert_same(result(OPTIONS[mode], None if searched else seed + at), expected, 1e-4)
        except Exception as error:
            error.add_note(f"in the mode {mode!r}, with {way}")
            raise
        added.append(graphs() - before)
    return added
