import os
import subprocess
import sys
from collections import Counter

import pytest

from fusedcomm.planning.operation import KINDS
from fusedcomm.planning.plan import Plan
from fusedcomm.planning.simulate import simulate
from tests.planning.profiles import drawn, limit_for


@pytest.mark.parametrize("shard", KINDS)
def test_random_plans_cover_every_element_once_and_keep_the_limit(shard):
    for seed in range(150):
        profile = drawn(seed, seed % 30)
        limit = limit_for(profile, shard, (0, 0.1, 0.5)[seed % 3]) if seed % 4 else None
        plan = Plan.random(profile, seed, shard=shard, memory_limit_bytes=limit)
        carried = Counter()
        for kind, parts in plan.operations:
            for index, start, stop in parts:
                carried[kind, index] += stop - start
        for index, p in enumerate(profile.parameters):
            assert carried[KINDS[shard][-1], index] == p.numel * p.trainable
            assert carried["regather", index] in (0, p.numel)
        assert limit is None or simulate(plan, profile).peak_whole_bytes <= limit


@pytest.mark.parametrize(
    ("shard", "share"), [*((shard, None) for shard in KINDS), ("parameters", 0.2)]
)
def test_every_kind_is_fused_partitioned_and_left_alone(shard, share):
    profile = drawn(1, 40, odd=False)
    limit = share and limit_for(profile, shard, share)
    plans = [Plan.random(profile, n, shard=shard, memory_limit_bytes=limit) for n in range(20)]
    assert len({plan.fingerprint for plan in plans}) == 20
    seen = set()
    for plan in plans:
        for kind, parts in plan.operations:
            index, start, stop = parts[0]
            cut = stop - start < profile.parameters[index].numel
            seen.add((kind, "fused" if len(parts) > 1 else "cut" if cut else "alone"))
    assert seen == {(kind, fate) for kind in KINDS[shard] for fate in ("fused", "cut", "alone")}


def test_some_plans_keep_parameters_and_some_regather_among_the_gathers():
    kept = early = False
    for seed in range(30):
        operations = Plan.random(drawn(1, 8, odd=False), seed, shard="parameters").operations
        kinds = [kind for kind, _ in operations]
        again = {part[0] for kind, parts in operations if kind == "regather" for part in parts}
        kept |= len(again) < 8
        early |= "regather" in kinds[: kinds.count("gather")]
    assert kept
    assert early


def test_other_processes_make_the_same_plans_without_torch():
    script = """
import sys
from fusedcomm.planning.plan import Plan
from fusedcomm.planning.search import search
from tests.planning.profiles import MODES, drawn
for shard, overlap in MODES:
    print(Plan.random(drawn(5, 30), 7, shard=shard).fingerprint)
    print(search(drawn(5, 30), shard=shard, overlap_forward=overlap).fingerprint)
print(search(drawn(5, 14), shard="auto", budget_bytes="90MB").fingerprint)
assert "torch" not in sys.modules
"""
    printed = [
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, timeout=120
        )
        for seed in "12"
    ]
    assert printed[0] == printed[1]
    assert printed[0].split()[0].decode() == Plan.random(drawn(5, 30), 7).fingerprint
