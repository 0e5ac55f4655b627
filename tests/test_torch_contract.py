"""Each private name of torch does what `fusedcomm/_torch.py` says, and none is used elsewhere."""

import ast
import copy
import re
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusedcomm as fc
from fusedcomm import _torch
from fusedcomm.transport.backends import claims
from fusedcomm.transport.backends.nccl import NcclBackend
from fusedcomm.transport.collective import Collective
from tests.support import ranks
from tests.support.gpus import on_gpus
from tests.training import compiling

SOURCE = ranks.ROOT / "fusedcomm" / "_torch.py"
# What its models declare to their base class. tests/integrations/ holds us to them.
OF_TRANSFORMERS = {"_init_weights", "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"}
OF_TRANSFORMERS |= {"_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save", "_mesh_manager"}
OF_PYTHON = {"_replace", "_asdict", "_fields", "_make", "_SubParsersAction"}
OF_PYTHON |= {"_current_exceptions", "_current_frames", "_exit"}  # Of sys and os.


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_file_has_a_private_name_that_is_not_ours():
    files = {*SOURCE.parent.rglob("*.py"), *(ranks.ROOT / "kernels").glob("*.py")} - {SOURCE}
    nodes = [(file, node) for file in files for node in ast.walk(ast.parse(file.read_text()))]
    ours = (
        OF_PYTHON | OF_TRANSFORMERS | {n.name for _, n in nodes if isinstance(n, ast.FunctionDef)}
    )
    for _, node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            ours.add(node.attr)
    strays = []
    for file, node in nodes:
        if isinstance(node, ast.Attribute) and _is_private(node.attr) and node.attr not in ours:
            strays.append(f"{file.name}:{node.lineno} {node.attr}")
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            names = [*node.module.split("."), *(each.name for each in node.names)]
            strays += [f"{file.name}:{node.lineno} {name}" for name in names if _is_private(name)]
    assert not strays


def test_a_neutral_context_is_outside_the_program_s_modes():
    with torch.inference_mode(), torch.autocast("cpu"), _torch.neutral(torch.device("cpu")):
        product = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
    assert product.dtype == torch.float32 and not product.is_inference()
    assert not product.requires_grad


def test_every_name_there_is_tested_here():
    names = re.findall(r"^(?:def )?([a-zA-Z]\w*)(?:\(|:| =|,)", SOURCE.read_text(), re.MULTILINE)
    with open(__file__) as file:
        tested = set(re.findall(r"_torch\.(\w+)", file.read()))
    assert {name for name in names if hasattr(_torch, name)} - tested == {"Tensor"}


def test_versions_bodies_and_aliases():
    tensor = torch.ones(4)
    assert not _torch.has_alias(tensor) and _torch.base(tensor) is None
    view = tensor[1:]
    assert _torch.has_alias(tensor) and _torch.base(view) is tensor
    view.add_(1), tensor.data.add_(1)
    with _torch.without_version_counts():
        tensor.add_(1)
    assert _torch.version(tensor) == 1
    del view
    body = _torch.identity(tensor)
    tensor.data = torch.ones(2)
    assert _torch.identity(tensor) == body
    torch.utils.swap_tensors(tensor, torch.ones(3))
    assert _torch.identity(tensor) != body
    assert all(hasattr(tensor, name) for name in _torch.PASSIVE_PROPERTIES.split())


def test_a_forbidden_tensor_has_views_but_no_values():
    _torch.forbid_reads(tensor := torch.zeros(()), "not now")
    view = tensor.expand(2, 3).t().detach()
    if torch.__version__ < "2.14" and not torch.backends.cuda.is_built():
        assert view.isnan().all()
        return
    for read in (view.sum, view.clone, view.zero_, view.data_ptr):
        with pytest.raises(RuntimeError, match="not now"):
            read()


def test_operators_on_lists():
    tensors = [torch.ones(2, 2), torch.ones(3)]
    _torch.foreach_add_(tensors, tensors)
    flat = _torch.flatten_dense(tensors)
    assert flat.tolist() == [2] * 7
    _torch.FOREACH_EDITS["mul"](tensors, torch.tensor(0.5))
    assert _torch.foreach_mul(tensors, 3.0)[1].tolist() == [3] * 3 and tensors[1].eq(1).all()
    _torch.foreach_zero_(tensors)
    assert not tensors[1].any()
    _torch.foreach_copy_(tensors, _torch.unflatten_dense(flat, tensors))
    assert _torch.chunk_cat([tensors[1]], 0, 2).tolist() == [[2, 2], [2, 0]]
    _torch.unscale_([tensors[1].fill_(torch.inf)], found := torch.zeros(1), torch.ones(1))
    assert found == 1
    assert _torch.foreach_norm([torch.tensor([3.0, -4.0])], 1)[0] == 7
    for name, edit in _torch.FOREACH_EDITS.items():
        numbers, tensor = () if name == "zero" else (2,), torch.arange(5.0)
        edit([tensor], *numbers)
        assert tensor.equal(getattr(torch.arange(5.0), f"{name}_")(*numbers)), name


