"""Follows the program through its passes, by every module and autograd hook that we have.

It tells the runner and the stepper that a pass begins, a parameter is used, a gradient is ready and
a pass ends.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ...errors import FusedCommError, InputError
from ...kernels.table import FLOATS
from ...runtime.program_order import NOT_IN_A_GRAPH
from ...transport import streams
from .. import attach
from ..optim.deferred import DeferredUpdates
from ..optim.step import Stepper
from ..options import Notices
from ..params import gates, unsharded
from ..params.param import SUMMONED, Param
from ..schedule.consistency import ConsistencyCheck
from ..schedule.model_buffers import BufferSync
from ..schedule.reductions import Runner
from .compiled import Regions
from .structure import Structure

_SCRIPTED = "the model is scripted, and such code reads parameters unseen"
_HOOKED = (
    "fusedcomm has to wait for weights outside the graph. With fullgraph=True, compile the model "
    "or its blocks, not code that calls the model, and parallelize what torch.compile returns."
)
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
# What these return reaches a weight's memory, though it is no tensor.
_EXPOSING = gates.accessors("", "data_ptr numpy storage untyped_storage __array__ __dlpack__")
_WATCHED_PASSES = 2  # `gates.Watch` is slow, so the later observed steps are timed without it.


class Passes:
    """Also the `AccessHandler` of the model's parameters."""

    def __init__(
        self,
        model: nn.Module,
        params: list[Param],
        runner: Runner,
        pending: DeferredUpdates,
        stepper: Stepper,
        agreement: ConsistencyCheck,
        buffers: BufferSync,
        notices: Notices,
        unfreeze: Callable[[list[Param]], None],
        observe: Callable[[], None],
    ) -> None:
        """`unfreeze` is called before a backward sends, and `observe` after it."""
        self.lock = pending.lock
        self.settle, self.get_grad, self.set_grad = (
            pending.settle,
            stepper.get_grad,
            stepper.set_grad,
        )
        self.overlapping = False
        self._pending = pending
        self._model, self.params, self._runner, self._stepper = model, params, runner, stepper
        self._agreement, self._buffers, self._notices = agreement, buffers, notices
        self._unfreeze, self._observe = unfreeze, observe
        self._fetcher, self._device = runner.fetcher, params[0].device
        self.has_streams = streams.runtime(self._device) is not None
        self._calls: list[nn.Module] = []  # The modules that are running, outermost first.
        self._starts: dict[nn.Module, int] = {}  # Where in the trace each has first been called.
        self._handling: BaseException | None = None  # As the outermost call began.
        self._scope = contextlib.ExitStack()  # What lasts for the outermost call.
        self._caught: tuple[int, contextlib.ExitStack] | None = None  # A region, and its depth.
        self._asked: dict[bool, bool] = {}  # Whether to sync, by forward passes in each mode.
        self._thread = 0  # The one that runs them.
        self._in_backward = False
        self._task_failed = False  # Whether that backward has ended without telling us.
        self.counting: list[int] | None = None  # `Runner.missing`, while hooks may just count.
        self._watching = False
        self._versions: list[int] = []
        self._hooked: set[Param] = set()  # Those with post-accumulate hooks of the program's own.
        self._never_seen: set[Param] = set()
        self._ever_used: set[Param] = set()
        self._pinned: list[torch.Tensor] = []  # Held until the pass ends.
        self._handles: list[Any] = []
        self._hooks: dict[Param, dict[Any, Any]] = {}  # Each one's post-accumulate hooks.

    def attach(self, is_local: Callable[[str], bool]) -> None:
        model = self._model
        self._structure = Structure(model, self.params, is_local, self._runner.fail)
        # What the program sets on a wrapper from torch.compile goes to the module inside.
        self._flags = vars(_torch.uncompiled(model))
        for each in (_torch.uncompiled(model), model):
            attach.to_model(each, self.no_sync, functools.partial(self._stepper.zero_grad, None))
        if vars(model) is not self._flags:
            del vars(model)[attach.SYNC_FLAG]
        self._regions = Regions(model, self, self._runner)
        self._regions.find(self._structure.unscripted)
        self._names = {module: name for name, module in self._structure.modules}
        self._fetcher.log.containers = {
            name for module, name in self._names.items() if isinstance(module, _CONTAINERS)
        }
        self.hook_modules()
        alive = weakref.ref(self)  # The collector cannot follow these hooks: they must not hold us.
        for param in self.params:
            parameter, wanted = param.parameter, param.parameter.requires_grad
            floating = param.dtype in FLOATS or param.dtype.is_complex
            if param.placement == "local" or not floating or parameter.is_inference():
                continue
            parameter.requires_grad = True  # A frozen one keeps its hooks for when it is unfrozen.
            parameter.register_hook(
                print
            ).remove()  # Makes the dict that `DeferredUpdates` puts its own in.
            hook = functools.partial(_after_accumulation, alive, param.index)
            self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
            hooks = self._hooks[param] = _torch.accumulation_hooks(parameter) or {}
            for key in list(hooks)[:-1]:  # Ours goes first, to see what the others do.
                hooks[key] = hooks.pop(key)
            parameter.requires_grad = wanted

    def hook_modules(self) -> None:
        """The root, and what the program may call alone: for its sharded weights, or buffers."""
        freed = {id(p.parameter): p for p in self.params if p.placement == "parameters"}
        self._holders = {
            module: own
            for module in self._model.modules()
            if (own := list(filter(None, map(freed.get, map(id, module.parameters())))))
        }
        self._freed = {param for param in self.params if param.placement == "parameters"}
        attach.unhook(self._model)
        self._regions.forget()
        self.followed = dict.fromkeys([self._model, *self._holders, *self._buffers.members])
        for module in self.followed:
            attach.around_forward(module, self._hooked_call, self.end_call, module is self._model)

    def detach(self) -> None:
        self.forget_failed()
        self._regions.close()
        attach.detach(self._model)
        self._structure.close()
        for handle in self._handles:
            handle.remove()
        self._unwatch()

    def check_scripted(self) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) for module in self._holders):
            raise InputError('shard="parameters" does not support scripted modules')
        if any(isinstance(module, torch.jit.ScriptModule) for module in self._model.modules()):
            self.overlapping = self._pending.defers = False
            self._notices.lose_overlap(_SCRIPTED)

    def before_step(self) -> None:
        self._runner.queue.session.raise_if_failed()
        if not _torch.in_backward():
            self._check_interrupted()
            self._unwatch()

    def forget_failed(self, calling: int = 0) -> None:
        """End a pass that an exception has left open. `calling` counts a call that just begins."""
        stale = self._calls and self._thread == threading.get_ident()
        if stale:
            entered = self._regions.running.count(self._calls[0])
            stale = entered + _torch.calls_under_way(self._calls[0]) <= calling
        if stale:
            self._calls.clear()
            self._caught = None
            self._scope.close()
        if stale or (self._in_backward and self._task_failed and not self._runner.sent):
            self._in_backward, self._pinned = False, []
            with no_torch_function():
                self._runner.abandon_pass()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        flags = self._flags
        before, flags[attach.SYNC_FLAG] = flags[attach.SYNC_FLAG], False
        try:
            yield
        finally:
            flags[attach.SYNC_FLAG] = before

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """A backward within it sends, also if its forward pass ran under `no_sync`."""
        self._asked = dict.fromkeys(self._asked, True)
        flags = self._flags
        before, flags[attach.SYNC_FLAG] = flags[attach.SYNC_FLAG], True
        try:
            yield
        finally:
            flags[attach.SYNC_FLAG] = before

    def saving(self) -> contextlib.AbstractContextManager[object]:
        """Within it, autograd saves tokens in place of sharded weights."""
        # Hooks of the program's own, such as a checkpoint's around the model, must see everything.
        if not torch.is_grad_enabled() or _torch.has_saved_tensor_hooks():
            return contextlib.nullcontext()
        return self._runner.wholes.saved_tensor_hooks(self._use_saved, self._freed)

    # Uses.

    def await_whole(self, params: list[Param]) -> list[Param]:
        """Returns the others, which have to be fetched."""
        freed = []
        for param in params:
            if param.placement == "parameters" and param.state is not SUMMONED:
                freed.append(param)
                continue
            if param.watched:
                param.watched = False
                param.become(param.state)
            param.ready()
        return freed

    def fetch(self, params: list[Param]) -> list[torch.Tensor]:
        """For a compiled module. Only in the first steps is it checked for uncounted writes."""
        with no_torch_function(), _torch.outside_modes():
            tensors = self._fetch(params)
            for param in params if self._runner.recorder is not None else ():
                self._fetcher.writes.expose(param)
            return tensors

    def use(self, params: list[Param], func: Any) -> dict[int, torch.Tensor]:
        if not (freed := self.await_whole(params)):
            return {}
        if func == gates.SET_DATA:
            raise FusedCommError(
                f"{freed[0].name!r} is sharded: set it inside fc.gathered, or by fc.load_state_dict"
            )
        with no_torch_function(), _torch.outside_modes():
            tensors = self._fetch(freed)
            if func is torch.Tensor.data_ptr:  # For a kernel that has yet to be launched.
                self._pinned += tensors
            for param in freed if func in _EXPOSING else ():
                self._fetcher.writes.expose(param)
            return {
                id(param.parameter): unsharded.stand_in(param.parameter, whole)
                for param, whole in zip(freed, tensors)
            }

    def used(self, result: object) -> None:
        with no_torch_function():
            if (param := self._fetcher.wholes.behind(result)) is not None:
                self._fetcher.writes.expose(param)

    def note_held(self, params: Sequence[Param]) -> None:
        self._ever_used.update(params)
        self._fetcher.lifetimes.uses.unseen.update(params)

    def _use_saved(self, param: Param) -> torch.Tensor:
        with no_torch_function():
            if param.placement != "parameters" or param.state is SUMMONED:
                return param.parameter.detach()
            return self._fetch([param])[0]

    def _fetch(self, params: list[Param]) -> list[torch.Tensor]:
        begun = self._in_backward and not self._task_failed
        if not self._calls and not begun and _torch.in_backward():
            self._begin_backward()
        self._ever_used.update(params)
        return self._fetcher.use(params)

    def _read_unseen(self, param: Param) -> None:
        """See Note [Unseen reads]."""
        if param.placement == "parameters" and param.state is not SUMMONED:
            self._runner.fail(
                f"{param.name!r} was read while freed, by torch.as_tensor, scripted code, a "
                "torch.func transform or a C++ extension. Give that `parameter.view_as(parameter)`."
            )
        param.unseen = param.unseen or param.watched

    # Forward.

    @torch.compiler.disable(reason=_HOOKED)  # type: ignore[untyped-decorator]
    def _hooked_call(self, module: nn.Module, compiling: bool) -> None:
        """A graph that is entered here has passed every `Entry` by. See Note [Regions]."""
        compiled = compiling or (module is self._model and _torch.has_compiled_forward(module))
        self.begin_call(module, compiled)
        if compiled and self._calls and self._caught is None:
            self._caught = len(self._calls), self._scope.enter_context(contextlib.ExitStack())
            self._caught[1].enter_context(self._regions.opened(module, hooked=True))

    def begin_call(self, module: nn.Module, compiled: bool) -> None:
        if self._calls and self._calls[0] is module:
            self.forget_failed(calling=1)
        if self._calls:
            self._calls.append(module)
            return self._begin_module(module)
        if _torch.in_backward():  # A checkpoint is recomputing it.
            return
        if torch.is_grad_enabled():
            self._check_interrupted()
        else:
            self.forget_failed()
        self._calls.append(module)
        self._thread, self._handling = threading.get_ident(), sys.exc_info()[1]
        root, recorder = module is self._model, self._runner.recorder
        if recorder is not None and not root and not torch.is_grad_enabled():
            self._scope.enter_context(recorder.left_out())
        if not module.training:  # It may take paths that no first pass was seen to.
            self._pending.synchronize()
        with no_torch_function(), _torch.outside_modes():
            if root:
                self._begin_root()
            else:
                self._buffers.begin_pass(module, None, bool(self._flags[attach.SYNC_FLAG]))
            if self._holders:
                own = self._runner.freed if root else self._holders.get(module, ())
                self._fetcher.begin_forward(root, own)
                self._starts.clear()
                self._begin_module(module)
        # If all weights stay whole for backward, tokens would save only autocast's copies.
        if self._holders and (
            self._runner.regathers or not root or torch.is_autocast_enabled(self._device.type)
        ):
            self._scope.enter_context(self.saving())
        if root and recorder is not None:
            if (self.overlapping or self._holders) and torch.is_grad_enabled():
                self._watch(below=len(recorder.steps) < _WATCHED_PASSES and not compiled)
            recorder.mark("forward")

    def _begin_module(self, module: nn.Module) -> None:
        fetcher = self._fetcher
        if (trace := fetcher.log.trace) is not None:
            self._starts.setdefault(module, len(trace.layers))
        if fetcher.negotiates and module in self._holders:
            with no_torch_function(), _torch.outside_modes():
                fetcher.begin_module(self._holders[module])

    def _begin_root(self) -> None:
        model, buffers, runner = self._model, self._buffers, self._runner
        training, syncing = model.training, bool(self._flags[attach.SYNC_FLAG])
        if torch.is_grad_enabled():
            ddp = set(map(id, _torch.averaged_by_running_ddp()))
            if ddp and any(id(param.parameter) in ddp for param in runner.averaged):
                raise InputError(
                    "a parallelized model was wrapped in DDP, which would average every gradient "
                    "again. Use one or the other; fc.release(model) undoes ours."
                )
            self._structure.check()
            self._asked[training] = syncing or (training and self._asked.get(True, False))
            self._agreement.passes += training and syncing
        self._regions.find(self._structure.unscripted)
        buffers.begin_pass(model, self._structure.modules, syncing)

    @torch.compiler.disable(reason=_HOOKED)  # type: ignore[untyped-decorator]
    def end_call(self, module: nn.Module, *_: object) -> None:
        if not self._calls or self._calls[-1] is not module:
            return
        if self._caught is not None and self._caught[0] == len(self._calls):
            region, self._caught = self._caught[1], None
            region.close()
        self._calls.pop()
        # The hook also runs as an exception passes, and that may be this rank's alone.
        raised = sys.exc_info()[1] is not self._handling
        try:
            if self._holders:
                with no_torch_function(), _torch.outside_modes():
                    self._end_sharded_call(module, raised)
            if not self._calls and self._runner.recorder is not None:
                self._runner.recorder.mark("turn")
        finally:
            if not self._calls:
                self._scope.close()
                self._pinned, self._handling = [], None

    def _end_sharded_call(self, module: nn.Module, raised: bool) -> None:
        fetcher, outermost = self._fetcher, not self._calls
        if raised and outermost:
            return fetcher.abandon_pass()
        if not raised and (name := self._names.get(module)) is not None:
            fetcher.end_module(name, self._holders.get(module, ()), self._starts.get(module))
        if outermost:
            with self._runner.paused():
                fetcher.end_forward()

    def _watch(self, below: bool) -> None:
        self._watching = True
        for param in self._runner.averaged if self.overlapping else ():
            if param.gateable and param.placement != "parameters":
                param.watched = True
                param.become(param.state)
        if below:
            self._scope.enter_context(gates.Watch(self._read_unseen))

    def _unwatch(self) -> set[Param]:
        """Returns those of which no use was seen."""
        never_seen = {param for param in self.params if param.watched} if self._watching else set()
        self._watching = False
        for param in never_seen:
            param.watched = False
            param.become(param.state)
        return never_seen

    # Backward.

    def _begin_backward(self) -> None:
        """At the first sign of one."""
        streams.refuse_capture("the backward pass of a parallelized model", NOT_IN_A_GRAPH)
        self._check_interrupted()
        runner = self._runner
        # As in DDP, it is the forward pass that decides whether its backward sends.
        now = bool(self._flags[attach.SYNC_FLAG])
        syncing = self._asked.get(True, self._asked.get(False, now))
        self._called = bool(self._asked)  # Whether the model itself was, since the last backward.
        self._asked.clear()
        with no_torch_function(), _torch.outside_modes(), torch.no_grad():
            self._never_seen = self._unwatch()
            self._pending.begin_backward()
            runner.await_forward(syncing)
            if syncing and (thawed := [p for p in runner.frozen if p.parameter.requires_grad]):
                self._unfreeze(thawed)
            for param in self.params:
                param.fired = 0
            self._versions = list(map(_torch.version, runner.tensors))
            self._hooked = set()
            if max(map(len, self._hooks.values()), default=0) > 1:
                self._hooked = {param for param, hooks in self._hooks.items() if len(hooks) > 1}
            self._in_backward, self._task_failed = True, False
            ending = functools.partial(Passes._after_task, self)
            # Only autograd holds it, so it dies with a backward that raises.
            self._ending = weakref.ref(ending, self._lose_task)
            _torch.call_after_backward(ending)
            runner.begin_backward(syncing)
        # Gradients are enabled under create_graph.
        if not self._hooked and not torch.is_grad_enabled() and runner.may_only_count:
            self.counting = runner.missing

    def accumulated(self, param: Param) -> None:
        if not self._in_backward or self._task_failed:
            self._begin_backward()
        param.fired += 1
        runner = self._runner
        if not param.trainable:  # Unfrozen, but this backward is under no_sync.
            return
        if self.has_streams:
            param.stream = streams.current(self._device)
        with no_torch_function():
            if torch.is_grad_enabled() and runner.syncing and param.parameter.grad.requires_grad:  # type: ignore[union-attr]
                runner.fail(
                    "backward(create_graph=True) is not supported: the average of "
                    f"{param.name!r} would have no graph. Use torch.autograd.grad."
                )
            if runner.recorder is not None:
                runner.recorder.mark("ready", param)
                param.unseen = param.unseen or param in self._never_seen
            if param.placement == "parameters" and param not in self._ever_used:
                self._read_unseen(param)
            runner.gradient_ready(param, param not in self._hooked)
            if not runner.may_only_count:
                self.counting = None

    @_torch.never_compiled
    def _lose_task(self, _: object) -> None:
        self._task_failed, self.counting = True, None

    @_torch.never_compiled
    def _after_task(self) -> None:
        if (outer := _torch.running_node()) is not None:
            # Only a reentrant checkpoint's inner backward has ended. Ask again from the outer one.
            ending = self._ending()
            assert ending is not None

            def once(*_: object) -> None:
                handle.remove()
                _torch.call_after_backward(again.pop())

            again = [ending]
            handle = outer.register_hook(once)
            return
        runner, self.counting = self._runner, None
        with no_torch_function(), _torch.outside_modes(), torch.no_grad():
            self._pinned = []
            if runner.syncing:
                if not self._called:
                    self._structure.check_gradients()
                self._check_unstepped()
                if runner.recorder is not None:
                    runner.recorder.mark("end")
                if self._buffers.never_synced:
                    self._notices.say(
                        "buffers are not kept in step: call model(...), not its forward"
                    )
            try:
                runner.end_backward(self._buffers.send_snapshot)
                if runner.syncing:
                    self._stepper.end_backward(self._hooked)
                    if runner.recorder is not None:
                        runner.recorder.mark("received")
            finally:
                self._in_backward = bool(runner.sent)
            if runner.syncing:
                self._observe()

    def _check_unstepped(self) -> None:
        """A hook that steps a parameter inside backward does so with this rank's gradient."""
        versions = list(map(_torch.version, self._runner.tensors))
        if versions == self._versions:
            return
        for param, old, new in zip(self._runner.averaged, self._versions, versions):
            zeroed = param.fired and param.parameter.grad is None
            if old != new and (param in self._hooked or zeroed):
                self._runner.fail(
                    f"a hook has stepped {param.name!r} inside backward, before its gradient was "
                    "averaged. Call optimizer.step() after backward instead."
                )

    def _check_interrupted(self) -> None:
        if self._in_backward and not _torch.in_backward():
            self._lose_task(None)
        if self._in_backward and self._task_failed and self._runner.sent:
            self._runner.fail(
                "an error ended the last backward after it had sent part of the gradients"
            )
        self.forget_failed()


@_torch.never_compiled
def _after_accumulation(alive: "weakref.ref[Passes]", index: int, _: torch.Tensor) -> None:
    """It runs for every parameter in every step, so where it can, it only counts."""
    if (passes := alive()) is None:
        return
    param = passes.params[index]
    missing, position = passes.counting, param.counted_in
    if missing is None or position < 0 or param.fired or missing[position] == 1:
        return passes.accumulated(param)
    missing[position] -= 1
    param.fired = 1
    if passes.has_streams:
        param.stream = streams.current(param.device)
