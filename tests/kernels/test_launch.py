"""The unchanged launcher, compiled for real targets and launched into a stub of the driver."""

import ctypes
import gc
import struct

import pytest
import torch

import fusedcomm as fc
from fusedcomm.buffers.copier import Copier, precompile
from tests.kernels.cases import KINDS, Arena, end_to_end

pytest.importorskip("triton")

from tests.support.stub_driver import TARGETS, stub_driver

CPU = torch.device("cpu")


@pytest.fixture
def driver():
    with stub_driver() as stub:
        yield stub


def made(driver, tensors):
    """A buffer, with the launches and uploads of its set-up forgotten."""
    buffer = fc.FusedBuffer(tensors)
    driver.launches.clear()
    driver.runtime.uploads.clear()
    return buffer


def some_tensors():
    return [torch.ones(5000), torch.ones(3, 4).t()]


def uploaded_addresses(launch, count):
    return list((ctypes.c_int64 * count).from_address(launch.arguments["addresses"]))


def alive(driver):
    gc.collect()
    return {upload.address for upload in driver.runtime.uploads if upload.tensor() is not None}


@pytest.mark.parametrize("target", TARGETS)
def test_one_launch_and_no_compile_whatever_the_sizes_counts_addresses_and_scale(target):
    with stub_driver(target) as driver:
        fc.FusedBuffer(torch.ones(1), torch.bfloat16)
        compiled = driver.kernels
        arena = Arena(CPU)
        shapes = [(1,), (16,), (17,), (), (70000,), (2, 3, 4, 5)]
        # Triton would specialise on 1, on multiples of 16, and on whether a value fits 32 bits.
        scales = [1.0, 0.0, 5e-324, 16 * 5e-324, -0.3, 1e300]
        for count, scale in zip([1, 2, 16, 17, 64, 600], scales):
            forms = [(shapes[n % 6] if n < 12 else (3,), KINDS[n % 5]) for n in range(count)]
            tensors = [arena.tensor(shape, torch.float32, kind) for shape, kind in forms]
            buffer = fc.FusedBuffer(tensors, torch.bfloat16, shards=count % 3 + 1)
            for call in (buffer.pack, buffer.unpack):
                for options in ({}, {"stats": True}, {"partition": buffer.flat[count // 2 :]}):
                    driver.launches.clear()
                    call(tensors, scale, **options)
                    (launch,) = driver.launches
                    assert launch.kernel.metadata.target == TARGETS[target]
                    assert struct.pack("q", launch.arguments["scale_bits"]) == struct.pack(
                        "d", scale
                    )
        assert driver.kernels == compiled


def test_tiny_segments_and_their_padding_share_blocks(driver):
    tensors = [torch.ones(100) for _ in range(320)]
    for shards, pieces in [(1, 320), (3, 320 * 4)]:
        fc.FusedBuffer(tensors, shards=shards).pack(tensors)
        assert driver.launches[-1].programs == pieces // 32


def test_no_argument_is_specialised_on_its_value(driver):
    """The launcher relies on it when it calls a compiled kernel directly."""
    tensors = some_tensors()
    made(driver, tensors).pack(tensors, stats=True)
    source = driver.launches[0].kernel.src
    assert not any(source.attrs.values())
    kinds = [source.signature[name] for name in source.fn.arg_names[:6]]
    assert kinds == ["*i64", "*i64", "i64", "i64", "*fp64", "*fp64"]


def test_precompile_leaves_a_copier_nothing_to_compile(driver):
    tensors = [torch.ones(size, dtype=torch.int16) for size in (5, 9000)]
    precompile([torch.int16], torch.int16, CPU)
    loaded = [launch.kernel for launch in driver.launches]
    precompile([torch.int16], torch.int16, CPU)
    assert len(driver.launches) == 2
    copier, flat = Copier.of(end_to_end(tensors), tensors, torch.int16), torch.cat(tensors)
    copier.pack([None, tensors[1]], flat)
    copier.unpack(tensors, flat)
    assert [launch.kernel for launch in driver.launches[2:]] == loaded


def test_a_repeat_uploads_nothing_and_launches_the_same(driver):
    tensors = some_tensors()
    buffer = made(driver, tensors)
    for _ in range(3):
        buffer.pack(tensors, 0.5, stats=True)
        buffer.unpack(tensors)
    assert len(driver.runtime.uploads) == 2  # The table and the addresses.
    assert driver.launches == driver.launches[:2] * 3
    assert [launch.arguments["PACK"] for launch in driver.launches[:2]] == [True, False]
    assert not driver.runtime.selected


def test_moved_tensors_get_new_addresses_and_never_overwrite_the_old(driver):
    sets = [some_tensors() for _ in range(3)]
    buffer = made(driver, sets[0])
    for tensors in sets * 2:
        buffer.pack(tensors)
    assert len(driver.runtime.uploads) == 1 + 3
    for launch, tensors in zip(driver.launches, sets * 2, strict=True):
        assert uploaded_addresses(launch, 3) == [*(tensor.data_ptr() for tensor in tensors), 0]


def test_an_absent_tensor_needs_no_new_table(driver):
    tensors = some_tensors()
    copier, flat = Copier.of(end_to_end(tensors), tensors, torch.float32), torch.empty(5012)
    for present in (tensors, [None, tensors[1]], [tensors[0], None]):
        copier.pack(present, flat)
    assert len({launch.arguments["table"] for launch in driver.launches}) == 1


def test_device_memory_is_bounded_and_goes_with_the_buffer(driver):
    sets = [some_tensors() for _ in range(30)]
    buffer = made(driver, sets[0])
    for stream in range(10):
        driver.runtime.stream = stream
        for tensors in sets:
            buffer.pack(tensors)
    assert 2 <= len(alive(driver)) <= 20
    del buffer
    assert not alive(driver)


def test_a_launch_reads_only_what_its_own_stream_uploaded(driver):
    tensors = some_tensors()
    buffer = made(driver, tensors)
    for stream in (7, 8, 7, 0, 8):
        driver.runtime.stream = stream
        buffer.pack(tensors, stats=True)
    assert [launch.stream for launch in driver.launches] == [7, 8, 7, 0, 8]
    owners = {upload.address: upload.stream for upload in driver.runtime.uploads}
    for _, stream, _, arguments in driver.launches:
        assert owners[arguments["table"]] == owners[arguments["addresses"]] == stream
    assert len({launch.arguments["scratch"] for launch in driver.launches}) == 3


def test_a_graph_captures_a_repeated_pack_and_keeps_its_tables_for_good(driver):
    tensors = some_tensors()
    buffer = made(driver, tensors)
    buffer.pack(tensors, stats=True)
    driver.runtime.stream, driver.runtime.in_capture = 5, True
    buffer.pack(tensors, stats=True)
    eager, captured = driver.launches
    assert captured.stream == 5
    assert captured.arguments["scratch"] != eager.arguments["scratch"]
    del buffer
    assert alive(driver) == {captured.arguments["table"], captured.arguments["addresses"]}


def test_a_first_pack_inside_a_graph_is_left_to_aten_and_says_so(driver):
    tensors = some_tensors()
    buffer = made(driver, tensors)
    driver.runtime.in_capture = True
    with pytest.warns(UserWarning, match="cannot be captured.*outside the capture") as caught:
        assert buffer.pack(tensors, 3.0).tolist() == [3.0] * 5012
    assert [warning.filename for warning in caught] == [__file__]
    assert not driver.launches
    assert not driver.runtime.selected


def test_the_device_is_restored_when_a_launch_fails(driver, monkeypatch):
    tensors = some_tensors()
    buffer = made(driver, tensors)
    monkeypatch.setattr(driver, "record", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        buffer.pack(tensors)
    assert not driver.runtime.selected


@pytest.mark.parametrize("start", [0, 3])
def test_freed_storage_never_reaches_the_kernel(driver, start):
    tensors = [torch.ones(4), torch.ones(8)[start : start + 4]]
    buffer = made(driver, tensors)
    copier = Copier.of(end_to_end(tensors), tensors, torch.float32)
    calls = [buffer.pack, buffer.unpack, fc.flatten, lambda ts: copier.pack(ts, buffer.flat)]
    for call in calls:
        call(tensors)
    tensors[1].untyped_storage().resize_(0)
    for call in calls:
        with pytest.raises(fc.InputError, match="freed"):
            call(tensors)
    assert len(driver.launches) == len(calls)


def test_flatten_is_one_launch_and_remembers_its_layouts(driver):
    one, other = some_tensors(), [*some_tensors(), torch.ones(2)]
    results = [fc.flatten(tensors) for tensors in (one, other, one, other)]
    assert [launch.arguments["flat"] for launch in driver.launches] == [
        result.data_ptr() for result in results
    ]
    assert len(driver.runtime.uploads) == 4


def test_flatten_leaves_to_torch_whatever_torch_must_see(driver):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Marked(torch.Tensor):
        pass

    def twice(tensor):
        return fc.flatten([tensor, tensor * 2])

    ones = torch.ones(2)
    assert twice(ones.clone().requires_grad_()).grad_fn
    assert type(twice(ones.as_subclass(Marked))) is Marked
    assert torch.func.grad(lambda tensor: twice(tensor).sum())(ones).tolist() == [3, 3]
    assert make_fx(twice)(ones)(ones * 3).tolist() == [3, 3, 6, 6]
    assert fc.flatten([ones]).data_ptr() == ones.data_ptr()
    assert not driver.launches
