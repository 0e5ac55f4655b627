"""All-reduces a model's gradients at each fusion size, beside torch's ways of doing it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from .. import _torch
from ..collectives.blocking import all_reduce
from ..collectives.buckets import default_bucket_bytes
from ..planning.cost.baselines import ddp_buckets
from ..planning.profile import Parameter
from ..scheduler.scheduler import Scheduler
from ..scheduler.settings import default_sizes
from ..transport.peers import Peers
from .together import gather, slowest
from .turns import Timing, in_turns

LINK = "link"
PER_TENSOR, IDIOM, COALESCED = "per tensor", "flatten idiom", "coalesced"
BUCKET, FUSION, PARTITION, DDP = "bucket_bytes", "fusion_bytes", "partition_bytes", "DDP buckets"
OURS = (BUCKET, FUSION, PARTITION)

Tensors = list[torch.Tensor]
Call = Callable[[], object]
Tick = Callable[[float], object]  # Is told the fraction that is done.

_PERIOD = 251  # A prime, so that a block which lands at a wrong offset does not match by chance.
_MOST_ADDENDS = 16  # Of at most 15 each: their sum is exact even in bfloat16.
_BYTES_PER_TURN, _MOST_CALLS = 8 << 20, 8


class Measured(NamedTuple):
    method: str
    setting: int | None  # The size that was swept. None is the method's default.
    nbytes: int
    numel: int
    timing: Timing  # The slowest rank's.
    wrong: int  # Over all ranks.


def default_size(method: str, device: torch.device) -> int | None:
    """None for DDP, whose default has a smaller first bucket and so is not any one size."""
    sizes: dict[str, int] = default_sizes(device.type)._asdict()
    return default_bucket_bytes(device) if method == BUCKET else sizes.get(method)


def measure_link(
    sizes: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    rounds: int,
    tick: Tick = lambda _: None,
) -> list[Measured]:
    """One dist.all_reduce of each size, as nccl-tests times it."""
    found = []
    for number, size in enumerate(sizes):
        tick(number / len(sizes))
        tensor = torch.empty(size // dtype.itemsize, dtype=dtype, device=device)
        call = functools.partial(dist.all_reduce, tensor)
        wrong = sum(gather(_Known([tensor]).count_wrong(call)))
        calls = max(min(_BYTES_PER_TURN // size, _MOST_CALLS), 1)
        turns = in_turns(
            {LINK: call}, device, rounds=rounds, calls=calls, warmup=0, before=dist.barrier
        )
        timing = slowest({LINK: turns[LINK].wall})[LINK]
        found.append(Measured(LINK, None, tensor.nbytes, tensor.numel(), timing, wrong))
    return found


def sweep(
    parameters: Sequence[Parameter],
    sizes: Sequence[int],
    device: torch.device,
    rounds: int,
    tick: Tick = lambda _: None,
    wanted: Callable[[str, int | None], bool] = lambda *_: True,
) -> list[Measured]:
    """Every method at every size takes its turn in each round. No compute runs beside them."""
    tensors = [
        torch.empty(p.numel, dtype=getattr(torch, p.dtype), device=device) for p in parameters
    ]
    with _contenders(parameters, tensors, sizes) as every:
        contenders = {key: call for key, call in every.items() if wanted(*key)}
        turns = len(contenders) * (1 + rounds * (2 if device.type == "cuda" else 1))
        done = iter(range(turns))

        def before() -> None:
            tick(next(done, turns) / turns)
            dist.barrier()

        known, wrong = _Known(tensors), []
        for call in contenders.values():  # This is the warm-up too.
            before()
            wrong.append(known.count_wrong(call))
        named = {str(key): call for key, call in contenders.items()}
        results = in_turns(named, device, rounds=rounds, warmup=0, before=before)
    timings = slowest({name: result.wall for name, result in results.items()}).values()
    totals = sum(tensor.nbytes for tensor in tensors), sum(tensor.numel() for tensor in tensors)
    return [
        Measured(*key, *totals, timing, sum(counts))
        for key, timing, counts in zip(contenders, timings, zip(*gather(wrong)))
    ]


@contextlib.contextmanager
def _contenders(
    parameters: Sequence[Parameter], tensors: Tensors, sizes: Sequence[int]
) -> Iterator[dict[tuple[str, int | None], Call]]:
    lanes: dict[torch.dtype, Tensors] = {}
    for tensor in tensors:
        lanes.setdefault(tensor.dtype, []).append(tensor)
    device = tensors[0].device
    found: dict[tuple[str, int | None], Call] = {
        (PER_TENSOR, None): functools.partial(_per_tensor, tensors),
        (IDIOM, None): lambda: list(map(_idiom, lanes.values())),
    }
    if device.type == "cpu" or Peers.of(None).uses_nccl(device):  # gloo's takes no GPU tensors.
        found[COALESCED, None] = lambda: list(map(_coalesced, lanes.values()))
    settings = [None, *sizes]
    for size in settings:
        found[BUCKET, size] = functools.partial(all_reduce, tensors, bucket_bytes=size)
    with contextlib.ExitStack() as stack:
        for method in (FUSION, PARTITION):
            for size in settings:
                scheduler = Scheduler(
                    fusion_bytes=size if method == FUSION else None,
                    partition_bytes=size if method == PARTITION else None,
                    timeout=300,
                )
                found[method, size] = _scheduled(stack.enter_context(scheduler), tensors)
        room = {dtype: _torch.flatten_dense(lane) for dtype, lane in lanes.items()}
        for size in settings:
            found[DDP, size] = _like_ddp(parameters, tensors, dict(room), size)
        yield found


def _per_tensor(tensors: Tensors) -> None:
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()


def _idiom(tensors: Tensors) -> None:
    flat = _torch.flatten_dense(tensors)
    dist.all_reduce(flat)
    for tensor, reduced in zip(tensors, _torch.unflatten_dense(flat, tensors)):
        tensor.copy_(reduced)


def _coalesced(tensors: Tensors) -> None:
    with _torch.coalescing() as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()


def _scheduled(scheduler: Scheduler, tensors: Tensors) -> Call:
    """One submission per tensor, in the order of a backward pass."""
    named = [(str(index), tensor) for index, tensor in enumerate(tensors)][::-1]

    def run() -> None:
        for handle in [scheduler.all_reduce(tensor, name=name) for name, tensor in named]:
            handle.wait()

    return run


def _like_ddp(
    parameters: Sequence[Parameter],
    tensors: Tensors,
    room: dict[torch.dtype, torch.Tensor],
    size: int | None,
) -> Call:
    """DDP's buckets, copies and collectives. DDP itself would need a model for each size."""
    buckets = []
    for operation in ddp_buckets(parameters, size and size / 2**20):
        own = [tensors[index] for index, _, _ in operation.parts]
        numels, dtype = [tensor.numel() for tensor in own], own[0].dtype
        flat, room[dtype] = room[dtype].tensor_split([sum(numels)])
        buckets.append((own, flat, flat.split_with_sizes(numels)))

    def run() -> None:
        works = []
        for own, flat, views in buckets:
            _torch.foreach_copy_(views, own)
            works.append(dist.all_reduce(flat, async_op=True))
        for (own, _, views), work in zip(buckets, works):
            work.wait()
            _torch.foreach_copy_(own, views)

    return run


