"""How ranks reach each other: inside this process, or through collectives that the caller runs."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from . import _abi
from ._arrays import Span
from ._library import Error, ErrorCode, Handle, call, device_of, integer, native, nonzero


class Collectives(Protocol):
    """Collectives that the caller runs. Their waits need a deadline of their own.

    An exception becomes the cause of a gradwire.Error, and the transport is then unusable. Only all_to_all is
    required: it stands in for those that a subclass leaves out. With one rank none is called.
    """

    rank: int
    size: int
    device: str
    # True: they only queue work on `stream`, and are called from the thread that calls the Sharer.
    # False: they block. They find `stream` idle, and between start and wait are called from another thread.
    queued: bool

    def all_to_all(self, sent: Sequence[Span], received: Sequence[Span], stream: int) -> None:
        """One uint8 span for each rank. Some are empty, this rank's among them. Sent ones may overlap."""

    def all_gather(self, data: Span, stream: int) -> None:
        """In place. `data` is uint8, and has an equal part for each rank."""

    def all_reduce(self, data: Span, stream: int) -> None:
        """Sums float32 in place. All ranks must get the same bits."""

    def all_gather_host(self, data: Span) -> None:
        """Like all_gather, for host memory whatever the device is, and complete on return."""


class _Failure:
    """Carries a callback's exception across the C code."""

    def __init__(self) -> None:
        self.exception: BaseException | None = None
        self.text = ctypes.create_string_buffer(900)

    def catching(self, body: Callable[..., None]) -> Callable[..., int]:
        def callback(_context: object, *arguments: object) -> int:
            try:
                body(*arguments)
            except BaseException as exception:
                self.exception = exception
                self.text.value = _describe(exception).encode(errors="replace")[: len(self.text) - 1]
                return ErrorCode.TIMEOUT if isinstance(exception, TimeoutError) else ErrorCode.TRANSPORT
            return 0

        return callback


def _describe(exception: BaseException) -> str:
    try:
        return f"{type(exception).__name__}: {exception}"
    except Exception:
        return type(exception).__name__


def _callbacks(collectives: Collectives, failure: _Failure) -> _abi.Collectives:
    ranks = integer("size", collectives.size)

    def spans(ranges: Any) -> list[Span]:
        return [Span(part.data or 0, part.bytes, "uint8") for part in ranges[:ranks]]

    def all_to_all(sent: Any, received: Any, stream: int | None) -> None:
        collectives.all_to_all(spans(sent), spans(received), stream or 0)

    def all_gather(data: int | None, size: int, stream: int | None) -> None:
        collectives.all_gather(Span(data or 0, size, "uint8"), stream or 0)

    def all_reduce(data: int | None, elements: int, stream: int | None) -> None:
        collectives.all_reduce(Span(data or 0, elements, "float32"), stream or 0)

    def all_gather_host(data: int | None, size: int) -> None:
        collectives.all_gather_host(Span(data or 0, size, "uint8"))

    table = _abi.Collectives(
        rank=integer("rank", collectives.rank),
        ranks=ranks,
        queued=bool(collectives.queued),
        last_error=_abi.LastError(lambda _context: ctypes.addressof(failure.text)),
    )
    bodies: list[tuple[Any, Callable[..., None]]] = [
        (_abi.AllToAll, all_to_all),
        (_abi.InPlace, all_gather),
        (_abi.InPlace, all_reduce),
        (_abi.OnHost, all_gather_host),
    ]
    for prototype, body in bodies:
        method = getattr(collectives, body.__name__, None)
        inherited = getattr(method, "__func__", None) is getattr(Collectives, body.__name__)
        if method is not None and not inherited:
            setattr(table, body.__name__, prototype(failure.catching(body)))
    return table


class Transport:
    """One rank's connection to the others. Transport.over and in_process_transports make them.

    It ends with the last reference to it, and its Sharers hold one. One thread uses it at a time.
    """

    def __init__(self, rank: int, size: int, device: str) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self._handle = Handle("transport")
        self._failure = _Failure()
        self._callbacks: _abi.Collectives | None = None
        self._closing: threading.Thread | None = None  # Ends a Sharer that was dropped in mid-step.

    @classmethod
    def over(cls, collectives: Collectives, timeout: float = 600) -> "Transport":
        """`timeout`, in seconds, bounds gradwire's own waits for the GPU."""
        name, device = device_of(collectives.device)
        made = cls(collectives.rank, collectives.size, name)
        made._callbacks = _callbacks(collectives, made._failure)
        table, pointer = ctypes.byref(made._callbacks), ctypes.byref(made._handle.pointer)
        call("transport_create", device, table, nonzero("timeout", timeout), pointer)
        return made

    def _call(self, name: str, *arguments: object) -> None:
        """Calls a C function that may run collectives."""
        try:
            call(name, *arguments)
        except Error as error:
            if error.code not in (ErrorCode.TRANSPORT, ErrorCode.TIMEOUT) or self._failure.exception is None:
                raise
            # The traceback of the exception leads back here, so keeping it would delay our end.
            cause, self._failure.exception = self._failure.exception, None
            if not isinstance(cause, Exception):
                raise cause from None
            raise error from cause

    def _detach(self) -> None:
        native()["transport_detach"](self._handle.pointer)


def in_process_transports(ranks: int, device: str = "cpu", timeout: float = 600) -> list[Transport]:
    """Connected transports, one for each thread. `timeout` is the deadline of each wait, in seconds."""
    name, c_device = device_of(device)
    if integer("ranks", ranks) < 1:
        raise Error(f"ranks must be at least 1, not {ranks}")
    pointers = (ctypes.c_void_p * ranks)()
    call("transport_create_in_process", c_device, ranks, nonzero("timeout", timeout), pointers)
    transports = [Transport(rank, ranks, name) for rank in range(ranks)]
    for transport, pointer in zip(transports, pointers, strict=True):
        transport._handle.pointer.value = pointer
    return transports
