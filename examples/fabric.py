"""Train a small language model on Python's manual with Fabric. Needs fusedcomm[lightning].

python examples/fabric.py CHECKPOINT [--steps 40] [--shard optimizer]

If the checkpoint is there, it goes on from it.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from lightning import Fabric
from torch import nn

from fusedcomm.integrations.fabric import FusedCommStrategy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--devices", type=int, default=2)
parser.add_argument("--shard", default="none", choices=["none", "optimizer", "parameters"])
options = parser.parse_args()

strategy = FusedCommStrategy(shard=options.shard, overlap_forward=True)
fabric = Fabric(devices=options.devices, strategy=strategy)
fabric.launch()

# It predicts each byte from the eight before it.
windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, 9, 1)
model = nn.Sequential(
    nn.Embedding(256, 32), nn.Flatten(), nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)
)
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 3e-3))
state = {"model": model, "optimizer": optimizer, "step": 0}
if options.checkpoint.exists():
    fabric.load(options.checkpoint, state)

for step in range(state["step"], options.steps):
    torch.manual_seed(step * fabric.world_size + fabric.global_rank)
    for last in (False, True):
        batch = fabric.to_device(windows[torch.randint(len(windows), (64,))])
        with fabric.no_backward_sync(model, enabled=not last):
            loss = nn.functional.cross_entropy(model(batch[:, :-1]), batch[:, -1])
            fabric.backward(loss / 2)
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
    fabric.print(f"step {step}: loss {loss.item():.3f}")
fabric.save(options.checkpoint, state | {"step": options.steps})