class _Known:
    """Values that differ by rank and by place, and whose sum is exact in any order and dtype."""

    def __init__(self, tensors: Tensors) -> None:
        _, rank, world = Peers.of(None)
        stride = -(-world // _MOST_ADDENDS)
        places, ranks = torch.arange(_PERIOD), torch.arange(world)[:, None]
        drawn = torch.randint(1, 16, (world, _PERIOD), generator=torch.Generator().manual_seed(0))
        table = drawn * (places % stride == ranks % stride)
        repeats = max(tensor.numel() for tensor in tensors) // _PERIOD + 2
        self._tensors = tensors
        self._starts = [index % _PERIOD for index in range(len(tensors))]
        self._own, self._sum = (
            row.to(tensors[0].device, torch.uint8).repeat(repeats)
            for row in (table[rank], table.sum(0))
        )

    def count_wrong(self, reduce: Call) -> int:
        """Leaves zeros, which stay finite however often they are summed."""
        for tensor, values in zip(self._tensors, self._cut(self._own)):
            tensor.copy_(values)
        reduce()
        pairs = zip(self._tensors, self._cut(self._sum))
        wrong = torch.stack([tensor.ne(expected).count_nonzero() for tensor, expected in pairs])
        _torch.foreach_zero_(self._tensors)
        return int(wrong.sum())

    def _cut(self, values: torch.Tensor) -> Tensors:
        return [values[at : at + len(tensor)] for at, tensor in zip(self._starts, self._tensors)]
