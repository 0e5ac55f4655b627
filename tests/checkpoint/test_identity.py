"""A checkpoint knows its group, optimizer and parameters, and finds state by name."""

from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fusedcomm as fc
from tests.checkpoint import reference
from tests.checkpoint.jobs import Job, on_first, refusal
from tests.checkpoint.test_damage import VERSION_1
from tests.support import ranks
from tests.training.harness import MODES, quick_plans


class Chain(nn.Module):
    """Layers of one shape, so that only names tell their state apart. Two share a weight."""

    def __init__(self, order="abc", wrap=None):
        super().__init__()
        torch.manual_seed(0)
        layers = {name: nn.Linear(4, 4) for name in sorted(order)}
        layers["c"].weight = layers["a"].weight
        self.layers = nn.ModuleDict([(n, (wrap or {}).get(n, _itself)(layers[n])) for n in order])

    def forward(self, x):
        for name in sorted(self.layers):
            x = self.layers[name](x).tanh()
        return x


def _itself(module):
    return module


def _grouped(model, reverse=False):
    named = {dim: [(n, p) for n, p in model.named_parameters() if p.dim() == dim] for dim in (1, 2)}
    groups = [{"params": each, "lr": 0.1 / dim} for dim, each in named.items()]
    return torch.optim.AdamW(groups[:: -1 if reverse else 1], eps=1e-3)


def start(model, optimizer, **options):
    with quick_plans():
        return fc.parallelize(model, optimizer(model), **options)


def train(model, optimizer, steps, device="cpu"):
    rank = dist.get_rank() if dist.is_initialized() else 0
    with quick_plans():
        for step in steps:
            optimizer.zero_grad()
            model(torch.full((2, 4), (step + rank) / 7, device=device)).square().mean().backward()
            optimizer.step()


def _weights(model):
    found = fc.state_dict(model)["model"].items()
    return {".".join(n.replace("._orig_mod", "").split(".")[-2:]): value for n, value in found}


def _reordered(rank, world, folder):
    wrap = {"a": checkpoint_wrapper, "b": lambda each: torch.compile(each, backend="eager")}
    for mode, other in zip(["none", "optimizer", "parameters"], ["parameters", "none", "none"]):
        first = start(Chain(), _grouped, shard=mode)
        train(*first, range(2))
        fc.save_checkpoint(folder, *first)
        train(*first, [2])
        model = Chain("cba", wrap if mode == "optimizer" else None)
        model = nn.Sequential(OrderedDict(module=model)) if mode == "parameters" else model
        second = start(model, lambda model: _grouped(model, reverse=True), shard=other)
        names = [list(group["param_names"]) for group in second[1].param_groups]
        fc.load_checkpoint(folder, *second)
        assert [group["param_names"] for group in second[1].param_groups] == names
        train(*second, [2])
        torch.testing.assert_close(_weights(second[0]), _weights(first[0]))
        fc.save_checkpoint(folder, *second)
        fc.load_checkpoint(folder, *first)
        fc.load_state_dict(first[0], None, fc.state_dict(second[0]))
        train(*first, [3]), train(*second, [3])
        torch.testing.assert_close(_weights(second[0]), _weights(first[0]))


def test_state_finds_its_parameter_in_any_order_and_wrapping(tmp_path):
    ranks.run(2, _reordered, tmp_path)


def test_a_checkpoint_of_another_optimizer_changes_nothing(tmp_path):
    def regrouped(model):
        parameters = list(model.parameters())
        return torch.optim.AdamW([{"params": parameters[:3]}, {"params": parameters[3:]}])

    others = {
        "torch.AdamW, not torch.Adam.": lambda model: torch.optim.Adam(model.parameters()),
        "differ in ['layers.a.bias']": regrouped,
        "it steps ['layers.b.bias'": lambda model: torch.optim.AdamW(model.layers.a.parameters()),
    }
    train(*(first := start(Chain(), _grouped)), [0])
    fc.save_checkpoint(tmp_path, *first)
    for why, optimizer in others.items():
        before = fc.state_dict(*(second := start(Chain(), optimizer)))
        said = refusal(fc.load_checkpoint, tmp_path, *second)
        assert "for another optimizer" in said and why in said, said
        torch.testing.assert_close(fc.state_dict(*second), before, rtol=0, atol=0)
        fc.load_checkpoint(tmp_path, second[0])


def test_a_state_that_names_no_class_is_known_by_its_settings():
    with quick_plans():
        both = fc.parallelize(*reference.build(torch.optim.SGD))
    for stored in (VERSION_1, VERSION_1.parents[1] / "v2" / "checkpoint"):
        assert "lacks the ['momentum', 'dampening']" in refusal(fc.load_checkpoint, stored, *both)
    assert "another optimizer" in refusal(fc.load_state_dict, *both, Job(0).state())


