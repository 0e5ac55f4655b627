"""One collective on flat memory, and the arithmetic that every backend shares."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias

import torch
import torch.distributed as dist

from ..errors import InputError
from ..kernels.table import FLOATS

Kind: TypeAlias = Literal[
    "all_reduce", "push_pull", "reduce_scatter", "all_gather", "broadcast", "all_to_all"
]
Op: TypeAlias = "str | dist.ReduceOp | dist.ReduceOp.RedOpType"
Finish: TypeAlias = Callable[[], None]
Sequel: TypeAlias = Callable[[], "Collective | None"]

_OPS = ("sum", "avg", "min", "max")
_APPLY: dict[str, Callable[..., object]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}
# What both gloo and NCCL can reduce.
NATIVE = (*FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64)


class Subgroup(NamedTuple):
    """Some of a group's ranks, and which of them this one is."""

    ranks: tuple[int, ...]
    own: int

    @property
    def size(self) -> int:
        return len(self.ranks)


class Collective(NamedTuple):
    """`local` is 1-D and contiguous: what is reduced or broadcast in place, or this rank's shard.

    `rows` has one contiguous row per rank: the input of a reduce-scatter, the output of an
    all-gather. "push_pull" is an all-reduce by way of the rank `root`. Where the backend can tell,
    a collective pairs only with those of its size and `mark` on the other ranks.

    An all-to-all sends the parts of `local` and fills those of `rows`, which is then 1-D. `splits`
    has the elements that go to each rank, and those that come from each.

    `among` and `sequel` need a backend that is `routes.StagedBackend`. The sequel is called when
    this collective has finished, and may return the next.
    """

    kind: Kind
    local: torch.Tensor
    rows: torch.Tensor | None = None
    op: str = "sum"  # Never "avg": see `scales`.
    root: int = 0
    mark: int = 0
    splits: tuple[Sequence[int], Sequence[int]] = (), ()
    among: Subgroup | None = None
    sequel: Sequel | None = None
    turn: tuple[int, int] | None = None

    def plain(self) -> "Collective":
        """The same on types that backends know: bytes to move, real numbers to reduce."""
        dtype, op = self.local.dtype, self.op
        if self.kind == "all_to_all":
            assert self.rows is not None
            sent, received = ([n * dtype.itemsize for n in each] for each in self.splits)
            local, rows = self.local.view(torch.uint8), self.rows.view(torch.uint8)
            return self._replace(local=local, rows=rows, splits=(sent, received))
        if self.kind in ("all_gather", "broadcast"):
            dtype = torch.uint8
        elif dtype == torch.bool:
            dtype, op = torch.uint8, "min" if op == "min" else "max"
        elif dtype.is_complex:
            dtype = dtype.to_real()
        if dtype == self.local.dtype:
            return self
        viewed = None if self.rows is None else self.rows.view(dtype)
        return self._replace(local=self.local.view(dtype), rows=viewed, op=op)


class Backend(Protocol):
    """Carries collectives. Every rank starts the same ones, and finishes them, in one order."""

    on_stream: bool
    """Whether finishing makes the current stream wait, rather than the host."""

    def start(self, collective: Collective) -> Finish: ...


class LocalBackend:
    """The backend of a world of one."""

    on_stream = True

    def start(self, collective: Collective) -> Finish:
        kind, local, rows, *_ = collective.plain()
        if rows is not None and kind == "all_to_all":
            rows.copy_(local)
        elif rows is not None:
            target, source = (rows[0], local) if kind == "all_gather" else (local, rows[0])
            target.copy_(source)
        return lambda: None


def op_name(op: Op) -> str:
    if isinstance(op, str) and op in _OPS:
        return op
    if isinstance(op, (dist.ReduceOp, dist.ReduceOp.RedOpType)):
        for name in (*_OPS, "product"):
            if op == getattr(dist.ReduceOp, name.upper()):
                return name
    raise InputError(f'op: expected "sum", "avg", "min", "max" or such a ReduceOp, got {op!r}')


def op_flaw(op: str, dtype: torch.dtype) -> str | None:
    """Why `op` cannot reduce `dtype`; None if it can."""
    if op == "avg" and dtype not in FLOATS and not dtype.is_complex:
        return f'expected a float of 16 bits or more for op "avg", got {dtype}'
    if op not in ("sum", "avg") and dtype.is_complex:
        return f'expected a real dtype for op "{op}", got {dtype}'
    if op == "product" and dtype == torch.bool:
        return 'expected numbers for op "product", got torch.bool; use "min"'
    return None


def scales(op: str, dtype: torch.dtype, world: int) -> tuple[str, float, float]:
    """The op for the backend, and the factors to apply before and after it.

    An average divides first, as DDP does, so that the sum cannot overflow. fp16 divides by a power
    of two, which is exact: 65504 / 3 would round up, and three of those are infinite.
    """
    if op != "avg":
        return op, 1.0, 1.0
    if dtype in (torch.float16, torch.complex32):
        divisor = 1 << (world - 1).bit_length()
        return "sum", 1 / divisor, divisor / world
    return "sum", 1 / world, 1.0


def combine(
    received: Sequence[torch.Tensor], own: torch.Tensor, op: str, out: torch.Tensor
) -> None:
    """Reduce the parts in order into `out`, which may be `own`. `received` is overwritten."""
    apply = _APPLY[op]
    if own.dtype in NATIVE:
        total = received[0]
        for part in received[1:]:
            apply(total, part, out=total)
        apply(total, own, out=out)
        return
    # torch has no arithmetic for fp8 and wide unsigned integers. With the top bit flipped, a
    # uint64 sorts as an int64 does.
    flip = -(1 << 63) if own.dtype == torch.uint64 and op in ("min", "max") else 0
    wide = torch.float32 if own.is_floating_point() else torch.int64
    parts = [part.to(wide) ^ flip if flip else part.to(wide) for part in (*received, own)]
    combine(parts[:-1], parts[-1], op, parts[-1])
    out.copy_(parts[-1] ^ flip if flip else parts[-1])
