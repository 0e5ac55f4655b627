"""Checks that the ranks are still in step, by a fingerprint that rides along with one reduction.

Note [Fingerprints]
A reduction can only add. So each bit b travels as the pair (b, 1 - b), and the ranks agree on it
just if one of the two sums is zero. That holds in any dtype and at any scale, and a rank that has
run out of batches abstains with zeros. Every rank sees the same sums, so all draw the same verdict.
The sums are read once they have reached the host anyway: on a GPU, that is a step or so later.
"""

import struct
import threading
import warnings
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

import torch

from ... import _torch
from ...buffers.bits import checksum
from ...errors import MismatchError
from ...runtime.program_order import IN_STEP, ProgramOrderQueue
from ...transport import streams
from ..comm.buckets import Range, apart, members
from ..comm.reduce import Reduce, ReduceWork
from ..params.param import Param
from .join import JoinLog

_BITS = 16  # Of each field: a difference slips through one check in 65,536.
_FIELDS = ("path", "steps", "passes", "settings", "votes")
_HEAD = 2 * _BITS * len(_FIELDS)
_PAIRS = [
    bytes((octet >> bit & 1) ^ flip for bit in range(8) for flip in (0, 1)) for octet in range(256)
]
# Every eighth step has the digests of a few parameters: half of them, or 16 if that is less.
_STEPS_APART, _FEWEST_TURNS, _MOST_AT_ONCE = 8, 2, 16
_SMALL = 4096  # Elements.
_VOTE_STEPS = 4  # Votes are heard this often and this late, so that the host need not wait.
_MIXER = -0x61C8864680B583EB  # Odd, so that every bit of a sum reaches the top of the product.


class _Field(NamedTuple):
    """What one digest is of."""

    params: list[Param]
    part: int = 0  # Which of their parts, if they are split.
    place: int | None = None  # Which of its shards, or None for the replicated weights.
    own: bool = True  # Whether this rank has those. Otherwise it abstains.


class _Sent(NamedTuple):
    work: ReduceWork
    size: int
    step: int
    digested: Sequence[_Field]


