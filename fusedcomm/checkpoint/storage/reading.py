"""A save of version 2 or 3, opened for one rank. No byte is used before it is verified.

The digests form a chain: checkpoint.json has its own and the index's, the index has that of each
file's header, and a header those of its file's blocks.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import jsonfile
from ...buffers import boxes
from ...buffers.boxes import Box
from ...buffers.layout import shard_numel
from ...errors import InputError
from . import parts, values
from .pointer import INDEX, MAX_INDEX_BYTES


class Flat(NamedTuple):
    """A tensor that is still on disk, in row-major order."""

    shape: torch.Size
    dtype: torch.dtype
    fill: Callable[[int, torch.Tensor], None]  # Fills a 1-D tensor, from that element on.
    parts: Mapping[Box, "Flat"] = {}  # If it was saved from a mesh.

    def whole(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.fill(0, tensor.view(-1))
        return tensor

    def shard(self, rank: int, world: int) -> torch.Tensor:
        size = shard_numel(self.shape.numel(), world)
        tensor = torch.empty(size, dtype=self.dtype, device="cpu")
        used = max(min(self.shape.numel() - rank * size, size), 0)
        self.fill(rank * size, tensor[:used])
        tensor[used:].zero_()
        return tensor

    def part(self, box: Box, padded: torch.Size) -> "Flat":
        """That box, followed by zeros up to this shape."""
        shape = boxes.shape_of(box)

        def fill(start: int, out: torch.Tensor) -> None:
            used = max(min(shape.numel() - start, len(out)), 0)
            out[used:].zero_()
            if box in self.parts:
                return self.parts[box].fill(start, out[:used])
            boxes.take(self.whole(), box, part := out.new_empty(shape))
            out[:used] = part.view(-1)[start : start + used]

        return Flat(padded, self.dtype, fill)


class State(NamedTuple):
    """One parameter's, in an optimizer."""

    shape: tuple[int, ...] | None  # The parameter's, if it is known.
    read: Callable[[], dict[Any, Any]]  # What has a value for each element comes as a `Flat`.


class Saved(NamedTuple):
    weights: dict[str, Any]
    local: set[str]  # Those of the weights that each rank has saved for itself.
    modules: dict[str, Any]
    groups: list[dict[str, Any]]  # Each optimizer's state dict, less its parameters' state.
    states: list[dict[Any, State]]  # By name, or by number if no optimizer is `described`.
    extra: Any
    ahead: bool = False  # Whether `extra` may count a step that was dropped. Only in version 2.
    # Of error feedback: those that fall to this rank, and the factor that keeps their average.
    residuals: tuple[Sequence[dict[str, Flat]], float] = (), 1.0
    described: Sequence[dict[str, Any]] | None = None  # Each optimizer's class and parameters.
    ranks: Sequence[int] = ()  # The global ranks of the group that saved it.
    divided: bool = False  # Whether it has a part for each of as many ranks as load it.


def open_save(save: Path, index_digest: str, rank: int, world: int) -> Saved:
    file = save / INDEX
    try:
        if parts.digest(data := jsonfile.read(file, MAX_INDEX_BYTES)) != index_digest:
            raise parts.damaged(file, "it is not what was saved")
        index = jsonfile.parse(data)
    except OSError as error:
        raise parts.unreadable(file, error) from error
    except jsonfile.JsonError as error:
        raise parts.damaged(file, error) from None
    files, local = _Files(save, index["files"], index.get("shards")), index["local"]
    if local is not None and len(local) != world:
        raise InputError(
            f"{save} has the local parameters of {len(local)} ranks, and loads only on as many, "
            f"not on {world}"
        )
    for each in range(rank, len(index["files"]), world):  # Also those that nobody will read.
        files.part(each)
    own = [] if local is None else local[rank]
    layout = index["layouts"][rank if local else 0] if "layouts" in index else index
    groups, weights = files.decode(layout["groups"]), {}
    states: list[dict[Any, State]] = [{} for _ in groups]
    for entry in (*index["shared"], *own):
        if "weight" in entry:
            weights[entry["weight"]] = files.decode(entry["value"])
        else:
            _enter(states, entry, functools.partial(files.decode, entry["value"]))
    _add_own_state(states, files, index.get("own_state", []), rank, world)
    names = {entry["weight"] for entry in own if "weight" in entry}
    modules, extra = files.decode(layout["modules"]), files.decode(index["extra"])
    kept = [
        {name: files.decode(node) for name, node in each.items()}
        for each in index.get("residuals", [])[rank::world]
    ]
    return Saved(
        weights, names, modules, groups, states, extra, index.get("ahead", False),
        (kept, world / len(index["files"])), layout.get("optimizers"), index.get("ranks", ()),
        len(local or index.get("own_state", ())) == world,
    )  # fmt: skip


