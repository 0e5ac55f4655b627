"""Draws each predicted step as a compute lane above a link lane."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...planning.simulate import Span
from .. import charts
from .forecast import Forecast, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Compute is cool and the link warm, in colours that colour-blind readers can tell apart.
_COLOURS = {
    "forward": "#56b4e9",
    "backward": "#0072b2",
    "optimizer": "#009e73",
    "launch": "#444444",
    "wait": "#dddddd",
    "all_reduce": "#e69f00",
    "gather": "#f0d442",
    "regather": "#cc79a7",
    "reduce_scatter": "#d55e00",
}


def draw(forecast: Forecast, path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = forecast.ddp + forecast.ours
    longest = max(row.prediction.step_seconds for row in rows) * 1e3 or 1.0
    figure = Figure(figsize=(10, 1.3 + 1.15 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), sharex=True)
    for axes, row in zip(panels, rows):
        _panel(axes, row, longest)
    panels[-1].set_xlim(0, longest * 1.01)
    panels[-1].set_xlabel("milliseconds")
    figure.suptitle(f"Predicted step for {forecast.title}", fontweight="bold", parse_math=False)
    shown = {span.what for row in rows for lane in _lanes(row, longest) for span in lane}
    handles = [
        Patch(color=colour, label=what.replace("_", "-"))
        for what, colour in _COLOURS.items()
        if what in shown
    ]
    figure.legend(
        handles=handles,
        loc="outside lower center",
        ncols=len(_COLOURS),
        frameon=False,
        handlelength=1.2,
        columnspacing=1.2,
    )
    charts.write(figure, path)


def _lanes(row: Row, longest: float) -> tuple[Sequence[Span], Sequence[Span]]:
    """Launches narrower than a pixel would show or not by chance, so they are left out."""
    compute: list[Span] = []
    for span in row.prediction.compute_lane:
        if span.what != "launch" or (span.stop - span.start) * 1e3 > longest / 1000:
            compute.append(span)
        elif compute:
            compute[-1] = compute[-1]._replace(stop=span.stop)
    return compute, row.prediction.link_lane


def _panel(axes: "Axes", row: Row, longest: float) -> None:
    prediction = row.prediction
    for bottom, lane in zip((1.05, 0.05), _lanes(row, longest)):
        bars = [(span.start * 1e3, (span.stop - span.start) * 1e3) for span in lane]
        # A line parts operations, but would hide the narrow ones.
        parted = lane is prediction.link_lane
        axes.broken_barh(
            bars,
            (bottom, 0.9),
            facecolors=[_COLOURS[span.what] for span in lane],
            edgecolor="white",
            linewidths=[0.7 * (parted and width > longest / 300) for _, width in bars],
            antialiased=False,
        )
    title = f"{row.label}: {prediction.step_seconds * 1e3:.1f} ms"
    if row.bound is not None:
        axes.axvline(row.bound * 1e3, color="black", linestyle="--", linewidth=1)
        title += f" (dashed: the bound, {row.bound * 1e3:.1f} ms)"
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_yticks([0.5, 1.5], ["link", "compute"])
    axes.set_ylim(-0.1, 2.1)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
