"""Arrays of each library are used where they lie, or refused by name."""

import array

import numpy as np
import pytest
from thread_ranks import CudaArray, torch_with_gpu

from gradwire import Codec, Error, ErrorCode, Span, TensorSpec

# Whole numbers that bfloat16 holds, which a step of 1 delivers exactly.
VALUES = np.random.default_rng(0).integers(-50, 50, (40, 100)).astype(np.float32)


def exact_codec(dtype="float32", device="cpu"):
    return Codec([TensorSpec("w", VALUES.size, dtype)], device, bits=32, step_size=1)


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDlpack:
    def __init__(self, inner):
        self.__dlpack__ = lambda stream: inner.__dlpack__(stream=stream)
        self.__dlpack_device__ = inner.__dlpack_device__


def read_only(values):
    view = values.view()
    view.flags.writeable = False
    return view


needs_dlpack_1 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy is older than 2.1"
)


@pytest.mark.parametrize(
    "wrap",
    [
        np.asarray,
        memoryview,
        lambda values: Span(values.ctypes.data, values.size),
        lambda values: values.reshape(1, -1).T,
        pytest.param(OnlyDlpack, marks=needs_dlpack_1),
    ],
)
def test_host_memory_is_read_and_written_in_place(wrap):
    codec, result = exact_codec(), np.zeros_like(VALUES)
    codec.decode(codec.encode([wrap(VALUES)]), [wrap(result)])
    np.testing.assert_array_equal(result, VALUES)


@pytest.mark.parametrize(
    "wrap",
    [
        read_only,
        lambda values: memoryview(values).toreadonly(),
        OldDlpack,
        pytest.param(lambda values: OnlyDlpack(read_only(values)), marks=needs_dlpack_1),
    ],
)
def test_memory_that_is_not_known_to_be_writable_is_only_read(wrap):
    codec, result = exact_codec(), np.zeros_like(VALUES)
    message = codec.encode([wrap(VALUES)])
    np.testing.assert_array_equal(codec.decode(message)[0], VALUES.ravel())
    with pytest.raises(Error, match='result of "w" is read-only'):
        codec.decode(message, [wrap(result)])
    assert not result.any()


@pytest.mark.parametrize(
    ("gradient", "cause"),
    [
        (VALUES.T, "not contiguous"),
        (memoryview(VALUES.T), "not contiguous"),
        (OnlyDlpack(VALUES.T), "not contiguous"),
        (VALUES.ravel()[::-1], "not contiguous"),
        (VALUES.astype(float), "not float64"),
        (OnlyDlpack(VALUES.astype(np.int32)), "not int32"),
        (VALUES.astype(">f4"), "not >f4"),
        (VALUES.astype(np.float16), "float16"),
        (array.array("f", [1, 2, 3]), r"\b3\b"),
        (np.zeros(VALUES.nbytes + 1, np.uint8)[1:].view(np.float32), "align"),
        (np.ma.masked_less(VALUES, 0), "has a mask"),
        (VALUES.tolist(), "is a list, not an array"),
        (None, "is a NoneType, not an array"),
        (CudaArray({}), "is on a GPU, not on cpu"),
    ],
)
def test_what_would_need_a_copy_is_refused_by_name(gradient, cause):
    codec = exact_codec()
    with pytest.raises(Error, match=cause) as raised:
        codec.encode([gradient])
    assert '"w"' in str(raised.value)
    assert codec.stats().steps == 0


@pytest.mark.parametrize(
    ("gradients", "cause"),
    [
        (VALUES.reshape(1, -1), "must be a list"),
        ({Span(VALUES.ctypes.data, VALUES.size)}, "must be a list"),
        ([], "0 gradients for 1"),
        ([Span(-1, VALUES.size)], "bad address"),
        ([Span(0, VALUES.size)], "null"),
    ],
)
def test_a_bad_list_is_refused(gradients, cause):
    with pytest.raises(Error, match=cause):
        exact_codec().encode(gradients)


def test_numbers_that_c_would_cut_are_refused():
    codec = exact_codec()
    message = codec.encode([VALUES])
    address, size = message.ctypes.data, message.size
    for fields in [(address + 2**64, size), (address, size + 2**64), (bytes(size), size)]:
        with pytest.raises(Error, match="message has a bad address or length"):
            codec.encode([VALUES], Span(*fields, "uint8"))
    for stream in (-1, 2**64):
        with pytest.raises(Error, match="stream is out of range"):
            codec.encode([VALUES], stream=stream)
        with pytest.raises(Error, match="stream is out of range"):
            codec.stats(stream=stream)
    (result,) = codec.decode(Span(np.uint64(address), np.int64(size), "uint8"))
    np.testing.assert_array_equal(result, VALUES.ravel())


def test_host_memory_is_let_go_after_the_call():
    codec, values = exact_codec(), array.array("f", VALUES.ravel())
    codec.encode([values])
    values.pop()  # It would raise while the memory is exported.
    assert len(values) == VALUES.size - 1


def test_a_list_that_changes_between_calls_is_read_again():
    codec, sources = exact_codec(), [VALUES, -VALUES]
    spans = [Span(source.ctypes.data, source.size) for source in sources]
    given = [None]
    for index in (0, 0, 1, 0):
        given[0] = spans[index]
        np.testing.assert_array_equal(codec.decode(codec.encode(given))[0], sources[index].ravel())


