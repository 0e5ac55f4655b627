"""offsets, gather_object, barrier and print_once."""

import collections
import contextlib
import io
import math
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from tests.support import ranks


def _offsets(rank, world):
    own = [rank + 1, 10 * (rank + 1)]
    spellings = [
        *(own, tuple(own), iter(own), list(torch.tensor(own)), list(np.array(own))),
        *(np.array(own, dtype) for dtype in (">i2", "u8", object)),
        *(np.array(own[::-1])[::-1], torch.tensor(own, dtype=torch.uint8)),
    ]
    for counts in spellings[rank:] + spellings[:rank]:
        result = fc.ragged.offsets(counts)
        assert (result.tolist(), result.dtype) == ([0, 1, 3, 6, 16, 36, 66], torch.int64)
    assert fc.ragged.offsets(own, cumulative=False).tolist() == [1, 2, 3, 10, 20, 30]
    assert fc.ragged.offsets(2**40 * rank).tolist() == [0, 0, 2**40, 3 * 2**40]
    assert fc.ragged.offsets([[], np.array([]), torch.tensor([])][rank]).tolist() == [0]
    with pytest.raises(fc.InputError, match="does not fit"):
        fc.ragged.offsets([2**63 - 1])


def test_offsets():
    ranks.run(3, _offsets)
    assert fc.ragged.offsets([2, 0, 3]).tolist() == [0, 2, 2, 5]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1, 2.5], "count 1: expected an integer, got 2.5"),
        ([True], "got True"),
        (None, "got None"),
        ([[1, 2]], r"got \[1, 2\]"),
        ("12", "got str"),
        ({1, 2}, "got set"),
        ([2**63], "count 0: expected 0 to"),
        (np.array([1, 2**63], "u8"), "count 1: expected 0 to"),
        (np.ones(2), "got float64"),
        (torch.ones(2, dtype=torch.bfloat16), "got torch.bfloat16"),
        (torch.ones(2, 2, dtype=torch.int64), "one dimension"),
    ],
)
def test_bad_counts(counts, message):
    with pytest.raises(fc.InputError, match=message):
        fc.ragged.offsets(counts)


def _metadata(rank):
    return {
        "text": 'é\n"\ud800' * 50_000 * rank,
        rank: (None, True, 2**70, -math.inf, 0.1, b"\0\xff"),
        (1, "a"): [{"tuple": [1]}, {"dict": {}}, (), []],
    }


def _objects(rank, world):
    with mock.patch("pickle.loads", side_effect=AssertionError):
        gathered = fc.ragged.gather_object(_metadata(rank), dst=2)
    assert gathered == ([_metadata(r) for r in range(world)] if rank == 2 else None)
    assert fc.ragged.gather_object(None) == (None if rank else [None] * world)


def test_objects_arrive_as_they_were():
    ranks.run(3, _objects)


def test_numpy_scalars_and_subclasses_arrive_as_builtins():
    [got] = fc.ragged.gather_object(
        [np.int8(3), np.float32(0.5), np.True_, collections.Counter("aa"), torch.Size([2])]
    )
    assert repr(got) == "[3, 0.5, True, {'a': 2}, (2,)]"


def test_an_object_that_contains_itself():
    loop = []
    loop.append(loop)
    with pytest.raises(fc.InputError, match="contains itself"):
        fc.ragged.gather_object(loop)


def _barrier_and_print(rank, world, folder):
    if rank == 2:
        time.sleep(0.2)
        (folder / "late").touch()
    fc.barrier()
    assert (folder / "late").exists()
    group = dist.new_group([1, 2])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        fc.print_once("all", rank, sep=":")
        if rank:
            fc.print_once("some", group=group)
    return output.getvalue()


def test_barrier_and_print_once(tmp_path):
    assert ranks.run(3, _barrier_and_print, tmp_path) == ["all:0\n", "some\n", ""]


def test_without_a_group_the_launcher_says_who_prints(capsys, monkeypatch):
    fc.barrier()
    fc.print_once("alone")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        fc.print_once(rank)
    assert capsys.readouterr().out == "alone\n0\n"
