"""`convert`, and ND4J streams as inputs. The references are NumPy, and streams assembled field by field."""

import struct

import numpy as np
import pytest

UNSIGNED = 8388608
# NumPy's code: ND4J's name, and its flags in a shape record.
TYPES = {
    "f2": ("HALF", 4096),
    "f4": ("FLOAT", 8192),
    "f8": ("DOUBLE", 16384),
    "i1": ("BYTE", 32768),
    "i2": ("SHORT", 65536),
    "i4": ("INT", 131072),
    "i8": ("LONG", 262144),
    "u1": ("UBYTE", 32768 + UNSIGNED),
    "u2": ("UINT16", 65536 + UNSIGNED),
    "u4": ("UINT32", 131072 + UNSIGNED),
    "u8": ("UINT64", 262144 + UNSIGNED),
    "b1": ("BOOL", 524288),
}
BFLOAT16 = ("BFLOAT16", 2048)
CURRENT = "MIXED_DATA_TYPES"
OLD_MODES = ("JAVACPP", "DIRECT", "HEAP")
MATRIX = np.array([[1, -2, 0.5], [3, 0, -0.25]], np.float32)


def text(name):
    return struct.pack(">H", len(name)) + name.encode()


def record(array, mode=CURRENT, order="C", name=None):
    count = struct.pack(">i" if mode in OLD_MODES else ">q", array.size)
    data = array.astype(array.dtype.newbyteorder(">")).tobytes(order)
    return text(mode) + count + text(name or TYPES[array.dtype.str[1:]][0]) + data


def stream(array, mode=CURRENT, order="C", kind=None):
    name, flags = kind or TYPES[array.dtype.str[1:]]
    strides = np.empty([max(size, 1) for size in array.shape], np.uint8, order).strides
    flags = flags + 8 * (array.size == 0) if mode == CURRENT else 0
    values = [array.ndim, *array.shape, *strides, flags, 1, ord(order.lower())]
    return record(np.array(values, "i4" if mode in OLD_MODES else "i8"), mode) + record(
        array, mode, order, name
    )


def old_stream(array, mode="HEAP", order="C", kind="real"):
    """With the header of ND4J 0.4. Without a mode the elements are bare, as in the versions before it."""
    strides = np.empty(array.shape, np.uint8, order).strides
    header = np.array([array.ndim, *array.shape, *strides], ">i4").tobytes()
    header += text("double" if array.dtype == "f8" else "float") + text(kind)
    return header + (record(array, mode, order) if mode else array.byteswap().tobytes(order))


def bfloat16_bits(array):
    return (array.view(np.uint32) >> 16).astype(np.uint16)


def as_bfloat16(array):
    return stream(bfloat16_bits(array), kind=BFLOAT16)


def random_bits(code, shape):
    size = int(np.prod(shape)) * np.dtype(code).itemsize
    return (
        np.random.default_rng(1).integers(0, 2 if code == "b1" else 256, size, "u1").view(code).reshape(shape)
    )


def assert_same(found, expected):
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.fixture
def convert(gradwire, tmp_path):
    """Takes bytes, or an array for NumPy to save. Returns the bytes of a stream, or what NumPy loads."""

    def run(source, output, *flags):
        with (tmp_path / "in").open("wb") as file:
            file.write(source) if isinstance(source, bytes) else np.save(file, source)
        run.report = gradwire.json("convert", "in", output, *flags)
        return np.load(tmp_path / output) if output.endswith(".npy") else (tmp_path / output).read_bytes()

    return run


@pytest.mark.parametrize(
    ("code", "shape"),
    [*((code, (5, 3, 7)) for code in TYPES), ("f4", ()), ("f4", (2, 0)), ("f2", (2**18 + 5,))],
)
def test_every_type_keeps_its_bits_both_ways(convert, code, shape):
    array = random_bits(code, shape)
    assert convert(array, "out.bin") == stream(array)
    assert_same(convert(stream(array, order="F"), "out.npy"), array)


@pytest.mark.parametrize("code", ["c8", "c16"])
def test_complex_numbers_are_swapped_part_by_part(convert, code):
    array = (MATRIX + 3j * MATRIX[::-1]).astype(code)
    assert_same(convert(array.astype(f">{code}", order="F"), "out.npy"), array)


