"""Every private name of torch that the package relies on.

torch may change these in any release. `tests/test_torch_contract.py` holds each to what is said
here, and finds any that is used elsewhere.
"""

import contextlib
import functools
import inspect
import itertools
import math
import sys
import traceback
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import _utils, _weights_only_unpickler, nn
from torch.distributed import _composable_state
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, placement_types
from torch.optim import optimizer as _optimizer
from torch.utils import _foreach_utils, _python_dispatch

Tensor = torch.Tensor
_NOTHING = contextlib.nullcontext()
_Function = TypeVar("_Function", bound=Callable[..., Any])
_TOTAL_NORM = inspect.unwrap(torch.nn.utils.get_total_norm).__code__
_CLIP_WITH_NORM = inspect.unwrap(torch.nn.utils.clip_grads_with_norm_).__code__
_CLIP = inspect.unwrap(torch.nn.utils.clip_grad_norm_).__code__

# Tensors.

version: Callable[[Tensor], int] = attrgetter("_version")
"""Counts the writes in place to a tensor and its views, but for those through `.data`."""
identity: Callable[[Tensor], int] = attrgetter("_cdata")
"""Changes when `swap_tensors` gives a tensor another body, and with it other hooks."""
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
PASSIVE_PROPERTIES = "_version _cdata _backward_hooks _post_accumulate_grad_hooks"

flatten_dense: Callable[..., Tensor] = _utils._flatten_dense_tensors
unflatten_dense: Callable[..., tuple[Tensor, ...]] = _utils._unflatten_dense_tensors
chunk_cat = torch._chunk_cat
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul = torch._foreach_mul
foreach_zero_ = torch._foreach_zero_
foreach_norm = torch._foreach_norm
FOREACH_EDITS: dict[str, Callable[..., object]] = {
    "mul": torch._foreach_mul_,
    "div": torch._foreach_div_,
    "clamp_min": torch._foreach_clamp_min_,
    "clamp_max": torch._foreach_clamp_max_,
    "zero": torch._foreach_zero_,
}
unscale_ = torch._amp_foreach_non_finite_check_and_unscale_
"""GradScaler's pass over the gradients. Its second argument is the flag that it raises."""


swap_contents: Callable[[Tensor, Tensor], None] = torch._C._swap_tensor_impl
"""Unlike `torch.utils.swap_tensors`, it allows weak references, which an LSTM keeps."""


class Unchanged:
    """Recognizes one tensor, as it is now, without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = weakref.ref(tensor), tensor._version

    def holds_for(self, tensor: Tensor, writes: int = 0) -> bool:
        """Whether this is that tensor, and has had just so many writes since."""
        return self._tensor() is tensor and tensor._version == self._version + writes


def has_alias(tensor: Tensor, known: int = 0) -> bool:
    """Whether another tensor has its memory, besides that many."""
    # The two that are always there: the tensor, and the storage object made to ask.
    storage = tensor.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2 + known)


without_memory: Callable[..., Any] = Tensor._make_wrapper_subclass
"""Makes an instance of a subclass whose `__torch_dispatch__` gets every operator."""


def in_total_norm() -> Sequence[Tensor]:
    """The tensors of torch's `get_total_norm`, if that is what has called us."""
    return _variable_of(_TOTAL_NORM, "tensors")


def in_clipping() -> Sequence[Tensor]:
    """Likewise the gradients of `clip_grads_with_norm_`,"""
    return _variable_of(_CLIP_WITH_NORM, "grads")


def clipped_parameters() -> Sequence[Tensor]:
    """and the parameters of `clip_grad_norm_`, which calls both."""
    return _variable_of(_CLIP, "parameters")


def clips_to_infinity() -> bool:
    """Whether `clip_grad_norm_` has called us, and only to measure."""
    limit: object = _variable_of(_CLIP, "max_norm")
    return isinstance(limit, float) and limit == math.inf


def _variable_of(code: types.CodeType, name: str) -> Sequence[Tensor]:
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), 16):
        if frame.f_code is code:
            return frame.f_locals[name]  # type: ignore[no-any-return]
    return ()


