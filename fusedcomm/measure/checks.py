"""Checks of this installation on this device. Each returns what is wrong, or None."""

import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from .. import ragged
from ..buffers import layout, path
from ..buffers.copier import Copier
from ..collectives import blocking
from ..kernels import reference
from ..kernels.table import FLOATS
from ..scheduler.scheduler import Scheduler
from ..transport.peers import Peers

Check = Callable[[], str | None]
Tensors = list[torch.Tensor]

_F32, _BF16 = torch.float32, torch.bfloat16
# The tensors' dtypes and the buffer's. With and without stats, each is compiled for itself.
_QUICK_CASES = [((_F32,), _F32), ((_F32,), _BF16)]
_CASES = [
    *_QUICK_CASES,
    ((_F32,), torch.float16),
    ((_F32, _BF16), _F32),
    *(((each,), each) for each in (_BF16, torch.float16, torch.float64, torch.complex64)),
    *(((each,), each) for each in (torch.uint8, torch.int16, torch.int32, torch.int64)),
]
_LONG = 70_001  # Several of the kernel's blocks, and a tail.
TIMEOUT = 60


def kernel_checks(device: torch.device, quick: bool) -> dict[str, Check]:
    """These do not communicate."""
    checks: dict[str, Check] = {"path": functools.partial(_path, device)}
    for dtypes, flat in _QUICK_CASES if quick else _CASES:
        name = f"pack and unpack, {' and '.join(map(_name, dtypes))}"
        name += "" if dtypes == (flat,) else f" as {_name(flat)}"
        checks[name] = functools.partial(_kernel, dtypes, flat, device)
    return checks


def collective_checks(device: torch.device) -> dict[str, Check]:
    """torch's own comes first: if that fails, the fault is the cluster's."""
    _, rank, world = Peers.of(None)

    def values(of: int = rank) -> Tensors:
        return [((torch.arange(n, device=device) + of) % 7).float() for n in (1, 33, _LONG)]

    def summed() -> Tensors:
        return [torch.stack(each).sum(0) for each in zip(*map(values, range(world)))]

    def stock() -> str | None:
        for tensor in (own := values()):
            dist.all_reduce(tensor)
        return _compare(own, summed())

    def all_reduce() -> str | None:
        blocking.all_reduce(own := values(), bucket_bytes=65536)
        return _compare(own, summed())

    def broadcast() -> str | None:
        blocking.broadcast(own := values(), src=world - 1)
        return _compare(own, values(world - 1))

    def scheduled() -> str | None:
        own, shard = values(), torch.empty(_LONG, device=device)
        rows = torch.stack([own[-1] + row for row in range(world)])
        gathered, mine = torch.empty_like(rows), own[-1].clone()
        with Scheduler(partition_bytes=65536, timeout=TIMEOUT) as scheduler:
            order = list(enumerate(own))[:: -1 if rank % 2 else 1]
            handles = [scheduler.all_reduce(tensor, name=str(index)) for index, tensor in order]
            handles.append(scheduler.reduce_scatter(shard, rows, name="scatter"))
            handles.append(scheduler.all_gather(gathered, mine, name="gather"))
            for handle in handles:
                handle.wait()
        total, everyone = summed(), torch.stack([values(of)[-1] for of in range(world)])
        return _compare([*own, shard, gathered], [*total, total[-1] + world * rank, everyone])

    def uneven() -> str | None:
        def message(source: int, target: int) -> torch.Tensor:
            return torch.full(((source + target) % 3, 5), source * world + target, device=device)

        received = ragged.all_to_all([message(rank, peer) for peer in range(world)])
        return _compare(received, [message(peer, rank) for peer in range(world)])

    return {
        "torch.distributed.all_reduce": stock,
        "fc.all_reduce": all_reduce,
        "fc.broadcast": broadcast,
        "fc.Scheduler: reduce, scatter and gather": scheduled,
        "fc.ragged.all_to_all": uneven,
    }


def _path(device: torch.device) -> str | None:
    chosen = os.environ.get("FUSEDCOMM_KERNELS", "").strip().lower() == "aten"
    if path.uses_triton(device) or device.type != "cuda" or chosen:
        return None
    return "Triton does not work on this GPU; FUSEDCOMM_KERNELS=aten accepts the slower path"


def _kernel(dtypes: tuple[torch.dtype, ...], flat: torch.dtype, device: torch.device) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def samples(dtype: torch.dtype) -> Tensors:
        def make(*shape: int) -> torch.Tensor:
            drawn = torch.rand(shape, generator=generator, dtype=torch.float64) * 100
            return drawn.to(dtype).to(device)

        strided = make(4, 5, 6, 7).permute(0, 3, 1, 2), make(9, 40)[:, ::2], make(34, 3).t()
        return [make(), make(33), make(64), make(_LONG), make(_LONG)[1:], *strided]

    sources, targets = ([t for dtype in dtypes for t in samples(dtype)] for _ in range(2))
    numels = [tensor.numel() for tensor in sources]
    for shards, scale in ((1, 1.0), (3, 0.3 if flat in FLOATS else 1.0)):
        shard = layout.in_order(layout.whole(layout.shard_numel(n, shards) for n in numels))
        plan = layout.rank_major(shard, numels, shards)
        copier = Copier.of(plan, sources, flat)
        stats = torch.zeros(2, dtype=torch.float64, device=device) if scale != 1.0 else None
        packed, expected = (torch.ones(plan.numel, dtype=flat, device=device) for _ in range(2))
        copier.pack(sources, packed, scale, stats)
        reference.pack(plan.segments, sources, expected, scale)
        if problem := _compare([packed], [expected]) or _compare_stats(stats, [expected]):
            return f"pack: {problem}"
        wanted = [target.zero_().contiguous().clone() for target in targets]
        copier.unpack(targets, packed, scale, stats)
        reference.unpack(plan.segments, wanted, expected, scale)
        if problem := _compare(targets, wanted) or _compare_stats(stats, wanted):
            return f"unpack: {problem}"
    return None


def _compare(actual: Tensors, expected: Tensors) -> str | None:
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return "the results have wrong shapes"
    wrong = sum(int(one.ne(other).count_nonzero()) for one, other in zip(actual, expected))
    return f"{wrong} of {sum(t.numel() for t in expected)} elements are wrong" if wrong else None


def _compare_stats(stats: torch.Tensor | None, written: Tensors) -> str | None:
    if stats is None:
        return None
    expected = sum(float(tensor.double().square().sum()) for tensor in written)
    squares, non_finite = stats.tolist()
    if non_finite or not abs(squares - expected) <= 1e-4 * expected:
        return f"the sum of squares and the flag are {squares}, {non_finite}, not {expected}, 0"
    return None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
