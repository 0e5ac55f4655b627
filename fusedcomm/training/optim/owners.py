"""Gives an optimizer whole parameters: each is stepped by one rank, which keeps its state.

Note [Owners]
Weights and gradients lie in flat shards whatever the optimizer, so every planned transfer loads all
links alike. Only for the step does an all-to-all bring each gradient to its owner, and another take
the new weights back to the shards. Each moves 1/world of what a reduce-scatter does. Meanwhile the
owner's shard object, by which the optimizer knows the parameter, is lent the whole.

Where the step may be taken in parts it goes in rounds. The next round's gradients and the last
one's weights then travel while this one is stepped, and only those three take memory.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import _torch
from ...buffers import layout
from ...buffers.copier import Copier
from ...optimizers import state_of
from ...runtime.work import FlatWork
from ...transport import alignment
from ...transport.collective import Collective
from ...trees import substitute
from ..comm.buckets import label_of
from ..params import unsharded
from ..params.param import Param
from ..params.shards import Shards
from ..schedule.recorder import Recorder
from . import partial_step

Optimizer = torch.optim.Optimizer
_Tensors = Sequence[torch.Tensor | None]
_Owned = dict[Param, tuple[torch.Tensor, torch.Tensor | None]]  # Weights and gradient.

_MOST_ROUNDS, _LEAST_ROUND_BYTES = 8, 1 << 20  # The bytes are those of one owner.


def deal(params: Sequence[Param], world: int, kept: dict[Param, int]) -> dict[Param, int]:
    """An owner for each: dearest first, to the rank that has least. Those in `kept` stay.

    The cost is half memory, by elements, and half time, by the work of a product with itself.
    """
    owners = {}
    for trainable in (True, False):  # Frozen ones cost nothing yet, but may be unfrozen together.
        members = [param for param in params if param.trainable == trainable]
        work = {param: param.numel * _shorter_side(param) for param in members}
        elements, total = sum(param.numel for param in members), sum(work.values())
        cost = {param: param.numel * total + work[param] * elements for param in members}
        loads = [0] * world
        for param in sorted(members, key=lambda p: (p not in kept, -cost[p], p.index)):
            owners[param] = owner = kept.get(param, loads.index(min(loads)))
            loads[owner] += cost[param]
    return owners


def _shorter_side(param: Param) -> int:
    rows = param.shape[0] if param.shape else 1
    return min(rows, param.numel // rows)


def rounds_of(owners: dict[Param, int], world: int) -> list[list[list[Param]]]:
    """By round and owner. A round has one of each owner's largest, if it has enough."""
    owned: list[list[Param]] = [[] for _ in range(world)]
    for param in sorted(owners, key=lambda param: (-param.numel, param.index)):
        owned[owners[param]] += [param] if param.trainable else []
    nbytes = max(sum(param.nbytes for param in own) for own in owned)
    count = min(max(nbytes // _LEAST_ROUND_BYTES, 1), _MOST_ROUNDS, max(map(len, owned)))
    return [[own[number::count] for own in owned] for number in range(count)]


def extra_bytes(params: list[Param], world: int, in_rounds: bool) -> int:
    """The most that a rank needs beyond flat shards of these, with state as large as Adam's."""

    def nbytes(some: list[Param]) -> int:
        return sum(param.numel * param.master_dtype.itemsize for param in some)

    rounds = [list(map(nbytes, each)) for each in rounds_of(deal(params, world, {}), world)]
    shares = [sum(each) for each in zip(*rounds)] or [0]
    largest = max(map(max, rounds), default=0)
    # Gradients and weights: whole, and in the two buffers of each of two rounds.
    passing = 2 * (largest if in_rounds else max(shares)) + 8 * largest
    return passing + 2 * (max(shares) - sum(shares) // world)


class Owners:
    """See Note [Owners]. All ranks take part in a step, even one that owns nothing."""

    def __init__(self, optimizer: Optimizer, shards: Shards, ranks: dict[Param, int]) -> None:
        self._optimizer, self._session = optimizer, shards.queue.session
        self._shards = {id(param.shard) for param in ranks}
        self._rounds: list[list[_Exchange]] = []
        for owned in rounds_of(ranks, self._session.routes.sharded.shards):
            kinds: dict[object, list[list[Param]]] = defaultdict(lambda: [[] for _ in owned])  # noqa: B023
            for owner, own in enumerate(owned):
                for param in own:
                    kinds[param.master_dtype, param.placement][owner].append(param)
            self._rounds.append([_Exchange(shards, each) for each in kinds.values()])

    @contextlib.contextmanager
    def stepping(self, original: Callable[..., Any], recorder: Recorder) -> Iterator[None]:
        """Around the optimizer's own step, whose groups have only what is left for it to do."""
        optimizer = self._optimizer
        arrived: _Owned = {}
        try:
            if partial_step.why_undivided(optimizer, original) is None:
                with _ours():
                    self._step_in_rounds(recorder)
                with partial_step.without(optimizer, self._shards):
                    yield
                return
            with _ours():
                for each in self._arrivals():
                    arrived |= each
                    each.clear()
            others = self._shards.difference(id(param.shard) for param in arrived)
            with _lent(arrived, optimizer) as stepped, partial_step.without(optimizer, others):
                yield
            with _ours():
                self._send_back(itertools.repeat(stepped))
        except BaseException as error:  # It may be this rank's alone, and the others would wait.
            self._session.fail(error)
            raise

    def _step_in_rounds(self, recorder: Recorder) -> None:
        groups = enumerate(self._optimizer.param_groups)
        numbers = {id(shard): number for number, group in groups for shard in group["params"]}
        step = partial_step.Step(self._optimizer, counts=False)

        def take(arrived: _Owned) -> dict[Param, torch.Tensor]:
            members: dict[int, list[torch.Tensor]] = defaultdict(list)
            for param in arrived:
                members[numbers[id(param.shard)]].append(param.stepped)
            with _lent(arrived, self._optimizer) as stepped, recorder.stepping():
                step.apply(members)
            return stepped

        self._send_back(map(take, self._arrivals()))

    def _arrivals(self) -> Iterator[_Owned]:
        """This rank's parameters, round by round, with the next round already on its way."""
        starts = ([exchange.bring() for exchange in each] for each in self._rounds)
        coming = next(starts, [])
        while coming:
            due, coming = coming, next(starts, [])
            arrived: _Owned = {}
            while due:  # Each buffer goes as soon as it has been unpacked.
                arrived |= due.pop(0)()
            yield arrived

    def _send_back(self, results: Iterator[dict[Param, torch.Tensor]]) -> None:
        """A round's weights travel while the next result is being made."""
        leaving: list[Callable[[], None]] = []
        for exchanges, stepped in zip(self._rounds, results):
            _finish(leaving)
            leaving = [exchange.give_back(stepped) for exchange in exchanges]
        _finish(leaving)


class _Exchange:
    """Moves parameters of one dtype and placement between their shards and their owners."""

    def __init__(self, shards: Shards, owned: list[list[Param]]) -> None:
        self._queue, self._deltas = shards.queue, shards.deltas
        route = shards.queue.session.routes.sharded
        self._params = [param for own in owned for param in own]
        self._own, first = owned[route.shard], self._params[0]
        self._dtype, self._device = dtype, device = first.master_dtype, first.device
        align = alignment.line_numel(dtype, device)

        def row(params: list[Param]) -> layout.Layout:
            sizes = (layout.shard_numel(param.numel, route.shards) for param in params)
            packed = layout.in_order(layout.whole(sizes), align)
            return packed if align == 1 else alignment.filled(packed, dtype)

        def copier(places: layout.Layout, shapes: list[torch.Size]) -> Copier:
            return Copier(places, shapes, [dtype] * len(shapes), dtype, device)

        rows = layout.rank_major(row(self._own), [p.numel for p in self._own], route.shards)
        by_owner = [row(own).numel for own in owned]
        # The two ends: each has a copier, and the sizes of its buffer's parts.
        self._spread = copier(row(self._params), [p.stepped.shape for p in self._params]), by_owner
        self._joined = (
            copier(rows, [param.shape for param in self._own]),
            [by_owner[route.shard]] * route.shards,
        )
        self._nbytes = sum(by_owner) * dtype.itemsize

    def bring(self) -> Callable[[], _Owned]:
        """Start the way to the owners. What it returns waits for this rank's parameters."""
        shards = [param.stepped for param in self._params]
        gradients = self._start([shard.grad for shard in shards], "gradients", inward=True)
        freed = self._params[0].placement == "parameters"
        weights = self._start(shards, "weights", inward=True) if freed else None

        def arrive() -> _Owned:
            empty = functools.partial(unsharded.empty, dtype=self._dtype)
            own = [empty(p) if freed else self._to_step(p) for p in self._own]
            graded = [None if p.stepped.grad is None else empty(p) for p in self._own]
            gradients(graded)
            if weights is not None:
                weights(own)
            return dict(zip(self._own, zip(own, graded)))

        return arrive

    def give_back(self, stepped: dict[Param, torch.Tensor]) -> Callable[[], None]:
        """Start the way back. What it returns waits, and fills the shards."""
        arrive = self._start([stepped.pop(p) for p in self._own], "new weights", inward=False)
        return functools.partial(arrive, [param.stepped for param in self._params])

    def _to_step(self, param: Param) -> torch.Tensor:
        """The gather after the step adds a delta to the weights, also on the owner."""
        weights = param.parameter.data
        return weights if self._deltas.get(param) is None else weights.clone()

    def _start(self, sources: _Tensors, what: str, inward: bool) -> Callable[[_Tensors], None]:
        """Both buffers are the current stream's, which waits for the transfer before they go."""
        ends = (self._spread, self._joined) if inward else (self._joined, self._spread)
        (packer, sent), (unpacker, received) = ends
        out, into = (
            torch.empty(sum(sizes), dtype=self._dtype, device=self._device)
            for sizes in (sent, received)
        )
        if out.numel():
            packer.pack(sources, out)
        label = f"{label_of(what, self._params)}, {'to' if inward else 'from'} their owners"
        among = self._queue.session.routes.sharded.among
        collective = Collective("all_to_all", out, into, splits=(sent, received), among=among)
        work = FlatWork(self._queue.session, collective, label, self._nbytes)
        self._queue.put(work)

        def arrive(targets: _Tensors) -> None:
            work.wait()
            work.release()
            if any(target is not None for target in targets):
                unpacker.unpack(targets, into)

        return arrive


def _finish(leaving: list[Callable[[], None]]) -> None:
    while leaving:
        leaving.pop(0)()


@contextlib.contextmanager
def _lent(arrived: _Owned, optimizer: Optimizer) -> Iterator[dict[Param, torch.Tensor]]:
    """Within it the shards have those full tensors. What it yields gets their new weights."""
    stepped: dict[Param, torch.Tensor] = {}
    with _torch.no_torch_function():
        kept = {param: _swap(param.stepped, *arrived.pop(param)) for param in list(arrived)}
    try:
        yield stepped
    finally:
        with _torch.no_torch_function():
            stepped |= {param: _swap(param.stepped, *own)[0] for param, own in kept.items()}
            for param, weights in stepped.items():
                if param.placement == "optimizer" and not weights.is_set_to(param.parameter):
                    _detach_state(state_of(optimizer).get(param.shard, {}), param)


def _detach_state(state: dict[str, Any], param: Param) -> None:
    """A step that assigns to `.data` may keep the old weights, which the gather will overwrite."""
    memory = param.parameter.untyped_storage().data_ptr()

    def own(tensor: torch.Tensor) -> torch.Tensor:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)  # Others may have no storage.
        return tensor.clone() if plain and tensor.untyped_storage().data_ptr() == memory else tensor

    state.update({key: substitute(value, own) for key, value in state.items()})


def _swap(
    shard: torch.Tensor, weights: torch.Tensor, gradient: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    before = shard.data, shard.grad
    shard.grad, shard.data = None, weights
    shard.grad = gradient
    return before


@contextlib.contextmanager
def _ours() -> Iterator[None]:
    with _torch.no_torch_function(), _torch.outside_modes(), torch.no_grad():
        yield
