import contextlib
import doctest
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedcomm as fc
from fusedcomm.ragged import call
from fusedcomm.transport.backends import uneven
from tests.ragged.cases import DTYPES, check_all
from tests.support import ranks
from tests.support.streams import simulated

MANUAL = Path(__file__).parents[2] / "docs" / "reference" / "ragged.md"


def _every_dtype(rank, world):
    check_all(range(world, world + len(DTYPES)))


@pytest.mark.filterwarnings("ignore:.*support is experimental")
def test_every_dtype_alone():
    _every_dtype(0, 1)


@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_every_dtype(world):
    ranks.run(world, _every_dtype)


def _other_routes(rank, world):
    with mock.patch.object(call, "_ALONE_BYTES", 100):
        check_all(range(100, 108))
    with mock.patch.object(uneven, "_ENCLOSED_BYTES", 0):
        check_all(range(110, 118))
    with mock.patch.object(uneven, "MESH_RANKS", 2):  # As in a large world.
        check_all(range(120, 128))
    with mock.patch.object(uneven, "_TEXT_BYTES", 60):
        check_all(range(130, 138))
    group = dist.new_group([1, 2])
    if rank:
        check_all(range(140, 148), group=group, members=[1, 2])
    else:
        with pytest.raises(fc.InputError, match="not a member"):
            fc.ragged.all_gather(torch.ones(1), group=group)


def test_other_routes_and_a_subgroup():
    ranks.run(3, _other_routes)


def _on_nccl(rank, world):
    with simulated(rank) as gpu:
        check_all(range(200, 212))
        with mock.patch.object(call, "_COPIES_BYTES", 0):
            check_all(range(212, 216))
        with mock.patch.object(uneven, "_TEXT_BYTES", 60):
            check_all(range(216, 219))
        with gpu.stream(gpu.Stream()):
            check_all(range(219, 222))
        equal = fc.ragged.all_gather(torch.full((2,), rank))
        assert [each.tolist() for each in equal] == [[r, r] for r in range(world)]
        assert fc.ragged.offsets([2]).tolist() == list(range(0, 2 * world + 1, 2))
        objects = fc.ragged.gather_object((rank,))
        assert objects == (None if rank else [(r,) for r in range(world)])
        fc.barrier()
    return [name for name, _ in gpu.launches]


@pytest.mark.parametrize("world", [1, 3])
def test_on_nccl_all_ranks_launch_the_same(world):
    launches = ranks.run(world, _on_nccl)
    assert {"all_to_all", "all_gather"} <= set(launches[0])
    assert all(each == launches[0] for each in launches)


@contextlib.contextmanager
def gloo_beside_nccl():
    """A "cpu:gloo,cuda:nccl" group with GPU tensors: notes take gloo, and data takes NCCL."""
    with (
        simulated() as gpu,
        mock.patch.object(uneven, "_has_gloo", lambda peers: True),
    ):
        yield gpu


def _no_padding(rank, world):
    mixed = [torch.ones(3 + rank, dtype=torch.bool), torch.ones(1000 * rank, 2).double()]
    with gloo_beside_nccl() as gpu:
        check_all(range(300, 306))
        gpu.launches.clear()
        fc.ragged.all_to_all([torch.ones(1 + 999 * peer * rank) for peer in range(world)])
        fc.ragged.gather(mixed, dst=0)
    assert gpu.launches == [("all_to_all", [8, 4004][rank]), ("all_to_all", [16007, 16004][rank])]

    sent, post = [], uneven.Link.post

    def noting(link, sends, *args):
        sent.extend(flat.nbytes for _, flat in sends)
        return post(link, sends, *args)

    with mock.patch.object(uneven.Link, "post", noting):
        fc.ragged.all_to_all([torch.ones(50_000 + rank)] * world)
        assert sent[0] < 100 and sent[1:] == [4 * (50_000 + rank)]
        sent.clear()
        fc.ragged.all_to_all([torch.ones(500)] * world)
        assert len(sent) == 1 and 2000 < sent[0] < 2100


def test_one_exchange_of_data_and_no_padding():
    ranks.run(2, _no_padding)


