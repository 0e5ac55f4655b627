"""A short loop in each mode gives DDP's result. It runs on every torch that is supported."""

import pytest
import torch

from tests.support import ranks
from tests.training import wires
from tests.training.harness import MODES, assert_same, outcome

MORE = {
    "auto": {"shard": "auto", "overlap_forward": True},
    "mixed": {"shard": {"": "optimizer", "first": "parameters", "out": "none"}},
    "replicas of shards": {"shard": "parameters", "shard_ranks": 1},
}


def _loop(run):
    run.train(*run.build())


def _exact(rank, world):
    expected, _ = outcome(_loop, rank, world, None)
    for options in (MODES | MORE).values():
        actual, said = outcome(_loop, rank, world, options)
        assert_same(actual, expected)
        assert not said, options


def _rounded(rank, world):
    wires.compare(rank, world, "plain", {"wire_dtype": torch.int8}, seed=0)


@pytest.mark.parametrize("check", [_exact, _rounded], ids=["exact", "int8"])
def test_each_mode_on_two_ranks(check):
    ranks.run(2, check)