@pytest.fixture(params=["cpu", "cuda:0"])
def torch_on(request):
    return (pytest.importorskip("torch") if request.param == "cpu" else torch_with_gpu()), request.param


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_pytorch_tensors_are_used_in_place(torch_on, dtype):
    torch, device = torch_on
    values = torch.tensor(VALUES, dtype=getattr(torch, dtype), device=device)
    codec, results = exact_codec(dtype, device), values.new_zeros(2, *values.shape)
    message = codec.encode([values])
    codec.decode(message, [results[1]])
    assert torch.equal(results[1], values)
    assert not results[0].any()
    assert torch.equal(codec.decode(codec.encode([OnlyDlpack(values)], message))[0], values.float().ravel())


def test_pytorch_tensors_that_cannot_be_used_are_refused(torch_on):
    torch, device = torch_on
    values, codec = torch.tensor(VALUES, device=device), exact_codec(device=device)
    message = codec.encode([values])
    for result, cause in [
        (values.T, "not contiguous"),
        (values.to_sparse(), "sparse"),
        (values._neg_view(), "negated"),
        (values.double(), "not float64"),
        (values.to("meta"), f"is on meta, not on {device}"),
        (torch.nn.Parameter(values), "requires grad"),
    ]:
        with pytest.raises(Error, match=cause):
            codec.decode(message, [result])
    parameter = torch.nn.Parameter(torch.zeros_like(values))
    with torch.no_grad():
        codec.decode(message, [parameter])
    assert torch.equal(parameter, values)


@pytest.mark.parametrize("protocol", ["torch", "interface", "dlpack"])
def test_cuda_work_follows_the_stream_of_its_arrays(protocol):
    torch = torch_with_gpu()
    codec, producer, consumer = exact_codec(device="cuda:0"), torch.cuda.Stream(), torch.cuda.Stream()
    wanted = torch.tensor(VALUES, device="cuda")
    values, result = torch.zeros_like(wanted), torch.zeros_like(wanted)
    message = codec.encode([values])
    codec.decode(message, [result])  # Loading a kernel may wait for the whole device.
    torch.cuda.synchronize()
    interface = {**values.__cuda_array_interface__, "version": 3, "stream": producer.cuda_stream}
    given = {"torch": values, "interface": CudaArray(interface), "dlpack": OnlyDlpack(values)}[protocol]
    stream = None if protocol == "torch" else consumer.cuda_stream
    with torch.cuda.stream(producer):
        torch.cuda._sleep(200_000_000)
        values.copy_(wanted)
        codec.encode([given], message, stream=stream)
        codec.decode(message, [result], stream=stream)
    torch.cuda.synchronize()
    assert torch.equal(result, wanted)
    with pytest.raises(Error, match="is on cpu, not on cuda:0"):
        codec.encode([VALUES])


def test_cuda_arrays_can_be_read_on_their_own_stream_after_a_call_on_another():
    torch = torch_with_gpu()
    codec, own, chosen = exact_codec(device="cuda:0"), torch.cuda.Stream(), torch.cuda.Stream()
    wanted = torch.tensor(VALUES, device="cuda")
    result, seen, message = torch.zeros_like(wanted), torch.zeros_like(wanted), codec.encode([wanted])
    codec.decode(message, [torch.empty_like(wanted)])  # Loading a kernel may wait for the whole device.
    torch.cuda.synchronize()
    with torch.cuda.stream(chosen):
        torch.cuda._sleep(200_000_000)
    interface = {**result.__cuda_array_interface__, "version": 3, "stream": own.cuda_stream}
    codec.decode(message, [CudaArray(interface)], stream=chosen.cuda_stream)
    with torch.cuda.stream(own):
        seen.copy_(result)
    torch.cuda.synchronize()
    assert torch.equal(seen, wanted)


def test_cuda_tells_where_an_array_without_a_device_lies():
    torch = torch_with_gpu()
    codec, pinned = exact_codec(device="cuda:0"), torch.tensor(VALUES).pin_memory()
    message, result = (
        codec.encode([torch.zeros_like(pinned, device="cuda")]),
        torch.empty(VALUES.shape).cuda(),
    )
    codec.encode([CudaArray(pinned.numpy().__array_interface__)], message)
    codec.decode(message, [result])
    assert torch.equal(result.cpu(), pinned)
    unmapped = {**VALUES.__array_interface__, "data": (4096, False)}
    with pytest.raises(Error, match="is on cpu, not on cuda:0"):
        codec.encode([CudaArray(unmapped)], message)


def test_cupy_arrays_on_cuda():
    try:
        codec = exact_codec(device="cuda:0")
    except Error as error:
        if error.code != ErrorCode.UNAVAILABLE:
            raise
        pytest.skip("there is no GPU")
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        values = cupy.asarray(VALUES)
        np.testing.assert_array_equal(codec.decode(codec.encode([values]))[0].get(), VALUES.ravel())
    assert codec.stats().steps == 1  # That stream has been destroyed.
    with pytest.raises(Error, match="not contiguous"):
        codec.encode([values.T])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_are_only_read(dtype):
    jax = pytest.importorskip("jax")
    values = jax.device_put(VALUES, jax.devices("cpu")[0]).astype(dtype)
    codec = exact_codec(dtype)
    for gradient in (values, np.asarray(values)):
        message = codec.encode([gradient])
        np.testing.assert_array_equal(codec.decode(message)[0], VALUES.ravel())
    with pytest.raises(Error, match="immutable"):
        codec.decode(message, [values])