def _conveniences(rank, world):
    messages = [None, torch.tensor([]), torch.full((2, 3), rank)][:: 1 if rank else -1]
    messages = [None] * 3 if rank == 1 else messages
    shapes = [[(2, 3), (0, 3), (0, 3)], [(0, 3)] * 3, [(0, 3), (0, 3), (2, 3)]][rank]
    kept = fc.ragged.all_to_all(messages)
    assert [(each.shape, each.dtype) for each in kept] == [(s, torch.int64) for s in shapes]
    nones = fc.ragged.all_to_all(messages, empty="none")
    assert [each is None for each in nones] == [not shape[0] for shape in shapes]
    assert len(fc.ragged.all_to_all(iter(messages), empty="drop")) == (rank != 1)
    assert [each.shape for each in fc.ragged.all_to_all([None] * 3)] == [(0,)] * 3

    loss = torch.tensor(float(rank), requires_grad=True) * 2
    losses = fc.ragged.all_gather(loss)
    assert [(each.tolist(), each.requires_grad) for each in losses] == [
        (2.0 * r, False) for r in range(3)
    ]
    assert fc.ragged.all_to_all([loss] * 3)[2].tolist() == 4.0
    assert fc.ragged.broadcast(loss, src=1).tolist() == 2.0
    assert rank or fc.ragged.gather(loss).tolist() == [0.0, 2.0, 4.0]
    assert not rank or fc.ragged.gather(loss) is None

    lazy = torch.tensor([1 + 2j, 3j]).conj()
    for tensor in (lazy, lazy.imag, torch.ones(1, 2).expand(4, 2), torch.arange(9)[::4][:1]):
        assert all(torch.equal(each, tensor) for each in fc.ragged.all_gather(tensor))

    batch = {"x": torch.arange(2.0), 7: torch.arange(4).view(4, 1), ("a", 1): torch.tensor([])}
    shard = fc.ragged.scatter(batch if rank == 2 else "not read", src=2, device="cpu")
    assert list(shard) == list(batch)
    joined = fc.ragged.gather(dict(reversed(shard.items())) if rank else shard, dst=1)
    if rank == 1:
        assert list(joined) == list(batch)[::-1]
        assert all(torch.equal(joined[key], batch[key]) for key in batch)
    many = {f"column {n}": torch.full((n,), n) for n in range(200)}  # More than a note holds.
    copies = fc.ragged.broadcast(many if rank == 0 else None)
    assert all(torch.equal(copies[key], many[key]) for key in many)
    assert fc.ragged.scatter([]) == [] and fc.ragged.broadcast({}) == {}

    large = torch.arange(3_000_001.0)
    with torch.inference_mode(), torch.device("meta"):
        parts = fc.ragged.scatter([large, large[:5], large[:7].long()])
    assert torch.equal(parts[0], large.tensor_split(3)[rank])
    assert parts[2].tolist() == large[:7].tensor_split(3)[rank].tolist()


def test_empty_messages_scalars_lazy_tensors_and_dicts():
    ranks.run(3, _conveniences)


def _results_are_independent(rank, world):
    own = torch.ones(3)
    first, second = fc.ragged.all_gather(own)
    weight = torch.ones(3, requires_grad=True)
    product = (weight * first).sum()
    second.zero_()
    product.backward()
    fc.ragged.scatter(own).zero_()
    fc.ragged.all_to_all([own, own])[rank].zero_()
    assert own.tolist() == weight.grad.tolist() == [1.0] * 3


def test_results_are_independent():
    ranks.run(2, _results_are_independent)


def test_the_manual_runs():
    text = "\n".join(re.findall(r"```pycon\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    failed, tried = runner.run(doctest.DocTestParser().get_doctest(text, {}, MANUAL.name, None, 0))
    assert tried > 3
    assert not failed


def _scripts(rank, world, folder):
    scripts = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert len(scripts) > 3
    with contextlib.chdir(folder):
        exec("\n".join(scripts), {})


def test_the_manuals_scripts_run_on_three_ranks(tmp_path):
    pytest.importorskip("h5py")
    ranks.run(3, _scripts, tmp_path)
