"""Tensor parallelism inside each of two nodes, and data parallelism over the slow link between.

The peers are what torch offers for that dimension: FSDP2, and replication with one all-reduce for
each block, which overlaps backward. An all-reduce of the gradients takes four times the compute.
"""

import copy
import gc
import statistics

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedcomm as fc
from bench.ranks import on_ranks, once
from fusedcomm.measure import network, together
from fusedcomm.measure.train import step_times
from fusedcomm.measure.turns import speedup
from fusedcomm.measure.wire import fit_link
from fusedcomm.training.api import training_state

CPU, WIRE = torch.device("cpu"), 4
PEERS = "FSDP2", "replicated"
OURS = {
    "exact": (1.0, {"overlap_forward": True}),
    "int8": (2.0, {"overlap_forward": True, "wire_dtype": torch.int8}),
    "sharded": (None, {"shard": "parameters"}),
}
PLAN = {f"self_attn.{each}_proj": ColwiseParallel() for each in "qkv"}
PLAN |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
PLAN |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
    config = transformers.LlamaConfig(
        vocab_size=1024, num_hidden_layers=4, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class OnMesh:
    """As a `Contender`. Every step clips."""

    def __init__(self, name, model, mesh):
        self.name, self.model, self._group = name, copy.deepcopy(model), mesh["dp"].get_group()
        self._ids = torch.randint(1024, (2, 128), generator=torch.manual_seed(self._group.rank()))
        self._flying, layers = [], self.model.model.layers
        for layer in layers:
            parallelize_module(layer, mesh["tp"], PLAN)
        for unit in [*layers, self.model] if name == "FSDP2" else ():
            fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=False)
        if name == "replicated":
            for unit in (
                *layers,
                self.model.lm_head,
                self.model.model.embed_tokens,
                self.model.model.norm,
            ):
                self._reduce_when_ready(list(unit.parameters()))
        self._kinds = {}  # torch's fused step and its clipping take one mesh at a time.
        for each in self.model.parameters():
            self._kinds.setdefault(getattr(each, "device_mesh", None), []).append(each)
        groups = [{"params": list(each)} for each in self._kinds.values()]
        self.optimizer = torch.optim.AdamW(groups, 1e-4, fused=True)
        if name in OURS:
            fc.parallelize(
                self.model, self.optimizer, mesh=mesh["dp"], ranks_per_node=2, **OURS[name][1]
            )

    def step(self):
        self.optimizer.zero_grad()
        self.model(self._ids, labels=self._ids).loss.backward()
        with torch.no_grad():
            while self._flying:
                work, flat, gradients = self._flying.pop(0)
                work.wait()
                parts = flat.split([each.numel() for each in gradients])
                torch._foreach_copy_(gradients, [p.view_as(g) for p, g in zip(parts, gradients)])
        if self.name in OURS:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        else:
            norms = [nn.utils.get_total_norm([p.grad for p in ps]) for ps in self._kinds.values()]
            total = torch.stack([n.full_tensor() if isinstance(n, DTensor) else n for n in norms])
            for parameters in self._kinds.values():
                nn.utils.clip_grads_with_norm_(parameters, 1.0, total.norm())
        self.optimizer.step()

    def warm_up(self):
        self.step()
        while self.name in OURS and not training_state(self.model).tuner.settled:
            self.step()
        self.step()
        self.finish()

    def finish(self):
        if self.name in OURS:
            fc.synchronize(self.model)

    def _reduce_when_ready(self, parameters):
        def count(_):
            if all(each.grad is not None for each in parameters):
                gradients = [local(each.grad) for each in parameters]
                flat = torch.cat([each.flatten() for each in gradients]).div_(self._group.size())
                work = dist.all_reduce(flat, group=self._group, async_op=True)
                self._flying.append((work, flat, gradients))

        for each in parameters:
            each.register_post_accumulate_grad_hook(count)


def races(runs):
    mesh, results = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), []
    for _ in range(runs):
        network.set_own_rate(network.OPEN_BITS_PER_SECOND)
        model = llama()
        alone = OnMesh("compute", model, mesh)
        # Each rank of a node sends its own part once, over the link that both share.
        sent = 2 * sum(local(each).nbytes for each in alone.model.parameters())
        fit_link(alone, WIRE, CPU, sent)
        contenders = [alone, *(OnMesh(name, model, mesh) for name in (*PEERS, *OURS))]
        times = together.slowest(step_times(contenders, CPU, rounds=1, steps=3))
        best = min(PEERS, key=lambda name: times[name].median)
        ratios = {name: speedup(times[name], times[best]) for name in OURS}
        results.append([ratios, {name: each.median for name, each in times.items()}])
        del alone, contenders
        gc.collect()
    return results


def test_two_by_two(benchmark, targets, request):
    if obstacle := network.obstacle():
        pytest.skip(obstacle)
    count, gbit = request.config.getoption("runs"), network.OPEN_BITS_PER_SECOND * 1e-9
    _, [runs, *_] = once(benchmark, on_ranks, 4, races, gbit, 2, runs=count)
    steps = {name: statistics.median(run[1][name] for run in runs) for name in runs[0][1]}
    detail = "ms: " + "; ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in steps.items())
    for name, (needed, _) in OURS.items():
        ratios = [run[0][name] for run in runs]
        targets.over_runs(f"2 x 2 ranks, {name}: against the faster peer", needed, ratios, detail)
