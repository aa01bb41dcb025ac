"""Bad input to encode, decode and inspect. message_file_test.cpp damages native files byte by byte."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

SAMPLE = (Path(__file__).parent / "data/version1.gw").read_bytes()
ENCODE = ("encode", "in.npy", "out", "--residual", "rest.npy")
LIST = ("--format", "nd4j-threshold")
BITMAP = ("--format", "nd4j-bitmap")
HALF = 0x3F000000


def words(*values):
    return np.array(values, "<i4").tobytes()


@pytest.fixture
def refused(gradwire, tmp_path):
    """Expects an error that changes no file, and returns its text."""
    np.save(tmp_path / "in.npy", np.ones(2000, np.float32))
    (tmp_path / "message").write_bytes(SAMPLE)
    (tmp_path / "out").write_text("old output")
    (tmp_path / "rest.npy").write_text("old residual")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.iterdir()}

    def run(*args, **options):
        before = contents()
        error = gradwire.error(*args, **options)
        assert contents() == before
        return error

    return run


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf"])
def test_a_threshold_or_budget_must_be_a_positive_number(refused, value):
    for flags in (["--bits"], ["--threshold"], [*LIST, "--threshold"]):
        assert f"{flags[-1]}: expected a number" in refused(*ENCODE, *flags[:-1], f"{flags[-1]}={value}")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--bits", 1, "--threshold", 1), "not both"),
        (("--limit", 5), "--limit needs --format nd4j-threshold"),
        ((*BITMAP, "--threshold", 1, "--limit", 5), "--limit needs --format nd4j-threshold"),
        ((*LIST, "--threshold", 1, "--limit=-1"), "--limit: expected a whole number"),
        (LIST, "needs --threshold"),
        ((*BITMAP, "--bits", 2), "not --bits"),
        (("--threshold", 1e38), "2^125"),
        (("--format", "zip"), "expected one of native, nd4j-threshold, nd4j-bitmap"),
    ],
    ids=range(8),
)
def test_flags_that_do_not_fit_are_usage_errors(gradwire, flags, cause):
    result = gradwire.run(*ENCODE, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.nan, "f4"), (-np.inf, "f2"), (2e38, "f4"), (1e300, "f8")], ids=str
)
def test_the_native_format_names_a_value_that_it_cannot_take(refused, tmp_path, value, dtype):
    array = np.ones((40, 50), dtype, order="F")
    array[3, 7] = value
    np.save(tmp_path / "in.npy", array)
    assert "at index (3, 7)" in refused(*ENCODE)
    assert "at index (3, 7)" in refused(*ENCODE, "--threshold", 1)


def test_inputs_that_are_no_arrays_of_floats(refused, tmp_path):
    assert "No such file" in refused("encode", "absent.npy", "out")
    assert "neither a .npy file" in refused("encode", "message", "out")
    np.save(tmp_path / "in.npy", np.arange(5))
    assert "holds int64" in refused(*ENCODE)


def test_nd4j_refuses_a_long_array_before_reading_it(gradwire, tmp_path):
    np.lib.format.open_memmap(tmp_path / "in.npy", "w+", np.float16, (2**31,))
    error = gradwire.error(*ENCODE, *BITMAP, "--threshold", 1)
    (tmp_path / "in.npy").unlink()
    assert str(2**31) in error


def test_an_output_is_never_an_input_or_the_other_output(refused, tmp_path):
    (tmp_path / "link").symlink_to("in.npy")
    assert "would overwrite the input" in refused("encode", "in.npy", "link")
    assert "would overwrite the input" in refused("encode", "in.npy", "out", "--residual", "./in.npy")
    assert "would overwrite the message" in refused("encode", "in.npy", "new", "--residual", "./new")
    assert "would overwrite the input" in refused("decode", "message", "message")


def test_one_bad_output_leaves_the_other_untouched(refused):
    assert "cannot write 'absent/rest'" in refused("encode", "in.npy", "out", "--residual", "absent/rest")
    assert "cannot write 'absent/out'" in refused("encode", "in.npy", "absent/out", "--residual", "rest.npy")


def test_several_ranks_are_refused(refused):
    assert "encode is a single process" in refused(*ENCODE, ranks=3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(SAMPLE[:-1], "truncated", id="native-short"),
        pytest.param(SAMPLE[:4] + b"\2" + SAMPLE[5:], "its version is 2", id="native-version"),
        pytest.param(SAMPLE[:99] + bytes([SAMPLE[99] ^ 1]) + SAMPLE[100:], "checksum", id="native-bit"),
        pytest.param(b"\x93NUMPY" + bytes(122), "a .npy array", id="array"),
        pytest.param(words(1, 5, HALF, 2, 1), "format word is 2", id="format"),
        pytest.param(words(1, 5, HALF, 0, 1)[:-1], "whole 32-bit words", id="part-word"),
        pytest.param(words(2, 5, HALF, 0, 1), "ND4J", id="list-short"),
        pytest.param(words(1, 5, HALF, 0, 1, 2), "ND4J", id="list-long"),
        pytest.param(words(1, 5, HALF, 0, 6), "ND4J", id="index"),
        pytest.param(words(2, 5, HALF, 0, 3, -3), "ND4J", id="repeat"),
        pytest.param(words(1, 5, 0, 0, 1), "threshold", id="threshold"),
        pytest.param(words(5, 5, HALF, 1, 1 << 5), "ND4J", id="tail-bit"),
    ],
)
def test_damaged_messages(refused, tmp_path, content, cause):
    (tmp_path / "message").write_bytes(content)
    error = refused("decode", "message", "out")
    assert error.startswith("cannot read 'message': ")
    assert cause in error
    assert refused("inspect", "message") == error


def test_inspect_needs_no_memory_for_the_elements_that_a_header_claims(gradwire, tmp_path):
    def peak_kilobytes(elements):
        (tmp_path / "message").write_bytes(words(0, elements, HALF, 0))
        with subprocess.Popen(
            [gradwire.path, "inspect", tmp_path / "message"], stdout=subprocess.PIPE
        ) as process:
            assert str(elements).encode() in process.stdout.read()
            _, process.returncode, usage = os.wait4(process.pid, 0)
        assert process.returncode == 0
        return usage.ru_maxrss

    assert peak_kilobytes(2**31 - 1) < peak_kilobytes(5) + 20_000
