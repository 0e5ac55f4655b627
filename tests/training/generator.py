"""Draws a model and a training loop from a seed, and compares fusedcomm's result with DDP's.

python -m tests.training.generator FIRST COUNT runs many, and prints those that differ.
"""

import contextlib
import copy
import functools
import math
import os
import random
import signal
import sys
import tempfile
import traceback
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fusedcomm as fc
from tests.support import ranks
from tests.support.delays import delayed
from tests.training.harness import assert_same, outcome
from tests.training.loops import Lamb, Lion

WIDTH, STEPS, ROWS = 6, 9, 6000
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
# Large enough to be rounded on the int8 wire.
WIDE = lambda: nn.Sequential(nn.Linear(WIDTH, 200), nn.Tanh(), nn.Linear(200, WIDTH))  # noqa: E731
MOMENTS = "forward", "backward", "step"  # After each of which a signal may come.


class Case(NamedTuple):
    world: int
    blocks: list  # Their kinds.
    calls: list  # Which block each call runs, and how: "plain", "checkpoint", "sometimes", or
    # "routed": as often as this rank's data has it.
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
    experts: list | None = None  # By rank, the names of its local layers.
    spike: tuple | None = None  # Its step, and whether it is "clipped", "skipped" or "infinite".
    saving: str | None = None  # "checkpoint", "background", "state dict", "weights", or a moment.
    saved_at: int = 0
    rolled_back_at: int = 0
    table: str | None = None  # An embedding: "plain", "tied" to a head, "indexed" or "sparse".


def draw(seed):
    """The edges of a job have dice of their own, so a new one leaves each seed's model as it is."""
    case, dice = _draw_loop(seed), random.Random(f"edges {seed}")
    options, narrow = case.options, "param_dtype" in case.options
    if dice.random() < 0.3:
        calls = [
            (at, "routed" if case.blocks[at] != "batch norm" and dice.random() < 0.5 else way)
            for at, way in case.calls
        ]
        case = case._replace(calls=calls)
    if dice.random() < 0.3 and not narrow:
        by_id = [[f"{rank}-{at}" for at in range(dice.randint(0, 2))] for rank in range(case.world)]
        case = case._replace(experts=dice.choice([by_id, by_id, [["a", "b"]] * case.world]))
    by_value = case.clip and case.clip_by == "value"
    if dice.random() < 0.4:
        fates = [
            "skipped",
            *["clipped"] * bool(case.clip) * 2,
            *["infinite"] * (case.scaled and not by_value) * 2,
        ]
        case = case._replace(spike=(dice.randrange(STEPS - 1), dice.choice(fates)))
    linear = {"sgd", "momentum"}.issuperset(case.optimizers) and not (case.muon or narrow)
    if dice.random() < 0.6 and linear and not by_value:  # Others magnify rounding.
        case = case._replace(options=options | {"wire_dtype": torch.int8, "error_feedback": True})
    if dice.random() < 0.5:
        whole = options["shard"] in ("none", "optimizer")
        saving = dice.choice(
            ["checkpoint", "background", "state dict", *MOMENTS, *["weights"] * whole * 2]
        )
        at = dice.randrange(STEPS - 2)
        back = dice.randrange(at + 1, STEPS)
        case = case._replace(saving=saving, saved_at=at, rolled_back_at=back)
    if (dice := random.Random(f"tables {seed}")).random() < 0.3 and not narrow:
        case = case._replace(table=dice.choice(["plain", "tied", "indexed", "sparse"]))
    if case.table == "sparse":  # torch neither clips such a gradient, nor steps it with most.
        spike = None if case.spike and case.spike[1] == "clipped" else case.spike
        options = case.options | {"declare": {}}
        case = case._replace(optimizers=["sgd"], clip=None, spike=spike, options=options)
    return case


