"""fc.ragged beside what people write with torch.distributed, on four CPU ranks."""

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from bench.ranks import on_ranks, once
from fusedcomm.measure.turns import Timing, in_turns, speedup

WORLD, WIDTH, SKEW = 4, 64, 20
ROW_BYTES = 4 * WIDTH


def _compare(contenders, rounds):
    """Our median seconds, and our speed against each peer. The slowest rank sets each time."""
    times = in_turns(contenders, rounds=rounds, before=dist.barrier)
    samples = torch.tensor([result.wall.samples for result in times.values()])
    dist.all_reduce(samples, dist.ReduceOp.MAX)
    ours, *others = (Timing(tuple(row)) for row in samples.tolist())
    names = list(times)[1:]
    return ours.median, {name: speedup(ours, other) for name, other in zip(names, others)}


def _padded_scatters(messages):
    """Exchange the lengths, pad to the longest, and scatter from each rank in turn."""
    rank = dist.get_rank()
    lengths = [torch.empty(WORLD, dtype=torch.int64) for _ in range(WORLD)]
    dist.all_gather(lengths, torch.tensor([len(message) for message in messages]))
    longest = int(torch.stack(lengths).max())
    padded = [torch.empty(longest, WIDTH) for _ in messages]
    for place, message in zip(padded, messages):
        place[: len(message)] = message
    received = [torch.empty(longest, WIDTH) for _ in messages]
    for source in range(WORLD):
        dist.scatter(received[source], padded if source == rank else None, source)
    return [each[: lengths[source][rank]] for source, each in enumerate(received)]


def _all_to_all(megabytes, hot, rounds):
    """`megabytes` is the sum over all ranks. Each of `hot` ranks has one long message."""
    rank = dist.get_rank()
    rows = torch.ones(WORLD, WORLD, dtype=torch.int64)
    for source in range(hot):
        rows[source, (source + 1) % WORLD] = SKEW
    rows *= max(round(megabytes * 1e6 / ROW_BYTES / int(rows.sum())), 1)
    outgoing, incoming = rows[rank].tolist(), rows[:, rank].tolist()
    messages = [torch.rand(count, WIDTH) for count in outgoing]
    joined, kept = torch.cat(messages), torch.empty(sum(incoming), WIDTH)

    def bare(into):
        dist.all_to_all_single(into, joined, incoming, outgoing)
        return into

    def sizes_first():
        sizes = torch.empty(WORLD, dtype=torch.int64)
        dist.all_to_all_single(sizes, rows[rank])
        bare(torch.empty(sum(sizes.tolist()), WIDTH))

    contenders = {
        "ours": lambda: fc.ragged.all_to_all(messages),
        "sizes first": sizes_first,
        "bare": lambda: bare(torch.empty_like(kept)),
        "kept": lambda: bare(kept),
    }
    if megabytes <= 16:  # The padding is up to nine times the data, and slow to time.
        contenders["padded"] = lambda: _padded_scatters(messages)
        assert torch.equal(torch.cat(_padded_scatters(messages)), bare(kept))
    assert torch.equal(torch.cat(fc.ragged.all_to_all(messages)), bare(kept))
    return _compare(contenders, rounds)


def skewed_all_to_all(cases):
    return [_all_to_all(*case) for case in cases]


@pytest.mark.parametrize(
    ("gbit", "cases"),
    [
        (None, [(0.1, 1, 101), (16, 1, 41), (16, WORLD, 41)]),
        (None, [(64, 1, 31), (64, WORLD, 31), (256, 1, 15)]),
        (1, [(16, 1, 9)]),
    ],
    ids=["small", "large", "link"],
)
def test_all_to_all(benchmark, targets, gbit, cases):
    link, results = once(benchmark, on_ranks, WORLD, skewed_all_to_all, gbit=gbit, cases=cases)
    for (megabytes, hot, _), (seconds, speed) in zip(cases, results[0]):
        case = f"all_to_all, {megabytes} MB, {hot} long, {link}"
        detail = f"{seconds * 1e3:.1f} ms"
        if "padded" in speed:
            targets.at_least(f"{case}: against padding", 3, speed["padded"], detail=detail)
        name, ratio = f"{case}: time / bare", 1 / speed["bare"]
        detail = (
            f"{detail}; {1 / speed['kept']:.2f}x if it reuses its output, "
            f"{1 / speed['sizes first']:.2f}x if it exchanges sizes"
        )
        if megabytes >= 16:
            targets.at_most(name, 1.15, ratio, detail=detail)
        else:
            targets.record(name, "", f"{ratio:.2f}x", detail=detail)


def _all_gather(megabytes):
    unit = max(round(megabytes * 1e6 / ROW_BYTES / (SKEW + WORLD - 1)), 1)
    tensor = torch.rand(unit * (SKEW if dist.get_rank() == 1 else 1), WIDTH)

    def pickled():
        received = [None] * WORLD
        dist.all_gather_object(received, tensor)
        return received

    assert all(map(torch.equal, fc.ragged.all_gather(tensor), pickled()))
    return _compare({"ours": lambda: fc.ragged.all_gather(tensor), "pickled": pickled}, 31)


def skewed_all_gather(sizes):
    return [_all_gather(megabytes) for megabytes in sizes]


def test_all_gather(benchmark, targets):
    sizes = [0.01, 1, 16]
    _, results = once(benchmark, on_ranks, WORLD, skewed_all_gather, sizes=sizes)
    for megabytes, (seconds, speed) in zip(sizes, results[0]):
        name = f"all_gather, {megabytes} MB: against all_gather_object"
        targets.at_least(name, 2, speed["pickled"], detail=f"{seconds * 1e3:.1f} ms")
