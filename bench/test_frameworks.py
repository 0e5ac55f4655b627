"""The Trainer and Lightning with one changed line, beside themselves with tuned DDP.

A framework owns its loop, so each turn is a whole run, of which the last steps are timed. Both clip
and log the loss at every step. The link is set from the compute, as in test_loop.py.
"""

import copy
import logging
import tempfile
import time
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from bench.ranks import on_ranks, once
from fusedcomm.measure import network, together
from fusedcomm.measure.train import Contender, Workload
from fusedcomm.measure.turns import Timing
from fusedcomm.measure.wire import fit_link

CPU = torch.device("cpu")
EXACT = {"overlap_forward": True}
INT8 = EXACT | {"wire_dtype": torch.int8}


def llama(transformers):
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=2048, num_hidden_layers=6, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config), torch.randint(2048, (6, 128))


def distilgpt2(transformers):
    config = transformers.GPT2Config(n_layer=6, use_cache=False)
    return transformers.GPT2LMHeadModel(config), torch.randint(50257, (2, 64))


def with_trainer(model, batch, steps, way, note):
    """`way` is DDP's bucket size in MB, or our options. `note` is called after each step."""
    import transformers

    from fusedcomm.integrations.transformers import Trainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            note()

    ours = isinstance(way, dict)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, ddp_backend="gloo", max_steps=steps, logging_steps=1,
            per_device_train_batch_size=len(batch), save_strategy="no", disable_tqdm=True,
            ddp_find_unused_parameters=False, ddp_bucket_cap_mb=None if ours else way,
        )  # fmt: skip
        rows = [{"input_ids": row, "labels": row} for row in batch] * steps * dist.get_world_size()
        kind, extra = (Trainer, {"fusedcomm": way}) if ours else (transformers.Trainer, {})
        trainer = kind(model, arguments, train_dataset=rows, callbacks=[Clock()], **extra)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def with_lightning(model, batch, steps, way, note):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from fusedcomm.integrations.lightning import FusedCommStrategy

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, tokens, _):
            self.log("loss", loss := self.model(tokens, labels=tokens).loss)
            return loss

        def on_train_batch_end(self, *_):
            note()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    rows = batch.repeat(steps * dist.get_world_size(), 1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    if isinstance(way, dict):
        strategy = FusedCommStrategy(**way)
    else:
        strategy = pl.strategies.DDPStrategy(bucket_cap_mb=way, gradient_as_bucket_view=True)
    # Each rank's namespace is a machine of its own to Lightning too.
    strategy.cluster_environment = TorchElasticEnvironment()
    pl.Trainer(
        accelerator="cpu", strategy=strategy, devices=dist.get_world_size(), max_steps=steps,
        gradient_clip_val=1.0, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(rows, len(batch)))  # fmt: skip


class Case(NamedTuple):
    train: object
    build: object
    wire: float
    ours: dict
    needed: float | None = None
    caps_mb: tuple = (1, 4)
    steps: int = 5


CASES = {
    "trainer_exact": Case(with_trainer, llama, 1.3, EXACT, 1.1),
    "trainer_int8": Case(with_trainer, llama, 4, INT8, 2.5, (1,), steps=4),
    "lightning_exact": Case(with_lightning, llama, 1.3, EXACT),
    "lightning_int8": Case(with_lightning, llama, 4, INT8, None, (1,), steps=4),
    "distilgpt2_exact": Case(with_trainer, distilgpt2, 1.3, EXACT, 1.05, (4,), 3),
    "distilgpt2_int8": Case(with_trainer, distilgpt2, 4, INT8, None, (4,), 2),
}


def race(name, runs):
    import transformers

    case = CASES[name]
    torch.manual_seed(0)
    model, batch = case.build(transformers)
    alone = Contender("compute", Workload(model, lambda m: m(batch, labels=batch).loss, None), True)
    alone.optimizer = torch.optim.AdamW(alone.model.parameters(), fused=True)  # As the Trainer's.
    rate, compute = fit_link(alone, case.wire, CPU)
    del alone

    def turn(way):
        ends, first = (
            [],
            17 if way is case.ours else 2,
        )  # To have the final plan, or rebuilt buckets.

        def note():
            ends.append(time.perf_counter())

        case.train(copy.deepcopy(model), batch, first + case.steps, way, note)
        return (ends[-1] - ends[first - 1]) / case.steps

    ways = {"ours": case.ours} | {f"DDP {cap} MB": cap for cap in case.caps_mb}
    samples = {name: [] for name in ways}
    for number in range(runs):
        for name in reversed(ways) if number % 2 else ways:
            samples[name].append(turn(ways[name]))
    times = together.slowest({name: Timing(tuple(each)) for name, each in samples.items()})
    steps = "; ".join(f"{name} {timing.median * 1e3:.0f}" for name, timing in times.items())
    ours = times.pop("ours")
    tuned = min(times.values(), key=lambda timing: timing.median)
    ratios = [theirs / own for theirs, own in zip(tuned.samples, ours.samples)]
    return ratios, f"{rate * 1e-9:.2f} Gbit/s; ms: compute {compute * 1e3:.0f}; {steps}"


@pytest.mark.parametrize("name", CASES)
def test_framework(benchmark, targets, request, name):
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    case, gbit = CASES[name], network.OPEN_BITS_PER_SECOND * 1e-9
    runs = request.config.getoption("runs")
    _, [(ratios, detail), _] = once(benchmark, on_ranks, 2, race, gbit, name=name, runs=runs)
    target = f"{name}, wire {case.wire:g}x compute, against tuned DDP"
    targets.over_runs(target, case.needed, ratios, detail)
