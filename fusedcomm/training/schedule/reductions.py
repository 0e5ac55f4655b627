"""Launches each reduction of a backward pass once its gradients are ready.

Note [Last reduction]
The reduction with the gradient that comes last, and all after it, wait for the end of backward.
That costs nothing. So a rank on which backward fails never completes the step, and no other rank
can apply part of it. That reduction also carries the fingerprint: see Note [Fingerprints].
"""

from collections.abc import Callable

import torch

from ..comm.reduce import Reduce
from ..params.param import Param
from .absences import Absences
from .launcher import Launcher
from .passes import PassSchedule
from .prefetch import Prefetcher
from .readiness import Readiness
from .tables import Tables


class Reductions:
    """Follows one backward at a time. It also tells the prefetcher what that has done with."""

    def __init__(
        self,
        launcher: Launcher,
        prefetcher: Prefetcher,
        readiness: Readiness,
        backward: PassSchedule,
        tables: Tables,
        device: torch.device,
    ) -> None:
        self.syncing = False  # Whether this backward sends, which under `no_sync` it does not.
        self.early = False  # Whether unsharded parameters' gradients go before backward ends.
        self._launcher, self._prefetcher, self._readiness = launcher, prefetcher, readiness
        self._backward, self._recorder, self._tables = backward, launcher.recorder, tables
        peers = launcher.queue.session.peers
        ordered = peers.world > 1 and peers.uses_nccl(device)
        self._absences = Absences(readiness) if ordered else None
        self._taken: dict[Param, torch.Tensor | None] = {}  # Gradients that are sent in parts.
        self._late: list[Param] = []  # Those that have grown after they were sent.
        prefetcher.serve(self)

    def follow(
        self, averaged: list[Param], sharded: list[Param], early: bool, last: int, lone: int
    ) -> None:
        """Take up a new plan, whose operations wait for the end from position `last` on.

        If the fingerprint has no planned reduction to go with, `lone` is its size.
        """
        self._averaged, self._sharded, self.early = averaged, sharded, early
        self._last, self._lone = last, lone
        self._split = [param for param in averaged if param.split]
        lasts: set[Param] = set()
        if self._absences is not None:
            reductions = [each for each in self._backward.operations if isinstance(each, Reduce)]
            self._absences.follow([each.params for each in reductions if early])
            lasts = self._absences.lasts
        simple = early and not sharded and not self._recorder.recording
        self._readiness.follow([param for param in averaged if simple and param not in lasts])

    def begin_backward(self, syncing: bool) -> None:
        self.syncing, self._late, self._taken = syncing, [], {}
        self._launcher.forget_sent()
        self._readiness.begin_backward()
        if syncing:
            self._tables.begin_backward()
        self._prefetcher.begin_backward()
        self._complete(self._prefetcher.lifetimes.skipped())
        absent = []
        if self._absences is not None and self._recorder.recording:
            self._absences.begin_observed(p for p in self._averaged if p.placement != "parameters")
        if self._absences is not None and syncing:
            absent = self._absences.begin_backward()
        if self._readiness.count(absent) or self._sharded:
            self._prefetcher.advance()

    @property
    def may_only_count(self) -> bool:
        """Whether hooks may skip `gradient_ready` where `Readiness.only_count` serves."""
        return self._absences is None or not self._absences.found

    def gradient_ready(self, param: Param, final: bool) -> None:
        """Backward has added to its gradient. Unless `final`, a hook may yet change that."""
        prefetcher, readiness, absences = self._prefetcher, self._readiness, self._absences
        positions, due = self._backward.reductions.get(param), False
        if param.placement == "parameters":
            if not self.syncing and param.narrowed:
                self._widen(param)
            if positions is None:
                if final:
                    prefetcher.unsharded.free(param)
                    self._request(param)
                return
            prefetcher.free_spent()
            due = self.pass_by(param, by_gradient=True)
            final = final and prefetcher.lifetimes.counts_gradients(param)
        else:
            if absences is not None and self._recorder.recording:
                absences.observe(param)
            if not self.early:
                return
        assert positions is not None
        fired = readiness.fired[param.index]
        if self.syncing and positions[0] < self._backward.next:
            self._late.append(param)
            if not self._sharded:  # Then nothing says that the other ranks are late too.
                self._launcher.queue.session.refuse(
                    f"backward added to the gradient of {param.name!r} {fired} times, more than "
                    "in the first steps, and it had already been sent. Reentrant checkpoints that "
                    "share a layer do this: pass use_reentrant=False."
                )
        if final and param.placement == "parameters" and readiness.is_final(param):
            self._complete([param])
            if skipped := prefetcher.lifetimes.skipped():
                self._complete(skipped)
            due = True
        elif final and fired == readiness.expected[param.index]:
            due = readiness.count([param]) or bool(self._sharded)
            if absences is not None and self.syncing:
                due = readiness.count(absences.after(param)) or due
                if param in absences.lasts and any(readiness.missing[at] for at in positions):
                    due = readiness.count(absences.search()) or due
        if due:
            prefetcher.advance()

    def pass_by(self, param: Param, by_gradient: bool) -> bool:
        """Backward is at this sharded weight. Returns whether that has completed any other."""
        if passed := self._prefetcher.lifetimes.passed(param, by_gradient):
            self._complete(passed)
        return bool(passed)

    def launch(self, operation: Reduce, position: int, forced: bool) -> bool:
        """Send a planned reduction if it is `forced` or due. Returns whether backward may go on."""
        if not self.syncing:
            return True
        if not forced and (self._readiness.missing[position] or position >= self._last):
            return False
        if operation.scatters:
            gradients = [self._take(param, position) for param in operation.params]
        else:
            gradients = [param.parameter.grad for param in operation.params]
        self._launcher.reduce(operation, gradients, 0)
        return True

    def end_backward(self, before_last: Callable[[], None]) -> None:
        """Launch all that is left. `Launcher.sent` then has the reductions."""
        prefetcher, sharded = self._prefetcher, self._sharded
        prefetcher.lifetimes.complete.update(sharded)
        if sharded and not prefetcher.planned:
            self._request_all(sharded)
        if self.syncing:
            prefetcher.advance(self._last - 1)
            before_last()
        if self.syncing or sharded:
            prefetcher.advance(len(self._backward.operations) - 1)
        if self.syncing and sharded and prefetcher.planned:  # What came after its turn.
            late = set(self._late)
            self._request_all([p for p in self._averaged if p.placement != "none" or p in late])
        if self.syncing and self._split:
            self._launcher.send_presence(self._split)
        if self.syncing and self._lone and self._averaged:
            smallest = min(self._averaged, key=lambda param: param.numel)
            self._launcher.reduce_unplanned(smallest, asked=False, extra=self._lone)
        self._launcher.free_staging(0)
        prefetcher.end_backward()

    def _complete(self, params: list[Param]) -> None:
        """This backward has done with those sharded weights."""
        complete = self._prefetcher.lifetimes.complete
        for param in params:
            self._prefetcher.unsharded.free(param)
            if param not in complete:
                complete.add(param)
                self._readiness.count([param])

    def _take(self, param: Param, position: int) -> torch.Tensor | None:
        """A gradient that goes into shards leaves its parameter, and is freed once it is packed."""
        positions = self._backward.reductions[param]
        if positions[0] == position:
            gradient, param.parameter.grad = param.parameter.grad, None
        else:
            gradient = self._taken.pop(param)
        if positions[-1] != position:
            self._taken[param] = gradient
        return gradient

    def _widen(self, param: Param) -> None:
        """Gradients that are to travel wide are summed so too. `.grad` would refuse that dtype."""
        gradient, width = param.parameter.grad, self._launcher.wires.gradients(param).spec.itemsize
        if gradient is not None and width is not None and width > gradient.itemsize:
            gradient.data = gradient.detach().to(param.master_dtype)

    def _request(self, param: Param) -> None:
        """Reduce a gradient outside the plan. See Note [Off the plan]."""
        if self.syncing and param.parameter.grad is not None:
            with self._recorder.paused():
                if self._prefetcher.ranks_may_differ:
                    return self._prefetcher.negotiation.reduce(param)
                subject = f"a gradient of {param.name!r} that the first steps did not show"
                self._launcher.queue.barrier(subject)
                self._launcher.reduce_unplanned(param, asked=True)

    def _request_all(self, params: list[Param]) -> None:
        """Where the ranks are known to differ, each asks whether another has more to reduce."""
        for param in reversed(params):
            self._request(param)
        if self._prefetcher.ranks_may_differ:
            with self._recorder.paused():
                self._prefetcher.negotiation.barrier("the end of backward")
