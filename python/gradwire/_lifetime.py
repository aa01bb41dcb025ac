"""Ending a native Sharer whose own thread may still be running a step."""

import atexit
import ctypes
import sys
import threading
from collections.abc import Callable

from ._library import Error, Handle
from ._transport import Transport


class SharerHandle:
    """The native Sharer, and all that it points to."""

    def __init__(self, transport: Transport) -> None:
        self.handle = Handle("sharer")
        self.transport: Transport | None = transport
        self.next_transport: Transport | None = None  # An interrupt in regroup must not free its callbacks.
        self.shards: Transport | None = None
        self.loss_scale: object = None
        self.started: list[object] = []  # The arrays of the step in progress.
        self._ending = threading.Lock()  # A second end must not release what the first still waits for.
        _handles.add(self)

    def use_transport(self) -> "threading.Lock":
        """The lock to hold, before that of the handle, during a call that may use the transport."""
        if (transport := self.transport) is None:
            raise Error("the sharer is closed")
        return transport._use(self.started)

    def note_start(self, arrays: object) -> None:
        """Keeps the arrays alive, and other Sharers off the transport, until the step ends."""
        assert self.transport is not None
        self.transport._started = self.started
        self.started.append(arrays)

    def release_arrays(self) -> None:
        """The started buckets are done with them, but the step goes on."""
        if self.started:
            self.started[:] = [None]

    def end(self) -> None:
        """Waits until started buckets finish or fail."""
        if self.handle.is_inherited():
            return
        with self._ending:
            self.handle.close()
            self.transport = self.next_transport = self.shards = self.loss_scale = None
            self.started.clear()
        _handles.discard(self)

    def end_without_waiting(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """The collector may call this anywhere: in a callback, or while a callback waits for the caller."""
        transport = self.transport
        if is_finalizing() or transport is None or self.handle.is_inherited():
            return
        if not self.started:
            self.end()
            return
        closing = threading.Thread(target=self.end, name="gradwire-closing", daemon=True)
        try:
            closing.start()
        except RuntimeError:  # Python is shutting down, or out of threads.
            self.abandon()
        else:
            transport._closing = closing

    def abandon(self) -> None:
        """Keeps the thread out of Python from now on, and never frees what it may use."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if (transport := self.transport) is not None:
            transport._detach()


# Held strongly, so that the collector never finalizes a handle or frees a callback before `end`.
_handles: set[SharerHandle] = set()


@atexit.register
def _abandon_running_steps() -> None:
    for life in list(_handles):
        if (life.started or life.handle.lock.locked()) and not life.handle.is_inherited():
            life.abandon()
