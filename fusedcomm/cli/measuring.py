"""What `bench` and `check` share: their flags, their ranks, and where their results go."""

import argparse
import contextlib
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from ..errors import InputError
from ..measure import network
from ..measure.results import Report
from ..planning import files
from ..transport.launchers import find_launch
from ..units import format_bytes
from . import arguments, charts, ranks, screen

if TYPE_CHECKING:
    import torch
    from matplotlib.figure import Figure

_STDOUT = "-"
_LEAST_BYTES_PER_RANK = 128 << 20  # Importing torch takes more.
_LEAST_LINK = 1e6 / 8

Options = argparse.Namespace


class Command(NamedTuple):
    measure: Callable[[Options, "torch.device", screen.Progress], Report]  # On every rank.
    show: Callable[[Report, screen.Screen], None]
    draw: Callable[[Report, "Figure"], None] | None = None
    validate: Callable[[Options], object] = lambda _: None  # Before torch is imported.
    ranks: int | None = None  # By default one per GPU, and at least two.
    imports: tuple[str, ...] = ()  # What a rank loads along with torch.
    fits_link: bool = False  # Whether `measure` can set the rate from its compute.
    has_levels: bool = False


def add_options(parser: argparse.ArgumentParser, command: Command) -> None:
    parser.set_defaults(run=functools.partial(_run, command), command_=command)
    parser.set_defaults(link=None, wire=None, plot=None, save_profile=None, profile=None)
    parser.set_defaults(node_ranks=None)
    add = parser.add_argument_group("ranks (under torchrun, mpirun or srun, it joins those)")
    text = f"default: {command.ranks or 'one per GPU, and at least 2'}"
    add.add_argument("--ranks", type=arguments.positive, metavar="N", help=text)
    if command.ranks != 1:
        text = "limit each rank to a rate such as 1gbit, over gloo; needs root"
        add.add_argument("--link", type=arguments.rate, metavar="RATE", help=text)
    if command.has_levels:
        text = "ranks on each node, which share a limited link; default: as launched"
        add.add_argument("--node-ranks", type=arguments.positive, metavar="N", help=text)
    if command.fits_link:
        text = "limit it so that an all-reduce of the gradients takes X times a step's compute"
        add.add_argument("--wire", type=arguments.multiple, metavar="X", help=text)
    parser.add_argument("--started-on", help=argparse.SUPPRESS)  # What came of --link.
    parser.add_argument("--quick", action="store_true", help="a small run, of a few seconds")
    add = parser.add_argument_group("output")
    for name in ("json", "csv"):
        text = f"write {name.upper()} to FILE, or print it instead of the tables"
        add.add_argument(f"--{name}", nargs="?", const=_STDOUT, metavar="FILE", help=text)
    if command.draw:
        add.add_argument("--plot", metavar="FILE", help="draw the result: .png, .svg or .pdf")


def _run(command: Command, options: Options) -> int:
    if not ranks.launched():
        _validate(command, options, writes=True)
        return _start(command, options)
    # Importing torch makes millions of objects that never die. Collecting among them would take a
    # good part of a quick run, at the start and again at the exit.
    gc.disable()
    from ..transport.launch.init import init, init_for_command

    for name in command.imports:
        importlib.import_module(name)
    # NCCL would go round a limited link, by NVLink or shared memory.
    device = init(backend="gloo", timeout=300) if is_limited(options) else init_for_command()
    gc.freeze()
    gc.enable()
    status = run_on_rank(options, device)
    if "triton" in sys.modules:  # From 3.9 on it reports, at the exit, whatever was not collected.
        gc.unfreeze()
    else:
        gc.freeze()
    return status


def is_limited(options: Options) -> bool:
    """Whether this rank is in a network namespace that the command has made for it."""
    return options.started_on not in (None, "loopback")


