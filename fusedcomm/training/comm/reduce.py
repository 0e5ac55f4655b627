"""The reduction of one bucket of gradients: an all-reduce, or a reduce-scatter into shards.

Note [Halves]
A loop that clips needs the norm of every average before it steps any, so an all-reduce cannot run
on into the next pass. Its second half can. Each buffer is reduce-scattered in place during
backward. When that ends, every rank measures its rows, a small all-reduce adds up the norms, and
the rows are all-gathered in place, in forward order. No byte is copied or sent that would not be.

First halves alone may leave the link idle in backward. The plan then has the first few all-reduces
go in one piece.
"""

import functools
from collections.abc import Callable, Collection, Sequence

import torch

from ...codecs.base import Codec, Payload, Ranges, Reducer, Unpack
from ...codecs.feedback import Feedback, Residuals
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.session import Session
from ...runtime.work import FlatWork
from ...transport import streams
from ...transport.collective import Collective
from ...transport.routes import Route
from ..params.guard import TensorGuard
from ..params.param import Param
from . import buckets
from .buckets import Range

Tensor = torch.Tensor
Piece = tuple[Param, Tensor, float]  # Values, and the scale that they have yet to get.


class Reduce:
    """Averages ranges of gradients, always from a packed copy.

    Until backward ends, autograd may still be reading the memory of a gradient that it has handed
    over, so that is never written in place. After the gradients comes a trailer. It has a flag per
    parameter, whether this rank has a gradient, and then `extra` elements for a fingerprint. A flag
    that sums to zero leaves `.grad` None, as DDP does.
    """

    def __init__(
        self,
        queue: ProgramOrderQueue,
        ranges: list[Range],
        codec: Codec,
        extra: int = 0,
        residuals: Residuals | None = None,
        split: bool = False,
        at_once: bool = False,
    ) -> None:
        """For `split`, see Note [Halves]. With `at_once`, `send` launches both halves."""
        self.ranges, self.extra = ranges, extra
        self.split, self.first_half_only = split, split and not at_once
        self.params = params = buckets.members(ranges)
        self.scatters = params[0].placement != "none"
        self.present = [True] * len(params)  # Whether this rank had each gradient.
        self.work: ReduceWork | None = None  # Of two halves, the latest.
        self._pieces: list[Piece] | None = None
        self._queue, self._device = queue, params[0].device
        self._label = buckets.label_of("reduce-scatter" if self.scatters else "all-reduce", params)
        routes = queue.session.routes.restricted(params[0].replicas)
        # A fingerprint is for all ranks, so it cannot ride with what only some of them get.
        self._riding = extra if params[0].replicas is None else 0
        self._fingerprint: ReduceWork | None = None
        self._elsewhere: Callable[[Param], bool] | None = None
        route = routes.sharded if self.scatters else routes.replicated
        described = buckets.describe(ranges, codec, route.shards if self.scatters else None)
        described = described._replace(
            op="avg",
            orders=tuple(param.reduced_order for param in params),
            trailer=len(params) + self._riding,
            split=self.split,
        )
        self._feedback = None if residuals is None else Feedback(residuals, params)
        self.reducer = self._make_reducer(codec, described, route)
        with torch.inference_mode(False):
            size = self.reducer.trailer_rows, described.trailer
            self._trailer = torch.ones(size, dtype=params[0].dtype, device=self._device)
        self._sources, self._targets = TensorGuard(params), TensorGuard(params)
        self._shard_strides = ((1,),) * len(params)
        self._unpack: Unpack | None = None  # It keeps the result alive.
        self._sent_on: object = None  # The stream that allocated a reduce-scatter's memory.

    def send(
        self,
        gradients: Sequence[Tensor | None],
        producers: Collection[object] = (),
        fingerprint: Callable[[Tensor], None] | None = None,
    ) -> None:
        """Pack on the current stream, behind the streams that produced the gradients, and launch.

        `fingerprint` fills the `extra` columns of the trailer.
        """
        device, count, first = self._device, len(self.params), self.params[0]
        sources, master = [*gradients, self._trailer], first.master_dtype
        # With `param_dtype`, a sum under no_sync is wide, and so is one made inside fc.gathered.
        wide = first.narrowed and any(g is not None and g.dtype == master for g in gradients)
        checked = None if wide else self._sources.check(sources)
        self._sent_on = here = streams.current(device)
        others = [stream for stream in producers if stream != here]
        if others:
            streams.wait(device, [streams.record(device, stream) for stream in others])
        present = [gradient is not None for gradient in gradients]
        if present != self.present:
            self.present = present
            self._trailer[:, :count] = streams.upload(torch.tensor(present, device="cpu"), device)
        if fingerprint is not None and self._riding:
            fingerprint(self._trailer[:, count:])
        elif fingerprint is not None:
            fingerprint(row := torch.empty(1, self.extra, dtype=torch.float32, device=device))
            self._fingerprint = add_up(self._queue, row[0], "the fingerprint")
        if wide:
            sources = [None if each is None else each.to(master) for each in sources]
        half = self.first_half_only
        payload = self.reducer.start(
            sources, widened=wide, checked=checked, first_half=half, feedback=self._feedback
        )
        if half:
            work = self._take(payload._replace(trailer=None), f"the first half of {self._label}")
        else:
            work = self._take(payload, self._label)
        if self._feedback is not None:
            self._feedback.launched(work.wait)
        for stream in others:  # They own the gradients' memory, which the caller may now free.
            with streams.on(device, stream):
                streams.wait(device, work.ready)
        self._queue.put(work)

    @property
    def complete(self) -> bool:
        return self.work is not None and self.work.complete

    @property
    def fingerprint(self) -> "ReduceWork | None":
        """The work whose trailer ends with the sums of the fingerprint."""
        return self._fingerprint or self.work

    @functools.cached_property
    def views(self) -> list[Tensor | None]:
        """The averages that lie ready in an all-reduce's buffer, until the next send."""
        return list(map(self.reducer.views().get, range(len(self.params))))

    def free_staging(self) -> None:
        """The stream that packed a reduce-scatter waits for it, and may then reuse its input."""
        assert self.work is not None
        with streams.on(self._device, self._sent_on):
            self.work.wait()
        self.work.release()

    def arrived(self) -> list[bool]:
        """Wait. Returns for each parameter whether any rank had a gradient."""
        assert self.work is not None
        self.work.wait()
        if all(self.present):
            return self.present
        # Only if this rank lacks one does the host wait for a GPU, and only for this transfer.
        flags, elsewhere = zip(self.params, self.work.read_trailer()), self._elsewhere
        return [bool(flag or (elsewhere and elsewhere(param))) for param, flag in flags]

    def consult(self, elsewhere: Callable[[Param], bool]) -> None:
        """It tells whether another part of a split parameter has had a gradient."""
        self._elsewhere = elsewhere

    def unpack(self, targets: list[Tensor | None]) -> None:
        """Write the averages, after `arrived`. For a reduce-scatter, the targets are shards."""
        assert self._unpack is not None
        if any(each is not None for each in targets):
            if self.scatters:
                checked = buckets.located(targets, self._shard_strides)
            else:  # These are the program's own tensors.
                checked = self._targets.check(targets)
            self._unpack(targets, checked)
        if self.scatters:
            # Hooks run on the forward pass's stream, but backward ends on its caller's.
            if self._sent_on != streams.current(self._device):
                unpacked = streams.record(self._device)
                with streams.on(self._device, self._sent_on):
                    streams.wait(self._device, [unpacked])
            self._unpack = None

    def own_pieces(self) -> list[Piece]:
        """If it is split: this rank's part of the averages, for the current stream."""
        assert self.work is not None
        self.work.wait()
        if self._pieces is None:
            pieces = self.reducer.own_pieces()
            self._pieces = [(self.params[at], values, scale) for at, values, scale in pieces]
        return self._pieces

    def send_second_half(self) -> None:
        payload = self.reducer.second_half()
        self._queue.put(self._take(payload, f"the second half of {self._label}"))

    def _make_reducer(self, codec: Codec, ranges: Ranges, route: Route) -> Reducer:
        return codec.reducer(ranges, route, feedback=self._feedback is not None)

    def _take(self, payload: Payload, label: str) -> "ReduceWork":
        trailer = payload.trailer if self._riding or not all(self.present) else None
        session, self._unpack = self._queue.session, payload.unpack
        self.work = ReduceWork(session, payload.collective, label, trailer, self.reducer.nbytes)
        return self.work


def add_up(queue: ProgramOrderQueue, values: Tensor, label: str) -> "ReduceWork":
    """Launch a sum over all ranks, which the host can read as a trailer."""
    queue.put(work := ReduceWork(queue.session, Collective("all_reduce", values), label, values))
    return work


class ReduceWork(FlatWork):
    """A collective whose trailer, if one is given, is copied to the host behind it."""

    def __init__(
        self,
        session: Session,
        collective: Collective,
        label: str,
        trailer: Tensor | None,
        nbytes: int | None = None,
    ) -> None:
        super().__init__(session, collective, label, nbytes)
        self._trailer = trailer

    def unpack(self) -> None:
        if self._trailer is not None:
            self._trailer = streams.download(self._trailer)

    def read_trailer(self) -> list[float]:
        self.wait_complete()
        assert self._trailer is not None
        return self._trailer.tolist()
