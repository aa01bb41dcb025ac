"""Reading an array's DLPack capsule, as dlpack.h 1.x lays it out."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import (
    POINTER,
    Structure,
    c_char_p,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any, NamedTuple

_READ_ONLY, _COPIED = 1, 2
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("dimensions", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("offset", c_uint64),
    )


class _Versioned(Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since those of ctypes.pythonapi are shared with other packages.
_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    capsule: object  # Keeps the memory alive.
    address: int
    elements: int
    dtype: str
    contiguous: bool
    writable: bool  # Before version 1 a producer cannot say so.


def is_contiguous(shape: Sequence[int], strides: Sequence[int] | None, item: int) -> bool:
    if strides is None or 0 in shape:
        return True
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != item:
            return False
        item *= length
    return True


def device_of(array: Any, user: str) -> str:
    """Every GPU can address managed memory, whose index means nothing. So it lies on a `user` that is one."""
    kind, index = array.__dlpack_device__()
    if kind in (_CPU, _PINNED):
        return "cpu"
    if kind == _MANAGED:
        return "a GPU" if user == "cpu" else user
    return f"cuda:{index}" if kind == _CUDA else f"a device of DLPack type {int(kind)}"


def export(array: Any, stream: int | None) -> Export:
    """The producer makes `stream` wait for the array's contents."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    name = _name_of(capsule)
    pointer = _pointer_of(capsule, name)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(pointer)
        if managed.version[0] != 1:
            raise BufferError(f"it uses DLPack version {managed.version[0]}")
        if managed.flags & _COPIED:
            raise BufferError("its owner made a copy")
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY
    else:
        tensor, writable = _Tensor.from_address(pointer), False
    shape = tensor.shape[: tensor.dimensions]
    strides = tensor.strides[: tensor.dimensions] if tensor.strides else None
    lanes = "" if tensor.lanes == 1 else f"x{tensor.lanes}"
    return Export(
        capsule,
        (tensor.data or 0) + tensor.offset,
        math.prod(shape),
        f"{_KINDS.get(tensor.kind, 'unknown')}{tensor.bits}{lanes}",
        is_contiguous(shape, strides, 1),
        writable,
    )
