"""Python collectives as C callbacks, from which no exception gets lost."""

import ctypes
import functools
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from . import _abi
from ._arrays import Span
from ._library import Error, ErrorCode, integer


class Collectives(Protocol):
    """Collectives that the caller runs. Their waits need a deadline of their own.

    An exception becomes the cause of a gradwire.Error, and the transport is then unusable. Only all_to_all is
    required: it stands in for those that a subclass leaves out. With one rank none is called.
    Unless a call is queued, it must be done with its spans when it returns or raises.
    """

    rank: int
    ranks: int
    device: str
    # True: they only queue work on `stream`, and are called from the thread that calls the Sharer.
    # False: they block. They find `stream` idle, and between start and wait are called from another thread.
    queued: bool

    def all_to_all(self, sent: Sequence[Span], received: Sequence[Span], stream: int) -> None:
        """One uint8 span for each rank. Some are empty, this rank's among them. Sent ones may overlap."""
        raise _left_out("all_to_all")

    def all_gather(self, data: Span, stream: int) -> None:
        """In place. `data` is uint8, and has an equal part for each rank."""
        raise _left_out("all_gather")

    def all_reduce(self, data: Span, stream: int) -> None:
        """Sums float32 in place. All ranks must get the same bits."""
        raise _left_out("all_reduce")

    def all_reduce_16(self, data: Span, stream: int) -> None:
        """The same for the float16 or bfloat16 gradients that travel dense."""
        raise _left_out("all_reduce_16")

    def all_gather_host(self, data: Span) -> None:
        """Like all_gather, for host memory whatever the device is, and complete on return."""
        raise _left_out("all_gather_host")


def _left_out(name: str) -> Error:
    return Error(f"gradwire.Collectives only declares {name}, so it cannot be called")


class Calls:
    """What one transport's callbacks tell the code around the C call."""

    def __init__(self) -> None:
        self.thread: int | None = None  # That is inside one now.
        self.exception: BaseException | None = None
        self.text = ctypes.create_string_buffer(900)

    def run(self, body: Callable[..., None], _context: object, *arguments: object) -> None:
        try:
            self.thread = threading.get_ident()
            body(*arguments)
        except GeneratorExit as exception:  # _serve would take it for its own end.
            raise Error("the collective raised GeneratorExit") from exception
        finally:
            self.thread = None

    def fail(self, exception: BaseException) -> ErrorCode:
        self.exception = exception
        try:
            text = f"{type(exception).__name__}: {exception}"
        except Exception:
            text = type(exception).__name__
        self.text.value = text.encode(errors="replace")[: len(self.text) - 1]
        return ErrorCode.TIMEOUT if isinstance(exception, TimeoutError) else ErrorCode.TRANSPORT


def _serve(calls: Calls) -> Generator[Callable[[], int], Any, None]:
    """Runs each call that it is sent, and yields what gives its status. No call follows one that failed."""
    status = ErrorCode.TRANSPORT
    try:
        try:
            while True:
                calls.run(*(yield (0).__index__).args)
        except GeneratorExit:
            return
        except BaseException as exception:
            status = calls.fail(exception)
    except BaseException as second_signal:
        calls.exception = second_signal
    yield status.__index__


def _entry(calls: Calls) -> Callable[..., object]:
    """What ctypes calls. It is no function, since a function can raise before its first `try`.

    The handler of a signal that came during native work, such as Ctrl-C, runs just there. ctypes would print
    its exception and return an arbitrary status, which may mean success. A generator resumes inside its
    `try`, and only C code leads to it: BaseException keeps the arguments, and ctypes then asks for __index__.
    """
    server = _serve(calls)
    next(server)
    return type("Call", (BaseException,), {"__index__": property(server.send)})


def table_of(collectives: Collectives, calls: Calls) -> _abi.Collectives:
    ranks = integer("ranks", collectives.ranks)

    def spans(ranges: Any) -> list[Span]:
        return [Span(part.data or 0, part.bytes, "uint8") for part in ranges[:ranks]]

    def all_to_all(sent: Any, received: Any, stream: int | None) -> None:
        collectives.all_to_all(spans(sent), spans(received), stream or 0)

    def all_gather(data: int | None, size: int, stream: int | None) -> None:
        collectives.all_gather(Span(data or 0, size, "uint8"), stream or 0)

    def all_reduce(data: int | None, elements: int, stream: int | None) -> None:
        collectives.all_reduce(Span(data or 0, elements, "float32"), stream or 0)

    def all_reduce_16(data: int | None, elements: int, dtype: int, stream: int | None) -> None:
        collectives.all_reduce_16(Span(data or 0, elements, _abi.DTYPES[dtype]), stream or 0)

    def all_gather_host(data: int | None, size: int) -> None:
        collectives.all_gather_host(Span(data or 0, size, "uint8"))

    table = _abi.Collectives(
        rank=integer("rank", collectives.rank),
        ranks=ranks,
        queued=bool(collectives.queued),
        context=ctypes.addressof(calls.text),
        last_error=_abi.LastError(int),  # Returns the context, without any Python code.
    )
    bodies: list[tuple[Any, Callable[..., None]]] = [
        (_abi.AllToAll, all_to_all),
        (_abi.InPlace, all_gather),
        (_abi.InPlace, all_reduce),
        (_abi.InPlace16, all_reduce_16),
        (_abi.OnHost, all_gather_host),
    ]
    entry = _entry(calls)
    for prototype, body in bodies:
        method = getattr(collectives, body.__name__, None)
        inherited = getattr(method, "__func__", None) is getattr(Collectives, body.__name__)
        if method is not None and not inherited:
            setattr(table, body.__name__, prototype(functools.partial(entry, body)))
    return table
