"""The comparison that `fusedcomm plan` prints."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from ..planning.fields import printable
from ..planning.plan import Plan
from ..planning.profile import Profile
from ..planning.simulate import Prediction, lower_bound, simulate, simulate_ddp, tune_ddp
from ..units import format_bytes
from .choices import Choice, describe

# A smaller predicted gain than this is within the jitter of real steps.
_WORTHWHILE = 1.03
_OVERLAP = "fusedcomm, overlap"


class Row(NamedTuple):
    label: str
    prediction: Prediction
    bound: float | None = None
    plan: Plan | None = None


class Forecast(NamedTuple):
    name: str
    profile: Profile
    shard: str
    chosen: bool  # Whether the search picked the placements.
    assumptions: list[str]
    bucket_cap_mb: float | None  # None if DDP's default is best.
    ddp: list[Row]  # By default, then tuned if that is faster.
    ours: list[Row]  # Without overlap_forward, then with it if the mode has it.
    choices: Sequence[Choice] = ()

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
            + ("" if self.shard == "none" else f', shard="{self.shard}"')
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
    ours = []
    for overlap, plan in plans.items():
        shard = {p.name: how for p, how in zip(plan.parameters, plan.placements)}
        prediction = simulate(plan, profile, overlap_forward=overlap)
        used = plan.memory_limit_bytes if shard else None
        bound = lower_bound(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=used)
        ours.append(Row(_OVERLAP if overlap else "fusedcomm", prediction, bound, plan))
    ddp = [Row("DDP, default", simulate_ddp(flat))]
    cap, tuned = tune_ddp(flat)
    if cap is not None:
        ddp.append(Row(f"DDP, bucket_cap_mb={cap:g}", tuned))
    assumptions = assumptions + _assumptions(profile)
    return Forecast(name, profile, plan.shard, chosen, assumptions, cap, ddp, ours)


def show(forecast: Forecast, plan: Plan | None, written: Sequence[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("")
    for heading in ("step\nms", "bound\nms", "exposed\nms", "vs\nDDP", "ops", "peak\nmemory"):
        table.add_column(heading, justify="right", no_wrap=True)
    for label, prediction, bound, _ in forecast.ddp + forecast.ours:
        table.add_row(
            label,
            _ms(prediction.step_seconds),
            "" if bound is None else _ms(bound),
            _ms(prediction.exposed_seconds),
            f"{_speedup(forecast.ddp[0].prediction, prediction):.2f}x",
            str(len(prediction.link_lane)),
            format_bytes(prediction.peak_bytes),
        )
    notes = Table.grid(padding=(0, 1))
    for line in forecast.assumptions:
        notes.add_row("-", line)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"Predicted step for {forecast.title}", style="bold")
    console.print(table)
    for line in _findings(forecast):
        console.print(line)
    if len(forecast.choices) > 1:
        console.print("\nOn each wire, against the best DDP:", style="bold")
        best = forecast.ddp[-1].prediction.step_seconds
        console.print(*describe(forecast.choices, best), sep="\n", soft_wrap=True)
        console.print("  A narrower wire changes the numbers. Coding it is taken to cost no time.")
    if forecast.chosen or forecast.shard == "mixed":
        console.print(
            f"\n{'Chosen placements' if forecast.chosen else 'Placements'}, in forward order:",
            style="bold",
        )
        console.print(*_placements(forecast), sep="\n", soft_wrap=True)
    console.print("\nThese are predictions, not measurements. They assume:", style="bold")
    console.print(notes)
    if plan is not None:
        console.print(f"\n{plan}", soft_wrap=True)
    if written:
        console.print("", *map(printable, written), sep="\n", soft_wrap=True)


def to_json(forecast: Forecast) -> dict[str, Any]:
    plan = forecast.plan
    return {
        "name": forecast.name,
        "world": forecast.profile.world,
        "shard": forecast.shard,
        "placements": dict(zip((p.name for p in plan.parameters), plan.placements)),
        "best_bucket_cap_mb": forecast.bucket_cap_mb,
        "predictions": [
            {
                "label": label,
                "step_seconds": prediction.step_seconds,
                "bound_seconds": bound,
                "exposed_seconds": prediction.exposed_seconds,
                "link_seconds": prediction.link_seconds,
                "operations": len(prediction.link_lane),
                "peak_bytes": prediction.peak_bytes,
                "memory_limit_bytes": plan and plan.memory_limit_bytes,
                "fingerprint": plan and plan.fingerprint,
            }
            for label, prediction, bound, plan in forecast.ddp + forecast.ours
        ],
        "wires": [choice._asdict() for choice in forecast.choices],
        "assumptions": forecast.assumptions,
    }


def _findings(forecast: Forecast) -> list[str]:
    tuned = forecast.ddp[-1].prediction
    best = min(forecast.ours, key=lambda row: row.prediction.step_seconds)
    gain = _speedup(tuned, best.prediction)
    assert best.plan is not None
    if gain >= _WORTHWHILE:
        how = " with overlap_forward=True" if best.label == _OVERLAP else ""
        verdict = f"fusedcomm{how} should be {gain:.2f}x as fast as the best DDP."
    else:
        how = "be slower" if gain < 1 / _WORTHWHILE else "not be notably faster"
        verdict = f"fusedcomm would {how} here: {gain:.2f}x the best DDP's speed."
    if forecast.shard != "none" and tuned.peak_bytes:
        verdict += f" It needs {best.prediction.peak_bytes / tuned.peak_bytes:.0%} of the memory."
    cap = forecast.bucket_cap_mb
    lines = [
        verdict,
        f"Best bucket_cap_mb for stock DDP: {'the default' if cap is None else format(cap, 'g')}.",
        f"Alone, compute takes {_ms(tuned.compute_seconds)} ms "
        f"and DDP's communication {_ms(tuned.link_seconds)} ms.",
    ]
    if (limit := best.plan.memory_limit_bytes) is not None:
        whole = format_bytes(best.prediction.peak_whole_bytes)
        lines.append(f"Whole parameters peak at {whole}, under a limit of {format_bytes(limit)}.")
    return lines


def _placements(forecast: Forecast) -> list[str]:
    """A line for each run of parameters with one placement."""
    lines = []
    placed = zip(forecast.plan.parameters, forecast.plan.placements)
    for how, run in groupby(placed, lambda pair: pair[1]):
        own = [p for p, _ in run]
        names = [printable(p.name) for p in own]
        if len(own) > 2:
            names[1:-1] = [f"{len(own) - 2} more"]
        size = format_bytes(sum(p.nbytes for p in own))
        lines.append(f"  {how:<10}  {size:>10}  {', '.join(names)}")
    return lines


def _assumptions(profile: Profile) -> list[str]:
    lines = [
        f"The optimizer takes {profile.optimizer_seconds * 1e3:.3g} ms, and each operation costs "
        f"{profile.launch_seconds * 1e6:.0f} us of host time.",
        "Ranks are equally fast, and communication does not slow compute down.",
        f"Memory counts weights, gradients, buffers and {profile.optimizer_copies:g} copies of "
        "optimizer state, but no activations.",
    ]
    if profile.wire_itemsize is not None:
        bits = 8 * profile.wire_itemsize
        lines.append(f"fusedcomm sends gradients in at most {bits} bits; DDP does not cast them.")
    return lines


def _speedup(peer: Prediction, prediction: Prediction) -> float:
    return peer.step_seconds / prediction.step_seconds if prediction.step_seconds else 1.0


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"
