"""Loss on each wire, with three seeds: python -m bench.quality RESULTS.json PICTURE.png

Two models learn Python's own manual, and are scored on a tenth of it that they never see. A seed
fixes the first weights and the batches. Runs that RESULTS.json has are not made again.
"""

import json
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

from bench.ranks import on_ranks
from fusedcomm.measure.train import Contender, Workload

LENGTH, SEEDS = 64, (0, 1, 2)
WIRES = {
    "fp32": "DDP 25 MB",
    "int8": "fc none overlap int8",
    "int8, sharded, feedback": "fc optimizer overlap int8 feedback",
    "PowerSGD, rank 4": "DDP 1000 MB PowerSGD",
}
COLOURS = dict(zip(WIRES, ("#222222", "#0072b2", "#56b4e9", "#d55e00")))


class Job(NamedTuple):
    title: str
    steps: int
    scores: int
    batch: int
    rate: float
    windows: int  # Of the held-out text, for each rank.
    wires: tuple


JOBS = {
    "scratch": Job("0.4M parameters from scratch", 400, 10, 8, 2e-3, 64, tuple(WIRES)),
    "distilgpt2": Job("Fine-tuning distilgpt2", 24, 3, 2, 1e-4, 8, ("fp32", "int8", [*WIRES][-1])),
}


def _model_and_tokens(job):
    text = "\n".join(dict.fromkeys(topics.values()))
    if job == "scratch":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        sizes = {"n_positions": LENGTH, "n_embd": 128, "n_head": 4, "n_layer": 2}
        config = GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes, **dropouts)
        return AutoModelForCausalLM.from_config(config), list(text.encode())
    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return AutoModelForCausalLM.from_pretrained(name).train(), tokens


def train(job, wire, seed):
    """Pairs of a step and the held-out loss."""
    settings, rank = JOBS[job], dist.get_rank()
    torch.manual_seed(seed)
    model, tokens = _model_and_tokens(job)
    windows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    cut = len(windows) * 9 // 10
    seen, held = windows[:cut], windows[cut:]
    held = held[:: len(held) // (2 * settings.windows)][rank::2][: settings.windows]
    batches = torch.Generator().manual_seed(100 * seed + rank)

    def loss(model):
        batch = seen[torch.randint(len(seen), (settings.batch,), generator=batches)]
        return model(batch, labels=batch).loss

    contender, curve = Contender(WIRES[wire], Workload(model, loss, lambda _: ()), clip=True), []
    torch.manual_seed(100 * seed + rank)
    for step in range(settings.steps + 1):
        if step % (settings.steps // settings.scores) == 0:
            with torch.no_grad():
                score = contender.model.eval()(held, labels=held).loss
            contender.model.train()
            dist.all_reduce(score)
            curve.append((step, score.item() / 2))
        if step < settings.steps:
            contender.optimizer.param_groups[0]["lr"] = settings.rate * (1 - step / settings.steps)
            contender.step()
    return curve


def all_seeds(job, wire):
    return [train(job, wire, seed) for seed in SEEDS]


def draw(results, path):
    figure = Figure(figsize=(10, 6), layout="constrained")
    for (above, below), (job, settings) in zip(figure.subplots(2, 2, sharex="col").T, JOBS.items()):
        curves = {wire: torch.tensor(results[f"{job}: {wire}"]) for wire in settings.wires}
        for wire, own in curves.items():
            steps, losses = own[0, 1:, 0], own[:, 1:, 1].T
            style = {"color": COLOURS[wire], "lw": 1, "ls": "-" if wire == "fp32" else "--"}
            above.plot(steps, losses, **style)[0].set_label(wire)
            below.plot(steps, losses - curves["fp32"][:, 1:, 1].T, **style)
        above.set(title=settings.title, ylabel="held-out loss, three seeds")
        above.legend(frameon=False)
        below.set(xlabel="step", ylabel="less fp32's with the same seed")
    figure.savefig(path, dpi=90)


def main(file, picture):
    results = json.loads(file.read_text()) if file.exists() else {}
    for job, settings in JOBS.items():
        for wire in settings.wires:
            if (key := f"{job}: {wire}") not in results:
                results[key] = on_ranks(2, all_seeds, job=job, wire=wire)[1][0]
                file.write_text(json.dumps(results))
            last = [curve[-1][1] for curve in results[key]]
            print(key, *(f"{loss:.4f}" for loss in last), f"mean {statistics.mean(last):.4f}")
    draw(results, picture)


if __name__ == "__main__":
    from bench import quality  # The ranks find a function by the name of its module.

    quality.main(Path(sys.argv[1]), sys.argv[2])
