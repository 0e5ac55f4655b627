"""Optimizers that need whole parameters, and those that the program declares."""

import copy
import functools
import random
import re
import types
import warnings
from unittest import mock

import pytest
import torch
from torch import nn, optim

import fusedcomm as fc
from fusedcomm.runtime.program_order import ProgramOrderQueue
from fusedcomm.training.api import training_state
from fusedcomm.training.optim import owners
from tests.support import ranks
from tests.training.harness import MODES, STEPS, Net, Run, assert_same, outcome, quick_plans
from tests.training.loops import Lamb, Lion

MIXED = {"": "optimizer", "middle": "parameters", "out.weight": "none"}
SHARDED = [MODES[mode] for mode in ("optimizer", "optimizer, overlap", "parameters")]
SHARDED += [{"shard": MIXED, "overlap_forward": True}]


def same_as_ddp(rank, world, loop, modes=SHARDED, simulate=False, device="cpu", tolerance=1e-5):
    """Returns the warnings of each mode."""
    expected, said = outcome(loop, rank, world, None, device=device)[0], []
    for seed, options in enumerate(modes):
        try:
            with mock.patch.object(owners, "_LEAST_ROUND_BYTES", 1 if seed % 2 else 1 << 20):
                plan = None if options.get("shard") == "auto" else seed
                actual, own = outcome(loop, rank, world, options, simulate, plan, device)
            assert_same(actual, expected, tolerance)
            said.append(own)
        except Exception as error:
            error.add_note(f"with {options}")
            raise
    return said


def muon_with_adamw(run):
    torch.manual_seed(run.rank)
    model = Net().to(run.device)
    muon = optim.Muon([p for p in model.parameters() if p.dim() == 2], 0.02)
    optimizers = [muon, optim.AdamW([p for p in model.parameters() if p.dim() != 2], 0.01)]
    scheduler = optim.lr_scheduler.ExponentialLR(muon, 0.9)
    net = run.wrap(model, optimizers)
    for step in range(STEPS):
        net(run.batch(step)).square().mean().backward()
        for each in (*optimizers, scheduler):
            each.step()
        net.zero_grad()


@pytest.mark.parametrize("simulate", [False, True])
def test_muon_with_adamw(simulate):
    said = ranks.run(2, same_as_ddp, muon_with_adamw, [*SHARDED, {"shard": "auto"}], simulate)
    assert not any(said[0])


def _plain(make, run):
    run.train(*run.build(optimizer=make))


def _from_pypi(rank, world):
    import pytorch_optimizer
    import torch_optimizer

    for kind, options in [
        (pytorch_optimizer.Lamb, {}),
        (torch_optimizer.Shampoo, {"momentum": 0.9, "epsilon": 0.1}),
    ]:

        def make(parameters, kind=kind, options=options):
            return kind([p for p in parameters if p.dim()], lr=0.01, **options)

        loop = functools.partial(_plain, make)
        declared = {"overlap_forward": True, "declare": {kind: "per-parameter"}}
        modes = [MODES["parameters"], {**declared, "shard": MIXED}]
        assert same_as_ddp(rank, world, loop, modes) == [[], []], kind

    def looking_ahead(run):
        """Its groups and state are properties, and only the weights compare."""
        run.train(*run.build(optimizer=lambda ps: pytorch_optimizer.Lookahead(optim.Adam(ps), k=2)))
        run.optimizer = []

    same_as_ddp(rank, world, looking_ahead, [MODES["replicated, overlap"]])
    with pytest.raises(fc.InputError, match="Lookahead cannot be sharded, since its constructor"):
        looking_ahead(Run(rank, world, MODES["optimizer"]))
    for make in (
        pytorch_optimizer.Prodigy,
        functools.partial(pytorch_optimizer.Lamb, pre_norm=True),
    ):
        model = Net()
        with pytest.raises(fc.InputError, match="one parameter depends on others"):
            fc.parallelize(model, make(model.parameters()), "optimizer")


def test_optimizers_from_pypi():
    pytest.importorskip("pytorch_optimizer"), pytest.importorskip("torch_optimizer")
    ranks.run(2, _from_pypi)


