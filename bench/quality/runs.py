"""Names a run. The reports use this module too, so it does not need PyTorch."""

from dataclasses import dataclass, fields, replace

from jsonl import Row

METHODS = {
    "dense": "dense",
    "gradwire": "gradwire",
    "unshaped": "gradwire, no shaping",
    "updates": "update sharing",
    "topk": "top-k",
    "powersgd": "PowerSGD",
}
THROUGH_SHARER = ("gradwire", "unshaped", "updates")


@dataclass(frozen=True)
class Run:
    """A dense run has one rank, since its result is the same for all. It and PowerSGD have no budget."""

    recipe: str
    rate: float
    steps: int
    seed: int
    method: str = "dense"
    ranks: int = 1
    bits: float | None = None
    exchange: str = "auto"

    @classmethod
    def of(cls, row: Row) -> "Run":
        if missing := [field.name for field in fields(cls) if field.name not in row]:
            raise ValueError(f"a row without {', '.join(missing)} is not one of recipes.py")
        return cls(*(row[field.name] for field in fields(cls)))

    def dense(self) -> "Run":
        """Returns the run with which this one is compared."""
        return Run(self.recipe, self.rate, self.steps, self.seed)

    def by(self, method: str, ranks: int, bits: float, exchange: str = "auto") -> "Run":
        """Returns this run by another method, without the settings that the method does not have."""
        if method == "dense":
            return self.dense()
        budget = None if method == "powersgd" else bits
        route = exchange if method in THROUGH_SHARER else "auto"
        return replace(self, method=method, ranks=ranks, bits=budget, exchange=route)

    def label(self) -> str:
        budget = [] if self.bits is None else [f"{self.bits:g} bit"]
        route = [] if self.exchange == "auto" else [self.exchange]
        return ", ".join([METHODS[self.method], *budget, *route])

    def __str__(self) -> str:
        ranks = f", {self.ranks} ranks" if self.ranks > 1 else ""
        return f"{self.recipe}, rate {self.rate:g}, seed {self.seed}, {self.label()}{ranks}"


def by_run(rows: list[Row]) -> dict[Run, Row]:
    """Of two rows for one run, the later counts."""
    return {Run.of(row): row for row in rows}
