"""Every loop, in every mode that it is valid in, gives DDP's weights and optimizer state."""

import pytest
import torch

from tests.support import ranks
from tests.support.gpus import full_except
from tests.training.harness import compare
from tests.training.loops import LOOPS

SETTINGS = {"2 ranks": (2, False), "3 ranks": (3, False), "streams": (2, True)}
# Compiling takes seconds, and the simulation's dispatch mode turns it off.
TWO_RANKS_ONLY = ("compiled", "a_compiled_function")
CASES = [
    (s, name) for s in SETTINGS for name in LOOPS if s == "2 ranks" or name not in TWO_RANKS_ONLY
]
# `make test` runs every loop on three ranks if it can, and a third of the other cases.
CHOSEN = [
    (setting, name)
    for number, (setting, name) in enumerate(CASES)
    if setting == "3 ranks" or name in TWO_RANKS_ONLY or number % 3 == 0
]


def _compare(rank, world, name, simulate, seed):
    compare(rank, world, LOOPS[name], simulate, seed)


@pytest.mark.parametrize("case", full_except(CHOSEN, CASES), ids="-".join)
def test_same_result_as_ddp(case):
    setting, name = case
    if name == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")
    world, simulate = SETTINGS[setting]
    number = CASES.index(case)
    # Random plans are harder on the runtime, and quicker to make; every fifth case searches.
    ranks.run(world, _compare, name, simulate, number if number % 5 else None)
