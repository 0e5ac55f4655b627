import csv
import io

import pytest

from fusedcomm.measure.results import Report


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", " =x", "\t=x", 'a,"b"\nc'])
def test_text_stays_text_in_csv(name):
    report = Report("bench", {"model": name}, [{"loss": -1.5, "none": None}])
    report.environment = {"torch": "2.11"}
    (row,) = csv.DictReader(io.StringIO(report.to_csv(), newline=""))
    model = name if name.startswith("a") else f"'{name}"
    assert row == {"loss": "-1.5", "none": "", "command": "bench", "model": model, "torch": "2.11"}
