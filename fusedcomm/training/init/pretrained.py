"""Finds a model's tensors in safetensors files, under the names that `from_pretrained` accepts."""

import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import nn

from ... import _torch, jsonfile
from ...errors import InputError
from ...names import INDEX, SINGLE, named_tensors, plain

_LISTED = 20  # Names of one kind in an error.
_OLD_ENDINGS = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
_COMPUTED = ("rotary_emb.inv_freq", "position_ids")  # Buffers that older files hold.


class Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, start: int, stop: int) -> torch.Tensor:
        """These of its elements, flat. The file stays mapped only while the result lives."""
        count = torch.Size(self.shape).numel()
        start, stop = min(start, count), min(stop, count)
        with safe_open(self.file, "pt") as opened:
            tensor: torch.Tensor = opened.get_tensor(self.key)
        return tensor.view(-1)[start:stop]


class Pretrained:
    """Making it reads only the files' headers, and raises if they do not fit the model."""

    def __init__(self, path: str | os.PathLike[str], model: nn.Module, what: str = "init") -> None:
        model, self.path = _torch.uncompiled(model), Path(path).expanduser()
        stored = {plain(key): each for key, each in _read_headers(self.path, what).items()}
        self.digest = xxhash.xxh3_64_hexdigest(
            repr(sorted(each[1:] for each in stored.values())).encode()
        )
        own = named_tensors(model)
        strip, add = _prefixes(stored, own, model)
        self.sources: dict[str, list[Stored]] = {}
        """By a tensor's first plain name in the model. A tied one may be stored more than once."""
        first = {id(value): name for name, value in reversed(own.items())}
        extra, misfits, head = [], [], []
        for key, entry in stored.items():
            if not key.startswith(strip):
                head.append(key)
            elif (name := _renamed(add + key.removeprefix(strip), own)) not in own:
                extra += [] if _is_dispensable(key, name, model) else [key]
            elif problem := _misfit(entry, own[name]):
                misfits.append(f"{key} ({problem})")
                self.sources.setdefault(first[id(own[name])], [])
            else:
                self.sources.setdefault(first[id(own[name])], []).append(entry)
        # In a model on the meta device, what has values is new on purpose, such as a head.
        on_meta = any(value.is_meta for value in own.values())
        missing = [
            name
            for name in reversed(first.values())
            if name not in self.sources and (own[name].is_meta or not on_meta)
        ]
        # Such a head takes the place of the one in the files.
        if on_meta and (base := _base_prefix(_modules(model)[add])) and not strip:
            real = (plain(name) for name, each in model.named_parameters() if not each.is_meta)
            new = (name for name in real if name not in self.sources)
            has_head = any(n.startswith(add) and not n.startswith(add + base) for n in new)
            if has_head and any(key.startswith(base) for key in stored):
                head = [key for key in extra if not key.startswith(base)]
                extra = [key for key in extra if key.startswith(base)]
        kinds = {"Missing": missing, "Extra": extra, "Misshapen": misfits}
        if found := [f"{kind}: {_listed(names)}." for kind, names in kinds.items() if names]:
            if not set(missing).isdisjoint(_declared_copies(model)):
                found.append("On the meta device, call tie_weights() before making the optimizer.")
            raise InputError(f"{what}: {self.path} is for another model. {' '.join(found)}")
        if head:
            warnings.warn(
                f"fusedcomm: the model has the base of the one in {self.path}, and leaves out "
                f"{_listed(head)}",
                stacklevel=3,
            )


