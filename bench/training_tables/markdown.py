"""Tables, verdicts, and the marked places of a page that they fill."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

ABSENT = "not measured"


@dataclass(frozen=True)
class Target:
    """`value` is None if it was not measured, and NaN if a run diverged."""

    text: str
    value: float | None
    limit: float
    form: str
    is_minimum: bool = False

    def cells(self) -> list[str]:
        bound = f"at {'least' if self.is_minimum else 'most'} {self.form.format(self.limit)}"
        if self.value is None:
            return [self.text, bound, "", ABSENT]
        met = self.value >= self.limit if self.is_minimum else self.value <= self.limit
        return [self.text, bound, figure(self.value, self.form), "met" if met else "**missed**"]


def figure(value: float | None, form: str) -> str:
    return "" if value is None else "diverged" if math.isnan(value) else form.format(value)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]]) if lines[1:] else "Not measured."


def fill(page: str, parts: dict[str, str]) -> str:
    """Replaces what lies between <!-- NAME --> and the next <!-- end -->."""
    for name, text in parts.items():
        if not (place := re.search(f"<!-- {name} -->(.*?)<!-- end -->", page, re.DOTALL)):
            raise ValueError(f"the page has no place marked <!-- {name} -->")
        page = f"{page[: place.start(1)]}\n\n{text}\n\n{page[place.end(1) :]}"
    return page
