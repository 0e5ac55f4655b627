"""Every loop, in every mode that it is valid in, gives DDP's weights and optimizer state."""

import pytest

from tests.support import ranks
from tests.training.harness import compare
from tests.training.loops import LOOPS

# World size, simulated streams, random plans.
SETTINGS = {"2 ranks": (2, False, False), "3 ranks": (3, False, True), "streams": (2, True, True)}
# The simulation's dispatch mode turns torch.compile off.
NOT_ON_STREAMS = ("compiled", "a_compiled_function")
CASES = [
    (s, name) for s in SETTINGS for name in LOOPS if s != "streams" or name not in NOT_ON_STREAMS
]


def _compare(rank, world, name, simulate, random_plans):
    seed = list(LOOPS).index(name) if random_plans else None
    compare(rank, world, LOOPS[name], simulate, seed)


@pytest.mark.parametrize(("setting", "name"), CASES)
def test_same_result_as_ddp(setting, name):
    world, *how = SETTINGS[setting]
    ranks.run(world, _compare, name, *how)
