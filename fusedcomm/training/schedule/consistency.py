"""Checks that the ranks are still in step, by a stamp that rides along with one reduction.

Note [Stamps]
The wire can only add. So each bit b travels as the pair (b, 1 - b), and the ranks agree on it just
if one of the two sums is zero. That holds in any dtype and at any scale, and a rank that has run
out of batches abstains with zeros. Every rank sees the same sums, so all draw the same verdict.
The sums are read once they have reached the host anyway: on a GPU, that is a step or so later.
"""

import struct
import threading
import warnings
import zlib
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from ...errors import MismatchError
from ...runtime.program_order import IN_STEP, ProgramOrderQueue
from ...transport import streams
from ..optim.trials import settings_of
from ..params.param import Param

if TYPE_CHECKING:
    from ..comm.reduce import Reduce, Reducing

_BITS = 16  # Of each field: a difference slips through one check in 65,536.
_FIELDS = ("path", "steps", "passes", "settings", "wishes")
_HEAD = 2 * _BITS * len(_FIELDS)
_PAIRS = [
    bytes((octet >> bit & 1) ^ flip for bit in range(8) for flip in (0, 1)) for octet in range(256)
]
# Every eighth step has the digests of a few parameters: half of them, or 16 if that is less.
_STEPS_APART, _FEWEST_TURNS, _MOST_AT_ONCE = 8, 2, 16
_WISH_STEPS = 4  # Wishes are heard this often and this late, so that the host need not wait.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIXER = -0x61C8864680B583EB  # Odd, so that every bit of a sum reaches the top of the product.


class _Field(NamedTuple):
    """What one digest is of."""

    params: list[Param]
    place: int | None = None  # Which of their shards, or None for the wholes.


class _Sent(NamedTuple):
    work: "Reducing"
    size: int
    step: int
    digested: Sequence[_Field]


