"""fusedcomm bench: fusion, pack and train."""

from .. import arguments
from . import fusion, pack, train


def register(commands: arguments.Commands) -> None:
    parser = commands.add_parser("bench", help="measure fusion sizes, packing or training")
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    for module in (fusion, pack, train):
        module.register(benchmarks)
