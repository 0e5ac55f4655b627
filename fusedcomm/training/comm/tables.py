"""The operations of embedding tables: the union of their rows, and the reduction of those.

See Note [Rows].
"""

import functools
from collections.abc import Sequence

import torch

from ...codecs.base import Codec, Ranges, Reducer
from ...codecs.rows import RowReducer, Rows
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.session import Session
from ...runtime.work import FlatWork
from ...transport import streams
from ...transport.collective import Collective
from ...transport.routes import Route
from ..params import unsharded
from ..params.param import Param
from .buckets import Range
from .reduce import Piece, Reduce

Tensor = torch.Tensor


class Union(FlatWork):
    """Joins the ranks' masks of rows in place, and counts the rows behind the collective."""

    def __init__(self, session: Session, mask: Tensor, params: Sequence[Param]) -> None:
        """`mask` has a byte for each row of each table."""
        super().__init__(session, Collective("all_reduce", mask, op="max"), "the rows looked up")
        self._masks = dict(zip(params, mask.split([param.shape[0] for param in params])))

    def unpack(self) -> None:
        self._counts = streams.download(torch.stack([each.sum() for each in self._masks.values()]))

    @functools.cached_property
    def rows(self) -> dict[Param, Rows]:
        """The host waits for this transfer, and for nothing that was queued after it."""
        self.wait_complete()
        return dict(zip(self._masks, map(Rows, self._masks.values(), self._counts.tolist())))


class RowReduce(Reduce):
    """Averages whole tables in one piece, by the rows of a `Union`. It keeps no residuals."""

    reducer: RowReducer

    def __init__(
        self, queue: ProgramOrderQueue, params: list[Param], codec: Codec, extra: int, split: bool
    ) -> None:
        ranges = list(map(Range.all_of, params))
        super().__init__(queue, ranges, codec, extra, None, split, at_once=True)

    def select(self, union: Union | None) -> None:
        """Before each `send`. Without a union, the tables travel densely."""
        self.reducer.select(None if union is None else [union.rows[p] for p in self.params])
        self._pieces = None

    def _make_reducer(self, codec: Codec, ranges: Ranges, route: Route) -> Reducer:
        return RowReducer(codec, ranges, route, self._queue.session.routes.replicated)


class TiedReduce(RowReduce):
    """Averages a table that is also a head: that part early and densely, and the rest by rows."""

    def __init__(
        self, queue: ProgramOrderQueue, params: list[Param], codec: Codec, extra: int, split: bool
    ) -> None:
        super().__init__(queue, params, codec, extra, split)
        self._head = Reduce(queue, self.ranges, codec)
        self._head_sent = self._joins = False  # In this backward; with the last `send`.
        self._sum: Tensor | None = None

    def send_head(self, gradient: Tensor | None) -> None:
        self._head.send([gradient])
        self._head_sent = True

    def select(self, union: Union | None) -> None:
        super().select(union)
        self._joins, self._head_sent, self._sum = self._head_sent, False, None

    @property
    def complete(self) -> bool:
        return super().complete and (not self._joins or self._head.complete)

    @property
    def views(self) -> list[Tensor | None]:
        return [self._total() if self._joins else None]

    def own_pieces(self) -> list[Piece]:
        if not self._joins:
            return super().own_pieces()
        route = self._queue.session.routes.replicated
        return [(self.params[0], self._total().tensor_split(route.world)[route.place], 1.0)]

    def unpack(self, targets: list[Tensor | None]) -> None:
        if not self._joins:
            super().unpack(targets)
        elif (target := targets[0]) is not None:
            self._targets.check(targets)
            target.copy_(self._total())

    def _total(self) -> Tensor:
        """The sum of both averages, in the head's buffer if that has the table's dtype."""
        if self._sum is None:
            assert self.work is not None and self._head.work is not None
            self._head.work.wait()
            self.work.wait()
            if (total := self._head.views[0]) is None:
                self._head.unpack([total := unsharded.empty(self.params[0])])
            if not self.reducer.add_rows_to(total):
                super().unpack([rest := unsharded.empty(self.params[0])])
                total.add_(rest)
            self._sum = total
        return self._sum
