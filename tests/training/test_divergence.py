"""Programs that would end with wrong weights get the right ones, or an error on every rank."""

import copy
import functools
import pickle
import re
import warnings

import pytest
import torch
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusedcomm as fc
from fusedcomm.training.api import training_state
from tests.support import ranks
from tests.support.streams import maybe_simulated
from tests.training.harness import MODES, STEPS, Net, Run, assert_same, outcome, quick_plans
from tests.training.loops import Lion
from tests.training.params.test_placements import EVERY, same_as_ddp

OVERLAPPING = ["replicated, overlap", "optimizer, overlap"]


def trained(rank, world, options, make=Net, optimizer=None, steps=6):
    run = Run(rank, world, options)
    with quick_plans(seed=3):
        model, optimizer = run.build(make, optimizer)
        run.train(model, optimizer, steps=range(steps))
    return run, model, optimizer


# Parameters, buffers and state that change.


def _add(model):
    model.out.more = nn.Parameter(torch.ones(1))
    model.out.register_forward_hook(lambda module, _, y: y * module.more)


def _swap(model):
    torch.utils.swap_tensors(model.gain, nn.Parameter(torch.tensor(2.0)))


CHANGES = {
    "assigned": (
        lambda m: m.load_state_dict(Net().state_dict(), assign=True),
        "'[\\w.]+' was replaced",
    ),
    "a new module": (lambda m: setattr(m, "out", nn.Linear(13, 3)), r"'out\.\w+' was replaced"),
    "added": (
        lambda m: _add(m),
        r"'out\.more'",
    ),
    "swapped": (_swap, "'gain' was swapped"),
}


def _changed(rank, world):
    for change, message in CHANGES.values():
        for mode in ("replicated", "optimizer"):
            run, model, optimizer = trained(rank, world, MODES[mode], steps=0)
            fc.barrier()
            if rank:
                change(model)
            with pytest.raises(fc.FusedCommError, match=f"rank 1: .*{message}.*fc.release"):
                run.train(model, optimizer)


def test_a_parameter_that_is_replaced_on_one_rank_stops_all():
    ranks.run(2, _changed)


def _recovered(run):
    net, optimizer = run.build(optimizer=lambda ps: optim.SGD(ps, 0.1, 0.9))
    run.train(net, optimizer, steps=range(5))
    if run.options is not None:
        fc.barrier()
        out, net.out = net.out, nn.Linear(13, 3)
        with pytest.raises(fc.FusedCommError, match="was replaced or added"):
            net(run.batch(0)).sum().backward()
        net.out = out
        fc.release(net)
        run.wrap(net, optimizer)
    run.train(net, optimizer, steps=range(5, STEPS))


def test_after_that_error_release_loses_nothing():
    ranks.run(2, same_as_ddp, _recovered, ["replicated", "optimizer", "parameters"])


def _harmless(run):
    net, optimizer = run.build(lambda: nn.Sequential(Net(), nn.Tanh()))
    run.train(net, optimizer, steps=range(5))
    run.model[1] = nn.Sigmoid()
    run.model.register_module("teacher", nn.Identity())
    run.model.teacher.unused = nn.Parameter(torch.ones(2))
    optimizer.param_groups[0]["loss"] = float(run.rank)
    run.train(net, optimizer, steps=range(5, STEPS))


def test_a_change_that_trains_nothing_new_is_fine():
    ranks.run(2, same_as_ddp, _harmless, MODES)


@pytest.mark.parametrize("mode", ["replicated", "optimizer"])
def test_a_resized_parameter_is_named(mode):
    run, model, optimizer = trained(0, 1, MODES[mode])
    model.zero_grad()
    model.gain.data = torch.ones(13)
    with pytest.raises(RuntimeError, match=r"'gain' has changed its dtype, device or shape"):
        run.train(model, optimizer)


def _kept_state(what, run):
    net, optimizer = run.build()
    run.train(net, optimizer, steps=range(2))
    state = optimizer.state
    own = state[run.model.out.weight]
    kept = {"state": state, "dict": own, "tensor": own["exp_avg"]}.get(what, own["exp_avg"].data)
    del state, own
    for step in range(2, STEPS):
        run.train(net, optimizer, steps=[step])
        own = kept[run.model.out.weight] if what == "state" else kept
        (own if torch.is_tensor(own) else own["exp_avg"]).mul_(0.5)
        del own


