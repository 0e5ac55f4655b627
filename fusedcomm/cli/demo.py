"""fusedcomm demo: trains a small transformer on Python's own manual, beside the idiom and DDP."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from ..buffers.path import path_name
from ..collectives.blocking import all_reduce, broadcast
from ..training.api import parallelize, plan_of
from ..transport.launch.init import init_for_command
from ..transport.peers import Peers

_WIDTH, _LAYERS, _CONTEXT, _BATCH = 128, 3, 32, 8


class _Model(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(_CONTEXT, _WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, 4, 4 * _WIDTH, 0.0, batch_first=True, norm_first=True
            )
            for _ in range(_LAYERS)
        )
        self.head = nn.Linear(_WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT, text.device)
        hidden = self.bytes(text[:, :-1]) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


class _Run:
    """One copy of the model, with its own way of averaging gradients."""

    def __init__(self, model: nn.Module, average: Callable[[nn.Module], None]) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        self.average = average
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, batch: torch.Tensor) -> None:
        began = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self.average(self.model)
        self.optimizer.step()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - began)


def _idiom(model: nn.Module) -> None:
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    flat = _torch.flatten_dense(gradients)
    dist.all_reduce(flat)
    flat.div_(dist.get_world_size())
    for gradient, averaged in zip(gradients, _torch.unflatten_dense(flat, gradients)):
        gradient.copy_(averaged)


def _batches(rank: int, device: torch.device) -> Iterator[torch.Tensor]:
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    windows = text.long().unfold(0, _CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(rank)
    while True:
        yield windows[torch.randint(len(windows), (_BATCH,), generator=generator)].to(device)


def _ranks_agree(model: nn.Module) -> bool:
    own = [parameter.detach() for parameter in model.parameters()]
    first = [tensor.clone() for tensor in own]
    broadcast(first, src=0)
    same = torch.tensor(all(map(torch.equal, own, first)), device=own[0].device)
    all_reduce(same, "min")
    return bool(same)


@torch.no_grad()
def _largest_difference(model: nn.Module, other: nn.Module) -> float:
    pairs = zip(model.parameters(), other.parameters())
    return float(torch.stack([(own - theirs).abs().max() for own, theirs in pairs]).max())


def run(steps: int) -> int:
    device = init_for_command()
    peers = Peers.of(None)
    console = Console(quiet=peers.rank != 0, highlight=False, markup=False, soft_wrap=True)
    torch.manual_seed(0)
    model = _Model().to(device)
    count = sum(parameter.numel() for parameter in model.parameters())
    backend = "NCCL" if peers.uses_nccl(device) else "gloo"
    console.print(f"Training {count:,} parameters on Python's manual, with {peers.world} ranks")
    console.print(f"Path: {path_name(device)} and {backend}, on {device.type}")

    idiom, ours = _Run(copy.deepcopy(model), _idiom), _Run(model, lambda _: None)
    ddp = _Run(DistributedDataParallel(copy.deepcopy(model)), lambda _: None)
    parallelize(ours.model, ours.optimizer, timeout=120)
    batches = _batches(peers.rank, device)
    hidden = console.quiet or not console.is_terminal
    for step in track(range(steps), "training", console=console, transient=True, disable=hidden):
        batch = next(batches)
        for each in (ours, idiom, ddp) if step % 2 else (idiom, ours, ddp):
            each.step(batch)
        if step == 0 or (step + 1) % max(steps // 6, 1) == 0:
            console.print(f"  step {step + 1:>4}   loss {ours.losses[-1]:.3f}")

    if (plan := plan_of(model)) is not None:
        console.print(repr(plan).strip("<>"))
    agree = _ranks_agree(model)
    mine, theirs = (1000 * statistics.median(each.seconds) for each in (ours, idiom))
    console.print(f"Loss: {ours.losses[0]:.3f} -> {ours.losses[-1]:.3f}")
    console.print(f"The same training with flatten/unflatten ends at {idiom.losses[-1]:.3f}")
    difference = _largest_difference(model, ddp.model)
    console.print(f"Largest difference from DDP's weights: {difference:.2g}")
    console.print("Ranks agree: every weight is identical" if agree else "THE RANKS DISAGREE")
    console.print(
        f"Median step: fusedcomm {mine:.1f} ms, flatten/unflatten {theirs:.1f} ms "
        f"({theirs / mine:.2f}x)"
    )
    return 0 if agree else 1
