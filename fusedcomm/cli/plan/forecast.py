"""The comparison that `fusedcomm plan` prints."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...planning.fields import printable
from ...planning.plan import Plan
from ...planning.profile import Profile
from ...planning.search import search
from ...planning.simulate import (
    Prediction,
    lower_bound,
    simulate,
    simulate_ddp,
    simulate_fsdp2,
    tune_ddp,
)
from ...units import format_bytes
from .choices import Choice

_MODES = [(shard, overlap) for shard in ("none", "optimizer") for overlap in (False, True)]
_MODES += [("parameters", False)]


class Row(NamedTuple):
    label: str
    prediction: Prediction
    bound: float | None = None
    plan: Plan | None = None
    overlap: bool = False


class Forecast(NamedTuple):
    name: str
    profile: Profile
    shard: str
    chosen: bool  # Whether the search picked the placements.
    assumptions: list[str]
    bucket_cap_mb: float | None  # None if DDP's default is best.
    ddp: list[Row]  # By default, then tuned if that is faster.
    fsdp2: Row
    ours: list[Row]  # Without overlap_forward, then with it if the mode has it.
    choices: Sequence[Choice] = ()
    modes: Sequence[Row] = ()  # The others, if none was asked for.
    budget: int | None = None

    @property
    def all_ours(self) -> list[Row]:
        """The plainest first."""
        return [*self.modes, *self.ours] if self.chosen else [*self.ours, *self.modes]

    def fits(self, row: Row) -> bool:
        return self.budget is None or row.prediction.peak_bytes <= self.budget

    @property
    def plan(self) -> Plan:
        """Any of ours: they have the same placements."""
        assert self.ours[0].plan is not None
        return self.ours[0].plan

    @property
    def title(self) -> str:
        parameters, world = self.profile.parameters, self.profile.world
        size = format_bytes(sum(p.nbytes for p in parameters))
        return (
            f"{printable(self.name)} ({len(parameters)} tensors, {size}) "
            f"on {world} rank{'s' * (world > 1)}"
            + ("" if self.shard == "none" or self.modes else f', shard="{self.shard}"')
        )


def make(
    name: str,
    profile: Profile,
    assumptions: list[str],
    plans: Mapping[bool, Plan],
    chosen: bool,
    flat: Profile,
) -> Forecast:
    """`plans` are by overlap_forward, and have the same placements. `flat` has DDP's link."""
    ours = [_row(profile, plan, overlap) for overlap, plan in plans.items()]
    ddp = [Row("DDP, default", simulate_ddp(flat))]
    cap, tuned = tune_ddp(flat)
    if cap is not None:
        ddp.append(Row(f"DDP, bucket_cap_mb={cap:g}", tuned))
    assumptions = assumptions + _assumptions(profile)
    fsdp2 = Row("FSDP2", simulate_fsdp2(flat))
    shard = next(iter(plans.values())).shard
    return Forecast(name, profile, shard, chosen, assumptions, cap, ddp, fsdp2, ours)


def with_every_mode(forecast: Forecast, budget: int | None) -> Forecast:
    """Each gets a search of its own. With a budget, the rows so far are those of shard="auto"."""
    profile, ours = forecast.profile, forecast.ours
    modes = []
    for shard, overlap in _MODES if forecast.chosen else _MODES[2:]:
        plan = search(profile, shard=shard, overlap_forward=overlap)
        modes.append(_row(profile, plan, overlap, shard))
    if forecast.chosen:
        ours = [row._replace(label=_label("auto", row.overlap)) for row in ours]
    return forecast._replace(ours=ours, modes=modes, budget=budget)


def _label(shard: str, overlap: bool) -> str:
    return "fusedcomm" + f', "{shard}"' * (shard != "none") + ", overlap" * overlap


def _row(profile: Profile, plan: Plan, overlap: bool, named: str = "none") -> Row:
    shard = {p.name: how for p, how in zip(plan.parameters, plan.placements)}
    prediction = simulate(plan, profile, overlap_forward=overlap)
    used = plan.memory_limit_bytes if shard else None
    bound = lower_bound(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=used)
    return Row(_label(named, overlap), prediction, bound, plan, overlap)


def _assumptions(profile: Profile) -> list[str]:
    lines = [
        f"The optimizer takes {profile.optimizer_seconds * 1e3:.3g} ms, and each operation costs "
        f"{profile.launch_seconds * 1e6:.0f} us of host time.",
        "Ranks are equally fast, and "
        + (
            "copying, coding and sending take their time from compute, as measured on the CPU."
            if profile.seconds_per_copied_byte
            else "copying, coding and sending do not slow compute down."
        ),
        "FSDP2 wraps each numbered block, and wastes no bytes. Over gloo it is slower than that.",
        f"Memory counts weights, gradients, buffers and {profile.optimizer_copies:g} copies of "
        "optimizer state, but no activations.",
    ]
    if profile.clips:
        lines.append("The loop clips its gradients.")
    if profile.passes > 1:
        lines.append(f"A step has {profile.passes} passes, and only the last sends gradients.")
    if profile.wire_itemsize is not None:
        bits = 8 * profile.wire_itemsize
        lines.append(f"fusedcomm sends gradients in at most {bits:g} bits; DDP does not cast them.")
    return lines
