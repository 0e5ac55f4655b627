"""The blocking calls, fc.ragged and the scheduler against torch's CUDA and ProcessGroupNCCL."""

import contextlib
import os
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import standin
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.scheduler.batch import Batch
from fusedcomm.transport.backends import claims, nccl
from fusedcomm.transport.launch import init
from tests.support import ranks
from tests.support.gpus import CONNECTS_AT_ONCE, on_gpus
from tests.transport.launch.test_launchers import RECORDED


def _train(device, meta=False, **options):
    with torch.device("meta" if meta else device):
        model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    fc.parallelize(model, optimizer, "parameters" if meta else "none", **options)

    def step():
        model(torch.ones(2, 4, device=device)).sum().backward()
        optimizer.step()
        fc.synchronize(model)

    return step


def _gather(device):
    parts = fc.ragged.all_gather(torch.ones(1 + dist.get_rank(), device=device))
    assert [(len(part), part.device) for part in parts] == [(1, device), (2, device)]


def _receive(device):
    sent = torch.ones(3, device=device) if dist.get_rank() == 0 else None
    assert fc.ragged.broadcast(sent).device == device


def _schedule(device):
    with fc.Scheduler(partition_bytes="auto", timeout=60) as s:
        s.all_reduce(total := torch.ones(3, device=device)).wait()
    assert total.tolist() == [2, 2, 2]


def _average(device):
    parameter = torch.ones(3, device=device, requires_grad=True)
    if dist.get_rank() == 0:
        parameter.grad = torch.ones(3, device=device)
    fc.average_gradients([parameter], check=True)
    assert parameter.grad.tolist() == [0.5] * 3


USES = {
    "barrier": lambda device: fc.barrier(),
    "check": _average,
    "ragged": _gather,
    "ragged, with no tensor": _receive,
    "Scheduler": _schedule,
    "parallelize": lambda device: _train(device)(),
    "a meta model": lambda device: _train(device, meta=True)(),
}


def _without_set_device(rank, world, first, crossed, folder):
    device = torch.device("cuda", 1 - rank if crossed else rank)
    # Before torch 2.15, only what the program has done can tell. Since then it has to say so.
    bound = device if crossed and CONNECTS_AT_ONCE else None
    store = dist.FileStore(f"{folder}/store", world)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=world, device_id=bound)
    if crossed:
        dist.all_reduce(torch.ones(1, device=device))
    with mock.patch("fusedcomm.runtime.probe._LONG_ENOUGH", 0):
        USES[first](device)
        fc.barrier()
        _gather(device)
    torch.cuda.synchronize(device)
    assert standin.contexts() == [device.index]


@pytest.mark.parametrize(
    ("first", "crossed"),
    [*((use, False) for use in USES), ("barrier", True), ("a meta model", True)],
)
def test_a_group_of_nccl_needs_no_set_device(first, crossed, tmp_path):
    ranks.run(2, _without_set_device, first, crossed, tmp_path, backend=None)


def _both_open(rank, world):
    device, other = (torch.device("cuda", each) for each in (rank, 1 - rank))
    if not CONNECTS_AT_ONCE:  # The group has no GPU yet, and takes that of its tensors.
        device, other = other, device
    torch.ones(1 << 20, device=other)
    fc.all_reduce(torch.ones(1, device=device))
    fc.barrier()
    _receive(device)
    if CONNECTS_AT_ONCE:
        with pytest.raises(fc.InputError, match=f"on {device}, to which the NCCL group is bound"):
            fc.all_reduce(torch.ones(1, device=other))


def test_the_groups_gpu_wins_over_other_open_ones():
    ranks.run(2, _both_open, backend="nccl")


@contextlib.contextmanager
def _held_back(device):
    """The current stream stands still in the block: it waits for a peer that comes afterwards."""
    gate, flag = dist.new_group(), torch.ones(1, device=device)
    dist.all_reduce(flag, group=gate)  # Connects.
    torch.cuda.synchronize()
    if dist.get_rank() == 0:
        dist.all_reduce(flag, group=gate)
    yield
    if dist.get_rank() != 0:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(flag, group=gate)
    torch.cuda.synchronize()


