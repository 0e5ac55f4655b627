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
    return _resnet((3, 4, 6, 3))


def resnet152() -> Parameters:
    """467 tensors, 60.2 million elements."""
    return _resnet((3, 8, 36, 3))


def _resnet(depths: tuple[int, ...]) -> Parameters:
    found = dict([*_conv("conv1", 64, 3, 7), *_norm("bn1", 64)])
    channels = 64
    for stage, blocks in enumerate(depths):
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


def vgg16() -> Parameters:
    """32 tensors, 138 million elements, three quarters of them in one tensor."""
    found: Parameters = {}
    channels, position = 3, 0
    for width, convs in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(convs):
            found.update(_conv(f"features.{position}", width, channels, 3))
            found[f"features.{position}.bias"] = (width,)
            channels, position = width, position + 2  # Past its ReLU.
        position += 1  # Past the pooling.
    for position, inputs, outputs in ((0, 512 * 49, 4096), (3, 4096, 4096), (6, 4096, 1000)):
        found.update(_linear(f"classifier.{position}", inputs, outputs))
    return found


def bert_base() -> Parameters:
    """BertModel with its pooler: 199 tensors, 109 million elements."""
    width = 768
    found: Parameters = {
        f"embeddings.{name}_embeddings.weight": (rows, width)
        for name, rows in (("word", 30522), ("position", 512), ("token_type", 2))
    }
    found.update(_norm("embeddings.LayerNorm", width))
    for layer in range(12):
        name = f"encoder.layer.{layer}"
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            found.update(_linear(f"{name}.attention.{part}", width, width))
        found.update(_norm(f"{name}.attention.output.LayerNorm", width))
        found.update(_linear(f"{name}.intermediate.dense", width, 4 * width))
        found.update(_linear(f"{name}.output.dense", 4 * width, width))
        found.update(_norm(f"{name}.output.LayerNorm", width))
    found.update(_linear("pooler.dense", width, width))
    return found


def llama_7b() -> Parameters:
    """291 tensors, 6.74 billion elements."""
    width, inner, vocabulary = 4096, 11008, 32000
    found: Parameters = {"model.embed_tokens.weight": (vocabulary, width)}
    for layer in range(32):
        name = f"model.layers.{layer}"
        found |= {f"{name}.self_attn.{part}_proj.weight": (width, width) for part in "qkvo"}
        found |= {f"{name}.mlp.{part}_proj.weight": (inner, width) for part in ("gate", "up")}
        found[f"{name}.mlp.down_proj.weight"] = (width, inner)
        found[f"{name}.input_layernorm.weight"] = (width,)
        found[f"{name}.post_attention_layernorm.weight"] = (width,)
    return found | {"model.norm.weight": (width,), "lm_head.weight": (vocabulary, width)}


def encoder(layers: int = 8, width: int = 384) -> Parameters:
    """A stack of nn.TransformerEncoderLayer: by default 96 tensors, 14.2 million elements."""
    found: Parameters = {}
    for layer in range(layers):
        found[f"{layer}.self_attn.in_proj_weight"] = (3 * width, width)
        found[f"{layer}.self_attn.in_proj_bias"] = (3 * width,)
        found.update(_linear(f"{layer}.self_attn.out_proj", width, width))
        found.update(_linear(f"{layer}.linear1", width, 4 * width))
        found.update(_linear(f"{layer}.linear2", 4 * width, width))
        found.update(_norm(f"{layer}.norm1", width))
        found.update(_norm(f"{layer}.norm2", width))
    return found


# Those that the benchmarks of the buffers allocate. builtin.py has all.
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


def _linear(name: str, inputs: int, outputs: int) -> _Entries:
    yield f"{name}.weight", (outputs, inputs)
    yield f"{name}.bias", (outputs,)
