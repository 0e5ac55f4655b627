"""Optimizers with owners, and `param_dtype`, on real GPUs."""

import pytest

from tests.support.gpus import ARRANGEMENTS, full_except, on_gpus
from tests.training import generator
from tests.training.optim import test_owners
from tests.training.params import test_param_dtype

pytestmark = pytest.mark.gpu


def _muon(rank, world, device):
    # Beyond two ranks the order of a sum varies, and Muon's bf16 magnifies its last bit.
    tolerance = 1e-5 if world == 2 else 2e-2
    test_owners.same_as_ddp(
        rank, world, test_owners.muon_with_adamw, device=device, tolerance=tolerance
    )


@pytest.mark.parametrize("arrangement", full_except(["nccl"], ARRANGEMENTS))
def test_muon_with_adamw(arrangement):
    on_gpus(arrangement, _muon)


def _life(rank, world, device):
    modes = test_owners.SHARDED[1:3]
    test_owners.same_as_ddp(rank, world, test_owners.a_whole_life, modes, device=device)


@pytest.mark.full
def test_groups_edits_state_dicts_and_release():
    on_gpus("nccl", _life)


def _fsdp2(rank, world, device):
    cases, tolerance = test_param_dtype.CASES[:2], 0.0 if world == 2 else 3e-2
    test_param_dtype.same_as_fsdp2(rank, world, cases, device=device, tolerance=tolerance)
    test_param_dtype.masters(rank, world, device)


def test_param_dtype_gives_fsdp2_s_result_and_keeps_the_masters():
    on_gpus("nccl", _fsdp2)


def _generated(rank, world, device):
    cases = {seed: generator.draw(seed) for seed in range(200)}
    pairs = {seed: case for seed, case in cases.items() if case.world == 2}
    narrow = [seed for seed, case in pairs.items() if "param_dtype" in case.options]
    owned = [s for s, c in pairs.items() if "lamb" in c.optimizers and c.options["shard"] != "none"]
    generator.check(rank, world, narrow[:2] + owned[:2], device=device)


@pytest.mark.full
def test_generated_loops():
    on_gpus("nccl", _generated)
