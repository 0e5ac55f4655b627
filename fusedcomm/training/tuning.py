"""Watches the first steps, and then offers all ranks the same plan."""

import logging

import torch

from ..planning.plan import Plan
from ..planning.profile import Profile
from ..runtime import probe
from . import profiling
from .options import Options
from .params import Param
from .recorder import Recorder
from .runner import Runner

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
    ) -> None:
        """Measures the link, unless a plan is given. `allowed` narrows what "auto" may pick."""
        self.plan = options.plan
        self.profile: Profile | None = None
        self._runner, self._params, self._optimizers = runner, params, optimizers
        self._options, self._allowed = options, allowed
        placements = {param.placement for param in params}
        placements |= {"none"} if options.shard == "auto" else set()
        kinds = [] if options.plan else profiling.collectives(placements)
        session = runner.replay.session
        self._speeds: dict[str, probe.Speed] = {
            kind: probe.measure(session, params[0].device, kind) for kind in kinds
        }

    def restart(self) -> None:
        """Observe anew, and run the default plan meanwhile."""
        self.plan = self._options.plan
        self._patterns: set[tuple[int, ...]] = set()  # Of firings, in the observed steps.
        self._runner.recorder, self._runner.early = Recorder(self._params[0].device), False
        self._runner.follow(None)

    def observe(self, overlapping: bool) -> Plan | None:
        """After each observed backward. After the last, it returns rank 0's plan."""
        runner, recorder, plan = self._runner, self._runner.recorder, self._options.plan
        replay, session = runner.replay, runner.replay.session
        assert recorder is not None
        for param in runner.averaged:
            param.firings = max(param.firings, param.fired, 1)
        self._patterns.add(tuple(param.fired for param in runner.averaged))
        if len(recorder.steps) < (_OBSERVED_STEPS if plan is None else 1):
            return None
        patterns, own = str(sorted(self._patterns)), None
        if session.peers.rank == 0:
            own = [patterns, None if plan else self._search(recorder, overlapping)]
        first, found = replay.meet("the end of the observed steps", own).value
        varies = len(self._patterns) > 1 or patterns != first
        irregular = replay.meet("the start of the plan", flag=varies).flagged
        if plan is None:
            self.profile, plan = Profile.from_json(found[0]), Plan.from_json(found[1])
        # A gradient that one rank lacks moves its launch past any other collective in backward,
        # such as SyncBatchNorm's, on that rank alone. NCCL would then mix the two up.
        unsafe = irregular and session.peers.uses_nccl(self._params[0].device)
        runner.recorder, runner.early = None, not unsafe
        if not runner.early:
            _log.info("gradients are sent after backward, since which parameters get one varies")
        self.plan = plan
        return plan

    def _search(self, recorder: Recorder, overlapping: bool) -> list[object]:
        session, params = self._runner.replay.session, self._params
        options = self._options._replace(overlap_forward=overlapping)
        if self.profile is not None and options.shard == "auto":  # It has placed them already.
            options = options._replace(shard="mixed", memory_limit_bytes=self._limit)
        recorder.wait(session.timeout)
        profile = profiling.make_profile(
            recorder.times(params), self._speeds, params, self._optimizers, session.peers.world,
            options.wire_dtype,
        )  # fmt: skip
        placements = {param.name: param.placement for param in params}
        profile, plan = profiling.choose_plan(
            profile, self._speeds, options, placements, self._allowed, params[0].device
        )
        self._limit: int | None = plan.memory_limit_bytes
        return [profile.to_json(), plan.to_json()]
