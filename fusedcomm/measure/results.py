"""What a measuring command found, as JSON or CSV. It does not import torch."""

import csv
import io
import json
from dataclasses import dataclass, field
from typing import Any

VERSION = 1

Row = dict[str, Any]

# A spreadsheet runs a cell that begins with one of these as a formula.
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass
class Report:
    command: str
    settings: dict[str, Any]
    rows: list[Row]  # All with the same keys, and only numbers, text and None in them.
    summary: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        document = {"format": "fusedcomm result", "version": VERSION, **vars(self)}
        return json.dumps(document, indent=2, allow_nan=False) + "\n"

    def to_csv(self) -> str:
        """Each line carries the settings and the environment, so that files can be joined."""
        shared = {"command": self.command, **self.settings, **self.environment}
        lines = [row | {key: shared[key] for key in shared if key not in row} for row in self.rows]
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(lines[0])
        writer.writerows(map(_cell, line.values()) for line in lines)
        return text.getvalue()


def _cell(value: object) -> object:
    formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA)
    return f"'{value}" if formula else value
