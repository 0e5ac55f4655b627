import random

import pytest
import torch

from fusedcomm.ragged import packing
from tests.support.data import LAYOUTS, laid_out, values
from tests.support.interpreter import interpreted

CPU = torch.device("cpu")
DTYPES = [torch.bool, torch.float16, torch.float32, torch.int64, torch.complex64, torch.complex128]


@pytest.mark.parametrize("seed", range(8))
def test_the_kernel_moves_mixed_pieces_in_one_launch(seed):
    draw = random.Random(seed)
    dtypes = draw.choices(DTYPES[seed % 6 :], k=4)
    shapes = [(draw.choice([1, 5, 33]), 3), (0, 2), (), (draw.choice([2, 70]),)]
    plain = [values(seed, n, *each) for n, each in enumerate(zip(shapes, dtypes))]
    pieces = [laid_out(tensor, draw.choice(LAYOUTS)) for tensor in plain]
    targets = [torch.empty_like(tensor) for tensor in plain]
    with interpreted() as kernel:
        flat = packing.pack(pieces, CPU)
        packing.unpack(targets, flat)
    assert flat.numpy().tobytes() == b"".join(tensor.numpy().tobytes() for tensor in plain)
    assert all(map(torch.equal, targets, plain))
    assert kernel.launches == 2


def test_the_parts_of_a_split_are_not_copied():
    whole = torch.arange(24.0).view(8, 3)
    parts = whole[1:].split([2, 0, 5])
    assert packing.pack(parts, CPU).data_ptr() == whole[1:].data_ptr()
    assert packing.Landing(parts, CPU).flat.data_ptr() == whole[1:].data_ptr()
    swapped = packing.pack(parts[::-1], CPU).view(torch.float32)
    assert torch.equal(swapped, torch.cat(parts[::-1]).view(-1))


def test_neighbours_with_storages_of_their_own_are_copied():
    memory = torch.arange(8).numpy()
    halves = torch.from_numpy(memory[:4]), torch.from_numpy(memory[4:])
    assert packing.pack(halves, CPU).view(torch.int64).tolist() == list(range(8))
