"""Models on a mesh of four ranks, and what one process makes of the same batches."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fusedcomm as fc
from tests.training.harness import assert_same, quick_plans

STEPS, WIDTH, EXPERTS = 8, 8, 4


def square(device="cpu"):
    return init_device_mesh(torch.device(device).type, (2, 2), mesh_dim_names=("dp", "tp"))


class Net(nn.Module):
    """Its head has an odd number of rows, so the ranks' parts differ in size."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.first, self.norm = nn.Linear(6, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.head, self.unused = nn.Linear(width, 5), nn.Linear(2, 2)

    def forward(self, x):
        x = self.first(x)
        return self.head(x + self.down(self.up(self.norm(x)).tanh())).square().mean()

    def distribute(self, mesh, sequence=False):
        whole = ColwiseParallel(output_layouts=Replicate())
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), "head": whole, "unused": whole}
        if sequence:
            self.norm.register_forward_pre_hook(
                lambda _, args: DTensor.from_local(args[0], mesh, [Replicate()])
            )
            plan |= {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1))}
        return parallelize_module(self, mesh, plan)


class Experts(nn.Module):
    """From step 5 on, the last two get no token, and a rank that has only those does no work."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)
        self.mesh, self.dispatches = None, False

    def forward(self, x, choice):
        if self.mesh is None:
            return self.apply_own(x, choice, self.weight, 0)
        first = self.mesh.get_local_rank() * EXPERTS // 2
        if not self.dispatches:  # Both ranks have the same tokens.
            x = DTensor.from_local(x, self.mesh, [Replicate()])
            x = x.to_local(grad_placements=[dist.tensor.Partial()])
            own = self.apply_own(x, choice, self.weight.to_local(), first)
            return DTensor.from_local(own, self.mesh, [dist.tensor.Partial()]).full_tensor()
        choices = [torch.empty_like(choice), torch.empty_like(choice)]
        dist.all_gather(choices, choice, self.mesh.get_group())
        tokens = self.swap(torch.cat([x, x]))
        own = self.apply_own(tokens, torch.cat(choices), self.weight.to_local(), first)
        return sum(self.swap(own).chunk(2))

    def swap(self, x):
        return all_to_all_single_autograd(x, None, None, self.mesh.get_group()) * 1

    @staticmethod
    def apply_own(x, choice, weights, first):
        out = x * 0
        for number in range(len(weights)):
            if (chosen := choice == first + number).any():
                out = out + (x @ weights[number]).tanh() * chosen.unsqueeze(-1)
        return out


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.experts, self.head = nn.Linear(6, WIDTH), Experts(), nn.Linear(WIDTH, 3)

    def forward(self, x):
        choice = x[..., :EXPERTS].argmax(-1) % (EXPERTS if x[0, 0, -1] < 5 else 2)
        return self.head(self.experts(self.first(x), choice)).square().mean()

    def distribute(self, mesh, dispatches=False):
        experts = self.experts
        experts.weight = nn.Parameter(distribute_tensor(experts.weight.data, mesh, [Shard(0)]))
        experts.mesh, experts.dispatches = mesh, dispatches
        return self


def batch(step, number, device="cpu"):
    x = torch.randn(3, 4, 6, generator=torch.Generator().manual_seed(100 * step + number))
    x[0, 0, -1] = step
    return x.to(device)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, weight_decay=0.1)


def build(kind=Net, device="cpu", **arguments):
    torch.manual_seed(0)
    return kind(**arguments).to(device)


def clipping(model, optimizer, loss, steps=range(STEPS)):
    """A loop. `loss(step)` calls the model. It returns what it has seen."""
    seen = []
    for step in steps:
        optimizer.zero_grad()
        loss(step).backward()
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        optimizer.step()
    return seen


def alone(loop, model, batches=2):
    """One process, with the mean loss of that many batches."""
    model, device = copy.deepcopy(model), next(model.parameters()).device
    optimizer = adamw(model.parameters())

    def loss(step):
        return sum(model(batch(step, number, device)) for number in range(batches)) / batches

    seen = loop(model, optimizer, loss)
    return {"weights": model.state_dict(), "state": optimizer.state_dict()["state"], "seen": seen}


def prepared(model, mesh, **options):
    """The model, its optimizer, and its loss as a loop wants it."""
    optimizer, device = adamw(model.parameters()), mesh.device_type
    fc.parallelize(model, optimizer, mesh=mesh, timeout=60, **options)
    number = mesh.mesh.flatten().tolist().index(dist.get_rank())
    return model, optimizer, lambda step: model(batch(step, number, device))


def result(model, optimizer, seen):
    state = fc.state_dict(model, optimizer)
    return {"weights": state["model"], "state": state["optimizer"]["state"], "seen": seen}


def together(loop, model, mesh, seed=None, **options):
    with quick_plans(seed):
        model, optimizer, loss = prepared(model, mesh, **options)
        found = result(model, optimizer, loop(model, optimizer, loss))
        fc.release(model)
    return found


def check(loop, model, mesh, expected, tolerance=1e-5, **options):
    try:
        assert_same(together(loop, model, mesh, **options), expected, tolerance)
    except Exception as error:
        error.add_note(f"in {loop.__name__} with {options}")
        raise
