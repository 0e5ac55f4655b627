"""Models on which no constant of the planner or the advice was tuned."""

import torch
from torch import nn

from fusedcomm.measure.models import workload
from fusedcomm.measure.train import WORKLOADS, make_workload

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
        for before, after in zip(widths, widths[1:])  # noqa: RUF007
    ]
    head = nn.Flatten(), nn.Linear(4096, 1024), nn.ReLU(), nn.Linear(1024, 100)
    images = torch.randn(16, 3, 64, 64)
    return nn.Sequential(*stages, *head), lambda m: m(images).square().mean()


def resnet18():
    from torchvision.models import resnet18

    images = torch.randn(4, 3, 128, 128)
    return resnet18(), lambda m: m(images).square().mean()


UNSEEN = {each.__name__: each for each in (llama, convolutions, resnet18)}


def make(name, scale=1):
    if name in WORKLOADS:
        return make_workload(name, scale, CPU)
    torch.manual_seed(0)
    return workload(name, *UNSEEN[name](), CPU)
