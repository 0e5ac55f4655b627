import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.scheduler.batch import Batch
from tests.support import ranks
from tests.support.streams import maybe_simulated, simulated


def _assert_stopped(s, message):
    with pytest.raises(fc.FusedCommError, match=message):
        s.all_reduce(torch.ones(1))
    s.close()
    s.close()
    assert not [each for each in threading.enumerate() if each.name.startswith("fusedcomm")]


def _mismatch(rank, world, simulate):
    odd = rank == 1
    with maybe_simulated(simulate), fc.Scheduler(timeout=60) as s:
        for tensor, op, message in [
            (
                torch.ones(409598 if odd else 409600),
                "sum",
                "409600 .* ranks 0, 2; 409598 .* rank 1",
            ),
            (torch.ones(4).double() if odd else torch.ones(4), "sum", "float32.*float64.* rank 1"),
            (torch.ones(4), "max" if odd else "sum", "op is sum on ranks 0, 2; max on rank 1"),
            (
                [torch.ones(4)] * 1 + [torch.ones(1)] * odd,
                "sum",
                "tensor 1 is absent on ranks 0, 2",
            ),
        ]:
            with pytest.raises(fc.MismatchError, match=f"'layer3' was not sent.*{message}"):
                s.all_reduce(tensor, op, name="layer3").wait()
        assert s.counters()["collectives"] == 0
        tensor = torch.ones(2)
        s.all_reduce(tensor, name="layer3").wait()
        assert tensor.eq(3).all()


@pytest.mark.parametrize("simulate", [False, True])
def test_a_mismatch_raises_everywhere_before_the_launch(simulate):
    ranks.run(3, _mismatch, simulate)


def _unseen(rank, world):
    with pytest.raises(fc.MismatchError, match="'x'"), fc.Scheduler() as s:
        s.all_reduce(torch.ones(1 + rank), name="x")
    s.close()


def test_close_raises_an_error_that_nobody_waited_for():
    ranks.run(2, _unseen)


def _settings(rank, world):
    with pytest.raises(fc.MismatchError, match="credit_bytes is 1000 on rank 0; 1024 on rank 1"):
        fc.Scheduler(credit_bytes=["1kB", "1KiB"][rank])
    with pytest.raises(fc.FusedCommError, match=r"fusion_bytes: expected a size .* 'lots'"):
        fc.Scheduler(fusion_bytes=[0, "lots"][rank])
    fc.Scheduler().close()
    if rank == 0:
        with pytest.raises(fc.DeadlineError, match="rank 1 did not create the scheduler"):
            fc.Scheduler(timeout=0.2)
    dist.barrier()
    if rank == 1:
        with pytest.raises(fc.DeadlineError, match="rank 0 gave up waiting"):
            fc.Scheduler(timeout=0.2)
    fc.Scheduler().close()


def test_settings_that_differ_are_named():
    ranks.run(2, _settings)


def _never(rank, world, absent):
    s = fc.Scheduler(timeout=2)
    if rank in absent:
        dist.barrier()
        s._session._thread.join(30)
    else:
        with pytest.raises(
            fc.DeadlineError, match="'x' is missing from ranks? " + str(absent)[1:-1]
        ):
            s.all_reduce(torch.ones(1), name="x").wait()
        dist.barrier()
    _assert_stopped(s, "'x' is missing")


@pytest.mark.parametrize("absent", [[0], [1, 2]])
def test_a_name_never_submitted_names_the_missing_ranks(absent):
    ranks.run(3, _never, absent)


def _lose(rank, world, victim, how, midway, simulate):
    with maybe_simulated(simulate):
        s = fc.Scheduler(timeout=2, partition_bytes=4096)
        dist.barrier()
        if rank == victim:
            if not midway:
                time.sleep(0.2)
                how()
            pack, count = Batch.pack, iter(range(5))
            Batch.pack = lambda batch: how() if next(count, None) is None else pack(batch)
        handles = [s.all_reduce(torch.ones(20000), name=name) for name in "ab"]
        for handle in handles:
            with pytest.raises(fc.FusedCommError):
                handle.wait(timeout=30)
            with pytest.raises(fc.FusedCommError, match=r"died|stopped|timeout"):
                handle.done()
        if not simulate:  # The simulation's launch blocks on a frozen peer, as NCCL's first does.
            _assert_stopped(s, "died|stopped|timeout")


@pytest.mark.parametrize("how", [ranks.die, ranks.freeze])
@pytest.mark.parametrize(
    ("victim", "midway", "simulate"),
    [(0, False, False), (2, False, False), (0, True, False), (1, True, False), (1, True, True)],
)
def test_a_lost_peer_fails_every_waiter(how, victim, midway, simulate):
    ranks.run(3, _lose, victim, how, midway, simulate, lost=[victim])


