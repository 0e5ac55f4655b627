"""An all-reduce as its two halves, with room between them for the norms.

Note [Halves]
A loop that clips needs the norm of every average before it steps any, so an all-reduce cannot run
on into the next pass. Its second half can. Each buffer is reduce-scattered in place during
backward. When that ends, every rank measures its rows, a small all-reduce adds up the norms, and
the rows are gathered in place, in forward order. No byte is copied or sent that would not be.

First halves alone may leave the link idle in backward. The plan then has the first few all-reduces
go in one piece.
"""

from collections.abc import Iterator, Sequence

import torch

from ...transport import streams
from ...transport.collective import Collective
from ..grads.norms import Piece
from .reduce import Reduce, Reducing


class SplitAllReduce(Reduce):
    """`send` launches the first and `gather` the second. `work` is that of the latest."""

    halved = True
    _pieces: list[Piece] | None = None

    def own_pieces(self) -> list[Piece]:
        """This rank's part of the averages, for the current stream."""
        assert self.work is not None
        self.work.wait()
        if self._pieces is None:
            self._pieces = self._find_pieces()
        return self._pieces

    def gather(self) -> None:
        self.work = self._second(f"the second half of {self._label}")
        self._queue.put(self.work)

    def _find_pieces(self) -> list[Piece]:
        own = self._cut()[self._route.place]
        start = self._route.place * len(own)
        return [
            Piece(self.params[index], own[offset : offset + length], self._after)
            for index, _, length, offset in self._row.window(start, start + len(own)).segments
            if 0 <= index < len(self.params)
        ]

    def _first(self, collective: Collective, trailer: torch.Tensor) -> Reducing:
        if self.at_once:
            return super()._first(collective, trailer)
        rows = self._cut()
        first = self._route.reduce_scatter(rows[self._route.place], rows)
        return Reducing(self._queue.session, first, f"the first half of {self._label}", None)

    def _second(self, label: str) -> Reducing:
        trailer = self._buffer()[self._trailer_at]
        return self._reading(self._route.all_gather(self._cut()), trailer, label)

    def _cut(self) -> torch.Tensor:
        return self._buffer().view(self._route.world, -1)


def pieces_of(operations: Sequence[SplitAllReduce], device: torch.device) -> Iterator[list[Piece]]:
    """The host measures each while it waits for the next. A GPU measures all in one launch."""
    if streams.runtime(device) is None:
        yield from (operation.own_pieces() for operation in operations)
    else:
        yield [piece for operation in operations for piece in operation.own_pieces()]