def _wait_ahead(rank, world, device):
    tensor = torch.zeros(3, 4, device=device).t()
    with fc.Scheduler(timeout=20) as s:
        s.all_reduce(tensor).wait()
        torch.cuda.synchronize()
        with _held_back(device):
            compute = torch.cuda.current_stream().record_event()
            s.all_reduce(tensor.fill_(1 + rank)).wait()
            doubled = tensor * 2
            assert rank or not compute.query()
            fc.barrier()
        assert doubled.eq(6).all()


def test_a_wait_leaves_the_host_ahead_of_queued_compute():
    on_gpus("nccl", _wait_ahead)


def _logs_meanwhile(rank, world, device):
    bulk, loss = torch.ones(64, device=device), torch.ones(64, device=device)
    other, s = dist.new_group(), fc.Scheduler(timeout=60)
    if rank == 0:
        handle = s.all_reduce(bulk, name="bulk")
        dist.all_reduce(torch.ones(1))  # The host's own is no matter.
        for group in None, other:
            with pytest.raises(RuntimeError, match="still has 'bulk' outstanding"):
                dist.all_reduce(loss, group=group)
    else:
        dist.all_reduce(torch.ones(1))
    fc.ragged.all_gather(torch.ones(1))
    (s.all_reduce(bulk, name="bulk") if rank else handle).wait()
    dist.all_reduce(loss)
    s.close()
    assert bulk.eq(2).all() and loss.eq(2).all()


@pytest.mark.skipif(not CONNECTS_AT_ONCE, reason="this torch has no hooks for collectives")
def test_a_collective_beside_an_outstanding_handle_raises_and_launches_nothing():
    on_gpus("nccl", _logs_meanwhile)


def _logs_unhooked(rank, world, device):
    bulk, loss = torch.ones(64, device=device), torch.ones(1, device=device)
    s = fc.Scheduler(timeout=60)
    with mock.patch.object(claims, "hook_groups", lambda: False):
        for _ in range(2):  # Between handles, it is fine.
            s.all_reduce([bulk, loss]).wait()
            dist.all_reduce(loss)
        early = s.all_reduce(bulk, name="bulk") if rank == 0 else None
        dist.all_reduce(loss)
        dist.all_reduce(torch.ones(1))  # On the hosts, so that 'bulk' cannot be launched before it.
        with pytest.raises(fc.FusedCommError, match="while a Scheduler had 'bulk' outstanding"):
            handle = early or s.all_reduce(bulk, name="bulk")
            handle.wait()
            s.close()
    dist.barrier(dist.new_group(backend="gloo"))


def test_without_hooks_such_a_collective_stops_the_scheduler():
    on_gpus("nccl", _logs_unhooked)


def _logs_around_the_launch(rank, world, device, when):
    bulk, loss = torch.ones(64, device=device), torch.ones(64, device=device)
    s, hosts, pack = fc.Scheduler(timeout=60), dist.new_group(backend="gloo"), Batch.pack

    def overtaken(batch):
        dist.all_reduce(loss)
        return pack(batch)

    with (
        mock.patch.object(claims, "hook_groups", lambda: False),
        mock.patch.object(Batch, "pack", overtaken if when == "during" else pack),
        mock.patch.object(Batch, "finished"),  # As on a GPU that is still at it.
        pytest.raises(fc.FusedCommError, match="while a Scheduler had 'bulk' outstanding"),
    ):
        handle = s.all_reduce(bulk, name="bulk")
        if when == "after":
            assert s._session.wait_until(handle._usable, 60)
            dist.all_reduce(loss)
            dist.barrier(hosts)
        handle.wait()
    dist.barrier(hosts)


@pytest.mark.parametrize("when", ["during", "after"])
def test_without_hooks_one_around_the_launch_fails_the_wait(when):
    on_gpus("nccl", _logs_around_the_launch, when)


def _slow_peer(rank, world, device):
    groups = [dist.new_group(timeout=timedelta(seconds=each)) for each in (3, 3, 50, 50)]

    def limits():
        return [group._get_backend(device).options._timeout.total_seconds() for group in groups]

    fc.Scheduler(groups[0], timeout=900).close()
    fc.Scheduler(groups[2], timeout=20).close()
    with fc.Scheduler(groups[3]) as s:
        assert s._session.timeout == 45  # Ours comes first, since it can name a rank.
    fc.barrier()
    step = _train(device, group=groups[1], timeout=60)
    time.sleep(5 * rank)  # Past the group's own timeout, where the watchdog would end rank 0.
    step()
    torch.cuda.synchronize()
    return limits()


