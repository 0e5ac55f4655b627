"""What training costs its thread per tensor, beside DDP, and what the digest of weights costs."""

import statistics
import time
from collections import defaultdict
from unittest import mock

import torch
from torch import nn

import fusedcomm as fc
from bench.ranks import on_ranks, once
from fusedcomm.measure.train import Contender, Workload, make_workload
from fusedcomm.training.api import training_state
from fusedcomm.training.autotune.tuner import Tuner

LAYERS = 150
OURS = {
    "default": ({}, 1.3),
    "overlap": ({"overlap_forward": True}, 2),
    "optimizer, overlap": ({"shard": "optimizer", "overlap_forward": True}, 2.5),
    "parameters": ({"shard": "parameters"}, 8),
    # This model fits the default window, and so is never regathered. Here it is.
    "parameters, a limit of a quarter": (
        {"shard": "parameters", "memory_limit_bytes": 10800},
        None,
    ),
}


def stepper(name):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(LAYERS)))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(4, 8)
    if name == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    elif name != "plain":
        fc.parallelize(model, optimizer, **OURS[name][0])

    def step():
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@mock.patch.object(Tuner, "_find_rival", lambda *_: None)  # Or it would drop overlap.
def thread_times(rounds=25, steps=4):
    """Seconds on the processor per step. Waiting for the link does not count."""
    contenders = {name: stepper(name) for name in ("plain", "DDP", *OURS)}
    samples = {name: [] for name in contenders}
    for _ in range(2 + rounds):
        for name, step in contenders.items():
            step()  # With overlap, it finishes the last round's.
            began = time.thread_time()
            for _ in range(steps):
                step()
            samples[name].append((time.thread_time() - began) / steps)
    return {name: statistics.median(own[2:]) for name, own in samples.items()}


def test_time_per_tensor(benchmark, targets):
    _, [times, _] = once(benchmark, on_ranks, 2, thread_times)
    extra = {name: (each - times["plain"]) / (2 * LAYERS) * 1e6 for name, each in times.items()}
    for name, (_, most) in OURS.items():
        detail = f"{extra[name]:.1f} us; DDP {extra['DDP']:.1f} us"
        label = f"time per tensor above plain torch, over DDP's: {name}"
        ratio = extra[name] / extra["DDP"]
        if most is None:
            targets.record(label, "", f"{ratio:.2f}x", detail=detail)
        else:
            targets.at_most(label, most, ratio, detail=detail)


def llama_thread_times(rounds=15, steps=4):
    """As `thread_times`, for a tied Llama with the 146 tensors of Llama-1B, made tiny. It clips."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=16, tie_word_embeddings=True, use_cache=False, **sizes
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(64, (1, 8))
    workload = Workload(model, lambda m: m(ids, labels=ids).loss, None, True, True)
    names = "compute", "DDP 25 MB", "fc none", "fc none overlap"
    contenders, samples = (
        [Contender(name, workload, clip=True) for name in names],
        defaultdict(list),
    )
    with mock.patch.object(Tuner, "_find_rival", return_value=None):  # Or it would drop overlap.
        for each in contenders:
            each.warm_up()
    for each in contenders * rounds:
        each.step()
        began = time.thread_time()
        for _ in range(steps):
            each.step()
        samples[each.name].append((time.thread_time() - began) / steps)
    return {name: statistics.median(own) for name, own in samples.items()}


def test_host_time_of_a_llama(benchmark, targets):
    _, [times, _] = once(benchmark, on_ranks, 2, llama_thread_times)
    for name, seconds in times.items():
        targets.record(
            f"host time of a step with 146 tensors: {name}", "", f"{seconds * 1e3:.1f} ms"
        )


def fingerprint_share(steps=16):
    """The share of a step that goes to making and checking fingerprints, digests included."""
    workload = make_workload("transformer", 0.5, torch.device("cpu"))
    contender = Contender("fc none", workload)
    consistency, spent = training_state(contender.model).schedule.consistency, []

    def timed(function):
        def call(*args):
            began = time.thread_time()
            function(*args)
            spent.append(time.thread_time() - began)

        return call

    for _ in range(5):
        contender.step()
    consistency.fingerprint, consistency.check = (
        timed(consistency.fingerprint),
        timed(consistency.check),
    )
    began = time.perf_counter()
    for _ in range(steps):
        contender.step()
    return sum(spent) / (time.perf_counter() - began)


def test_cost_of_the_digest(benchmark, targets):
    _, shares = once(benchmark, on_ranks, 2, fingerprint_share)
    targets.at_most("fingerprints and digests, as a share of the step", 1, 100 * max(shares), "%")
