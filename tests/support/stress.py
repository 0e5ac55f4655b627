"""Seeded mixes of submissions, whose right results every rank can work out alone."""

import random
import threading
import time

import torch

import fusedcomm as fc
from tests.support.data import LAYOUTS, assert_same, laid_out, reduced, values

DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float64, torch.int16, torch.bool]


class Case:
    def __init__(self, seed, rank, world, device):
        draw, own = random.Random(seed), random.Random(f"{seed} {rank}")
        self.seed, self.rank, self.world = seed, rank, world
        self.kind = draw.choice(["all_reduce"] * 3 + ["broadcast", "reduce_scatter", "all_gather"])
        self.op = (
            draw.choice(["sum", "sum", "avg", "min", "max"]) if "reduce" in self.kind else "sum"
        )
        self.src = draw.randrange(world)
        self.options = {
            "name": f"case {seed}",
            "priority": own.randrange(5),
            "immediate": draw.random() < 0.1,
            "weights": [1, 0, 3.5] if draw.random() < 0.15 else None,
        }
        dtypes = DTYPES[:2] + DTYPES[3:4] if self.op == "avg" else DTYPES
        self.traits = [
            (draw.choice([(), (0,), (3,), (5, 7), (40, 30), (1001,)]), draw.choice(dtypes))
            for _ in range(draw.choice([1, 1, 1, 2, 5]))
        ]
        self.inputs, self.outputs = (
            [laid_out(tensor.to(device), own.choice(LAYOUTS)) for tensor in tensors]
            for tensors in (self._inputs(rank), map(torch.zeros_like, self._expected()))
        )

    def submit(self, scheduler):
        if self.kind == "all_reduce":
            self.handle = scheduler.all_reduce(self.inputs, self.op, **self.options)
        elif self.kind == "broadcast":
            self.handle = scheduler.broadcast(self.inputs, self.src, **self.options)
        elif self.kind == "all_gather":
            self.handle = scheduler.all_gather(self.outputs, self.inputs, **self.options)
        else:
            self.handle = scheduler.reduce_scatter(
                self.outputs, self.inputs, self.op, **self.options
            )

    def check(self):
        self.handle.wait()
        assert self.handle.done()
        in_place = self.kind in ("all_reduce", "broadcast")
        for actual, expected in zip(self.inputs if in_place else self.outputs, self._expected()):
            assert_same(actual.cpu(), expected, self.op)
        for actual, expected in zip([] if in_place else self.inputs, self._inputs(self.rank)):
            assert_same(actual.cpu(), expected)

    def _inputs(self, rank):
        rows = (self.world,) if self.kind == "reduce_scatter" else ()
        return [
            values(10 * self.seed + index, rank, rows + shape, dtype)
            for index, (shape, dtype) in enumerate(self.traits)
        ]

    def _expected(self):
        everyone = list(zip(*(self._inputs(rank) for rank in range(self.world))))
        if self.kind == "broadcast":
            return [parts[self.src] for parts in everyone]
        if self.kind == "all_gather":
            return [torch.stack(parts) for parts in everyone]
        totals = [reduced(parts, self.op) for parts in everyone]
        return totals if self.kind == "all_reduce" else [total[self.rank] for total in totals]


def stress(rank, world, seed, device="cpu", group=None, cases=30, **settings):
    """Two rounds under the same names, submitted by two threads, in another order on each rank."""
    own = random.Random(f"order {seed} {rank}")

    def submit_all(chosen, pauses):
        for case, pause in zip(chosen, pauses):
            time.sleep(pause)
            case.submit(scheduler)

    with fc.Scheduler(group, timeout=60, **settings) as scheduler:
        for _ in range(2):
            mix = [Case(100 * seed + index, rank, world, device) for index in range(cases)]
            own.shuffle(mix)
            pauses = [own.choice([0, 0, 0, 0.001, 0.01]) for _ in mix]
            other = threading.Thread(target=submit_all, args=(mix[::2], pauses[::2]))
            other.start()
            submit_all(mix[1::2], pauses[1::2])
            other.join()
            own.shuffle(mix)
            for case in mix:
                case.check()
    return scheduler.counters()
