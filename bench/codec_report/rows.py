"""Finds rows in the output of `gradwire bench codec --json`."""

from typing import Any

Document = dict[str, Any]
Row = dict[str, Any]

TARGET_ELEMENTS = {"cuda": 2**27, "cpu": 2**25}


def select(document: Document, **wanted: object) -> list[Row]:
    """Rows with the wanted values. Unless said otherwise, they are of one flat float32 tensor."""
    wanted = {"dtype": "float32", "layout": "flat", **wanted}
    return [row for row in document["rows"] if all(row[key] == value for key, value in wanted.items())]


def headline_elements(document: Document) -> int:
    """The size that the targets are set for if it was measured, or else the largest."""
    sizes: set[int] = {row["elements"] for row in document["rows"]}
    target = TARGET_ELEMENTS[document["device"]]
    return target if target in sizes else max(sizes)


def describe(document: Document) -> str:
    """Such as "2^27 float32 elements, NVIDIA H200"."""
    elements = headline_elements(document)
    size = f"2^{elements.bit_length() - 1}" if elements.bit_count() == 1 else f"{elements:,}"
    threads = {None: "", 1: ", 1 thread"}.get(document["threads"], f", {document['threads']} threads")
    return f"{size} float32 elements, {document['device_name']}{threads}"
