"""Collectives over tensors whose first dimensions differ from rank to rank.

A *message* is what one rank sends to one other: a list of *pieces*, which are tensors. A *form* is
all that ranks must agree on about a tensor, which is everything but its number of rows.
"""

from .collectives import all_gather, all_to_all, broadcast, gather, scatter
from .counts import offsets
from .hdf5 import scatter_hdf5
from .objects import gather_object

__all__ = [
    "all_gather", "all_to_all", "broadcast", "gather", "gather_object", "offsets", "scatter",
    "scatter_hdf5",
]  # fmt: skip
