"""Simulated CUDA streams and NCCL, so that the lines a GPU would run are run on the CPU.

Values are computed at once, so they are right even when the ordering is wrong. What is checked is
the ordering: every stream has a vector clock, every access to memory is noted with its stream's
clock, and two accesses that conflict without one being ordered behind the other are a fault. So is
freeing memory that a stream other than the allocating one may still be using.

Events fire late, as on a busy GPU. The host learns of a stream's progress only through
`Event.query` and by reading a value.
"""

import contextlib
import functools
import random
import threading
import time
import types
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fusedcomm import _torch
from fusedcomm.transport import streams
from fusedcomm.transport.backends import nccl
from fusedcomm.transport.backends.gloo import FILLS_ROWS, GlooBackend
from fusedcomm.transport.peers import Peers

NCCL_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
}


def _join(clock, other):
    for stream, tick in other.items():
        if clock.get(stream, 0) < tick:
            clock[stream] = tick


class Event:
    def __init__(self, gpu, clock, fires_at):
        self.gpu, self.clock, self.fires_at = gpu, clock, fires_at

    def query(self):
        with self.gpu.lock:
            held = any(self.clock.get(s, 0) >= tick for s, tick in self.gpu.holds.items())
            if held or time.monotonic() < self.fires_at:
                return False
            _join(self.gpu.host, self.clock)
            return True


class TimingEvent:
    def record(self, stream):
        self.event, self.when = stream.record_event(), time.perf_counter()

    def query(self):
        return self.event.query()

    def elapsed_time(self, later):
        assert self.query() and later.query(), "both events must have fired"
        return 1e3 * (later.when - self.when)