@pytest.mark.parametrize("what", ["state", "dict", "tensor", "alias"])
def test_optimizer_state_that_is_written_through_a_kept_reference(what):
    ranks.run(2, same_as_ddp, functools.partial(_kept_state, what), ["replicated, overlap"])


def _reset_state(run):
    net, optimizer = run.build()
    for step in range(STEPS):
        run.train(net, optimizer, steps=[step])
        model = run.model
        if step == 5 and model.gain in optimizer.state:
            del optimizer.state[model.gain]
            optimizer.state.pop(model.out.weight, None)
            optimizer.state[model.first.bias] = {}


def test_optimizer_state_that_is_reset_under_the_parameter_s_own_key():
    ranks.run(2, same_as_ddp, _reset_state)


def test_a_replaced_module_is_noticed_though_the_model_itself_is_never_called():
    run, model, _ = trained(0, 1, {})
    model.out = nn.Linear(13, 3)
    with pytest.raises(fc.FusedCommError, match=r"'out\.weight' was replaced"):
        model.forward(run.batch(0)).sum().backward()


def _lent(run):
    net, optimizer = run.build()
    torch.manual_seed(5)
    teacher = dict(Net().named_parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        target = torch.func.functional_call(run.model, teacher, run.batch(step))
        (net(run.batch(step)) - target).square().mean().backward()
        optimizer.step()


def test_parameters_that_are_lent_for_one_call_are_no_replacement():
    ranks.run(2, same_as_ddp, _lent, list(MODES)[:4])


@pytest.mark.parametrize("low_address", [0, 1 << 62], ids=["high heap", "low heap"])
def test_shards_cannot_be_tied_by_their_memory_later(monkeypatch, low_address):
    monkeypatch.setattr("fusedcomm.training.params.guard.LOW_ADDRESS", low_address)
    run, model, optimizer = trained(
        0, 1, MODES["optimizer"], lambda: nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    )
    model[0].weight.data = model[1].weight.data
    with pytest.raises(fc.InputError, match="share memory"):
        run.train(model, optimizer)


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("table", torch.arange(4.0))

    def forward(self, x):
        if len(x) > len(self.table):
            self.table = torch.arange(float(len(x)))
        return super().forward(x) + self.table[: len(x), None]


def _growing(rank, world):
    for mode in ("replicated", "replicated, overlap", "parameters"):
        for rows in ((9, 9), (4, 9), (9, 4), (5, 9)):
            run, model, optimizer = trained(rank, world, MODES[mode], Cached, steps=5)
            if rows == (9, 9):
                run.train(model, optimizer, 9, 6)
                assert model.table.equal(torch.arange(9.0))
                continue
            with pytest.raises(fc.MismatchError, match="the buffer 'table' to shape"):
                run.train(model, optimizer, rows[rank], 6)


def test_a_buffer_may_grow_only_on_all_ranks_alike():
    ranks.run(2, _growing)


# Reads and writes that the gate does not see.

READS = {
    "as_tensor": lambda w, x: torch.as_tensor(w, dtype=torch.float64).float(),
    "asarray": lambda w, x: torch.asarray(w, copy=True, requires_grad=False),
    "new_tensor": lambda w, x: x.new_tensor(w),
    "Tensor": lambda w, x: torch.Tensor(w) * 1,
    "vmap": lambda w, x: torch.vmap(torch.tanh)(w),
}


class Peeking(Net):
    """Reads the last layer's weight first unseen, and then as usual."""

    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        peek = READS[self.read](self.out.weight, x).sum(1)
        return super().forward(x) + peek


def _peeking(rank, world):
    for read in READS:

        def loop(run, read=read):
            net, optimizer = run.build(lambda: Peeking(read))
            for step in range(STEPS):
                loss = net(run.batch(step)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        same_as_ddp(rank, world, loop, OVERLAPPING)
        assert (
            "'out.weight' is read unseen" in outcome(loop, rank, world, MODES[OVERLAPPING[0]])[1][0]
        )
        with pytest.raises(fc.FusedCommError, match=r"'out\.weight' was read while freed"):
            trained(rank, world, MODES["parameters"], lambda read=read: Peeking(read))


def test_a_read_below_the_gate_gets_the_current_weights():
    ranks.run(2, _peeking)


@pytest.mark.parametrize("mode", [*OVERLAPPING, "parameters"])
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_one_that_the_first_passes_did_not_show_raises_and_gets_nothing_stale(mode):
    run, model, optimizer = trained(0, 1, MODES[mode])
    for read in READS.values():
        with pytest.raises(RuntimeError, match=r"'out\.weight' was read by a call that cannot"):
            read(model.out.weight, run.batch(0))
    with fc.gathered(model):
        assert torch.tensor(model.out.weight).equal(model.out.weight)
    run.train(model, optimizer)


class Selective(Net):
    def forward(self, x):
        saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.mul.Tensor]
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(super().forward, x, use_reentrant=False, context_fn=contexts)


def _selective(run):
    run.train(*run.build(Selective))


def test_our_work_stays_out_of_the_program_s_dispatch_modes():
    ranks.run(2, same_as_ddp, _selective)


@pytest.mark.parametrize("before", [False, True])
def test_a_step_inside_backward(before):
    def hook(model):
        for parameter in model.parameters():
            own = optim.SGD([parameter], 0.1)
            parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
        return model

    run, model, _ = trained(0, 1, {}, (lambda: hook(Net())) if before else Net, steps=0)
    with pytest.raises(fc.FusedCommError, match="a hook has stepped 'gain' inside backward"):
        (model if before else hook(model))(run.batch(0)).sum().backward()


# Ranks that take different paths.


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, when):
        if when == "forward":
            raise torch.OutOfMemoryError("as if")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise torch.OutOfMemoryError("as if")


