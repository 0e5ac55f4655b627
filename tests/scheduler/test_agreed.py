import gc
import threading
import tracemalloc
import weakref

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.transport.backends.gloo import GlooBackend
from tests.support import ranks
from tests.support.stress import stress

SMALL = {"partition_bytes": 1000, "credit_bytes": 3000, "fusion_bytes": 2000}


@pytest.mark.parametrize("world", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("seed", "settings"), [(1, {}), (2, SMALL), (3, {**SMALL, "pattern": "parameter_server"})]
)
def test_any_order_from_any_thread(world, seed, settings):
    counters = ranks.run(world, stress, seed, **settings)
    assert len({(each["collectives"], each["bytes"]) for each in counters}) == 1
    assert counters[0]["submitted"] == counters[0]["completed"] == 60


def test_without_a_process_group():
    assert stress(0, 1, 4, **SMALL)["completed"] == 60


def _two_groups(rank, world):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 2])]
    mine = [group for group, members in zip(groups, [(0, 2), (1, 2)]) if rank in members]
    schedulers = [fc.Scheduler(group, timeout=60) for group in mine]
    tensors = [torch.tensor([float(rank)]) for _ in mine]
    for handle in [s.broadcast(t, src=2, name="x") for s, t in zip(schedulers, tensors)]:
        handle.wait()
    for scheduler, tensor in zip(schedulers, tensors):
        with scheduler:
            scheduler.all_reduce(tensor, name="x")
    return [tensor.item() for tensor in tensors]


def test_groups_that_overlap():
    assert ranks.run(3, _two_groups) == [[4.0], [4.0], [4.0, 4.0]]


def _log_launches():
    launches, start = [], GlooBackend.start
    GlooBackend.start = lambda wire, each: (launches.append(each), start(wire, each))[1]
    return launches


def _priority(rank, world):
    finished = []
    s = fc.Scheduler(partition_bytes=400, credit_bytes=400, fusion_bytes=0, timeout=60)
    with s, s._book.lock:  # The scheduler thread sees all of them at once.
        for name, priority in [("late", 9), ("soon", -1.5), ("first in", 3), ("second in", 3)]:
            s.all_reduce(
                torch.ones(250),
                name=name,
                priority=priority,
                callback=lambda h: finished.append(h.name),
            )
        s.all_reduce(
            torch.ones(250),
            name="now",
            priority=99,
            immediate=True,
            callback=lambda h: finished.append(h.name),
        )
    assert finished == ["now", "soon", "first in", "second in", "late"]
    assert s.counters()["collectives"] == 1 + 4 * 3


def test_the_lowest_number_goes_first_and_immediate_before_it():
    ranks.run(2, _priority)


def _sizes(rank, world):
    launches = _log_launches()
    with fc.Scheduler(partition_bytes="1KiB", credit_bytes=3000, fusion_bytes=2048) as s:
        s.all_reduce(torch.ones(2560)).wait()
        assert [each.local.nbytes for each in launches] == [1024] * 10
        if rank == 0:
            assert s.counters()["peak_bytes_in_flight"] in (1024, 2048)

        launches.clear()
        s.all_reduce(torch.ones(1, 1000), weights=[1, 2, 1]).wait()
        assert [each.local.numel() for each in launches] == [250, 500, 250]

        launches.clear()
        with s._book.lock:
            handles = [s.all_reduce(torch.ones(16)) for _ in range(32)]
        for handle in handles:
            handle.wait()
        assert [each.local.nbytes for each in launches] == [2048]


def test_partitions_weights_credit_and_fusion():
    ranks.run(2, _sizes)


def _owners(rank, world):
    launches = _log_launches()
    tensor = torch.full((900,), float(rank))
    with fc.Scheduler(partition_bytes=400, pattern="parameter_server") as s:
        s.all_reduce(tensor, weights=[1] * 9)
    assert tensor.eq(3).all()
    assert [(each.kind, each.root) for each in launches] == [("push_pull", r) for r in range(3)] * 3


def test_owners_are_spread_evenly():
    ranks.run(3, _owners)


def _in_place_shards(rank, world):
    whole = torch.arange(600.0) + rank
    own = whole.view(world, -1)[rank]
    with fc.Scheduler(partition_bytes=512) as s:
        s.reduce_scatter(own, whole, "avg").wait()
        s.all_gather(whole, own).wait()
    assert torch.equal(whole, torch.arange(600.0) + 0.5)


