"""Makes tables from the output of `gradwire bench codec --json`."""

from collections.abc import Callable, Iterable
from typing import Any

from jsonl import Row

from .markdown import count, table

Document = dict[str, Any]


def select(document: Document, **wanted: object) -> list[Row]:
    """Returns the rows with the wanted values, by default those of one flat float32 tensor."""
    wanted = {"dtype": "float32", "layout": "flat", **wanted}
    return [row for row in document["rows"] if all(row[key] == value for key, value in wanted.items())]


def headline_elements(document: Document) -> int:
    """Returns the largest size, apart from GPT-2's, which is measured only to compare buckets."""
    sizes: set[int] = {row["elements"] for row in document["rows"]}
    return max(sizes - {row["elements"] for row in select(document, layout="gpt2")})


def describe(document: Document) -> str:
    """Returns a caption such as "2^27 float32 elements, NVIDIA H200"."""
    threads = {None: "", 1: ", 1 thread"}.get(document["threads"], f", {document['threads']} threads")
    return f"{count(headline_elements(document))} float32 elements, {document['device_name']}{threads}"


def name_of(row: Row) -> str:
    """The bitmap's name leaves out the share sent, which differs between the kinds of data."""
    operation = "encode" if row["op"] == "encode" else f"decode of {row['messages']}"
    amount = f"{row['bits']:g} bit" if row["codec"] == "native" else f"{row['density']:.0%} sent"
    return f"{row['codec']} {operation}" + ("" if row["codec"] == "nd4j-bitmap" else f", {amount}")


def by_name(rows: Iterable[Row], columns: dict[str, Callable[[Row], str]]) -> str:
    """Rows that differ only in their kind of data share a line, with slashes between their figures."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(name_of(row), []).append(row)
    kinds = dict.fromkeys(row["data"] for group in groups.values() for row in group)
    lines = [
        [name, *(" / ".join(map(cell, group)) for cell in columns.values())] for name, group in groups.items()
    ]
    return table([" / ".join(kinds), *columns], lines)


def speed_table(document: Document) -> str:
    return by_name(
        select(document, elements=headline_elements(document)),
        {
            "ms": lambda row: f"{row['ms']:.3f}",
            "Floor, ms": lambda row: f"{row['floor_ms']:.3f}",
            "Over the floor": lambda row: f"{row['ratio']:.2f}",
        },
    )


def bucket_table(document: Document) -> str:
    def over_flat(row: Row) -> str:
        (flat,) = select(document, **{key: row[key] for key in ("op", "messages", "elements", "data")})
        return f"{row['ms'] / flat['ms']:.2f}"

    return by_name(select(document, layout="gpt2"), {"Over one flat tensor": over_flat})


def size_table(document: Document, op: str) -> str:
    """An encode row describes a later message, and a decode row the first, from an empty residual."""
    rows = select(document, op=op, codec="native", elements=headline_elements(document))
    return by_name(
        (row for row in rows if row["messages"] <= 2 and row["entropy_bits"]),
        {
            "Over the entropy": lambda row: f"{row['used_bits'] / row['entropy_bits']:.2f}",
            "Slot used": lambda row: f"{row['slot_fill']:.1%}",
            "Deferred": lambda row: f"{row['deferred']:.0%}",
        },
    )


def tables(document: Document) -> dict[str, str]:
    return {
        f"Speed: {describe(document)}": speed_table(document),
        "GPT-2 in buckets": bucket_table(document),
        "Size of a later message": size_table(document, "encode"),
        "Size of the first message": size_table(document, "decode"),
    }