def a_whole_life(run, make=lambda ps: optim.Adafactor(ps, 0.02)):
    """A group comes late, weights are edited, state goes out and in, and the model is released."""
    torch.manual_seed(run.rank)
    model, ours = Net().to(run.device), run.options is not None
    optimizer = make([*model.out.parameters(), *model.first.parameters()])
    net = run.wrap(model, optimizer)

    def train(steps):
        for step in steps:
            model.zero_grad()
            net(run.batch(step)).square().mean().backward()
            run.see(run.clip(0.5))
            optimizer.step()

    train(range(2))
    optimizer.add_param_group({"params": model.middle.parameters(), "lr": 0.01})
    train(range(2, 6))
    with fc.gathered(model.middle) if ours else torch.no_grad(), torch.no_grad():
        model.middle.weight.mul_(0.5)
    whole = fc.state_dict(model, optimizer)["optimizer"] if ours else optimizer.state_dict()
    whole = copy.deepcopy(whole)
    with warnings.catch_warnings(action="ignore"):
        own = copy.deepcopy(optimizer.state_dict())
    train([6])
    optimizer.load_state_dict(own)
    train([7])
    optimizer.load_state_dict(whole)
    train([8])
    if ours:
        fc.release(model)
    run.see(copy.deepcopy(optimizer.state_dict()["state"]))
    if ours:
        run.wrap(model, optimizer)
    train(range(9, 11))


def _taken_out_and_put_back(run):
    net, optimizer = run.build(optimizer=lambda ps: optim.Adafactor(ps, 0.02))
    run.train(net, optimizer, steps=range(2))
    tensors = optimizer.param_groups[0]["params"]
    every, tensors[:] = list(tensors), tensors[:3]
    run.train(net, optimizer, steps=[2])
    tensors[:] = every
    run.train(net, optimizer, steps=[3])


def _lives(rank, world):
    same_as_ddp(rank, world, _taken_out_and_put_back, SHARDED[:1])
    same_as_ddp(rank, world, a_whole_life)
    same_as_ddp(rank, world, functools.partial(a_whole_life, make=lambda ps: Lamb(ps, 0.02)))


@pytest.mark.parametrize("world", [1, 3])
def test_groups_edits_state_dicts_and_release(world):
    ranks.run(world, _lives)


def _saved(rank, world, folder):
    def start(options, steps):
        run = Run(rank, world, options)
        with quick_plans(0):
            model, optimizer = run.build(optimizer=lambda ps: optim.Adafactor(ps, 0.02))
            run.train(model, optimizer, steps=steps)
        return run

    first = start(MODES["parameters"], range(3))
    fc.save_checkpoint(folder, first.model, first.optimizer)
    for mode in ("optimizer", "replicated"):
        second = start(MODES[mode], [])
        fc.load_checkpoint(folder, second.model, second.optimizer)
        assert_same(second.result(), first.result(), tolerance=0)


def test_a_checkpoint_has_every_owner_s_state(tmp_path):
    ranks.run(2, _saved, tmp_path)


def _lamb(run):
    run.train(*run.build(optimizer=lambda ps: Lamb(ps, 0.02)))
    run.see(run.optimizer.param_groups[0]["step"])


class Hoarding(Lion):
    """It keeps a gradient without copying it."""

    @torch.no_grad()
    def step(self, closure=None):
        for p in (each for group in self.param_groups for each in group["params"]):
            p.sub_(p.grad + self.state[p].get("last", 0), alpha=0.02)
            self.state[p]["last"] = p.grad


def _declared(rank, world):
    overlap = {"overlap_forward": True}
    modes = [{**overlap, "declare": {Lamb: "per-parameter"}, "shard": s} for s in ("none", MIXED)]
    assert same_as_ddp(rank, world, _lamb, modes) == [[], []]
    loop = functools.partial(_plain, lambda ps: Hoarding(ps, 0.1))
    ((said,),) = same_as_ddp(rank, world, loop, [{**overlap, "declare": {Hoarding: "elementwise"}}])
    assert "Hoarding cannot be stepped in parts" in said

    for declare, shapes in (({Lion: "elementwise"}, {(111,)}), (None, {(13, 17), None})):
        run = Run(rank, world, {"shard": "optimizer", "declare": declare})
        with quick_plans():
            run.train(*run.build(optimizer=lambda ps: Lion(ps, 0.05)), steps=[0])
        state = run.optimizer.state.get(_shard_of(run))
        assert (state and tuple(state["momentum"].shape)) in shapes

    run = Run(rank, world, {**overlap, "declare": {Lamb: "per-parameter"}})
    with quick_plans():
        run.train(*run.build(optimizer=lambda ps: Lamb(ps, 0.02)))
    assert training_state(run.model).deferred.any  # The last step has yet to be taken.
    fc.release(run.model)


