"""Replays a plan for fc.Scheduler: submissions are matched to its operations by name."""

import threading
import time

from ..buffers.layout import shard_numel
from ..codecs import registry
from ..codecs.base import Codec
from ..errors import DeadlineError, FusedCommError, InputError
from ..planning.operation import REDUCTIONS
from ..planning.plan import Operation, Plan
from ..planning.wiring import contradiction
from ..runtime.program_order import ProgramOrderQueue
from ..runtime.session import Session
from .batch import Batch, Part
from .handle import Book, Job

_COLLECTIVES = {"gather": "all_gather", "regather": "all_gather"}


class PlannedOrder(ProgramOrderQueue):
    """An operation goes when its parameters are submitted and the one before has gone.

    After the last, the plan starts again.
    """

    def __init__(self, session: Session, book: Book, plan: Plan) -> None:
        super().__init__(session)
        self._book = book
        self._names = [parameter.name for parameter in plan.parameters]
        self._parameters = {parameter.name: parameter for parameter in plan.parameters}
        self._worlds = {  # Into how many shards each parameter is cut.
            name: 1 if placement == "none" else session.peers.world
            for name, placement in zip(self._names, plan.placements)
        }
        self._operations = [each for each in map(self._in_shards, plan.operations) if each[1]]
        self._kinds = {(name, kind) for kind, parts in self._operations for name, _, _ in parts}
        self._codecs = dict(zip(self._names, plan.codecs))
        self._position = 0
        self._present = 0  # How many parts of the next operation are known to be submitted.
        self._waiting: dict[str, Job] = {}  # Oldest first.
        self._moved = time.monotonic()
        self._turn = threading.RLock()

    def codec_of(self, name: str, kind: str, asked: Codec) -> Codec:
        """The codec for a submission: the plan's, which a `wire_dtype` must not contradict."""
        if kind not in REDUCTIONS or name not in self._codecs:
            return asked
        planned = registry.named(self._codecs[name].gradients)
        if asked.wire_dtype not in (None, planned.wire_dtype):
            raise InputError(contradiction(name, planned.spec.name, asked.spec.name))
        return planned

    def submit(self, job: Job) -> None:
        self._check(job)
        with self._turn:
            self._book.open(job)
            self._waiting[job.name] = job
            while self._next_is_ready():
                self._launch_next()

    def advance(self) -> float | None:
        session = self.session
        if not self._waiting or not self._turn.acquire(blocking=False):
            return 0.001 if session.closing and self._waiting else None
        try:
            oldest = next(iter(self._waiting.values()), None)
            if oldest is None:
                return None
            kind, parts = self._operations[self._position]
            reason = (
                f"the plan's next {kind} needs {parts[self._present][0]!r}, which is not submitted"
            )
            if session.closing:
                for job in self._waiting.values():
                    self._book.refuse(job, FusedCommError(f"{job.name!r} was not sent: {reason}"))
                self._waiting.clear()
            elif time.monotonic() - max(oldest.submitted, self._moved) > session.timeout:
                rank = session.rank
                raise DeadlineError(f"timeout after {session.timeout:g} s on rank {rank}: {reason}")
        finally:
            self._turn.release()
        return None

    def drained(self) -> bool:
        return not self._waiting and super().drained()

    def abandon(self) -> None:
        super().abandon()
        self._book.abandon()
        self._waiting = {}

    def _in_shards(self, operation: Operation) -> tuple[str, list[tuple[str, int, int]]]:
        world = self._worlds[self._names[operation.parts[0].parameter]]
        parts = [
            (self._names[index], shard_numel(start, world), shard_numel(stop, world))
            for index, start, stop in operation.parts
        ]
        kind = _COLLECTIVES.get(operation.kind, operation.kind)
        return kind, [part for part in parts if part[1] < part[2]]

    def _check(self, job: Job) -> None:
        spec = job.spec
        if (job.name, spec.kind) not in self._kinds:
            raise InputError(f"{job.name!r}: the plan has no {spec.kind} of that name")
        if spec.immediate or spec.weights:
            raise InputError(f"{job.name!r}: the plan decides; give neither immediate nor weights")
        parameter = self._parameters[job.name]
        numel = shard_numel(parameter.numel, self._worlds[job.name])
        expected = [(numel, f"torch.{parameter.dtype}")]
        got = [(shape.numel(), str(dtype)) for dtype, shape in spec.tensors]
        if got != expected:
            wanted, came = (", ".join(f"{n} x {t}" for n, t in each) for each in (expected, got))
            noun = "shard" if spec.sharded else "tensor"
            raise InputError(f"{job.name!r}: the plan expects one {noun} of {wanted}, got {came}")

    def _next_is_ready(self) -> bool:
        kind, parts = self._operations[self._position]
        while self._present < len(parts):
            job = self._waiting.get(parts[self._present][0])
            if job is None or job.spec.kind != kind:
                return False
            self._present += 1
        return True

    def _launch_next(self) -> None:
        _, spans = self._operations[self._position]
        parts = [Part(self._waiting[name], 0, start, stop) for name, start, stop in spans]
        if len({(part.job.spec.op, part.job.spec.codec, part.job.device) for part in parts}) > 1:
            names = ", ".join(repr(part.job.name) for part in parts[:5])
            self.session.fail(
                FusedCommError(f"the plan fuses {names}, but their op, wire or device differs")
            )
            self.session.raise_if_stopped()
        self.put(Batch(self._book, self.session.peers, parts))
        self.last = None  # It would keep the batch's memory.
        for part in parts:
            if not part.job.to_launch:
                self._waiting.pop(part.job.name, None)
        self._position, self._present = (self._position + 1) % len(self._operations), 0
        self._moved = time.monotonic()
