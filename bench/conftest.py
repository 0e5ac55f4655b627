"""The `targets` fixture: suites record what is needed and what they measured; one table shows all.

A miss is shown, not failed: a busy machine can slow any run.
"""

import statistics
from typing import NamedTuple

import pytest

_ROWS = pytest.StashKey[list]()
_VERDICTS = {True: "met", False: "MISSED", None: ""}


class Row(NamedTuple):
    target: str
    needed: str
    measured: str
    met: bool | None
    detail: str


class Targets:
    def __init__(self, rows, extra_info):
        self._rows = rows
        self._extra_info = extra_info

    def record(self, target, needed, measured, met=None, detail=""):
        """A row in the caller's own words. Leave `met` out for a figure that has no target."""
        row = Row(target, needed, measured, None if met is None else bool(met), detail)
        self._rows.append(row)
        print(*row[:3], _VERDICTS[row.met], detail, sep=" | ")  # With -s, a cut-off run keeps it.
        self._extra_info.setdefault("targets", []).append(row._asdict())

    def at_least(self, target, needed, measured, unit="x", detail=""):
        met = measured >= needed
        self.record(target, f">= {needed:g}{unit}", f"{measured:.2f}{unit}", met, detail)

    def at_most(self, target, needed, measured, unit="x", detail=""):
        met = measured <= needed
        self.record(target, f"<= {needed:g}{unit}", f"{measured:.2f}{unit}", met, detail)

    def over_runs(self, target, needed, ratios, detail="", at_most=False):
        """The median and the range of several runs. `needed` may be None."""
        middle = statistics.median(ratios)
        measured = f"{middle:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        if needed is None:
            return self.record(target, "", measured, detail=detail)
        met = middle <= needed if at_most else middle >= needed
        self.record(target, f"{'<=' if at_most else '>='} {needed:g}x", measured, met, detail)


def pytest_addoption(parser):
    parser.addoption("--runs", type=int, default=5, help="how often a race is set up and run")


@pytest.fixture
def targets(request):
    """If the test also takes `benchmark`, its rows are saved in that one's `extra_info`."""
    timed = "benchmark" in request.fixturenames
    extra_info = request.getfixturevalue("benchmark").extra_info if timed else {}
    return Targets(request.config.stash.setdefault(_ROWS, []), extra_info)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash.get(_ROWS, [])
    if not rows:
        return
    lines = [("target", "needed", "measured", "", "")]
    lines += [(*row[:3], _VERDICTS[row.met], row.detail) for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    terminalreporter.section("targets")
    for line in lines:
        text = "  ".join(cell.ljust(width) for cell, width in zip(line, widths))
        terminalreporter.write_line(text.rstrip(), red=line[3] == _VERDICTS[False])
    verdicts = [row.met for row in rows if row.met is not None]
    terminalreporter.write_line(f"{sum(verdicts)} of {len(verdicts)} targets met")
