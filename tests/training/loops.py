"""Training loops that are valid with DDP. Each must give DDP's result in the modes it lists."""

import collections
import contextlib
import copy
import io
import threading
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from tests.training.harness import MODES, REPLICATED, STEPS, WHOLE, Net

LOOPS = {}
OVERLAP, SHARDED_OVERLAP = "replicated, overlap", "optimizer, overlap"


class Loop(NamedTuple):
    function: object
    modes: list
    tolerance: float
    gives_up: dict  # By mode, part of the one warning that it must give.


def loop(modes=MODES, tolerance=1e-5, gives_up=None, gathers_too=False):
    said = {OVERLAP: gives_up, SHARDED_OVERLAP: gives_up if gathers_too else None}

    def register(function):
        LOOPS[function.__name__] = Loop(function, list(modes), tolerance, said)
        return function

    return register


class Lion(optim.Optimizer):
    """Elementwise, but unknown to fusedcomm."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                p.sub_(
                    momentum.lerp(p.grad, 0.1).tanh(), alpha=group["lr"] * getattr(p, "scale", 1)
                )
                momentum.lerp_(p.grad, 0.01)


class Lamb(optim.Optimizer):
    """It needs whole parameters, and counts its steps in its groups."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for p in (each for each in group["params"] if each.grad is not None):
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                update = momentum.lerp_(p.grad, 0.1) / (1 - 0.9 ** group["step"])
                p.sub_(update * (p.norm() + 0.1) / (update.norm() + 0.1), alpha=group["lr"])


def _loss(run, model, step, *shape):
    return model(run.batch(step, *shape)).square().mean()


@loop()
def plain_sgd(run):
    run.train(*run.build(optimizer=lambda ps: optim.SGD(ps, 0.1)))


@loop()
def several_optimizers(run):
    torch.manual_seed(run.rank)
    model = Net().to(run.device)
    optimizers = [
        optim.SGD(model.out.parameters(), 0.1, momentum=0.9, nesterov=True),
        optim.Adam(model.middle.parameters(), 0.01, foreach=True),
        optim.RMSprop([model.first.weight], 0.003),
        optim.Adagrad([model.first.bias, model.gain], 0.05, initial_accumulator_value=0.1),
    ]
    model = run.wrap(model, optimizers)
    for step in range(STEPS):
        _loss(run, model, step).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@loop()
def fused_adamw(run):
    run.train(*run.build(optimizer=lambda ps: optim.AdamW(ps, 0.01, fused=True)))


@loop()
def adafactor(run):
    run.train(*run.build(optimizer=lambda ps: optim.Adafactor(ps, 0.01)))


@loop(gives_up="Lion is not known")
def unknown_optimizer(run):
    def make():
        model = Net()
        model.gain.scale = 3
        return model

    run.train(*run.build(make, lambda ps: Lion(ps, 0.05)))


@loop()
def groups_and_schedulers(run):
    torch.manual_seed(run.rank)
    model = Net().to(run.device)
    groups = [{"params": model.out.parameters(), "lr": torch.tensor(0.03), "weight_decay": 0.3}]
    groups.append({"params": model.middle.parameters(), "lr": 0.01})
    optimizer = optim.AdamW(groups, foreach=False)
    earlier = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    wrapped = run.wrap(model, optimizer)
    later = optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    for step in range(STEPS):
        wrapped.zero_grad()
        _loss(run, wrapped, step).backward()
        optimizer.step()
        if step < 7:
            earlier.step(), later.step()
        elif step == 7:
            optimizer.add_param_group({"params": model.first.parameters(), "lr": 0.02})


@loop()
def every_way_to_zero(run):
    model, optimizer = run.build()
    ways = [
        lambda: optimizer.zero_grad(set_to_none=False),
        lambda: model.zero_grad(set_to_none=False),
        model.zero_grad,
        lambda: [setattr(p, "grad", None) for p in model.parameters()],
        lambda: None,
    ]
    for step in range(3 * len(ways)):
        loss = _loss(run, model, step)
        if step % 2:
            ways[step % len(ways)]()
        loss.backward()
        optimizer.step()
        if not step % 2:
            ways[step % len(ways)]()