def _shard_of(run):
    return next(p.shard for p in training_state(run.model).params if p.name == "middle.weight")


def test_a_declared_optimizer_keeps_the_overlap_and_only_an_elementwise_one_gets_flat_state():
    ranks.run(2, _declared)


class Averaging(Lion):
    """As the schedule-free ones, it moves the weights by its state outside `step`."""

    @torch.no_grad()
    def eval(self):
        for p in self.param_groups[0]["params"]:
            p.add_(self.state[p]["momentum"])


def _averaging(run):
    run.train(*run.build(optimizer=lambda ps: Averaging(ps, 0.05)))
    run.optimizer.eval()


def _flat_state(run):
    """Each rank's own file has flat shards, as it has from a version without owners."""
    options = run.options
    run.options = options and {**options, "declare": {Lion: "elementwise"}}
    net, optimizer = run.build(optimizer=lambda ps: Lion(ps, 0.05))
    run.train(net, optimizer, steps=range(3))
    if options is not None:
        with pytest.warns(match="only this rank's shards"):
            saved = copy.deepcopy(optimizer.state_dict())
        fc.release(net)
        optimizer.state.clear()
        run.options = options
        run.wrap(net, optimizer)
        optimizer.load_state_dict(saved)
    run.train(net, optimizer, steps=range(3, 6))


def _stays_flat(rank, world):
    same_as_ddp(rank, world, _averaging, [MODES["parameters"]])
    same_as_ddp(rank, world, _flat_state, [MODES["optimizer"]])


def test_what_only_flat_shards_can_serve_gets_those():
    ranks.run(2, _stays_flat)


class Clipping(Lion):
    @torch.no_grad()
    def step(self, closure=None):
        every = [p for group in self.param_groups for p in group["params"]]
        nn.utils.clip_grad_norm_(every, 1.0)
        super().step()


class Noisy(Lion):
    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad + torch.randn_like(p), alpha=0.01)


class LambWithAverage(Lamb):
    eval = Averaging.eval


@pytest.mark.parametrize(
    ("kind", "declare", "message"),
    [
        (Clipping, None, "Clipping cannot be sharded, since its update of one parameter depends"),
        (Clipping, {Clipping: "per-parameter"}, "one parameter depends on others"),
        (Lamb, {Lamb: "elementwise"}, 'depends on others, or on the shape. It was declared "elem'),
        (Noisy, None, 'steps are random.*declare={Noisy: "per-parameter"}'),
        (LambWithAverage, None, r"its eval\(\) may need whole parameters"),
        (Lamb, {Lion: "elementwise"}, "one of the optimizers or its class, got Lion"),
        (Lamb, {Lamb: "per_parameter"}, "did you mean 'per-parameter'"),
        (Lamb, "elementwise", "declare: expected a dict"),
    ],
)
def test_refused(kind, declare, message):
    model = Net()
    groups = [{"params": [p]} for p in model.parameters()]
    with pytest.raises(fc.InputError, match=message):
        fc.parallelize(model, kind(groups, 0.1), "optimizer", declare=declare)


def test_a_declaration_is_trusted_where_a_trial_cannot_tell():
    model = Net()
    optimizer = Noisy(model.parameters(), 0.1)
    fc.parallelize(model, optimizer, "optimizer", declare={optimizer: "per-parameter"})
    assert training_state(model).stepper.sharded[optimizer].owners