def _enter(
    states: list[dict[Any, State]], entry: dict[str, Any], read: Callable[[], dict[Any, Any]]
) -> None:
    key = entry["name"] if "name" in entry else entry["number"]
    states[entry["optimizer"]][key] = State(tuple(entry["shape"]), read)


def _add_own_state(
    states: list[dict[Any, State]],
    files: "_Files",
    by_rank: list[list[dict[str, Any]]],
    rank: int,
    world: int,
) -> None:
    """Of an optimizer that deals its state out itself. Other ranks than saved it each get all."""

    def refuse(name: str) -> dict[Any, Any]:
        raise InputError(
            f"its {len(by_rank)} ranks each have their own optimizer state for {name!r}, so that "
            f"loads only on as many, not on {world}"
        )

    checksums: dict[tuple[int, str], set[str]] = defaultdict(set)
    for entry in by_rank[rank] if len(by_rank) == world else chain.from_iterable(by_rank):
        (seen := checksums[entry["optimizer"], entry["name"]]).add(entry["checksum"])
        read = functools.partial(files.decode, entry["value"])
        _enter(states, entry, read if len(seen) == 1 else functools.partial(refuse, entry["name"]))


class _Files:
    def __init__(self, save: Path, expected: list[dict[str, Any]], shards: int | None) -> None:
        self._save, self._expected, self._shards = save, expected, shards or len(expected)
        self._parts: dict[int, parts.Part] = {}

    def part(self, rank: int) -> parts.Part:
        if rank not in self._parts:
            self._parts[rank] = parts.Part(parts.file_of(self._save, rank), self._expected[rank])
        return self._parts[rank]

    def decode(self, node: values.Node) -> Any:
        return values.decode(node, lambda found: self._flat(found).whole(), self._flat)

    def _flat(self, found: dict[str, Any]) -> Flat:
        shape, dtype = torch.Size(found["shape"]), getattr(torch, found["dtype"])

        def runs(shape: torch.Size, ranks: Sequence[int], size: int) -> Flat:
            return Flat(shape, dtype, functools.partial(self._fill, found["key"], ranks, size))

        if found["rank"] is not None:
            return runs(shape, [found["rank"]], shape.numel())
        if "parts" not in found:
            return runs(shape, range(self._shards), shard_numel(shape.numel(), self._shards))
        described = {boxes.from_json(each["box"]): each for each in found["parts"]}
        held = {r: runs(boxes.shape_of(r), e["ranks"], e["run"]) for r, e in described.items()}
        return Flat(shape, dtype, functools.partial(_join, shape, held), held)

    def _fill(
        self, key: str, ranks: Sequence[int], size: int, start: int, out: torch.Tensor
    ) -> None:
        """Each of the ranks has written a run of `size` elements."""
        for at in range(start // size, (start + len(out) - 1) // size + 1) if len(out) else ():
            first = max(at * size, start)
            piece = out[first - start : (at + 1) * size - start]
            self.part(ranks[at]).read(key, first - at * size, piece)


def _join(shape: torch.Size, held: Mapping[Box, Flat], start: int, out: torch.Tensor) -> None:
    whole = out.view(shape) if len(out) == shape.numel() else out.new_empty(shape)
    for box, part in held.items():
        boxes.put(whole, box, part.whole())
    if len(out) < shape.numel():
        out.copy_(whole.view(-1)[start : start + len(out)])