def _start(command: Command, options: Options) -> int:
    count = options.ranks or command.ranks
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if count and count * _LEAST_BYTES_PER_RANK > memory:
        raise InputError(f"--ranks: {count} do not fit in this machine's {format_bytes(memory)}")
    line = [sys.executable, "-m", "fusedcomm", *options.argv]
    if options.link is None and options.wire is None:
        return ranks.start(count, line)
    if obstacle := network.obstacle():
        print(f"fusedcomm: {obstacle}: using loopback instead", file=sys.stderr)
        return ranks.start(count, [*line, "--started-on=loopback"])
    if options.wire is not None:
        link = f"--started-on=limited to a wire of {options.wire:g}x compute"
        return ranks.start(
            count, [*line, link], network.OPEN_BITS_PER_SECOND, options.node_ranks or 1
        )
    link = f"--started-on=limited to {options.link * 8e-9:g} Gbit/s"
    return ranks.start(count, [*line, link], options.link * 8, options.node_ranks or 1)


def run_on_rank(options: Options, device: "torch.device") -> int:
    """The command's work on one rank of a group that exists. Returns the exit status."""
    import torch.distributed as dist

    from ..measure import environment, together

    command: Command = options.command_
    first = dist.get_rank() == 0
    display = screen.Screen(quiet=not first or _STDOUT in (options.json, options.csv))
    try:
        with together.all_or_none():
            _validate(command, options, writes=first)
        described = environment.describe(device, options.started_on)
        display.environment(described)  # Now, so that a run that hangs has still shown it.
        # What the user's model prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr), screen.Progress(first) as progress:
            report = command.measure(options, device, progress)
    except together.SharedError as error:
        if first:
            screen.complain(str(error))
        dist.barrier()  # A launcher ends all ranks as soon as one has failed.
        return 1
    except (RuntimeError, MemoryError) as error:
        screen.complain(f"rank {dist.get_rank()}: {str(error) or 'out of memory'}")
        return 1
    report.environment = described
    if not first:
        return 0  # Rank 0 knows of the faults, and must not be ended while it reports them.
    command.show(report, display)
    _write(command, options, report, display)
    for fault in report.faults:
        screen.complain(fault)
    return 1 if report.faults else 0


def _validate(command: Command, options: Options, writes: bool) -> None:
    if launch := find_launch(os.environ):
        if options.ranks not in (None, launch.world):
            raise InputError(f"--ranks is {options.ranks}, but the launcher started {launch.world}")
        for flag in ("link", "wire"):
            if getattr(options, flag) is not None and options.started_on is None:
                raise InputError(f"--{flag} applies only to ranks that this command starts itself")
    if options.link is not None and options.wire is not None:
        raise InputError("--link and --wire both set the link's rate: give one of them")
    if options.link is not None and options.link < _LEAST_LINK:
        raise InputError("--link: expected at least 1mbit")
    if options.json == options.csv == _STDOUT:
        raise InputError("--json and --csv cannot both print: give one of them a file")
    if writes:
        _check_outputs(options)
    command.validate(options)


def _check_outputs(options: Options) -> None:
    """Now, rather than after minutes of measuring."""
    if options.plot is not None:
        charts.check(options.plot)
    paths = {}
    for name in ("profile", "json", "csv", "plot", "save_profile"):
        given, flag = getattr(options, name), f"--{name}".replace("_", "-")
        if given is None or (given == _STDOUT and name in ("json", "csv")):
            continue
        path = paths[flag] = os.path.realpath(os.path.expanduser(given))
        special = os.path.exists(given) and not os.path.isfile(given)  # Such as a pipe.
        folder = os.path.dirname(path)
        writable = special or (os.path.isdir(folder) and os.access(folder, os.W_OK))
        if name != "profile" and (os.path.isdir(path) or not writable):
            raise InputError(f"{flag}: cannot write a file at {given!r}")
    for (one, first), (other, second) in combinations(paths.items(), 2):
        if first == second:
            raise InputError(f"{one} and {other} name the same file, {second!r}")


def _write(command: Command, options: Options, report: Report, display: screen.Screen) -> None:
    for path, render in ((options.json, report.to_json), (options.csv, report.to_csv)):
        if path == _STDOUT:
            sys.stdout.write(render())
        elif path is not None:
            files.write(path, render().encode(errors="backslashreplace"))
            display.line(f"Wrote {path}")
    if options.plot is not None and command.draw:
        charts.save(report, command.draw, options.plot)
        display.line(f"Wrote {options.plot}")
