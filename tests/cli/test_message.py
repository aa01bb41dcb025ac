"""`encode`, `decode` and `inspect` on good input, with NumPy as the reference."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).parent / "data"
ND4J_CASES = json.loads((DATA / "nd4j_cases.json").read_text())["cases"]


@pytest.fixture
def round_trip(gradwire, tmp_path):
    """Encodes an array and decodes it again. Returns encode's report, the decoded array and the residual."""

    def run(array, *flags, version=None):
        with (tmp_path / "in.npy").open("wb") as file:
            np.lib.format.write_array(file, array, version)
        report = gradwire.json("encode", "in.npy", "message", "--residual", "rest.npy", *flags)
        assert gradwire.json("decode", "message", "out.npy").items() <= report.items()
        decoded, residual = np.load(tmp_path / "out.npy"), np.load(tmp_path / "rest.npy")
        assert report["bytes"] == (tmp_path / "message").stat().st_size
        assert decoded.dtype == np.float32
        assert decoded.flags.c_contiguous
        assert decoded.shape == (array.shape if report["format"] == "native" else (array.size,))
        assert residual.shape == array.shape
        assert residual.dtype == (np.float64 if array.itemsize == 8 else np.float32)
        return report, decoded, residual

    return run


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def rounded(array, threshold):
    step = np.float32(2 * threshold)
    return np.rint(np.clip(array.astype(np.float32) * (np.float32(1) / step), -32767, 32767)) * step


def entropy(levels):
    shares = np.unique(levels, return_counts=True)[1] / levels.size
    return -(shares * np.log2(shares)).sum()


def test_a_budget_is_kept_and_more_bits_leave_less(round_trip):
    array = normal(300, 400)
    errors = []
    for bits, flags in ((0.25, ["--bits", 0.25]), (1, []), (8, ["--bits", 8])):
        report, decoded, residual = round_trip(array, *flags)
        assert (report["format"], report["bits"]) == ("native", bits)
        assert 0.97 * bits < report["bits_per_element"] <= bits + 44 * 8 / array.size
        assert report["entries"] == np.count_nonzero(decoded)
        assert np.array_equal(decoded + residual, array)
        assert report["error"] == pytest.approx(np.linalg.norm(residual) / np.linalg.norm(array), rel=1e-4)
        errors.append(report["error"])
    assert 1 > errors[0] > errors[1] > 0.05 > errors[2]


def test_deferred_tiles_are_reported_and_stay_in_the_residual(round_trip):
    array = np.ones((20, 4096), np.float32)
    report, decoded, residual = round_trip(array)
    assert 0 < report["deferred_tiles"] == np.count_nonzero(~decoded.any(axis=1))
    assert np.array_equal(decoded + residual, array)
    assert report["residual_norm"] == pytest.approx(np.linalg.norm(residual), rel=1e-4)


@pytest.mark.parametrize("threshold", [2.1, 0.3, 1e-5])
def test_a_native_threshold_rounds_everything_into_a_compact_file(gradwire, round_trip, threshold):
    array = normal(200_000)
    report, decoded, residual = round_trip(array, "--threshold", threshold)
    assert np.array_equal(decoded, rounded(array, threshold))
    assert not decoded[np.abs(array) < threshold].any()
    assert np.allclose(decoded + residual, array, rtol=1e-6, atol=0)
    assert report["deferred_tiles"] == 0
    assert report["slot_fill"] > 0.99

    levels = np.rint(decoded / (2 * threshold))
    info = gradwire.json("inspect", "message")
    assert info.items() <= report.items()
    assert info["smallest_step_size"] == info["largest_step_size"] == 2 * threshold
    assert info["largest_level"] == np.abs(levels).max()
    assert info["entropy_bits"] == pytest.approx(entropy(levels))


@pytest.mark.parametrize(
    ("dtype", "order", "version"),
    [("<f2", "F", (1, 0)), (">f4", "F", (2, 0)), (">f8", "C", (3, 0))],
    ids=["float16", "float32", "float64"],
)
def test_every_kind_of_array_in_every_format(round_trip, dtype, order, version):
    array = np.asarray(normal(7, 31, 11, dtype=dtype), order=order)
    t = np.float64(np.float32(0.7))
    flat = array.ravel().astype(np.float64)
    hits = np.sign(flat) * t * (np.abs(flat) >= t)
    halves = -t / 2 * ((flat > -t) & (flat <= -t / 2))
    expected = {"native": rounded(array, 0.7), "nd4j-threshold": hits, "nd4j-bitmap": hits + halves}
    for name, sent in expected.items():
        report, decoded, residual = round_trip(array, "--format", name, "--threshold", 0.7, version=version)
        assert (report["format"], report["entries"]) == (name, np.count_nonzero(sent))
        assert np.array_equal(decoded, sent)
        assert np.array_equal(residual, array - decoded.reshape(array.shape))


