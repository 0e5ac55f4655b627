"""Gathers and reduces sharded weights on demand, where no plan says what comes next.

Note [Negotiation]
A rank that needs a weight, or has a gradient to reduce, comes to a barrier with that request. One
that has reached the end of its pass comes with none, and stays until all have. All ranks then serve
one request, and those that have asked for something else come again. So each may use other weights,
in another order and as often as its data asks. The request of the rank that seems furthest behind
goes first: one that ran ahead could block in a collective of the program's, and miss the barrier.
For the same reason a rank leaves a module's call only once no other is still inside.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...errors import MismatchError
from ...runtime.program_order import IN_STEP, ProgramOrderQueue
from ...transport.peers import by_value
from ..params.param import Param
from .access_log import common_module, is_within

IN_BACKWARD = "in backward"

_USE, _GRADIENT, _BARRIER, _RETURN = "use", "gradient", "barrier", "return"


class _Request(NamedTuple):
    kind: str
    indices: list[int]
    place: str  # Which pass it is in, which barrier, or the module that it returns from.


class Negotiation:
    """See Note [Negotiation]. `gather` and `reduce` are told whether this rank has asked."""

    def __init__(
        self,
        queue: ProgramOrderQueue,
        params: list[Param],
        gather: Callable[[list[Param], str, bool], None],
        reduce: Callable[[Param, bool], None],
    ) -> None:
        self._queue, self._params = queue, params
        self._gather, self._reduce = gather, reduce
        self._numbers: dict[int, int] = {}  # In which order forward has had its weights.
        self._latest = ""  # The name of the last of those.

    def fetch(self, params: list[Param], place: str) -> None:
        self._ask(_Request(_USE, [param.index for param in params], place))

    def reduce(self, param: Param) -> None:
        self._ask(_Request(_GRADIENT, [param.index], IN_BACKWARD))

    def barrier(self, place: str) -> None:
        """Serve the other ranks until all are there."""
        self._ask(_Request(_BARRIER, [], place))

    def leave(self, module: str) -> None:
        """Serve the ranks that are inside that module. They need not all have called it."""
        self._ask(_Request(_RETURN, [], module))

    def restart(self) -> None:
        """All ranks have ended a backward pass."""
        self._numbers, self._latest = {}, ""

    def _ask(self, own: _Request) -> None:
        while True:
            values = self._queue.barrier("a request for sharded weights", own, gather=True).value
            # A rank that has run out of batches inside fc.join gives no value.
            asked = {at: _Request(*each) for at, each in enumerate(values) if each is not None}
            positions = set(map(self._position, asked.values()))
            leaving = [
                each
                for each in asked.values()
                if each.kind == _RETURN and not any(is_within(at, each.place) for at in positions)
            ]
            if own in leaving:
                return
            if leaving:
                continue
            wanted = [request for request in asked.values() if request.indices]
            if len({request.place for request in wanted or asked.values()}) > 1:
                self._refuse(asked)
            if not wanted or self._serve(min(wanted, key=self._priority), own):
                return

    def _position(self, request: _Request) -> str:
        return self._params[request.indices[0]].name if request.indices else request.place

    def _serve(self, chosen: _Request, own: _Request) -> bool:
        params = [self._params[index] for index in chosen.indices]
        if chosen.kind == _GRADIENT:
            self._reduce(params[0], chosen == own)
            return chosen == own
        self._gather(params, chosen.place, chosen == own)
        if chosen.place != IN_BACKWARD:
            number, self._latest = len(self._numbers), params[0].name
            for index in chosen.indices:
                self._numbers.setdefault(index, number)
        return chosen == own

    def _priority(self, request: _Request) -> tuple[object, ...]:
        """The lowest is that of the rank which is furthest behind."""
        first = request.indices[0]
        if request.place == IN_BACKWARD:
            return -self._numbers.get(first, -1), request.kind != _USE, -first, request.indices
        # One that goes back to a weight, and else one that is still in the latest weight's module.
        shared = len(common_module(self._latest, self._params[first].name))
        return self._numbers.get(first, len(self._numbers)), -shared, request.indices

    def _refuse(self, asked: dict[int, _Request]) -> None:
        session = self._queue.session
        places = (
            f"{kind} of {self._params[indices[0]].name!r} {place}" if indices else place
            for kind, indices, place in asked.values()
        )
        where = by_value(places, (session.ranks[at] for at in asked))
        session.raise_on_all(MismatchError(f"the ranks are out of step: {where}. {IN_STEP}"))
