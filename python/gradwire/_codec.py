"""One rank's encoder and decoder, without a transport."""

import ctypes
from collections.abc import Iterable
from ctypes import byref
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._arrays import Reader, Views, listed
from ._library import Error, Handle, c_string, call, choice, integer, nonzero


@dataclass(frozen=True)
class TensorSpec:
    name: str
    elements: int
    dtype: str = "float32"  # Its gradient's type; or "float16" or "bfloat16".
    shape: tuple[int, ...] = ()  # Its sizes in the order of memory. A Sharer shapes its rounding by them.


@dataclass(frozen=True)
class CodecStats:
    """Totals since construction, except residual_norm."""

    steps: int
    skipped_steps: int  # That gave NaN because a gradient was not finite.
    deferred_tiles: int  # That did not fit, and waited in the residual.
    guard_clips: int
    density: float  # The share of elements sent.
    slot_fill: float
    dropped_norm: float  # The norm of all that decay and clips took from the residuals.
    residual_norm: float


def codec_stats(totals: _abi.CodecStats) -> CodecStats:
    return CodecStats(*(getattr(totals, field.name) for field in fields(CodecStats)))


def codec_options(
    bits: float,
    guard: bool,
    rounding: str,
    decay: float,
    step_size: float | None,
    track_dropped: bool,
    threads: int,
) -> _abi.CodecOptions:
    return _abi.CodecOptions(
        bits=nonzero("bits", bits),
        guard=bool(guard),
        threads=integer("threads", threads),
        rounding=choice("rounding", rounding, _abi.ROUNDINGS),
        track_dropped=bool(track_dropped),
        decay=ctypes.pointer(ctypes.c_double(decay)),
        step_size=0 if step_size is None else nonzero("step_size", step_size),
    )


def _c_name(name: str) -> bytes:
    try:
        return c_string("a tensor's name", name.encode())
    except (AttributeError, UnicodeError):
        raise Error(f"a tensor's name must be text that UTF-8 can hold, not {name!r}") from None


class Tensors:
    """The tensors of a Codec or a Sharer."""

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = tuple(specs)
        self.names = [spec.name for spec in self.specs]
        self._indices = {name: index for index, name in enumerate(self.names)}

    def index(self, name: str) -> int:
        if name not in self._indices:
            raise Error(f'there is no tensor "{name}"')
        return self._indices[name]

    def to_c(self) -> "ctypes.Array[_abi.TensorSpec]":
        array = (_abi.TensorSpec * len(self.specs))()
        for item, spec in zip(array, self.specs, strict=True):
            item.name = _c_name(spec.name)
            item.elements = integer(f'the length of "{spec.name}"', spec.elements, 64)
            item.dtype = choice(f'the type of "{spec.name}"', spec.dtype, _abi.DTYPES)
        return array

    def shapes_to_c(self) -> "ctypes.Array[_abi.Shape]":
        array = (_abi.Shape * len(self.specs))()
        for item, spec in zip(array, self.specs, strict=True):
            what = f'the shape of "{spec.name}"'
            if not isinstance(spec.shape, Iterable):
                raise Error(f"{what} must be a tuple of sizes, not {spec.shape!r}")
            sizes = [integer(f"a size in {what}", size, 64) for size in spec.shape]
            item.sizes, item.dimensions = (ctypes.c_int64 * len(sizes))(*sizes), len(sizes)
        return array

    def read(
        self, function: str, handle: Handle, account: int, name: str, stream: int
    ) -> NDArray[np.float32]:
        index = self.index(name)
        values = np.empty(self.specs[index].elements, np.float32)
        with handle.use():
            call(function, handle.pointer, account, index, values.ctypes.data, values.size, stream)
        return values


