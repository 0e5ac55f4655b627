import json
from dataclasses import replace

import pytest

from fusedcomm.errors import InputError
from fusedcomm.planning.placement import PLACEMENTS, resolve
from fusedcomm.planning.plan import Plan, PlanError
from fusedcomm.planning.search import search
from fusedcomm.planning.simulate import lower_bound, simulate
from tests.planning import rivals
from tests.planning.literal import Literal
from tests.planning.profiles import chain, changed, drawn, limit_for, mixed, written

NAMES = [["embed.weight", "head.weight"], ["blocks.1.w"], ["blocks.1.b"], ["blocks.10.w"]]
EACH = ["none", "optimizer", "parameters"]


@pytest.mark.parametrize(
    ("shard", "expected"),
    [
        ({}, "none none none none"),
        ({"": "optimizer", "blocks.1": "local"}, "optimizer local local optimizer"),
        ({"blocks.1.b": "none", "blocks": "parameters"}, "none parameters none parameters"),
        ({"": "optimizer", "head": "parameters"}, "parameters optimizer optimizer optimizer"),
        ({"embed": "none", "embed.weight": "local", "head": "local"}, "local none none none"),
    ],
)
def test_the_longest_dotted_prefix_wins(shard, expected):
    assert resolve(shard, NAMES) == expected.split()


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ({"embd": "local"}, "named 'embd'; did you mean 'embed'"),
        ({"10": "local"}, "did you mean 'blocks.10'"),
        ({"block": "local"}, "did you mean 'blocks'"),
        ({"qqq": "local"}, "named 'qqq'$"),
        ({"embed": "params"}, r"shard\['embed'\]: .* did you mean 'parameters'"),
        ({"": None}, "got None"),
        ({0: "none"}, "as a key, got 0"),
        ({"embed": "none", "head": "local"}, "'embed.weight' and 'head.weight' are one parameter"),
    ],
)
def test_a_bad_key_or_mode_is_named(shard, message):
    with pytest.raises(InputError, match=message):
        resolve(shard, NAMES)


@pytest.mark.parametrize("make", [search, Plan.random, lower_bound])
@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ({"a": "none", "b": "none"}, "'c' has no placement"),
        (dict.fromkeys(["a", "b", "c", "cc"], "none"), "named 'cc'; did you mean 'c'"),
        (dict.fromkeys("abc", "mixed"), r"shard\['a'\]: expected"),
        ("optimiser", "did you mean 'optimizer'"),
    ],
)
def test_a_mapping_needs_every_exact_name(make, shard, message):
    with pytest.raises(PlanError, match=message):
        make(chain(), shard=shard)


@pytest.mark.parametrize("mode", PLACEMENTS)
@pytest.mark.parametrize("make", [search, Plan.random])
def test_a_uniform_mapping_is_the_mode(make, mode):
    plan = make(chain(), shard=dict.fromkeys("abc", mode))
    assert plan == make(chain(), shard=mode) == Plan.from_json(plan.to_json())
    assert (plan.shard, plan.placements) == (mode, (mode,) * 3)
    assert plan.to_json()["version"] == (2 if mode == "local" else 1)
    assert simulate(plan, chain(), shard=mode) == simulate(plan, chain())


@pytest.mark.parametrize(
    ("text", "placements", "limit", "message"),
    [
        ("g:bc s:c s:b x:a", EACH, None, "operation 0 .* placement rule: 'b' is placed"),
        ("g:b g:c s:c s:b s:a", EACH, None, "kind rule: 'a' is placed \"none\""),
        ("g:b g:c r:b s:c s:b x:a", EACH, None, "operation 2 breaks the kind rule"),
        ("g:b g:c s:c s:b", EACH, None, "no all_reduce covers .* 'a'"),
        ("g:b x:a g:c s:c s:b", EACH, None, "operation 1 .* deadlock rule"),
        ("g:b g:c x:a r:c s:c s:b", EACH, None, "operation 2 .* chain rule"),
        ("g:b g:c s:c s:b x:a", EACH, 999, r"largest layer \('c'\): 1000 bytes"),
        ("x:a x:b", ["none", "local", "local"], None, "which has no operations"),
        ("x:a", ["none", "local", "local"], 1000, 'applies to shard="parameters"'),
        ("x:a", ["none", "local"], None, "each of the 3 parameters, got 2"),
    ],
)
def test_a_broken_mixed_plan_is_refused(text, placements, limit, message):
    with pytest.raises(PlanError, match=message):
        written(text, placements, limit)


