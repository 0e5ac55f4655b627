from dataclasses import replace

import pytest

from fusedcomm.errors import InputError
from fusedcomm.planning.plan import Operation, Part, Plan, PlanError
from fusedcomm.planning.profile import Link, Parameter
from fusedcomm.planning.search import search
from tests.planning.profiles import chain, changed, written

FULL = "g:a g:b g:c r:c s:c r:b s:b r:a s:a"


@pytest.mark.parametrize(
    ("text", "shard", "limit"),
    [
        ("x:a x:cb", "none", None),
        ("g:ca g:b s:a s:bc", "optimizer", None),
        (FULL, "parameters", 1000),
        ("g:a r:a g:b r:b g:c s:abc", "parameters", None),
        ("g:a g:b g:c s:c s:b r:a s:a", "parameters", 2000),
    ],
)
def test_legal_plans_are_accepted(text, shard, limit):
    plan = written(text, shard, limit)
    plan.check(chain())
    assert len(plan.operations) == len(text.split())


@pytest.mark.parametrize(
    ("text", "shard", "limit", "message"),
    [
        ("x:a x:c", "none", None, r"coverage rule: no all_reduce covers .*\[0:250\] of 'b'"),
        ("x:ab x:cb", "none", None, r"operation 1 .* coverage rule: .* 'b' .* in operation 0"),
        ("x:abc g:a", "none", None, "operation 1 breaks the kind rule"),
        ("g:abc r:a s:abc", "optimizer", None, "operation 1 breaks the kind rule"),
        ("x:abc x:", "none", None, "operation 1 .* no parts"),
        ("g:ab s:abc g:c", "optimizer", None, "operation 1 .* deadlock rule.* operation 2"),
        ("g:b r:b g:ac s:abc", "parameters", None, "operation 1 .* chain rule.* operation 2"),
        ("g:abc s:b r:c s:ac", "parameters", None, "operation 1 .* chain rule.* operation 2"),
        ("g:ab g:c s:c r:ab s:ab", "parameters", 1999, "operation 0 .* memory rule.* 2000 bytes"),
        ("g:b g:a g:c s:c r:b s:b r:a s:a", "parameters", 1000, "operation 1 .* memory rule"),
        ("g:a g:b g:c s:c r:b s:b s:a", "parameters", 1000, "operation 1 .* memory rule"),
        (FULL, "parameters", 999, r"below the largest layer \('a'\): 1000 bytes"),
        ("x:abc", "none", 1000, 'applies to shard="parameters"'),
        ("x:abc", "zero3", None, "shard: expected 'none' or"),
        (FULL, "parameters", -1, "memory_limit_bytes"),
    ],
)
def test_a_broken_plan_is_refused_with_the_operation_and_the_rule(text, shard, limit, message):
    with pytest.raises(InputError, match=message):
        written(text, shard, limit)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([(0, 0, 100), (0, 101, 250)], r"\[100:101\] of 'a'"),
        ([(0, 0, 100), (0, 99, 250)], r"\[99:100\] of 'a' are also in"),
        ([(0, 0, 251)], "outside the 250 elements"),
        ([(0, 0, 250), (0, 7, 7)], "is empty"),
        ([(0, 0, 250), (1, 0, 1)], "no parameter 1"),
        ([(-1, 0, 250)], "whole number"),
        ([(0, 0.5, 250)], "whole number"),
    ],
)
def test_parts_must_tile_their_parameter(parts, message):
    operations = [Operation("all_reduce", (Part(*part),)) for part in parts]
    with pytest.raises(PlanError, match=message):
        Plan("none", chain(1).parameters, operations)


def test_a_regather_covers_all_of_a_parameter_or_nothing():
    plan = written("g:a r:a s:a", "parameters", profile=chain(1))
    gather, _, scatter = plan.operations
    with pytest.raises(PlanError, match=r"no regather covers elements \[64:250\]"):
        replace(plan, operations=(gather, Operation("regather", (Part(0, 0, 64),)), scatter))


def test_dtypes_do_not_mix():
    with pytest.raises(PlanError, match="dtype rule: 'a' is float32, but 'b' is bfloat16"):
        written("x:abc", profile=changed(chain(), "b", dtype="bfloat16", itemsize=2))


