"""Averaging gradients over ranks."""

import contextlib
import ctypes
import logging
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from ctypes import byref

import numpy as np
from numpy.typing import NDArray

from . import _abi, _records
from ._arrays import Reader, Views, listed
from ._codec import Tensors, TensorSpec, codec_options
from ._library import Error, Handle, c_string, call, choice, integer, nonzero
from ._lifetime import SharerHandle
from ._records import Budget, Health, Nd4jOptions, Regrouped, Resumed, Route, SharerStats
from ._transport import Transport

_LOG = logging.getLogger("gradwire")


class Bucket:
    """Tensors that travel together, and the memory for their messages. Sharer.bucket makes one."""

    def __init__(self, names: Iterable[str]) -> None:
        if isinstance(names, str):
            raise Error(f"a bucket needs a list of names, not the one name {names!r}")
        self.names = tuple(names)
        self._handle = Handle("bucket")
        self._gradients = Views("gradient", self.names, written=True)


class Sharer:
    """Averages gradients over the ranks of a transport, on its device.

    What a step does not deliver stays in this rank's residual, and a later step delivers it. All ranks make
    the collective calls, the constructor among them, in the same order.

    `bits` is a number, "dense" or "auto". Rank 0 logs what "auto" has chosen, to the logger "gradwire".
    """

    def __init__(
        self,
        transport: Transport,
        tensors: Iterable[TensorSpec],
        bits: float | str = 1.0,
        *,
        exchange: str = "auto",
        guard: bool = False,
        rounding: str = "nearest",
        decay: float = 1.0,
        step_size: float | None = None,
        rollback: bool = True,
        loss_scale: object = None,
        nd4j: Nd4jOptions | None = None,
        node: int | None = None,
        track_dropped: bool = False,
        threads: int = 0,
        shaping: bool = True,
        least_bits: float = 1.0,
        slack: float = 0.03,
        rebalance: bool = True,
        pack_residuals: bool = False,
    ) -> None:
        self.rank, self.ranks, self.device = transport.rank, transport.ranks, transport.device
        self._reader = Reader(transport.device)
        self._life = SharerHandle(transport)
        with self._life.use_transport():
            with self._failing_together():
                self._tensors = Tensors(tensors)
                specs = self._tensors.to_c()
                number = _records.bits_to_c(bits)
                codec = codec_options(number, guard, rounding, decay, step_size, track_dropped, threads)
                options = _abi.SharerOptions(
                    codec=ctypes.pointer(codec),
                    nd4j=None if nd4j is None else ctypes.pointer(_records.nd4j_options(nd4j)),
                    loss_scale=None if loss_scale is None else self._keep_loss_scale(loss_scale),
                    node=None if node is None else ctypes.pointer(ctypes.c_int32(integer("node", node))),
                    exchange=choice("exchange", exchange, _abi.EXCHANGES),
                    no_rollback=not rollback,
                    shapes=self._tensors.shapes_to_c(),
                    no_shaping=not shaping,
                    least_bits=nonzero("least_bits", least_bits),
                    slack=nonzero("slack", slack),
                    no_rebalance=not rebalance,
                    pack_residuals=bool(pack_residuals),
                )
            made = byref(self._life.handle.pointer)
            transport._call(
                "sharer_create", transport._handle.pointer, specs, len(specs), byref(options), made
            )
        self.tensors = self._tensors.specs
        self._gradients = Views("gradient", self._tensors.names, written=True)
        self._budget = _abi.Budget()
        self._logged_reason = b""
        self._follow_budget()

    def _follow_budget(self) -> None:
        """After each call that may change the budget, while the handle is in use."""
        call("sharer_get_budget", self._life.handle.pointer, byref(self._budget), None, 0)
        if (reason := self._budget.reason) != self._logged_reason:
            self._logged_reason = reason
            is_first = self.rank == 0 and (self._life.shards is None or self._life.shards.rank == 0)
            if reason and is_first:  # Only warnings show without any setup.
                _LOG.warning('gradwire: bits="auto" chose %s', reason.decode())

    @property
    def _is_resting(self) -> bool:
        """Budget.resting, cheaply enough for every step."""
        return bool(self._budget.resting)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Around the arguments of a collective call, for which the peers would otherwise wait in vain."""
        try:
            yield
        except Exception as error:
            transport = self._life.transport
            if transport is not None and not self._life.started:  # In mid-step the peers refuse the call too.
                cause = str(error).encode(errors="replace")
                with contextlib.suppress(Error):
                    transport._call("sharer_decline", transport._handle.pointer, cause)
            raise

    def _keep_loss_scale(self, scale: object) -> int:
        address, elements, _ = self._reader.span(scale, "loss_scale", ["float32"], written=False)
        if elements != 1 or not address:
            raise Error(f"loss_scale must have 1 element, not {elements if address else 0}")
        self._life.loss_scale = scale, self._reader.capsules
        return address

    def _call(self, name: str, *arguments: object) -> None:
        with self._life.use_transport(), self._life.handle.use():
            self._call_locked(name, *arguments)

    def _call_locked(self, name: str, *arguments: object) -> None:
        assert self._life.transport is not None
        self._life.transport._call(name, self._life.handle.pointer, *arguments)

    def average(self, gradients: Iterable[object], *, stream: int | None = None) -> None:
        """Collective: one step. Replaces the gradients, one per tensor, by their mean over ranks.

        All ranks get the same bits. If any holds inf or NaN, all become NaN, and the next step is unharmed.
        """
        arrays, reader = listed(gradients, "gradients"), self._reader
        with self._life.use_transport(), self._life.handle.use():
            reader.begin(stream)
            views = self._gradients.pack(arrays, reader)
            self._call_locked("sharer_average", views, len(arrays), reader.streams.chosen())
            reader.end()
            self._follow_budget()

    def bucket(self, names: Iterable[str]) -> Bucket:
        """Collective. Groups tensors for start. Buckets may overlap, and may be made at any time."""
        try:
            made = Bucket(names)
            indices = [self._tensors.index(name) for name in made.names]
        except Exception:
            with contextlib.suppress(Error):  # An index past the end makes the peers fail too.
                self._call(
                    "bucket_create", byref(ctypes.c_int64(len(self.tensors))), 1, byref(ctypes.c_void_p())
                )
            raise
        pointer = byref(made._handle.pointer)
        self._call("bucket_create", (ctypes.c_int64 * len(indices))(*indices), len(indices), pointer)
        return made

    def start(self, bucket: Bucket, gradients: Iterable[object], *, stream: int | None = None) -> None:
        """Collective. Begins to average a bucket's gradients, and returns. Leave them alone until wait."""
        arrays, reader, group = listed(gradients, "gradients"), self._reader, bucket._handle.pointer
        with self._life.use_transport(), self._life.handle.use(), bucket._handle.use():
            reader.begin(stream)
            views = bucket._gradients.pack(arrays, reader)
            # Beforehand, so that an interrupt cannot come between the start and its record.
            self._life.note_start((arrays, reader.capsules))
            reader.streams.defer_producers()
            reader.end()
            try:
                self._call_locked("sharer_start", group, views, len(arrays), reader.streams.chosen())
            except Error:
                self._life.started.pop()
                raise

    def collect(self, *, stream: int | None = None) -> None:
        """Collective. Later work on the stream sees the results of the started buckets. The step goes on."""
        with self._life.use_transport(), self._life.handle.use():
            self._await_buckets("sharer_collect", stream)
            self._life.release_arrays()

    def wait(self, *, stream: int | None = None) -> None:
        """Collective. Ends the step: later work on the stream sees the results of all started buckets."""
        with self._life.use_transport(), self._life.handle.use():
            self._await_buckets("sharer_wait", stream)
            self._life.started.clear()
            self._follow_budget()

    def _await_buckets(self, name: str, stream: int | None) -> None:
        handle = self._reader.streams.without_arrays(stream)
        try:
            self._call_locked(name, handle)
        except Error:  # It ends the step.
            self._life.started.clear()
            self._reader.streams.end_step(None)
            raise
        self._reader.streams.end_step(handle)

    def synchronize(self, *, stream: int | None = None) -> None:
        """Waits for the stream until the deadline, and raises what went wrong in the steps on it."""
        self._call("sharer_synchronize", self._reader.streams.without_arrays(stream))

    def set_bits(
        self, bits: float | str, names: Iterable[str] | None = None, *, stream: int | None = None
    ) -> None:
        """Collective, between steps. Sets the budget of all tensors, or of the named ones. Nothing is lost.

        Named tensors keep exactly this number, or "dense", until a call for all. It waits for the stream.
        """
        with self._life.use_transport(), self._life.handle.use():
            with self._failing_together():
                number, indices = _records.bits_to_c(bits), self._indices_of(names)
                handle = self._reader.streams.without_arrays(stream)
            tensors = (ctypes.c_int64 * len(indices))(*indices)
            self._call_locked("sharer_set_bits", float(number), tensors, len(indices), handle)
            self._follow_budget()

    def choose_with(self, shards: Transport) -> None:
        """Collective over `shards`, which leads to one rank of each Sharer of a sharded model.

        Until a regroup, they then take the same bits under "auto", which only the first logs. Leave `shards`
        to this Sharer.
        """
        with self._life.use_transport(), self._life.handle.use():
            shards._call("sharer_choose_with", self._life.handle.pointer, shards._handle.pointer)
            self._life.shards = shards

    def _indices_of(self, names: Iterable[str] | None) -> list[int]:
        if names is None:
            return []
        if isinstance(names, str):
            raise Error(f"set_bits needs a list of names, not the one name {names!r}")
        if not (indices := [self._tensors.index(name) for name in names]):
            raise Error("the list of names is empty")
        return indices

    def applied(self, factors: object, *, stream: int | None = None) -> None:
        """On all ranks alike. Says by which factor the last results were scaled before use, as by clipping.

        `factors` is a number, or a float32 array on the device with one element or one for each tensor. 0
        undoes the step, a negative factor carries it into the next, and NaN stands for the usual factor.
        """
        reader = self._reader
        if isinstance(factors, numbers.Real):
            self._call("sharer_applied_value", float(factors), reader.streams.without_arrays(stream))
            return
        with self._life.use_transport(), self._life.handle.use():
            reader.begin(stream)
            address, count, _ = reader.span(factors, "the array of factors", ["float32"], written=False)
            self._call_locked("sharer_applied", address, count, reader.streams.chosen())
            reader.end()

    def roll_back(self, *, stream: int | None = None) -> None:
        """On all ranks alike. Undoes the last step, whose results the caller discards. It needs rollback."""
        self._call("sharer_roll_back", self._reader.streams.without_arrays(stream))

    def give_back(self, name: str, result: object, *, stream: int | None = None) -> None:
        """On all ranks with the same values. Takes back an unused result, which later steps deliver again."""
        index, reader = self._tensors.index(name), self._reader
        with self._life.use_transport(), self._life.handle.use():
            reader.begin(stream)
            view = Views("result", [name], written=False).pack((result,), reader)
            self._call_locked("sharer_give_back", index, view, reader.streams.chosen())
            reader.end()
            self._follow_budget()

    def state(self, *, stream: int | None = None) -> bytes:
        """Waits for the stream, and gives what save would write for this rank."""
        owned = _abi.Bytes()
        self._call("sharer_get_state", byref(owned), self._reader.streams.without_arrays(stream))
        return _records.take_bytes(owned)

    def restore(self, states: Sequence[bytes], *, stream: int | None = None) -> Resumed:
        """Collective. Like load, from states of one step. Together the ranks must pass that of every rank."""
        found = _abi.Resumed()
        with self._life.use_transport(), self._life.handle.use():
            with self._failing_together():
                if isinstance(states, bytes | bytearray | memoryview):
                    raise Error("states must be a list of states, not one state")
                arrays = [np.frombuffer(state, np.uint8) for state in states]
                handle = self._reader.streams.without_arrays(stream)
            parts = (_abi.Bytes * len(arrays))(*(_abi.Bytes(each.ctypes.data, each.size) for each in arrays))
            self._call_locked("sharer_restore", parts, len(parts), byref(found), handle)
            self._follow_budget()
        return _records.resumed(found)

    def save(
        self, directory: str | os.PathLike[str], attachment: bytes = b"", *, stream: int | None = None
    ) -> None:
        """Collective. Writes this rank's state and `attachment` to a file, then removes older checkpoints."""
        with self._life.use_transport(), self._life.handle.use():
            with self._failing_together():
                path = c_string("the directory", os.fsencode(directory))
                extra = np.frombuffer(attachment, np.uint8)
                handle = self._reader.streams.without_arrays(stream)
            self._call_locked("sharer_save", path, extra.ctypes.data, extra.size, handle)

    def load(self, directory: str | os.PathLike[str], *, stream: int | None = None) -> Resumed | None:
        """Collective. Resumes from the newest complete checkpoint, or returns None if there is none."""
        found = _abi.Resumed()
        with self._life.use_transport(), self._life.handle.use():
            with self._failing_together():
                path = c_string("the directory", os.fsencode(directory))
                handle = self._reader.streams.without_arrays(stream)
            self._call_locked("sharer_load", path, byref(found), handle)
            self._follow_budget()
        return _records.resumed(found) if found.ranks else None

    def regroup(self, transport: Transport, *, afresh: bool = False, stream: int | None = None) -> Regrouped:
        """Collective over `transport`, between steps. Moves to its ranks, and keeps this rank's residuals.

        A step that failed stays undone, unless some rank has kept its results. A newcomer first makes its
        Sharer on a transport of one rank. With `afresh`, this rank joins as a newcomer too.
        """
        if not isinstance(transport, Transport):
            raise TypeError(f"regroup needs a Transport, not a {type(transport).__name__}")
        found, life = _abi.Regrouped(), self._life
        handle = self._reader.streams.without_arrays(stream)
        old = life.transport  # It must outlive the use of its lock.
        use_new = contextlib.nullcontext() if transport is old else transport._use(life.started)
        with life.use_transport(), use_new, life.handle.use():
            life.next_transport = transport
            pointers = life.handle.pointer, transport._handle.pointer
            transport._call("sharer_regroup", *pointers, bool(afresh), byref(found), handle)
            life.transport, self.rank, self.ranks = transport, transport.rank, transport.ranks
            life.shards = None
            self._follow_budget()
        return _records.regrouped(found)

    def residual(self, name: str, *, stream: int | None = None) -> NDArray[np.float32]:
        """A copy of this rank's residual for a tensor. Waits for the stream."""
        return self._read(_abi.RESIDUAL, name, stream)

    def copy_residuals(self, targets: Iterable[object], *, stream: int | None = None) -> None:
        """Waits for the stream, and queues a copy of each tensor's residual into a float32 array.

        The stream must follow the last step, and the next step must follow the stream.
        """
        arrays, reader = listed(targets, "targets"), self._reader
        layout = Views("target", self._tensors.names, written=True, dtypes=["float32"])
        with self._life.use_transport(), self._life.handle.use():
            reader.begin(stream)
            views = layout.pack(arrays, reader)
            self._call_locked("sharer_copy_residuals", views, len(arrays), reader.streams.chosen())
            reader.end()

    def dropped(self, name: str, *, stream: int | None = None) -> NDArray[np.float32]:
        """A copy of the sum of what this rank dropped. It needs track_dropped."""
        return self._read(_abi.DROPPED, name, stream)

    def _read(self, account: int, name: str, stream: int | None) -> NDArray[np.float32]:
        handle = self._reader.streams.without_arrays(stream)
        with self._life.use_transport():
            return self._tensors.read("sharer_read", self._life.handle, account, name, handle)

    def usual_factors(self, *, stream: int | None = None) -> NDArray[np.float32]:
        """For each tensor, the factor of `applied` at which its residual counts, or 0 if none is known."""
        factors = np.empty(len(self.tensors), np.float32)
        handle = self._reader.streams.without_arrays(stream)
        self._call("sharer_get_usual_factors", factors.ctypes.data, factors.size, handle)
        return factors

    def route(self) -> Route:
        found = _abi.Route()
        with self._life.handle.use():
            call("sharer_get_route", self._life.handle.pointer, byref(found))
            return _records.route(found)

    def budget(self) -> Budget:
        """Local, and without a wait."""
        found, each = _abi.Budget(), (ctypes.c_double * len(self.tensors))()
        with self._life.handle.use():
            call("sharer_get_budget", self._life.handle.pointer, byref(found), each, len(each))
            return _records.budget(found, dict(zip(self._tensors.names, each, strict=True)))

    def shard(self, name: str, rank: int) -> slice:
        """The elements of a flat tensor whose mean `rank` gets: all, except with "reduce-scatter"."""
        first, elements = ctypes.c_int64(), ctypes.c_int64()
        index, rank, handle = self._tensors.index(name), integer("rank", rank), self._life.handle
        with handle.use():
            call("sharer_get_shard", handle.pointer, index, rank, byref(first), byref(elements))
        return slice(first.value, first.value + elements.value)

    def stats(self, *, stream: int | None = None) -> SharerStats:
        """Waits for the stream."""
        totals, codec = _abi.SharerStats(), _abi.CodecStats()
        self._call(
            "sharer_get_stats", byref(totals), byref(codec), self._reader.streams.without_arrays(stream)
        )
        return _records.sharer_stats(totals, codec)

    def health(self, *, stream: int | None = None) -> Health:
        """Local. Waits for the stream, which the steps never do. It needs a shaped route."""
        total, each = _abi.Health(), (_abi.Health * len(self.tensors))()
        handle = self._reader.streams.without_arrays(stream)
        self._call("sharer_get_health", byref(total), each, len(each), handle)
        tensors = dict(zip(self._tensors.names, map(_records.tensor_health, each), strict=True))
        return Health(_records.tensor_health(total), tensors)

    def close(self) -> None:
        """Frees the residuals now. In mid-step it waits until the started buckets finish or fail."""
        if (transport := self._life.transport) is not None:
            transport._refuse_callback()
        self._life.end()
        self._reader = Reader(self.device)  # The old one may hold arrays.

    def __reduce__(self) -> str:
        return self._life.handle.__reduce__()

    def __enter__(self) -> "Sharer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:  # The peers may never come, and the exception should not wait for them.
            self._life.end_without_waiting()

    def __del__(self) -> None:
        if hasattr(self, "_life"):
            self._life.end_without_waiting()
