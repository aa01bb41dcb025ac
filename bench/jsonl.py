"""Reads and extends files of JSON lines, to which each measurement is added as soon as it ends."""

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    """A file that is not there yet has no rows."""
    rows = []
    for number, line in enumerate(path.read_text().splitlines() if path.exists() else [], 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} of {path} is not JSON: {error.msg}") from None
    return rows


def append(path: Path, row: Row) -> Row:
    """Returns the row as `read` will: JSON has no NaN, so such figures become null."""
    stored: Row = json.loads(json.dumps(row), parse_constant=lambda _: None)
    with path.open("a") as file:
        file.write(json.dumps(stored) + "\n")
    return stored
