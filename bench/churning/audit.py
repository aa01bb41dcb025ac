"""Checks the replicas' reports. A vector in them is a matrix's product with a few fixed random ones."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Report = dict[str, Any]
Vector = NDArray[np.float64]

TOLERANCE = 1e-3  # Of a typical residual. A message that is applied twice, or not at all, is off by about 1.


@dataclasses.dataclass
class Attempt:
    """One process's part in one step of one quorum."""

    step: int
    quorum: int
    ranks: int
    before: Vector
    is_fresh: bool  # The process is new, or has given up its residual.
    gradient: Vector | None = None
    result: Vector | None = None  # If it committed.
    after: Vector | None = None  # The residual that it went on with, or else the last that it reported.
    went_on: bool = False


def attempts_in(reports: Sequence[Report]) -> list[Attempt]:
    attempts, latest = [], dict[int, Attempt]()
    for report in reports:
        attempt = latest.get(report["process"])
        if report["kind"] == "begun":
            residual = np.array(report["residual"])
            is_fresh = attempt is None or report["fresh"]
            if attempt and not is_fresh:
                attempt.after, attempt.went_on = residual, True
            attempts.append(Attempt(report["step"], report["quorum"], report["ranks"], residual, is_fresh))
            latest[report["process"]] = attempts[-1]
        elif attempt and report["kind"] == "gradient":
            attempt.gradient = np.array(report["gradient"])
        elif attempt and report["kind"] == "committed":
            attempt.result, attempt.after = np.array(report["result"]), np.array(report["residual"])
    return attempts


def audit_messages(reports: Sequence[Report]) -> dict[str, int]:
    """In a step that counts, the results are what left the residuals. Any other attempt leaves them alone.

    A new or fresh replica must begin with no residual.
    A step cannot be checked if one of its replicas lost its residual before it had reported that.
    """
    attempts = attempts_in(reports)
    limit = TOLERANCE * np.sqrt(np.mean([attempt.before**2 for attempt in attempts]))
    by_round = collections.defaultdict(list)
    for attempt in attempts:
        by_round[attempt.step, attempt.quorum].append(attempt)
    # Of two quorums that committed a step, the later one's weights survive.
    counted = dict(sorted((each.step, each.quorum) for each in attempts if each.result is not None))

    counts = dict.fromkeys(["steps_checked", "steps_unchecked", "caught_up", "undone", "violations"], 0)
    counts["violations"] = sum(attempt.is_fresh and bool(attempt.before.any()) for attempt in attempts)
    for (step, quorum), parts in by_round.items():
        if counted.get(step) != quorum:
            for part in parts:
                if not part.went_on or part.after is None or part.gradient is None:
                    continue
                counts["undone"] += 1
                counts["violations"] += int(np.abs(part.after - part.before).max() > limit)
            continue
        sent = [
            part.before + part.gradient - part.after
            for part in parts
            if part.after is not None and part.gradient is not None
        ]
        if len(sent) < parts[0].ranks:
            counts["steps_unchecked"] += 1
            continue
        result = next(part.result for part in parts if part.result is not None)
        counts["steps_checked"] += 1
        counts["caught_up"] += sum(part.result is None for part in parts)
        counts["violations"] += int(np.abs(sum(sent) - len(sent) * result).max() > limit)
    return counts


def stalls(reports: Sequence[Report]) -> dict[str, float]:
    """The longest time without a new step, and the longest from a replica's noticing a fault to the next.

    Where no step was refused, as when a replica joins, all of the time between two steps counts.
    """
    firsts: dict[int, float] = {}
    for report in reports:
        if report["kind"] == "committed":
            firsts.setdefault(report["step"], report["time"])
    refusals = [report["time"] for report in reports if report["kind"] == "refused"]
    gaps = list(itertools.pairwise(sorted(firsts.values())))
    noticed = [min((time for time in refusals if start < time < end), default=start) for start, end in gaps]
    return {
        "longest_gap_seconds": max(end - start for start, end in gaps),
        "longest_recovery_seconds": max(end - time for time, (_, end) in zip(noticed, gaps, strict=True)),
    }
