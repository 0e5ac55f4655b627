from unittest import mock

import torch
import torch.distributed as dist

from fusedcomm.measure import fusion, together
from fusedcomm.measure.turns import Timing
from fusedcomm.planning.profile import Parameter
from tests.support import ranks

CPU = torch.device("cpu")
PARAMETERS = [
    Parameter("a", 1, "float32", 4, 0, 0),
    Parameter("b", 700, "bfloat16", 2, 0, 0),
    Parameter("c", 3000, "float32", 4, 0, 0),
]


def _sweep(rank, world):
    def spoiled(tensors):
        for tensor in tensors:
            dist.all_reduce(tensor)
        if rank:
            tensors[-1][:5] = 0

    ticks = []
    with mock.patch.object(fusion, "_per_tensor", spoiled):
        measured = fusion.sweep(PARAMETERS, [4096], CPU, 2, ticks.append)
    link = fusion.measure_link([8, 4098], torch.float32, CPU, 2)
    return measured, link, ticks, together.slowest({"x": Timing((rank, 1 - rank))})


def test_each_method_is_checked_and_timed_by_its_slowest_rank():
    (measured, link, ticks, slowest), *others = ranks.run(3, _sweep)
    assert all(other[0] == measured for other in others)
    assert {each.method: each.wrong for each in measured if each.wrong} == {fusion.PER_TENSOR: 10}
    swept = [(each.method, each.setting) for each in measured[3:]]
    assert swept == [
        (method, size) for method in (*fusion.OURS, fusion.DDP) for size in (None, 4096)
    ]
    assert {(each.nbytes, each.numel) for each in measured} == {(13404, 3701)}
    assert [(each.nbytes, each.numel, each.wrong) for each in link] == [(8, 2, 0), (4096, 1024, 0)]
    assert ticks == sorted(ticks) and 0.9 < ticks[-1] < 1
    assert slowest == {"x": Timing((2, 1))}


def test_the_known_values_sum_exactly_in_bfloat16_on_many_ranks():
    world, total = 100, torch.zeros(500, dtype=torch.bfloat16)
    for rank in range(world):
        tensor = torch.empty_like(total)
        with mock.patch.object(fusion.Peers, "of", return_value=(None, rank, world)):
            known = fusion._Known([tensor])
        assert known.count_wrong(lambda own=tensor: total.add_(own)) == 500
    assert known.count_wrong(lambda: tensor.copy_(total)) == 0
    assert known.count_wrong(lambda: tensor.copy_(total.roll(64))) > 400
