"""torch's own clipping and GradScaler give DDP's result in every mode, and keep the overlap."""

import pytest

from tests.support import ranks
from tests.training.clipping_loops import CLIPPING
from tests.training.harness import compare

SETTINGS = {"3 ranks": (3, False), "streams": (2, True)}
CASES = [(setting, name) for setting in SETTINGS for name in CLIPPING]


def _compare(rank, world, name, simulate, seed):
    compare(rank, world, CLIPPING[name], simulate, seed)


@pytest.mark.parametrize(("setting", "name"), CASES)
def test_same_result_as_ddp(setting, name):
    world, simulate = SETTINGS[setting]
    number = CASES.index((setting, name))
    ranks.run(world, _compare, name, simulate, number if number % 3 else None)
