"""The kernel on a real GPU: the shared value cases, and what only a GPU can show."""

import threading
import warnings

import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers import path
from tests.kernels.cases import (
    BF16,
    F32,
    KINDS,
    Arena,
    ValueCases,
    assert_same,
    assert_stats,
    joined,
    snapshot,
)
from tests.kernels.code_cases import CodeCases

pytestmark = pytest.mark.gpu

PAUSE_CYCLES = 500_000_000  # A quarter of a second or more.


@pytest.fixture
def device():
    gpu = torch.device("cuda", torch.cuda.current_device())
    assert path.uses_triton(gpu), "the GPU would fall back to ATen"
    return gpu


@pytest.fixture
def seeds():
    return 25


class TestTriton(ValueCases):
    pass


class TestTritonCodes(CodeCases):
    @pytest.fixture
    def seeds(self):
        return 6


class OnAten:
    @pytest.fixture
    def device(self, monkeypatch):
        monkeypatch.setattr(path, "uses_triton", lambda device: False)
        return torch.device("cuda", torch.cuda.current_device())


class TestAten(OnAten, ValueCases):
    pass


class TestAtenCodes(OnAten, CodeCases):
    pass


def some_tensors(device, seed=0):
    arena = Arena(device, seed)
    return [arena.tensor((8, 16, 9, 9), F32, kind, ordinary=True) for kind in KINDS]


def test_a_repeated_pack_is_one_kernel_and_no_copy(device):
    tensors = some_tensors(device) * 50
    buffer = fc.FusedBuffer(tensors, BF16)
    buffer.pack(tensors, 0.5, stats=True)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        buffer.pack(tensors, 0.5, stats=True)
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    if not names:
        pytest.skip("the profiler may not trace this GPU")
    assert names == ["move"]


def test_queued_launches_keep_their_tables_and_the_host_does_not_wait(device):
    """Far more sets of addresses than are kept, all queued behind a pause on a side stream."""
    sets = [some_tensors(device, seed) for seed in range(12)]
    buffer = fc.FusedBuffer(sets[0])
    results = torch.empty(len(sets), len(buffer.flat), device=device)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):  # The first round fills the allocators, which may wait.
            stream.synchronize()
            results.zero_()
            torch.cuda._sleep(PAUSE_CYCLES)
            for tensors, result in zip(sets, results):
                result.copy_(buffer.pack(tensors))
        assert not stream.query(), "the host waited for the GPU"
    stream.synchronize()
    for tensors, result in zip(sets, results):
        assert_same(result, joined(tensors, F32))


