"""Keep a moving average (EMA) of sharded weights, with Accelerate. Needs fusedcomm[accelerate].

accelerate launch --multi_gpu --num_processes 2 examples/ema.py AVERAGE.pt

The average is part of the optimizer's state. So it is sharded with the weights, is updated as each
parameter is stepped, and is in every checkpoint.
"""

import argparse

import torch
from torch import nn

import fusedcomm as fc
from fusedcomm.integrations.accelerate import Accelerator


class AveragingAdamW(torch.optim.AdamW):
    @torch.no_grad()
    def step(self, closure=None):
        loss = super().step(closure)
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                if "average" not in self.state[p]:
                    self.state[p]["average"] = p.clone()
                self.state[p]["average"].lerp_(p, 0.1)
        return loss


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))


def make_batch(step, rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(1000 * step + rank))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    accelerator = Accelerator(
        cpu=not torch.cuda.is_available(),
        fusedcomm={"shard": "parameters", "declare": {AveragingAdamW: "elementwise"}},
    )
    model = make_model()
    optimizer = AveragingAdamW(model.parameters())
    model, prepared = accelerator.prepare(model, optimizer)
    for step in range(options.steps):
        batch = make_batch(step, accelerator.process_index).to(accelerator.device)
        accelerator.backward((model(batch) - batch).square().mean())
        prepared.step()
        prepared.zero_grad()

    whole = fc.state_dict(model, optimizer)
    for index, (name, _) in enumerate(model.named_parameters()):
        whole["model"][name] = whole["optimizer"]["state"][index]["average"]
    accelerator.save(whole["model"], options.output)
    accelerator.end_training()
