"""Profiles of well-known models, for a cluster that is described and not measured.

Compute time is shared among the layers by their multiply-adds, and backward takes twice as long as
forward. Convolutional networks see images of 224 x 224.
"""

import re
from collections.abc import Callable
from itertools import groupby
from math import log2, prod
from typing import NamedTuple

from . import architectures
from .cost.rows import Vocabulary
from .fields import amount, one_of, whole
from .profile import Link, Parameter, Profile

ITEMSIZES = {"float32": 4, "bfloat16": 2, "float16": 2}
DEFAULT_LATENCY = 25e-6
DEFAULT_LAUNCH = 50e-6
# A norm or a lookup is bound by memory: count it as this many multiply-adds per output.
_PER_OUTPUT = 32
_TABLES = "_embeddings", "embed_tokens", ".wte", ".wpe"


def _resnet_positions(layer: str) -> int:
    if not (found := re.fullmatch(r"layer(\d)\.(\d+)\.(.*)", layer)):
        return 1 if layer == "fc" else 112**2
    before_stride = found[1] != "1" and found[2] == "0" and found[3] in ("conv1", "bn1")
    return (112 >> (int(found[1]) - before_stride)) ** 2


def _vgg_positions(layer: str) -> int:
    group, _, number = layer.partition(".")
    poolings = sum(int(number) > pooling for pooling in (4, 9, 16, 23))
    return (224 >> poolings) ** 2 if group == "features" else 1


def _tokens(layer: str) -> int:
    return 1 if layer.startswith("pooler") else 128


class _Model(NamedTuple):
    shapes: Callable[[], architectures.Parameters]
    positions: Callable[[str], int]  # How often a layer is applied per sample.
    # Norms that are registered after the layer which they precede: {norm: layer} within a block.
    hoisted: tuple[tuple[str, str], ...] = ()
    tied_head: str | None = None


MODELS = {
    "resnet50": _Model(architectures.resnet50, _resnet_positions),
    "resnet152": _Model(architectures.resnet152, _resnet_positions),
    "vgg16": _Model(architectures.vgg16, _vgg_positions),
    "bert-base": _Model(architectures.bert_base, _tokens),
    "gpt2": _Model(architectures.gpt2, _tokens, tied_head="transformer.wte"),
    "llama-7b": _Model(
        architectures.llama_7b,
        _tokens,
        (("input_layernorm", "self_attn.q_proj"), ("post_attention_layernorm", "mlp.gate_proj")),
    ),
    "encoder": _Model(
        architectures.encoder, _tokens, (("norm1", "self_attn"), ("norm2", "linear1"))
    ),
}


def network(world: int, bytes_per_second: float, latency: float) -> dict[str, Link]:
    """The collectives on a full-duplex network with this rate per rank and latency per message.

    An all-gather or a reduce-scatter takes log2(n) rounds, in which each rank sends (n - 1) / n of
    the buffer. An all-reduce is one of each.
    """
    world = max(whole(world, "world", 1), 2)
    wire = Link(latency, bytes_per_second)
    half = Link(wire.latency * log2(world), wire.bytes_per_second / (1 - 1 / world))
    both = Link(2 * half.latency, half.bytes_per_second / 2)
    return {"all_reduce": both, "all_gather": half, "reduce_scatter": half}


def builtin_profile(
    model: str,
    *,
    world: int,
    bytes_per_second: float,
    compute_seconds: float,
    optimizer_seconds: float = 0.0,
    latency: float = DEFAULT_LATENCY,
    launch_seconds: float = DEFAULT_LAUNCH,
    dtype: str = "float32",
) -> Profile:
    """`compute_seconds` is forward and backward together, on one rank with no communication."""
    chosen = MODELS[one_of(model, "model", MODELS)]
    itemsize = ITEMSIZES[one_of(dtype, "dtype", ITEMSIZES)]
    forward = amount(compute_seconds, "compute_seconds") / 3
    shapes = chosen.shapes()
    layers = _in_forward_order(shapes, chosen)
    work = [_work(layer, shapes[names[0]]) * chosen.positions(layer) for layer, names in layers]
    tied = chosen.tied_head
    head = prod(shapes[f"{tied}.weight"]) * chosen.positions(tied) if tied else 0
    per_work = forward / (sum(work) + head)
    parameters = []
    done = 0
    for number, (layer, names) in enumerate(layers):
        needed = done * per_work
        released = sum(work) * per_work if layer == tied else None
        times = (needed, 2 * (forward - needed), number, True, released)
        parameters += [Parameter(n, prod(shapes[n]), dtype, itemsize, *times) for n in names]
        done += work[number]
    links = network(world, bytes_per_second, latency)
    return Profile(
        tuple(parameters), forward, 2 * forward, optimizer_seconds, world, links, launch_seconds
    )


def vocabulary(model: str) -> Vocabulary | None:
    """The largest table of a built-in model, if it has any."""
    shapes = MODELS[model].shapes()
    tables = [name for name in shapes if name.removesuffix(".weight").endswith(_TABLES)]
    name = max(tables, key=shapes.__getitem__, default=None)
    return (
        None if name is None else Vocabulary(name, shapes[name][0], bool(MODELS[model].tied_head))
    )


def _in_forward_order(
    shapes: architectures.Parameters, model: _Model
) -> list[tuple[str, list[str]]]:
    layers = {key: list(run) for key, run in groupby(shapes, lambda name: name.rpartition(".")[0])}
    places: dict[str, float] = {layer: place for place, layer in enumerate(layers)}
    for norm, follower in model.hoisted:
        for layer in layers:
            if layer.endswith(f".{norm}"):
                places[layer] = places[layer.removesuffix(norm) + follower] - 0.5
    return sorted(layers.items(), key=lambda entry: places[entry[0]])


def _work(layer: str, weight: architectures.Shape) -> int:
    lookup = layer.endswith(_TABLES)
    return _PER_OUTPUT * weight[-1] if lookup or len(weight) == 1 else prod(weight)
