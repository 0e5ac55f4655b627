"""The loss with other formats that int4 could have: python -m bench.formats

One process plays two ranks, and rounds each gradient and then their average, as the wire does.
"""

import statistics
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from bench.quality import LENGTH, MANUAL, SEEDS

STEPS, BATCH, RATE = 400, 6, 1e-3
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)])
HADAMARD /= 32**0.5


class Format(NamedTuple):
    group: int
    rotated: bool = False
    stochastic: bool = False

    def round(self, values, dice):
        turn = (lambda x: x.view(-1, 32) @ HADAMARD) if self.rotated else (lambda x: x)
        groups = turn(values).view(-1, self.group)
        steps = (groups.gather(1, groups.abs().argmax(1, True)) / -8).bfloat16().float()
        nudge = torch.rand(groups.shape, generator=dice) if self.stochastic else 0.5
        codes = ((groups / steps).nan_to_num() + nudge).floor().clamp(-8, 7)
        return turn(codes * steps).view_as(values)


FORMATS = {
    "fp32": None,
    "groups of 32": Format(32),
    "groups of 128": Format(128),
    "groups of 32, rotated": Format(32, rotated=True),
    "groups of 128, rotated": Format(128, rotated=True),
    "groups of 32, stochastic": Format(32, stochastic=True),
}


def average(gradients, form, dice):
    if form is None or gradients.dim() == 2:  # Norms travel exactly.
        return gradients.mean(0)
    return form.round(form.round(gradients, dice).mean(0), dice)


def held_out_loss(form, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    model, dice = LlamaForCausalLM(config), torch.Generator().manual_seed(seed)
    windows = torch.tensor(list(MANUAL.encode())).unfold(0, LENGTH, LENGTH)
    seen, held = windows.tensor_split([len(windows) * 9 // 10])
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True)
    for step in range(1, STEPS + 1):
        batches = seen[torch.randint(len(seen), (2, BATCH))]
        ranks = [torch.autograd.grad(model(own, labels=own).loss, parameters) for own in batches]
        for parameter, *gradients in zip(parameters, *ranks):
            parameter.grad = average(torch.stack(gradients), form, dice)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = RATE * min(10 * step, STEPS + 1 - step) / STEPS
        optimizer.step()
    with torch.no_grad():
        return model(held, labels=held).loss.item()


def error_on_heavy_tails(form):
    torch.manual_seed(0)
    gradients = torch.distributions.StudentT(3.0).sample((8, 512, 256))
    exact = gradients.mean(0)
    return float((average(gradients, form, None) - exact).norm() / exact.norm())


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, form in FORMATS.items():
        losses = [held_out_loss(form, seed) for seed in SEEDS]
        figures = *(f"{loss:.4f}" for loss in losses), f"mean {statistics.mean(losses):.4f}"
        print(f"{name}:", *figures, f"error {error_on_heavy_tails(form):.1%}", flush=True)
