"""Models and loops that nobody wrote down give DDP's result too."""

import pytest

from tests.support import ranks
from tests.training import generator

BATCHES = [
    pytest.param(world, seeds[start : start + 6], marks=pytest.mark.full if start else ())
    for world, seeds in generator.by_world(range(36)).items()
    for start in range(0, len(seeds), 6)
]


@pytest.mark.parametrize(("world", "seeds"), BATCHES, ids=str)
def test_same_result_as_ddp(world, seeds):
    ranks.run(world, generator.check, seeds)


def test_on_simulated_streams():
    ranks.run(2, generator.check, range(100, 108), simulate=True)