@pytest.mark.parametrize(
    ("form", "content"),
    [
        (
            "nd4j",
            b"\0\x10MIXED_DATA_TYPES" + struct.pack(">qH4s8q", 8, 4, b"LONG", 2, 2, 3, 3, 1, 8192, 1, 99)
            + b"\0\x10MIXED_DATA_TYPES" + struct.pack(">qH5s6f", 6, 5, b"FLOAT", *MATRIX.flat),
        ),
        (
            "nd4j32",
            b"\0\7JAVACPP" + struct.pack(">iH3s8i", 8, 3, b"INT", 2, 2, 3, 3, 1, 0, 1, 99)
            + b"\0\7JAVACPP" + struct.pack(">iH5s6f", 6, 5, b"FLOAT", *MATRIX.flat),
        ),
        ("nd4j-buffer", record(MATRIX)),
        ("nd4j32-buffer", record(MATRIX, "JAVACPP")),
    ],
    ids=range(4),
)  # fmt: skip
def test_each_form_of_stream_is_written_and_recognised(convert, form, content):
    assert convert(MATRIX, "out", "--format", form) == content
    assert_same(convert(content, "out.npy"), MATRIX.ravel() if "buffer" in form else MATRIX)
    assert (convert.report["input_format"], convert.report["format"]) == (form, "npy")


@pytest.mark.parametrize("mode", ["DIRECT", "HEAP", "LONG_SHAPE"])
def test_the_other_allocation_modes_are_read(convert, mode):
    assert_same(convert(stream(MATRIX, mode, "F"), "out.npy"), MATRIX)


@pytest.mark.parametrize("mode", [*OLD_MODES, None])
@pytest.mark.parametrize(
    ("code", "shape", "order"), [("f4", (1, 781), "C"), ("f8", (2, 3, 4), "F"), ("f4", (5,), "C")]
)
def test_the_header_of_nd4j_0_4_is_read(convert, mode, code, shape, order):
    array = random_bits(code, shape)
    assert_same(convert(old_stream(array, mode, order), "out.npy"), array)
    assert convert.report["input_format"] == "nd4j32"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\3" + stream(MATRIX) * 2, "ND4J's DataSet.save"),
        (b"\5" + stream(MATRIX, "JAVACPP"), "ND4J's DataSet.save"),
        (stream(MATRIX, "HEAP") * 2, "ND4J's DataSet.save"),
        (old_stream(MATRIX) * 2, "ND4J's DataSet.save"),
        (struct.pack(">4i", 1, 1, 0, 0) + stream(MATRIX) * 2, "ND4J's MultiDataSet.save"),
        (old_stream(MATRIX, None, kind="complex"), "complex array of Nd4j.writeComplex"),
    ],
    ids=range(6),
)
def test_nd4js_other_files_are_named(gradwire, tmp_path, content, cause):
    (tmp_path / "in").write_bytes(content)
    assert cause in gradwire.error("convert", "in", "out.npy")


@pytest.mark.parametrize(
    ("name", "form"), [("OUT.NPY", "npy"), ("a.bin.npy", "npy"), ("out.Bin", "nd4j"), ("a.npy.nd4j", "nd4j")]
)
def test_the_ending_chooses_the_format(convert, tmp_path, name, form):
    content = convert(MATRIX, name)
    assert convert.report["format"] == form
    if form == "npy":
        assert_same(np.load(tmp_path / name), MATRIX)
    else:
        assert content == stream(MATRIX)


@pytest.mark.parametrize(
    "name", ["out", "npy", "out.npz", "out.npy.gz", "out.npy ", "out.csv", "/dev/stdout"]
)
def test_an_ending_that_tells_no_format_is_refused(gradwire, tmp_path, name):
    np.save(tmp_path / "in.npy", MATRIX)
    message = gradwire.error("convert", "in.npy", name)
    assert f"'{name}': its name tells no format" in message and "--format" in message
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]


