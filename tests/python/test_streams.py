"""Which stream a call on a GPU gets, and what it waits for. A log stands in for the native calls."""

import sys
import types
import weakref

import numpy as np
import pytest

from gradwire import Codec, Error, Span, TensorSpec
from gradwire._library import native

VALUES = np.zeros(8, np.float32)
SPAN, MESSAGE = Span(VALUES.ctypes.data, 8), Span(16, 64, "uint8")


@pytest.fixture
def log(monkeypatch):
    entries = []
    for name, function in {
        "codec_create": lambda *arguments: setattr(arguments[-1]._obj, "value", 1),
        "codec_get_message_bytes": lambda *arguments: None,
        "codec_destroy": lambda *arguments: None,
        "codec_encode": lambda *arguments: entries.append(("encode on", arguments[-1])),
        "codec_get_stats": lambda *arguments: entries.append(("stats on", arguments[-1])),
        "stream_wait": lambda _device, stream, other: entries.append((stream, "waits for", other)),
    }.items():
        monkeypatch.setitem(native(), name, function)
    return entries


@pytest.fixture
def codec(log):
    with Codec([TensorSpec("w", 8)], "cuda:0") as made:
        yield made


class Exported:
    def __init__(self, log):
        self.log = log

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.log.append(("ready on", stream))
        return VALUES.__dlpack__()


class Named(Exported):
    """Like CuPy's arrays, it names whichever stream is current."""

    def __init__(self, log, stream, typestr="<f4"):
        super().__init__(log)
        self.stream, self.typestr = stream, typestr

    @property
    def __cuda_array_interface__(self):
        return {"shape": (8,), "typestr": self.typestr, "data": (16, False), "stream": self.stream}


def test_a_given_stream_waits_for_those_of_the_arrays_and_is_kept(codec, log):
    codec.encode([Named(log, 50)], Named(log, 1, "|u1"), stream=70)
    codec.encode([Exported(log)], MESSAGE)
    assert log[:3] == [(70, "waits for", 50), (70, "waits for", 1), ("encode on", 70)]
    assert log[3:] == [("ready on", 70), ("encode on", 70)]


def test_the_stream_that_an_output_names_wins_over_that_of_the_last_call(codec, log):
    codec.encode([Exported(log)], Named(log, 50, "|u1"))
    assert log == [("ready on", 1), (50, "waits for", 0), ("encode on", 50)]


def test_an_array_whose_type_needs_dlpack_keeps_its_stream(codec, log):
    codec.encode([Named(log, 50, "<V2")], MESSAGE)
    assert log == [("ready on", 50), ("encode on", 50)]


def test_arrays_on_different_streams_need_a_choice(codec, log):
    with pytest.raises(Error, match="the message is used on another stream"):
        codec.encode([Named(log, 50)], Named(log, 60, "|u1"))
    codec.stats()
    assert log == [("stats on", 0)]


def test_a_later_call_does_not_use_a_stream_that_may_be_gone(codec, log):
    array = Named(log, 50)
    codec.encode([array], MESSAGE)
    array.stream, alive = 1, weakref.ref(array)
    del array
    codec.stats()
    codec.encode([SPAN], MESSAGE)
    assert log == [("encode on", 50), ("stats on", 1), ("encode on", 1)]
    codec.close()
    assert alive() is None


def test_a_given_stream_waits_before_it_writes_memory_that_pytorch_recycled(codec, log, monkeypatch):
    class Tensor:
        device, layout, dtype, requires_grad = "cuda:0", None, "float32", False
        is_neg, is_contiguous = staticmethod(lambda: False), staticmethod(lambda: True)
        data_ptr = numel = staticmethod(lambda: 8)

    torch = types.SimpleNamespace(Tensor=Tensor, strided=None, uint8=None, empty=lambda *_, **__: MESSAGE)
    torch.cuda = types.SimpleNamespace(current_stream=lambda _device: types.SimpleNamespace(cuda_stream=50))
    monkeypatch.setitem(sys.modules, "torch", torch)
    codec.encode([Tensor()], MESSAGE, stream=70)
    codec.encode([Tensor()], stream=70)
    codec.encode([Tensor()])
    assert log == [("encode on", 70), (70, "waits for", 50), ("encode on", 70), ("encode on", 50)]