class ConsistencyCheck:
    """Makes this rank's fingerprints, and judges their sums. See Note [Fingerprints]."""

    def __init__(
        self,
        queue: ProgramOrderQueue,
        join: JoinLog,
        settings: Callable[[Set[int]], object],
        drift: str,
    ) -> None:
        """`settings` gives the hyperparameters of the groups that step tensors with these ids."""
        self.size = _HEAD
        self.steps = 0  # Of the optimizers, each counted once after a backward.
        self._passes = 0  # Forward passes that a backward could follow.
        self._noted = self._trace = 0  # Checksums of the notes since the last backward, and before.
        self._votes = 0  # Bits, which need not agree. See Note [Votes].
        self._queue, self._join, self._settings, self._drift = queue, join, settings, drift
        self._lock = threading.Lock()
        self._count = 0
        self._cut: list[_Field] = []
        self._turns: list[list[_Field]] = []
        self._alike_at: dict[tuple[Param, int, int | None], int] = {}
        self._sent: deque[_Sent] = deque()
        self._said: set[str] = set()
        self._ballots: deque[_Sent] = deque(maxlen=2)

    def cover(self, params: list[Param]) -> None:
        """Weights that are only in shards have digests only if there are replicas of those."""
        alike = [param for param in params if param.placement != "local"]
        self.shared = {id(p.stepped) for p in alike}
        """The ids of what optimizers hold of those."""
        self._votes = 0
        self._ballots.clear()
        self._sharded = any(param.shard is not None for param in params)
        wanted = self._drift != "off" and self._queue.session.peers.world > 1
        # A step makes these of each rank's own part, which would hide that one rank has edited
        # them. So they are in every fingerprint.
        cut = [Range.all_of(param) for param in alike if wanted and _is_recut(param)]
        self._cut = [
            field
            for own in map(members, apart(cut))
            for group in range(min(len(own), _MOST_AT_ONCE))
            for field in self._fields(own[group::_MOST_AT_ONCE])
        ]
        others = (param for param in alike if wanted and not _is_recut(param))
        fields = [field for param in others for field in self._fields([param])]
        turns = max(-(-len(fields) // _MOST_AT_ONCE), _FEWEST_TURNS)
        self._turns = [fields[turn::turns] for turn in range(turns)]
        self.size = _HEAD + 2 * _BITS * (len(self._cut) + len(self._turns[0]))

    def note(self, deed: str) -> None:
        """Record something that every rank must do alike. The next fingerprint covers it."""
        self._noted = zlib.crc32(deed.encode(), self._noted)

    def count_pass(self) -> None:
        self._passes += 1

    def count_step(self) -> None:
        self.steps += 1

    def vote(self, bits: int) -> None:
        self._votes = bits

    def begin_backward(self) -> None:
        self._trace, self._noted = self._noted, 0

    def restart_counts(self) -> None:
        """The ranks have been made alike after different numbers of steps."""
        self.steps = self._passes = self._noted = 0

    def fingerprint(self, rows: torch.Tensor) -> None:
        """Fill each row, on the current stream. The weights are those of before this step."""
        self._count = self._queue.session.step + 1  # The first steps of shards have none.
        if self._join.listening:
            rows.zero_()
            return
        path = hash((self._queue.history, self._trace))
        settings = zlib.crc32(repr(self._settings(self.shared)).encode())
        fields = path, self.steps, self._passes, settings, self._votes
        octets = struct.pack(f"<{len(fields)}H", *[field & 0xFFFF for field in fields])
        digested = self._due()
        pairs = bytearray().join([_PAIRS[octet] for octet in octets])
        for field in digested:  # Ones, to be multiplied by its digest, unless this rank abstains.
            pairs += bytes([field.own]) * 2 * _BITS
        pairs = pairs.ljust(self.size, b"\0")
        rows.copy_(streams.upload(torch.frombuffer(pairs, dtype=torch.uint8), rows.device))
        if digested:
            sums = _checksums(digested)
            places = torch.arange(64 - _BITS, 64, device=rows.device)
            ones = (sums * _MIXER).unsqueeze(1).bitwise_right_shift(places).bitwise_and_(1)
            rows[:, _HEAD : _HEAD + 2 * ones.numel()] *= torch.stack([ones, 1 - ones], 2).view(-1)

    def expect(self, operation: Reduce) -> None:
        assert operation.fingerprint is not None
        sent = _Sent(operation.fingerprint, operation.extra, self._count, self._due())
        self._sent.append(sent)
        if not sent.step % _VOTE_STEPS:
            self._ballots.append(sent)

    def tally(self) -> int | None:
        """After a backward: the bits that any rank has set, or None if they are not due."""
        if not self._ballots or self._ballots[0].step != self._count - _VOTE_STEPS:
            return None
        work, size, *_ = self._ballots[0]
        return _votes_in(work.read_trailer()[-size:])

    def check(self, wait: bool = False) -> None:
        """Of the fingerprints that have arrived; with `wait`, of all. It launches nothing."""
        while (sent := self._next(wait)) is not None:
            work, size, step, digested = sent
            sums = work.read_trailer()[-size:][: _HEAD + 2 * _BITS * len(digested)]
            split = [at // _BITS for at, pair in enumerate(zip(sums[::2], sums[1::2])) if all(pair)]
            self._judge({_FIELDS[at] for at in split if at < len(_FIELDS)}, step)
            for at, ((param, *others), part, place, _) in enumerate(digested, len(_FIELDS)):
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
                        f"{self._alike_at.get((param, part, place), 0)} and {step}. Does "
                        "something write to it on some ranks only, or from a rank's own data?",
                    )
                self._alike_at[param, part, place] = step - 1

    def _fields(self, params: list[Param]) -> list[_Field]:
        """One for each part and each shard of them that several ranks have."""
        first = params[0]
        route = self._queue.session.routes.restricted(first.replicas).sharded
        if (route.copies if first.placement == "parameters" else route.world) == 1:
            return []
        parts, own = (len(split.holders), split.own) if (split := first.split) else (1, 0)
        places = range(route.shards) if first.placement == "parameters" else [None]
        return [
            _Field(params, part, place, part == own and place in (None, route.shard))
            for part in range(parts)
            for place in places
        ]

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
                    f"{start}. With shards they must not. Has each rank's LR scheduler taken the "
                    "same number of steps, also after fc.join? An optimizer that works them out "
                    'from all its gradients sees only a part of those: use shard="none".'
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
        self._queue.session.raise_on_all(MismatchError(message))

    def _due(self) -> list[_Field]:
        turn, between = divmod(self._count, _STEPS_APART)
        return self._cut + ([] if between else self._turns[(turn - 1) % len(self._turns)])


def _votes_in(sums: list[float]) -> int:
    """The bits that any rank has set."""
    ones = sums[_HEAD - 2 * _BITS : _HEAD : 2]
    return sum(1 << bit for bit, one in enumerate(ones) if one)


def _is_recut(param: Param) -> bool:
    """Whether each step cuts its shards from the full copy, which all ranks must have alike."""
    return param.placement == "optimizer" and param.shard is not None and not param.renormed


def _tensors_of(field: _Field) -> list[torch.Tensor]:
    """Small ones of a dtype are joined, since a call for each would cost more than the copy."""
    large: list[torch.Tensor] = []
    small: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)
    for param in field.params:
        tensor = param.parameter if field.place is None or param.shard is None else param.shard
        (small[tensor.dtype] if param.numel <= _SMALL else large).append(tensor)
    return large + [_torch.flatten_dense(own) if own[1:] else own[0] for own in small.values()]


def _checksums(fields: list[_Field]) -> torch.Tensor:
    """One for each, in few launches: the tensors' own are added up as columns of a table."""
    sums = [list(map(checksum, _tensors_of(field))) for field in fields]
    depth = max(map(len, sums))
    zero = [torch.zeros_like(sums[0][0])] if depth > 1 else []
    table = torch.stack([each for own in sums for each in own + zero * (depth - len(own))])
    return table.view(-1, depth).sum(1, dtype=torch.int64)
