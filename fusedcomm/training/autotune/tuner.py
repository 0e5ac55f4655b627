"""Observes the first steps, gives all ranks the same plan, and tells when that is outdated."""

import logging
from collections import Counter
from dataclasses import replace

import torch

from ...optimizers import Optimizer
from ...planning.plan import Plan
from ...planning.profile import Profile, without_costs
from ...planning.simulate import lower_bound
from ...runtime import probe
from ...runtime.work import Work
from ...transport.collective import Subgroup
from ...transport.routes import Routes, TwoLevels
from ..grads.usage import GradUsage
from ..schedule.step import StepSchedule
from . import costs, nodes, profiling, times
from .contest import Contest
from .profiling import Goal
from .replanning import KEEP_NORMS, NEW_NORMS, NEW_PACE, Voter
from .stopwatch import Pace

_log = logging.getLogger("fusedcomm")
_OBSERVED_STEPS = 4
_SURELY_AHEAD = 0.95  # Of the least that a step without overlap could take.


class Tuner:
    """Owns the plan. All ranks make each of its calls together."""

    def __init__(
        self,
        schedule: StepSchedule,
        optimizers: list[Optimizer],
        goal: Goal,
        usage: GradUsage,
        levels: TwoLevels | None,
    ) -> None:
        """Measures the link, as far as a given plan leaves anything to decide."""
        self.plan = goal.plan
        self.profile: Profile | None = None
        self._schedule, self._params, self._optimizers = schedule, schedule.params, optimizers
        self._goal, self._usage, self._levels = goal, usage, levels
        self._voter = Voter(usage, self._params[0].device)
        self._patterns: set[tuple[int, ...]] = set()  # Of gradients, in the observed steps.
        self._contest: Contest | None = None
        self._rival: Plan | None = None  # One without overlap, which is followed in its place.
        if levels is not None and goal.plan is not None and goal.plan.route is not None:
            nodes.take(schedule.queue.session, levels)
            self._levels = None
        self.measure_link()

    def measure_link(self) -> None:
        """Choose the route, and time the collectives that a step makes on it."""
        goal, queue = self._goal, self._schedule.queue
        placements = {param.placement for param in self._params}
        placements |= {"none"} if goal.shard == "auto" else set()
        kinds = [] if goal.plan else profiling.collectives(placements)
        if (kinds or self._levels) and isinstance(queue.last, Work):
            queue.last.wait_complete()
        session, device = queue.session, self._params[0].device
        if self._levels is not None:
            codec = self._schedule.launcher.wires.main
            self._levels = nodes.choose(session, self._params, self._levels, codec)
        nodes.connect(session, self._params)
        replicated, sharded = self._main_routes()
        shared = sum(param.nbytes for param in self._params if param.placement != "local")
        self._speeds: dict[str, probe.Speed] = {
            kind: probe.measure(
                session, device, kind, replicated if kind == "all_reduce" else sharded, shared
            )
            for kind in kinds
        }

    def restart(self, under_plan: bool = False) -> None:
        """Observe anew: under the plan, which keeps to its memory, or else under none."""
        self._under_plan, self._contest = under_plan, None
        self._schedule.recorder.reset(recording=True)
        if under_plan:
            return self.follow()
        self.plan, self._rival = self._goal.plan, None
        self._patterns.clear()
        self._schedule.follow(None)

    def follow(self) -> None:
        """Have the schedule take up the plan, once the parameters are placed as that says."""
        orders = self._orders if self.overlaps else ()
        self._schedule.follow(self._rival or self.plan, self._early, orders)

    @property
    def overlaps(self) -> bool:
        """Whether the plan that is followed was made for overlap, if that is permitted."""
        return self._rival is None

    @property
    def settled(self) -> bool:
        """Whether there is a plan, and no other is being tried."""
        return self.plan is not None and self._contest is None

    def contest(self) -> bool:
        """Call it after each backward under a plan. Returns whether to `follow` another."""
        if (contest := self._contest) is None:
            return False
        changed, self._rival = contest.after_backward(), contest.rival
        if contest.over and self._rival is not None:
            _log.info("a step is quicker without overlap, so the plan has none")
            self.plan, self._may_halve = self._rival, False
        if contest.over:
            self._contest = None
            self._voter.restart()
        return changed

    def outdated(self) -> bool:
        """Call it after each backward under a plan. All ranks get one answer: see Note [Votes]."""
        planned, consistency = self._orders, self._schedule.consistency
        if self._schedule.tables.outdated and self._goal.plan is None:
            _log.info("embedding tables have come to be used densely, so the plan is made anew")
            return True
        own = self._voter.votes(planned)
        # A new plan would round otherwise.
        consistency.vote(own & ~NEW_PACE if torch.are_deterministic_algorithms_enabled() else own)
        if (votes := consistency.tally()) is None:
            return False
        if votes & NEW_PACE and self._goal.plan is None:
            _log.info("the step's time has changed for good, so the plan is made anew")
            return True
        return self._may_halve and bool(votes & NEW_NORMS or (planned and not votes & KEEP_NORMS))

    def observe(self, overlapping: bool) -> Plan | None:
        """Call it after each observed backward. After the last, it returns rank 0's plan."""
        schedule, plan = self._schedule, self._goal.plan
        queue, session = schedule.queue, schedule.queue.session
        self._patterns.add(schedule.readiness.learn(schedule.averaged))
        if len(schedule.recorder.steps) < (_OBSERVED_STEPS if plan is None else 1):
            return None
        patterns, own = str(sorted(self._patterns)), None
        schedule.merge_usage()
        tables = schedule.tables.merge() if plan is None else {}
        orders = queue.barrier("the loop's norms", self._usage.orders() or None).value or []
        if session.peers.rank == 0:
            own = [patterns, None if plan else self._search(overlapping, bool(orders), tables)]
        first, found = queue.barrier("the end of the observed steps", own).value
        varies = len(self._patterns) > 1 or patterns != first
        irregular = queue.barrier("the start of the plan", flag=varies).flagged
        if plan is None:
            self.profile, plan = Profile.from_json(found[0]), Plan.from_json(found[1])
        schedule.recorder.reset(recording=False)
        # A gradient that one rank lacks moves its launch past any other collective in backward,
        # such as SyncBatchNorm's, on that rank alone. NCCL would then mix the two up.
        self._early = not (irregular and session.peers.uses_nccl(self._params[0].device))
        if not self._early:
            _log.info("gradients are sent after backward, since which parameters get one varies")
        self._may_halve = overlapping and session.peers.world > 1
        self._orders: tuple[float, ...] = tuple(orders) if self._may_halve else ()
        self._voter.restart(replanned=self._under_plan)
        self.plan, self._rival = plan, None
        free = self._goal.plan is None and not torch.are_deterministic_algorithms_enabled()
        if free and self._may_halve:
            self._contest = Contest(queue, self._params[0].device, self._find_rival)
        return plan

    def _main_routes(self) -> Routes:
        """Those that most bytes take."""
        carried = Counter[Subgroup | None]({None: 0})
        for param in self._params:
            if param.replicas is None or param.replicas.size > 1:
                carried[param.replicas] += param.nbytes
        return self._schedule.queue.session.routes.restricted(carried.most_common(1)[0][0])

    def _find_rival(self, pace: Pace) -> Plan | None:
        profile, plan = self.profile, self.plan
        assert profile is not None and plan is not None
        placements = {p.name: p.placement for p in self._params}
        limit = plan.memory_limit_bytes
        least = lower_bound(without_costs(profile), shard=placements, memory_limit_bytes=limit)
        if pace.median < _SURELY_AHEAD * least:
            return None
        goal = self._goal._replace(shard="mixed", overlap_forward=False, memory_limit_bytes=limit)
        return self._recorded(profiling.choose_plan(profile, goal, placements))

    def _recorded(self, plan: Plan) -> Plan:
        route = nodes.routing_of(self._schedule.queue.session)
        return self._schedule.launcher.wires.recorded(plan, self._params, route)

    def _search(
        self, overlapping: bool, clips: bool, tables: dict[str, tuple[float, bool]]
    ) -> list[object]:
        schedule, params = self._schedule, self._params
        session, recorder, wires = (
            schedule.queue.session,
            schedule.recorder,
            schedule.launcher.wires,
        )
        goal = self._goal._replace(overlap_forward=overlapping)
        if self.profile is not None and goal.shard == "auto":  # It has placed them already.
            goal = goal._replace(shard="mixed", memory_limit_bytes=self._limit)
        device, speeds = params[0].device, self._speeds
        timed = not torch.are_deterministic_algorithms_enabled()
        if timed:
            recorder.wait(session.timeout)
            seen = times.measured(recorder, params)
        else:  # With three ranks or more, the rounding of a sum follows the plan.
            seconds_per_element, speed = profiling.nominal(device)
            seen = times.by_shape(recorder, params, seconds_per_element)
            speeds = dict.fromkeys(speeds, speed)
        if schedule.usage.reordered:
            seen = profiling.in_merged_order(seen, schedule.usage)
        seen = profiling.with_tables(
            seen, tables | {p.name: (0.0, False) for p in params if p.sparse}
        )
        shards = min(session.routes.restricted(p.replicas).sharded.shards for p in params)
        profile = profiling.make_profile(seen, speeds, params, self._optimizers, shards, wires)
        profile = replace(profile, clips=clips, passes=self._usage.passes)
        # Steps under a plan have the costs in their times already.
        if timed and device.type == "cpu" and not self._under_plan:
            profile = costs.charged(profile, self._speeds, session.peers.world, wires.main)
        plan = profiling.choose_plan(profile, goal, {p.name: p.placement for p in params})
        plan = self._recorded(plan)
        self._limit: int | None = plan.memory_limit_bytes
        return [profile.to_json(), plan.to_json()]
