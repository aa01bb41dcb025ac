"""How ranks reach each other: inside this process, or through collectives that the caller runs."""

import ctypes
import threading

from . import _abi
from ._callbacks import Calls, Collectives, table_of
from ._library import Error, ErrorCode, Handle, call, device_of, integer, native, nonzero

_MOST_IN_PROCESS = 65_536  # The library has this limit, but its caller allocates for the ranks first.


class Transport:
    """One rank's connection to the others. Transport.over and in_process_transports make them.

    It ends with the last reference to it, and its Sharers hold one. One thread uses it at a time.
    """

    def __init__(self, rank: int, ranks: int, device: str) -> None:
        self.rank = rank
        self.ranks = ranks
        self.device = device
        self._handle = Handle("transport")
        self._calls = Calls()
        self._callbacks: _abi.Collectives | None = None
        self._closing: threading.Thread | None = None  # Ends a Sharer that was dropped in mid-step.
        self._started: list[object] = []  # SharerHandle.started of the Sharer that started a bucket last.

    @classmethod
    def over(cls, collectives: Collectives, timeout: float = 600) -> "Transport":
        """`timeout`, in seconds, bounds gradwire's own waits for the GPU."""
        name, device = device_of(collectives.device)
        made = cls(collectives.rank, collectives.ranks, name)
        made._callbacks = table_of(collectives, made._calls)
        table, pointer = ctypes.byref(made._callbacks), ctypes.byref(made._handle.pointer)
        call("transport_create", device, table, nonzero("timeout", timeout), pointer)
        return made

    def _refuse_callback(self) -> None:
        if self._calls.thread == threading.get_ident():
            raise Error("the transport is in use by another call: a collective may not call a Sharer of it")

    def _use(self, started: list[object]) -> "threading.Lock":
        """The lock to hold during a call of the Sharer to which `started` belongs."""
        self._refuse_callback()
        if self._closing is not None:
            self._closing.join()
        if self._started and self._started is not started:
            raise Error("another Sharer of this transport is between start and wait")
        return self._handle.use()

    def _call(self, name: str, *arguments: object) -> None:
        """Calls a C function that may run collectives."""
        try:
            call(name, *arguments)
        except Error as error:
            if error.code not in (ErrorCode.TRANSPORT, ErrorCode.TIMEOUT) or self._calls.exception is None:
                raise
            # The traceback of the exception leads back here, so keeping it would delay our end.
            cause, self._calls.exception = self._calls.exception, None
            if not isinstance(cause, Exception):
                raise cause from None
            raise error from cause

    def _detach(self) -> None:
        native()["transport_detach"](self._handle.pointer)


def in_process_transports(ranks: int, device: str = "cpu", timeout: float = 600) -> list[Transport]:
    """Connected transports, one for each thread. `timeout` is the deadline of each wait, in seconds."""
    name, c_device = device_of(device)
    if not 1 <= integer("ranks", ranks) <= _MOST_IN_PROCESS:
        raise Error(f"ranks must be at least 1 and at most {_MOST_IN_PROCESS}, not {ranks}")
    pointers = (ctypes.c_void_p * ranks)()
    call("transport_create_in_process", c_device, ranks, nonzero("timeout", timeout), pointers)
    transports = [Transport(rank, ranks, name) for rank in range(ranks)]
    for transport, pointer in zip(transports, pointers, strict=True):
        transport._handle.pointer.value = pointer
    return transports
