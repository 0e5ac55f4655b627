"""What the commands' pictures share."""

import io
import os
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..errors import InputError
from ..measure.results import Report
from ..planning import files
from . import screen

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
# Ours are cool and torch's warm, in colours that colour-blind readers can tell apart.
OURS = ("#0072b2", "#009e73", "#56b4e9")
THEIRS = ("#e69f00", "#d55e00", "#cc79a7")
NEUTRAL = "#888888"


def check(path: str, flag: str = "--plot") -> None:
    if os.path.splitext(path)[1].lower() not in _FORMATS:
        raise InputError(f"{flag}: expected a name ending in {', '.join(_FORMATS)}: {path!r}")
    if find_spec("matplotlib") is None:
        raise InputError(f"{flag} needs matplotlib: install it, or fusedcomm's extra 'plot'")


def save(report: Report, draw: Callable[[Report, "Figure"], None], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5), layout="constrained")
    draw(report, figure)
    title = screen.plain(f"fusedcomm {report.command}: {report.settings['model']}")
    title += " (--quick)" if report.settings["quick"] else ""
    figure.suptitle(title, fontweight="bold", parse_math=False)
    setup, hardware, software = (
        screen.plain(describe(report.environment))
        for describe in (screen.setup, screen.hardware, screen.software)
    )
    footer = f"{setup}; {hardware}\n{software}"
    figure.supxlabel(footer, fontsize=8, color="#555555", parse_math=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    write(figure, path)


def write(figure: "Figure", path: str) -> None:
    data = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A model's name may be in any script.
        figure.savefig(data, format=os.path.splitext(path)[1][1:].lower(), dpi=130)
    files.write(path, data.getvalue())


def bars(
    axes: "Axes",
    labels: Sequence[str],
    values: Sequence[float],
    colours: Sequence[str],
    spreads: Sequence[float] | None = None,
) -> None:
    """From the top down, each with its value. A whisker is as long as the interquartile range."""
    errors = spreads and [value * spread / 2 for value, spread in zip(values, spreads)]
    drawn = axes.barh(range(len(labels)), values, color=colours, xerr=errors, ecolor="#444444")
    axes.bar_label(drawn, [figure_text(value) for value in values], padding=3, fontsize=9)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.15)


def figure_text(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
