import random

import pytest

from fusedcomm.measure.advice import advise, advise_ddp, fit_link
from fusedcomm.measure.turns import Timing

SIZES = [8, *(1 << power for power in range(19, 27))]


def noisy(seconds, generator, noise=0.01):
    return Timing(tuple(seconds * generator.lognormvariate(0, noise) for _ in range(7)))


@pytest.mark.parametrize(("latency", "rate"), [(20e-6, 100e9), (300e-6, 125e6), (2e-3, 1e9)])
def test_the_fit_finds_a_known_link_through_noise(latency, rate):
    generator = random.Random(0)
    fit = fit_link({n: (latency + n / rate) * generator.uniform(0.97, 1.03) for n in SIZES})
    assert fit.link.latency == pytest.approx(latency, rel=0.04)
    assert fit.link.bytes_per_second == pytest.approx(rate, rel=0.04)
    assert 0 < fit.worst_error < 0.07


@pytest.mark.parametrize("seconds", [{8: 1e-3}, {8: 1e-3, 64: 1.2e-3}, {8: 1e-3, 64: 0.9e-3}])
def test_sizes_that_show_no_bandwidth_give_no_fit(seconds):
    assert fit_link(seconds) is None


@pytest.mark.parametrize(
    ("times", "verdict", "size"),
    [
        ({1: 1.0, 2: 1.0, 4: 0.99}, "noise", None),
        ({1: 2.0, 2: 1.0, 4: 1.0}, "keep", None),
        ({1: 2.0, 2: 0.8, 4: 0.5}, "change", 4),
        ({1: 2.0, 2: 0.505, 4: 0.5}, "change", 2),
    ],
)
def test_advice(times, verdict, size):
    generator = random.Random(0)
    advice = advise(noisy(1, generator), {n: noisy(t, generator) for n, t in times.items()})
    assert advice[:2] == (verdict, size)
    assert advice.gain == (size and pytest.approx(1 / times[size], rel=0.03))


def test_noise_alone_seldom_recommends_a_change():
    generator = random.Random(0)
    verdicts = [
        advise(noisy(1, generator, 0.1), {n: noisy(1, generator, 0.1) for n in range(8)}).verdict
        for _ in range(300)
    ]
    assert verdicts.count("change") <= 15


def test_the_default_is_never_recommended_over_itself():
    slow, fast = Timing((1.0,) * 5), Timing((0.5,) * 5)
    assert advise(slow, {1: fast, 2: fast}).verdict == "change"
    assert advise(slow, {1: fast, 2: fast}, default_size=1).verdict == "keep"


def test_one_round_proves_nothing():
    assert advise(Timing((1.0,)), {1: Timing((0.1,))}).verdict == "noise"


@pytest.mark.parametrize(
    ("times", "size"), [({1: 1.1, 2: 0.995}, None), ({1: 0.9, 2: 0.8, 4: 0.95}, 2)]
)
def test_ddp_gets_the_fastest_size_or_keeps_its_default(times, size):
    generator = random.Random(0)
    found = advise_ddp(noisy(1, generator), {n: noisy(t, generator) for n, t in times.items()})
    assert (found.size, found.fastest) == (size, 2)
    assert (
        found.low <= found.gain == pytest.approx(1 / times[2], rel=0.02)
        and found.gain <= found.high
    )


def test_a_gain_that_comes_and_goes_is_not_recommended():
    assert advise_ddp(Timing((1.0,) * 5), {1: Timing((0.7, 0.7, 0.8, 1.1, 1.2))}).size is None
