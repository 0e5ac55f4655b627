"""Runs one training loop under DDP and under fc.parallelize, and compares what comes out."""

import contextlib
import dataclasses
import warnings
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fusedcomm as fc
from fusedcomm.planning.solver import ordering
from fusedcomm.runtime import probe
from fusedcomm.training.api import training_state
from fusedcomm.training.autotune import profiling
from fusedcomm.training.autotune.tuner import Tuner
from tests.support.data import assert_finite
from tests.support.streams import maybe_simulated

STEPS = 10
MODES = {
    "replicated": {},
    "replicated, overlap": {"overlap_forward": True},
    "optimizer": {"shard": "optimizer"},
    "optimizer, overlap": {"shard": "optimizer", "overlap_forward": True},
    "parameters": {"shard": "parameters"},
}
REPLICATED = list(MODES)[:2]
WHOLE = list(MODES)[:4]


class Net(nn.Module):
    """Odd sizes, a parameter smaller than any world, and registration against forward order."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(13, 3)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.middle = nn.Linear(17, 13)
        self.first = nn.Linear(6, 17)

    def forward(self, x):
        return self.out(self.gain * self.middle(self.first(x).tanh()).tanh())


class Run:
    """What a loop is given. `options` of None means DDP."""

    def __init__(self, rank, world, options, device="cpu"):
        self.rank, self.world, self.options, self.device = rank, world, options, device
        self.shard = (options or {}).get("shard", "none")
        self.seen = []

    def wrap(self, model, optimizer, **ddp):
        """Returns what to call. `self.model` is the model itself."""
        self.model, self.optimizer = model, optimizer
        if self.options is None:
            return DistributedDataParallel(model, **ddp)
        wrapped, same = fc.parallelize(model, optimizer, **{"timeout": 60, **self.options})
        assert wrapped is model and same is optimizer
        return model

    def build(self, make=Net, optimizer=None, **ddp):
        torch.manual_seed(self.rank)  # Ranks start apart, and must take rank 0's weights.
        model = make().to(self.device)
        optimizer = (optimizer or (lambda ps: torch.optim.AdamW(ps, 0.01)))(model.parameters())
        return self.wrap(model, optimizer, **ddp), optimizer

    def batch(self, step, *shape):
        generator = torch.Generator().manual_seed(1000 * step + self.rank)
        return torch.randn(*(shape or (4, 6)), generator=generator).to(self.device)

    def train(self, model, optimizer, *shape, steps=range(STEPS)):
        for step in steps:
            optimizer.zero_grad()
            model(self.batch(step, *shape)).square().mean().backward()
            optimizer.step()

    def clip(self, max_norm, norm_type=2.0):
        if self.options is None:
            return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm, norm_type)
        return fc.clip_grad_norm_(self.model, max_norm, norm_type)

    def see(self, value):
        self.seen.append(value.detach().cpu().clone() if torch.is_tensor(value) else value)

    def result(self):
        many = isinstance(self.optimizer, list)
        if self.options is None:
            weights = self.model.state_dict()
            states = [each.state_dict() for each in (self.optimizer if many else [self.optimizer])]
            buffers = dict(self.model.named_buffers())
            for buffer in buffers.values():
                torch.distributed.broadcast(buffer, 0)
        else:
            state = fc.state_dict(self.model, self.optimizer)
            weights, states = state["model"], state["optimizer"] if many else [state["optimizer"]]
        return {"weights": dict(weights), "state": [s["state"] for s in states], "seen": self.seen}

    def close(self):
        if self.options is not None:
            fc.barrier()
            training_state(self.model).session.close()


class _ShortSearch(ordering._Search):
    """Every stage runs, but ends early. How good a plan is, is a matter for tests/planning."""

    def run(self, usual, starts):
        self.effort //= 20
        return super().run(usual, starts)


@contextlib.contextmanager
def short_searches():
    """Overlap is also kept, though it loses on any model that is small enough for a test."""
    with (
        mock.patch.object(ordering, "_Search", _ShortSearch),
        mock.patch.object(Tuner, "_find_rival", return_value=None),
    ):
        yield


@contextlib.contextmanager
def quick_plans(seed=None):
    """Skip measuring the link, and search briefly. With a seed, take a random plan instead."""

    def draw(profile, *, shard, overlap_forward, memory_limit_bytes):
        plan = fc.Plan.random(profile, seed, shard=shard, memory_limit_bytes=memory_limit_bytes)
        return dataclasses.replace(plan, unhalved=seed % 4)

    with (
        mock.patch.object(probe, "measure", lambda *_: probe.Speed(1e-5, 1e6, 1e-5)),
        short_searches(),
        contextlib.nullcontext() if seed is None else mock.patch.object(profiling, "search", draw),
    ):
        yield


def outcome(loop, rank, world, options, simulate=False, seed=None, device="cpu"):
    """The loop's result, and the warnings that fusedcomm gave."""
    run = Run(rank, world, options, device)
    with (
        warnings.catch_warnings(record=True) as caught,
        quick_plans(seed),
        maybe_simulated(simulate, rank),
    ):
        warnings.simplefilter("always")
        loop(run)
        result = run.result()
        run.close()
    said = [str(each.message) for each in caught]
    assert not [text for text in said if "lr_scheduler.step()" in text or "overridden" in text]
    return result, [text for text in said if text.startswith("fusedcomm")]


def assert_same(actual, expected, tolerance=1e-5, finite=True):
    """Two loops that diverge agree in nothing, so only a case about NaN may turn `finite` off."""
    for key in actual:
        if finite:
            assert_finite(expected[key], key)
        torch.testing.assert_close(
            actual[key], expected[key], rtol=tolerance, atol=tolerance, check_device=False,
            equal_nan=not finite, msg=lambda text, key=key: f"{key}: {text}",
        )  # fmt: skip


def compare(rank, world, loop, simulate=False, seed=None, device="cpu"):
    expected, _ = outcome(loop.function, rank, world, None, device=device)
    for mode in loop.modes:
        try:
            actual, said = outcome(loop.function, rank, world, MODES[mode], simulate, seed, device)
            assert_same(actual, expected, loop.tolerance)
            wanted = loop.gives_up.get(mode)
            assert (len(said) == 1 and wanted in said[0]) if wanted else not said, said
        except Exception as error:
            error.add_note(f"in the mode {mode!r}")
            raise