def _error(rank, world, where):
    s = fc.Scheduler(timeout=60)
    if rank == 1 and where != "callback":
        mock.patch.object(Batch, where, side_effect=KeyError("oops")).start()
    callback = mock.Mock(side_effect=KeyError("oops") if rank == 1 else None)
    stranded = s.all_reduce(torch.ones(1), name=f"only on {rank}")
    dist.barrier()
    first = s.all_reduce(torch.ones(1), name="x", callback=callback)
    for handle in [first, stranded] if rank == 1 else [stranded]:
        with pytest.raises(fc.FusedCommError, match="KeyError: 'oops'"):
            handle.wait()
    _assert_stopped(s, "oops")


@pytest.mark.parametrize("where", ["pack", "unpack", "callback"])
def test_an_error_on_one_rank_reaches_all(where):
    ranks.run(3, _error, where)


def test_a_callback_that_blocks_times_out():
    release = threading.Event()
    s = fc.Scheduler(timeout=0.3)
    with pytest.raises(fc.DeadlineError, match="a callback of 'x' did not finish"):
        s.all_reduce(torch.ones(1), name="x", callback=lambda _: release.wait(60)).wait()
    release.set()
    _assert_stopped(s, "callback")


def _close_early(rank, world, closer):
    s = fc.Scheduler(timeout=100)
    tensor = torch.ones(2)
    if rank == closer:
        s.all_reduce(tensor, name="shared")
        dist.barrier()
        s.close()  # It waits for the peer's "shared", but not for the peer's close.
    else:
        lonely = s.all_reduce(torch.ones(1), name="lonely")
        dist.barrier()
        with pytest.raises(fc.FusedCommError, match=f"'lonely'.* rank {closer} closed"):
            lonely.wait()
        s.all_reduce(tensor, name="shared").wait()
    dist.barrier()
    assert tensor.eq(2).all()
    _assert_stopped(s, "closed")


@pytest.mark.parametrize("closer", [0, 1])
def test_close_drains_and_fails_only_what_it_strands(closer):
    ranks.run(2, _close_early, closer)


def _cancel(rank, world):
    s = fc.Scheduler(timeout=100)
    handle = s.all_reduce(torch.ones(1), name=f"only on {rank}")
    dist.barrier()
    if rank == 1:
        s.close(cancel=True)
    with pytest.raises(fc.FusedCommError, match="rank 1 cancelled"):
        handle.wait()
    s._session._thread.join(30)
    _assert_stopped(s, "cancelled")


def test_cancel_fails_the_handles_of_every_rank():
    ranks.run(2, _cancel)


def _many_lives(rank, world):
    for life in range(15):
        tensor = torch.ones(5000)
        with fc.Scheduler(partition_bytes=4096, timeout=60) as s:
            s.broadcast(tensor.mul_(rank), src=life % world)
        assert tensor.eq(life % world).all()


def test_closing_never_cuts_off_a_slower_rank():
    ranks.run(3, _many_lives)


START = "s = fc.Scheduler(timeout=300); t = torch.ones(300000)\n"
# Per script, the exit status of each rank. One that hangs is ended by an alarm, with status -14.
SCRIPTS = {
    "forgets": ("s.all_reduce(t).wait()", [0, 0]),
    "forgets pending": ("h = s.all_reduce(t)\nif rank: h.wait(); assert t[-1] == 2", [0, 0]),
    "forgets unmatched": ("s.all_reduce(t, name=str(rank))", [0, 0]),
    "drops it": ("h = s.all_reduce(t); del s; h.wait()", [0, 0]),
    "destroys first": ("s.all_reduce(t).wait(); dist.destroy_process_group(); s.close()", [0, 0]),
    "destroys pending": ("h = s.all_reduce(t); dist.destroy_process_group(); h.wait()", [0, 0]),
    "raises": ("h = s.all_reduce(t, name=str(rank))\nif rank: 1 / 0\nh.wait()", [1, 1]),
    "exits": ("if rank == 0: sys.exit(7)\ns.all_reduce(t).wait()", [7, 1]),
    "ctrl-c": (
        "import threading\n"
        "if rank == 0: threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()\n"
        "s.all_reduce(t, name=str(rank)).wait()",
        [-2, 1],
    ),
}


@pytest.fixture(scope="module")
def exits():
    return ranks.run_scripts(2, {name: START + body for name, (body, _) in SCRIPTS.items()})


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_exits_with_its_own_status(exits, name):
    assert [status for status, _ in exits[name]] == SCRIPTS[name][1], exits[name]
    assert not any("terminate called" in output for _, output in exits[name])
    assert name != "forgets unmatched" or all("was not sent" in text for _, text in exits[name])
    if name == "raises":
        assert "rank 1 cancelled: it raised ZeroDivisionError: division" in exits[name][0][1]


def _group_destroyed(rank, world):
    with simulated(strict=False):
        s = fc.Scheduler(timeout=60)
        s.all_reduce(torch.ones(3)).wait()
        if rank == 1:
            time.sleep(0.5)
            ranks.die()
        dist.destroy_process_group()
        s._session._thread.join(30)
        with pytest.raises(fc.FusedCommError, match="rank 1 has died"):
            s.close()
        _assert_stopped(s, "rank 1 has died")


def test_a_failure_after_the_process_group_is_destroyed_still_stops_the_threads():
    ranks.run(2, _group_destroyed, lost=[1])
