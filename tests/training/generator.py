"""Draws a model and a training loop from a seed, and compares fusedcomm's result with DDP's.

python -m tests.training.generator FIRST COUNT runs many, and prints those that differ.
"""

import contextlib
import os
import random
import sys
import traceback
from typing import NamedTuple

import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import fusedcomm as fc
from tests.support import ranks
from tests.support.delays import delayed
from tests.training.harness import assert_same, outcome
from tests.training.loops import Lamb, Lion

WIDTH, STEPS = 6, 9
PLACEMENTS = ("none", "optimizer", "parameters")
OPTIMIZERS = {
    "sgd": lambda ps: optim.SGD(ps, 0.05),
    "momentum": lambda ps: optim.SGD(ps, 0.03, 0.9, weight_decay=0.01),
    "adamw": lambda ps: optim.AdamW(ps, 0.01, eps=1e-3),
    "adam, foreach": lambda ps: optim.Adam(ps, 0.01, eps=1e-3, foreach=True),
    "adagrad": lambda ps: optim.Adagrad(ps, 0.05, initial_accumulator_value=0.1),
    "lion": lambda ps: Lion(ps, 0.02),
    "lamb": lambda ps: Lamb(ps, 0.02),
    "adafactor": lambda ps: optim.Adafactor(ps, 0.01, eps=(1e-2, 1e-3)),
}
DECLARED = {"lion": {Lion: "elementwise"}, "lamb": {Lamb: "per-parameter"}}


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.inner(x.view(-1, 2, 1, 3)).flatten(1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(WIDTH, 2)

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]


BLOCKS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "mlp": lambda: nn.Sequential(nn.Linear(WIDTH, 37), nn.Tanh(), nn.Linear(37, WIDTH)),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "convolution": Convolution,
    "attention": Attention,
}


class Case(NamedTuple):
    world: int
    blocks: list  # Their kinds.
    calls: list  # Which block each call runs, and how: "plain", "checkpoint" or "sometimes".
    tied: bool  # Whether the head has the weight of the first layer.
    outside: bool  # Whether the loop calls the head by itself.
    frozen: dict  # By block, the step before which it is unfrozen.
    optimizers: list
    muon: bool  # Whether Muon takes the matrices that are outside the blocks.
    scheduled: bool
    micro_batches: int
    no_sync: bool
    clip: float | None
    zeroing: str
    evaluates: bool
    released_at: int | None
    options: dict
    plan_seed: int | None
    delay_seed: int | None
    clip_by: str
    scaled: bool
    compiled: bool  # Whether the blocks are.


def draw(seed):
    dice = random.Random(seed)
    blocks = dice.choices(list(BLOCKS), k=dice.randint(1, 5))
    order = list(range(len(blocks)))
    order += dice.choices(order, k=dice.choice([0, 0, 1, 2]))
    dice.shuffle(order)
    ways = ["plain"] * 4 + ["checkpoint", "sometimes"]
    calls = [(at, "plain" if blocks[at] == "batch norm" else dice.choice(ways)) for at in order]
    tied = dice.random() < 0.3
    mixed = {f"blocks.{at}": dice.choice(PLACEMENTS) for at in range(len(blocks))}
    mixed |= {"": dice.choice(PLACEMENTS)} | ({} if tied else {"head": dice.choice(PLACEMENTS)})
    shard = dice.choice([*PLACEMENTS, mixed, mixed, mixed, "auto"])
    optimizers = dice.choices(list(OPTIMIZERS), k=dice.choice([1, 1, 2]))
    declared = [DECLARED.get(name, {}) for name in optimizers if dice.random() < 0.5]
    options = {"declare": {kind: way for each in declared for kind, way in each.items()}}
    if dice.random() < 0.25 and "batch norm" not in blocks:  # Its buffers would stay wide.
        shard = "parameters"
        options |= {"param_dtype": torch.bfloat16, "wire_dtype": torch.float32}
    options |= {"shard": shard, "overlap_forward": dice.random() < 0.6, "drift": "error"}
    return Case(
        world=dice.choice([2, 2, 2, 3, 4]),
        blocks=blocks,
        calls=calls,
        tied=tied,
        outside=dice.random() < 0.2,
        frozen={at: dice.choice([2, 6, STEPS]) for at in order if dice.random() < 0.15},
        optimizers=optimizers,
        muon=dice.random() < 0.15,
        scheduled=dice.random() < 0.4,
        micro_batches=dice.choice([1, 1, 2, 3]),
        no_sync=dice.random() < 0.6,
        clip=dice.choice([None, None, 2.0, float("inf")]),
        zeroing=dice.choice(["before", "between", "after", "in place", "by the model"]),
        evaluates=dice.random() < 0.3,
        released_at=dice.choice([None] * 6 + [3, 7]),
        options=options,
        plan_seed=None if shard == "auto" or dice.random() < 0.2 else seed,
        delay_seed=seed if dice.random() < 0.3 else None,
        clip_by=dice.choice(["ours", "norm", "norm", "two calls", "value"]),
        scaled=dice.random() < 0.25,
        compiled=dice.random() < 0.08,
    )


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.head, self.first = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(BLOCKS[kind]() for kind in case.blocks)
        if case.tied:
            self.head.weight = self.first.weight

    def forward(self, x, step, with_head=True):
        x = self.first(x)
        for at, way in self.case.calls:
            if way == "checkpoint":
                x = x + checkpoint(self.blocks[at], x, use_reentrant=False).tanh()
            elif way == "plain" or step % 3 == 2:
                x = x + self.blocks[at](x).tanh()
        return self.head(x) if with_head else x