class ConsistencyCheck:
    """See Note [Stamps]."""

    def __init__(
        self, queue: ProgramOrderQueue, optimizers: list[torch.optim.Optimizer], drift: str
    ) -> None:
        self.size = _HEAD
        self.trace = 0  # Of the uses of sharded weights.
        self.passes = 0  # Forward passes that a backward could follow.
        self.steps = 0  # Of the optimizers, each counted once after a backward.
        self.wishes = 0  # Bits, which need not agree. See Note [Wishes].
        self.abstains = False
        self._queue, self._optimizers, self._drift = queue, optimizers, drift
        self._lock = threading.Lock()
        self._stamps = 0
        self._cut: list[_Field] = []
        self._turns: list[list[_Field]] = []
        self._alike_at: dict[tuple[Param, int | None], int] = {}
        self._sent: deque[_Sent] = deque()
        self._said: set[str] = set()
        self._wishing: deque[_Sent] = deque(maxlen=2)

    def cover(self, params: list[Param]) -> None:
        """Weights that are only in shards have digests only if there are replicas of those."""
        alike = [param for param in params if param.placement != "local"]
        self.shared = {id(p.parameter if p.shard is None else p.shard) for p in alike}
        """The ids of what optimizers hold of those."""
        self.wishes = 0
        self._wishing.clear()
        self._sharded = any(param.shard is not None for param in params)
        wanted = self._drift != "off" and self._queue.session.peers.world > 1
        route = self._queue.session.routes.sharded
        replicated = route.shards < self._queue.session.peers.world
        # A shard has a field for each of its places, in which the ranks of other places abstain.
        self._place = route.shard
        # A step makes these of each rank's own part, which would hide that one rank has edited
        # them. So they are in every stamp.
        cut = [p for p in alike if wanted and _is_recut(p)]
        groups = min(len(cut), _MOST_AT_ONCE)
        self._cut = [_Field(cut[group::groups]) for group in range(groups)]
        fields = [
            _Field([param], place)
            for param in (alike if wanted else ())
            if not _is_recut(param)
            for place in ([None] if param.placement != "parameters" else range(route.shards))
            if place is None or replicated
        ]
        turns = max(-(-len(fields) // _MOST_AT_ONCE), _FEWEST_TURNS)
        self._turns = [fields[turn::turns] for turn in range(turns)]
        self.size = _HEAD + 2 * _BITS * (groups + len(self._turns[0]))

    def stamp(self, rows: torch.Tensor) -> None:
        """Fill each row, on the current stream. The weights are those of before this step."""
        self._stamps = self._queue.session.step + 1  # The first steps of shards have none.
        if self.abstains:
            rows.zero_()
            return
        path = hash((self._queue.history, self.trace))
        fields = path, self.steps, self.passes, self._settings(), self.wishes
        octets = struct.pack(f"<{len(fields)}H", *[field & 0xFFFF for field in fields])
        digested = self._due()
        pairs = bytearray().join([_PAIRS[octet] for octet in octets])
        for field in digested:  # Ones, to be multiplied by its digest, unless this rank abstains.
            pairs += bytes([field.place in (None, self._place)]) * 2 * _BITS
        pairs = pairs.ljust(self.size, b"\0")
        rows.copy_(streams.upload(torch.frombuffer(pairs, dtype=torch.uint8), rows.device))
        if digested:
            sums = _checksums(digested)
            places = torch.arange(64 - _BITS, 64, device=rows.device)
            ones = (sums * _MIXER).unsqueeze(1).bitwise_right_shift(places).bitwise_and_(1)
            rows[:, _HEAD : _HEAD + 2 * ones.numel()] *= torch.stack([ones, 1 - ones], 2).view(-1)

    def expect(self, operation: "Reduce") -> None:
        assert operation.work is not None
        sent = _Sent(operation.work, operation.extra, self._stamps, self._due())
        self._sent.append(sent)
        if not sent.step % _WISH_STEPS:
            self._wishing.append(sent)

    def wished(self) -> int | None:
        """After a backward: the bits that any rank has set, or None if they are not due."""
        if not self._wishing or self._wishing[0].step != self._stamps - _WISH_STEPS:
            return None
        work, size, *_ = self._wishing[0]
        return _wishes_in(work.read_trailer()[-size:])

    def check(self, wait: bool = False) -> None:
        """Of the stamps that have arrived; with `wait`, of all. It launches nothing."""
        while (sent := self._next(wait)) is not None:
            work, size, step, digested = sent
            sums = work.read_trailer()[-size:][: _HEAD + 2 * _BITS * len(digested)]
            split = [at // _BITS for at, pair in enumerate(zip(sums[::2], sums[1::2])) if all(pair)]
            self._judge({_FIELDS[at] for at in split if at < len(_FIELDS)}, step)
            for at, ((param, *others), place) in enumerate(digested, len(_FIELDS)):
                if at in split and _is_recut(param):
                    more = f", or one of {len(others)} more," if others else ""
                    self._stop(
                        f"{param.name!r}{more} was not edited alike on all ranks before step "
                        f'{step}. With shard="optimizer" the step would keep a part of each edit. '
                        "Make it on all ranks, or inside fc.gathered(module)."
                    )
                if at in split:
                    self._report(
                        "weights",
                        f"{param.name!r} differs between the ranks. That arose between steps "
                        f"{self._alike_at.get((param, place), 0)} and {step}. Does something write "
                        "to it on some ranks only, or from a rank's own data?",
                    )
                self._alike_at[param, place] = step - 1

    def _next(self, wait: bool) -> _Sent | None:
        with self._lock:  # Any thread that reads a weight may get here.
            due = self._sent and (wait or self._sent[0].work.complete)
            return self._sent.popleft() if due else None

    def _judge(self, differing: set[str], step: int) -> None:
        if "path" in differing:
            self._stop(
                f"the ranks are out of step: they took different paths by step {step}. {IN_STEP}"
            )
        if "steps" in differing:
            self._stop(
                f"the ranks have called optimizer.step() a different number of times by step "
                f"{step}. Decide to skip a step on all ranks together."
            )
        if "settings" in differing:
            start = f"the optimizer's settings, such as lr, differ between the ranks at step {step}"
            if "passes" in differing:
                self._stop(
                    f"{start}, and so does the number of passes: a rank has skipped a batch, as "
                    "after a caught exception, but not the rest of its loop. Skip it on all ranks."
                )
            if self._sharded:
                self._stop(
                    f"{start}. With shards they must not. An optimizer that works them out from "
                    'all its gradients sees only a part of those: use shard="none".'
                )
            self._report("settings", f"{start}, so the weights drift apart.")

    def _report(self, kind: str, message: str) -> None:
        if self._drift == "error":
            self._stop(message)
        if self._drift == "warn" and kind not in self._said:
            self._said.add(kind)
            advice = 'drift="error" makes this an error, and drift="off" silences it.'
            warnings.warn(f"fusedcomm: {message} {advice}", stacklevel=2)

    def _stop(self, message: str) -> None:
        error = MismatchError(message)
        self._queue.session.fail(error)
        raise error

    def _due(self) -> list[_Field]:
        turn, between = divmod(self._stamps, _STEPS_APART)
        return self._cut + ([] if between else self._turns[(turn - 1) % len(self._turns)])

    def _settings(self) -> int:
        settings = [
            settings_of(optimizer, group)
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if not self.shared.isdisjoint(map(id, group["params"]))
        ]
        return zlib.crc32(repr(settings).encode())


def _wishes_in(sums: list[float]) -> int:
    """The bits that any rank has set."""
    ones = sums[_HEAD - 2 * _BITS : _HEAD : 2]
    return sum(1 << bit for bit, one in enumerate(ones) if one)


def _is_recut(param: Param) -> bool:
    """Whether each step cuts its shards from the whole, which all ranks must then have alike."""
    return param.placement == "optimizer" and param.shard is not None and not param.renormed


def _checksums(fields: list[_Field]) -> torch.Tensor:
    """One for each, in few launches: the tensors' own are added up as columns of a table."""
    depth = max(len(field.params) for field in fields)
    sums = [
        [_checksum(p.parameter if place is None or p.shard is None else p.shard) for p in params]
        for params, place in fields
    ]
    zero = [torch.zeros_like(sums[0][0])] if depth > 1 else []
    table = torch.stack([each for own in sums for each in own + zero * (depth - len(own))])
    return table.view(-1, depth).sum(1, dtype=torch.int64)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of its bits, which is exact in any order and so in any layout."""
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    bits = values.view(_INTEGERS[values.itemsize])
    return bits.sum(dtype=bits.dtype)