def test_a_longer_timeout_moves_the_watchdog_and_no_other_does():
    assert on_gpus("nccl", _slow_peer) == [[905, 65, 50, 50]] * 2


def _replayed(rank, world, device):
    def some():
        strided = torch.zeros(5, 3, device=device).t()
        return [strided, torch.zeros(7, device=device), torch.zeros(100, device=device)]

    reduced, sent, parameters = some(), some(), [each.requires_grad_() for each in some()]
    for parameter, gradient in zip(parameters, gradients := some()):
        parameter.grad = gradient

    def calls():
        fc.all_reduce(reduced, bucket_bytes=256)
        fc.broadcast(sent, src=1)
        fc.average_gradients(parameters)

    for warm in False, True:  # Either way NCCL has connected, but the first capture has no tables.
        calls() if warm else fc.all_reduce(torch.ones(1, dtype=torch.int64, device=device))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            calls()
        for value in 1, 5:
            for tensor in reduced + sent + gradients:
                tensor.fill_(value + rank)
            graph.replay()
            expected = 2 * value + 1, value + 1, value + 0.5
            for tensors, result in zip((reduced, sent, gradients), expected):
                assert all(tensor.eq(result).all() for tensor in tensors)


def test_the_blocking_calls_are_captured_and_replayed():
    on_gpus("nccl", _replayed)


