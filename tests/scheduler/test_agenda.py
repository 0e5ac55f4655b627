"""Rank 0's decisions, without threads or processes."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedcomm.scheduler.agenda import Agenda, Load, cut, decide
from fusedcomm.scheduler.settings import Sizes
from fusedcomm.scheduler.spec import parse_spec, spec_of

SIZES = Sizes(partition_bytes=400, credit_bytes=1000, fusion_bytes=400)


def spec(numel, dtype=torch.float32, kind="all_reduce", immediate=False):
    return spec_of(kind, "sum", 0, "cpu", ((dtype, torch.Size([numel])),), None, immediate)


def queue_of(*specs):
    pieces = (cut(str(i), each, 0, i, SIZES, 2) for i, each in enumerate(specs))
    return sorted(itertools.chain(*pieces))


def test_credit_stops_the_queue_and_nothing_passes_the_head():
    queue = queue_of(spec(288), spec(1))
    assert decide(queue, Load(0)) == [[0], [1]]
    assert decide(queue, Load(900)) == []
    assert decide(queue, Load(0)) == [[0], [1]]  # Deciding changes nothing.


def test_immediate_ignores_credit():
    assert decide(queue_of(spec(10), spec(5000, immediate=True)), Load(1000)) == [[0]]


def test_only_like_pieces_fuse_even_when_they_alternate():
    queue = queue_of(*[spec(20), spec(20, torch.int32)] * 3)
    assert decide(queue, Load()) == [[0, 2, 4], [1, 3, 5]]


def test_an_underfilled_batch_waits_while_two_are_in_flight():
    assert decide(queue_of(spec(1)), Load(8, small_batches=2)) == []
    assert decide(queue_of(*[spec(1)] * 30), Load(8, small_batches=2)) == [list(range(30))]


def test_a_sharded_partition_counts_every_rank():
    assert [piece.nbytes for piece in queue_of(spec(96, kind="all_gather"))] == [384, 384]


def test_a_name_is_ready_when_every_rank_has_it():
    agenda = Agenda(3)
    assert agenda.report(2, "x", "spec", 5, now=1.0) is None
    assert agenda.report(0, "x", "spec", 3, now=2.0) is None
    entry = agenda.report(1, "x", "spec", 4, now=3.0)
    assert (entry.since, entry.priority, agenda.waiting) == (1.0, 3, {})


def test_a_spec_survives_the_wire():
    original = spec_of(
        "broadcast", "sum", 1, "cpu", ((torch.bool, torch.Size([2, 0])),), (1.0,), True, "exact"
    )
    assert parse_spec(original.text) is original


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 3), st.booleans()), max_size=20),
    st.builds(Sizes, st.integers(8, 900), st.integers(8, 2000), st.integers(0, 900)),
)
def test_every_element_goes_once_in_priority_order_within_the_sizes(submissions, sizes):
    agenda = Agenda(1)
    for name, (numel, priority, wide) in enumerate(submissions):
        text = spec(numel, torch.float64 if wide else torch.float32).text
        agenda.admit(str(name), agenda.report(0, str(name), text, priority, 0.0), sizes)
    covered, heads = [0] * len(submissions), []
    while agenda.queue:
        batches = agenda.take(Load())
        assert batches
        assert sum(piece.nbytes for batch in batches for piece in batch) <= sizes.credit_bytes
        for batch in batches:
            heads.append(batch[0].priority)
            limit = sizes.partition_bytes if len(batch) == 1 else sizes.fusion_bytes
            assert sum(piece.nbytes for piece in batch) <= limit
            assert len({piece.kind for piece in batch}) == 1
            for piece in batch:
                assert piece.start == covered[int(piece.name)]
                covered[int(piece.name)] = piece.stop
    assert covered == [numel for numel, _, _ in submissions]
    assert heads == sorted(heads)
