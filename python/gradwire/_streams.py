"""Choosing the CUDA stream of a call."""

import operator
from collections.abc import Callable

from . import _abi
from ._library import Error, call

LEGACY = 1  # What DLPack and __cuda_array_interface__ call CUDA's default stream.


def _handle_of(stream: int) -> int:
    """ctypes would cut off the upper bits without a word."""
    handle = operator.index(stream)
    if not 0 <= handle < 1 << 64:
        raise Error(f"the stream is out of range: {handle}")
    return handle


def _same(one: int, other: int) -> bool:
    return (one or LEGACY) == (other or LEGACY)


class Streams:
    """A call runs on the stream that it is given, or else on its arrays', or else like the last call."""

    def __init__(self, device: _abi.Device) -> None:
        self.given = False
        self._device = device
        self._stream: int | None = None
        # A library is asked anew each time, since the stream that it once named may be gone.
        self._source: Callable[[], int] | None = None
        self._last_source: Callable[[], int] = lambda: 0
        self._producers: dict[int, Callable[[], int]] = {}  # The streams that the call's arrays name.
        self._step_producers: list[Callable[[], int]] = []  # They give the started arrays' streams.

    def begin(self, stream: int | None) -> None:
        self.given = stream is not None
        self._stream = None if stream is None else _handle_of(stream)
        self._source = None if self._stream is None else self._stream.__index__
        self._producers = {}

    def follow(self, stream: int, source: Callable[[], int]) -> bool:
        """An array is used on `stream`, which `source` gave. False if an earlier array named another."""
        if self._source is None:
            earlier, self._stream, self._source = self._stream, stream, source
            if earlier is not None:  # A DLPack array is ready only there.
                self.wait_for(earlier)
        elif self.given:
            self.wait_for(stream)
        return self.given or _same(stream, self.current())

    def follow_producer(self, stream: int, source: Callable[[], int]) -> bool:
        """Like follow, for the stream in __cuda_array_interface__, which must wait for the call in turn."""
        if stream not in self._producers and not self.follow(stream, source):
            return False
        self._producers[stream] = source
        return True

    def hold_producers(self) -> None:
        """Once the call's work is queued."""
        producers, self._producers = self._producers, {}
        for stream in producers:
            self._order(stream, self.current())

    def defer_producers(self) -> None:
        """In place of hold_producers, for a call whose work goes on until the end of the step."""
        self._step_producers += self._producers.values()
        self._producers = {}

    def end_step(self, stream: int | None) -> None:
        """`stream` has waited for the step's results. It is None if the step failed."""
        sources, self._step_producers = self._step_producers, []
        if stream is not None:
            for producer in dict.fromkeys(source() for source in sources):
                self._order(producer, stream)

    def _order(self, later: int, earlier: int) -> None:
        if not _same(later, earlier):
            call("stream_wait", self._device, later, earlier)

    def wait_for(self, other: int) -> None:
        self._order(self.current(), other)

    def current(self) -> int:
        """An array that comes later may still change it."""
        if self._stream is None:
            self._stream = self._last_source()
        return self._stream

    def chosen(self) -> int:
        """Once all arrays are read."""
        self._last_source = self._source or self._last_source
        return self.current()

    def without_arrays(self, stream: int | None) -> int:
        return self._last_source() if stream is None else _handle_of(stream)
