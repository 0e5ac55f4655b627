"""The scheduler on simulated streams with NCCL's semantics, and proof that they can find faults."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import fusedcomm as fc
from fusedcomm.runtime import engine, probe
from fusedcomm.runtime.program_order import ProgramOrderQueue
from fusedcomm.runtime.session import Session
from fusedcomm.scheduler import handle
from fusedcomm.transport import streams
from fusedcomm.transport.peers import Peers
from tests.support import ranks
from tests.support.streams import simulated
from tests.support.stress import stress

SMALL = {"partition_bytes": 2000, "credit_bytes": 6000, "fusion_bytes": 2000}


def _stress(rank, world, use_nccl, **settings):
    with simulated(rank, use_nccl=use_nccl) as gpu:
        stress(rank, world, world, cases=14, **SMALL, **settings)
    return gpu.launches


@pytest.mark.parametrize(
    ("world", "pattern"), [(1, None), (2, None), (3, "parameter_server"), (4, None)]
)
def test_stress_launches_the_same_on_every_rank(world, pattern):
    launches = ranks.run(world, _stress, True, pattern=pattern)
    assert len(launches[0]) > 10
    assert all(each == launches[0] for each in launches)


def test_stress_with_streams_and_gloo():
    assert ranks.run(2, _stress, False) == [[], []]


def _two_streams_and_refills(rank, world):
    with simulated(rank) as gpu, fc.Scheduler(timeout=60) as s:
        sides = gpu.Stream(), gpu.Stream()
        tensors = torch.zeros(8), torch.zeros(4, 2).t()
        totals = []
        for step in range(5):
            handles = []
            with s._book.lock:
                for side, tensor in zip(sides, tensors):
                    side.wait_stream(gpu.default)
                    with gpu.stream(side):
                        handles.append(s.all_reduce(tensor.fill_(step + rank)))
                time.sleep(2 * gpu.delay)  # Both events fire, so one bucket takes both.
            with gpu.hold(gpu.nccl):  # The next refill is queued while this is in flight.
                for each in handles:
                    each.wait()
                totals.append(tensors[0].sum() + tensors[1].sum())
                tensors[0].zero_()
        assert [total.item() for total in totals] == [16.0 * (2 * step + 1) for step in range(5)]
        assert len(gpu.launches) == 5


def test_a_bucket_from_two_streams_and_a_buffer_refilled_in_flight():
    ranks.run(2, _two_streams_and_refills)


def _not_before_ready(rank, world):
    with simulated() as gpu, fc.Scheduler(timeout=60) as s:
        slow = gpu.Stream()
        with gpu.hold(slow):
            with gpu.stream(slow):
                late = s.all_reduce(torch.ones(3), name="late", priority=0)
            s.all_reduce(torch.ones(5), name="ready", priority=9).wait()
            assert not late.done()
        late.wait()
    assert gpu.launches == [("all_reduce", 20), ("all_reduce", 12)]


def test_a_tensor_that_is_not_ready_holds_up_no_other():
    ranks.run(2, _not_before_ready)


def _early(rank, world):
    with simulated() as gpu, fc.Scheduler(timeout=20) as s:
        with gpu.hold(gpu.default):
            first = s.all_reduce(torch.ones(3), priority=9)
            second = s.all_reduce(tensor := torch.ones(5), priority=0)
            third = s.all_reduce(torch.ones(7), priority=0)
            second.wait()
            doubled = tensor * 2
            # Neither fused with an earlier tensor nor ahead of it, and no further than awaited.
            assert gpu.launches == [("all_reduce", 12), ("all_reduce", 20)]
        first.wait(), third.wait()
        assert doubled.eq(4).all()


def test_a_wait_launches_ahead_of_the_only_stream_and_in_its_order():
    ranks.run(2, _early)


def _not_early(rank, world, limit):
    with simulated() as gpu, fc.Scheduler(timeout=20) as s, ThreadPoolExecutor(1) as thread:
        slow = gpu.Stream()
        if limit is None:
            s.all_reduce(torch.ones(5)).wait()  # The scheduler has now seen another stream.

        def wait():
            with gpu.device(None), gpu.stream(slow):
                late.wait(limit)

        with gpu.hold(slow):
            with gpu.stream(slow):
                late = s.all_reduce(torch.ones(3), name="late")
            waiting = thread.submit(wait)
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
            s.all_reduce(ready := torch.ones(5), name="ready").wait()
            assert gpu.launches[-1] == ("all_reduce", 20) and ("all_reduce", 12) not in gpu.launches
        waiting.result(20)
        assert ready.eq(2).all()


@pytest.mark.parametrize("limit", [None, 20], ids=["two streams", "a wait that may give up"])
def test_waiting_for_a_tensor_that_is_not_ready_holds_up_no_other(limit):
    ranks.run(2, _not_early, limit)


def _credit(rank, world):
    with simulated() as gpu, fc.Scheduler(partition_bytes=64, credit_bytes=128, timeout=60) as s:
        with gpu.hold(gpu.nccl):
            pending = s.all_reduce(torch.ones(160))
            with pytest.raises(fc.DeadlineError):
                pending.wait(timeout=0.3)
            assert rank or len(gpu.launches) <= 2  # Credit follows rank 0's device.
        pending.wait()
        assert len(gpu.launches) == 10


def test_credit_returns_only_when_the_device_has_finished():
    ranks.run(2, _credit)


def _latency(rank, world):
    with (
        simulated(rank, delay=0.02),
        mock.patch.object(ProgramOrderQueue, "poll_seconds", 0.4),
        mock.patch.multiple(probe, _FIRST_BYTES=64, _MOST_CPU_BYTES=64),
    ):
        session = Session(Peers.of(None), 60, [])
        session.start(ProgramOrderQueue(session))
        speed = probe.measure(session, torch.device("cpu"))
        session.close()
    return speed.latency


def test_the_probe_times_the_link_and_not_the_poll():
    assert max(ranks.run(2, _latency)) < 0.4 / 8  # It times four collectives at once.


def _stuck(rank, world, where):
    with simulated(strict=False) as gpu, gpu.hold(getattr(gpu, where)):
        s = fc.Scheduler(timeout=1)
        s.all_reduce(torch.ones(3), name="x")
        with pytest.raises(fc.DeadlineError, match="'x'"):
            s.close()


@pytest.mark.parametrize("where", ["default", "nccl"])
def test_a_stream_that_never_finishes_times_out(where):
    ranks.run(1, _stuck, where)


def _no_producer_wait():
    record = streams.record
    return mock.patch.object(
        handle, "streams", mock.Mock(wraps=streams, record=lambda *at: record(*at) and None)
    )


def _no_consumer_wait():
    return mock.patch.object(handle, "streams", mock.Mock(wraps=streams, wait=lambda *_: None))


def _no_keep_alive():
    conclude = engine.Engine._conclude

    def forgetful(self, flight, lane):
        conclude(self, flight, lane)
        batch = flight.transfer
        batch._parts[0].job.tensors.clear()
        batch._payload = batch._targets = None

    return mock.patch.object(engine.Engine, "_conclude", forgetful)


def _faults(rank, world, mutation):
    with simulated(strict=False) as gpu, mutation(), fc.Scheduler(timeout=60) as s:
        with gpu.hold(gpu.nccl):
            tensor = torch.ones(4, 3).t()
            dropped = s.all_reduce(torch.ones(5, 3).t())  # The program keeps only the handle.
            s._session.wait_until(dropped._usable)
            s.all_reduce(tensor).wait()
            result = tensor * 2
        assert result.eq(4).all()  # The values show nothing.
    return gpu.faults


@pytest.mark.parametrize(
    ("mutation", "fault"),
    [
        (_no_producer_wait, "on stream 1 does not wait for aten::ones on default"),
        (_no_consumer_wait, "aten::mul on default does not wait"),
        (_no_keep_alive, "early free"),
    ],
)
def test_removing_a_safeguard_is_caught(mutation, fault):
    for faults in ranks.run(2, _faults, mutation):
        assert any(fault in each for each in faults), faults


def test_with_every_safeguard_the_same_program_is_clean():
    assert ranks.run(2, _faults, mock.MagicMock) == [[], []]


def _one_launcher(rank, world):
    with simulated(), fc.Scheduler(timeout=60) as s, fc.Scheduler(timeout=60) as other:
        with s._book.lock:
            pending = s.all_reduce(torch.ones(2), name="x")
            for launch in (other.all_reduce, fc.all_reduce):
                with pytest.raises(fc.FusedCommError, match="still has 'x' outstanding"):
                    launch(torch.ones(2))
        pending.wait()
        other.all_reduce(torch.ones(2), name="y").wait()
        fc.all_reduce(torch.ones(2))


def test_nothing_else_launches_on_nccl_while_a_handle_is_outstanding():
    ranks.run(2, _one_launcher)


def _cancel(rank, world):
    with simulated(strict=False) as gpu:
        s = fc.Scheduler(partition_bytes=64, credit_bytes=512, timeout=60)
        pending = s.all_reduce(torch.ones(100_000))
        if rank == 1:
            s._session.wait_until(lambda: len(gpu.launches) > 5)
            s.close(cancel=True)
        with pytest.raises(fc.FusedCommError, match="rank 1 cancelled"):
            pending.wait()
        s.close()
        fc.all_reduce(total := torch.ones(16))
        assert total.eq(2).all()
    return len(gpu.launches)


def test_cancel_leaves_the_communicator_in_step():
    assert len(set(ranks.run(2, _cancel))) == 1


def test_a_waiter_is_ordered_behind_a_callback():
    with simulated() as gpu, fc.Scheduler() as s, gpu.stream(gpu.Stream()):
        tensor = torch.ones(3)

        def halve(_):
            with gpu.stream(gpu.current_stream()):
                tensor.mul_(0.5)

        s.all_reduce(tensor, callback=halve).wait()
        assert tensor.sum().item() == 1.5


def test_a_thread_of_the_program_opens_no_context_on_gpu_0():
    def visit(block):
        with block:
            pass

    with simulated(strict=False) as gpu, ThreadPoolExecutor(1) as thread:
        thread.submit(visit, streams.SideStream(torch.device("cpu")).current()).result()
        assert not gpu.faults
        thread.submit(visit, gpu.stream(gpu.default)).result()
        assert gpu.faults == ["stray context: leaving default selects GPU 0"]
