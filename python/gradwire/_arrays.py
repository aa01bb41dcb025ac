"""Finding the memory of other libraries' arrays, and the stream to use it on. Nothing here copies."""

import contextlib
import ctypes
import functools
import math
import operator
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _abi, _dlpack
from ._library import Error, call, device_of
from ._streams import LEGACY, Streams

_CODES = {name: code for code, name in enumerate(_abi.DTYPES)}

_Memory = tuple[int, int, str]  # The fields of a Span.


class Span(NamedTuple):
    """Raw memory on the device of whatever it is given to. The caller keeps it alive."""

    address: int
    elements: int
    dtype: str = "float32"  # Or "float16", "bfloat16" or "uint8".

    def numpy(self) -> NDArray[Any]:
        """An array on the same memory, which must be the host's. NumPy has no bfloat16."""
        dtype = np.dtype(self.dtype)
        memory = (ctypes.c_uint8 * (self.elements * dtype.itemsize)).from_address(self.address)
        return np.frombuffer(memoryview(memory), dtype) if self.elements else np.empty(0, dtype)


class _RefusedError(Exception):
    """Its text follows the name of the array."""


@functools.cache
def _type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _require_layout(contiguous: bool, writable: bool) -> None:
    if not contiguous:
        raise _RefusedError("is not contiguous in row-major order, and gradwire makes no copy")
    if not writable:
        raise _RefusedError("is read-only, but would be written")


def _require_one_stream(agrees: bool) -> None:
    if not agrees:
        raise _RefusedError("is used on another stream than an earlier array: choose one with stream=")


def _stream_named_by(array: Any) -> int:
    return array.__cuda_array_interface__.get("stream") or 0


def _of_span(span: Span) -> _Memory:
    """ctypes would cut off upper bits, and take the address of a string."""
    with contextlib.suppress(TypeError):
        address, elements = operator.index(span.address), operator.index(span.elements)
        if 0 <= address < 1 << 64 and 0 <= elements < 1 << 63:
            return address, elements, span.dtype
    raise _RefusedError(f"has a bad address or length: {span.address!r:.40} and {span.elements!r:.40}")


