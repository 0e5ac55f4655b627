"""Ranks with other local parameters, or with no gradient for them, step as one process would."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm

import fusedcomm as fc
from tests.codecs.test_quantized_collectives import assert_same_on_all
from tests.support import ranks
from tests.training.harness import MODES, Run, quick_plans

STEPS, OVERFLOW = 9, 6
ALIKE, BY_ID = [["a", "b"]] * 3, [["0"], ["1", "2"], []]


def _layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(6, 6)


class Mixture(nn.Module):
    """Its experts are registered before its shared layers."""

    def __init__(self, rank, names):
        super().__init__()
        self.experts = nn.ModuleDict({n: _layer(10 * rank + at) for at, n in enumerate(names)})
        self.first, self.last = _layer(100), _layer(101)

    def forward(self, x, used):
        x = self.first(x)
        return self.last(sum((e(x) for e in [*self.experts.values()][:used]), x)).square().mean()


def _gradients(parameters):
    return [p.grad for p in parameters if p.grad is not None]


def _in_two_calls(parameters):
    norm = get_total_norm(_gradients(parameters))
    clip_grads_with_norm_(parameters, 0.1, norm)
    return norm


def _one_by_one(parameters, order=math.inf):
    return clip_grad_norm_(parameters, 0.1, order, foreach=False)


def _experts_scaled(shared, local):
    for gradient in _gradients(local):
        gradient.div_(3)
    for p in (each for each in local[:1] if each.grad is not None):
        p.grad = p.grad.clone()
    return clip_grad_norm_(local + shared, 0.1, 1)


def _shared_alone_in_two_calls(shared, _):
    _in_two_calls(shared)  # An idle rank's norm is a guess, but it clips as the others do.


CLIPS = {
    "none": lambda shared, local: None,
    "all": lambda shared, local: clip_grad_norm_(local + shared, 0.1),
    "one by one": lambda shared, local: _one_by_one(shared + local),
    "two calls": lambda shared, local: _in_two_calls(local + shared),
    "matrices": lambda shared, local: _one_by_one([p for p in local + shared if p.dim() > 1], 2),
    "shared alone": lambda shared, local: clip_grad_norm_(shared, 0.1),
    "shared alone, two calls": _shared_alone_in_two_calls,
    "experts scaled": _experts_scaled,
}


def _train(backward, shared, local, clip, device, apart):
    sets = [shared, local] if apart else [local + shared]
    optimizers = [torch.optim.SGD(each, 0.1, 0.9) for each in sets if each]
    yield optimizers
    scaler, seen = torch.amp.GradScaler(torch.device(device).type, 64.0), []
    for step in range(STEPS):
        backward(step, scaler)
        busy = [o for o in optimizers if _gradients(o.param_groups[0]["params"])]
        for optimizer in busy:
            scaler.unscale_(optimizer)
        if step != OVERFLOW and (norm := clip(shared, local)) is not None:
            seen.append(norm.item())
        for optimizer in busy if step != OVERFLOW or not apart else ():
            scaler.step(optimizer)
        scaler.update()
        for optimizer in optimizers:
            optimizer.zero_grad()
    yield seen, scaler.get_scale()


def _backward(model, rank, step, scaler, device):
    """Each rank is idle in every third step. One expert of rank 1 overflows once."""
    loss = model(Run(rank, 0, None, device).batch(step), used=(step + rank) % 3)
    if (rank, step) == (1, OVERFLOW):
        loss = loss + next(model.experts.parameters()).sum() * math.inf
    scaler.scale(loss).backward()


def _split(model):
    return [*model.first.parameters(), *model.last.parameters()], [*model.experts.parameters()]


def _in_one_process(names, clip, device, apart):
    models = [Mixture(rank, own).to(device) for rank, own in enumerate(names)]
    for model in models:
        model.first, model.last = models[0].first, models[0].last
    shared = _split(models[0])[0]

    def backward(step, scaler):
        for rank, model in enumerate(models):
            _backward(model, rank, step, scaler, device)
        for gradient in _gradients(shared):
            gradient /= len(models)

    local = [p for model in models for p in model.experts.parameters()]
    return models, [*_train(backward, shared, local, clip, device, apart)][1]


def _with_local_experts(model, mode):
    if mode != "auto":
        return MODES[mode] | {"shard": {"": MODES[mode].get("shard", "none"), "experts": "local"}}
    names = [f"experts.{name}" for name in model.experts.state_dict()]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return {"shard": "auto"}


def as_one_process(rank, world, names, clips, modes, device="cpu", apart=False):
    for name in clips:
        models, expected = _in_one_process(names[:world], CLIPS[name], device, apart)
        for mode in modes:
            model = Mixture(rank, names[rank]).to(device)
            options = {"drift": "error", "timeout": 30} | _with_local_experts(model, mode)
            loop = _train(
                lambda step, scaler, model=model: _backward(model, rank, step, scaler, device),
                *_split(model), CLIPS[name], device, apart,
            )  # fmt: skip
            with quick_plans():
                fc.parallelize(model, next(loop), **options)
                torch.testing.assert_close(
                    next(loop), expected, rtol=1e-4, atol=0, msg=(name, mode).__repr__()
                )
            fc.release(model)
            torch.testing.assert_close(model.state_dict(), models[rank].state_dict())
            assert_same_on_all([p.detach() for p in _split(model)[0]])


@pytest.mark.parametrize("names", [ALIKE, BY_ID], ids=["named alike", "named by id"])
def test_torch_s_clipping_and_scaler_count_all_ranks(names):
    ranks.run(3, _every_way, names)


def _every_way(rank, world, names):
    alike = names == ALIKE
    as_one_process(rank, world, names, [*CLIPS][alike::2], ["replicated, overlap"])
    as_one_process(rank, world, names, [*CLIPS][1 - alike :: 2], ["replicated"])
    as_one_process(rank, world, names, ["two calls"], ["optimizer"])
    as_one_process(
        rank, world, names, ["all"], ["parameters" if alike else "replicated"], apart=True
    )


def test_they_count_in_the_step_in_which_auto_places_the_parameters():
    ranks.run(3, as_one_process, BY_ID, ["all", "two calls"], ["auto"])


def _alone_and_joined(rank, world):
    for options in MODES.values():
        model = Mixture(rank, BY_ID[2 * rank])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        shard = {"": options.get("shard", "none"), "experts": "local"}
        with quick_plans():
            fc.parallelize(model, optimizer, **options | {"shard": shard, "timeout": 30})
            with fc.join(model):
                for step in range(7 + 2 * rank):
                    model(Run(rank, world, None).batch(step), used=1).backward()
                    logged = get_total_norm(_gradients(model.parameters())) if rank else None
                    norm = clip_grad_norm_(model.parameters(), 0.1)
                    torch.testing.assert_close(norm if logged is None else logged, norm)
                    optimizer.step()
                    optimizer.zero_grad()
        fc.release(model)
        assert_same_on_all([p.detach() for p in _split(model)[0]])


def test_one_rank_may_log_the_norm_and_another_run_out_of_batches():
    ranks.run(2, _alone_and_joined)
