"""Embedding tables travel by rows, and the weights are DDP's whatever the loop does with them."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.support.gpus import full_except
from tests.training.harness import MODES, WHOLE, assert_same, outcome

ROWS, WIDTH, STEPS, ODD = 3001, 24, 10, (6, 8)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Model(nn.Module):
    def __init__(self, tied=False, sparse=False, twice=True):
        super().__init__()
        self.twice = twice
        self.words = Scaled(ROWS, WIDTH, padding_idx=0, sparse=sparse)
        self.shared = nn.Embedding(ROWS, WIDTH, sparse=sparse)
        self.shared.weight = self.words.weight
        self.bags = nn.EmbeddingBag(ROWS, WIDTH, sparse=sparse)
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, ROWS if tied else 3, False)
        if tied:
            self.head.weight = self.words.weight

    def forward(self, ids, way=None):
        x = self.bags(ids) if way != "no bags" else 0
        if way == "recomputed":
            x = x + checkpoint(self.words, ids, use_reentrant=False).mean(1)
        elif way != "no words":
            x = x + self.words(ids).mean(1)
            x = x + self.shared(ids.flip(1) // 2).mean(1) if self.twice else x
        if way == "indexed":
            x = x + self.words.weight[ROWS - 1]
        x = self.body(x).tanh()
        return x.mean() if way == "no head" else self.head(x).square().mean()


def ids_of(run, step):
    """Ranks have batches of different sizes, and padding."""
    generator = torch.Generator().manual_seed(100 * step + run.rank)
    return (torch.randint(ROWS, (2 + run.rank, 9), generator=generator) - 300).relu().to(run.device)


def loop(
    run,
    tied=False,
    clip=False,
    micro=1,
    no_sync=True,
    in_place=False,
    odd=None,
    sent=None,
    twice=True,
):
    """`odd` is what rank 1 does at the steps ODD."""
    adam = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)
    net, optimizer = run.build(
        functools.partial(Model, tied, twice=twice), adam, find_unused_parameters=True
    )
    table = run.model.words.weight
    for step in range(STEPS):
        way = odd if step in ODD and run.rank == 1 else None
        before = run.options is not None and training_state(net).session.engine.launched_bytes
        for at in range(micro):
            with contextlib.ExitStack() as stack:
                if no_sync and at < micro - 1:
                    stack.enter_context(net.no_sync())
                if way == "hooked":
                    stack.callback(table.register_hook(lambda gradient: gradient + 1e-3).remove)
                early = table.square().sum() if way == "decayed" else 0
                (net(ids_of(run, 10 * step + at), way) + 1e-3 * early).backward()
            if way == "edited" and at < micro - 1:
                table.grad.data[ROWS - 2] += 1
        if clip:
            run.see(nn.utils.clip_grad_norm_(run.model.parameters(), 0.05))
        optimizer.step()
        optimizer.zero_grad(set_to_none=not in_place)
        if sent is not None:
            fc.synchronize(net)
            sent.append(training_state(net).session.engine.launched_bytes - before)


WAYS = "hooked", "decayed", "indexed", "recomputed", "no words", "no bags", "no head"
VARIANTS = [
    {},
    {"clip": True, "micro": 2, "odd": "edited"},
    {"micro": 2, "no_sync": False, "in_place": True},
    *({"clip": at % 2 == 0, "odd": way} for at, way in enumerate(WAYS)),
]


def check(rank, world, tied, modes, simulate=False, device="cpu", variants=VARIANTS):
    for number, variant in enumerate(variants):
        # Under a dispatch mode autograd adds out of place, and two lookups look like another use.
        own = functools.partial(loop, tied=tied, twice=not simulate, **variant)
        expected = outcome(own, rank, world, None, device=device)[0]
        for mode in modes:
            sent, seed = [], number if number % 2 else None
            counted = functools.partial(own, sent=sent if number % 3 == 0 else None)
            try:
                assert_same(
                    outcome(counted, rank, world, MODES[mode], simulate, seed, device)[0], expected
                )
                if sent and "optimizer" not in mode and "micro" not in variant:
                    assert sent[-1] < (tied + 0.3) * ROWS * WIDTH * 4 < sent[0], sent
            except Exception as error:
                error.add_note(f"{mode}, {variant}")
                raise


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("mode", full_except(["replicated, overlap"], WHOLE))
def test_the_weights_are_those_of_ddp(tied, mode):
    ranks.run(2, check, tied, [mode])


@pytest.mark.parametrize("tied", [False, True])
def test_on_three_ranks_and_simulated_streams(tied):
    ranks.run(3, check, tied, ["replicated, overlap", "optimizer"], True, variants=VARIANTS[:4])


def _wires_plans_and_join(rank, world):
    for tied in (False, True):
        clipped = functools.partial(loop, tied=tied, clip=True)
        expected = outcome(clipped, rank, world, None)[0]
        for more in (
            {"wire_dtype": torch.bfloat16},
            {"wire_dtype": torch.int8, "error_feedback": not tied},
            {"wire_dtype": torch.int4},
        ):
            sent, options = [], {"overlap_forward": True, **more}
            result = outcome(functools.partial(clipped, sent=sent), rank, world, options)[0]
            assert_same(result, expected, 5e-2 if more["wire_dtype"] == torch.int4 else 2e-2)
            assert sent[-1] < (tied + 0.3) * ROWS * WIDTH * more["wire_dtype"].itemsize

        plans = []

        def recorded(run, clipped=clipped, plans=plans):
            clipped(run)
            plans.append(fc.Plan.from_json(fc.plan_of(run.model).to_json()))
            profile = fc.profile_of(run.model)
            assert profile is None or fc.Profile.from_json(profile.to_json()) == profile

        outcome(recorded, rank, world, {})
        tables = {
            p.name: p.tied for p in plans[0].parameters if p.rows is not None and p.rows < 0.05
        }
        assert tables == {"words.weight": tied, "bags.weight": False}
        assert_same(outcome(recorded, rank, world, {"plan": plans[0]})[0], expected)

        def uneven(run, tied=tied, sparse=False):
            sgd = functools.partial(torch.optim.SGD, lr=0.1)
            net, optimizer = run.build(functools.partial(Model, tied, sparse), sgd)
            for steps, joins in ((range(6), False), (range(6, 8 + 2 * run.rank), True)):
                with (
                    (net.join() if run.options is None else fc.join(net))
                    if joins
                    else contextlib.nullcontext()
                ):
                    for step in steps:
                        net(ids_of(run, step)).backward()
                        optimizer.step(), optimizer.zero_grad()

        expected = outcome(uneven, rank, world, None)[0]
        assert_same(outcome(uneven, rank, world, {"overlap_forward": True})[0], expected)
        if not tied:
            assert_same(
                outcome(functools.partial(uneven, sparse=True), rank, world, {})[0], expected
            )


def test_narrow_wires_saved_plans_and_join():
    ranks.run(2, _wires_plans_and_join)


def _replans(rank, world):
    def decaying(run):
        net, optimizer = run.build(Model)
        for step in range(22):
            decay = run.model.words.weight.square().sum() if step > 5 else 0
            (net(ids_of(run, step)) + decay).backward()
            optimizer.step(), optimizer.zero_grad()
        assert [p.name for p in fc.plan_of(net).parameters if p.rows is not None] == ["bags.weight"]

    outcome(decaying, rank, world, {})


def test_a_table_that_stays_dense_leaves_the_plan():
    ranks.run(2, _replans)


def sparse_loop(run, kind):
    torch.manual_seed(run.rank)
    model = Model(sparse=True).to(run.device)
    dense = [*model.body.parameters(), *model.head.parameters()]
    optimizers = [kind([model.words.weight, model.bags.weight], 0.05), torch.optim.SGD(dense, 0.1)]
    if kind is not torch.optim.SparseAdam:
        optimizers = [kind(model.parameters(), 0.05)]
    net = run.wrap(model, optimizers)
    for step in range(7):
        with net.no_sync():
            net(ids_of(run, step)).backward()
        net(ids_of(run, step + 50)).backward()
        assert model.words.weight.grad.is_sparse
        for each in optimizers:
            each.step(), each.zero_grad()


def check_sparse(rank, world, modes=MODES, simulate=False, device="cpu"):
    for kind in (torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD):
        own = functools.partial(sparse_loop, kind=kind)
        expected = outcome(own, rank, world, None)[0]  # On NCCL, DDP takes none.
        for mode in modes:
            actual, said = outcome(own, rank, world, MODES[mode], simulate, device=device)
            assert_same(actual, expected, 1e-4)
            assert not said, (mode, said)


def _only_sparse(rank, world):
    def alone(run):
        sgd = functools.partial(torch.optim.SGD, lr=0.1)
        net, optimizer = run.build(lambda: nn.Embedding(ROWS, WIDTH, sparse=True), sgd)
        for step in range(7):
            net(ids_of(run, step)).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()

    check_sparse(rank, world)
    expected = outcome(alone, rank, world, None)[0]
    for options in MODES.values():
        assert_same(outcome(alone, rank, world, options)[0], expected)


def test_sparse_gradients():
    ranks.run(2, _only_sparse)


def _table_alone(rank, world):
    """Its gradient is the first of backward, also where the loop calls the function by itself."""

    def alone(run):
        sgd = functools.partial(torch.optim.SGD, lr=0.1)
        net, optimizer = run.build(lambda: nn.Embedding(ROWS, WIDTH), sgd)
        for step in range(STEPS):
            loss = net(ids_of(run, step)).square().sum()
            if step in ODD:
                loss = loss + nn.functional.embedding(ids_of(run, 99), run.model.weight).sum()
            loss.backward(retain_graph=step == 7)
            if step == 7 and run.options is not None:
                optimizer.zero_grad(), loss.backward()
            optimizer.step(), optimizer.zero_grad()

    expected = outcome(alone, rank, world, None)[0]
    for mode in WHOLE:
        assert_same(outcome(alone, rank, world, MODES[mode])[0], expected)


def test_a_table_that_is_the_whole_model():
    ranks.run(2, _table_alone)
