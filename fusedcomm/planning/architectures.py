"""The names and shapes of well-known models' parameters, in the order of `named_parameters`.

They are computed from the architectures, so no model library is needed. The names are those of
torchvision and transformers.
"""

from collections.abc import Callable, Iterator

Shape = tuple[int, ...]
Parameters = dict[str, Shape]
_Entries = Iterator[tuple[str, Shape]]


def resnet50() -> Parameters:
    """161 tensors, 25.6 million elements."""
    found = dict([*_conv("conv1", 64, 3, 7), *_norm("bn1", 64)])
    channels = 64
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        for block in range(blocks):
            name = f"layer{stage + 1}.{block}"
            convs = [(width, channels, 1), (width, width, 3), (4 * width, width, 1)]
            for number, (outputs, inputs, kernel) in enumerate(convs, start=1):
                found.update(_conv(f"{name}.conv{number}", outputs, inputs, kernel))
                found.update(_norm(f"{name}.bn{number}", outputs))
            if block == 0:
                found.update(_conv(f"{name}.downsample.0", 4 * width, channels, 1))
                found.update(_norm(f"{name}.downsample.1", 4 * width))
            channels = 4 * width
    return found | {"fc.weight": (1000, channels), "fc.bias": (1000,)}


def densenet201() -> Parameters:
    """604 tensors, 20.0 million elements."""
    growth, channels = 32, 64
    found = dict([*_conv("features.conv0", channels, 3, 7), *_norm("features.norm0", channels)])
    for block, layers in enumerate((6, 12, 48, 32), start=1):
        for layer in range(1, layers + 1):
            name = f"features.denseblock{block}.denselayer{layer}"
            found.update(_norm(f"{name}.norm1", channels))
            found.update(_conv(f"{name}.conv1", 4 * growth, channels, 1))
            found.update(_norm(f"{name}.norm2", 4 * growth))
            found.update(_conv(f"{name}.conv2", growth, 4 * growth, 3))
            channels += growth
        if block < 4:
            found.update(_norm(f"features.transition{block}.norm", channels))
            found.update(_conv(f"features.transition{block}.conv", channels // 2, channels, 1))
            channels //= 2
    found.update(_norm("features.norm5", channels))
    return found | {"classifier.weight": (1000, channels), "classifier.bias": (1000,)}


def gpt2(layers: int = 12, width: int = 768) -> Parameters:
    """By default the smallest GPT-2: 148 tensors, 124 million elements. Its head is tied."""
    found: Parameters = {
        "transformer.wte.weight": (50257, width),
        "transformer.wpe.weight": (1024, width),
    }
    for layer in range(layers):
        name = f"transformer.h.{layer}"
        found.update(_norm(f"{name}.ln_1", width))
        found.update(_projection(f"{name}.attn.c_attn", width, 3 * width))
        found.update(_projection(f"{name}.attn.c_proj", width, width))
        found.update(_norm(f"{name}.ln_2", width))
        found.update(_projection(f"{name}.mlp.c_fc", width, 4 * width))
        found.update(_projection(f"{name}.mlp.c_proj", 4 * width, width))
    found.update(_norm("transformer.ln_f", width))
    return found


ARCHITECTURES: dict[str, Callable[[], Parameters]] = {
    "resnet50": resnet50,
    "densenet201": densenet201,
    "gpt2": gpt2,
}


def _conv(name: str, outputs: int, inputs: int, kernel: int) -> _Entries:
    yield f"{name}.weight", (outputs, inputs, kernel, kernel)


def _norm(name: str, channels: int) -> _Entries:
    yield f"{name}.weight", (channels,)
    yield f"{name}.bias", (channels,)


def _projection(name: str, inputs: int, outputs: int) -> _Entries:
    yield f"{name}.weight", (inputs, outputs)
    yield f"{name}.bias", (outputs,)
