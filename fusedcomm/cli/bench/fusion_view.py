"""The tables, the recommendation and the picture of `fusedcomm bench fusion`."""

from itertools import groupby
from typing import TYPE_CHECKING, Any

from ...measure.results import Report, Row
from ...units import format_bytes
from .. import charts
from ..screen import Screen, count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS = ["size\nB", "count\nelements", "type\n", "time\nus", "spread\n", "algbw\nGB/s"]
_COLUMNS += ["busbw\nGB/s", "wrong\n"]
WIRES = ("int8", "int4")
_CALLS = {
    "bucket_bytes": ("fc.all_reduce", "bucket_bytes"),
    "fusion_bytes": ("fc.Scheduler", "fusion_bytes"),
    "partition_bytes": ("fc.Scheduler", "partition_bytes"),
    "DDP buckets": ("DDP", "buckets alone"),
}
_DEFAULT_BUCKET_BYTES = 25 << 20
_BELOW: dict[str, Any] = {
    "frameon": False, "fontsize": 9, "loc": "upper left", "bbox_to_anchor": (0, -0.18),
}  # fmt: skip
_COMPUTE = {
    "model": "Your model ran, and takes {:.0f} ms without communication.",
    "rehearsed": "Filler work of {:.0f} ms took the place of the model's compute.",
    "assumed": "Compute was taken to be {:.0f} ms, as long as the all-reduce. Give --compute-ms, "
    "or your own model.",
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
    if step := summary["ddp_step"]:
        screen.heading("Stock DDP: forward and backward at each bucket_cap_mb")
        screen.table(["setting\n", "time\nms", "spread\n"], [map(_step_cells, step["sweep"])])
        screen.line()
        screen.notes([_COMPUTE[step["compute"]].format(step["compute_seconds"] * 1e3)])
    if fit := summary["fit"]:
        screen.heading("Fit")
        screen.line(
            f"An all-reduce takes {fit['latency'] * 1e6:.0f} us + size / "
            f"{fit['bytes_per_second'] / 1e9:.3g} GB/s (off by up to {fit['worst_error']:.0%})."
        )
    if command := summary["plan_command"]:
        own = "" if step and step["compute"] != "assumed" else ", with your own --compute-ms"
        screen.line(f"To predict training steps on this link{own}:")
        screen.line(f"  {command}")
    narrow = {wire: summary[wire] for wire in WIRES if summary.get(wire)}
    if narrow or summary["levels"]:
        screen.heading("Fewer bytes")
    for wire, found in narrow.items():
        screen.line(
            f"With wire_dtype=torch.{wire}, fc.all_reduce is {found['gain']:.2f}x as fast, and "
            f"{found['error']:.1%} off."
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
        if (call := _CALLS[method][0]) != "DDP":
            screen.line(f"{call + ':':<15}{_advice(method, advice)}")
    if step:
        screen.line(f"{'DDP:':<15}{step['line']}")
        screen.line(f"{'':<15}{_gain(step)}")


def _gain(step: dict[str, Any]) -> str:
    low, high = step["gain_quartiles"]
    gain = f"{step['gain']:.2f}x ({low:.2f}x to {high:.2f}x in half of the rounds)"
    if step["bucket_cap_mb"] is None:
        return f"keep the default: the best other size gave {gain}"
    return f"forward and backward should be {gain} as fast as by default"


def _step_cells(row: Row) -> list[str]:
    size = row["setting_bytes"]
    setting = "default" if size is None else f"{size / 2**20:g}"
    return [setting, f"{row['seconds'] * 1e3:.1f}", f"{row['spread']:.0%}"]


def _advice(method: str, advice: dict[str, Any]) -> str:
    _, setting = _CALLS[method]
    if advice["verdict"] == "noise":
        return f"keep the default {setting}: the differences are within noise"
    if advice["verdict"] == "keep":
        return f"keep the default {setting}: no size is clearly faster"
    size = advice["size"]
    return f"{setting}={size} ({format_bytes(size)}), {advice['gain']:.2f}x as fast as the default"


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
    step = report.summary["ddp_step"]
    left, right, *third = figure.subplots(1, 3 if step else 2)
    for axes in third:
        _draw_steps(axes, step)
    _draw_link(left, methods.pop("link"), report.summary["fit"])
    peers = iter(("--", ":", "-."))
    colours = dict(zip(_CALLS, (*charts.OURS, charts.THEIRS[1])))
    for name, (first, *rows) in methods.items():
        if name not in _CALLS:
            right.axhline(first["seconds"] * 1e3, color="#555555", ls=next(peers), lw=1, label=name)
            continue
        sizes, times = [row["setting_bytes"] for row in rows], [r["seconds"] * 1e3 for r in rows]
        errors = [time * row["spread"] / 2 for time, row in zip(times, rows)]
        label = ", ".join(_CALLS[name])
        right.errorbar(sizes, times, errors, color=colours[name], marker="o", ms=4, label=label)
    _size_axis(right, sizes, "setting")
    right.set_ylim(0, right.get_ylim()[1] * 1.05)
    right.set_ylabel("milliseconds (lower is better)")
    tensors, size = count(report.settings["tensors"], "tensor"), format_bytes(first["size_bytes"])
    right.set_title(f"All-reduce of {tensors}, {size}", loc="left", fontsize=10)
    right.legend(**_BELOW)


def _draw_steps(axes: "Axes", step: dict[str, Any]) -> None:
    default, *rows = step["sweep"]
    sizes, times = [row["setting_bytes"] for row in rows], [row["seconds"] * 1e3 for row in rows]
    errors = [time * row["spread"] / 2 for time, row in zip(times, rows)]
    axes.errorbar(sizes, times, errors, color=charts.THEIRS[1], marker="o", ms=4)
    usual, cap = default["seconds"] * 1e3, step["bucket_cap_mb"]
    axes.axhline(usual, color="#555555", ls="--", lw=1, label="DDP's default")
    place = (cap * 2**20, step["seconds"] * 1e3) if cap else (_DEFAULT_BUCKET_BYTES, usual)
    label = f"recommended: bucket_cap_mb={cap:g}" if cap else "recommended: the default"
    axes.plot(*place, "*", color=charts.OURS[0], ms=16, zorder=3, label=label)
    _size_axis(axes, sizes, "bucket size")
    axes.set_ylim(0, max(usual, *times) * 1.15)
    axes.set_ylabel("milliseconds (lower is better)")
    axes.set_title("Stock DDP: forward and backward", loc="left", fontsize=10)
    axes.legend(**_BELOW)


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
    axes.legend(**_BELOW)


def _size_axis(axes: "Axes", sizes: list[int], label: str) -> None:
    ticks = sizes[:: -(-len(sizes) // 4)]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [format_bytes(size) for size in ticks], fontsize=9)
    axes.minorticks_off()
    axes.set_xlabel(label)
