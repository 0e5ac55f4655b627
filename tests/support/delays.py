"""Seeded delays at each hand-off, so that a missing wait gives wrong values and not lucky ones."""

import collections
import contextlib
import importlib
import random
import time
from unittest import mock

import torch

from fusedcomm.buffers.copier import Copier
from fusedcomm.transport import streams
from fusedcomm.transport.backends.gloo import GlooBackend
from fusedcomm.transport.backends.nccl import NcclBackend
from fusedcomm.transport.collective import LocalBackend
from tests.support.streams import Gpu

HAND_OFFS = ("pack", "unpack", "start", "finish", "record", "wait", "step")
PLACES = [f"{side} {name}" for name in HAND_OFFS for side in ("before", "after")]
_CYCLES_PER_SECOND = 2e9
# Each module has a function of its own name that does the arithmetic. A step hook would not do, as
# fusedcomm gives up the overlap for one.
_OPTIMIZERS = ("sgd", "adam", "adagrad", "rmsprop", "_adafactor")


def pause(device, seconds, stream=None):
    """Hold up a stream, by default the current one. Where there are none, hold up this thread."""
    api = streams.runtime(device)
    if api is None:
        time.sleep(seconds)
    elif isinstance(api, Gpu):
        stream = stream or api.current_stream()
        with api.lock:
            stream.busy_until = max(stream.busy_until, time.monotonic()) + seconds
    else:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


class _Delays:
    """Each place draws from a generator of its own, so that threads disturb each other less."""

    def __init__(self, seed, device, longest):
        self.device, self.longest = device, longest
        self.generators = {place: random.Random(f"{seed} {place}") for place in PLACES}
        # Equal delays everywhere would cancel out. So each seed has its slow places.
        self.chances = {p: self.generators[p].choice([0.05, 0.1, 0.6]) for p in PLACES}
        self.made = collections.Counter()

    def at(self, place, stream=None):
        generator = self.generators[place]
        if generator.random() < self.chances[place]:
            self.made[place] += 1
            pause(self.device, generator.uniform(0, self.longest), stream)

    def around(self, name, function):
        def slow(*args, **kwargs):
            self.at(f"before {name}")
            result = function(*args, **kwargs)
            self.at(f"after {name}")
            return self.around("finish", result) if name == "start" else result

        return slow

    def around_record(self, record):
        def slow(device, stream=None):
            self.at("before record", stream)
            event = record(device, stream)
            self.at("after record", stream)
            return event

        return slow


@contextlib.contextmanager
def delayed(seed, device="cpu", longest=0.003):
    """Delay the block's hand-offs by up to `longest` seconds. Yields a count for each of PLACES.

    Give each rank another seed, so that they drift apart too.
    """
    delays = _Delays(seed, torch.device(device), longest)
    targets = [(Copier, "pack", "pack"), (Copier, "unpack", "unpack"), (streams, "wait", "wait")]
    targets += [(wire, "start", "start") for wire in (NcclBackend, GlooBackend, LocalBackend)]
    for name in _OPTIMIZERS:
        targets.append((importlib.import_module(f"torch.optim.{name}"), name.lstrip("_"), "step"))
    with contextlib.ExitStack() as patches:
        for owner, attribute, name in targets:
            slow = delays.around(name, getattr(owner, attribute))
            patches.enter_context(mock.patch.object(owner, attribute, slow))
        slow = delays.around_record(streams.record)
        patches.enter_context(mock.patch.object(streams, "record", slow))
        yield delays.made