def test_a_shard_may_be_its_own_part_of_the_whole():
    ranks.run(2, _in_place_shards)


def test_a_callback_sees_the_result_and_may_submit_again():
    tensor, seen, last = torch.ones(3), [], threading.Event()

    def again(handle):
        handle.wait()
        seen.append(handle.done())
        s.all_reduce(tensor, name="x", callback=again) if len(seen) < 3 else last.set()

    with fc.Scheduler() as s:
        first = s.all_reduce(tensor, name="x", callback=again)
        assert last.wait(60)
        first.wait()
        first.add_done_callback(lambda handle: seen.append(handle.name))
    assert seen == [True, True, True, "x"]


def test_tensors_from_inference_mode_and_leaves_are_written():
    with torch.inference_mode():
        made = torch.zeros(2, 3).t()
    leaf = torch.nn.Parameter(torch.zeros(6))
    with fc.Scheduler() as s:
        s.all_gather([made, leaf], [torch.ones(6), torch.ones(6)])
    assert made.eq(1).all()
    assert leaf.eq(1).all()
    assert leaf._version > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.all_reduce(torch.ones(2).int(), "avg", name="n"), "'n': tensor 0: .*int32"),
        (lambda s: s.all_reduce({"w": torch.ones(1).expand(2)}), "tensor 'w': .* overlaps itself"),
        (lambda s: s.all_reduce(torch.ones(2).to_sparse()), "expected a dense tensor"),
        (lambda s: s.all_reduce(torch.ones(2), name=3), "name: expected text"),
        (lambda s: s.all_reduce(torch.ones(2), priority=float("nan")), "priority: expected"),
        (lambda s: s.all_reduce(torch.ones(2), weights=[1, -1]), "weights: expected"),
        (lambda s: s.all_reduce(torch.ones(2), callback=3), "callback: expected"),
        (lambda s: s.broadcast(torch.ones(2), src=1), "src: expected .* rank 0, got 1"),
        (lambda s: s.all_gather(torch.ones(3), torch.ones(2)), "output tensor 0: expected 2 .* 3"),
        (lambda s: s.reduce_scatter([torch.ones(2)], []), "one input per output, so 1, got 0"),
        (lambda s: s.all_gather((t := torch.ones(3))[1:], t[:2]), "overlaps nothing"),
    ],
)
def test_bad_input_is_named_and_stops_nothing(call, message):
    with fc.Scheduler() as s:
        with pytest.raises(fc.InputError, match=message):
            call(s)
        s.all_reduce(torch.ones(2)).wait()
        assert s.counters()["submitted"] == 1


def test_a_name_and_its_memory_are_taken_until_done():
    tensor = torch.ones(2)
    with fc.Scheduler() as s:
        with s._book.lock:
            handle = s.all_reduce(tensor, name="x")
            assert not handle.done()
            with pytest.raises(fc.InputError, match="'x' is in use"):
                s.all_reduce(torch.ones(2), name="x")
            with pytest.raises(fc.InputError, match="in flight, got that of 'x'"):
                s.all_reduce(tensor[1:], name="y")
            with pytest.raises(fc.InputError, match="in flight, got that of 'x'"):
                s.all_gather(torch.ones(2), tensor)
            shared = torch.ones(2)
            s.all_gather(torch.ones(2), shared)
            s.all_gather(torch.ones(2), shared)
            with pytest.raises(fc.InputError, match="in flight"):
                s.all_reduce(shared)
        handle.wait()
        s.all_reduce(tensor, name="x")


def test_nothing_is_kept_of_finished_steps():
    def steps(first, count):
        for step in range(first, first + count):
            s.all_reduce(torch.ones(4), name=f"step {step}").wait()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with fc.Scheduler() as s:
        tensor = torch.ones(4)
        alive, handle = weakref.ref(tensor), s.all_reduce(tensor)
        del tensor
        handle.wait()
        tracemalloc.start()
        try:
            before = steps(0, 200)
            assert steps(200, 2000) - before < 20_000
        finally:
            tracemalloc.stop()
        assert alive() is None


def _chain(rank, world):
    shard, whole = torch.zeros(2), torch.zeros(4)
    with fc.Scheduler(timeout=60) as s:
        s.all_reduce([], name="empty", callback=lambda handle: handle.wait())
        s.reduce_scatter(
            shard, torch.ones(4), callback=lambda _: s.all_gather(whole, shard, name="b")
        )
    assert whole.eq(2).all()


def test_close_drains_what_callbacks_submit():
    ranks.run(2, _chain)