def forbid_reads(tensor: Tensor, message: str) -> None:
    """Free its memory. From now on, whatever asks for that raises a RuntimeError.

    Before torch 2.14, a build without CUDA cannot do that. There it reads as NaN, or as zero if it
    is of integers.
    """
    if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(tensor.untyped_storage()._cdata, message)
    else:
        tensor.fill_(torch.nan if tensor.is_floating_point() or tensor.is_complex() else 0)


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's test that as many others have these types, dtypes, shapes and strides."""
    sizes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(tensor.stride()) for tensor in tensors]
    try:
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
    except (AttributeError, TypeError):  # A torch without it is only slower.
        return lambda *others: False
    return guards.check


# DTensors.

local_tensor: Callable[[Any], Tensor] = attrgetter("_local_tensor")
"""Unlike `to_local()`, no view, and unknown to autograd."""
spec: Callable[[Any], Any] = attrgetter("_spec")
"""Its mesh, placements, shape and strides."""


def is_shard(placement: object) -> bool:
    """FSDP2 and fused projections cut some tensors in strides."""
    return isinstance(placement, (placement_types.Shard, placement_types._StridedShard))


def around(local: Tensor, spec: Any) -> Tensor:
    """A DTensor of this very tensor, on whichever device, and with no gradient."""
    return DTensor(local, spec, requires_grad=False)


def settled(tensor: Tensor) -> Tensor:
    """A plain copy of a collective's pending result, whose gradient a compiled graph may drop."""
    return tensor.clone() if type(tensor) is AsyncCollectiveTensor else tensor


def set_local_tensor(tensor: Any, local: Tensor | None) -> None:
    vars(DTensor)["_local_tensor"].__set__(tensor, local)


