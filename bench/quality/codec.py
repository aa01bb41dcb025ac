"""gradwire's codec on float32 PyTorch tensors, through the C interface in include/gradwire/gradwire.h."""

import ctypes
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p, sizeof
from pathlib import Path

import torch
from torch import Tensor

FLOAT32 = 0
DEVICE_KINDS = {"cpu": 0, "cuda": 1}


class Device(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("index", c_int32))


class TensorSpec(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("elements", c_int64), ("dtype", c_int32))


class View(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("elements", c_int64), ("dtype", c_int32))


class Options(ctypes.Structure):
    _fields_ = (("size", c_uint64), ("bits", c_double), ("no_guard", c_int32), ("threads", c_int32))


class Stats(ctypes.Structure):
    _fields_ = (
        ("size", c_uint64),
        ("steps", c_int64),
        ("skipped_steps", c_int64),
        ("deferred_tiles", c_int64),
        ("guard_clips", c_int64),
        ("density", c_double),
        ("slot_fill", c_double),
        ("dropped_norm", c_double),
        ("residual_norm", c_double),
    )


class GradwireError(RuntimeError):
    pass


def load_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path.resolve()))
    library.gradwire_last_error.restype = c_char_p
    library.gradwire_codec_destroy.argtypes = [c_void_p]
    library.gradwire_codec_destroy.restype = None
    signatures: dict[str, list[type]] = {
        "create": [Device, POINTER(TensorSpec), c_int64, POINTER(Options), POINTER(c_void_p)],
        "message_bytes": [c_void_p, POINTER(c_int64)],
        "encode": [c_void_p, POINTER(View), c_int64, c_void_p, c_int64, c_void_p],
        "decode": [c_void_p, c_void_p, c_int64, POINTER(View), c_int64, c_float, c_void_p],
        "get_stats": [c_void_p, POINTER(Stats), c_void_p],
    }
    for name, arguments in signatures.items():
        getattr(library, f"gradwire_codec_{name}").argtypes = arguments
    return library


class Codec:
    """One worker's codec, on PyTorch's current stream.

    Close it by hand: a finalizer could free GPU memory in the middle of a graph's capture, and break it.
    """

    def __init__(self, library: ctypes.CDLL, tensors: dict[str, Tensor], bits: float, guard: bool) -> None:
        self._library = library
        self._device = next(iter(tensors.values())).device
        self._handle = c_void_p()
        specs = [TensorSpec(name.encode(), tensor.numel(), FLOAT32) for name, tensor in tensors.items()]
        device = Device(DEVICE_KINDS[self._device.type], self._device.index or 0)
        options = Options(sizeof(Options), bits, not guard)
        self._call("create", device, (TensorSpec * len(specs))(*specs), len(specs), options, self._handle)
        size = c_int64()
        self._call("message_bytes", self._handle, size)
        self.message_bytes = size.value

    def close(self) -> None:
        self._library.gradwire_codec_destroy(self._handle)
        self._handle = c_void_p()

    def encode(self, gradients: Iterable[Tensor], message: Tensor) -> None:
        views = self._views(gradients)
        data = self._address(message, torch.uint8)
        self._call("encode", self._handle, views, len(views), data, message.numel(), self._stream())

    def decode(self, messages: Tensor, results: Iterable[Tensor], scale: float) -> None:
        views = self._views(results)
        data = self._address(messages, torch.uint8)
        self._call("decode", self._handle, data, messages.numel(), views, len(views), scale, self._stream())

    def stats(self) -> Stats:
        stats = Stats(sizeof(Stats))
        self._call("get_stats", self._handle, stats, self._stream())
        return stats

    def _call(self, name: str, *arguments: object) -> None:
        if getattr(self._library, f"gradwire_codec_{name}")(*arguments) != 0:
            raise GradwireError(self._library.gradwire_last_error().decode(errors="replace"))

    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self._device).cuda_stream) if self._device.type == "cuda" else 0

    def _address(self, tensor: Tensor, dtype: torch.dtype) -> int:
        if tensor.dtype != dtype or tensor.device != self._device or not tensor.is_contiguous():
            raise ValueError(f"expected a contiguous {dtype} tensor on {self._device}")
        return int(tensor.data_ptr())

    def _views(self, tensors: Iterable[Tensor]) -> ctypes.Array[View]:
        views = [View(self._address(tensor, torch.float32), tensor.numel(), FLOAT32) for tensor in tensors]
        return (View * len(views))(*views)
