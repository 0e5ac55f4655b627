"""A forecast as a table, or as JSON."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ...planning.fields import printable
from ...planning.plan import Plan
from ...units import format_bytes
from .choices import describe
from .forecast import Forecast, Row
from .verdict import Verdict, speedup


def show(forecast: Forecast, verdict: Verdict, plan: Plan | None, written: Sequence[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("")
    for heading in ("step\nms", "bound\nms", "exposed\nms", "vs\nDDP", "ops", "peak\nmemory"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in (*forecast.ddp, forecast.fsdp2, *forecast.all_ours):
        prediction = row.prediction
        table.add_row(
            row.label if forecast.fits(row) else f"{row.label} *",
            _ms(prediction.step_seconds),
            "" if row.bound is None else _ms(row.bound),
            _ms(prediction.exposed_seconds),
            f"{speedup(row, forecast.ddp[0]):.2f}x",
            str(len(prediction.link_lane)),
            format_bytes(prediction.peak_bytes),
        )
    notes = Table.grid(padding=(0, 1))
    for line in forecast.assumptions:
        notes.add_row("-", line)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(f"Predicted step for {forecast.title}", style="bold")
    console.print(table)
    for line in _findings(forecast, verdict):
        console.print(line)
    if len(forecast.choices) > 1:
        console.print(
            f"\nOn each wire, for '{forecast.ours[-1].label}' against the best DDP:", style="bold"
        )
        best = forecast.ddp[-1].prediction.step_seconds
        console.print(*describe(forecast.choices, best), sep="\n", soft_wrap=True)
        console.print("  A narrower wire changes the numbers: compare the loss with an exact run.")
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
    console.print("", verdict.text, sep="\n")
    console.print(f"  {printable(verdict.call)}", soft_wrap=True)


def to_json(forecast: Forecast, verdict: Verdict) -> dict[str, Any]:
    plan = forecast.plan
    return {
        "name": forecast.name,
        "world": forecast.profile.world,
        "shard": forecast.shard,
        "placements": dict(zip((p.name for p in plan.parameters), plan.placements)),
        "best_bucket_cap_mb": forecast.bucket_cap_mb,
        "predictions": [_as_json(row) for row in (*forecast.ddp, *forecast.ours)],
        "comparison": [
            _as_json(row) | {"fits": forecast.fits(row)}
            for row in (*forecast.ddp, forecast.fsdp2, *forecast.all_ours)
        ],
        "best": verdict.row.label,
        "ddp_is_as_good": verdict.ddp_is_as_good,
        "call": verdict.call,
        "wires": [choice._asdict() for choice in forecast.choices],
        "assumptions": forecast.assumptions,
    }


def _as_json(row: Row) -> dict[str, Any]:
    label, prediction, bound, plan, _ = row
    return {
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


def _findings(forecast: Forecast, verdict: Verdict) -> list[str]:
    tuned, cap, best = forecast.ddp[-1].prediction, forecast.bucket_cap_mb, verdict.row
    lines = [
        f"Best bucket_cap_mb for stock DDP: {'the default' if cap is None else format(cap, 'g')}.",
        f"Alone, compute takes {_ms(tuned.compute_seconds)} ms "
        f"and DDP's communication {_ms(tuned.link_seconds)} ms.",
    ]
    if forecast.budget is not None:
        lines.insert(0, f"* Needs more than the budget of {format_bytes(forecast.budget)}.")
    if best.plan is not None and (limit := best.plan.memory_limit_bytes) is not None:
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


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f}"
