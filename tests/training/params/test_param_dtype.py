"""`param_dtype` against FSDP2's MixedPrecisionPolicy, and the masters behind it."""

import collections
import contextlib
import copy
import dataclasses
import functools

import pytest
import torch
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import fusedcomm as fc
from tests.support import ranks
from tests.support.streams import maybe_simulated
from tests.training.harness import Net, Run, quick_plans

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
STEPS = 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 11), nn.Linear(11, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    """Its buffer makes the first block's input wide again."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen = nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.register_buffer("positions", torch.linspace(0, 1, 6))

    def forward(self, x, *, extra):
        x = self.blocks[0](self.first(x * extra["gain"]) + self.positions)
        return self.frozen(checkpoint(self.blocks[1], x, use_reentrant=False))


def _trained(run, prepare, micro_batches):
    torch.manual_seed(0)
    model = Stack().to(run.device)
    optimizer, no_sync = prepare(model)
    for step in range(STEPS):
        for micro in range(micro_batches):
            with no_sync() if micro < micro_batches - 1 else contextlib.nullcontext():
                y = model(run.batch(10 * step + micro), extra={"gain": run.batch(99, 6)})
                y.float().square().mean().backward()
        run.see(y)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def same_as_fsdp2(rank, world, cases, simulate=False, device="cpu", tolerance=0.0):
    for seed, (param_dtype, reduce_dtype, micro_batches) in enumerate(cases):
        # FSDP2's default is `param_dtype`, as ours is, only before torch 2.15.
        policy = MixedPrecisionPolicy(param_dtype, reduce_dtype or param_dtype)

        def theirs(model, policy=policy):
            mesh = init_device_mesh(torch.device(device).type, (world,))
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh, mp_policy=policy)

            @contextlib.contextmanager
            def no_sync():
                model.set_requires_gradient_sync(False)
                yield
                model.set_requires_gradient_sync(True)

            return optim.SGD(model.parameters(), 0.05, 0.9), no_sync

        def ours(model, dtypes={"param_dtype": param_dtype, "wire_dtype": reduce_dtype}):  # noqa: B006
            optimizer = optim.SGD(model.parameters(), 0.05, 0.9)
            fc.parallelize(model, optimizer, "parameters", **dtypes)
            return optimizer, model.no_sync

        first, second = Run(rank, world, None, device), Run(rank, world, None, device)
        model, optimizer = _trained(first, theirs, micro_batches)
        weights = {name: p.full_tensor() for name, p in model.named_parameters()}
        momenta = [each["momentum_buffer"].full_tensor() for each in optimizer.state.values()]
        with quick_plans(seed), maybe_simulated(simulate, rank):
            model, optimizer = _trained(second, ours, micro_batches)
            state = fc.state_dict(model, optimizer)
            fc.release(model)
        del state["model"]["positions"]
        actual = [each["momentum_buffer"] for each in state["optimizer"]["state"].values()]
        torch.testing.assert_close(
            (dict(state["model"]), actual, second.seen), (weights, momenta, first.seen),
            rtol=tolerance, atol=tolerance, check_device=False,
            msg=lambda text, case=cases[seed]: f"{case}: {text}",
        )  # fmt: skip


CASES = [(BF16, None, 1), (BF16, FP32, 3), (BF16, None, 3), (BF16, FP32, 1), (FP16, FP32, 2)]


def test_two_ranks_give_fsdp2_s_bits():
    ranks.run(2, same_as_fsdp2, [*CASES, (FP16, None, 1), (FP16, BF16, 1)])


def test_on_simulated_streams():
    ranks.run(2, same_as_fsdp2, CASES[:2], simulate=True)


def test_three_ranks_differ_only_by_the_rounding_of_the_average():
    ranks.run(3, same_as_fsdp2, CASES[:2], tolerance=3e-2)


def masters(rank, world, device="cpu"):
    run = Run(rank, world, {"shard": "parameters", "param_dtype": BF16}, device)
    torch.manual_seed(0)
    plain = Net().to(device)
    with quick_plans(0):
        model, optimizer = run.build(optimizer=lambda ps: optim.Adafactor(ps, 1e-5))
        same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)
        same(dict(fc.state_dict(model)["model"]), dict(plain.state_dict()))
        run.train(model, optimizer, steps=range(6))
    state = fc.state_dict(model, optimizer)
    moved = (state["model"]["first.weight"] - plain.first.weight.cpu()).abs().max()
    assert 0 < moved < 1e-4  # Each step is far below bf16's resolution.
    assert state["optimizer"]["state"][1]["row_var"].dtype == FP32
    assert {p.dtype for p in fc.plan_of(model).parameters} == {"bfloat16"}
    assert fc.Profile.from_json(fc.profile_of(model).to_json()).master_itemsize == 4

    plain.load_state_dict(state["model"])
    with fc.gathered(model), torch.no_grad():
        same(dict(model.state_dict()), dict(plain.state_dict()))
        same(model(run.batch(0)), plain(run.batch(0)))
        twin = copy.deepcopy(model)
        model.gain.add_(1e-6), plain.gain.add_(1e-6)
    assert twin(run.batch(0)).dtype == FP32
    with fc.gathered(model.middle):
        model(run.batch(0)).float().sum().backward()
        loss = model(run.batch(0)).float().sum()
    loss.backward()
    y = model(run.batch(0))
    assert y.dtype == BF16
    with fc.gathered(model):
        y.float().sum().backward()
    model.zero_grad()
    with model.no_sync():
        model(run.batch(0)).float().sum().backward()
    fc.release(model)
    same(dict(model.state_dict()), dict(plain.state_dict()))
    same(model(run.batch(0)), plain(run.batch(0)))
    assert {p.grad.dtype for p in model.parameters()} == {FP32}
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_state_dict_gathered_and_release_give_the_masters():
    ranks.run(2, masters)


def _options(rank, world):
    def trained(make, **options):
        run = Run(rank, world, {"shard": "parameters", "param_dtype": BF16, **options})
        with quick_plans(None if options.get("shard") == "auto" else 1):
            model, optimizer = run.build(make, lambda ps: optim.SGD(ps, 0.1))
            run.train(model, optimizer, steps=range(6))
        return model, dict(fc.state_dict(model)["model"])

    def meta():
        with torch.device("meta"):
            return Block()

    def compiled():
        model = nn.Sequential(*(Block() for _ in range(10)))
        for block in model:
            block.compile(backend="eager", fullgraph=True)
        return model

    def eager():
        return nn.Sequential(*(Block() for _ in range(10)))

    same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    _, expected = trained(Block)
    same(trained(Block, shard="auto", budget_bytes="1GiB")[1], expected)
    init = lambda m: [p.copy_(torch.full(p.shape, 0.1001, dtype=p.dtype)) for p in m.parameters()]  # noqa: E731
    model = meta()
    with quick_plans():
        fc.parallelize(
            model, optim.SGD(model.parameters()), "parameters", param_dtype=BF16, init=init
        )
    same(fc.state_dict(model)["model"]["up.bias"], torch.full((11,), 0.1001))
    same(trained(compiled)[1], trained(eager)[1])

    def partly_narrow():
        model = Block()
        model.up.to(BF16)
        return model

    assert [each.dtype for each in trained(partly_narrow)[1].values()][1:5] == [
        FP32,
        BF16,
        BF16,
        FP32,
    ]
    model, _ = trained(Block, shard={"": "parameters", "norm": "none", "down": "optimizer"})
    seen = []
    for module in model.children():
        module.register_forward_hook(lambda _, args, y: seen.append((args[0].dtype, y.dtype)))
    model(torch.ones(6))
    assert seen == [(FP32, FP32), (BF16, BF16), (FP32, FP32)]


def test_with_auto_a_meta_model_compiled_blocks_and_other_placements():
    ranks.run(2, _options)


def _scaled(rank, world):
    run = Run(rank, world, {"shard": "parameters", "param_dtype": FP16})
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    with quick_plans(0):
        model, optimizer = run.build(optimizer=lambda ps: optim.SGD(ps, 0.1))
        for _ in range(16):
            optimizer.zero_grad()
            scaler.scale(loss := model(run.batch(0)).float().square().mean()).backward()
            scaler.unscale_(optimizer)
            assert run.clip(1.0).dtype == FP32
            scaler.step(optimizer), scaler.update()
            run.see(loss)
    assert run.seen[0] == run.seen[1] and run.seen[-1] < 0.9 * run.seen[0]
    return scaler.get_scale()


def test_grad_scaler_skips_the_steps_in_which_fp16_overflows():
    first, second = ranks.run(2, _scaled)
    assert first == second < 2.0**22


@dataclasses.dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    ids: torch.Tensor


class Echo(nn.Linear):
    def forward(self, *args, **kwargs):
        return args, kwargs


@pytest.mark.parametrize("cast", [True, False])
def test_floats_are_cast_in_every_container_that_has_some(cast):
    model, x, ids = Echo(2, 2), torch.ones(2), torch.ones(2, dtype=torch.int64)
    options = {"param_dtype": BF16, "cast_forward_inputs": cast}
    fc.parallelize(model, optim.SGD(model.parameters()), "parameters", **options)
    pair, cache = collections.namedtuple("Pair", "a b")(x, ids), [ids]
    args, kwargs = model(pair, Inputs(x, ids), cache, named=collections.OrderedDict(x=[x]))
    floats = args[0].a, args[1].x, kwargs["named"]["x"][0]
    assert {each.dtype for each in floats} == {BF16 if cast else FP32}
    assert args[0].b is args[1].ids is ids and args[2] is cache


@pytest.mark.parametrize(
    ("shard", "dtype", "message"),
    [
        ("none", BF16, "use torch.autocast and wire_dtype"),
        ("optimizer", BF16, 'expected shard="parameters"'),
        ("parameters", torch.int8, "expected bfloat16, float16 or float32"),
    ],
)
def test_refused(shard, dtype, message):
    model = Net()
    with pytest.raises(fc.InputError, match=message):
        fc.parallelize(model, optim.SGD(model.parameters()), shard, param_dtype=dtype)
    assert model.gain.dtype == FP32