@contextlib.contextmanager
def computing_in(dtype, model):
    """What `param_dtype` is to equal: rounded copies of the weights, which pass gradients on."""
    places = [(m._parameters, *each) for m in model.modules() for each in m._parameters.items()]
    copies = {p: p.to(dtype) for p in model.parameters()} if dtype else {}
    for own, name, p in places:
        own[name] = copies.get(p, p)
    yield
    for own, name, p in places:
        own[name] = p


def clip(case, run):
    parameters = list(run.model.parameters())
    if case.clip_by == "ours":
        run.see(run.clip(0.5, case.clip))
    elif case.clip_by == "norm":
        run.see(nn.utils.clip_grad_norm_(parameters, 0.5, case.clip))
    elif case.clip_by == "value":
        nn.utils.clip_grad_value_(parameters, 0.1)
    else:
        gradients = [p.grad for p in parameters if p.grad is not None]
        run.see(norm := nn.utils.get_total_norm(gradients, case.clip))
        nn.utils.clip_grads_with_norm_(parameters, 0.5, norm)


def train(case, run):
    torch.manual_seed(run.rank)
    model, ours = Model(case).to(run.device), run.options is not None
    matrices = dict.fromkeys([model.first.weight, model.head.weight] if case.muon else [])
    every = [p for p in model.parameters() if p not in matrices]
    narrow = None if ours else case.options.get("param_dtype")
    count = len(case.optimizers)
    optimizers = [OPTIMIZERS[name](every[at::count]) for at, name in enumerate(case.optimizers)]
    optimizers += [optim.Muon(list(matrices), 0.01)] if matrices else []
    schedulers = [optim.lr_scheduler.ExponentialLR(o, 0.9) for o in optimizers if case.scheduled]
    scaler = torch.amp.GradScaler(torch.device(run.device).type, 64.0, enabled=case.scaled)
    if case.compiled and ours:
        torch.compiler.reset()
        for block in model.blocks:
            block.compile(backend="aot_eager")
    # DDP averages only what is trained when it is made, so for it blocks are frozen afterwards.
    net = None if ours else run.wrap(model, optimizers, find_unused_parameters=True)
    for at in case.frozen:
        model.blocks[at].requires_grad_(False)
    net = net or run.wrap(model, optimizers)

    def zero(when):
        for each in optimizers if case.zeroing == when else ():
            each.zero_grad(set_to_none=when != "in place")

    def loss_of(batch, step):
        if ours and case.outside:
            return model.head(net(batch, step, with_head=False)).square().mean()
        return net(batch.to(narrow), step).square().mean()

    for step in range(STEPS):
        if ours and step == case.released_at:
            fc.release(model)
            run.wrap(model, optimizers)
        for at in (at for at, when in case.frozen.items() if when == step):
            model.blocks[at].requires_grad_(True)
        zero("before")
        for micro in range(case.micro_batches):
            last = micro == case.micro_batches - 1
            with (
                net.no_sync() if case.no_sync and not last else contextlib.nullcontext(),
                computing_in(narrow, model),
            ):
                loss = loss_of(run.batch(10 * step + micro, 5, WIDTH), step)
                zero("between" if not micro else None)
                scaler.scale(loss).backward()
        if case.clip:
            for each in optimizers:
                scaler.unscale_(each)
            clip(case, run)
        for each in optimizers:
            scaler.step(each)
        scaler.update()
        for each in schedulers:
            each.step()
        zero("after"), zero("in place")
        if case.zeroing == "by the model":
            model.zero_grad()
        if case.evaluates and step % 4 == 1:
            with torch.no_grad(), computing_in(narrow, model):
                run.see(net.eval()(run.batch(999, 3, WIDTH).to(narrow), step))
            net.train()


def check(rank, world, seeds, simulate=False, device="cpu"):
    for seed in seeds:
        case = draw(seed)
        loop = lambda run, case=case: train(case, run)  # noqa: E731
        try:
            expected, _ = outcome(loop, rank, world, None, device=device)
            slow = case.delay_seed is not None
            with delayed(case.delay_seed + rank, device) if slow else contextlib.nullcontext():
                actual, said = outcome(
                    loop, rank, world, case.options, simulate, case.plan_seed, device
                )
            # In bf16, which Muon also computes in, the last bit of a sum can tip a rounding.
            rounds = case.muon or "param_dtype" in case.options
            assert_same(actual, expected, 2e-2 if rounds else 1e-4)
            assert all("overlap_forward is given up" in each for each in said), said
        except Exception as error:
            error.add_note(f"seed {seed}: {case}")
            raise


def by_world(seeds):
    groups = {}
    for seed in seeds:
        groups.setdefault(draw(seed).world, []).append(seed)
    return groups


def main(first, count):
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # DDP remarks on each model that uses all it has.
    failed = 0
    for world, seeds in by_world(range(first, first + count)).items():
        while seeds:
            batch, seeds = seeds[:20], seeds[20:]
            try:
                ranks.run(world, check, batch, deadline=600)
            except AssertionError as error:
                failed += 1
                print(traceback.format_exception_only(error)[0][:6000], flush=True)
                done = next(
                    (at for at, s in enumerate(batch) if f"seed {s}:" in str(error)), len(batch)
                )
                seeds = batch[done + 1 :] + seeds
    print(f"{count - failed} of {count} give DDP's result")
    return failed


if __name__ == "__main__":
    from tests.training import generator  # Under the name by which the ranks can find it.

    sys.exit(bool(generator.main(*map(int, sys.argv[1:]))))
