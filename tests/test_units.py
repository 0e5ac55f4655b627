import datetime
import math

import pytest

from fusedcomm.errors import InputError
from fusedcomm.units import NO_LIMIT, format_bytes, parse_bytes, parse_seconds, parse_timeout


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, 4_000_000) for value in (4_000_000, 4e6, "4e6", "4MB", " 4 mb ", "4_000_000")),
        *((value, 4 << 20) for value in ("4MiB", "4m", "4Mi", "4096k")),
        ("1.5KiB", 1536),
        (".5GB", 500_000_000),
        ("12B", 12),
        (0, 0),
    ],
)
def test_sizes(value, expected):
    assert parse_bytes(value, "size") == expected


@pytest.mark.parametrize(
    "value", [-1, "-1", "", "MB", "4 parsecs", "4s", "1e999", math.nan, True, None, [4]]
)
def test_bad_sizes_name_the_argument(value):
    with pytest.raises(InputError, match="bucket: expected a size"):
        parse_bytes(value, "bucket")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (30, 30),
        ("30s", 30),
        ("500ms", 0.5),
        ("20us", 2e-5),
        ("5min", 300),
        ("2h", 7200),
        (datetime.timedelta(minutes=2), 120),
    ],
)
def test_times(value, expected):
    assert parse_seconds(value, "timeout") == pytest.approx(expected)


@pytest.mark.parametrize("value", [0, -1, "5m", "4MB", math.inf, None, datetime.timedelta(0)])
def test_bad_times_name_the_argument(value):
    with pytest.raises(InputError, match="timeout: expected a positive time"):
        parse_seconds(value, "timeout")


@pytest.mark.parametrize(
    "value", [math.inf, "inf", " Infinity", 1e15, "1e15", "1e9h", 10**400, datetime.timedelta.max]
)
def test_a_huge_timeout_is_no_limit(value):
    assert parse_timeout(value, "timeout") == NO_LIMIT


@pytest.mark.parametrize("value", [0, -math.inf, math.nan, "never", True])
def test_bad_timeouts_name_the_argument(value):
    with pytest.raises(InputError, match="timeout: expected a positive time"):
        parse_timeout(value, "timeout")


def test_sizes_are_printed_as_they_can_be_read():
    counts = [0, 1023, 1536, 4 << 20, 3 << 30, 2 << 40]
    printed = list(map(format_bytes, counts))
    assert printed == ["0 B", "1023 B", "1.5 KiB", "4 MiB", "3 GiB", "2 TiB"]
    assert [parse_bytes(text, "size") for text in printed] == counts
