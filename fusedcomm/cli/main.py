"""Parses the command line. torch is imported only by the ranks that need it."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import FusedCommError
from . import ranks


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fusedcomm", description="Fused, scheduled collectives for PyTorch.")
    parser.add_argument("--version", action="version", version=f"fusedcomm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small transformer on several ranks")
    demo.add_argument("--ranks", type=_positive, help="default: one per GPU, and at least 2")
    demo.add_argument("--steps", type=_positive, default=60, help="default: %(default)s")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    options = _parser().parse_args(argv)
    try:
        if not ranks.launched():
            return ranks.start(options.ranks, [sys.executable, "-m", "fusedcomm", *argv])
        from . import demo

        return demo.run(options.steps)
    except FusedCommError as error:
        print(f"fusedcomm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
