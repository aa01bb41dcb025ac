"""Writes Markdown tables, and puts them into the marked places of a page."""

import math
import re
from collections.abc import Iterable, Sequence

PLACE = re.compile(r"<!-- (.+?) -->(?s:.*?)<!-- end -->")


def figure(value: float | None, form: str) -> str:
    """A value is None if it was not measured, and NaN if its run diverged."""
    return "" if value is None else "diverged" if math.isnan(value) else form.format(value)


def count(elements: int) -> str:
    """Writes a power of two as 2^N."""
    return f"2^{elements.bit_length() - 1}" if elements.bit_count() == 1 else f"{elements:,}"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]]) if lines[1:] else "Not measured."


def sections(parts: dict[str, str]) -> str:
    return "\n\n".join(f"## {name}\n\n{text}" for name, text in parts.items())


def fill(page: str, parts: dict[str, str]) -> str:
    """Puts the part NAME between each <!-- NAME --> and the next <!-- end -->."""
    names = PLACE.findall(page)
    if not names or not parts.keys() >= set(names):
        raise ValueError(f"a page must mark places for some of {list(parts)}, but this one marks {names}")
    return PLACE.sub(lambda place: f"<!-- {place[1]} -->\n\n{parts[place[1]]}\n\n<!-- end -->", page)