def test_a_tensor_without_memory_and_the_norm_that_it_is_part_of():
    summed = []

    class Empty(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            summed.append(len(_torch.in_total_norm()))
            return torch.tensor(3.0)

    empty = _torch.without_memory(Empty, (1 << 40,), (1,), dtype=torch.float32, device="cpu")
    assert empty.sum() == 3
    assert nn.utils.get_total_norm([empty, torch.tensor([4.0])]) == 5
    assert summed == [0, 2]


def test_what_torch_s_clipping_is_working_on():
    seen = []

    class Telling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func in (torch.linalg.vector_norm, torch.Tensor.mul_):
                seen.append((len(_torch.clipped_parameters()), len(_torch.in_clipping())))
                measuring.append(_torch.clips_to_infinity())
            with _torch.no_torch_function():
                return func(*args, **(kwargs or {}))

    measuring = []
    used, unused = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    used.grad = torch.ones(2).as_subclass(Telling)
    nn.utils.clip_grad_norm_(iter([used, unused]), 1.0)
    used.grad.mul_(2)
    assert seen == [(2, 0), (2, 1), (0, 0)]
    nn.utils.clip_grad_norm_(used, torch.inf)
    assert measuring == [False, False, False, True, True]


def test_the_guard_tells_tensors_apart():
    matches = _torch.tensor_guard([torch.ones(2, 3)])
    others = torch.ones(3, 2), torch.ones(3, 2).t(), torch.ones(2, 3).double()
    assert matches(torch.zeros(2, 3)) and not any(map(matches, others))


def test_modes_subclasses_and_transforms():
    seen = []

    class Counting(_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    refusing = torch.ones(1).as_subclass(Refusing)
    with Counting():
        assert _torch.count_modes() == 1
        with _torch.outside_modes(), _torch.no_torch_function():
            refusing.add(1)
        assert not seen
        torch.ones(1)
    assert seen and not _torch.count_modes()

    def inside(x):
        assert _torch.in_transform()
        with _torch.outside_transforms():
            assert not torch._C._functorch.is_gradtrackingtensor(torch.ones(1) + 1)
        return x

    torch.func.grad(inside)(torch.tensor(1.0))
    assert not (_torch.in_transform() or _torch.in_forward_ad() or _torch.is_profiling())
    with torch.autograd.forward_ad.dual_level(), torch.profiler.profile():
        assert _torch.in_forward_ad() and _torch.is_profiling()


def test_hooks_and_the_end_of_backward():
    weight, events = nn.Parameter(torch.ones(1)), []

    def accumulated(_):
        events.append(_torch.in_backward())
        _torch.call_after_backward(lambda: events.append(_torch.running_node() is None))

    weight.register_hook(print).remove()
    weight.register_post_accumulate_grad_hook(accumulated)
    _torch.gradient_hooks(weight)["own"] = lambda _: events.append("before")
    _torch.accumulation_hooks(weight)["own"] = lambda _: events.append("after")
    weight.sum().backward()
    assert events == ["before", True, "after", True] and not _torch.in_backward()
    checkpoint(weight.mul, torch.ones(1, requires_grad=True), use_reentrant=True).backward()
    assert events[-1] is False
    assert not _torch.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert _torch.has_saved_tensor_hooks()


def test_a_selective_checkpoint_looks_past_internal_hooks(recwarn):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.exp.default])

    weight = torch.zeros(1, requires_grad=True)
    with _torch.internal_saved_tensor_hooks(lambda each: each.detach(), lambda each: each):
        checkpoint(torch.exp, weight, use_reentrant=False, context_fn=contexts).backward()
    assert weight.grad == 1 and not [each for each in recwarn if "hooks" in str(each.message)]


def test_autograd_tells_which_gradients_it_will_compute():
    used, idle, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    loss = used.exp()
    loss.register_hook(lambda _: seen.extend(map(_torch.will_accumulate, (used, idle))))
    loss.backward()
    assert seen == [True, False]


def test_modules():
    model, depths = nn.Sequential(norm := nn.BatchNorm1d(2)), []
    assert _torch.own_modules(model) == {"0": norm}
    assert _torch.own_parameters(norm)["bias"] is norm.bias
    assert _torch.own_buffers(norm)["running_var"] is norm.running_var

    class Hook:
        def __call__(self, *_):
            depths.append(_torch.calls_under_way(model))

    norm.register_forward_pre_hook(Hook()), norm.register_forward_hook(Hook(), always_call=True)
    model(torch.randn(3, 2)), norm(torch.randn(3, 2))
    _torch.remove_forward_hooks(norm, Hook)
    model(torch.randn(3, 2))
    assert depths == [1, 1, 0, 0]

    versions = _torch.module_versions(model.state_dict())
    assert versions["0"] == {"version": 2}
    with pytest.raises(RuntimeError, match="num_batches_tracked"):  # Version 1 may lack it.
        norm.load_state_dict(_torch.with_module_versions({}, {"": versions["0"]}))
    assert callable(_torch.private_reset(nn.MultiheadAttention(2, 1)))

    assert _torch.uncompiled(torch.compile(model)) is model


def test_hooks_and_modes_can_be_set_aside():
    class Hook(str):
        def __call__(self, *_):
            calls.append(self)

    model, calls = nn.Sequential(layer := nn.Identity()), []
    for register in (layer.register_forward_pre_hook, layer.register_forward_hook):
        register(lambda *_: calls.append("theirs")), register(Hook("ours"))
    assert [each.owner for each in _torch.forward_hooks(model, Hook)] == [id(layer)] * 2
    with _torch.without_hooks(_torch.forward_hooks(model, Hook)):
        model(0)
    model(0)
    assert calls == ["theirs", "theirs", "ours", "theirs", "theirs", "ours"]

    class Mode(_torch.DispatchMode):
        pass

    with Mode():
        with _torch.without_mode(Mode):
            assert not _torch.count_modes()
        with _torch.without_mode(Hook):
            assert _torch.count_modes() == 1
    assert _torch.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(str, repr):
        assert _torch.saved_tensor_hooks() == (str, repr)


def test_the_ways_to_compile_a_module():
    model, made = nn.Sequential(layer := nn.Linear(1, 1)), []
    with nn.modules.module.register_module_module_registration_hook(
        lambda parent, _, child: made.append((_torch.is_wrapper(parent), child))
    ):
        wrapper = torch.compile(model, backend="eager")
    assert made == [(True, model)] and _torch.has_compiled_forward(wrapper)

    ways = [_torch.ways_of_calling([layer])]
    assert _torch.diverted_call(layer) is None and not _torch.has_compiled_forward(layer)
    layer.compile(backend="eager")
    ways.append(_torch.ways_of_calling([layer]))
    layer.forward = torch.compile(layer.forward, backend="eager")
    assert _torch.diverted_call(layer) is not None and _torch.has_compiled_forward(layer)
    assert ways[0] != ways[1] != _torch.ways_of_calling([layer])

    del layer.forward
    _torch.divert_call(layer, lambda _: "diverted")
    assert model(x := torch.ones(1)) == "diverted"
    assert wrapper(x) == _torch.plain_call(layer)(x) == copy.deepcopy(layer)(x)


def test_a_backend_of_one_s_own():
    def double(x):
        return 2 * x

    backends, before = [_torch.own_backend("eager") for _ in range(10)], compiling.graphs()
    for backend in backends * 2:
        torch.compile(double, backend=backend)(torch.ones(1))
    assert compiling.graphs() == before + 10


def test_what_dynamo_compiles():
    class Opaque(nn.Parameter):
        @classmethod
        @torch.compiler.disable
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            uses.append(func)
            return torch.ones(1)

    @_torch.never_compiled
    def hook(_):
        uses.append((lambda: torch.ones(1).is_cpu and torch.compiler.is_compiling())())

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    graphs, uses, began = [], [], _torch.seconds_compiling()
    layers = [nn.Linear(512, 512) for _ in range(3)]
    wrapped, compiling = [], []
    with _torch.splitting_graphs(
        1, lambda: compiling.append(len(graphs)), lambda f: wrapped.append(f) or f
    ):
        assert not _torch.averaged_by_running_ddp()
        torch.compile(lambda x: layers[2](layers[1](layers[0](x))), backend=backend)(
            torch.ones(512)
        )
    assert (
        len(graphs) == len(wrapped) == 3
        and compiling[0] == 0
        and _torch.seconds_compiling() > began
    )

    (leaf := torch.ones((), requires_grad=True)).register_hook(hook)
    torch.compile(lambda: (leaf * 2).backward(), backend="eager")()
    _torch.keep_out_of_graphs(Opaque)
    torch.compile(lambda x, y: torch.mul(x + 1, y), backend="eager")(leaf, Opaque(torch.ones(1)))
    assert uses == [False, torch.mul]


@pytest.mark.filterwarnings("error", "ignore:Sparse invariant checks")  # torch 2.11 says that.
def test_what_loading_may_call():
    assert timedelta not in _torch.safe_globals().values()
    with torch.serialization.safe_globals([timedelta]):
        assert _torch.safe_globals()["datetime.timedelta"] is timedelta

    rebuild, (storage, *rest) = torch.arange(3).__reduce_ex__(2)
    assert rebuild in _torch.safe_globals().values()
    again = _torch.typed(_torch.untyped(storage), storage.dtype)
    assert rebuild(again, *rest).tolist() == [0, 1, 2]

    rebuild, arguments = torch.eye(2).to_sparse().__reduce_ex__(2)
    sparse = weakref.ref(rebuild(*arguments))
    _torch.check_rebuilt()
    assert sparse() is None


def test_optimizers():
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    assert not (_torch.has_step_hooks(optimizer) or _torch.has_global_step_hooks())
    with (
        optimizer.register_step_post_hook(print),
        optimizers.register_optimizer_step_pre_hook(print),
    ):
        assert _torch.has_step_hooks(optimizer) and _torch.has_global_step_hooks()
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    _torch.keep_scheduler_mark(optimizer.step, replacement := lambda: None)
    optimizer.step = replacement
    _torch.note_step(optimizer)
    scheduler.step()


def test_torch_s_state_dict_asks_whether_the_state_is_empty():
    class State(dict):
        def __bool__(self):
            asked.append(_torch.asked_by_torch_state_dict())
            return True

    model, asked = nn.Linear(1, 1), []
    optimizer = optim.SGD(model.parameters(), 0.1)
    optimizer.state = State()
    assert optimizer.state
    get_state_dict(model, optimizer)
    assert asked[:2] == [False, True]


def test_lookups_show_in_the_graph_and_are_added_into_the_first():
    def note(made, _):
        marks.append(_torch.Unchanged(made[0]))
        tasks.add(_torch.backward_id())

    table, ids, marks, tasks, plain = nn.Embedding(9, 2), torch.tensor([3, 5]), [], set(), []
    table.weight.register_hook(lambda total: plain.append(marks[0].holds_for(total, 1)))
    for more in (lambda: 0, table.weight.sum):
        outputs = [table(ids) * 2, nn.functional.embedding_bag(ids[None], table.weight)]
        for node in (_torch.node_before(table.weight, each, 8) for each in outputs):
            assert _torch.looked_up(node).tolist() == [3, 5]
            node.register_hook(note)
        marks.clear()
        (more() + sum(each.sum() for each in outputs)).backward()
    assert plain == [True, False] and len(tasks) == 2
    assert _torch.looked_up(_torch.node_before(table.weight, table.weight.t(), 8)) is None


def test_swapped_contents_stay_with_the_object():
    weight = (lstm := nn.LSTM(1, 1, device="meta")).weight_ih_l0
    _torch.swap_contents(weight, nn.Parameter(torch.ones(4, 1)))
    assert lstm.weight_ih_l0 is weight and weight.is_cpu and weight.sum().item() == 4


def test_zero_grad_shows_in_the_stack():
    class Asking(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            asked.append(_torch.zeroing_caller())

    model, asked = nn.Linear(1, 1, bias=False), []
    optimizer = optim.SGD(model.parameters(), 0.1)
    model.weight.__class__ = Asking
    model.zero_grad(), optimizer.zero_grad(set_to_none=False), model.weight.grad
    assert asked == [True, False, None]


def _distributed(rank, world):
    model, seen = nn.Linear(1, 1), []
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert _torch.ignored_by_ddp(model) == ["bias"]
    model.register_forward_pre_hook(lambda *_: seen.extend(_torch.averaged_by_running_ddp()))
    DistributedDataParallel(model)(torch.ones(1))
    assert seen == [model.weight] and not _torch.averaged_by_running_ddp()
    group = dist.new_group(timeout=timedelta(hours=2))
    assert _torch.process_groups() == [dist.group.WORLD, group]
    assert _torch.timeout_of(group, torch.device("cpu")) == timedelta(hours=2)


def test_ddp_and_groups():
    ranks.run(2, _distributed)


class _Fetching(_torch.Indirect):
    __slots__ = ()

    def fetch(self):
        return torch.full((2,), 3.0)


def _dtensors(rank, world):
    mesh = dist.init_device_mesh("cpu", (world,))
    tensor = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    local, spec = _torch.local_tensor(tensor), _torch.spec(tensor)
    assert local.shape == (2,) and _torch.local_tensor(_torch.around(local, spec)) is local
    assert _torch.is_shard(Shard(0)) and _torch.is_shard(_StridedShard(0, split_factor=2))
    assert not _torch.is_shard(Replicate())
    pending = tensor.redistribute(placements=[Replicate()], async_op=True).to_local()
    assert type(pending) is not torch.Tensor and type(_torch.settled(pending)) is torch.Tensor
    made = _Fetching.like(tensor, torch.float32)
    _torch.set_local_tensor(tensor, None)
    tensor.__class__ = _Fetching
    assert (tensor + made).full_tensor().tolist() == [6.0] * 4

    fully_shard(model := nn.Linear(2, 2), mesh=mesh)
    assert _torch.is_fully_sharded(model)
    _torch.strip_fsdp(model)
    assert type(model) is nn.Linear and vars(model).keys() == vars(nn.Linear(2, 2)).keys()
    assert not any(hooks for name, hooks in vars(model).items() if name.endswith("hooks"))
    assert len(get_model_state_dict(model)) == 2


def test_conversions_go_through_one_method_which_skips_what_is_none():
    model, calls = nn.Sequential(nn.Linear(2, 2, bias=False)), []
    own = getattr(model[0], _torch.CONVERT)
    setattr(model[0], _torch.CONVERT, lambda convert: calls.append(own(convert)))
    assert model.double()[0].weight.dtype == torch.float64 and len(calls) == 1


def test_dtensors_and_fsdp():
    ranks.run(2, _dtensors)


def _on_a_gpu(rank, world, device):
    class Own(nn.Parameter):
        pass

    choose = optimizers._default_to_fused_or_foreach
    weights = [Own(torch.ones(1, device=device))]
    assert not choose(weights, False)[1]
    _torch.allow_foreach(Own)
    assert choose(weights, False)[1]

    assert _torch.has_context(device.index)
    _torch.restore_device(before := _torch.exchange_device(device.index))
    assert before == torch.cuda.current_device() == device.index
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _torch.raw_stream(device.index) == stream.cuda_stream
        _torch.hold_stream(2 * 10**9)
    assert not stream.query()

    assert not _torch.replays_graphs(device)
    double = torch.compile(lambda x: 2 * x, backend="cudagraphs")
    first = double(torch.ones(1, device=device))
    double(torch.ones(1, device=device))
    assert _torch.replays_graphs(device)
    with pytest.raises(RuntimeError, match="overwritten"):
        first.item()

    group = dist.group.WORLD
    _torch.set_gpu_timeout(group, timedelta(hours=2))
    assert _torch.timeout_of(group, device) == timedelta(hours=2)
    assert _torch.has_communicator(group) == (group.bound_device_id is not None)
    before = _torch.count_gpu_collectives(group)
    with _torch.coalescing() as launched:
        dist.all_reduce(total := torch.ones(1, device=device))
    launched.wait()
    assert total.item() == world and _torch.has_communicator(group)
    assert _torch.count_gpu_collectives(group) > before
    tally, local, rows = claims.Tally(), total.clone(), total.repeat(world, 1)
    for kind in "all_reduce", "push_pull", "broadcast":
        NcclBackend(group).start(Collective(kind, local))()
    for kind in "all_gather", "reduce_scatter":
        NcclBackend(group).start(Collective(kind, local, rows))()
    splits = [1] * world, [1] * world
    NcclBackend(group).start(
        Collective("all_to_all", rows[:, 0].clone(), rows[:, 0], splits=splits)
    )()
    tally.check("none")  # Each call counts once.
    dist.all_reduce(local)
    with pytest.raises(fc.FusedCommError, match="made a collective call"):
        tally.check("one")
    store = dist.PrefixStore("private", group.get_group_store())
    private = _torch.subgroup(group, range(world), store, device, timedelta(minutes=1))
    private.allreduce([total]).wait()
    assert total.item() == world * world and private not in _torch.process_groups()
    assert _torch.timeout_of(private, device) == timedelta(minutes=1)
    private.abort()
    _torch.abort_groups()
    assert not dist.is_initialized()


@pytest.mark.gpu
def test_cuda_and_nccl():
    on_gpus("nccl", _on_a_gpu)


def test_the_names_under_which_wrappers_hold_a_module():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrapped = (wrap(torch.nn.ReLU()) for wrap in (torch.compile, checkpoint_wrapper))
    names = {name for each in wrapped for name, _ in each.named_children()}
    assert names | {FSDP_WRAPPED_MODULE} == _torch.WRAPPED_AS