def _caught(rank, world, mode, when, retries):
    run, model, optimizer = trained(rank, world, MODES[mode], steps=0)
    scheduler, failing = optim.lr_scheduler.ExponentialLR(optimizer, 0.8), []
    model.out.register_forward_hook(lambda _, x, y: Failing.apply(y, when) if failing else y)
    with quick_plans():
        for step in range(STEPS):
            failing[:] = [True] * (step == 5 + 3 * rank)
            try:
                run.train(model, optimizer, steps=[step])
            except torch.OutOfMemoryError:
                failing.clear()
                run.train(model, optimizer, steps=[step] * retries)
            scheduler.step()
    return run.result()


def _caught_in_each_way(rank, world):
    def loop(run):
        model, optimizer = run.build()
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        for step in range(STEPS):
            run.train(model, optimizer, steps=[step])
            scheduler.step()

    expected, _ = outcome(loop, rank, world, None)
    for mode in ("replicated", "replicated, overlap", "optimizer"):
        for when in ("forward", "backward"):
            assert_same(_caught(rank, world, mode, when, retries=1), expected)
            with pytest.raises(fc.MismatchError, match="skipped a batch, as after a caught"):
                _caught(rank, world, mode, when, retries=0)


def test_a_caught_exception_may_be_retried_but_not_skipped_on_one_rank():
    ranks.run(2, _caught_in_each_way)


def _skipped_step(rank, world, simulate):
    with maybe_simulated(simulate, rank):
        run, model, optimizer = trained(rank, world, MODES["replicated, overlap"])
        model(run.batch(0)).sum().backward()
        if rank:
            optimizer.step()
        with pytest.raises(fc.MismatchError, match=r"step\(\) a different number of times"):
            run.train(model, optimizer, steps=range(2))
            fc.state_dict(model)


@pytest.mark.parametrize("simulate", [False, True])
def test_a_step_that_one_rank_skips(simulate):
    ranks.run(2, _skipped_step, simulate)


ALONE = {
    "fc.clip_grad_norm_": lambda model: fc.clip_grad_norm_(model, 1.0),
    "fc.state_dict": fc.state_dict,
    "fc.gathered": lambda model: fc.gathered(model).__enter__(),
}


def _alone(rank, world, call):
    run = Run(rank, world, MODES["optimizer"])
    model, optimizer = run.build()  # With the probe, whose transfers are no part of the order.
    with pytest.raises(fc.MismatchError, match=f"out of step: .*{call}"):
        for step in range(3):
            model(run.batch(step)).sum().backward()
            if rank == 1:
                ALONE[call](model)
            optimizer.step()


