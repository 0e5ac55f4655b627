"""fusedcomm bench: fusion, pack and train."""

from . import arguments, bench_fusion, bench_pack, bench_train


def register(commands: arguments.Commands) -> None:
    parser = commands.add_parser("bench", help="measure fusion sizes, packing or training")
    benchmarks = parser.add_subparsers(dest="benchmark", required=True)
    for module in (bench_fusion, bench_pack, bench_train):
        module.register(benchmarks)