def test_nd4j_compares_float64_in_float64(round_trip):
    array = np.array([1 - 1e-12, 1, -1e300])
    report, decoded, _ = round_trip(array, "--format", "nd4j-threshold", "--threshold", 1)
    assert decoded.tolist() == [0, 1, -1]
    assert report["residual_norm"] == pytest.approx(1e300)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (32, 32)], ids=str)
def test_short_and_empty_arrays(round_trip, shape):
    array = normal(*shape)
    _, decoded, residual = round_trip(array)
    assert np.array_equal(decoded, array)
    assert not residual.any()
    assert np.array_equal(round_trip(array, "--threshold", 0.4)[1], rounded(array, 0.4))
    for name in ("nd4j-threshold", "nd4j-bitmap"):
        _, decoded, residual = round_trip(array, "--format", name, "--threshold", 0.25)
        assert np.count_nonzero(decoded > 0) == np.count_nonzero(array >= 0.25)
        assert np.array_equal(residual, array - decoded.reshape(shape))


@pytest.mark.parametrize("case", ND4J_CASES, ids=lambda case: case["name"])
def test_nd4j_files_match_the_original(round_trip, tmp_path, case):
    array = np.array(case["input_bits"], np.uint32).view(np.float32)
    limit = [] if case["limit"] is None else ["--limit", case["limit"]]
    flags = ["--format", "nd4j-" + case["format"], "--threshold", case["threshold"], *limit]
    report, decoded, residual = round_trip(array, *flags)
    assert np.fromfile(tmp_path / "message", "<i4").tolist() == case["message_words"]
    assert decoded.view(np.uint32).tolist() == case["decoded_bits"]
    assert residual.view(np.uint32).tolist() == case["residual_bits"]
    assert report["entries"] == case["count"]


def test_an_nd4j_list_from_elsewhere_may_be_in_any_order(gradwire, tmp_path):
    np.array([3, 6, 0x3F000000, 0, 6, -1, 3], "<i4").tofile(tmp_path / "message")
    report = gradwire.json("decode", "message", "out.npy")
    assert np.load(tmp_path / "out.npy").tolist() == [-0.5, 0, 0.5, 0, 0, 0.5]
    assert [report[key] for key in ("threshold", "entries", "negative", "density")] == [0.5, 3, 1, 0.5]
    table = [line.split("  ")[::-1] for line in gradwire.text("inspect", "message").splitlines()]
    rows = {row[-1]: row[0].strip() for row in table}
    assert (rows["format"], rows["shape"], rows["bits per element"]) == ("nd4j-threshold", "(6)", "37.3333")


def test_a_file_of_version_1_stays_readable(gradwire, round_trip, tmp_path):
    array = ((np.arange(1500) * 37 % 101 - 50) ** 3 / 4096).astype(np.float32).reshape(30, 50)
    sample = (DATA / "version1.gw").read_bytes()
    magic, version, bits, dimensions, *shape = struct.unpack_from("<4sIdQqq", sample)
    assert (magic, version, dimensions, shape, sample[40:44]) == (b"GWF\x89", 1, 2, [30, 50], b"GWIR")
    assert sample[-4:] == struct.pack("<I", zlib.crc32(sample[:-4]))

    assert gradwire.json("decode", DATA / "version1.gw", "old.npy")["bits"] == bits
    assert np.array_equal(np.load(tmp_path / "old.npy"), rounded(array, 1))
    round_trip(array, "--threshold", 1)
    assert (tmp_path / "message").read_bytes() == sample


def test_an_old_residual_is_replaced_and_never_read(round_trip, tmp_path):
    array = normal(5000)
    first = round_trip(array)
    message = (tmp_path / "message").read_bytes()
    assert first[2].any()
    assert np.array_equal(round_trip(array)[2], first[2])
    assert (tmp_path / "message").read_bytes() == message