@pytest.mark.parametrize("call", ALONE)
def test_a_collective_call_on_one_rank_is_named_and_aborts_no_process(call):
    ranks.run(3, _alone, call)


def _other_order(rank, world, folder):
    def turned(parameters):
        every = list(parameters)
        return optim.Adam(every[2 * rank :] + every[: 2 * rank], 0.01)

    def loop(run):
        run.train(*run.build(optimizer=turned))

    same_as_ddp(rank, world, loop)
    run = Run(rank, world, {})
    with quick_plans():
        loop(run)
    fc.save_checkpoint(folder, run.model, run.optimizer)
    saved, resumed = run.result(), Run(rank, world, {})
    with quick_plans():
        fc.load_checkpoint(folder, *resumed.build(optimizer=turned))
    assert_same(resumed.result(), saved, tolerance=0)


def test_parameters_in_another_order_on_each_rank(tmp_path):
    ranks.run(2, _other_order, tmp_path)


# Optimizers that only look elementwise.


class Custom(optim.Optimizer):
    def __init__(self, parameters, update):
        super().__init__(parameters, {"lr": 0.1, "size": 1e-8, "steps": 0})
        self.update = update

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for p in group["params"]:
                p.sub_(self.update(p, group), alpha=group["lr"])


def _one_step_size(p, group, start=0):
    if group["steps"] > start:
        group["size"] = min(group["size"] * (1 + p.grad.gt(0).float().mean().item()), 0.01)
    return p.grad.sign() * group["size"]


UPDATES = {
    "centres convolutions": lambda p, _: (
        p.grad - (p.grad.mean((1, 2, 3), True) if p.dim() == 4 else 0)
    ),
    "decays matrices": lambda p, _: p.grad + 0.01 * p * (p.dim() > 1),
    "normalizes large ones": lambda p, _: p.grad / (p.grad.norm() if p.numel() > 4096 else 1),
    "normalizes after a warm-up": lambda p, g: p.grad / (p.grad.norm() if g["steps"] > 100 else 1),
    "has one step size": _one_step_size,
    "skips overflows": lambda p, _: p.grad if p.grad.isfinite().all() else torch.zeros_like(p),
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_optimizer_that_only_looks_elementwise_gets_no_flat_shards(update):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(100, 100))
    optimizer = Custom(model.parameters(), UPDATES[update])
    with pytest.raises(fc.InputError, match="Custom cannot be sharded"):
        fc.parallelize(model, optimizer, "optimizer", declare={Custom: "elementwise"})
    if update == "has one step size":
        with pytest.raises(fc.InputError, match="one parameter depends on others"):
            fc.parallelize(model, optimizer, "optimizer")
    else:
        fc.parallelize(model, optimizer, "optimizer")
        assert training_state(model).stepper.sharded[optimizer].owners


def test_one_that_knows_parameters_by_identity_is_refused_and_a_later_group_is_tried():
    model = Net()
    optimizer = Lion(model.parameters(), 0.1)
    optimizer.no_decay = {id(model.gain)}
    with pytest.raises(fc.InputError, match="by identity"):
        fc.parallelize(model, optimizer, "optimizer")

    model.out.requires_grad_(False)
    optimizer = Custom([model.gain], lambda p, g: p.grad / (p.grad.norm() if "norm" in g else 1))
    fc.parallelize(model, optimizer, "optimizer", declare={Custom: "elementwise"})
    optimizer.add_param_group({"params": model.out.parameters(), "norm": True})
    with pytest.raises(fc.FusedCommError, match="Custom cannot be sharded"):
        model.requires_grad_(True)(torch.ones(6)).sum().backward()


def _logging(run):
    def update(p, group):
        group["size"] = p.grad.norm().item()
        return p.grad

    run.train(*run.build(optimizer=lambda ps: Custom(ps, update)))


def test_one_that_only_logs_a_norm_is_sharded():
    ranks.run(2, same_as_ddp, _logging, ["optimizer", "parameters"])


