"""Reads and writes the bytes of a rank's checkpoint file. docs/formats.md has the offsets."""

import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import gradwire

RESIDUALS, DROPPED = 1, 2  # The flags of the arrays that a file may hold, in their order.

_MAGIC = b"\x89GWCKPT\n"
_HEADER = struct.Struct("<8sIIQQIIQQQI")
_INDEX_START = _HEADER.size + 4
_NEWEST_VERSION = 2
_BUDGET_BYTES = 64
_LEAST_FACTOR, _MOST_FACTOR = 2.0**-120, 2.0**126

Bytes = NDArray[np.uint8]


class Header(NamedTuple):
    magic: bytes
    version: int
    flags: int
    generation: int
    random: int
    rank: int
    ranks: int
    index_bytes: int
    attachment_bytes: int
    elements: int
    index_crc: int

    @property
    def body_start(self) -> int:
        return _INDEX_START + self.index_bytes

    @property
    def file_bytes(self) -> int:
        return self.body_start + self.attachment_bytes + 4 * self.elements * self.flags.bit_count() + 4


def header_of(file: Bytes) -> Header | None:
    """Without any check. It is None if the file is too short to have one."""
    return Header(*_HEADER.unpack_from(file.data)) if len(file) >= _INDEX_START else None


def require_version(what: str, found: object, newest: int) -> None:
    """With the words and the code that a checkpoint file of another version gets."""
    if found not in range(1, newest + 1):
        raise gradwire.Error(
            f"{what} has format version {found!r}, but this build reads up to version {newest}",
            gradwire.ErrorCode.BAD_MESSAGE,
        )


class StateFile:
    """A file whose checksums are right. `arrays[flag][name]` is a view of it."""

    def __init__(self, data: Bytes) -> None:
        header = header_of(data)
        if header is None or header.magic != _MAGIC:
            raise _damaged("it is no checkpoint file")
        require_version("a state", header.version, _NEWEST_VERSION)
        if len(data) != header.file_bytes:
            raise _damaged(f"it has {len(data)} bytes, and not {header.file_bytes}")
        index = data[_INDEX_START : header.body_start]
        if zlib.crc32(index.data) != header.index_crc or _body_crc(data, header) != data[-4:].tobytes():
            raise _damaged("its checksum is wrong")
        self.data, self.header = data, header
        self.elements, self.usual_factors = _tensors_in(index, header.version)
        values = data[header.body_start + header.attachment_bytes : -4].view(np.float32)
        self.arrays: dict[int, dict[str, NDArray[np.float32]]] = {}
        for flag in (RESIDUALS, DROPPED):
            if header.flags & flag:
                *parts, values = np.split(values, np.cumsum(list(self.elements.values())))
                self.arrays[flag] = dict(zip(self.elements, parts, strict=True))

    def seal(self) -> Bytes:
        """Makes the checksum fit the arrays again."""
        return _sealed(self.data, self.header)


def blank_file(
    elements: Mapping[str, int],
    usual_factors: Mapping[str, float],
    flags: int,
    generation: int,
    rank: int,
    ranks: int,
) -> StateFile:
    """One with arrays of zeros and no histories. A Sharer takes the mean of such files."""
    version = 2 if any(usual_factors.values()) else 1  # A file must have the oldest that can hold it.
    no_budget = bytes(8 if version >= 2 else 0)
    index = _text("native") + _text("another mesh") + bytes(8) + no_budget + struct.pack("<Q", len(elements))
    for name in sorted(elements, key=str.encode):
        index += _text(name) + struct.pack("<QQ", elements[name], 0)
        if version >= 2:
            index += struct.pack("<ddfQ", 0, 0, usual_factors[name], 0)
    total = sum(elements.values())
    sizes = len(index), 0, total
    header = Header(
        _MAGIC, version, flags if total else 0, generation, 0, rank, ranks, *sizes, zlib.crc32(index)
    )
    start = _HEADER.pack(*header)
    data = np.zeros(header.file_bytes, np.uint8)
    data[: header.body_start] = np.frombuffer(start + struct.pack("<I", zlib.crc32(start)) + index, np.uint8)
    return StateFile(_sealed(data, header))


def _damaged(why: str) -> gradwire.Error:
    return gradwire.Error(f"a state is damaged: {why}", gradwire.ErrorCode.BAD_MESSAGE)


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _body_crc(data: Bytes, header: Header) -> bytes:
    start = zlib.crc32(data[: _HEADER.size].data)
    return struct.pack("<I", zlib.crc32(data[header.body_start : -4].data, start))


def _sealed(data: Bytes, header: Header) -> Bytes:
    data[-4:] = np.frombuffer(_body_crc(data, header), np.uint8)
    return data


def _tensors_in(index: Bytes, version: int) -> tuple[dict[str, int], dict[str, float]]:
    """The elements of each, and its usual factor or 0."""
    rest = index.data

    def take(size: int) -> memoryview:
        nonlocal rest
        if size > len(rest):
            raise _damaged("its index ends too soon")
        taken, rest = rest[:size], rest[size:]
        return taken

    def number() -> int:
        return int.from_bytes(take(8), "little")

    for width in (1, 1, 4, *([_BUDGET_BYTES] if version >= 2 else [])):
        take(width * number())
    elements, factors = {}, {}
    for _ in range(number()):
        name = str(take(number()), "utf-8")
        elements[name], factors[name] = number(), 0.0
        take(4 * number())
        if version >= 2:
            *_, factors[name] = struct.unpack("<ddf", take(20))
            if factors[name] and not _LEAST_FACTOR <= factors[name] <= _MOST_FACTOR:
                raise _damaged("its index has an impossible usual factor")
            take(4 * number())
    return elements, factors