def test_a_mixed_plan_on_paper():
    plan = written("g:b g:c r:c s:c s:b x:a", EACH, 1000)
    assert plan.shard == "mixed"
    assert '1 "none", 1 "optimizer", 1 "parameters"' in repr(plan)
    # Backward waits for c. Then come a's all-reduce and b's gather, which only overlap can hide.
    assert simulate(plan, chain()).step_seconds == 9 + 1 + 1 + 1
    assert simulate(plan, chain(), overlap_forward=True).step_seconds == 9 + 1 + 1
    with pytest.raises(PlanError, match='places \'b\' as "optimizer", not as "none"'):
        simulate(plan, chain(), shard="none")
    with pytest.raises(PlanError, match="expected 'mixed'"):
        replace(plan, shard="none")


def test_a_frozen_parameter_moves_only_if_its_weights_are_sharded():
    profile = chain()
    for name in "abc":
        profile = changed(profile, name, trainable=False)
    plan = search(profile, shard=dict(zip("abc", EACH)))
    assert {part.parameter for _, parts in plan.operations for part in parts} == {2}


def test_the_fingerprint_covers_placements():
    profile = changed(chain(), "c", trainable=False)
    plans = [written("x:ab", ["none", "none", how], None, profile) for how in ("none", "local")]
    plans.append(written("x:ab", ["none", "none", "optimizer"], None, profile))
    assert len({plan.fingerprint for plan in plans}) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (', "placement": "none"', "", "parameter 0: the key 'placement' is missing"),
        ('"placement": "none"', '"placement": "None"', "parameter 0: placement.* mean 'none'"),
        ('"version": 2', '"version": 1', "unknown key 'placement'"),
        ('"mixed"', '"none"', "shard: expected 'mixed', got 'none'"),
    ],
)
def test_a_spoilt_placement_in_a_file_is_named(old, new, message):
    text = json.dumps(written("g:b g:c s:c s:b x:a", EACH).to_json())
    with pytest.raises(PlanError, match=message):
        Plan.from_json(json.loads(text.replace(old, new)))


@pytest.mark.parametrize("overlap", [False, True])
def test_random_mixed_plans_agree_with_a_literal_run_and_never_beat_the_bound(overlap):
    for seed in range(240):
        odd = seed % 3 == 0
        profile = drawn(seed, 2 + seed % 15, odd=odd)
        shard = mixed(profile, seed, PLACEMENTS if seed % 7 else ("none", "optimizer"))
        limit = limit_for(profile, shard, seed % 5 / 8) if seed % 4 else None
        mode = {"shard": shard, "memory_limit_bytes": limit}
        plan = Plan.random(profile, seed, **mode)
        assert plan.placements == tuple(shard.values())
        assert Plan.from_json(plan.to_json()) == plan
        prediction = simulate(plan, profile, overlap_forward=overlap)
        bound = lower_bound(profile, overlap_forward=overlap, **mode)
        assert prediction.compute_seconds <= bound <= prediction.step_seconds * (1 + 1e-9)
        assert limit is None or prediction.peak_whole_bytes <= limit
        if not odd:
            literal = Literal(plan, profile, overlap).steady_step()
            assert prediction.step_seconds == pytest.approx(literal, rel=1e-9)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_search_of_mixed_plans_beats_random_ones(overlap):
    for seed, count in enumerate((4, 6, 14, 18, 30, 40)):
        profile = drawn(seed, count, odd=seed % 2)
        shard = mixed(profile, seed)
        limit = limit_for(profile, shard, seed / 6)
        plan = search(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)
        lucky = rivals.best_random(profile, plan.placements, overlap, limit, 100)
        assert simulate(plan, profile, overlap_forward=overlap).step_seconds <= lucky * (1 + 1e-9)
