"""Follows forward passes, by hooks on the model and on the modules that may be called alone."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from ... import _torch
from ..._torch import no_torch_function
from ...errors import InputError
from .. import attach
from ..optim.notices import Notices
from ..optim.step import Stepper
from ..params import gates
from ..params.param import Param
from ..params.twins import parameters_of
from ..schedule.model_buffers import BufferSync
from .access import WeightAccess
from .autograd import AutogradHooks, BackwardListener
from .calls import CallStack
from .compiled import Regions
from .lookups import Lookups
from .no_sync import SyncFlag
from .structure import Structure
from .unseen import UnseenReads

_SCRIPTED = "the model is scripted, and such code reads parameters unseen"
_HOOKED = (
    "fusedcomm has to wait for weights outside the graph. With fullgraph=True, compile the model "
    "or its blocks, not code that calls the model, and parallelize what torch.compile returns."
)
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
_WATCHED_PASSES = 2  # `gates.Watch` is slow, so the later observed steps are timed without it.


class ModuleHooks:
    """Also makes the model's other hooks, and attaches and detaches them all."""

    def __init__(
        self,
        model: nn.Module,
        stepper: Stepper,
        buffers: BufferSync,
        notices: Notices,
        listener: BackwardListener,
    ) -> None:
        self._model, self._stepper, self._schedule = model, stepper, stepper.schedule
        self._buffers, self._notices = buffers, notices
        self._prefetcher = stepper.schedule.prefetcher
        self._calls, self._unseen = CallStack(), UnseenReads(self._schedule.queue.session)
        self._starts: dict[nn.Module, int] = {}  # Where in the trace each has first been called.
        # What the program sets on a wrapper from torch.compile goes to the module inside.
        self.sync = SyncFlag(vars(_torch.uncompiled(model)))
        self.autograd = AutogradHooks(
            stepper, self._calls, self.sync, self._unseen, self._check_ending, listener
        )
        self.access = WeightAccess(stepper, self.autograd, self._unseen)
        self._lookups = Lookups(self._schedule, self.autograd)
        self._reader = nn.Module()  # Stands for code that reads weights outside any module.

    def attach(self, is_local: Callable[[str], bool]) -> None:
        model, schedule, inner = self._model, self._schedule, _torch.uncompiled(self._model)
        self._structure = Structure(model, schedule.params, is_local, schedule.queue.session.refuse)
        zero_grad = functools.partial(self._stepper.zero_grad, None)
        for each in (inner, model):
            attach.to_model(each, self.sync.no_sync, zero_grad)
        if model is not inner:
            del vars(model)[attach.SYNC_FLAG]
        self._regions = Regions(model, self, self._calls, self.access, schedule)
        self._regions.find(self._structure.unscripted)
        self._names = {module: name for name, module in self._structure.modules}
        containers = {name for each, name in self._names.items() if isinstance(each, _CONTAINERS)}
        self._prefetcher.log.name_containers(containers)
        self.autograd.attach()
        self.hook_modules()

    def hook_modules(self) -> None:
        """Hook the root, and what the program may call alone for its sharded weights or buffers."""
        params = self._schedule.params
        sharded = {id(p.parameter): p for p in params if p.placement == "parameters"}
        self._holders = {
            module: own
            for module in self._model.modules()
            if (own := list(filter(None, map(sharded.get, map(id, parameters_of(module))))))
        }
        attach.unhook(self._model)
        self._regions.forget()
        self._lookups.attach(self._model)
        self.followed = dict.fromkeys([self._model, *self._holders, *self._buffers.members])
        for module in self.followed:
            attach.around_forward(module, self._hooked_call, self.end_call, module is self._model)

    def detach(self) -> None:
        self.autograd.forget_failed()
        self._regions.close()
        attach.detach(self._model)
        self._structure.close()
        self._lookups.detach()
        self.autograd.detach()

    def check_scripted(self) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) for module in self._holders):
            raise InputError('shard="parameters" does not support scripted modules')
        if any(isinstance(module, torch.jit.ScriptModule) for module in self._model.modules()):
            self._stepper.deferred.give_up_overlap(_SCRIPTED)

    def call_for(self, params: list[Param]) -> None:
        """Treat a use of these, outside any pass, as the call of a submodule that holds them."""
        self._holders[self._reader] = params
        self.access.after_use(functools.partial(self.end_call, self._reader))
        self.begin_call(self._reader, compiled=False)

    def begin_call(self, module: nn.Module, compiled: bool) -> None:
        calls = self._calls
        if calls.modules and calls.modules[0] is module:
            self.autograd.forget_failed(calling=1)
        if calls.modules:
            calls.push(module)
            self._begin_module(module)
        elif not _torch.in_backward():  # There, a checkpoint is recomputing it.
            self._begin_outermost(module, compiled)

    @torch.compiler.disable(reason=_HOOKED)  # type: ignore[untyped-decorator]
    def end_call(self, module: nn.Module, *_: object) -> None:
        calls = self._calls
        if not calls.modules or calls.modules[-1] is not module:
            return
        raised = calls.pop()  # That may be this rank's alone.
        try:
            if self._holders:
                with no_torch_function(), _torch.outside_modes():
                    self._end_sharded_call(module, raised)
            if not calls.modules and self._schedule.recorder.recording:
                self._schedule.recorder.mark("turn")
        finally:
            if not calls.modules:
                calls.end()
                self._prefetcher.unsharded.unpin()

    @torch.compiler.disable(reason=_HOOKED)  # type: ignore[untyped-decorator]
    def _hooked_call(self, module: nn.Module, compiling: bool) -> None:
        """A graph that is entered here has passed every `Entry` by. See Note [Regions]."""
        compiled = compiling or (module is self._model and _torch.has_compiled_forward(module))
        self.begin_call(module, compiled)
        if compiled and (region := self._calls.open_region()) is not None:
            region.enter_context(self._regions.opened(module, hooked=True))

    def _begin_outermost(self, module: nn.Module, compiled: bool) -> None:
        schedule, deferred, scope = self._schedule, self._stepper.deferred, self._calls.scope
        root, recorder, grad = module is self._model, schedule.recorder, torch.is_grad_enabled()
        if grad:
            self.autograd.check_interrupted()
        else:
            self.autograd.forget_failed()
        self._calls.push(module)
        if recorder.recording and not root and not grad:
            scope.enter_context(recorder.left_out())
        if not module.training:  # It may take paths that no observed pass was seen to.
            deferred.synchronize()
        with no_torch_function(), _torch.outside_modes():
            if root:
                self._begin_root()
            else:
                self._buffers.begin_pass(module, None, self.sync.now)
            if self._holders:
                own = schedule.sharded if root else self._holders.get(module, ())
                self._prefetcher.begin_forward(root, own)
                self._starts.clear()
                self._begin_module(module)
        # If all weights stay unsharded for backward, tokens would save only autocast's copies.
        if self._holders and (
            self._prefetcher.regathers
            or not root
            or torch.is_autocast_enabled(schedule.params[0].device.type)
        ):
            scope.enter_context(self.access.saving())
        if root and recorder.recording:
            if grad and (deferred.overlaps or self._holders):
                self._unseen.watch(schedule.averaged if deferred.overlaps else ())
                if len(recorder.steps) < _WATCHED_PASSES and not compiled:
                    scope.enter_context(gates.Watch(self._unseen.note_read))
            recorder.mark("forward")

    def _begin_root(self) -> None:
        model, syncing = self._model, self.sync.now
        if torch.is_grad_enabled():
            ddp = set(map(id, _torch.averaged_by_running_ddp()))
            if ddp and any(id(param.parameter) in ddp for param in self._schedule.averaged):
                raise InputError(
                    "a parallelized model was wrapped in DDP, which would average every gradient "
                    "again. Use one or the other; fc.release(model) undoes ours."
                )
            self._structure.check()
            self.sync.note_forward(model.training)
            if model.training and syncing:
                self._schedule.consistency.count_pass()
        self._regions.find(self._structure.unscripted)
        self._buffers.begin_pass(model, self._structure.modules, syncing)

    def _begin_module(self, module: nn.Module) -> None:
        prefetcher = self._prefetcher
        if (trace := prefetcher.log.trace) is not None:
            self._starts.setdefault(module, len(trace.layers))
        if prefetcher.negotiates and module in self._holders:
            with no_torch_function(), _torch.outside_modes():
                prefetcher.begin_module(self._holders[module])

    def _end_sharded_call(self, module: nn.Module, raised: bool) -> None:
        prefetcher, outermost = self._prefetcher, not self._calls.modules
        if raised and outermost:
            return prefetcher.abandon_pass()
        if not raised and (name := self._names.get(module)) is not None:
            prefetcher.end_module(name, self._holders.get(module, ()), self._starts.get(module))
        if outermost:
            with self._schedule.recorder.paused():
                prefetcher.end_forward()

    def _check_ending(self, called: bool) -> None:
        """A backward is about to send its last gradients. The root's hooks ran only if `called`."""
        if not called:
            self._structure.check_gradients()
        if self._buffers.never_synced:
            self._notices.say("buffers are not kept in step: call model(...), not its forward")