def test_frozen_parameters_are_only_gathered_and_empty_ones_go_nowhere():
    profile = changed(changed(chain(), "b", trainable=False), "c", numel=0)
    written("x:a", profile=profile)
    written("g:a s:a", "optimizer", profile=profile)
    written("g:ab r:b s:a", "parameters", profile=profile)
    with pytest.raises(PlanError, match="'b' is frozen"):
        written("g:ab s:a", "optimizer", profile=profile)
    with pytest.raises(PlanError, match=r"no gather covers .* 'b'"):
        written("g:a s:a", "parameters", profile=profile)


def test_a_late_gradient_makes_an_order_deadlock_that_the_chain_allows():
    late = changed(chain(), "c", ready=6)
    text = "g:abc s:c r:b s:b r:a s:a"
    plan = written(text, "parameters")
    with pytest.raises(PlanError, match=r"operation 1 .* deadlock rule.* later operation 2"):
        plan.check(late)


def test_a_tied_weight_counts_against_the_limit_until_its_last_use():
    tied = changed(chain(), "a", released=2.5)
    with pytest.raises(PlanError, match=r"in use at one time \('a', 'b'\): 2000 bytes"):
        search(tied, shard="parameters", memory_limit_bytes=1999)
    assert search(tied, shard="parameters", memory_limit_bytes=2000).memory_limit_bytes == 2000


def test_a_layer_is_whole_together():
    joined = changed(chain(), "c", layer=1)
    with pytest.raises(PlanError, match=r"largest layer \('b', 'c'\): 2000 bytes"):
        Plan.random(joined, shard="parameters", memory_limit_bytes=1500)


def test_a_frozen_layer_is_freed_when_backward_leaves_it():
    profile = changed(chain(), "b", trainable=False, ready=6)
    assert written("g:a g:b g:c s:c r:b r:a s:a", "parameters", 1000, profile).operations


ENTRIES = [(name, 250, "float32", True) for name in "cab"]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (ENTRIES[:2], "'b' is missing here"),
        ([*ENTRIES, ("d", 1, "float32", True)], "no parameter 'd'"),
        ([("a", 251, "float32", True)], "'a' has 250 elements in the plan, but has 251"),
        ([("a", 250, "float16", True)], "'a' is float32 in the plan, but is float16"),
        ([("a", 250, "float32", False)], "'a' is trainable in the plan, but is frozen"),
    ],
)
def test_another_model_is_refused_by_its_first_difference(entries, message):
    plan = written("x:abc")
    plan.check_model(iter(ENTRIES))
    with pytest.raises(PlanError, match=f"another model: .*{message}"):
        plan.check_model(entries)


def test_a_profile_in_another_order_is_refused():
    other = replace(chain(), parameters=chain().parameters[::-1])
    with pytest.raises(PlanError, match="parameter 0 is 'a' in the plan, but 'c'"):
        written("x:abc").check(other)


def test_the_fingerprint_follows_what_runs_and_not_the_times():
    plans = [written(text) for text in ("x:abc", "x:acb", "x:a x:bc", "x:bc x:a")]
    plans += [written(FULL, "parameters", limit) for limit in (None, 1000, 2000)]
    assert len({plan.fingerprint for plan in plans}) == len(plans)
    assert written("x:abc", profile=chain().at_speed(1)).fingerprint == plans[0].fingerprint


def test_plans_and_profiles_print_readably():
    profile = changed(chain(), "a", name="a\n\x1b[2J")
    plan = written("x:a x:bc", profile=profile)
    title, first, second = str(plan).split("\n")
    assert plan.fingerprint in title
    assert first.split() == ["0", "all_reduce", "1000", "B", r"'a\n\x1b[2J'"]
    assert second.endswith("b, c")
    assert "forward 3000.0 ms" in str(profile)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Parameter("w", -1, "float32", 4, 0, 0), "'w': numel"),
        (lambda: Parameter("w", 1, "float32", 4, float("nan"), 0), "'w': needed"),
        (lambda: Parameter("w", True, "float32", 4, 0, 0), "'w': numel"),
        (lambda: Link(0, 0), "bytes_per_second"),
        (lambda: chain(world=0), "world"),
        (lambda: chain(links={"allreduce": Link(0, 1)}), "allreduce"),
        (lambda: changed(chain(), "b", name="a"), "'a' is listed twice"),
        (lambda: changed(chain(), "b", itemsize=2), "'b': itemsize"),
        (lambda: Plan.random("profile.json"), "Profile.load"),
        (lambda: Plan.random(chain(), seed=None), "seed"),
        (lambda: search(chain(world=1), world=4), "one rank"),
    ],
)
def test_bad_values_are_named(make, message):
    with pytest.raises(PlanError, match=message):
        make()
