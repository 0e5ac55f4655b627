"""The schedule of a training step: builds a plan's operations, and the parts that launch them."""

from collections.abc import Callable, Sequence

from ...codecs.deltas import Deltas
from ...codecs.feedback import Residuals
from ...planning.plan import Plan
from ...runtime.program_order import ProgramOrderQueue
from ...transport import streams
from ..comm.buckets import Range, apart
from ..comm.gather import Gather
from ..comm.reduce import Reduce
from ..comm.wires import Wires
from ..params.param import ARRIVING, Arrival, Param
from . import sparse
from .access_log import UNKNOWN
from .consistency import ConsistencyCheck
from .join import JoinLog
from .launcher import Launcher
from .negotiation import IN_BACKWARD
from .passes import PassSchedule, sort
from .prefetch import MemoryLimit, Prefetcher
from .readiness import Readiness
from .recorder import Recorder
from .reductions import Reductions
from .tables import Tables, grouped


class StepSchedule:
    """Call it and its parts under `no_torch_function`, outside the program's dispatch modes."""

    def __init__(
        self,
        queue: ProgramOrderQueue,
        params: list[Param],
        wires: Wires,
        deltas: Deltas,
        residuals: Residuals | None,
        limit: MemoryLimit,
        join: JoinLog,
        consistency: ConsistencyCheck,
    ) -> None:
        self.queue, self.params, self.residuals = queue, params, residuals
        self.join, self.consistency = join, consistency
        self._deltas, self._backward = deltas, PassSchedule(IN_BACKWARD)
        self.usage = UNKNOWN
        device, backward = params[0].device, self._backward
        self.recorder = Recorder(device)
        self.readiness = readiness = Readiness(params, backward)
        self.launcher = launcher = Launcher(
            queue, wires, residuals, consistency, join, readiness, self.recorder
        )
        self.prefetcher = Prefetcher(launcher, params, limit, backward)
        self.tables = Tables(launcher, params, splits_heads=residuals is None)
        self.reductions = Reductions(
            launcher, self.prefetcher, readiness, backward, self.tables, device
        )
        self.after_step: list[Gather] = []

    def merge_usage(self) -> None:
        """Agree on how the observed passes used sharded weights, for the next plan."""
        self.usage = self.prefetcher.log.merge(self.queue, self.sharded)

    def follow(self, plan: Plan | None, early: bool = False, orders: Sequence[float] = ()) -> None:
        """Build the operations of a new plan. Call it between passes.

        With `early`, gradients go during backward. All-reduces are split for norms of `orders`.
        """
        self.queue.session.meter.restart()
        if self.residuals is not None:
            self.residuals.flush()
        params, launcher = self.params, self.launcher
        self.sharded = [param for param in params if param.placement == "parameters"]
        shared = [p for p in params if p.trainable and p.placement != "local"]
        self.averaged = [param for param in shared if not param.sparse]
        self._sparse = [param for param in shared if param.sparse]
        self.frozen = [p for p in params if not p.trainable and p.placement != "local"]
        negotiated = plan is not None and self.usage.unplannable
        if negotiated:
            plan, early = None, False
        self.tables.choose(plan if early else None)
        if self.residuals is not None:
            self.residuals.discard(self.tables.planned)
        after_step, forward, backward, last, unsplit = sort(
            plan, params, self.averaged, early, launcher.wires, self.tables.planned
        )
        self.consistency.cover(params)
        launcher.restart(orders)
        listed = {entry.name: at for at, entry in enumerate(plan.parameters if plan else ())}
        self.forward_order = {p: listed.get(p.name, len(listed) + p.index) for p in params}
        self.after_step = [
            Gather(self.queue, ranges, launcher.wires.weights(ranges[0].param), self._deltas)
            for mixed in after_step
            for ranges in apart(mixed)
        ]
        operations: list[Gather | Reduce] = []
        size, tables = self.consistency.size, grouped(self.tables.planned, launcher)
        for position, (gathers, ranges) in enumerate(backward):
            if gathers:
                operations.append(Gather(self.queue, ranges))
                continue
            split, extra = launcher.splits(ranges), size * (position == last and not tables)
            operations.append(launcher.reduction(ranges, extra, split, at_once=unsplit > 0))
            unsplit -= split
        operations[last:last] = [
            self.tables.operation(own, 0 if at else size, launcher.splits([Range.all_of(own[0])]))
            for at, own in enumerate(tables)
        ]
        self._backward.follow(operations)
        gathers_in_forward = [Gather(self.queue, ranges) for ranges in forward]
        self.prefetcher.follow(plan, gathers_in_forward, self.sharded, self.usage)
        lone = size if negotiated and last == len(operations) else 0
        self.reductions.follow(self.averaged, self.sharded, early, last, lone)

    def end_backward(self, before_last: Callable[[], None]) -> None:
        """Launch all that is left of it. See Note [Last reduction] for `before_last`."""

        def before() -> None:
            before_last()
            with self.recorder.paused():
                if self._sparse and self.queue.session.peers.world > 1:
                    sparse.average(self.queue, self._sparse)
                self.tables.before_last()

        self.reductions.end_backward(before)
        self.tables.end_backward(self.reductions.syncing)
        if self.residuals is not None and self.reductions.syncing:
            self.residuals.end_backward()

    def gather_weights(self, stepped: set[Param], hiding: set[Param]) -> None:
        """Send the new weights of those placed as "optimizer". They are ARRIVING afterwards."""
        home = streams.current(self.params[0].device)
        targets = {p: p.hide() if p in hiding else p.parameter for p in stepped}
        for gather in self.after_step:
            if work := gather.send(targets, "after a step", only=stepped):
                # Gathers finish in order, so a parameter's last one is behind its others.
                arrival = Arrival(work.wait, home, gather.params)
                for param in stepped.intersection(gather.params):
                    param.expect(ARRIVING, arrival)