class Indirect(DTensor):
    """A DTensor that has no local tensor, but is asked for one. A DTensor may take this class."""

    __slots__ = ()

    @property
    def _local_tensor(self) -> Tensor:  # type: ignore[override]
        return self.fetch()

    def fetch(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def like(cls, other: DTensor, dtype: torch.dtype) -> Any:
        with no_torch_function():
            made = without_memory(
                cls, other.shape, other.stride(), dtype=dtype, device=other.device
            )
        made._spec = other._spec
        return made


CONVERT = "_apply"
"""The method of a module through which `to`, `half` and the like convert its tensors."""


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 manages it."""
    return hasattr(type(module), "_get_fsdp_state")


def strip_fsdp(module: nn.Module) -> None:
    """Take off what `fully_shard` has put on this one module, but for its parameters."""
    hooked = (
        module._forward_pre_hooks, module._forward_hooks, module._state_dict_pre_hooks,
        module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks,
    )  # fmt: skip
    for hooks in hooked:
        for key, hook in list(hooks.items()):
            function = getattr(hook, "func", getattr(hook, "hook", hook))
            if str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp"):
                del hooks[key]
    for name in [name for name in vars(module) if "_fsdp_" in name or "_composable_" in name]:
        del vars(module)[name]
    if is_fully_sharded(module):
        _composable_state._module_state_mapping.pop(module, None)
        module.__class__ = type(module).__mro__[2]


# Dispatch.

no_torch_function = torch._C.DisableTorchFunctionSubclass
"""A context in which no subclass's `__torch_function__` is called."""
outside_transforms = torch._C._DisableFuncTorch
without_version_counts = torch._C._AutoDispatchBelowADInplaceOrView
in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
DispatchMode = _python_dispatch.TorchDispatchMode
count_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def outside_modes() -> AbstractContextManager[object]:
    """Hide a block from the program's dispatch modes, which may count or cache operators."""
    return _python_dispatch._disable_current_modes() if count_modes() else _NOTHING


def without_mode(kind: type) -> AbstractContextManager[object]:
    """Hide a block from the innermost dispatch mode, if that is of this kind."""
    ours = isinstance(_python_dispatch._get_current_dispatch_mode(), kind)
    return _python_dispatch._pop_mode_temporarily() if ours else _NOTHING


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


# Autograd.

accumulation_hooks: Callable[[Tensor], dict[Any, Any] | None] = attrgetter(
    "_post_accumulate_grad_hooks"
)
gradient_hooks: Callable[[Tensor], dict[Any, Any]] = attrgetter("_backward_hooks")
"""Both dicts are live: autograd calls what they hold at the time, in the order it was put in."""
running_node: Callable[[], Any] = torch._C._current_autograd_node


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def will_accumulate(parameter: Tensor) -> bool:
    """Whether the innermost running backward adds to the gradient of this leaf, which needs one."""
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError as error:
        if "autograd.grad()" not in str(error):
            raise
        return False  # That call returns the gradient instead.


def backward_id() -> int:
    """Tells the innermost running backward from all others."""
    return int(torch._C._current_graph_task_id())


def node_before(parameter: Tensor, output: Tensor, most: int) -> Any:
    """The node that hands this leaf a gradient, if it is among the `most` nearest to `output`."""
    nodes = [output.grad_fn]
    for node in itertools.islice(nodes, most):
        for following, _ in node.next_functions if node is not None else ():
            if getattr(following, "variable", None) is parameter:
                return node
            nodes.append(following)
    return None


def looked_up(node: Any) -> Tensor | None:
    """The ids, if this is the node of an embedding or a bag. It must have saved them unhooked."""
    is_lookup = node.name() in ("EmbeddingBackward0", "EmbeddingBagBackward0")
    return node._saved_indices if is_lookup else None


def call_after_backward(callback: Callable[[], None]) -> None:
    """When the innermost running backward ends well, on the stream that it was called on."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The innermost pair, which is the only one that autograd calls."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None


def internal_saved_tensor_hooks(
    pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
) -> torch.autograd.graph.saved_tensors_hooks:
    """Hooks that a selective checkpoint looks past, to any around them. Enter them at once.

    Newer releases refuse such a checkpoint under hooks that they take for the program's own.
    """
    vars(pack).update(_checkpoint_internal=True, _user_hooks=saved_tensor_hooks())
    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


# Modules.

own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_modules: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")


def remove_forward_hooks(module: nn.Module, kind: type) -> None:
    """Those that are instances of `kind`."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


class PlacedHook(NamedTuple):
    owner: int  # The id of its module.
    hooks: "OrderedDict[int, Any]"
    key: int
    before: bool


def forward_hooks(model: nn.Module, kind: type) -> list[PlacedHook]:
    """Those that are instances of `kind`, in all its modules."""
    return [
        PlacedHook(id(module), hooks, key, hooks is module._forward_pre_hooks)  # type: ignore[arg-type]
        for module in model.modules()
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in hooks.items()
        if isinstance(hook, kind)
    ]


@contextlib.contextmanager
def without_hooks(placed: Sequence[PlacedHook]) -> Iterator[None]:
    """They come back outermost: before all other pre-hooks, and after all other hooks."""
    taken = [(each, each.hooks.pop(each.key)) for each in placed if each.key in each.hooks]
    try:
        yield
    finally:
        for (_, hooks, key, before), hook in taken:
            hooks[key] = hook
            hooks.move_to_end(key, last=not before)


def calls_under_way(module: nn.Module) -> int:
    """On this thread's stack. Ctrl-C ends a call without running even an `always_call` hook."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    calls = (frame for frame in frames if frame.f_code is nn.Module._call_impl.__code__)
    return sum(frame.f_locals["self"] is module for frame in calls)


def private_reset(module: nn.Module) -> object:
    """Attention and transformer modules have their `reset_parameters` under another name."""
    return getattr(module, "_reset_parameters", None)


def module_versions(state: dict[str, Any]) -> dict[str, Any]:
    """What a module's state dict carries beside its entries, for loading older layouts."""
    return dict(getattr(state, "_metadata", {}))


def with_module_versions(entries: dict[str, Any], versions: dict[str, Any]) -> dict[str, Any]:
    state = OrderedDict(entries)
    vars(state)["_metadata"] = versions
    return state


def ignored_by_ddp(model: nn.Module) -> Sequence[str]:
    return list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def averaged_by_running_ddp() -> Sequence[Tensor]:
    """The parameters of the DDP module whose forward pass is under way, if any is."""
    ddp = nn.parallel.DistributedDataParallel._active_ddp_module
    return () if ddp is None else ddp._module_parameters


# torch.compile.

diverted_call: Callable[[nn.Module], Callable[..., Any] | None] = attrgetter("_compiled_call_impl")
"""What `Module.compile` has put in place of the call. Dynamo, copies and pickles ignore it."""
plain_call: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_call_impl")
"""Its hooks and its `forward`."""


def divert_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = call


def ways_of_calling(modules: Sequence[nn.Module]) -> list[object]:
    """Changes when one of them is compiled, be it by `Module.compile` or by a new `forward`."""
    own = list(map(vars, modules))
    return [each.get(name) for name in ("_compiled_call_impl", "forward") for each in own]


def is_wrapper(module: nn.Module) -> bool:
    """Whether `torch.compile(module)` has made it. It registers that module as it is made."""
    return isinstance(module, torch._dynamo.OptimizedModule)


WRAPPED_AS = frozenset(("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"))
"""Under these names torch.compile, checkpoint_wrapper and FSDP hold the module that they wrap."""


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else the one given."""
    return model._orig_mod if is_wrapper(model) else model  # type: ignore[return-value]


def has_compiled_forward(module: nn.Module) -> bool:
    return is_wrapper(module) or hasattr(getattr(module, "forward", None), "get_compiler_config")


@contextlib.contextmanager
def splitting_graphs(
    piece_bytes: int, compiling: Callable[[], None], wrap: Callable[[Any], Any]
) -> Iterator[None]:
    """Graphs compiled in it are cut, each piece with parameters of that size or of 1 MiB.

    Dynamo does so only while a DDP module runs, and asks no more of that than its bucket size. It
    calls `compiling` before it looks at a frame, and keeps what `wrap` makes of each piece.
    """
    from torch._dynamo.backends import distributed

    def splitter(bucket_bytes_cap: int, backend_compile_fn: Any) -> Any:
        @functools.wraps(backend_compile_fn, updated=())
        def backend(*args: Any, **kwargs: Any) -> Any:
            return wrap(backend_compile_fn(*args, **kwargs))

        compiling()
        return own(bucket_bytes_cap, backend)

    ddp: Any = nn.parallel.DistributedDataParallel
    cap = max(piece_bytes, dist._DEFAULT_FIRST_BUCKET_BYTES)
    before, own = ddp._active_ddp_module, distributed.DDPOptimizer
    if before is None:
        ddp._active_ddp_module = types.SimpleNamespace(bucket_bytes_cap=cap, _module_parameters=())
        vars(distributed)["DDPOptimizer"] = splitter
    try:
        yield
    finally:
        ddp._active_ddp_module, vars(distributed)["DDPOptimizer"] = before, own


def never_compiled(function: _Function) -> _Function:
    """For a hook that compiled code may set off. Unlike `torch.compiler.disable`, it is free."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def keep_out_of_graphs(kind: type[Tensor]) -> None:
    """Dynamo then never looks into such a tensor, and leaves each use of one to eager code."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)


def own_backend(name: str) -> Callable[..., Any]:
    """That backend, but what it compiles is shared with no other use of torch.compile."""
    torch._dynamo.config.recompile_limit += 8  # Its graphs count against a limit that all share.
    backend = torch._dynamo.lookup_backend(name)
    return lambda graph, inputs: backend(graph, inputs)


def replays_graphs(device: torch.device) -> bool:
    """Whether compiled code runs as CUDA graphs there, as with mode="reduce-overhead".

    What such a graph returns is freed when the next step's first one runs, whoever holds it.
    """
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if device.type == "cuda" else None
    return trees is not None and trees.get_manager(device.index, False) is not None


def seconds_compiling() -> float:
    """In this process so far, on forward and backward graphs."""
    spent = torch._dynamo.utils.cumulative_time_spent_ns
    return (spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) / 1e9


# Serialization.


def safe_globals() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` may look up, with what the program has added."""
    own = _weights_only_unpickler
    return {**own._get_allowed_globals(), **own._get_user_allowed_globals()}


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """Tensors reduce to typed storages, whose public methods all warn."""
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def check_rebuilt() -> None:
    """torch holds on to each sparse tensor that it rebuilds, until this is called."""
    _utils._validate_loaded_sparse_tensors()


# Optimizers.


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_global_step_hooks() -> bool:
    return bool(_optimizer._global_optimizer_pre_hooks or _optimizer._global_optimizer_post_hooks)


def allow_foreach(kind: type[Tensor]) -> None:
    """Optimizers and clipping take their foreach path only for types they have been told of."""
    _foreach_utils._foreach_supported_types.append(kind)
    _optimizer._foreach_supported_types.append(kind)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """An LR scheduler warns if it has seen no step."""
    vars(optimizer)["_opt_called"] = True


def keep_scheduler_mark(step: object, replacement: object) -> None:
    """An LR scheduler also warns if the `step` that it wrapped is gone."""
    if hasattr(step, "_wrapped_by_lr_sched"):
        vars(replacement)["_wrapped_by_lr_sched"] = True


def asked_by_torch_state_dict() -> bool:
    """Whether our caller was called by torch's `get_state_dict` or `set_state_dict`.

    Both begin by asking whether an optimizer's state is empty.
    """
    return bool(sys._getframe(2).f_globals["__name__"] == "torch.distributed.checkpoint.state_dict")


def zeroing_caller() -> bool | None:
    """If the `zero_grad` of an optimizer or module is asking for a gradient, its `set_to_none`."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), _GATE_FRAMES):
        if frame.f_code in _ZEROING:
            return bool(frame.f_locals["set_to_none"])
    return None


_ZEROING = {inspect.unwrap(each.zero_grad).__code__ for each in (nn.Module, torch.optim.Optimizer)}
_GATE_FRAMES = 8  # Between a read of `.grad` and the code that answers it.


# CUDA. A build of torch without it lacks some of these names.


def exchange_device(index: int) -> int:
    """Make that GPU current, and return the one that was."""
    return int(torch.cuda._exchange_device(index))


def restore_device(index: int) -> None:
    """Make it current again, without opening a context on it."""
    torch.cuda._maybe_exchange_device(index)


def raw_stream(index: int) -> int:
    """The driver's handle of that GPU's current stream."""
    return int(torch._C._cuda_getCurrentRawStream(index))


def has_context(index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(index))


def hold_stream(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# Process groups.


def process_groups() -> "list[dist.ProcessGroup]":
    """Those that torch.distributed has made, and not yet destroyed."""
    return list(dist.distributed_c10d._world.pg_map)


def subgroup(
    parent: "dist.ProcessGroup",
    ranks: Sequence[int],
    store: Any,
    device: torch.device,
    timeout: timedelta,
) -> "dist.ProcessGroup":
    """A connected NCCL group of some of the parent's ranks, with the parent's options.

    Only its members make it, and torch.distributed does not know of it. `new_group` and
    `split_group` would advance a count that all ranks of the job must share. A group that is split
    from a ProcessGroupNCCL2 also shares its lock, so that the two cannot be aborted at once.
    """
    theirs, options = _gpu_backend(parent).options, dist.ProcessGroupNCCL.Options()
    for name in "config", "is_high_priority_stream", "encryption_psk":
        if hasattr(theirs, name):
            setattr(options, name, getattr(theirs, name))
    options._timeout = timeout
    place = store, ranks.index(parent.rank()), len(ranks)
    if torch.__version__ >= "2.15":  # Without a device, it would take the GPU of its own rank.
        backend: Any = dist.distributed_c10d.ProcessGroupNCCL2(*place, options, device)
    else:
        backend = dist.ProcessGroupNCCL(*place, options)
    backend.eager_connect_single_device(device)
    group, kind = dist.ProcessGroup(*place), dist.ProcessGroup.BackendType.NCCL
    group._set_default_backend(kind)
    group._register_backend(device, kind, backend)
    return group


def abort_groups() -> None:
    """Take every group down without waiting for a peer."""
    dist.distributed_c10d._abort_process_group()


def coalescing() -> Any:
    """Collectives in its block are launched together, and it yields what to wait for."""
    return dist._coalescing_manager(async_ops=True)


def has_communicator(group: "dist.ProcessGroup") -> bool:
    backend = _gpu_backend(group)  # ProcessGroupNCCL2 can be split just if it has connected.
    return bool(getattr(backend, "_is_initialized", lambda: backend.supports_splitting)())


def count_gpu_collectives(group: "dist.ProcessGroup") -> int:
    """Those launched on it so far, by any caller."""
    return int(_gpu_backend(group)._get_sequence_number_for_group())


def timeout_of(group: "dist.ProcessGroup", device: torch.device) -> timedelta:
    """Of its backend for that type of device."""
    return group._get_backend(device).options._timeout


def set_gpu_timeout(group: "dist.ProcessGroup", timeout: timedelta) -> None:
    """The group's own `set_timeout` would change that of gloo too."""
    _gpu_backend(group).set_timeout(timeout)


def _gpu_backend(group: "dist.ProcessGroup") -> Any:
    return group._get_backend(torch.device("cuda"))


@contextlib.contextmanager
def neutral(device: torch.device) -> Iterator[None]:
    """Outside all of the program's modes, for work that may be set off from within any."""
    with (
        no_torch_function(),
        outside_modes(),
        outside_transforms(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield
