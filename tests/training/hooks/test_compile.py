"""torch.compile gives DDP's result in every mode, keeps the overlap, and compiles only once."""

import copy
import io
import itertools
import time
import warnings
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import fusedcomm as fc
from fusedcomm.planning.operation import KINDS, Operation, Part
from fusedcomm.training.api import training_state
from fusedcomm.training.autotune import profiling
from fusedcomm.training.comm.reduce import Reduce
from tests.support import ranks
from tests.training import compiling
from tests.training.compiling import OPTIONS, Stack, Way, same_as_ddp
from tests.training.harness import MODES, assert_same, outcome, quick_plans

BLOCKS = [compiling.block_method, compiling.block_wrapper, compiling.block_forward]
MODELS = [compiling.model_method, compiling.model_wrapper, compiling.model_forward]


def _rotated(by):
    """The first mode does the compiling."""
    modes = list(OPTIONS)
    return modes[by % len(modes) :] + modes[: by % len(modes)]


def _ways(rank, world, ways):
    for at, way in enumerate(ways):
        added = same_as_ddp(rank, world, way, _rotated(4 - 3 * at), seed=at)
        # One graph with gradients and one without, for all blocks and all modes.
        # A reentrant checkpoint's first run is a third: its input requires a gradient.
        assert added == [2 + bool(way.reentrant)] + [0] * (len(OPTIONS) - 1), (way, added)


@pytest.mark.parametrize("forms", [BLOCKS, MODELS], ids=["blocks", "model"])
def test_each_way_to_compile(forms):
    ranks.run(2, _ways, [Way(form, before) for form in forms for before in (False, True)])


def test_checkpoints_around_and_inside_graphs():
    ways = [Way(compiling.block_method, False, reentrant=each) for each in (False, True)]
    ranks.run(2, _ways, [*ways, Way(compiling.model_wrapper, False, reentrant=False)])


def _inductor(rank, world):
    torch._inductor.config.compile_threads = 1  # A rank may have no processes of its own.
    way = Way(compiling.block_method, False, "inductor", reentrant=False, evaluates=False)
    assert same_as_ddp(rank, world, way, _rotated(4)) == [1] + [0] * (len(OPTIONS) - 1)
    assert same_as_ddp(rank, world, way._replace(reentrant=None), _rotated(1))[0] == 1


def test_inductor():
    ranks.run(2, _inductor, deadline=230)


def _built(rank, form, options, width=compiling.WIDTH, **how):
    torch.compiler.reset()
    torch.manual_seed(rank)
    model = Stack(width)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    fc.parallelize(model, optimizer, timeout=60, **options)
    return form(model, **{"backend": "aot_eager", **how}), optimizer


def _steps(model, optimizer, count, rows=lambda step: 4):
    for step in range(count):
        model(torch.randn(rows(step), 6)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def _noting(events):
    """A backend that notes when each graph begins its forward and its backward pass."""

    def compiler(kind):
        def compile_graph(graph, _):
            return make_boxed_func(lambda *inputs: events.append(kind) or graph(*inputs))

        return compile_graph

    return aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))


def _order_of_events(rank, world):
    torch.use_deterministic_algorithms(True)  # The plan then follows from the shapes.
    events, send = [], Reduce.send
    with (
        quick_plans(),
        mock.patch.object(Reduce, "send", lambda *a: events.append("reduction") or send(*a)),
    ):
        for form, mode in zip([*MODELS, *MODELS], [*MODES, "replicated"]):
            model, optimizer = _built(rank, form, MODES[mode], 512, backend=_noting(events))
            _steps(model, optimizer, 5)
            events.clear()
            _steps(model, optimizer, 1)
            assert events[events.index("reduction") :].count("backward") >= 2, (mode, events)
            needed = {each.needed for each in fc.profile_of(model).parameters}
            assert (len(needed) == 1) == (mode == "parameters"), mode  # A time for each piece.
            fc.release(model)


def test_reductions_begin_while_a_compiled_model_is_in_backward():
    ranks.run(2, _order_of_events)


def _split(rank, world):
    way = Way(compiling.model_wrapper, False, width=512, evaluates=False)
    for reentrant in (None, False):
        added = same_as_ddp(
            rank, world, way._replace(reentrant=reentrant), _rotated(4)[:2] + [*MODES][1:2]
        )
        assert added == [1, 0, 0]


def test_a_graph_that_is_split_gives_the_same_result():
    ranks.run(2, _split)


def _head_last(profile, search=profiling.search, **options):
    """What a search would fuse depends on the times that it is given."""
    if (shard := options["shard"]) == "parameters":
        return search(profile, **options)
    trained = [Part(at, 0, p.numel) for at, p in enumerate(profile.parameters) if p.trainable]
    operations = [Operation(kind, (part,)) for kind in KINDS[shard] for part in trained]
    return fc.Plan(shard, profile.parameters, operations)


def _block_by_block(rank, world):
    for mode in ("replicated, overlap", "optimizer, overlap", "parameters"):
        with quick_plans(), mock.patch.object(profiling, "search", _head_last):
            model, optimizer = _built(rank, compiling.block_method, MODES[mode], 256)
            _steps(model, optimizer, 5)
        entries = fc.profile_of(model).parameters
        blocks = [[e for e in entries if e.name.startswith(f"blocks.{at}.")] for at in range(3)]
        trained = [[each for each in block if each.trainable] for block in blocks]
        assert all(len({(e.layer, e.needed) for e in block}) == 1 for block in blocks), entries
        for first, second in itertools.pairwise(trained):
            assert first[0].needed < second[0].needed and first[0].layer < second[0].layer
            assert min(e.ready for e in first) > max(e.ready for e in second)

        # A block waits for its own weights, and leaves the head's alone.
        seen, head = [], training_state(model).params[0]
        assert head.name == "head.weight"

        def note(*_, seen=seen, head=head):
            seen.append(type(head.parameter) is not nn.Parameter)

        model.head.register_forward_pre_hook(note)
        with mock.patch.object(Reduce, "complete", False):
            _steps(model, optimizer, 2)
        assert seen == [True, True], mode
        fc.release(model)


def test_a_block_is_one_layer_of_the_profile_and_waits_only_for_itself():
    ranks.run(2, _block_by_block)


def _compiles_in_every_step(rank, world):
    slept = []

    def slow(graph, _):
        slept.append(time.sleep(1))
        return graph.forward

    for rows, compilations in ((lambda step: 2 + step, 4), (lambda step: 2 + step // 3, 2)):
        slept.clear()
        with quick_plans():
            model, optimizer = _built(rank, MODELS[0], {}, backend=slow, dynamic=False)
            _steps(model, optimizer, 4, rows)
        assert len(slept) == compilations and 0 < fc.profile_of(model).forward_seconds < 1


def test_compiling_is_not_taken_for_the_time_of_a_pass():
    ranks.run(2, _compiles_in_every_step)


class Broken(Stack):
    """Has a graph break in each block, gives them a weight, and has a compiled method."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(compiling.WIDTH))
        self.blocks = nn.ModuleList(Given(compiling.WIDTH) for _ in range(2))
        self.blocks[1].down.weight = self.blocks[0].up.weight

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, gain=self.gain)
        return self.end(x)

    def end(self, x):
        return self.head(x * self.gain)


class Given(compiling.Block):
    def forward(self, x, gain):
        hidden = self.up(x * gain)
        torch._dynamo.graph_break()
        return x + self.down(self.norm(hidden))


def _around(how, run):
    """What has no `Entry`, and regions within regions."""
    torch.compiler.reset()
    torch.manual_seed(run.rank)
    plain = Broken()
    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    compiled = lambda f: f if run.options is None else torch.compile(f, backend="aot_eager")  # noqa: E731
    early = compiled(plain) if how == "an earlier wrapper" and run.options is not None else None
    model = run.wrap(plain, optimizer)
    model = model if early is None else early

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    if how == "a method":
        plain.end = compiled(plain.end)
    if how in ("nested", "midway") and run.options is not None:
        for at in range(6 if how == "midway" else 0):
            step(run.batch(100 + at))
        compiling.block_method(plain, backend="aot_eager")
    elif how == "midway":
        for at in range(6):
            step(run.batch(100 + at))
    model = compiled(model) if how == "nested" else model
    step = compiled(step) if how == "the whole step" else step
    for at in range(9):
        if at == 7:
            before = compiling.graphs()
        step(run.batch(at))
    assert how == "a method" or compiling.graphs() == before
    if run.options is not None and how != "the whole step":
        plain(run.batch(0))  # Its hooks are back.


def _without_an_entry(rank, world, how):
    expected, _ = outcome(lambda run: _around(how, run), rank, world, None)
    for mode in ("replicated, overlap", "optimizer, overlap", "parameters"):
        actual, said = outcome(lambda run: _around(how, run), rank, world, MODES[mode], seed=1)
        assert_same(actual, expected)
        assert not said, (mode, said)


@pytest.mark.parametrize(
    "how", ["the whole step", "an earlier wrapper", "a method", "nested", "midway"]
)
def test_other_compiled_code(how):
    ranks.run(2, _without_an_entry, how)


def _narrow(rank, world):
    results = []
    for form in (lambda model, **_: model, *BLOCKS[:2], MODELS[1]):
        before, options = compiling.graphs(), {"shard": "parameters", "param_dtype": torch.bfloat16}
        with quick_plans():
            model, optimizer = _built(rank, form, options, fullgraph=True)
            _steps(model, optimizer, 6)
        results.append((compiling.graphs() - before, list(fc.state_dict(model)["model"].values())))
    # The cast of the model's own input is a frame of its own. A block's input needs none.
    assert [added for added, _ in results] == [0, 1, 1, 2]
    for _, weights in results[1:]:
        torch.testing.assert_close(weights, results[0][1], atol=1e-3, rtol=0)


def test_param_dtype():
    ranks.run(2, _narrow)


def _renamed(rank, world):
    model = nn.Sequential(nn.Sequential(nn.Linear(6, 2), norm := nn.BatchNorm1d(2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with quick_plans():
        fc.parallelize(model, optimizer, {"": "none", "0.1.running_mean": "local"})
        model[0] = torch.compile(model[0], backend="eager")
        norm.running_mean.fill_(100 * rank)
        _steps(model, optimizer, 2)
    assert abs(norm.running_mean[0] - 81 * rank) < 5


def test_a_local_buffer_stays_so_when_compiling_changes_its_name():
    ranks.run(2, _renamed)


def _errors_and_copies(rank, world):
    warnings.filterwarnings("error", "fusedcomm")
    with quick_plans():
        model, optimizer = _built(rank, compiling.block_method, MODES["parameters"])
        _steps(model, optimizer, 5)
    with pytest.raises(Exception, match="compile the model or its blocks"):
        torch.compile(lambda x: model(x) + 1, backend="eager", fullgraph=True)(torch.ones(4, 6))

    # A call that raises leaves the weights freed, and the hooks in place.
    with pytest.raises(RuntimeError):
        model.blocks[0](torch.ones(4, 5))
    with pytest.raises(fc.FusedCommError, match="freed outside a pass"):
        model.blocks[0].up.weight.sum()
    with torch.no_grad():
        alone = model.blocks[0].up(x := torch.ones(4, compiling.WIDTH))
        with fc.gathered(model):
            assert torch.equal(alone, model.blocks[0].up(x))
            whole = model.blocks[0](x)
            twin = copy.deepcopy(model)
        assert torch.equal(whole, model.blocks[0](x))
    _steps(model, optimizer, 1)
    twin.compile(backend="eager")
    assert model._compiled_call_impl is None and twin._compiled_call_impl is not None

    wrapper = torch.compile(model, backend="eager")
    fc.release(model)
    assert "compile" not in vars(model) and wrapper._compiled_call_impl is None
    assert hasattr(model.blocks[0]._compiled_call_impl, "get_compiler_config")
    assert not nn.modules.module._global_module_registration_hooks
    torch.save(model, io.BytesIO())

    # The flag that is set on a wrapper reaches us.
    fc.parallelize(wrapper, optimizer)
    wrapper.require_backward_grad_sync = False
    with mock.patch.object(Reduce, "send", side_effect=AssertionError):
        wrapper(torch.ones(4, 6)).sum().backward()


def test_errors_copies_and_release():
    ranks.run(2, _errors_and_copies)
