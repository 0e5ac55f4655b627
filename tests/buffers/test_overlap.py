"""The overlap tests against brute force."""

import itertools
import random

import torch

from fusedcomm.buffers import overlap

MEMORY = torch.zeros(2048, dtype=torch.uint8)


def random_view(rng):
    dtype = rng.choice([torch.uint8, torch.int16, torch.float32])
    shape = [rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]) for _ in range(rng.randrange(4))]
    strides = [rng.randrange(9) for _ in shape]
    return MEMORY.view(dtype).as_strided(shape, strides, rng.randrange(20))


def bytes_of(view):
    return [
        (view.storage_offset() + sum(i * s for i, s in zip(index, view.stride()))) * view.itemsize
        + byte
        for index in itertools.product(*map(range, view.shape))
        for byte in range(view.itemsize)
    ]


def test_overlaps_itself_and_extent():
    rng, answers = random.Random(0), set()
    for _ in range(3000):
        view = random_view(rng)
        held = bytes_of(view)
        answers.add(answer := overlap.overlaps_itself(view))
        assert answer == (len(set(held)) < len(held)), (view.shape, view.stride())
        assert overlap.extent_bytes(view) == (max(held) - min(held) + 1 if held else 0)
    assert answers == {True, False}


def test_pairs_that_share_a_byte():
    rng, found = random.Random(1), 0
    for _ in range(400):
        views = [random_view(rng) for _ in range(5)]
        held = [set(bytes_of(view)) for view in views]
        expected = [(i, j) for i, j in itertools.combinations(range(5), 2) if held[i] & held[j]]
        assert sorted(overlap.overlapping_pairs(views)) == expected
        found += len(expected)
    assert 200 < found < 3800


def test_same_view_never_confuses_two_orders():
    rng = random.Random(2)
    views = [random_view(rng) for _ in range(250)]
    same = [pair for pair in itertools.combinations(views, 2) if overlap.same_view(*pair)]
    assert len(same) > 20
    assert all(bytes_of(one) == bytes_of(other) for one, other in same)
    square = torch.zeros(3, 3)
    assert overlap.same_view(square, square.view(9))
    assert not overlap.same_view(square, square.t())
