"""Which stream a call on a GPU gets, and what it waits for. A log stands in for the native calls."""

import sys
import types
import weakref

import numpy as np
import pytest
from thread_ranks import CudaArray

from gradwire import Codec, Error, Sharer, Span, TensorSpec, Transport
from gradwire._library import native

VALUES = np.zeros(8, np.float32)
SPAN, MESSAGE = Span(VALUES.ctypes.data, 8), Span(16, 64, "uint8")


def create(*arguments):
    arguments[-1]._obj.value = 1


def device_of(_user, address, found):
    """The addresses 16, 32 and so on lie on the GPUs 0, 1 and so on, and the address 8 on the host."""
    found._obj.kind, found._obj.index = (0, 0) if address == 8 else (1, address // 16 - 1)


@pytest.fixture
def log(monkeypatch):
    entries = []
    for name, function in {
        "codec_create": create,
        "sharer_create": create,
        "bucket_create": create,
        "sharer_destroy": lambda *arguments: None,
        "bucket_destroy": lambda *arguments: None,
        "transport_destroy": lambda *arguments: None,
        "sharer_get_budget": lambda *arguments: None,
        "sharer_average": lambda *arguments: entries.append(("average on", arguments[-1])),
        "sharer_start": lambda *arguments: entries.append(("start on", arguments[-1])),
        "sharer_wait": lambda *arguments: entries.append(("wait on", arguments[-1])),
        "device_of": device_of,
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


@pytest.fixture
def sharer(log):
    transport = Transport(0, 1, "cuda:0")
    transport._handle.pointer.value = 1
    with Sharer(transport, [TensorSpec("a", 8), TensorSpec("b", 8)]) as made:
        yield made
    transport._handle.close()


class Exported:
    device = 2, 0

    def __init__(self, log):
        self.log = log

    def __dlpack_device__(self):
        return self.device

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


def test_a_given_stream_and_those_of_the_arrays_wait_for_each_other_and_it_is_kept(codec, log):
    codec.encode([Named(log, 50)], Named(log, 1, "|u1"), stream=70)
    codec.encode([Exported(log)], MESSAGE)
    assert log[:3] == [(70, "waits for", 50), (70, "waits for", 1), ("encode on", 70)]
    assert log[3:5] == [(50, "waits for", 70), (1, "waits for", 70)]
    assert log[5:] == [("ready on", 70), ("encode on", 70)]


def test_arrays_on_one_stream_cost_one_wait_each_way(sharer, log):
    sharer.average([Named(log, 50), Named(log, 50)], stream=70)
    assert log == [(70, "waits for", 50), ("average on", 70), (50, "waits for", 70)]


def test_the_streams_of_started_arrays_wait_for_the_end_of_the_step(sharer, log):
    for name, stream in (("a", 50), ("b", 60)):
        bucket = sharer.bucket([name])
        sharer.start(bucket, [Named(log, stream)])
        bucket._handle.close()
    sharer.wait(stream=70)
    assert log[:3] == [("start on", 50), ("start on", 60), ("wait on", 70)]
    assert log[3:] == [(50, "waits for", 70), (60, "waits for", 70)]
    sharer.wait(stream=70)
    assert log[5:] == [("wait on", 70)]


@pytest.mark.parametrize(("address", "place"), [(16, "cuda:0"), (48, "cuda:2"), (8, "cpu")])
def test_an_array_that_names_no_device_is_found_by_its_address(log, address, place):
    def at(address):
        return CudaArray({"shape": (8,), "typestr": "<f4", "data": (address, False)})

    with Codec([TensorSpec("w", 8)], "cuda:3") as codec:
        with pytest.raises(Error, match=f'gradient of "w" is on {place}, not on cuda:3'):
            codec.encode([at(address)], MESSAGE)
        codec.encode([at(64)], MESSAGE)
    assert log == [("encode on", 0)]


@pytest.mark.parametrize("named", [False, True])
def test_managed_memory_serves_on_any_gpu_but_not_on_the_cpu(log, named):
    array = Named(log, None) if named else Exported(log)
    with Codec([TensorSpec("w", 8)], "cuda:3") as codec:
        with pytest.raises(Error, match="is on cuda:0, not on cuda:3"):
            codec.encode([array], MESSAGE)
        array.device = 13, 0
        codec.encode([array], MESSAGE)
    assert log[-1] == ("encode on", 0)
    with Codec([TensorSpec("w", 8)]) as codec, pytest.raises(Error, match="is on a GPU, not on cpu"):
        codec.encode([array], MESSAGE)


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