BITS = bfloat16_bits(MATRIX)
SAVED_BFLOAT16 = {
    "raw": BITS.view("V2"),
    "uint16": BITS,
    "int16": BITS.view("i2"),
    "big-endian": BITS.astype(">u2", order="F"),
}
# Each writes MATRIX, or for encode what a threshold above all its values leaves of it.
READERS = [
    ("convert", "in.npy", "out.npy", "--dtype", "float32"),
    ("encode", "in.npy", "sent", "--format", "nd4j-threshold", "--threshold", 9, "--residual", "out.npy"),
    ("replay", "in.npy", "--out", "out.npy", "--device", "cpu"),
]


@pytest.mark.parametrize("form", SAVED_BFLOAT16)
@pytest.mark.parametrize("command", READERS, ids=lambda command: command[0])
def test_the_hint_for_bfloat16_leads_to_the_right_values(gradwire, tmp_path, command, form):
    np.save(tmp_path / "in.npy", SAVED_BFLOAT16[form])
    plain = gradwire.run(*command)
    assert "give --as-bfloat16" in plain.stderr and "--dtype" not in plain.stderr
    if command[0] == "convert" and form != "raw":
        assert_same(np.load(tmp_path / "out.npy"), SAVED_BFLOAT16[form].astype("f4"))
    else:
        assert plain.returncode == 1
    gradwire.json(*command, "--as-bfloat16")
    assert_same(np.load(tmp_path / "out.npy"), MATRIX)


def test_as_bfloat16_keeps_every_bit(convert):
    bits = np.arange(2**16, dtype="u2")
    for source in (bits.view("V2"), stream(bits), stream(bits, kind=BFLOAT16)):
        assert convert(source, "out.bin", "--as-bfloat16") == stream(bits, kind=BFLOAT16)


@pytest.mark.parametrize("code", ["f2", "f4", "u1", "u4", "V1", "V4"])
def test_no_other_type_is_taken_for_bfloat16_or_gets_a_hint(gradwire, tmp_path, code):
    np.save(tmp_path / "in.npy", np.zeros(4, code))
    assert "it holds" in gradwire.error("encode", "in.npy", "out", "--as-bfloat16")
    assert "--" not in gradwire.run("encode", "in.npy", "out").stderr


def test_dtype_rounds_to_nearest(convert):
    assert convert(MATRIX.astype("f8") * (1 - 2**-10), "out.bin", "--dtype", "bfloat16") == as_bfloat16(
        MATRIX
    )
    assert convert.report == {
        "input_format": "npy",
        "input_dtype": "float64",
        "format": "nd4j",
        "dtype": "bfloat16",
        "shape": [2, 3],
        "elements": 6,
    }
    assert_same(convert(as_bfloat16(MATRIX), "out.npy", "--dtype", "float32"), MATRIX)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("brain", "old.npy"), "'old.npy': .npy has no bfloat16; give --dtype float32"),
        (("complex.npy", "old.bin"), "'old.bin': ND4J has no complex64"),
        (("complex.npy", "old.bin", "--dtype", "float32"), "value 1+1i at index (0, 0) does not fit float32"),
        (
            ("brain", "old.bin", "--dtype", "uint8"),
            "'brain': the value -2 at index (0, 1) does not fit uint8",
        ),
        (("brain", "./brain"), "would overwrite the input"),
    ],
    ids=range(5),
)
def test_a_refusal_changes_no_file(gradwire, tmp_path, args, cause):
    np.save(tmp_path / "complex.npy", MATRIX + np.complex64(1j))
    for name, content in {"brain": as_bfloat16(MATRIX), "old.bin": b"old", "old.npy": b"old"}.items():
        (tmp_path / name).write_bytes(content)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in gradwire.error("convert", *args)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_encode_and_replay_take_streams(gradwire, tmp_path):
    (tmp_path / "in").write_bytes(as_bfloat16(MATRIX))
    gradwire.json(
        "encode", "in", "sent", "--format", "nd4j-threshold", "--threshold", 1, "--residual", "rest"
    )
    assert np.load(tmp_path / "rest").tolist() == [[0, -1, 0.5], [2, 0, -0.25]]
    gradwire.json("replay", "in", "--out", "mean", "--exchange", "dense", "--device", "cpu")
    assert_same(np.load(tmp_path / "mean"), MATRIX)