@loop()
def stock_clipping(run):
    model, optimizer = run.build()
    for step in range(STEPS):
        optimizer.zero_grad()
        _loss(run, model, step).backward()
        run.see(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()


@loop()
def our_clipping(run):
    model, optimizer = run.build(optimizer=lambda ps: optim.SGD(ps, 0.5))
    for step in range(STEPS + 2):
        if step != 6:
            optimizer.zero_grad()
        _loss(run, model, step).backward()
        run.see(run.clip(0.1, {7: float("inf"), 8: 1}.get(step, 2)))
        if step == 9:
            run.see(run.clip(0.05))
        optimizer.step()


def _scaled(run, fused):
    model, optimizer = run.build(optimizer=lambda ps: optim.SGD(ps, 0.1, 0.9, fused=fused))
    kind = torch.device(run.device).type
    scaler = torch.amp.GradScaler(kind, init_scale=64.0, growth_interval=4)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast(kind, torch.bfloat16):
            loss = model(run.batch(step)).float().square().mean()
        # One element overflows on one rank, and so reaches one shard.
        overflows = step in (2, 7) and run.rank == 1
        spike = torch.tensor([1.0, 1.0, float("inf") if overflows else 1.0], device=run.device)
        handle = run.model.out.bias.register_hook(spike.mul)
        scaler.scale(loss).backward()
        handle.remove()
        if not fused:
            scaler.unscale_(optimizer)
            run.clip(1.0)
        scaler.step(optimizer)
        scaler.update()
        run.see(scaler.get_scale())


@loop(tolerance=2e-3)
def autocast_and_scaler(run):
    _scaled(run, fused=False)


@loop(tolerance=2e-3)
def scaler_with_a_fused_optimizer(run):
    _scaled(run, fused=True)


@loop()
def accumulation(run):
    model, optimizer = run.build()
    for step in range(STEPS):
        for micro in range(step % 4):
            with model.no_sync() if step % 3 else contextlib.nullcontext():
                loss = _loss(run, model, 100 + 10 * step + micro)
            loss.backward()  # It is the forward pass that counts.
        _loss(run, model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


@loop()
def two_forwards_and_a_skipped_step(run):
    model, optimizer = run.build()
    for step in range(STEPS):
        (_loss(run, model, step) + _loss(run, model, 50 + step)).backward()
        if step != 6:
            optimizer.step()
        if step == 7:
            optimizer.step()
        optimizer.zero_grad()


class Branches(Net):
    def __init__(self):
        super().__init__()
        self.sometimes, self.never = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, extra):
        y = super().forward(x)
        return self.sometimes(y) if extra else y


def _branching(run, taken):
    model, optimizer = run.build(Branches, find_unused_parameters=True)
    for step in range(STEPS + 2):
        optimizer.zero_grad()
        model(run.batch(step), taken(step)).square().mean().backward()
        optimizer.step()
        if step % 4 == 3:
            run.see([p.grad is None for p in run.model.parameters()])


@loop(WHOLE)
def unused_on_one_rank(run):
    _branching(run, lambda step: step % 3 == run.rank)


@loop()
def unused_on_all_ranks(run):
    _branching(run, lambda step: step in (5, 6, 9))


class Language(nn.Module):
    """Tied and frozen weights, attention that reads its child's, a view that outlives its call."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.positions = nn.Parameter(torch.randn(5, 8))
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.layer = nn.TransformerEncoderLayer(8, 2, 9, 0.0, batch_first=True)
        self.empty = nn.Parameter(torch.zeros(0), requires_grad=False)

    def forward(self, x):
        positions = self.positions.unsqueeze(0)
        hidden = self.embed((x.abs() * 4).long() % 11)
        return self.head(self.layer(self.frozen(hidden + positions)))


@loop()
def tied_frozen_and_attention(run):
    # With a batch of one, the gradient of `positions` shares memory with one still in use.
    run.train(*run.build(Language, lambda ps: optim.SGD(ps, 0.02, 0.9)), 1, 5)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.normal = nn.Linear(6, 5).double(), nn.Linear(5, 5)
        self.narrow = nn.Linear(5, 3).bfloat16()
        self.phase = nn.Parameter(torch.randn(3, dtype=torch.complex64))

    def forward(self, x):
        return (
            self.narrow(self.normal(self.wide(x.double()).float()).bfloat16()).float() * self.phase
        ).abs()


@loop(tolerance=2e-2)
def mixed_dtypes(run):
    run.train(*run.build(Mixed, lambda ps: optim.SGD(ps, 0.05)))


def _convolutional():
    layers = [nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 4, 2), nn.Flatten()]
    head = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 3))  # It reads its buffers.
    return nn.Sequential(*layers, head).to(memory_format=torch.channels_last)


@loop()
def buffers_channels_last_and_evaluation(run):
    model, optimizer = run.build(_convolutional, lambda ps: optim.SGD(ps, 0.05, 0.9))
    for step in range(STEPS):
        run.train(model, optimizer, 4, 3, 5, 5, steps=[step])
        run.see(run.model[1].running_mean)
        if step % 3 == 2:
            with torch.inference_mode() if run.options is not None else torch.no_grad():
                run.see(model.eval()(run.batch(99, 2, 3, 5, 5)))
            model.train()


class _ShareMean(torch.autograd.Function):
    """Like SyncBatchNorm, which needs a GPU: a collective of its own in each pass."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(total := x.clone())
        return total

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(total := gradient.clone())
        return total


class Synchronized(Net):
    def forward(self, x):
        hidden = self.first(x)
        hidden = hidden - _ShareMean.apply(hidden.mean(0)) / dist.get_world_size()
        return self.out(self.gain * self.middle(hidden.tanh()))


@loop()
def collectives_of_the_program(run):
    model, optimizer = run.build(Synchronized, lambda ps: optim.SGD(ps, 0.1))
    for step in range(STEPS):
        optimizer.zero_grad()
        (loss := _loss(run, model, step)).backward()
        dist.all_reduce(total := loss.detach().clone())
        optimizer.step()
        run.see(total)


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.shared, self.frozen = nn.Linear(13, 13), nn.Linear(13, 13).requires_grad_(False)
        self.reentrant = reentrant

    def forward(self, x):
        hidden = self.middle(self.first(x))
        for _ in range(2):
            block = lambda h: self.frozen(self.shared(h)).tanh()  # noqa: E731
            hidden = checkpoint(block, hidden, use_reentrant=self.reentrant)
        return checkpoint(lambda h: self.out(self.gain * h), hidden, use_reentrant=self.reentrant)


@loop()
def reentrant_checkpoints(run):
    run.train(*run.build(lambda: Checkpointed(True), static_graph=True))


@loop()
def other_checkpoints(run):
    run.train(*run.build(lambda: Checkpointed(False)))


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, gradient):
        x, gain = ctx.saved_tensors
        return gradient * gain, (gradient * x).sum()


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(13, 13)

    def forward(self, x, rounds):
        hidden = self.middle(self.first(x))
        for _ in range(rounds):
            hidden = self.again(hidden).tanh()
        return self.out(_Scale.apply(hidden, self.gain))