def _late_coupling(rank, world):
    update = functools.partial(_one_step_size, start=1000)
    run, model, optimizer = trained(
        rank, world, MODES["optimizer"], optimizer=lambda ps: Custom(ps, update)
    )
    optimizer.param_groups[0]["steps"] = 1000
    with pytest.raises(fc.MismatchError, match=r"settings, such as lr, differ.*With shards"):
        run.train(model, optimizer)


def test_one_that_passes_the_trial_is_caught_when_its_settings_part():
    ranks.run(2, _late_coupling)


class Shifting(Lion):
    @torch.no_grad()
    def eval(self):
        for p in self.param_groups[0]["params"]:
            p.mul_(0.5)


def _shifting(run):
    net, optimizer = run.build(optimizer=lambda ps: Shifting(ps, 0.05))
    run.train(net, optimizer)
    optimizer.eval()


def test_an_optimizer_that_moves_the_weights_outside_its_step():
    ranks.run(2, same_as_ddp, _shifting, ["replicated, overlap", "parameters"])


# Copies, DDP on top, and torch's state dicts.


def _copies(rank, world):
    run, model, _ = trained(rank, world, MODES["replicated, overlap"])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with warnings.catch_warnings(action="error"):
            twin(run.batch(0))
            DistributedDataParallel(copy.deepcopy(twin))(run.batch(0)).sum().backward()
        with pytest.warns(match="fusedcomm: this model is a copy"):
            twin(run.batch(0)).sum().backward()
        with quick_plans(), warnings.catch_warnings(action="error"):
            fc.parallelize(twin, None)[0](run.batch(0)).sum().backward()
    with pytest.raises(fc.InputError, match="wrapped in DDP"):
        DistributedDataParallel(model)(run.batch(0))


def test_a_copy_says_that_it_is_not_averaged_and_ddp_on_top_is_refused():
    ranks.run(2, _copies)


def _torch_state_dict(rank, world):
    whole = get_state_dict(*trained(rank, world, {})[1:])
    for mode, options in EVERY.items():
        run, model, optimizer = trained(rank, world, options, steps=0 if "overlap" in mode else 6)
        before = run.result()
        load = functools.partial(
            set_state_dict,
            model,
            optimizer,
            model_state_dict=whole[0],
            optim_state_dict=copy.deepcopy(whole[1]),
        )
        if "replicated" in mode:
            load()
            torch.testing.assert_close(get_state_dict(model, optimizer)[0], whole[0])
            torch.testing.assert_close(
                get_state_dict(model, optimizer)[1]["state"], whole[1]["state"]
            )
            continue
        for call in (load, functools.partial(get_state_dict, model, optimizer)):
            with pytest.raises(fc.FusedCommError, match=r"fc\.state_dict"):
                call()
        assert_same(run.result(), before, tolerance=0)


def test_torch_s_state_dict_calls_round_trip_or_name_ours():
    ranks.run(2, _torch_state_dict)


# The last line of defence.


def _drifting(rank, world, simulate):
    def drift(options):
        def make():
            model = Net()
            model.out.bias.requires_grad_(False)
            return model

        run, model, optimizer = trained(rank, world, options, make, steps=17)
        fc.synchronize(model)
        model.out.bias.data.view(torch.int32)[1] += rank == 1  # The last bit of one element.
        run.train(model, optimizer, steps=range(17))
        fc.state_dict(model)

    message = r"'out\.bias' differs between the ranks. That arose between steps (\d+) and (\d+)"
    with maybe_simulated(simulate, rank):
        for options in ({"wire_dtype": torch.bfloat16}, MODES["optimizer, overlap"]):
            with pytest.warns(match=message) as said:
                drift(options)
            (only,) = [str(each.message) for each in said if "fusedcomm" in str(each.message)]
            first, last = map(int, re.search(message, only).groups())
            assert first <= 17 < last <= first + 17
        with warnings.catch_warnings(action="error"):
            drift({"drift": "off"})
        with pytest.raises(fc.MismatchError, match=message):
            drift({"drift": "error", "overlap_forward": True})


@pytest.mark.parametrize(("world", "simulate"), [(3, False), (2, True)])
def test_weights_that_differ_by_one_bit_are_reported_on_every_rank(world, simulate):
    ranks.run(world, _drifting, simulate)
