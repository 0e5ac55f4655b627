"""The tables, the recommendation and the picture of `fusedcomm bench fusion`."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

from ..measure.results import Report, Row
from ..units import format_bytes
from . import charts
from .screen import Screen, count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = ["size\nB", "count\nelements", "type\n", "time\nus", "spread\n", "algbw\nGB/s"]
_COLUMNS += ["busbw\nGB/s", "wrong\n"]
_CALLS = {
    "bucket_bytes": ("fc.all_reduce", "bucket_bytes"),
    "fusion_bytes": ("fc.Scheduler", "fusion_bytes"),
    "partition_bytes": ("fc.Scheduler", "partition_bytes"),
    "DDP buckets": ("DDP", "bucket_cap_mb"),
}


def show(report: Report, screen: Screen) -> None:
    (_, link), *methods = _by_method(report).items()
    settings, summary = report.settings, report.summary
    screen.heading("The link: one torch.distributed.all_reduce of each size")
    screen.table(_COLUMNS, [map(_cells, link)], left=0)
    screen.heading(f"The gradients of {settings['model']}: {count(settings['tensors'], 'tensor')}")
    groups = [[row for name, rows in methods if name not in _CALLS for row in rows]]
    groups += [rows for name, rows in methods if name in _CALLS]
    cells = [[[row["method"], _setting(row), *_cells(row)] for row in rows] for rows in groups]
    screen.table(["method\n", "setting\n", *_COLUMNS], cells)
    screen.line()
    rounds = count(settings["rounds"], "round")
    screen.notes([f"Times are the slowest rank's: the median of {rounds}.", *report.notes])
    if fit := summary["fit"]:
        screen.heading("Fit")
        screen.line(
            f"An all-reduce takes {fit['latency'] * 1e6:.0f} us + size / "
            f"{fit['bytes_per_second'] / 1e9:.3g} GB/s (off by up to {fit['worst_error']:.0%})."
        )
    if command := summary["plan_command"]:
        own = "" if summary["ddp_step"] else ", with your own --compute-ms"
        screen.line(f"To predict training steps on this link{own}:")
        screen.line(f"  {command}")
    if summary["int8"] or summary["levels"]:
        screen.heading("Fewer bytes")
    if int8 := summary["int8"]:
        screen.line(
            f"With wire_dtype=torch.int8, fc.all_reduce is {int8['gain']:.2f}x as fast, and "
            f"{int8['error']:.1%} off."
        )
    if rates := summary["levels"]:
        screen.line(
            f"An all-reduce runs at {rates['within'] / 1e9:.3g} GB/s within a node, and at "
            f"{rates['across'] / 1e9:.3g} GB/s across nodes for each rank. In two levels it is "
            f"{rates['two_levels'] / rates['flat']:.2f}x as fast; fc.parallelize picks for itself."
        )
    if summary["advice"] or summary["ddp_step"]:
        screen.heading("Recommendation")
    for method, advice in summary["advice"].items():
        screen.line(f"{_CALLS[method][0] + ':':<15}{_advice(method, advice)}")
    if step := summary["ddp_step"]:
        cap, default = step["bucket_cap_mb"], step["default_seconds"]
        best = "the default" if cap is None else f"bucket_cap_mb={cap:g}"
        screen.line(
            f"{'DDP, training:':<15}{best}, predicted with backward running beside it: "
            f"{step['seconds'] * 1e3:.1f} ms a step"
            + ("" if cap is None else f" against the default's {default * 1e3:.1f}")
        )
    elif summary["advice"]:
        screen.notes(
            ["No backward pass ran beside these. --compute-ms predicts its effect on DDP."]
        )


def _advice(method: str, advice: dict[str, Any]) -> str:
    call, setting = _CALLS[method]
    if advice["verdict"] == "noise":
        return f"keep the default {setting}: the differences are within noise"
    if advice["verdict"] == "keep":
        return f"keep the default {setting}: no size is clearly faster"
    value = f"{advice['size'] / 2**20:g}" if call == "DDP" else advice["size"]
    size = "" if call == "DDP" else f" ({format_bytes(advice['size'])})"
    return f"{setting}={value}{size}, {advice['gain']:.2f}x as fast as the default"


def _by_method(report: Report) -> dict[str, list[Row]]:
    return {name: list(rows) for name, rows in groupby(report.rows, lambda row: row["method"])}


def _setting(row: Row) -> str:
    if row["setting_bytes"] is None:
        return "default" if row["method"] in _CALLS else ""
    return format_bytes(row["setting_bytes"])


def _cells(row: Row) -> list[str]:
    return [
        *(str(row[key]) for key in ("size_bytes", "count", "type")),
        f"{row['seconds'] * 1e6:.1f}",
        f"{row['spread']:.0%}",
        *(f"{row[f'{key}_bytes_per_second'] / 1e9:.3f}" for key in ("algbw", "busbw")),
        str(row["wrong"]),
    ]


def draw(report: Report, figure: "Figure") -> None:
    methods = _by_method(report)
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    _draw_link(left, methods.pop("link"), report.summary["fit"])
    peers = iter(("--", ":", "-."))
    colours = dict(zip(_CALLS, (*charts.OURS, charts.THEIRS[1])))
    for name, (first, *rows) in methods.items():
        if name not in _CALLS:
            right.axhline(first["seconds"] * 1e3, color="#555555", ls=next(peers), lw=1, label=name)
            continue
        sizes, times = [row["setting_bytes"] for row in rows], [r["seconds"] * 1e3 for r in rows]
        errors = [time * row["spread"] / 2 for time, row in zip(times, rows)]
        label = "\n".join(_CALLS[name])
        right.errorbar(sizes, times, errors, color=colours[name], marker="o", ms=4, label=label)
    _size_axis(right, sizes, "setting")
    right.set_ylim(0, right.get_ylim()[1] * 1.05)
    right.set_ylabel("milliseconds (lower is better)")
    tensors, size = count(report.settings["tensors"], "tensor"), format_bytes(first["size_bytes"])
    right.set_title(f"All-reduce of {tensors}, {size}", loc="left", fontsize=10)
    right.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))


def _draw_link(axes: "Axes", rows: list[Row], fit: dict[str, float] | None) -> None:
    rows = rows[1:] or rows  # The first is there for the latency, far to the left of the others.
    sizes = [row["size_bytes"] for row in rows]
    rates = [row["algbw_bytes_per_second"] / 1e9 for row in rows]
    axes.plot(sizes, rates, "o", color="black", ms=4, label="measured")
    if fit:
        latency, rate = fit["latency"], fit["bytes_per_second"]
        line = [sizes[0] * (sizes[-1] / sizes[0]) ** (step / 50) for step in range(51)]
        label = f"{latency * 1e6:.0f} us + size / {rate / 1e9:.3g} GB/s"
        fitted = [size / (latency + size / rate) / 1e9 for size in line]
        axes.plot(line, fitted, color=charts.NEUTRAL, label=label)
    _size_axis(axes, sizes, "size")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.25)
    axes.set_ylabel("algbw, GB/s")
    axes.set_title("The link: one all-reduce", loc="left", fontsize=10)
    axes.legend(frameon=False, fontsize=9, loc="upper left")


def _size_axis(axes: "Axes", sizes: list[int], label: str) -> None:
    ticks = sizes[:: -(-len(sizes) // 5)]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [format_bytes(size) for size in ticks], fontsize=9)
    axes.minorticks_off()
    axes.set_xlabel(label)
