"""ATen's operators that have no CPU kernel, or none under this name, written with those that do."""

import torch


def native_dropout(x, p, train):
    keep = torch.empty_like(x).bernoulli_(1 if train is False else 1 - p)
    return x * keep * (1 if train is False or p == 1 else 1 / (1 - p)), keep.bool()


def _others(x):
    return [0, *range(2, x.dim())]


def _spread(per_channel, x):
    return per_channel.view(-1, *[1] * (x.dim() - 2))


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(
        x.to(torch.promote_types(x.dtype, torch.float32)), _others(x), correction=0
    )
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    shares = (counts / total).view(-1, 1)
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in (running_mean, mean), (running_var, variance * total / (total - 1)):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    y = (x - _spread(mean, x)) * _spread(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _spread(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(dy, x, mean, invstd, weight, *wanted):
    sum_dy = dy.sum(_others(x), dtype=mean.dtype)
    sum_dy_xmu = (dy * (x - _spread(mean, x))).sum(_others(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    total = counts.sum()
    centred = (
        dy
        - _spread(sum_dy / total, x)
        - (x - _spread(mean, x)) * _spread(invstd**2 * sum_dy_xmu / total, x)
    )
    return (centred * _spread(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def by_way_of_the_host(name):
    """For an operator on sparse tensors. The host waits, as it does for most of the real ones."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def run(first, *args, **kwargs):
        moved = (each.cpu() if torch.is_tensor(each) else each for each in (first, *args))
        result = operator(*moved, **kwargs).to(first.device)
        return first.copy_(result) if packet.endswith("_") else result

    return run


SPARSE = "_coalesce", "add.Tensor", "add_.Tensor", "sparse_mask"
OPERATORS = (
    native_dropout,
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)
