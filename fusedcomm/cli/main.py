"""Parses the command line. torch is imported only by the ranks that need it.

A command's module has `register(commands)`, which adds its parser and sets `run`: a function from
the parsed options to an exit status. `options.argv` is the command line, for starting ranks.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import FusedCommError
from . import bench, check, ranks
from .arguments import Commands, Parser, positive
from .plan import command as plan
from .screen import complain


def _register_demo(commands: Commands) -> None:
    """It is here because the demo's module defines a model, and so imports torch."""
    parser = commands.add_parser("demo", help="train a small transformer on several ranks")
    parser.add_argument("--ranks", type=positive, help="default: one per GPU, and at least 2")
    parser.add_argument("--steps", type=positive, default=60, help="default: %(default)s")
    parser.set_defaults(run=_run_demo)


def _run_demo(options: argparse.Namespace) -> int:
    if not ranks.launched():
        return ranks.start(options.ranks, [sys.executable, "-m", "fusedcomm", *options.argv])
    from . import demo

    return demo.run(options.steps)


_COMMANDS = (check.register, _register_demo, bench.register, plan.register)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="fusedcomm", description="Fused, scheduled collectives for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fusedcomm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for register in _COMMANDS:
        register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    options = _parser().parse_args(argv, argparse.Namespace(argv=argv))
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except FusedCommError as error:
        complain(str(error))
        return 1
    except BrokenPipeError:  # As under `| head`. Python would report it again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