@loop()
def a_custom_function_and_more_uses_than_observed(run):
    model, optimizer = run.build(Recurrent)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(run.batch(step), 1 + step // 3).square().mean().backward()
        optimizer.step()


@loop(WHOLE)
def rank_0_alone_evaluates_and_saves(run):
    model, optimizer = run.build(
        lambda: nn.Sequential(Net(), nn.BatchNorm1d(3)), lambda ps: optim.SGD(ps, 0.1, 0.9)
    )

    def saved(value):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    readers = [
        lambda net: net.eval()(run.batch(0)),
        lambda net: saved(net.state_dict())["0.out.weight"],
        lambda net: copy.deepcopy(net)[0].out.weight,
        lambda net: saved(net)[0](run.batch(0)),
        lambda net: net[0].middle.weight.data,
        lambda net: torch._foreach_norm(list(net.parameters()))[1],
        lambda net: torch.func.vmap(net[0])(run.batch(0)),
    ]
    for step in range(4 + len(readers)):
        run.train(model, optimizer, steps=[step])
        if run.rank == 0 and step >= 4:
            with torch.no_grad():
                run.see(readers[step - 4](run.model))
            model.train()


@loop(WHOLE)
def reads_from_other_contexts(run):
    model, optimizer = run.build()

    def read():
        run.see(run.model.out.weight * 1)

    for step in range(STEPS):
        run.train(model, optimizer, steps=[step])
        if step % 3 == 0:
            with torch.inference_mode():
                read()
        elif step % 3 == 1:
            with torch.autocast(torch.device(run.device).type):
                read()
        else:
            threads = [threading.Thread(target=read) for _ in range(3)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]


@loop(WHOLE)
def edited_weights(run):
    model, optimizer = run.build()
    for step in range(STEPS):
        run.train(model, optimizer, steps=[step])
        run.model.middle.weight.data.clamp_(-0.1, 0.1)
        if step == 6:
            run.model.load_state_dict({k: v / 2 for k, v in run.model.state_dict().items()})


@loop(WHOLE, gives_up="has an alias", gathers_too=True)
def an_earlier_alias(run):
    model, optimizer = run.build()
    kept = run.model.out.weight.data
    for step in range(STEPS):
        run.train(model, optimizer, steps=[step])
        run.see(kept)


@loop(REPLICATED, gives_up="holds on to the gradient")
def a_kept_gradient(run):
    model, optimizer = run.build()
    _loss(run, model, 0).backward()
    kept = run.model.out.weight.grad
    for step in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        _loss(run, model, step).backward()
        run.see(kept)
        optimizer.step()


@loop(REPLICATED)
def the_state_of_the_optimizer(run):
    model, optimizer = run.build()
    for step in range(STEPS):
        run.train(model, optimizer, steps=[step])
        if step == 5:
            run.see(optimizer.state[run.model.out.weight]["exp_avg"])
        elif step == 6:
            saved = copy.deepcopy(optimizer.state_dict())
        elif step == 7:
            optimizer.load_state_dict(saved)
        elif step == 8:
            run.see(copy.deepcopy(optimizer).state_dict()["state"][0]["exp_avg"])
            assert type(optimizer) is optim.AdamW
        elif step == 9:
            optimizer.state = collections.defaultdict(dict)


@loop()
def a_closure(run):
    model, optimizer = run.build()
    for step in range(STEPS):

        def closure(step=step):
            optimizer.zero_grad()
            (loss := _loss(run, model, step)).backward()
            return loss

        run.see(optimizer.step(closure))


@loop(REPLICATED, gives_up="step hooks")
def hooks_of_the_program(run):
    model, optimizer = run.build()
    optimizer.register_step_post_hook(lambda *_: run.see(len(run.seen)))
    run.train(model, optimizer)


def _clamp(parameter):
    parameter.grad.clamp_(0, 1)


@loop(gives_up="holds on to the gradient")
def a_hook_that_edits_a_gradient(run):
    model, optimizer = run.build(optimizer=lambda ps: optim.SGD(ps, 0.1))
    run.model.out.bias.register_post_accumulate_grad_hook(_clamp)
    run.train(model, optimizer)


class Special(nn.Parameter):
    pass


def _with_a_subclass():
    model = Net()
    model.gain = Special(model.gain.data)
    return model


@loop(REPLICATED, gives_up="subclass of Parameter")
def a_parameter_subclass(run):
    model, optimizer = run.build(_with_a_subclass)
    run.train(model, optimizer)
    assert type(run.model.gain) is Special


@loop(WHOLE, gives_up="is scripted", gathers_too=True)
def scripted(run):
    run.train(*run.build(lambda: torch.jit.script(Net())))


@loop()
def compiled(run):
    torch.compiler.reset()
    model, optimizer = run.build()
    run.train(model, optimizer, steps=range(6))
    if run.options is not None:
        model = torch.compile(model, backend="aot_eager")
    run.train(model, optimizer, steps=range(6, STEPS))


class PartlyCompiled(Net):
    def forward(self, x):
        return self.out(_compiled(self.first(x), self.middle.weight, self.middle.bias) * self.gain)


@torch.compile(backend="aot_eager")
def _compiled(x, weight, bias):
    return nn.functional.linear(x, weight, bias).tanh()


@loop()
def a_compiled_function(run):
    torch.compiler.reset()
    run.train(*run.build(PartlyCompiled))


class Mapped(Net):
    def forward(self, x):
        hidden = self.gain * self.middle(self.first(x))
        return torch.vmap(lambda row: hidden @ row)(self.out.weight).t() + self.out.bias


@loop(WHOLE, gives_up="'out.weight' is read unseen", gathers_too=True)
def a_read_that_gets_past_the_guard(run):
    run.train(*run.build(Mapped))


@loop(REPLICATED, gives_up="another parallelized model")
def one_optimizer_over_two_models(run):
    torch.manual_seed(0)
    head, body = nn.Linear(3, 3).to(run.device), Net().to(run.device)
    optimizer = optim.SGD([*body.parameters(), *head.parameters()], 0.1)
    second, first = run.wrap(head, None), run.wrap(body, optimizer)
    run.train(nn.Sequential(first, second), optimizer)
    run.see(head.weight)
