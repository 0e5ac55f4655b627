"""Train on through the loss of a worker, without losing a step.

torchrun --nproc-per-node 2 --max-restarts 3 examples/restarts.py FOLDER [--die-at STEP]
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from torch import nn

import fusedcomm as fc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="for the checkpoint; all ranks must reach it")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--die-at", type=int, help="kill rank 1 at this step, once")
options = parser.parse_args()

# torchrun ends the other workers as soon as one is lost. This gives them time to save.
signal.signal(signal.SIGTERM, lambda *_: signal.alarm(25))

device, rank = fc.init(), int(os.environ.get("RANK", 0))
doomed = rank == 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
model, optimizer = fc.parallelize(model, optimizer, overlap_forward=True, undoable=True)

step = 0
if (options.folder / "checkpoint.json").exists():
    step = fc.load_checkpoint(options.folder, model, optimizer)["step"]
    fc.print_once(f"resuming after {step} steps")

try:
    while step < options.steps:
        if doomed and step == options.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        seeded = torch.Generator().manual_seed(step * 65536 + rank)  # A restart repeats the batch.
        batch = torch.randn(16, 32, generator=seeded).to(device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        step += 1
        if step % options.save_every == 0:
            fc.save_checkpoint(options.folder, model, optimizer, extra={"step": step}, wait=False)
            fc.print_once(f"step {step}: loss {loss.item():.3f}")
except fc.FusedCommError:
    step -= fc.dropped_steps(model)
    fc.save_checkpoint(options.folder, model, optimizer, extra={"step": step})
    raise

fc.save_checkpoint(options.folder, model, optimizer, extra={"step": step})
