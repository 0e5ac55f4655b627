from datetime import timedelta

import pytest

import fusedcomm as fc
from fusedcomm.scheduler.settings import Settings


@pytest.mark.parametrize(
    ("text", "size"), [("4MB", 4_000_000), ("4MiB", 4 << 20), (" 4m ", 4 << 20), ("4e6", 4_000_000)]
)
def test_sizes_come_from_variables_and_an_argument_wins(monkeypatch, text, size):
    monkeypatch.setenv("FUSEDCOMM_PARTITION_BYTES", text)
    monkeypatch.setenv("FUSEDCOMM_FUSION_BYTES", text)
    with fc.Scheduler(fusion_bytes=0) as s:
        assert (s.sizes["partition_bytes"], s.sizes["fusion_bytes"]) == (size, 0)
        assert s.sizes["credit_bytes"] >= 2 * size


def test_every_setting_has_a_variable(monkeypatch, tmp_path):
    variables = {"CREDIT_BYTES": "Auto", "TIMEOUT": "2min", "PATTERN": "parameter-server"}
    for name, value in {**variables, "TIMELINE": str(tmp_path / "t.json")}.items():
        monkeypatch.setenv(f"FUSEDCOMM_{name}", value)
    assert Settings.read() == (None, "auto", None, "parameter_server", 120.0)
    assert Settings.read(timeout=timedelta(seconds=3)).timeout == 3.0
    fc.Scheduler(credit_bytes=1).close()
    assert (tmp_path / "t.json").exists()


@pytest.mark.parametrize(
    ("name", "value"),
    [("partition_bytes", "0"), ("credit_bytes", "-1"), ("timeout", "nan"), ("pattern", "ring")],
)
def test_an_error_names_the_argument_or_the_variable(monkeypatch, name, value):
    with pytest.raises(fc.InputError, match=f"^{name}: .*'{value}'"):
        fc.Scheduler(**{name: value})
    monkeypatch.setenv(f"FUSEDCOMM_{name.upper()}", value)
    with pytest.raises(fc.InputError, match=f"^FUSEDCOMM_{name.upper()}: .*'{value}'"):
        fc.Scheduler()
