"""Tables and progress bars. Nothing shown is read as markup or as a terminal's control code."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

_SOFTWARE = {
    "fusedcomm": "fusedcomm",
    "torch": "torch",
    "triton": "Triton",
    "cuda": "CUDA",
    "nccl": "NCCL",
    "driver": "driver",
    "python": "Python",
}


def plain(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def complain(message: str) -> None:
    """In one line and one write, so that those of several ranks do not mix."""
    sys.stderr.write(f"fusedcomm: {plain(' '.join(message.splitlines()))}\n")
    sys.stderr.flush()


def count(number: object, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def setup(environment: Mapping[str, Any]) -> str:
    where = f"{count(environment['ranks'], 'rank')} on {count(environment['machines'], 'machine')}"
    link = f", link {environment['link']}" if environment["link"] else ""
    return f"{where}, {environment['backend']} on {environment['device']}{link}"


def hardware(environment: Mapping[str, Any]) -> str:
    host = f"{environment['cpu']}, {count(environment['cores'], 'core')}"
    host += f", {count(environment['threads'], 'thread')} a rank"
    return f"{environment['gpu']}; {host}" if environment["gpu"] else host


def software(environment: Mapping[str, Any]) -> str:
    known = [f"{label} {environment[key]}" for key, label in _SOFTWARE.items() if environment[key]]
    return ", ".join(known)


class Screen:
    def __init__(self, quiet: bool) -> None:
        from rich.console import Console

        self._console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)

    def line(self, text: str = "", style: str | None = None) -> None:
        """It is never wrapped, so that a command can be copied."""
        self._console.print(plain(text), style=style, soft_wrap=True)

    def heading(self, text: str) -> None:
        self.line()
        self.line(text, "bold")

    def notes(self, notes: Iterable[str]) -> None:
        for note in notes:
            self.line(f"- {note}", "dim")

    def environment(self, environment: Mapping[str, Any]) -> None:
        self.line(f"Ranks:     {setup(environment)}")
        self.line(f"Path:      {environment['path']}")
        self.line(f"Hardware:  {hardware(environment)}")
        self.line(f"Versions:  {software(environment)}, {environment['system']}")
        if environment["variables"]:
            self.line(f"Variables: {environment['variables']}")

    def table(
        self, headings: Sequence[str], groups: Iterable[Iterable[Sequence[str]]], left: int = 1
    ) -> None:
        """The first `left` columns are text. However narrow the terminal, no figure is cut."""
        from rich import box
        from rich.table import Table

        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
        for place, heading in enumerate(headings):
            table.add_column(heading, justify="left" if place < left else "right", no_wrap=True)
        for group in groups:
            for cells in group:
                table.add_row(*map(plain, cells))
            table.add_section()
        console = self._console
        for line in console.render_lines(table, console.options.update(width=10_000), pad=False):
            self.line("".join(segment.text for segment in line).rstrip())


class Progress:
    """A bar on stderr, if that is a terminal. It has no thread, which would disturb the timing."""

    def __init__(self, wanted: bool) -> None:
        self._bar = None
        if wanted and sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=True,
            )

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
            self._bar.console.show_cursor()  # A rank that is killed could not bring it back.
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def stage(self, description: str) -> Callable[[float], None]:
        """Returns a function that takes the fraction done."""
        if (bar := self._bar) is None:
            return lambda _: None
        for earlier in bar.task_ids:
            bar.remove_task(earlier)
        task = bar.add_task(description, total=1.0)
        return lambda done: bar.update(task, completed=done, refresh=True)