def _draw_loop(seed):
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
    def __init__(self, case, rank):
        super().__init__()
        self.case, self.rank = case, rank
        names = case.experts[rank] if case.experts else ()
        self.experts = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in names})
        local = [f"experts.{name}" for name in self.experts.state_dict()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, local)
        self.head, self.first = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(BLOCKS[kind]() for kind in case.blocks)
        self.wide = WIDE() if "error_feedback" in case.options else None
        if case.tied:
            self.head.weight = self.first.weight
        if case.table:
            self.table = nn.Embedding(ROWS, WIDTH, padding_idx=0, sparse=case.table == "sparse")
        if case.table == "tied":
            self.scores = nn.Linear(WIDTH, ROWS, bias=False)
            self.scores.weight = self.table.weight

    def forward(self, x, step, with_head=True):
        ids, x = (x[:, 0] * 20).long().clamp(0, ROWS - 1), self.first(x)
        if self.case.table:
            x = x + self.table(ids).tanh()
        if self.case.table == "indexed" and step in (2, 7):
            x = x + self.table.weight[-1 - self.rank].tanh()
        if self.wide is not None:
            x = x + self.wide(x)
        for expert in [*self.experts.values()][: (step + self.rank) % 3]:
            x = x + expert(x).tanh()
        for at, way in self.case.calls:
            if way == "checkpoint":
                x = x + checkpoint(self.blocks[at], x, use_reentrant=False).tanh()
            elif way == "routed":
                for _ in range((step // 2 + self.rank + at) % 3):
                    x = x + self.blocks[at](x).tanh()
            elif way == "plain" or step % 3 == 2:
                x = x + self.blocks[at](x).tanh()
        if self.case.table == "tied":
            x = x + self.scores(x.tanh()).tanh()[:, :60].unflatten(1, (WIDTH, -1)).mean(2)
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


class Snapshot:
    """A save that the loop later rolls back to. Under DDP it is a copy in memory."""

    def __init__(self, case, run, folder):
        self.way, self.run, self.folder = case.saving, run, folder
        self.in_memory = run.options is None or self.way == "weights"
        self.handle = None

    def save(self, *_):
        model, optimizers = self.run.model, self.run.optimizer
        if self.in_memory:
            self.parts = [model, *([] if self.way == "weights" else optimizers)]
            self.state = copy.deepcopy([each.state_dict() for each in self.parts])
        elif self.way == "state dict":
            self.state = fc.state_dict(model, optimizers)
        elif self.way == "background":
            self.handle = fc.save_checkpoint(self.folder, model, optimizers, wait=False)
        else:
            fc.save_checkpoint(self.folder, model, optimizers)

    def save_on_a_signal(self):
        before = signal.signal(signal.SIGUSR1, self.save)
        signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, before)

    def load(self):
        if self.handle is not None:
            self.handle.wait()
        if self.in_memory:
            for each, state in zip(self.parts, self.state):
                each.load_state_dict(state)
        elif self.way == "state dict":
            fc.load_state_dict(self.run.model, self.run.optimizer, self.state)
        else:
            fc.load_checkpoint(self.folder, self.run.model, self.run.optimizer)


def _norm_over_all_ranks(model, order):
    """What clipping is to equal with local parameters. Under DDP, each rank would have its own."""
    norms = {False: [0.0], True: [0.0]}
    for name, p in model.named_parameters():
        norms[name.startswith("experts")] += [] if p.grad is None else [p.grad.norm(order).item()]
    dist.all_gather_object(local := [None] * dist.get_world_size(), norms[True])
    return torch.tensor([*norms[False], *(norm for own in local for norm in own)]).norm(order)


def clip(case, run):
    parameters = list(run.model.parameters())
    if case.experts and run.options is None and case.clip_by != "value":
        run.see(norm := _norm_over_all_ranks(run.model, case.clip))
        nn.utils.clip_grads_with_norm_(parameters, 0.5, norm)
    elif case.clip_by == "ours":
        run.see(run.clip(0.5, case.clip))
    elif case.clip_by == "norm":
        run.see(nn.utils.clip_grad_norm_(parameters, 0.5, case.clip))
    elif case.clip_by == "value":
        nn.utils.clip_grad_value_(parameters, 0.1)
    else:
        gradients = [p.grad for p in parameters if p.grad is not None]
        run.see(norm := nn.utils.get_total_norm(gradients, case.clip))
        nn.utils.clip_grads_with_norm_(parameters, 0.5, norm)


def train(case, run, folder):
    torch.manual_seed(run.rank)
    model, ours = Model(case, run.rank).to(run.device), run.options is not None
    matrices = dict.fromkeys([model.first.weight, model.head.weight] if case.muon else [])
    local = dict.fromkeys(model.experts.parameters())
    every = [*(p for p in model.parameters() if p not in matrices and p not in local), *local]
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

    snapshot = Snapshot(case, run, folder)

    def reach(moment, step):
        if (moment, step) == (case.saving, case.saved_at):
            snapshot.save_on_a_signal()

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
        if case.saving and step == case.rolled_back_at:
            snapshot.load()
        fate = case.spike[1] if case.spike and step == case.spike[0] else None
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
                if fate and run.rank == 1:
                    loss = loss * (math.inf if fate == "infinite" else 1e4)
                reach("forward" if last else None, step)
                zero("between" if not micro else None)
                scaler.scale(loss).backward()
        reach("backward", step)
        if case.clip:
            for each in optimizers:
                scaler.unscale_(each)
            clip(case, run)
            if fate == "infinite":
                assert not run.seen.pop().isfinite()
        for each in optimizers if fate != "skipped" else ():
            scaler.step(each)
        scaler.update(scaler.get_scale() if fate == "skipped" else None)
        reach("step", step)
        for each in schedulers if not fate else ():
            each.step()
        zero("after"), zero("in place")
        if case.zeroing == "by the model":
            model.zero_grad()
        if case.saving not in (None, *MOMENTS) and step == case.saved_at:
            snapshot.save()
        if case.evaluates and step % 4 == 1:
            with torch.no_grad(), computing_in(narrow, model):
                run.see(net.eval()(run.batch(999, 3, WIDTH).to(narrow), step))
            net.train()


def check(rank, world, seeds, simulate=False, device="cpu"):
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        _check(rank, world, seeds, simulate, device, folders[0])
        fc.barrier()


def _check(rank, world, seeds, simulate, device, folder):
    for seed in seeds:
        case = draw(seed)
        loop = functools.partial(train, case, folder=f"{folder}/{seed}")
        try:
            theirs = "cpu" if case.table == "sparse" else device  # On NCCL, DDP takes none.
            expected, _ = outcome(loop, rank, world, None, device=theirs)
            slow = case.delay_seed is not None
            with delayed(case.delay_seed + rank, device) if slow else contextlib.nullcontext():
                actual, said = outcome(
                    loop, rank, world, case.options, simulate, case.plan_seed, device
                )
            # In bf16, which Muon also computes in, the last bit of a sum can tip a rounding.
            # The int8 wire rounds by itself.
            rounds = case.muon or "wire_dtype" in case.options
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