def _costs(rank, world):
    def make():
        return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))

    moved = {}
    for shard in ("optimizer", "parameters"):
        for kind in (optim.AdamW, optim.Muon):
            run = Run(rank, world, {"shard": shard})
            with quick_plans(seed=0):
                model, optimizer = run.build(make, kind)
                run.train(model, optimizer, 2, 64, steps=range(5))
            with mock.patch.object(
                ProgramOrderQueue, "put", autospec=True, side_effect=ProgramOrderQueue.put
            ) as put:
                run.train(model, optimizer, 2, 64, steps=[5])
            tickets = [call.args[1] for call in put.call_args_list]
            # Of an all-to-all's bytes, as of the others', each rank sends (world - 1) / world.
            moved[kind] = sum(t.nbytes / (world if "owners" in t.label else 1) for t in tickets)
        assert moved[optim.Muon] <= (1 + 1.5 / world) * moved[optim.AdamW]
        assert [each["momentum_buffer"].shape for each in optimizer.state.values()] == [
            (64, 64)
        ] * 2


def test_each_rank_has_its_share_of_the_state_and_the_wire_is_not_padded():
    ranks.run(4, _costs)


def test_a_budget_has_room_for_the_wholes():
    def least(kind):
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
        with pytest.raises(fc.InputError, match="least budget") as refusal:
            fc.parallelize(model, kind(model.parameters()), "auto", budget_bytes=1)
        return int(re.search(r"does is (\d+)", str(refusal.value))[1])

    assert least(optim.Muon) >= least(optim.AdamW) + 2 * 4 * 64 * 64 * 4


@pytest.mark.parametrize("seed", range(20))
def test_owners_are_balanced_and_stay(seed):
    dice = random.Random(seed)
    world, params = dice.randint(1, 9), []
    for index in range(dice.randint(1, 60)):
        shape = torch.Size(dice.choices([1, 7, 64, 300], k=dice.randint(0, 3)))
        traits = {"shape": shape, "numel": shape.numel(), "nbytes": shape.numel() << 10}
        params.append(mock.Mock(index=index, trainable=True, **traits))
    dealt = owners.deal(params, world, {})
    assert dealt == owners.deal(dice.sample(params, len(params)), world, {})
    elements, work = (
        [p.numel * side(p) for p in params] for side in (lambda _: 1, owners._shorter_side)
    )
    costs = [a / sum(elements) + b / sum(work) for a, b in zip(elements, work)]
    loads = [sum(c for p, c in zip(params, costs) if dealt[p] == rank) for rank in range(world)]
    assert max(loads) - min(loads) <= max(costs) + 1e-9
    earlier = owners.deal(params[::2], world, {})
    assert earlier.items() <= owners.deal(params, world, earlier).items()
    rounds = owners.rounds_of(dealt, world)
    stepped = [(p.index, rank) for each in rounds for rank, own in enumerate(each) for p in own]
    assert sorted(stepped) == [(p.index, dealt[p]) for p in params]


class Remembering(Lamb):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            self.state[p].setdefault("past", types.SimpleNamespace(count=0)).count += 1
        super().step()


def _foreign_state(rank, world):
    run = Run(rank, world, MODES["parameters"])
    with quick_plans():
        run.train(*run.build(optimizer=lambda ps: Remembering(ps, 0.1)), steps=range(2))
    with pytest.raises(fc.InputError, match=r"types\.SimpleNamespace; allow it by"):
        fc.release(run.model)
    with torch.serialization.safe_globals([types.SimpleNamespace]):
        fc.release(run.model)
    assert [run.optimizer.state[p]["past"].count for p in run.model.parameters()] == [2] * 7


def test_state_of_a_class_that_torch_would_not_load_is_named_and_not_lost():
    ranks.run(2, _foreign_state)


class Breaking(Lamb):
    def step(self, closure=None):
        if self.param_groups[0]["params"] and self.param_groups[0].get("broken"):
            raise ArithmeticError("no convergence")
        super().step()


def _breaks(rank, world):
    run = Run(rank, world, MODES["optimizer"])
    with quick_plans():
        model, optimizer = run.build(lambda: nn.Linear(6, 3, False), lambda ps: Breaking(ps, 0.1))
    optimizer.param_groups[0]["broken"] = True
    with pytest.raises(fc.FusedCommError if rank else ArithmeticError, match="no convergence"):
        run.train(model, optimizer)


def test_an_error_in_one_owner_s_step_reaches_all_ranks():
    ranks.run(2, _breaks)
