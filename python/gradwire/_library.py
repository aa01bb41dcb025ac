"""Loading libgradwire.so, its errors, and the checks that C's types cannot make."""

import ctypes
import enum
import functools
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import _abi


class ErrorCode(enum.IntEnum):
    INVALID_ARGUMENT = 1  # The call was refused, and changed nothing.
    UNAVAILABLE = 2
    OUT_OF_MEMORY = 3
    DEVICE = 4
    TRANSPORT = 5
    TIMEOUT = 6
    MISMATCH = 7
    BAD_MESSAGE = 8
    IO = 9
    INTERNAL = 100


class Error(RuntimeError):
    """What gradwire raises. The text names the cause."""

    def __init__(self, text: str, code: ErrorCode = ErrorCode.INVALID_ARGUMENT) -> None:
        super().__init__(text)
        self.code = code


@functools.cache
def native() -> dict[str, Callable[..., Any]]:
    """The C functions, by their names without the prefix. Calls release the GIL."""
    path = os.environ.get("GRADWIRE_LIBRARY") or Path(__file__).with_name("libgradwire.so")
    try:
        library = ctypes.CDLL(str(path))
        functions = {name: getattr(library, f"gradwire_{name}") for name in _abi.FUNCTIONS}
    except (OSError, AttributeError) as error:
        raise Error(
            f"cannot load gradwire's library: {error}. Install the package, or set GRADWIRE_LIBRARY to a "
            "libgradwire.so of the same version",
            ErrorCode.UNAVAILABLE,
        ) from error
    for name, function in functions.items():
        function.restype, *function.argtypes = _abi.FUNCTIONS[name]
    return functions


def version() -> str:
    """The version of the native library."""
    return str(native()["version"]().decode())


def call(name: str, *arguments: object) -> None:
    if status := native()[name](*arguments):
        raise Error(native()["last_error"]().decode(errors="replace"), ErrorCode(status))


class Handle:
    """Owns a C object. It refuses calls that overlap or come after close, which C could not survive."""

    def __init__(self, kind: str) -> None:
        self.pointer = ctypes.c_void_p()
        self.lock = threading.Lock()
        self._kind = kind
        self._process = os.getpid()

    def use(self) -> "threading.Lock":
        """The lock to hold while `pointer` is in use. An __enter__ written in Python could be interrupted.

        If two threads get past these checks, they take turns, and C refuses a pointer that has become null.
        """
        if self.is_inherited():
            raise Error(f"the {self._kind} belongs to the process that this one was forked from")
        if self.lock.locked():
            raise Error(f"the {self._kind} is in use by another call")
        if not self.pointer:
            raise Error(f"the {self._kind} is closed")
        return self.lock

    def close(self) -> None:
        if self.pointer and not self.is_inherited():
            with self.use():
                pointer, self.pointer = self.pointer, ctypes.c_void_p()
                native()[f"{self._kind}_destroy"](pointer)

    def is_inherited(self) -> bool:
        """A forked child has neither the object's threads nor its GPU context."""
        return self._process != os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Freeing GPU memory waits for the GPU, which may be waiting for a peer that has gone.
        if not is_finalizing():
            self.close()

    def __reduce__(self) -> str:
        raise TypeError(f"a gradwire {self._kind} cannot be copied or pickled")


def device_of(name: object) -> tuple[str, _abi.Device]:
    """The usual spelling of a device, and its C form."""
    text = str(name)
    if text == "cpu":
        return text, _abi.Device(_abi.CPU, 0)
    if match := re.fullmatch(r"cuda:([0-9]{1,6})", text):
        return f"cuda:{int(match[1])}", _abi.Device(_abi.CUDA, int(match[1]))
    raise Error(f'the device must be "cpu" or "cuda:N", not {text!r}')


def choice(name: str, value: str, choices: Sequence[str]) -> int:
    if value not in choices:
        raise Error(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return choices.index(value)


def integer(name: str, value: int, bits: int = 32) -> int:
    """ctypes would cut off the upper bits without a word."""
    number = operator.index(value)
    if not -(1 << (bits - 1)) <= number < 1 << (bits - 1):
        raise Error(f"{name} is out of range: {number}")
    return number


def nonzero(name: str, value: float) -> float:
    """C would take zero for the default."""
    if value == 0:
        raise Error(f"{name} must be above 0")
    return value


def c_string(name: str, text: bytes) -> bytes:
    if b"\0" in text:
        raise Error(f"{name} holds a null character: {text!r}")
    return text