def _torch_stream(device: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


class Reader:
    """Reads the arrays of one Codec's or Sharer's calls. Each call lies between `begin` and `end`."""

    def __init__(self, device: str) -> None:
        self.device, self.c_device = device_of(device)
        self.streams = Streams(self.c_device)
        self.capsules: list[object] = []  # They keep exported memory alive.
        self._on_gpu = self.device != "cpu"
        self._torch_stream = functools.partial(_torch_stream, self.c_device.index)
        self._saw_torch = False
        self._torch_device: object = None

    def begin(self, stream: int | None) -> None:
        self.streams.begin(stream)
        self._saw_torch = False
        self.capsules = []

    def end(self) -> None:
        """An export keeps its owner from resizing or donating the array. A GPU may still be reading it."""
        self.streams.hold_producers()
        if not self._on_gpu:
            self.capsules = []

    def allocate(self, elements: int, dtype: str, like: object) -> Any:
        """A flat array of the library that `like` comes from, or of NumPy on the CPU. It is aligned to 16."""
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch is not None and isinstance(like, torch.Tensor):
            tensor = torch.empty(elements, dtype=getattr(torch, dtype), device=self.device)
            if self._on_gpu and self.streams.given:  # The memory's last owner may have work left there.
                self.streams.wait_for(self._torch_stream())
            return tensor
        if not self._on_gpu:
            size = elements * np.dtype(dtype).itemsize
            memory = np.empty(size + 15, np.uint8)
            return memory[-memory.ctypes.data % 16 :][:size].view(dtype)
        if cupy is not None and isinstance(like, cupy.ndarray):
            with cupy.cuda.Device(self.c_device.index):
                return cupy.empty(elements, dtype)
        raise Error(f"on {self.device}, gradwire allocates only for PyTorch and CuPy inputs: pass an output")

    def span(self, array: object, name: str, dtypes: Sequence[str], *, written: bool) -> _Memory:
        try:
            memory = self._memory(array, written)
        except _RefusedError as why:
            raise Error(f"{name} {why}") from why.__cause__
        if memory[2] not in dtypes:
            raise Error(f"{name} must be {' or '.join(dtypes)}, not {memory[2]}")
        return memory

    def _device_at(self, address: int) -> str:
        found = _abi.Device()
        call("device_of", self.c_device, address, ctypes.byref(found))
        return f"cuda:{found.index}" if found.kind == _abi.CUDA else "cpu"

    def _require_device(self, device: str) -> None:
        if device != self.device:
            raise _RefusedError(f"is on {device}, not on {self.device}")

    def _memory(self, array: Any, written: bool) -> _Memory:
        if isinstance(array, Span):
            return _of_span(array)
        if isinstance(array, np.ndarray):
            return self._of_numpy(array, written)
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(array, torch.Tensor):
            return self._of_torch(array, written, torch)
        if type(array).__module__.partition(".")[0] in ("jax", "jaxlib"):
            if written:
                raise _RefusedError("is a JAX array, which is immutable, but would be written")
            return self._of_dlpack(array, written)
        interface = None
        # CuPy raises for a type that the interface cannot name.
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            interface = array.__cuda_array_interface__
        if interface is not None:
            return self._of_cuda_interface(array, interface, written)
        if hasattr(array, "__dlpack__"):
            return self._of_dlpack(array, written)
        try:
            exported = np.asarray(memoryview(array))
        except (TypeError, ValueError, BufferError):
            raise _RefusedError(f"is a {type(array).__name__}, not an array") from None
        self.capsules.append(exported)
        return self._of_numpy(exported, written)

    def _of_numpy(self, array: NDArray[Any], written: bool) -> _Memory:
        self._require_device("cpu")
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise _RefusedError("has a mask")
        flags = array.flags
        _require_layout(flags.c_contiguous, flags.writeable or not written)
        # The first way is faster, but takes only writable arrays of a type that the buffer protocol knows.
        try:
            address = ctypes.addressof(ctypes.c_char.from_buffer(array.data))
        except (TypeError, ValueError):
            address = array.ctypes.data
        return address, array.size, _type_name(array.dtype)

    def _of_torch(self, tensor: Any, written: bool, torch: Any) -> _Memory:
        if tensor.device != self._torch_device:
            self._require_device(str(tensor.device))
            self._torch_device = tensor.device
        if tensor.layout is not torch.strided or tensor.is_neg():
            raise _RefusedError("is sparse or lazily negated, and gradwire makes no copy")
        _require_layout(tensor.is_contiguous(), True)
        if written and tensor.requires_grad and torch.is_grad_enabled():
            raise _RefusedError("requires grad, but would be written: detach it, or use torch.no_grad()")
        # As in PyTorch, whoever names a stream answers for its order.
        if self._on_gpu and not self._saw_torch and not self.streams.given:
            self._saw_torch = True
            _require_one_stream(self.streams.follow(self._torch_stream(), self._torch_stream))
        address, elements = tensor.data_ptr(), tensor.numel()
        if elements and not address:
            raise _RefusedError(f"is a {type(tensor).__name__} without memory of its own")
        return address, elements, _type_name(tensor.dtype)

    def _of_cuda_interface(self, array: Any, interface: dict[str, Any], written: bool) -> _Memory:
        if hasattr(array, "__dlpack_device__"):
            self._require_device(_dlpack.device_of(array, self.device))
        elif not self._on_gpu:
            self._require_device("a GPU")
        elif 0 not in interface["shape"]:  # The interface names no device, and an empty array lies nowhere.
            self._require_device(self._device_at(interface["data"][0]))
        if interface.get("mask") is not None:
            raise _RefusedError("has a mask")
        if interface.get("stream") is not None:
            # Holding the array keeps its stream alive. CuPy's arrays name whichever stream is current.
            source = functools.partial(_stream_named_by, array)
            _require_one_stream(self.streams.follow_producer(interface["stream"], source))
        if "V" in interface["typestr"] and hasattr(array, "__dlpack__"):  # Such as bfloat16.
            return self._of_dlpack(array, written)
        address, read_only = interface["data"]
        dtype, shape = np.dtype(interface["typestr"]), interface["shape"]
        contiguous = _dlpack.is_contiguous(shape, interface.get("strides"), dtype.itemsize)
        _require_layout(contiguous, not (read_only and written))
        return address, math.prod(shape), _type_name(dtype)

    def _of_dlpack(self, array: Any, written: bool) -> _Memory:
        try:
            self._require_device(_dlpack.device_of(array, self.device))
            export = _dlpack.export(array, (self.streams.current() or LEGACY) if self._on_gpu else None)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
            raise _RefusedError(f"cannot be shared through DLPack: {error}") from error
        _require_layout(export.contiguous, export.writable or not written)
        self.capsules.append(export.capsule)
        return export.address, export.elements, export.dtype


class Views:
    """Packs one array for each of some tensors as an array of gradwire_view."""

    def __init__(
        self, role: str, names: Sequence[str], *, written: bool, dtypes: Sequence[str] = _abi.DTYPES
    ) -> None:
        self._role, self._dtypes = role, dtypes
        self._labels = [f'the {role} of "{name}"' for name in names]
        self._written = written
        self._layout = struct.Struct(_abi.VIEW_FORMAT * len(names))
        self._spans: tuple[object, ...] | None = None
        self._packed = b""

    def pack(self, arrays: tuple[object, ...], reader: Reader) -> bytes:
        if len(arrays) != len(self._labels):
            raise Error(f"got {len(arrays)} {self._role}s for {len(self._labels)} tensors")
        # Only a Span is sure to mean the same memory as last time.
        if self._spans is not None and all(map(operator.is_, arrays, self._spans)):
            return self._packed
        fields: list[int] = []
        for array, label in zip(arrays, self._labels, strict=True):
            address, elements, dtype = reader.span(array, label, self._dtypes, written=self._written)
            fields += (address, elements, _CODES[dtype])
        self._packed = self._layout.pack(*fields)
        self._spans = arrays if all(isinstance(array, Span) for array in arrays) else None
        return self._packed


def listed(arrays: Any, role: str) -> tuple[object, ...]:
    """Iterating over a single array would give its rows, and for some libraries copies of them."""
    if isinstance(arrays, Span | Mapping | set | frozenset) or hasattr(arrays, "shape"):
        raise Error(f"the {role} must be a list with an array for each tensor, not a {type(arrays).__name__}")
    return tuple(arrays)
