"""Layouts against element-by-element lists."""

import random
from itertools import pairwise

from fusedcomm.buffers import layout
from fusedcomm.kernels.table import PADDING


def elements(plan):
    """(tensor, element) or None at each place. Checks that the segments tile the buffer."""
    found = []
    for index, start, length, offset in plan.segments:
        assert offset == len(found)
        assert length > 0
        found += [None if index == PADDING else (index, start + n) for n in range(length)]
    assert len(found) == plan.numel
    return found


def test_rank_major_layouts_and_their_windows():
    rng = random.Random(0)
    for _ in range(300):
        numels = [rng.randrange(20) for _ in range(rng.randint(1, 5))]
        world, align = rng.randint(1, 5), rng.choice([1, 4])
        sizes = [layout.shard_numel(numel, world) for numel in numels]
        expected = []
        for rank in range(world):
            part = []
            for index, (numel, size) in enumerate(zip(numels, sizes)):
                part += [None] * (-len(part) % align if size else 0)
                own = range(rank * size, (rank + 1) * size)
                part += [(index, n) if n < numel else None for n in own]
            expected += part
        plan = layout.rank_major(layout.in_order(layout.whole(sizes), align), numels, world)
        assert elements(plan) == expected
        start, stop = sorted(rng.randint(0, plan.numel) for _ in range(2))
        assert elements(plan.window(start, stop)) == expected[start:stop]


def test_even_bounds_are_few_aligned_and_within_the_limit():
    rng = random.Random(1)
    for _ in range(1000):
        numel, most, align = rng.randint(1, 300), rng.randint(1, 80), rng.choice([1, 8])
        bounds = layout.even_bounds(numel, most, align)
        sizes = [stop - start for start, stop in pairwise(bounds)]
        unit = align if most >= align else 1
        assert (bounds[0], bounds[-1]) == (0, numel)
        assert 0 < min(sizes) <= max(sizes) <= most
        assert max(sizes) - min(sizes) < 2 * unit
        assert all(bound % unit == 0 for bound in bounds[:-1])
        assert len(sizes) == -(-numel // (most // unit * unit))


def test_weighted_bounds_are_within_one_element_of_each_share():
    rng = random.Random(2)
    for _ in range(500):
        numel = rng.choice([0, 1, 7, 1000, 2**40 + 1])
        weights = [*(rng.choice([0, 1, 0.1, 1e-9, 37]) for _ in range(rng.randrange(6))), 2]
        bounds = layout.weighted_bounds(numel, weights)
        assert (bounds[0], bounds[-1]) == (0, numel)
        for (start, stop), weight in zip(pairwise(bounds), weights, strict=True):
            assert abs(stop - start - numel * weight / sum(weights)) <= (1.001 if weight else 0)
