"""Watches the first steps, offers all ranks the same plan, and tells when that is outdated."""

import logging
from dataclasses import replace

import torch

from ...planning.plan import Plan
from ...planning.profile import Profile
from ...runtime import probe
from ...runtime.work import Work
from ...transport.routes import TwoLevels
from ..options import Options
from ..params.param import Param
from ..schedule.consistency import ConsistencyCheck
from ..schedule.reductions import Runner
from . import costs, nodes, profiling
from .replanning import KEEP_NORMS, NEW_NORMS, NEW_PACE, Habits
from .times import Recorder

_log = logging.getLogger("fusedcomm")
_OBSERVED_STEPS = 4


class Tuner:
    def __init__(
        self,
        runner: Runner,
        params: list[Param],
        optimizers: list[torch.optim.Optimizer],
        options: Options,
        allowed: profiling.Allowed,
        habits: Habits,
        levels: TwoLevels | None,
    ) -> None:
        """Measures the link, unless a plan is given. `allowed` narrows what "auto" may pick."""
        self.plan = options.plan
        self.profile: Profile | None = None
        self._runner, self._params, self._optimizers = runner, params, optimizers
        self._options, self._allowed, self._habits = options, allowed, habits
        self._levels = levels
        self._patterns: set[tuple[int, ...]] = set()  # Of firings, in the observed steps.
        self.measure_link()

    def measure_link(self) -> None:
        """All ranks are here."""
        options, queue = self._options, self._runner.queue
        placements = {param.placement for param in self._params}
        placements |= {"none"} if options.shard == "auto" else set()
        kinds = [] if options.plan else profiling.collectives(placements)
        if (kinds or self._levels) and isinstance(queue.last, Work):
            queue.last.wait_complete()
        session, device = queue.session, self._params[0].device
        if self._levels is not None:
            coded = options.wire_dtype is torch.int8
            self._levels = nodes.choose(session, device, self._levels, coded)
        replicated, sharded = session.routes
        shared = sum(param.nbytes for param in self._params if param.placement != "local")
        self._speeds: dict[str, probe.Speed] = {
            kind: probe.measure(
                session, device, kind, replicated if kind == "all_reduce" else sharded, shared
            )
            for kind in kinds
        }

    def restart(self, under_plan: bool = False) -> None:
        """Observe anew: under the plan, which keeps to its memory, or else the default one."""
        runner, self._under_plan = self._runner, under_plan
        runner.recorder = Recorder(self._params[0].device)
        if not under_plan:
            self.plan, runner.early, runner.orders = self._options.plan, False, ()
            self._patterns.clear()
        runner.follow(self.plan if under_plan else None)

    def outdated(self, agreement: ConsistencyCheck) -> bool:
        """After each backward under a plan, with one answer on all ranks. See Note [Wishes]."""
        planned = self._runner.orders
        agreement.wishes = self._habits.wishes(planned)
        if torch.are_deterministic_algorithms_enabled():  # A new plan would round otherwise.
            agreement.wishes &= ~NEW_PACE
        if (wishes := agreement.wished()) is None:
            return False
        if wishes & NEW_PACE and self._options.plan is None:
            _log.info("the step's time has changed for good, so the plan is made anew")
            return True
        return self._may_halve and bool(wishes & NEW_NORMS or (planned and not wishes & KEEP_NORMS))

    def observe(self, overlapping: bool) -> Plan | None:
        """After each observed backward. After the last, it returns rank 0's plan."""
        runner, recorder, plan = self._runner, self._runner.recorder, self._options.plan
        queue, session = runner.queue, runner.queue.session
        assert recorder is not None
        for param in runner.averaged:
            param.firings = max(param.firings, param.fired, 1)
        self._patterns.add(tuple(param.fired for param in runner.averaged))
        if len(recorder.steps) < (_OBSERVED_STEPS if plan is None else 1):
            return None
        patterns, own = str(sorted(self._patterns)), None
        runner.usage = runner.fetcher.log.merge(queue, runner.freed)
        orders = queue.barrier("the loop's norms", self._habits.orders() or None).value or []
        if session.peers.rank == 0:
            own = [patterns, None if plan else self._search(recorder, overlapping, bool(orders))]
        first, found = queue.barrier("the end of the observed steps", own).value
        varies = len(self._patterns) > 1 or patterns != first
        irregular = queue.barrier("the start of the plan", flag=varies).flagged
        if plan is None:
            self.profile, plan = Profile.from_json(found[0]), Plan.from_json(found[1])
        # A gradient that one rank lacks moves its launch past any other collective in backward,
        # such as SyncBatchNorm's, on that rank alone. NCCL would then mix the two up.
        unsafe = irregular and session.peers.uses_nccl(self._params[0].device)
        runner.recorder, runner.early = None, not unsafe
        if not runner.early:
            _log.info("gradients are sent after backward, since which parameters get one varies")
        self._may_halve = overlapping and session.peers.world > 1
        runner.orders = tuple(orders) if self._may_halve else ()
        self._habits.restart(replanned=self._under_plan)
        self.plan = plan
        return plan

    def _search(self, recorder: Recorder, overlapping: bool, clips: bool) -> list[object]:
        session, params = self._runner.queue.session, self._params
        options = self._options._replace(overlap_forward=overlapping)
        if self.profile is not None and options.shard == "auto":  # It has placed them already.
            options = options._replace(shard="mixed", memory_limit_bytes=self._limit)
        device, speeds = params[0].device, self._speeds
        timed = not torch.are_deterministic_algorithms_enabled()
        if timed:
            recorder.wait(session.timeout)
            times = recorder.times(params)
        else:  # With three ranks or more, the rounding of a sum follows the plan.
            seconds_per_element, speed = profiling.nominal(device)
            times = recorder.times_by_shape(params, seconds_per_element)
            speeds = dict.fromkeys(speeds, speed)
        if self._runner.usage.reordered:
            times = profiling.in_merged_order(times, self._runner.usage)
        profile = profiling.make_profile(
            times, speeds, params, self._optimizers, session.routes.sharded.shards,
            options.wire_dtype,
        )  # fmt: skip
        profile = replace(profile, clips=clips, passes=self._habits.passes)
        placements = {param.name: param.placement for param in params}
        if timed and device.type == "cpu":
            profile = costs.charged(profile, self._speeds, session.peers.world, self._under_plan)
        plan = profiling.choose_plan(profile, options, placements, self._allowed)
        self._limit: int | None = plan.memory_limit_bytes
        return [profile.to_json(), plan.to_json()]