def _refused(rank, world):
    torch.cuda.set_device(device := torch.device("cuda", rank))
    tensor, unused = torch.ones(3, device=device), torch.ones(3, device=device).requires_grad_()
    late = dist.ProcessGroupNCCL.Options()
    if connects_late := hasattr(late, "lazy_init"):
        late.lazy_init = True
    fresh = dist.new_group(backend="nccl", pg_options=late)
    gloo = dist.new_group(backend="gloo")
    s = fc.Scheduler(timeout=60)
    (handle := s.all_reduce(tensor)).wait()
    torch.cuda.synchronize()
    s._session.wait_until(lambda: s.counters()["completed"])
    calls = [
        ("check=True", lambda: fc.all_reduce(tensor, check=True)),
        ("on the CPU", lambda: fc.broadcast([tensor, torch.ones(1)])),
        ("gloo works on the host", lambda: fc.all_reduce(tensor, group=gloo)),
        ("has no gradient", lambda: fc.average_gradients([unused])),
        ("fc.barrier", fc.barrier),
        ("fc.ragged.all_gather", lambda: fc.ragged.all_gather(tensor)),
        ("fc.ragged.offsets", lambda: fc.ragged.offsets(tensor)),
        ("fc.Scheduler", fc.Scheduler),
        ("a scheduled collective", lambda: s.all_reduce(tensor)),
        ("a scheduled collective", lambda: s.all_reduce(torch.ones(1))),
        ("a handle", handle.wait),
        ("a handle", handle.done),
    ]
    if connects_late or not CONNECTS_AT_ONCE:
        calls.append(("yet to connect", lambda: fc.all_reduce(tensor, group=fresh)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor.add_(1)
        before = standin.counters()
        for cause, call in calls:
            with pytest.raises(fc.InputError, match="cannot be captured in a CUDA graph") as caught:
                call()
            assert cause in str(caught.value)
        after = standin.counters()
    assert all(before[name] == after[name] for name in ("nccl", "triton", "copy", "sync"))
    graph.replay()
    s.all_reduce(tensor).wait()
    s.close()
    fc.barrier()
    assert tensor.tolist() == [6, 6, 6]


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl"])
def test_what_cannot_be_captured_says_so_and_spoils_nothing(backend):
    ranks.run(2, _refused, backend=backend)


def _missing(rank, world, device):
    parameters = [torch.ones(3, device=device, requires_grad=True) for _ in range(3)]
    alone, waits = dist.new_subgroups(1)[0], []
    for options in {}, {}, {"check": True}, {"group": alone}:
        for index, parameter in enumerate(parameters):
            parameter.grad = torch.ones(3, device=device) if index <= rank else None
        before = standin.counters()
        fc.average_gradients(parameters, **options)
        after = standin.counters()
        waits.append(after["sync"] - before["sync"])
        if "group" not in options:
            assert [p.grad is not None and p.grad[0].item() for p in parameters] == [1, 0.5, False]
    return waits[1:]


def test_a_missing_gradient_costs_one_wait_at_most():
    assert on_gpus("nccl", _missing) == [[1, 0, 0]] * 2


def _differing(rank, world, device):
    def pair(size=4):
        fc.all_reduce(torch.ones(3, device=device))
        fc.broadcast(torch.ones(size, device=device))

    pair(), pair()
    before = standin.counters()["sync"]
    pair()
    assert standin.counters()["sync"] == before
    with pytest.raises(fc.MismatchError, match=r"tensor 0.*5 elements.*6 elements"):
        pair(5 + rank)
    fc.all_reduce(total := torch.ones(3, device=device))
    assert total.tolist() == [2, 2, 2]


def test_new_arguments_are_compared_and_a_steady_loop_does_not_wait():
    on_gpus("nccl", _differing)


def _on_lines(rank, world, device):
    seen, start = [], nccl.NcclBackend.start

    def watched(wire, collective):
        rows = [] if collective.rows is None else collective.rows
        seen.extend(each.data_ptr() % 128 for each in (collective.local, *rows))
        return start(wire, collective)

    def some(dtype, times=1):
        return [torch.ones(n * times, dtype=dtype, device=device) for n in (3, 1501, 7, 1010)]

    with mock.patch.object(nccl.NcclBackend, "start", watched):
        for dtype in torch.uint8, torch.bfloat16, torch.float64:
            fc.all_reduce(tensors := some(dtype), bucket_bytes=1000)
            fc.broadcast(tensors, bucket_bytes=1000)
            wholes = some(dtype, world)
            with fc.Scheduler(partition_bytes=1000, timeout=60) as s:
                s.all_reduce(tensors).wait()
                s.broadcast(tensors[1], weights=[1, 2, 4]).wait()
                s.all_gather(wholes, tensors).wait()
                s.reduce_scatter(tensors, wholes).wait()
            assert torch.cat(tensors).eq(8).all() and torch.cat(wholes).eq(4).all()
    return seen


def test_nccl_is_handed_memory_that_starts_on_128_bytes():
    for seen in on_gpus("nccl", _on_lines):
        assert len(seen) > 100 and set(seen) == {0}


def _under_srun(rank, world, name):
    os.environ.update(RECORDED[name][rank])
    with mock.patch.object(dist, "init_process_group"), mock.patch("warnings.warn") as warn:
        init.init()
    return [call.args[0] for call in warn.call_args_list]


def test_it_warns_once_a_machine_when_srun_hides_gpus():
    [[warning], others] = ranks.run(2, _under_srun, "srun gpus per task", backend=None)
    assert "--gpus-per-task" in warning and not others
    assert ranks.run(2, _under_srun, "srun gpus per node", backend=None) == [[], []]


EXIT = """
import atexit, os, sys, time, torch, standin, fusedcomm as fc
from pathlib import Path
def name(thread):
    try:
        return (thread / "comm").read_text()
    except (FileNotFoundError, ProcessLookupError):  # It has ended since it was listed.
        return ""
def gloo_runs():
    return any("gloo" in name(thread) for thread in Path("/proc/self/task").iterdir())
atexit.register(lambda: print("gloo runs:", gloo_runs(), standin.counters()["nccl abort"]))
device, rank = fc.init(timeout=200), int(os.environ["RANK"])
fc.all_reduce([torch.ones(1), total := torch.ones(1, device=device)])
torch.cuda.synchronize()
assert gloo_runs()
if rank == 0:
    fc.all_reduce(total, check=False)  # Still queued at exit.
    print("leaving", flush=True)
    assert sys.argv[1] == "well"
elif input() == "go on":
    time.sleep(1)
    fc.all_reduce(total, check=False)
    print(total.item())
"""


@pytest.mark.parametrize("ends", ["well", "badly"])
def test_at_exit_the_group_goes_down_and_neither_strands_nor_awaits_a_peer(ends):
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "SLURM_JOB_ID": f"{os.getpid()}{ends}"}
    with contextlib.ExitStack() as stack:
        first, second = processes = [
            subprocess.Popen(
                [sys.executable, "-c", EXIT, ends],
                env=ranks.environment(RANK=rank, **job),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in "01"
        ]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.kill)
        assert first.stdout.readline() == "leaving\n"
        if ends == "well":
            assert second.communicate("go on\n", 100)[0] == "4.0\ngloo runs: False 0\n"
        assert first.communicate(timeout=100)[0] == f"gloo runs: False {int(ends == 'badly')}\n"
        assert first.returncode == (ends == "badly")