def _files(path: Path, what: str) -> dict[Path, set[str]]:
    """With the keys that the index gives each."""
    if path.is_dir():
        for pattern in (SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors"):
            if found := sorted(path.glob(pattern)):
                break
        if len(found) != 1:
            names = _listed(sorted(each.name for each in found or path.iterdir())) or "nothing"
            raise InputError(
                f"{what}: expected one .safetensors file or one index in {path}, found {names}"
            )
        path = found[0]
    elif not path.exists():
        raise InputError(
            f"{what}: there is no {path}. For a model of the Hugging Face Hub, pass the folder "
            "that huggingface_hub.snapshot_download returns."
        )
    if path.suffix.lower() != ".json":
        return {path: set()}
    files: dict[Path, set[str]] = {}
    for key, name in read_index(path, what).items():
        # By its text, since a link may lead anywhere: the Hugging Face cache is made of links.
        if Path(name).anchor or os.pardir in Path(name).parts or "\0" in name:
            raise InputError(f"{what}: {path} names {name!r}, which is no file in its folder")
        files.setdefault(path.parent / name, set()).add(key)
    return files


def read_index(path: Path, what: str) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    expected = f'{what}: expected JSON with a "weight_map" of file names in {path}'
    try:
        index = jsonfile.load(path)
    except (OSError, InputError) as error:
        raise InputError(f"{expected}: {error}") from None
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(names, dict) and all(isinstance(name, str) for name in names.values())):
        raise InputError(expected)
    return names


def _read_headers(path: Path, what: str) -> dict[str, Stored]:
    stored, broken = {}, []
    for file, indexed in _files(path, what).items():
        try:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118 (it is no dict)
                    part = opened.get_slice(key)
                    if key not in stored or key in indexed:
                        stored[key] = Stored(file, key, tuple(part.get_shape()), part.get_dtype())
        except (OSError, SafetensorError) as error:
            state = "is cut short or damaged" if file.is_file() else "is missing"
            broken.append(f"{file} {state} ({error})")
    if broken:
        raise InputError(f"{what}: {_listed(broken)}")
    return stored


def _prefixes(keys: Iterable[str], names: Iterable[str], model: nn.Module) -> tuple[str, str]:
    """What to take off the files' keys and what to put before them, so that the most are found."""
    keys, names = list(keys), set(names)
    depth = 3  # As for a base model, within a model with a head, within a module of the user's.
    inner = [(add, module) for add, module in _modules(model).items() if add.count(".") <= depth]
    tries = [("", add) for add, _ in inner]
    tries += [(base, add) for add, module in inner if (base := _base_prefix(module))]

    def found(pair: tuple[str, str]) -> int:
        strip, add = pair
        return sum(add + key.removeprefix(strip) in names for key in keys if key.startswith(strip))

    return max(tries, key=found)


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """By the prefix of the plain names in each. A wrapper gives way to what it wraps."""
    return {(own := plain(name)) and f"{own}.": module for name, module in model.named_modules()}


def _declared_copies(model: nn.Module) -> Iterable[str]:
    """The names of tied tensors. On the meta device, transformers 5.0 does not tie them."""
    for prefix, module in _modules(model).items():
        for key in getattr(module, "all_tied_weights_keys", None) or ():
            yield prefix + key


def _base_prefix(module: nn.Module) -> str:
    name = getattr(module, "base_model_prefix", "")
    return f"{name}." if name else ""


def _renamed(name: str, own: dict[str, torch.Tensor]) -> str:
    for old, new in _OLD_ENDINGS.items():
        if name.endswith(old) and name not in own:
            return name.removesuffix(old) + new
    return name


def _is_dispensable(key: str, name: str, model: nn.Module) -> bool:
    """A buffer that the model computes, or what its class says that files may hold besides."""
    buffers = [plain(each) for each, _ in model.named_buffers(remove_duplicate=False)]
    if name in buffers:
        return True
    if any(key.endswith(end) and any(b.endswith(end) for b in buffers) for end in _COMPUTED):
        return True
    declared = (getattr(m, "_keys_to_ignore_on_load_unexpected", None) for m in model.modules())
    return any(re.search(pattern, name) for patterns in declared for pattern in patterns or ())


def _misfit(entry: Stored, tensor: torch.Tensor) -> str | None:
    if entry.shape != tuple(tensor.shape):
        return f"{entry.shape} in the file, {tuple(tensor.shape)} in the model"
    if entry.dtype.startswith(("F", "BF")) != tensor.is_floating_point():
        return f"{entry.dtype} in the file, {tensor.dtype} in the model"
    return None


def _listed(names: list[str]) -> str:
    more = f", and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
