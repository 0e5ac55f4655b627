"""What every mode shares: following the passes, observing the first steps, and adopting a plan."""

import contextlib
import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from ..errors import FusedCommError, InputError
from ..planning.plan import Plan
from ..planning.profile import Profile
from ..scheduler import probe
from ..scheduler.replay import Replay
from ..scheduler.ticket import Ticket
from ..transport import streams
from ..transport.collective import Kind
from . import attach, guard, profiling
from .guard import unguarded
from .lookout import Lookout
from .model_buffers import BufferSync
from .options import Options
from .recorder import Recorder
from .reduction import Range, Reduction, Sender, plain_buckets, ranges_of
from .slots import Slot

Optimizer = torch.optim.Optimizer
_log = logging.getLogger("fusedcomm")
_OBSERVED_STEPS = 4
_COMPILED = "the model is compiled or scripted, and such code reads parameters unseen"


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Trainer:
    """A mode is a subclass. It is told of passes, gradients and steps, and puts transfers."""

    collectives: tuple[Kind, ...]

    def __init__(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        slots: list[Slot],
        options: Options,
        replay: Replay,
        device: torch.device,
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.slots = slots
        self.trained = [slot for slot in slots if slot.trainable]
        self.options = options
        self.replay = replay
        self.session = replay.session
        self.device = device
        self.plan: Plan | None = None
        self.profile: Profile | None = None
        self.buffers = BufferSync(model, replay, options.broadcast_buffers)
        self.recorder: Recorder | None = Recorder(device)
        self.overlapping = options.overlap_forward
        self.syncing = False  # Whether this backward sends.
        self._early = False  # Whether it does so before it ends.
        self._no_sync = False
        self._asked: dict[bool, bool] = {}  # Whether to sync, by forward passes in each mode.
        self._backward_from: int | None = None  # The count of transfers when it began.
        self._patterns: set[tuple[int, ...]] = set()  # Of firings, in the observed steps.
        self._lookout = Lookout()
        self._unseen: set[Slot] = set()
        self._depth = 0
        self._said: set[str] = set()

    def start(self) -> None:
        """Every rank has the same model; make its values the same, and begin to follow it."""
        self.set_up()
        if self.options.plan is None:
            self._speeds: dict[str, probe.Speed] = {
                k: probe.measure(self.session, self.device, k) for k in self.collectives
            }
        self._check_compiled()
        attach.to_model(
            self.model, self._before_forward, self._after_forward, self.no_sync, self.zero_grad
        )
        for optimizer in self.optimizers:
            attach.wrap_method(optimizer, "step", functools.partial(self._step, optimizer))
            attach.wrap_method(optimizer, "zero_grad", self.zero_grad)
        # The collector cannot follow these hooks, so they must not hold us.
        alive = weakref.ref(self)
        with unguarded():
            for index, slot in enumerate(self.trained):
                hook = functools.partial(_after_accumulation, alive, index)
                slot.parameter.register_post_accumulate_grad_hook(hook)
        weakref.finalize(self, self.session.request_close).atexit = False

    # What a mode supplies.

    def set_up(self) -> None:
        raise NotImplementedError

    def adopt(self, plan: Plan) -> None:
        """Nothing is pending."""
        raise NotImplementedError

    def begin_forward(self) -> None:
        pass

    def end_forward(self) -> None:
        pass

    def begin_backward(self) -> None:
        raise NotImplementedError

    def gradient_complete(self, slot: Slot) -> None:
        raise NotImplementedError

    def gradient_changed(self, slot: Slot) -> None:
        """Backward has added to a gradient after it was thought complete."""

    def end_backward(self) -> None:
        raise NotImplementedError

    def step(
        self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        raise NotImplementedError

    def zero_grad(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def synchronize(self) -> None:
        """Finish what is pending. Launches nothing."""
        raise NotImplementedError

    def gradient_norm(self, order: float) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The norm over all ranks' gradients, and the tensors whose `.grad` this rank clips."""
        raise NotImplementedError

    def plain_gradients(self) -> contextlib.AbstractContextManager[object]:
        """Within it, those gradients are ordinary tensors."""
        return contextlib.nullcontext()

    # What a mode may use.

    @property
    def defers(self) -> bool:
        """Whether work may be left pending. While steps are being timed, none is."""
        return self.overlapping and self.recorder is None

    @property
    def backward_under_way(self) -> bool:
        return self._backward_from is not None

    def wait_for_transfers(self) -> None:
        """On NCCL this leaves the current stream behind them; it is not the host that waits."""
        if isinstance(last := self.replay.last, Ticket):
            last.wait()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._no_sync = self._no_sync, True
        try:
            yield
        finally:
            self._no_sync = before

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(f"fusedcomm: {message}", stacklevel=2)

    def lose_overlap(self, reason: str) -> None:
        if self.options.overlap_forward:
            self.say_once(f"overlap_forward is given up, since {reason}")

    def fail(self, message: str) -> NoReturn:
        """Stop every rank."""
        error = FusedCommError(f"rank {self.session.ranks[self.session.peers.rank]}: {message}")
        self.session.fail(error)
        raise error

    def gradient_of(self, slot: Slot) -> torch.Tensor | None:
        """Call it unguarded."""
        gradient = slot.parameter.grad
        if gradient is not None:
            if gradient.layout is not torch.strided:
                self.fail(f"the gradient of {slot.name!r} is sparse, which is not supported")
            self._check_unchanged(slot, gradient)
        return gradient

    def _check_unchanged(self, slot: Slot, tensor: torch.Tensor) -> None:
        if (tensor.dtype, tensor.device, tensor.shape) != (slot.dtype, self.device, slot.shape):
            self.fail(
                f"{slot.name!r} has changed its dtype, device or shape. Move and cast the model "
                "before fc.parallelize."
            )

    def reduction(self, ranges: list[Range]) -> Reduction:
        scatter = self.options.shard != "none"
        return Reduction(self.replay, ranges, self.device, self.options.wire_dtype, scatter)

    def sender(self, plan: Plan | None, send: Callable[[Reduction], None]) -> Sender:
        if plan is None:
            groups, first = plain_buckets(self.trained), self.trained[0]
        else:
            named = {slot.name: slot for slot in self.slots}
            groups = [
                ranges_of(plan, each, named) for each in plan.operations if each.kind != "gather"
            ]
            first = next(named[p.name] for p in plan.parameters if p.trainable)
        return Sender([self.reduction(ranges) for ranges in groups], first, send)

    def refuse_partial(self, slot: Slot) -> NoReturn:
        self.fail(
            f"backward added to the gradient of {slot.name!r} {slot.fired} times, more than in the "
            "first steps, and it had already been sent. Reentrant checkpoints that share a layer "
            "do this: pass use_reentrant=False."
        )

    def enter_backward(self) -> None:
        """Called at the first sign of a backward pass, and at any later one."""
        if self._backward_from is not None:
            return
        self._backward_from = self.replay.count
        # As in DDP, it is the forward pass that decides whether its backward sends.
        self.syncing = self._asked.get(True, self._asked.get(False, not self._no_sync))
        self._asked.clear()
        for slot in self.trained:
            slot.fired = 0
        self._unseen = self._lookout.withdraw()
        self._call_at_end()
        with unguarded():
            self.begin_backward()

    def _call_at_end(self, *_: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._after_task)

    def _after_task(self) -> None:
        if (outer := torch._C._current_autograd_node()) is not None:
            # Only a reentrant checkpoint's inner backward has ended. Ask again from the outer one.
            def once(*_: object) -> None:
                handle.remove()
                self._call_at_end()

            handle = outer.register_hook(once)
            return
        with unguarded(), torch.no_grad():
            self._check_frozen()
            recorder = self.recorder if self.syncing else None
            if recorder is not None:
                recorder.mark("end")
            if self.syncing and self.buffers.never_synced:
                self.say_once("buffers are not kept in step: call model(...), not its forward")
            self.end_backward()
            if recorder is not None:
                self._observe(recorder)
        self._backward_from = None

    def _accumulated(self, slot: Slot, parameter: torch.Tensor) -> None:
        self.enter_backward()
        slot.fired += 1
        if slot in self._unseen and self.overlapping:
            self.overlapping = False
            self.lose_overlap(
                f"{slot.name!r} is read unseen, as by a scripted function or a torch.func transform"
            )
        slot.stream = streams.current(self.device)
        with unguarded():
            gradient = self.gradient_of(slot)
            if gradient is not None and gradient.requires_grad and self.syncing:
                self.fail(
                    "backward(create_graph=True) is not supported: the average of "
                    f"{slot.name!r} would have no graph. Use torch.autograd.grad."
                )
            if self.recorder is not None:
                self.recorder.mark("ready", slot)
            if guard.has_other_hooks(parameter):
                return  # They may yet change the gradient, so it goes when backward ends.
            if (self._early and slot.fired == slot.firings) or self.options.shard == "parameters":
                self.gradient_complete(slot)
            elif self._early and slot.fired > slot.firings:
                self.gradient_changed(slot)

    def _before_forward(self, compiling: bool) -> None:
        if in_backward():  # A checkpoint is recomputing it.
            return
        self._depth += 1
        if self._depth > 1:
            return
        if compiling:
            self._stop_overlap()
            self.synchronize()
        training = self.model.training
        if torch.is_grad_enabled():
            self._check_interrupted()
            self._asked[training] = not self._no_sync or (training and self._asked.get(True, False))
        self.begin_forward()
        if not (training and torch.is_grad_enabled()):
            self.buffers.take_snapshot()
            self.buffers.watch(training)
        elif self.buffers.before_training(
            not self._no_sync, may_block=not self.options.overlap_forward
        ):
            self.say_once(
                "buffers were changed between backward and forward. With overlap_forward, each "
                "rank keeps its own changes for one step, where DDP would take rank 0's."
            )
        if self.recorder is not None:
            if self.overlapping and torch.is_grad_enabled():
                self._lookout.post(self.trained)
            self.recorder.mark("forward")

    def _after_forward(self) -> None:
        if in_backward():
            return
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            self.end_forward()
            if self.buffers.changed_under_watch():
                self.say_once(
                    "a pass without gradients has changed buffers. The next training pass starts "
                    "from rank 0's, where DDP would keep each rank's own."
                )
            if self.recorder is not None:
                self.recorder.mark("turn")

    def _step(
        self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self.session.raise_if_failed()
        self._check_interrupted()
        self._lookout.withdraw()
        self._depth = 0  # Ctrl-C in a forward pass skips the hook that counts down.
        with unguarded():
            for slot in self.trained:
                self._check_unchanged(slot, slot.parameter)
        return self.step(optimizer, original, *args, **kwargs)

    def timed_step(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.recorder is None else self.recorder.stepping()

    def _check_interrupted(self) -> None:
        if self._backward_from is None or in_backward():
            return
        if self._backward_from != self.replay.count:
            self.fail("an error ended the last backward after it had sent part of the gradients")
        self._backward_from = None

    def _check_frozen(self) -> None:
        for slot in self.slots:
            if not slot.trainable and slot.parameter.requires_grad:
                self.fail(
                    f"{slot.name!r} was frozen at fc.parallelize, so its gradient is not averaged. "
                    "To train it later, freeze it after fc.parallelize instead."
                )

    def _check_compiled(self) -> None:
        for module in self.model.modules():
            if isinstance(module, (torch.jit.ScriptModule, OptimizedModule)) or (
                module._compiled_call_impl is not None
            ):
                self._stop_overlap()

    def _stop_overlap(self) -> None:
        if self.options.shard == "parameters":
            raise InputError('shard="parameters" does not support compiled or scripted modules')
        self.overlapping = False
        self.lose_overlap(_COMPILED)

    def _observe(self, recorder: Recorder) -> None:
        """After each observed backward. After the last, all ranks take rank 0's plan."""
        for slot in self.trained:
            slot.firings = max(slot.firings, slot.fired, 1)
        self._patterns.add(tuple(slot.fired for slot in self.trained))
        plan = self.options.plan
        if len(recorder.steps) < (_OBSERVED_STEPS if plan is None else 1):
            return
        self.synchronize()
        self.recorder = None
        try:
            self._check_compiled()
            own = self._search(recorder) if plan is None and not self.session.peers.rank else None
        except Exception as error:
            self.session.fail(error)
            raise
        patterns = str(sorted(self._patterns))
        (shared, first), _ = self.replay.meet("the end of the observed steps", [own, patterns])
        varies = len(self._patterns) > 1 or patterns != first
        _, irregular = self.replay.meet("the start of the plan", flag=varies)
        if plan is None:
            self.profile, plan = Profile.from_json(shared[0]), Plan.from_json(shared[1])
        self.plan = plan
        self.adopt(plan)
        # A gradient that one rank lacks moves its launch past any other collective in backward,
        # such as SyncBatchNorm's, on that rank alone. NCCL would then mix the two up.
        self._early = not (irregular and self.session.peers.uses_nccl(self.device))
        if not self._early and self.options.shard != "parameters":
            _log.info("gradients are sent after backward, since which parameters get one varies")

    def _search(self, recorder: Recorder) -> list[dict[str, Any]]:
        session = self.session
        recorder.wait(session.timeout)
        profile, plan = profiling.choose_plan(
            recorder.times(self.slots),
            self._speeds,
            self.options._replace(overlap_forward=self.overlapping),
            self.device,
            session.peers.world,
        )
        return [profile.to_json(), plan.to_json()]


def _after_accumulation(alive: "weakref.ref[Trainer]", index: int, parameter: torch.Tensor) -> None:
    if (trainer := alive()) is not None:
        trainer._accumulated(trainer.trained[index], parameter)
