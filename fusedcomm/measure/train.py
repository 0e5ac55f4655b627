"""Training steps under fc.parallelize and under torch's own wrappers, in turns within one run."""

import contextlib
import copy
import importlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from ..codecs.integers.codec import INT4
from ..errors import InputError
from ..training import api
from ..training.ddp_hook import register_ddp_hook
from .turns import Timing

BUCKET_CAPS_MB = (1, 2, 4, 8, 25)


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module], torch.Tensor]
    blocks: Callable[[nn.Module], Iterable[nn.Module]]  # FSDP2's units, and what is compiled.
    fused: bool | None = None  # As AdamW takes it.
    constant_buffers: bool = False  # Tuned DDP then does not broadcast them.


def _transformer(scale: float, device: torch.device) -> Workload:
    layers = [
        nn.TransformerEncoderLayer(384, 6, 1536, dropout=0.0, batch_first=True, norm_first=True)
        for _ in range(8)
    ]
    batch = torch.randn(max(round(4 * scale), 1), 64, 384, device=device)
    return Workload(nn.Sequential(*layers), lambda m: m(batch).square().mean(), nn.Module.children)


def _small_transformer(scale: float, device: torch.device) -> Workload:
    """Few weights for its tokens, so that the optimizer is a small part of a step."""
    layers = [
        nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True, norm_first=True)
        for _ in range(6)
    ]
    batch = torch.randn(max(round(6 * scale), 1), 128, 256, device=device)
    return Workload(nn.Sequential(*layers), lambda m: m(batch).square().mean(), nn.Module.children)


def _mlp(scale: float, device: torch.device) -> Workload:
    layers = [nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(6)]
    batch = torch.randn(max(round(64 * scale), 1), 512, device=device)
    return Workload(nn.Sequential(*layers), lambda m: m(batch).square().mean(), nn.Module.children)


def _resnet50(scale: float, device: torch.device) -> Workload:
    model = _optional("torchvision.models").resnet50()
    batch = torch.randn(max(round(4 * scale), 2), 3, 160, 160, device=device)

    def blocks(model: nn.Module) -> Iterable[nn.Module]:
        return (each for each in model.modules() if type(each).__name__ == "Bottleneck")

    return Workload(model, lambda m: m(batch).square().mean(), blocks)


def _distilgpt2(scale: float, device: torch.device) -> Workload:
    """The architecture with random weights, which takes the same time and needs no download."""
    transformers = _optional("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    batch = torch.randint(50257, (max(round(4 * scale), 1), 64), device=device)
    return Workload(
        model,
        lambda m: m(batch, labels=batch).loss,
        lambda m: m.get_submodule("transformer.h").children(),
    )


WORKLOADS = {
    "transformer": _transformer,
    "small-transformer": _small_transformer,
    "mlp": _mlp,
    "resnet50": _resnet50,
    "distilgpt2": _distilgpt2,
}


def _optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"this model needs `pip install {name.partition('.')[0]}`") from error


def make_workload(name: str, scale: float, device: torch.device) -> Workload:
    """`scale` multiplies the batch."""
    if name not in WORKLOADS:
        raise InputError(f"model: expected one of {', '.join(WORKLOADS)}, got {name!r}")
    torch.manual_seed(0)
    workload = WORKLOADS[name](scale, device)
    workload.model.to(device)
    return workload


