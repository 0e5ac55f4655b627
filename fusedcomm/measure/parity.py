"""Checks that a few steps in each mode of fc.parallelize end with DDP's weights."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..codecs.integers.codec import INT4
from ..training.api import parallelize, release
from ..transport.peers import Peers
from .checks import TIMEOUT, Check

_STEPS = 7  # The first four are observed, and the rest follow a plan.
_WIDTH = 48
# For each wire, how far off DDP's a weight may end, as a share of the way it moved.
_ALLOWED = {None: 1e-3, torch.int8: 0.05, INT4.wire_dtype: 0.3}
_MODES: dict[str, dict[str, Any]] = {
    "replicated": {},
    "replicated, with overlap": {"overlap_forward": True},
    'shard="optimizer"': {"shard": "optimizer"},
    'shard="optimizer", with overlap': {"shard": "optimizer", "overlap_forward": True},
    'shard="parameters"': {"shard": "parameters"},
}
_MORE_MODES: dict[str, dict[str, Any]] = {
    'shard="auto"': {"shard": "auto", "overlap_forward": True},
    "on the int8 wire": {"wire_dtype": torch.int8, "overlap_forward": True},
    "on the int4 wire": {"wire_dtype": INT4.wire_dtype, "shard": "optimizer"},
}


def training_checks(device: torch.device, quick: bool) -> dict[str, Check]:
    """All ranks run each, in order. A job on several nodes also tries two levels in them."""
    world = Peers.of(None).world
    modes = _MODES if quick else _MODES | _MORE_MODES
    if not quick and world >= 4 and not world % 2:
        modes |= {f"shard_ranks={world // 2}": {"shard": "parameters", "shard_ranks": world // 2}}
    expected = functools.cache(lambda: _train(device, None))

    def check(options: dict[str, Any]) -> str | None:
        allowed = _ALLOWED[options.get("wire_dtype")]
        triples = zip(_model(device).named_parameters(), expected(), _train(device, options))
        for (name, start), theirs, ours in triples:
            off = float((ours - theirs).norm() / (theirs - start.detach()).norm())
            if not off <= allowed:
                return f"{name!r} is off DDP's by {off:.2g} of the way that it moved"
        return None

    return {f"training, {name}": functools.partial(check, each) for name, each in modes.items()}


def _model(device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Linear(_WIDTH, _WIDTH), nn.LayerNorm(_WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 7)
    return nn.Sequential(*layers).to(device)


def _train(device: torch.device, options: dict[str, Any] | None) -> list[torch.Tensor]:
    """The weights after a loop that clips. `options` of None means DDP."""
    called = model = _model(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    if options is None:
        called = DistributedDataParallel(model)
    else:
        parallelize(model, optimizer, timeout=TIMEOUT, **options)
    generator = torch.Generator().manual_seed(Peers.of(None).rank)
    for batch in torch.randn(_STEPS, 16, _WIDTH, generator=generator).to(device):
        (called(batch) - 1).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if options is not None:
        release(model)
    return [parameter.detach() for parameter in model.parameters()]
