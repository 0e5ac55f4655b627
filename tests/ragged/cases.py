"""Seeded cases that every rank can rebuild for every other, checked against plain torch."""

import random

import torch

import fusedcomm as fc
from tests.support.data import LAYOUTS, laid_out

DTYPES = sorted(
    {
        value
        for value in vars(torch).values()
        if isinstance(value, torch.dtype) and not str(value).startswith("torch.q")
    },
    key=str,
)
TRAILING = [(), (), (1,), (3,), (2, 5), (0,), (4, 1, 2)]
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Case:
    """Tensors are drawn as integers of their width, which torch can cut and join for any dtype."""

    def __init__(self, seed, device):
        self.draw = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.device = torch.device(device)
        self.dtype, self.trailing = DTYPES[seed % len(DTYPES)], self.draw.choice(TRAILING)

    def words(self):
        rows = self.draw.choice([0, 0, 1, 2, 3, 7, 40, 9000])
        shape = (rows, *self.trailing)
        top = 2 if self.dtype == torch.bool else 256
        count = torch.Size(shape).numel() * self.dtype.itemsize
        data = torch.randint(0, top, (count + 16,), generator=self.generator, dtype=torch.uint8)
        return data[:count].view(WORDS[self.dtype.itemsize]).view(shape)

    def given(self, words):
        return laid_out(words.to(self.device), self.draw.choice(LAYOUTS)).view(self.dtype)

    def check(self, result, words):
        assert (result.dtype, result.shape) == (self.dtype, words.shape)
        assert result.device == self.device
        actual = result.view(words.dtype).cpu().numpy()
        assert actual.tobytes() == words.numpy().tobytes()


def check_all(seeds, device="cpu", group=None, members=None):
    """Every collective on every seed. `members` are the group's global ranks."""
    joined = torch.distributed.is_initialized()
    members = members or list(range(torch.distributed.get_world_size() if joined else 1))
    world, rank = len(members), members.index(torch.distributed.get_rank() if joined else 0)
    for seed in seeds:
        case, root = Case(seed, device), seed % world
        table = [[case.words() for _ in range(world)] for _ in range(world)]
        extras = [Case(seed + 1000 * n + n, device) for n in range(1, 1 + seed % 4)]
        cases = [case, *extras]
        columns = [[each.words() for _ in range(world)] for each in cases]

        received = fc.ragged.all_to_all([case.given(words) for words in table[rank]], group=group)
        for result, row in zip(received, table, strict=True):
            case.check(result, row[rank])
        gathered = fc.ragged.all_gather(case.given(columns[0][rank]), group=group)
        for result, words in zip(gathered, columns[0], strict=True):
            case.check(result, words)

        own = [each.given(column[rank]) for each, column in zip(cases, columns)]
        own = own if extras else own[0]
        source = own if rank == root else None
        results = [
            fc.ragged.broadcast(source, members[root], group=group),
            fc.ragged.scatter(source, members[root], group=group),
            fc.ragged.gather(own, members[root], group=group),
        ]
        expected = [
            [column[root] for column in columns],
            [column[root].tensor_split(world)[rank] for column in columns],
            [torch.cat(column) for column in columns],
        ]
        if rank != root:
            assert results.pop() is None
        for result, words in zip(results, expected):
            for each, *pair in zip(cases, result if extras else [result], words, strict=True):
                each.check(*pair)