def _in_bf16(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """torch's own hook refuses to run without CUDA."""
    narrow = bucket.buffer().to(torch.bfloat16).div_(dist.get_world_size())
    work: Any = dist.all_reduce(narrow, async_op=True)
    future: torch.futures.Future[torch.Tensor] = work.get_future()
    return future.then(lambda _: bucket.buffer().copy_(narrow))


def _power_sgd(model: DistributedDataParallel) -> None:
    """At rank 4, from the third step. Over gloo it needs a single bucket, or it can deadlock."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

    state: Any = hooks.PowerSGDState
    model.register_comm_hook(state(None, 4, start_powerSGD_iter=2), hooks.powerSGD_hook)


HOOKS: dict[str, Callable[[DistributedDataParallel], None]] = {
    "bf16": lambda model: model.register_comm_hook(None, _in_bf16),
    "int8": register_ddp_hook,
    "int4": lambda model: register_ddp_hook(model, wire_dtype=INT4.wire_dtype),
    "PowerSGD": _power_sgd,
}
_WIRES = {"bf16": torch.bfloat16, "int8": torch.int8, "int4": INT4.wire_dtype}


class Contender:
    """One way to train its own copy of the model. Its `name` is one of:

    "compute" (no communication), "DDP", "DDP <n> MB" (with gradient_as_bucket_view, and with a
    hook if one of `HOOKS` follows), "ZeRO" (DDP with ZeroRedundancyOptimizer), "FSDP2", or
    "fc <shard>" followed by any of "overlap", "bf16", "int8", "int4", "feedback" and "flat".
    A step has `accumulate` passes. `compiled` is "blocks" or "whole".
    """

    def __init__(
        self,
        name: str,
        workload: Workload,
        clip: bool = False,
        accumulate: int = 1,
        compiled: str | None = None,
        backend: str = "inductor",
        ranks_per_node: int | None = None,
    ) -> None:
        self.name = name
        self.ours = name.startswith("fc ")
        self._loss, self._clip, self._accumulate = workload.loss, clip, accumulate
        self.model: nn.Module = copy.deepcopy(workload.model)
        words = name.split()
        # DDP has its graphs cut in its own way, so no contender may find another's in the cache.
        compiler = _torch.own_backend(backend) if compiled else backend
        for block in workload.blocks(self.model) if compiled == "blocks" else ():
            block.compile(backend=compiler)
        if name == "FSDP2":
            from torch.distributed.fsdp import fully_shard

            kind = next(self.model.parameters()).device.type
            mesh = dist.init_device_mesh(kind, (dist.get_world_size(),))
            for unit in [*workload.blocks(self.model), self.model]:
                fully_shard(unit, mesh=mesh)
        elif name in ("DDP", "ZeRO"):
            self.model = DistributedDataParallel(self.model)
        elif words[0] == "DDP":
            self.model = DistributedDataParallel(
                self.model,
                bucket_cap_mb=int(words[1]),
                gradient_as_bucket_view=True,
            )
            self.model.broadcast_buffers = not workload.constant_buffers
            for word in words[3:]:
                HOOKS[word](self.model)
        self.optimizer: torch.optim.Optimizer = torch.optim.AdamW(
            self.model.parameters(), 1e-4, fused=workload.fused
        )
        if name == "ZeRO":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self.optimizer = ZeroRedundancyOptimizer(
                self.model.parameters(), torch.optim.AdamW, lr=1e-4
            )
        if self.ours:
            api.parallelize(
                self.model,
                self.optimizer,
                words[1],
                overlap_forward="overlap" in words,
                wire_dtype=next((_WIRES[word] for word in words if word in _WIRES), None),
                error_feedback="feedback" in words,
                ranks_per_node=1 if "flat" in words else ranks_per_node,
            )
        self._called: Any = self.model
        if compiled == "whole":
            self._called = torch.compile(self.model, backend=compiler)

    def step(self) -> None:
        self.optimizer.zero_grad()
        for _ in range(self._accumulate - 1):
            with self._without_sync():
                self._loss(self._called).backward()
        self._loss(self._called).backward()
        if self._clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    def warm_up(self) -> None:
        """Step until DDP has rebuilt its buckets, or until our plan is final."""
        for _ in range(2):
            self.step()
        while self.ours and not api.training_state(self.model).tuner.settled:
            self.step()
        self.step()
        self.finish()

    def finish(self) -> None:
        if self.ours:
            api.synchronize(self.model)

    @contextlib.contextmanager
    def _without_sync(self) -> Iterator[None]:
        model: Any = self.model
        if self.name == "FSDP2":
            model.set_requires_gradient_sync(False)
            yield
            model.set_requires_gradient_sync(True)
        else:
            with contextlib.nullcontext() if self.name == "compute" else model.no_sync():
                yield


def step_times(
    contenders: list[Contender], device: torch.device, rounds: int = 5, steps: int = 3
) -> dict[str, Timing]:
    """Seconds per step in the steady state, one sample a round, on this rank.

    An overlapped step ends with work deferred. So each turn begins with an untimed step, whose
    deferred work the first timed one pays for, and the last one's is finished off the clock.
    """
    samples: dict[str, list[float]] = {each.name: [] for each in contenders}

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    for each in contenders:
        each.warm_up()
    for number in range(rounds):
        for each in reversed(contenders) if number % 2 else contenders:
            dist.barrier()
            each.step()
            began = now()
            for _ in range(steps):
                each.step()
            samples[each.name].append((now() - began) / steps)
            each.finish()
    return {name: Timing(tuple(each)) for name, each in samples.items()}
