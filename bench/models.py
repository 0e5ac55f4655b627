"""More models for the benchmarks. No constant of the planner or the advice was tuned on them."""

import functools
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import nn

from fusedcomm.measure.models import workload
from fusedcomm.measure.train import WORKLOADS, Workload, make_workload

CPU = torch.device("cpu")


def llama():
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=4096, num_hidden_layers=4, use_cache=False, **sizes
    )
    tokens = torch.randint(4096, (3, 128))
    return transformers.LlamaForCausalLM(config), lambda m: m(tokens, labels=tokens).loss


def convolutions():
    """As in VGG: the compute is at the front, and the weights are at the back."""
    widths = [3, 32, 64, 128, 256]
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        for before, after in pairwise(widths)
    ]
    head = nn.Flatten(), nn.Linear(4096, 1024), nn.ReLU(), nn.Linear(1024, 100)
    images = torch.randn(16, 3, 64, 64)
    return nn.Sequential(*stages, *head), lambda m: m(images).square().mean()


def resnet18():
    from torchvision.models import resnet18

    images = torch.randn(4, 3, 128, 128)
    return resnet18(), lambda m: m(images).square().mean()


UNSEEN = {each.__name__: each for each in (llama, convolutions, resnet18)}


def zipf(rows):
    """Draws ids in a given shape by Zipf's law, and other ones on each rank."""
    generator = torch.Generator().manual_seed(1 + dist.get_rank())
    edges = (1 / torch.arange(1.0, rows + 1)).cumsum(0)
    return lambda *shape: torch.bucketize(torch.rand(shape, generator=generator) * edges[-1], edges)


def language_model(family, tied, scale):
    """The vocabulary is about half of the bytes, as in the small models that people train."""
    import transformers

    config = transformers.AutoConfig.for_model(
        family, vocab_size=16384, hidden_size=256, intermediate_size=688, num_hidden_layers=6,
        num_attention_heads=4, num_key_value_heads=4, head_dim=64, tie_word_embeddings=tied,
        use_cache=False,
    )  # fmt: skip
    model, draw = transformers.AutoModelForCausalLM.from_config(config), zipf(config.vocab_size)

    def loss(model):
        return model(input_ids=(ids := draw(round(4 * scale), 128)), labels=ids).loss

    return Workload(model, loss, lambda m: m.model.layers, fused=True, constant_buffers=True)


class Recommender(nn.Module):
    """As DLRM: dense features and a lookup in each table meet in dot products. 90% is tables."""

    TABLES, ROWS, WIDTH = 8, 16384, 64

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(self.ROWS, self.WIDTH) for _ in range(self.TABLES))
        self.bottom = self._mlp(13, 512, 256, self.WIDTH)
        self.top = self._mlp(self.WIDTH + (self.TABLES + 1) ** 2, 1024, 512, 256, 1)

    def forward(self, dense, ids):
        own = self.bottom(dense)
        features = torch.stack([own, *(table(each) for table, each in zip(self.tables, ids))], 1)
        return self.top(torch.cat([own, (features @ features.mT).flatten(1)], 1))

    @staticmethod
    def _mlp(*widths):
        layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])


def recommender(scale):
    draw, dense = zipf(Recommender.ROWS), torch.randn(round(1024 * scale), 13)
    clicks = torch.rand(len(dense), 1).round()

    def loss(model):
        scores = model(dense, draw(Recommender.TABLES, len(dense)))
        return nn.functional.binary_cross_entropy_with_logits(scores, clicks)

    return Workload(Recommender(), loss, nn.Module.children, fused=True)


WITH_TABLES = {
    "tied llama": functools.partial(language_model, "llama", tied=True),
    "untied qwen": functools.partial(language_model, "qwen3", tied=False),
    "dlrm": recommender,
}


def make(name, scale=1):
    if name in WORKLOADS:
        return make_workload(name, scale, CPU)
    torch.manual_seed(0)
    if name in WITH_TABLES:
        return WITH_TABLES[name](scale=scale)
    return workload(name, *UNSEEN[name](), CPU)