class Codec:
    """Encodes gradients into messages of a fixed size, and keeps what does not fit in float32 residuals.

    On a GPU, encode and decode only queue work on their stream.
    """

    def __init__(
        self,
        tensors: Iterable[TensorSpec],
        device: str = "cpu",
        bits: float = 1.0,
        *,
        guard: bool = False,
        rounding: str = "nearest",
        decay: float = 1.0,
        step_size: float | None = None,
        track_dropped: bool = False,
        threads: int = 0,
    ) -> None:
        self._tensors = Tensors(tensors)
        self._reader = Reader(device)
        self._gradients = Views("gradient", self._tensors.names, written=False)
        self._results = Views("result", self._tensors.names, written=True)
        self._handle = Handle("codec")
        options = codec_options(bits, guard, rounding, decay, step_size, track_dropped, threads)
        specs, size = self._tensors.to_c(), ctypes.c_int64()
        call(
            "codec_create",
            self._reader.c_device,
            specs,
            len(specs),
            byref(options),
            byref(self._handle.pointer),
        )
        call("codec_get_message_bytes", self._handle.pointer, byref(size))
        self.tensors = self._tensors.specs
        self.device = self._reader.device
        self.message_bytes = size.value

    def encode(self, gradients: Iterable[object], message: Any = None, *, stream: int | None = None) -> Any:
        """Fills and returns `message`, or a new one: message_bytes of uint8, aligned to 16 bytes."""
        arrays, reader = listed(gradients, "gradients"), self._reader
        with self._handle.use():
            reader.begin(stream)
            views = self._gradients.pack(arrays, reader)
            if message is None:
                message = reader.allocate(self.message_bytes, "uint8", arrays[0] if arrays else None)
            address, size, _ = reader.span(message, "the message", ["uint8"], written=True)
            call(
                "codec_encode",
                self._handle.pointer,
                views,
                len(arrays),
                address,
                size,
                reader.streams.chosen(),
            )
            reader.end()
        return message

    def decode(
        self,
        messages: object,
        results: Iterable[object] | None = None,
        scale: float = 1.0,
        *,
        stream: int | None = None,
    ) -> list[Any]:
        """Sets the results to `scale` times the sum of the messages, which lie end to end in one array.

        Returns the results. If none are given, they are new flat float32 arrays.
        """
        reader = self._reader
        with self._handle.use():
            reader.begin(stream)
            address, size, _ = reader.span(messages, "the array of messages", ["uint8"], written=False)
            if results is None:
                results = [reader.allocate(spec.elements, "float32", messages) for spec in self.tensors]
            arrays = listed(results, "results")
            views = self._results.pack(arrays, reader)
            call(
                "codec_decode",
                self._handle.pointer,
                address,
                size,
                views,
                len(arrays),
                scale,
                reader.streams.chosen(),
            )
            reader.end()
        return list(arrays)

    def residual(self, name: str, *, stream: int | None = None) -> NDArray[np.float32]:
        """A copy of the tensor's residual. Waits for the stream."""
        return self._tensors.read(
            "codec_read", self._handle, _abi.RESIDUAL, name, self._reader.streams.without_arrays(stream)
        )

    def dropped(self, name: str, *, stream: int | None = None) -> NDArray[np.float32]:
        """A copy of the sum of what was dropped. It needs track_dropped."""
        return self._tensors.read(
            "codec_read", self._handle, _abi.DROPPED, name, self._reader.streams.without_arrays(stream)
        )

    def stats(self, *, stream: int | None = None) -> CodecStats:
        """Waits for the stream."""
        totals = _abi.CodecStats()
        with self._handle.use():
            call(
                "codec_get_stats",
                self._handle.pointer,
                byref(totals),
                self._reader.streams.without_arrays(stream),
            )
        return codec_stats(totals)

    def close(self) -> None:
        """Frees the residuals now. It may wait for the GPU."""
        self._handle.close()
        self._reader = Reader(self.device)  # The old one may hold arrays.

    def __reduce__(self) -> str:
        return self._handle.__reduce__()

    def __enter__(self) -> "Codec":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
