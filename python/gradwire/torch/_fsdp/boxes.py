"""Which part of a parameter a rank holds, and how the name of its tensor in a Sharer says so."""

import functools
import itertools
import math
import re
from collections.abc import Sequence

from gradwire.torch._torch_private import plain_name

Box = tuple[tuple[int, int], ...]  # For each dimension, the first index and the one after the last.

_KEY = re.compile(r"(.*)\[([\dx]*)\](?: at ([\d:,]+)|, (shard \d+ of \d+))?", re.DOTALL)


class Key:
    """A name such as `weight[64x256] at 32:64,0:256`. Without the last part, it stands for the whole.

    Version 0.1.0 wrote `weight[64x256], shard 1 of 2`, and then `box` is unknown.
    """

    def __init__(self, text: str) -> None:
        if not (match := _KEY.fullmatch(text)):
            raise ValueError(f"the state's tensor {text!r} is not a parameter of a model")
        self.parameter = f"{plain_name(match[1])}[{match[2]}]"
        self.shape = tuple(map(int, filter(None, match[2].split("x"))))
        self.shard: str | None = match[4]
        ranges = [tuple(map(int, each.split(":"))) for each in (match[3] or "").split(",") if each]
        self.box: Box = tuple((first, end) for first, end in ranges or [(0, size) for size in self.shape])


def key_at(parameter: str, offsets: Sequence[int], sizes: Sequence[int]) -> str:
    ranges = (f"{first}:{first + size}" for first, size in zip(offsets, sizes, strict=True))
    return f"{parameter} at {','.join(ranges)}"


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(end - first for first, end in box)


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(itertools.starmap(slice, box))


@functools.lru_cache(maxsize=64)
def tile(boxes: frozenset[Box], shape: tuple[int, ...]) -> bool:
    """Whether the boxes have each element once."""
    return sum(math.prod(sizes_of(box)) for box in boxes) == math.prod(shape) and not any(
        all(max(one[0], other[0]) < min(one[1], other[1]) for one, other in zip(*pair, strict=True))
        for pair in itertools.combinations(boxes, 2)
    )
