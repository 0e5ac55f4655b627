from dataclasses import replace

import pytest

from fusedcomm.planning.builtin import builtin_profile
from fusedcomm.planning.search import search
from fusedcomm.planning.simulate import simulate
from tests.planning.profiles import chain, changed, written

UNSHARDED = "g:a g:b g:c s:c r:b s:b r:a s:a"


# Three parameters of 1,000 bytes on four ranks. Each sum starts with what lasts.
@pytest.mark.parametrize(
    ("text", "shard", "limit", "changes", "peak"),
    [
        # In the step: the gradients, and the optimizer's copy.
        ("x:abc", "none", None, {}, 12000 + 3000 + 3000),
        ("x:abc", "none", None, {"wire_itemsize": 2}, 10500 + 3000 + 3000),
        ("x:abc", "none", None, {"optimizer_copies": 0}, 6000 + 3000),
        ("", "local", None, {}, 9000 + 3000 + 3000),
        # At the last pack: whole gradients, staging buffers, and sharded gradients.
        ("g:abc s:abc", "optimizer", None, {}, 5250 + 3000 + 3000 + 750),
        ("g:a g:b g:c s:c s:b s:a", "optimizer", None, {}, 5250 + 1000 + 2000 + 750),
        ("g:a g:b g:c s:c s:b s:a", "optimizer", None, {"wire_itemsize": 2}, 5250 + 2750),
        # At the gather: its staging buffer, and sharded gradients.
        ("g:abc s:c s:b s:a", "optimizer", None, {"wire_itemsize": 2}, 5250 + 3000 + 750),
        # With a's gradient complete: its weight, two staging buffers, and two sharded gradients.
        (UNSHARDED, "parameters", 1000, {}, 2250 + 1000 + 1000 + 2000 + 500),
        # At b's pack: its gradient, two staging buffers, and two sharded gradients.
        ("g:b g:c s:c s:b x:a", ["none", "optimizer", "parameters"], None, {}, 6500 + 3500),
    ],
)
def test_peaks_that_can_be_worked_out_on_paper(text, shard, limit, changes, peak):
    assert simulate(written(text, shard, limit), chain(world=4, **changes)).peak_bytes == peak


def test_a_deferred_step_copies_one_operation_at_a_time():
    prediction = simulate(written("x:c x:b x:a"), chain(), overlap_forward=True)
    assert prediction.peak_bytes == 12000 + 3000 + 1000


def test_frozen_parameters_count_only_their_weights():
    profile = changed(chain(1, world=4), "a", trainable=False)
    assert simulate(written("", "optimizer", None, profile), profile).peak_bytes == 1000
    plan = written("g:a", "parameters", None, profile)
    assert simulate(plan, profile).peak_bytes == 250 + 1000 + 1000


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("rate", [1e8, 1e12])
@pytest.mark.parametrize("model", ["encoder", "gpt2"])
def test_sharded_state_on_four_ranks_takes_at_most_3_2_model_sizes(model, rate, overlap):
    profile = builtin_profile(model, world=4, bytes_per_second=rate, compute_seconds=0.3)
    plan = search(profile, shard="optimizer", overlap_forward=overlap)
    size = sum(p.nbytes for p in profile.parameters)
    assert max(map(plan.nbytes, plan.operations)) <= 0.251 * size
    assert simulate(plan, profile, overlap_forward=overlap).peak_bytes <= 3.2 * size


def test_a_small_model_is_not_cut_up():
    profile = replace(chain(14), launch_seconds=100)
    assert len(search(profile, shard="optimizer").operations) == 2