def _two_groups(rank, world, root):
    groups = [dist.new_group([0]), dist.new_group([1]), None]
    own, everyone = (start(Chain(), _grouped, group=groups[at]) for at in (rank, 2))
    on_first(lambda: fc.save_checkpoint(root / "first", *own, extra=0))
    for wait in (True, False):
        if rank:
            assert fc.load_checkpoint(root / "first", *own) == 0
            said = refusal(fc.save_checkpoint, root / "first", *own, wait=wait)
            assert "another process group of this job" in said, said
    assert "another process group" in refusal(fc.save_checkpoint, root / "first", *everyone)
    assert fc.load_checkpoint(root / "first", *everyone) == 0
    for _ in range(2):  # It has taken rank 0's work over.
        fc.save_checkpoint(root / "first", *everyone, extra="both")
    saved = []
    for number in range(6):  # At the same moment.
        dist.barrier()
        try:
            fc.save_checkpoint(root / str(number), *own, extra=rank)
            saved.append(number)
        except fc.InputError:
            continue
    dist.barrier()
    assert all(fc.load_checkpoint(root / str(number), *own) == rank for number in saved)


def test_two_groups_of_a_job_cannot_share_a_path_but_a_later_job_can_have_it(tmp_path):
    ranks.run(2, _two_groups, tmp_path)
    later = start(Chain(), _grouped)
    fc.save_checkpoint(tmp_path / "first", *later, extra="later")
    assert fc.load_checkpoint(tmp_path / "first", *later) == "later"


class Packed(torch.Tensor):
    """As quantized state: it has few operators, and its `to` shares memory."""

    def __new__(cls, data):
        return torch.Tensor._make_wrapper_subclass(cls, data.shape, device=data.device)

    def __init__(self, data):
        self.codes = data

    def __tensor_flatten__(self):
        return ["codes"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Packed(inner["codes"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default), func
        return Packed(args[0].codes.to((kwargs or {}).get("device")))


class PackedMomentum(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    def has_turn(self, position):
        return True

    @torch.no_grad()
    def step(self):
        for position, each in enumerate(self.param_groups[0]["params"]):
            if each.grad is not None and self.has_turn(position):
                own = self.state[each].setdefault("momentum", Packed(torch.zeros_like(each)))
                each.sub_(own.codes.mul_(0.9).add_(each.grad), alpha=0.1)


def with_subclass_state(rank, world, device, folder):
    torch.serialization.add_safe_globals([Packed])
    expected = None
    for mode in ("replicated", "optimizer", "parameters"):
        options = {**MODES[mode], "declare": {PackedMomentum: "per-parameter"}}
        both = start(Chain().to(device), PackedMomentum, **options)
        train(*both, range(2), device)
        state = fc.state_dict(*both)
        fc.save_checkpoint(folder, *both, wait=False)
        train(*both, [2, 3], device)
        kept = [own["momentum"] for own in state["optimizer"]["state"].values()]
        assert len(kept) == 5 and all(type(each) is Packed and each.codes.is_cpu for each in kept)
        expected = expected or _weights(both[0])
        for _ in range(2):  # Training must not go on in the state's own tensors.
            fc.load_state_dict(*both, state)
            train(*both, [2, 3], device)
            torch.testing.assert_close(_weights(both[0]), expected)
        fc.load_checkpoint(folder, *both)
        train(*both, [2, 3], device)
        torch.testing.assert_close(_weights(both[0]), expected)
        fc.release(both[0])


def test_state_that_is_a_tensor_subclass(tmp_path):
    ranks.run(2, with_subclass_state, "cpu", tmp_path)


class Dealt(PackedMomentum):
    """The ranks take turns at the parameters, as in distributed Muons."""

    def has_turn(self, position):
        return not dist.is_initialized() or position % 2 == dist.get_rank()

    def step(self):
        super().step()
        for position, each in enumerate(self.param_groups[0]["params"]):
            dist.is_initialized() and dist.broadcast(each.data, position % 2)


def _dealt(rank, world, folder):
    torch.serialization.add_safe_globals([Packed])
    train(*(first := start(Chain(), Dealt)), range(2))
    fc.save_checkpoint(folder, *first)
    fc.load_checkpoint(folder, *(second := start(Chain(), Dealt)))
    own = {n: s["momentum"].codes for n, s in fc.state_dict(*first)["optimizer"]["state"].items()}
    train(*first, [2]), train(*second, [2])
    torch.testing.assert_close(_weights(second[0]), _weights(first[0]))
    return own


def test_state_that_an_optimizer_deals_out_itself(tmp_path):
    first, second = ranks.run(2, _dealt, tmp_path)
    with torch.serialization.safe_globals([Packed]):
        fc.load_checkpoint(tmp_path, *(alone := start(Chain(), Dealt)))
    state = fc.state_dict(*alone)["optimizer"]["state"]
    torch.testing.assert_close({n: s["momentum"].codes for n, s in state.items()}, first | second)


def _experts(rank, world, folder):
    """Rank 0 has none."""

    def build():
        model = Chain("abc" + "de" * rank)
        local = {f"layers.{name}": "local" for name in "de" * rank}
        return start(model, _grouped, shard={"": "optimizer", **local})

    train(*(first := build()), range(2))
    fc.save_checkpoint(folder, *first)
    fc.load_checkpoint(folder, *(second := build()))
    train(*first, [2]), train(*second, [2])
    torch.testing.assert_close(_weights(second[0]), _weights(first[0]))


def test_local_parameters_that_differ_in_name_and_number(tmp_path):
    ranks.run(2, _experts, tmp_path)
