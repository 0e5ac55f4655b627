"""Runs a benchmark's function on fresh ranks, over loopback or a rate-limited link."""

import importlib
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

from fusedcomm.cli import ranks
from fusedcomm.measure import network


def on_ranks(world, function, gbit=None, node_ranks=1, **arguments):
    """Returns the name of the link that was used, and each rank's result."""
    if gbit and (obstacle := network.obstacle()):
        warnings.warn(f"{obstacle}: measuring on loopback instead", stacklevel=2)
        gbit = None
    with tempfile.TemporaryDirectory() as folder:
        call = json.dumps([function.__module__, function.__name__, arguments, folder])
        status = ranks.start(
            world, [sys.executable, "-m", __name__, call], gbit and gbit * 1e9, node_ranks
        )
        assert status == 0, f"a rank exited with status {status}"
        results = [json.loads(Path(folder, str(rank)).read_text()) for rank in range(world)]
    return f"{gbit:g} Gbit/s" if gbit else "loopback", results


def once(benchmark, function, *args, **kwargs):
    """Let pytest-benchmark time the whole run. The figures that matter are in `targets`."""
    return benchmark.pedantic(function, args, kwargs, rounds=1)


if __name__ == "__main__":
    import fusedcomm as fc

    module, name, arguments, folder = json.loads(sys.argv[1])
    fc.init(backend="gloo", timeout=300)
    result = getattr(importlib.import_module(module), name)(**arguments)
    Path(folder, os.environ["RANK"]).write_text(json.dumps(result))
