"""The interface of a codec, which is the one pipeline of pack, collective and unpack.

A codec makes a `Reducer` or a `Gatherer` for some `Ranges` on a route. Their `start` packs on the
current stream, and returns a `Payload`. The caller launches the payload's collective in its own
order, and calls `unpack` behind it. A codec owns its collectives, so it may take several rounds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from ..buffers import pages
from ..buffers.checks import Checked
from ..buffers.layout import Order, Span
from ..transport.collective import Collective
from ..transport.routes import Route
from .feedback import Feedback
from .specs import CodecSpec

Tensor = torch.Tensor
Tensors: TypeAlias = Sequence[Tensor | None]
"""None is packed as zeros, and is skipped when unpacking."""
Unpack: TypeAlias = Callable[[Tensors, Checked | None], None]


class Ranges(NamedTuple):
    """Which elements of which tensors one collective carries. It is hashable."""

    shapes: tuple[torch.Size, ...]
    """Of the unsharded tensors."""
    spans: tuple[Span, ...]
    """They count within a shard if there are `shards`."""
    dtype: torch.dtype
    device: torch.device
    op: str = "sum"
    shards: tuple[torch.Size, ...] | None = None
    """The shapes of this rank's shards, for a reduce-scatter or an all-gather."""
    master: torch.dtype | None = None
    """The shards' dtype, if it is not `dtype`. Sources may then have either."""
    orders: tuple[Order | None, ...] | None = None
    """In which order the spans count each tensor's elements, if not in row-major order."""
    trailer: int = 0
    """How many more values are summed exactly, from one more source after the tensors."""
    split: bool = False
    """Whether an all-reduce may be launched as two halves."""
    persistent: bool = False
    """Whether one caller launches it in every step, and waits for each launch before the next.

    An all-reduce then keeps its buffer, and sources are never written. Otherwise the tensors are
    lent until the payload is unpacked, and a codec may work in their memory.
    """

    @property
    def result_dtype(self) -> torch.dtype:
        return self.master or self.dtype

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer on the tensors' device, owned by the current stream."""
        if not self.persistent:
            return torch.empty(shape, dtype=dtype, device=self.device)
        with torch.inference_mode(False):  # It may outlive this pass.
            return pages.empty(shape, dtype, self.device)


class Payload(NamedTuple):
    """Packed values, ready to launch. The collective keeps the input alive, `unpack` the output."""

    collective: Collective
    unpack: Unpack
    """Writes the result to the tensors that it is given."""
    trailer: Tensor | None = None
    """Where the collective leaves the sums of the trailer."""


class Reducer(ABC):
    """An all-reduce of fixed ranges, or a reduce-scatter if they have shards."""

    nbytes: int
    """The size of the whole buffer that travels."""
    trailer_rows: int
    """The trailer's source has this many equal rows."""

    @abstractmethod
    def start(
        self,
        sources: Tensors,
        shards: Tensors | None = None,
        *,
        widened: bool = False,
        checked: Checked | None = None,
        first_half: bool = False,
        feedback: Feedback | None = None,
    ) -> Payload:
        """Pack the sources, which have the master's dtype if they are `widened`.

        A reduce-scatter may write straight to its `shards`, if they are given. With `first_half`,
        an all-reduce stops once each rank has its part of the sum.
        """

    @abstractmethod
    def own_pieces(self) -> list[tuple[int, Tensor, float]]:
        """This rank's part after the first half: each tensor's index, values and their scale."""

    @abstractmethod
    def second_half(self) -> Payload:
        """The all-gather that completes a split all-reduce."""

    def views(self) -> dict[int, Tensor]:
        """By index, the results that lie in a persistent buffer and need no unpacking."""
        return {}


class Gatherer(ABC):
    """An all-gather of fixed ranges."""

    nbytes: int
    """The size of the whole buffer that travels."""

    @abstractmethod
    def start(
        self,
        shards: Tensors,
        targets: Tensors,
        *,
        checked: Checked | None = None,
        copied: bool = False,
        deltas: Tensors | None = None,
    ) -> Payload:
        """Pack the shards. Unless `copied`, the collective may write straight to a target.

        A quantizing codec sends a shard's entry in `deltas` in its place, if it has one.
        """


class Codec(ABC):
    """A format in which values travel. `registry` finds one by its `wire_dtype`."""

    def __init__(self, spec: CodecSpec, wire_dtype: torch.dtype | None) -> None:
        self.spec, self.wire_dtype = spec, wire_dtype
        self.dtypes = frozenset(getattr(torch, name) for name in spec.dtypes)

    def serves(self, dtype: torch.dtype, master: torch.dtype) -> bool:
        """Whether it takes gradients of `dtype` for shards of `master`. Others travel exactly."""
        return dtype in self.dtypes and master in self.dtypes

    def refusal(self, op: str, dtype: torch.dtype) -> str | None:
        """Why a caller that names this codec cannot have it; None if it can."""
        return None

    def rehearsal(self, route: Route, rows: Tensor) -> Collective:
        """The traffic of an all-reduce of these fp32 rows, one for each rank, to time a route."""
        return route.all_reduce(rows.view(-1))

    @abstractmethod
    def alignment(self, dtype: torch.dtype, device: torch.device) -> int:
        """The elements at whose multiples a tensor may be cut between collectives."""

    @abstractmethod
    def precompile(self, dtype: torch.dtype, device: torch.device) -> None:
        """Load its kernels now: loading one can deadlock with a running collective."""

    @abstractmethod
    def reducer(self, ranges: Ranges, route: Route, feedback: bool = False) -> Reducer:
        """`feedback` says whether `start` will be given some."""

    @abstractmethod
    def gatherer(self, ranges: Ranges, route: Route) -> Gatherer: ...
