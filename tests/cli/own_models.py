"""What a user might name with --model."""

import torch
from torch import nn


def bare():
    print("building the model")
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))
    model[2].bias.requires_grad_(False)
    return model


def with_loss(device):
    batch = torch.randn(4, 64, device=device)
    return bare().requires_grad_(), lambda model: model(batch).square().mean()


def bad_loss():
    return bare(), lambda model: model(torch.ones(3))


def not_a_model():
    return 3


def fails_on_rank_1():
    if torch.distributed.get_rank() == 1:
        raise OSError("no such\ndata")
    return bare()


def differs_by_rank():
    return nn.Linear(4, 4 + torch.distributed.get_rank())