def test_the_launch_follows_the_current_stream(device):
    tensors = [torch.zeros(100_000, device=device)]
    buffer = fc.FusedBuffer(tensors)
    for value, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream()] * 2, start=1):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(PAUSE_CYCLES // 10)
            tensors[0].fill_(value)
            assert buffer.pack(tensors).eq(value).all()


def test_a_new_thread_can_pack(device):
    tensors = some_tensors(device)
    buffer = fc.FusedBuffer(tensors)
    thread = threading.Thread(target=buffer.pack, args=(tensors,), daemon=True)
    thread.start()
    thread.join(60)
    assert_same(buffer.flat, joined(tensors, F32))


@pytest.mark.parametrize(("shards", "parts"), [(1, 1), (1, 3), (5, 1), (5, 2)])
@pytest.mark.parametrize("warm", [True, False], ids=["kernel", "first call, by ATen"])
def test_a_graph_replays_pack_and_unpack(device, warm, shards, parts):
    sources, targets = some_tensors(device), some_tensors(device, 1)
    buffer = fc.FusedBuffer(sources, BF16, shards=shards)
    partitions = buffer.split(weights=[1] * parts) if parts > 1 else [None]
    for partition in partitions if warm else []:
        buffer.pack(sources, partition=partition)
        buffer.unpack(targets, partition=partition)
    graph, stats = torch.cuda.CUDAGraph(), []
    with warnings.catch_warnings(record=True) as caught, torch.cuda.graph(graph):
        warnings.simplefilter("always")
        for partition in partitions:
            buffer.pack(sources, 0.5, partition=partition, stats=True)
            stats.append([buffer.sum_of_squares, buffer.non_finite])
            buffer.unpack(targets, 2.0, partition=partition, stats=True)
            stats.append([buffer.sum_of_squares, buffer.non_finite])
    said = [warning for warning in caught if "cannot be captured" in str(warning.message)]
    assert len(said) == (0 if warm else 2 * parts)
    others = [some_tensors(device, seed) for seed in range(2, 7)]
    for tensors in others:  # Pushes the graph's addresses out of the buffer's own cache.
        for partition in partitions:
            buffer.pack(tensors, partition=partition)
    for tensors in others[:2]:
        expected = fc.FusedBuffer(snapshot(tensors), BF16, shards=shards).pack(
            snapshot(tensors), 0.5
        )
        torch._foreach_copy_(sources, tensors)
        graph.replay()
        assert_same(buffer.flat, expected)
        assert_same(joined(targets, F32), joined(tensors, BF16, 0.5).float() * 2)
        written = expected.split([len(p) for p in partitions]) if parts > 1 else [expected]
        for part, packed, unpacked in zip(written, stats[::2], stats[1::2], strict=True):
            assert_stats(packed, [part])
            assert_stats(unpacked, [part * 2])


@pytest.mark.filterwarnings("ignore:the kernel cannot be captured")
def test_a_graph_replays_flatten_and_a_buffer_made_inside_it(device):
    sources = some_tensors(device)
    fc.flatten(sources)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = [tensor * 2 for tensor in sources]
        results = [fc.flatten(sources), fc.FusedBuffer(doubled).pack(doubled, 0.5)]
    for seed in (1, 2):
        torch._foreach_copy_(sources, some_tensors(device, seed))
        graph.replay()
        for result in results:
            assert_same(result, joined(sources, F32))


def test_stats_of_many_blocks_are_the_same_every_time(device):
    sizes = [20_000_000, 3, 5_000_001, *[300] * 500]
    tensors = [torch.randn(size, device=device) for size in sizes]
    sums = set()
    for _ in range(3):
        buffer = fc.FusedBuffer(tensors, BF16)
        for _ in range(30):
            buffer.pack(tensors, 3.0, stats=True)  # Leaves other parts in the scratch.
            buffer.pack(tensors, 0.3, stats=True)
            sums.add(buffer.sum_of_squares.item())
    assert len(sums) == 1
    assert_stats([*sums, buffer.non_finite], [buffer.flat])


@pytest.mark.parametrize("kind", ["aligned", "misaligned", "transposed"])
def test_more_than_2_to_31_elements(device, kind):
    numel = 2**31 + 2**20
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 5 * numel:
        pytest.skip("needs 11 GB of free GPU memory")
    big = torch.empty(numel, dtype=torch.uint8, device=device).random_()
    big = {"aligned": big, "misaligned": big[1:], "transposed": big.view(-1, 4).t()}[kind]
    tensors = [big, torch.arange(100, dtype=torch.uint8, device=device)]
    buffer = fc.FusedBuffer(tensors)
    buffer.pack(tensors)
    assert all(map(torch.equal, buffer.views, tensors))
    buffer.flat.bitwise_not_()
    buffer.unpack(tensors)
    assert all(map(torch.equal, buffer.views, tensors))


def test_flatten_uses_the_kernel(device, monkeypatch):
    monkeypatch.delattr("fusedcomm._torch.flatten_dense")
    tensors = some_tensors(device)
    assert_same(fc.flatten(tensors), joined(tensors, F32))


def test_a_tensor_on_the_cpu_is_refused(device):
    tensors = [torch.ones(3, device=device), torch.ones(3, device=device)]
    buffer = fc.FusedBuffer(tensors)
    for call in (buffer.pack, buffer.unpack, fc.flatten):
        call(tensors)
        with pytest.raises(fc.InputError, match=f"tensor 1: expected device {device}, got cpu"):
            call([tensors[0], torch.ones(3)])


def test_a_device_that_is_not_the_current_one(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = some_tensors(torch.device("cuda", (device.index + 1) % torch.cuda.device_count()))
    assert_same(fc.FusedBuffer(tensors).pack(tensors), joined(tensors, F32))
    assert torch.cuda.current_device() == device.index