class Stream:
    def __init__(self, gpu, name):
        self.gpu, self.name, self.clock, self.busy_until = gpu, name, {}, 0.0
        self.work = {}

    def tick(self):
        _join(self.clock, self.gpu.host)
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def record_event(self):
        with self.gpu.lock:
            self.tick()
            late = time.monotonic() + self.gpu.random.uniform(0, self.gpu.delay)
            self.busy_until = max(self.busy_until, late)
            return Event(self.gpu, dict(self.clock), self.busy_until)

    def wait_event(self, event):
        with self.gpu.lock:
            _join(self.clock, event.clock)
            self.busy_until = max(self.busy_until, event.fires_at)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class _Tracker(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # On a GPU no Python runs here, so a guard on a parameter must not get to see the call.
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            self._note(func, args, kwargs or {}, result)
        return result

    def _note(self, func, args, kwargs, result):
        name, written = _signature(func)
        reads, writes = [], []
        for argument, value in (*zip(written, args), *kwargs.items()):
            (writes if written[argument] else reads).extend(_tensors(value))
        known = {id(tensor.untyped_storage()) for tensor in reads + writes}
        made = [t for t in _tensors(result) if id(t.untyped_storage()) not in known]
        stream = self.gpu.current_stream()
        if "empty" in name:
            self.gpu.allocate(stream, made)
        elif writes or made or not _tensors(result):  # Anything else made a view.
            if "_like" in name or "new_" in name:
                reads = []
            self.gpu.access(stream, name, reads, writes + made)
            if isinstance(result, (bool, int, float)):
                self.gpu.synchronize(stream)


@functools.cache
def _signature(func):
    """The operator's name, and whether it writes each of its arguments."""
    schema = func._schema
    return schema.name, {
        a.name: bool(a.alias_info and a.alias_info.is_write) for a in schema.arguments
    }


def _tensors(value):
    leaves = value if isinstance(value, (list, tuple)) else [value]
    return [t for t in leaves if isinstance(t, torch.Tensor) and t.layout == torch.strided]


class Gpu:
    """Stands in for `torch.cuda`. Every CPU tensor counts as device memory."""

    def __init__(self, seed, delay):
        self.lock = threading.RLock()
        self.random = random.Random(seed)
        self.delay = delay
        self.host = {}
        self.holds = {}
        self.faults = []
        self.launches = []
        self.default = Stream(self, "default")
        self.nccl = Stream(self, "nccl")
        self._local = threading.local()
        self._streams = 0
        self._accesses = defaultdict(dict)
        self._owners = {}
        self._freed = []

    def Stream(self, device=None, priority=0):
        self._streams += 1
        return Stream(self, f"stream {self._streams}")

    def Event(self, enable_timing):
        return TimingEvent()

    def set_device(self, device):
        """The rank's GPU is not GPU 0, on which every thread starts."""
        self._local.selected = True

    @contextlib.contextmanager
    def device(self, device):
        before, self._local.selected = getattr(self._local, "selected", False), True
        try:
            yield
        finally:
            self._local.selected = before

    def current_stream(self, device=None):
        return getattr(self._local, "stream", None) or self.default

    @contextlib.contextmanager
    def stream(self, stream):
        """Also turns tracking on, which like the current stream is per thread."""
        before = getattr(self._local, "stream", None)
        self._local.stream = stream
        try:
            with contextlib.nullcontext() if before else _Tracker(self):
                yield
        finally:
            self._local.stream = before
            if not getattr(self._local, "selected", False):  # torch selects the earlier device.
                self.faults.append(f"stray context: leaving {stream.name} selects GPU 0")

    @contextlib.contextmanager
    def hold(self, stream):
        """Nothing queued on the stream from now on finishes until the block ends."""
        with self.lock:
            self.holds[stream] = stream.tick() + 1
        try:
            yield
        finally:
            with self.lock:
                del self.holds[stream]

    def backward(self, loss, forward_stream):
        """As autograd runs it for a GPU: on a thread of its own, and on the forward pass's stream.

        Only the final callbacks run on the caller's stream, which waits for the other first.
        """
        caller, engine = self.current_stream(), torch.autograd.Variable._execution_engine

        def finally_call(callback):
            caller.wait_stream(forward_stream)
            with self.stream(caller):
                callback()

        def run():
            forward_stream.wait_stream(caller)
            with self.device(None), self.stream(forward_stream):
                loss.backward()
            caller.wait_stream(forward_stream)

        stand_in = types.SimpleNamespace(
            run_backward=engine.run_backward,
            queue_callback=lambda callback: engine.queue_callback(lambda: finally_call(callback)),
        )
        with (
            mock.patch.object(torch.autograd.Variable, "_execution_engine", stand_in),
            ThreadPoolExecutor(1) as thread,
        ):
            thread.submit(run).result()

    def synchronize(self, stream):
        with self.lock:
            _join(self.host, stream.clock)

    def allocate(self, stream, tensors):
        with self.lock:
            self.check_frees()
            for tensor in tensors:
                storage = tensor.untyped_storage()
                if id(storage) not in self._owners:
                    self._owners[id(storage)] = stream
                    weakref.finalize(storage, self._free, id(storage)).atexit = False

    def access(self, stream, what, reads, writes):
        with self.lock:
            self.allocate(stream, reads + writes)
            tick = stream.tick()
            stream.work[tick] = what
            for tensor, write in [(t, False) for t in reads] + [(t, True) for t in writes]:
                if not tensor.numel():
                    continue
                storage = tensor.untyped_storage()
                earlier = self._accesses[id(storage)]
                for (other, wrote), ticks in earlier.items():
                    if other is not stream and (write or wrote):
                        when = int(_bytes_of(tensor, ticks).max())
                        if stream.clock.get(other, 0) < when:
                            self.faults.append(
                                f"race: {what} on {stream.name} does not wait for "
                                f"{other.work[when]} on {other.name}"
                            )
                if (stream, write) not in earlier:
                    earlier[stream, write] = np.zeros(storage.nbytes(), dtype=np.int32)
                _bytes_of(tensor, earlier[stream, write])[...] = tick

    def release(self, storage):
        """The storage is about to lose its memory, though not its identity."""
        self._note_free(id(storage), self._owners.get(id(storage)))

    def check_frees(self):
        while self._freed:
            owner, clock, accesses = self._freed.pop()
            for (other, _), ticks in accesses.items():
                if other is not owner and clock.get(other, 0) < (when := int(ticks.max())):
                    self.faults.append(
                        f"early free: memory of {owner.name} is reused while {other.work[when]} on "
                        f"{other.name} may still run"
                    )

    def _free(self, key):
        self._note_free(key, self._owners.pop(key))

    def _note_free(self, key, owner):
        # Garbage collection may call this in the middle of anything, so it only takes notes.
        if owner is not None:
            clock = self.host.copy()
            _join(clock, owner.clock.copy())
            self._freed.append((owner, clock, self._accesses.pop(key, {})))


def _bytes_of(tensor, ticks):
    """The tensor's part of an array that holds, per byte of its storage, the last access."""
    step = tensor.itemsize * ticks.itemsize
    shape = (*tensor.shape, tensor.itemsize)
    strides = (*(stride * step for stride in tensor.stride()), ticks.itemsize)
    return np.ndarray(shape, ticks.dtype, ticks, tensor.storage_offset() * step, strides)


def _by_way_of_the_host(gpu):
    """gloo works on copies in host memory, and each copy to or from the device blocks."""
    on_host = GlooBackend._on_host

    def staged(wire, collective):
        tensors = _tensors(collective[1:3])
        gpu.access(gpu.current_stream(), "copy to host", tensors, [])
        gpu.synchronize(gpu.current_stream())
        with _disable_current_modes():
            steps = on_host(wire, collective)
            next(steps)
        yield
        with _disable_current_modes():
            next(steps, None)
        written = tensors[-1:] if collective.kind in FILLS_ROWS else tensors[:1]
        gpu.access(gpu.current_stream(), "copy from host", [], written)
        gpu.synchronize(gpu.current_stream())

    return staged


def _fake_dist(gpu):
    """torch.distributed with NCCL's rules. The values come from gloo, on the caller's group."""

    def launch(name, reads, writes, compute, async_op):
        for tensor in reads + writes:
            assert tensor.is_contiguous(), f"NCCL's {name} needs contiguous tensors"
            assert tensor.dtype in NCCL_DTYPES, f"NCCL's {name} lacks {tensor.dtype}"
        gpu.nccl.wait_stream(gpu.current_stream())
        gpu.access(gpu.nccl, name, reads, writes)
        gpu.launches.append((name, max(tensor.nbytes for tensor in reads + writes)))
        if not async_op:  # It is on the caller's own stream, even if a peer turns out to be lost.
            gpu.current_stream().wait_stream(gpu.nccl)
        with _disable_current_modes():
            compute()
        done = gpu.nccl.record_event()
        return types.SimpleNamespace(wait=lambda: gpu.current_stream().wait_event(done))

    def all_reduce(tensor, op, group, async_op):
        compute = functools.partial(dist.all_reduce, tensor, op, group)
        return launch("all_reduce", [], [tensor], compute, async_op)

    def reduce(tensor, op, group_dst, group, async_op):
        def compute():
            total = tensor.clone()
            dist.all_reduce(total, op, group)
            if group.rank() == group_dst:
                tensor.copy_(total)

        return launch("reduce", [], [tensor], compute, async_op)

    def broadcast(tensor, group_src, group, async_op):
        def compute():
            dist.broadcast(tensor, group_src=group_src, group=group)

        source = group.rank() == group_src
        return launch("broadcast", [tensor], [] if source else [tensor], compute, async_op)

    def all_gather(output, input, group, async_op):
        def compute():
            dist.all_gather(list(output.view(group.size(), -1)), input.clone(), group)

        return launch("all_gather", [input], [output], compute, async_op)

    def reduce_scatter(output, input, op, group, async_op):
        def compute():
            total = input.clone()
            dist.all_reduce(total, op, group)
            output.copy_(total.view(group.size(), -1)[group.rank()])

        return launch("reduce_scatter", [input], [output], compute, async_op)

    def all_to_all(output, input, output_split_sizes, input_split_sizes, group, async_op):
        def compute():
            dist.all_to_all_single(output, input, output_split_sizes, input_split_sizes, group)

        return launch("all_to_all", [input], [output], compute, async_op)

    return types.SimpleNamespace(
        ReduceOp=dist.ReduceOp,
        all_reduce=all_reduce,
        reduce=reduce,
        broadcast=broadcast,
        all_gather_single=all_gather,
        reduce_scatter_single=reduce_scatter,
        all_to_all_single=all_to_all,
    )


@contextlib.contextmanager
def _only_tracked(gpu):
    """The package hides its own work from the program's dispatch modes, but not from a GPU."""
    with _disable_current_modes() as hidden:
        tracked = any(isinstance(mode, _Tracker) for mode in hidden)
        with _Tracker(gpu) if tracked else contextlib.nullcontext():
            yield


def _gloo_in_its_place(parent, ranks, store, device, timeout):
    rank, size = ranks.index(parent.rank()), len(ranks)
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(device, kind, dist.ProcessGroupGloo(store, rank, size, timeout))
    return group


@contextlib.contextmanager
def simulated(seed=0, delay=0.002, use_nccl=True, strict=True):
    """Run the block as on a GPU. With `strict`, a fault fails the test when the block ends."""
    gpu = Gpu(seed, delay)

    def uses_nccl(peers, device):
        peers.backends()  # Only for a GPU is torch asked, which raises once the group is destroyed.
        return use_nccl

    with (
        mock.patch.object(streams, "runtime", lambda device: gpu),
        mock.patch.object(_torch, "outside_modes", lambda: _only_tracked(gpu)),
        mock.patch.object(Peers, "uses_nccl", uses_nccl),
        mock.patch.object(_torch, "subgroup", _gloo_in_its_place),
        mock.patch.object(nccl, "dist", _fake_dist(gpu)),
        mock.patch.object(GlooBackend, "_on_host", _by_way_of_the_host(gpu)),
        gpu.device(None),
        gpu.stream(gpu.default),
    ):
        yield gpu
    gpu.check_frees()
    assert not (strict and gpu.faults), "\n".join(sorted(set(gpu.faults)))


def maybe_simulated(on, seed=0):
    return simulated(seed) if on else contextlib.nullcontext()
