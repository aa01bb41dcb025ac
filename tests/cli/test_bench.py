"""`gradwire bench codec`, and the script that makes tables of its output. Nothing here depends on speed."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCH = ("bench", "codec")
SCRIPT = Path(__file__).parents[2] / "bench/codec_baselines.py"
BASELINES = {"cpu": {"plain-loop"}, "cuda": {"cub::DeviceSelect", "thrust::copy_if"}}
BUDGETS = (0.125, 0.25, 0.5, 1, 2)

on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"])


def select(rows, **wanted):
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def entropy(*shares):
    return -sum(share * math.log2(share) for share in shares)


@on_each_device
def test_a_sweep_has_every_row_and_its_figures_agree(gradwire, device):
    elements = 2**17 + 5
    report = gradwire.json(*BENCH, "--device", device, "--elements", "2^17+5")
    assert report["device"] == device
    operations = [("encode", 1), ("decode", 2), ("decode", 8)]
    native = [(bits, "float32") for bits in BUDGETS] + [(1, "bfloat16"), (1, "float16")]
    for data in ("gaussian", "heavy-tailed"):
        rows = select(report["rows"], data=data)
        found = [(r["bits"], r["dtype"], r["op"], r["messages"]) for r in select(rows, codec="native")]
        assert sorted(found) == sorted((*kind, *operation) for kind in native for operation in operations)
        assert {(r["codec"], r["messages"]) for r in rows if r["codec"] != "native"} == {
            *((codec, count) for codec in ("nd4j-threshold", "nd4j-bitmap") for count in (1, 8)),
            *((codec, 1) for codec in BASELINES[device]),
        }
    for row in report["rows"]:
        assert row["verified"] is True
        assert row["elements"] == elements
        assert row["ratio"] == pytest.approx(row["ms"] / row["floor_ms"])
        moved = (4 if row["dtype"] == "float32" else 2) + (8 if row["op"] == "encode" else 0)
        assert row["gb_per_s"] == pytest.approx(moved * elements / row["ms"] / 1e6)
        density = row["density"]
        if row["codec"] == "native":
            assert 0.5 * row["bits"] < row["used_bits"] <= row["bits"]
            assert row["used_bits"] / 1.6 < row["entropy_bits"] < row["used_bits"] * 1.2
        elif row["codec"] == "nd4j-bitmap":
            assert row["bits"] == pytest.approx(32 * (elements // 16 + 5) / elements)
        else:
            assert density == pytest.approx(0.01, rel=0.15)
            assert row["bits"] == pytest.approx(32 * (density + 4 / elements))
            assert row["entropy_bits"] == pytest.approx(
                entropy(1 - density, density / 2, density / 2), rel=0.01
            )


@on_each_device
@pytest.mark.parametrize("elements", [1, 1025, 4097])
def test_small_sizes(gradwire, device, elements):
    rows = gradwire.json(*BENCH, "--device", device, "--elements", elements, "--bits", 0.5)["rows"]
    assert {(row["elements"], row["verified"]) for row in rows} == {(elements, True)}
    assert {row["bits"] for row in select(rows, codec="native")} == {0.5}


@pytest.mark.parametrize(("text", "elements"), [("1e3", 1000), ("2^10", 1024), ("10^2-1", 99), ("1.5e1", 15)])
def test_sizes_as_people_type_them(gradwire, text, elements):
    rows = gradwire.json(*BENCH, "--device", "cpu", "--codec", "nd4j", "--elements", text)["rows"]
    assert {row["elements"] for row in rows} == {elements}
    assert not select(rows, codec="native")


@on_each_device
def test_input_is_what_gets_encoded(gradwire, tmp_path, device):
    values = np.zeros(2**16, np.float16)
    values[::32], values[1::64] = 1, -1
    np.save(tmp_path / "in.npy", values.reshape(256, 256))
    rows = gradwire.json(*BENCH, "--device", device, "--input", "in.npy", "--bits", 2)["rows"]
    assert {(row["elements"], row["data"], row["verified"]) for row in rows} == {(2**16, "input", True)}
    first = select(rows, codec="native", op="decode")[0]
    assert first["density"] == 3 / 64
    assert first["entropy_bits"] == pytest.approx(entropy(61 / 64, 2 / 64, 1 / 64))


def test_an_input_of_bfloat16_bits(gradwire, tmp_path):
    """As whole numbers, -0.0 would be 32768, and every element would be sent."""
    bits = np.full(2**16, 0x8000, np.uint16)
    bits[::32] = 0x3E00
    np.save(tmp_path / "in.npy", bits)
    command = (*BENCH, "--device", "cpu", "--input", "in.npy", "--bits", 2)
    assert "give --as-bfloat16" in gradwire.error(*command)
    rows = gradwire.json(*command, "--as-bfloat16")["rows"]
    assert select(rows, codec="native", op="decode")[0]["density"] == 1 / 32


def test_deferred_tiles_add_no_entropy(gradwire, tmp_path):
    """Constant data has none, but zeros in place of most of its tiles would."""
    np.save(tmp_path / "in.npy", np.ones(2**16))
    rows = gradwire.json(*BENCH, "--device", "cpu", "--input", "in.npy", "--bits", 1)["rows"]
    first = select(rows, codec="native", op="decode")[0]
    assert 0.25 < first["deferred"] == 1 - first["density"]
    assert first["entropy_bits"] == pytest.approx(0, abs=1e-9)


def test_an_input_of_zeros(gradwire, tmp_path):
    np.save(tmp_path / "in.npy", np.zeros(9000, np.float32))
    rows = gradwire.json(*BENCH, "--device", "cpu", "--input", "in.npy", "--elements", 5000)["rows"]
    assert {(row["elements"], row["density"], row["verified"]) for row in rows} == {(5000, 0, True)}


def test_the_largest_input_is_verified_and_a_larger_one_refused(gradwire, tmp_path):
    values = np.random.default_rng(0).uniform(-9.9e29, 9.9e29, 5000)
    np.save(tmp_path / "in.npy", values)
    assert all(
        row["verified"] for row in gradwire.json(*BENCH, "--device", "cpu", "--input", "in.npy")["rows"]
    )
    values[-1] = -1e38
    np.save(tmp_path / "in.npy", values)
    assert "holds a value of size 1e+38" in gradwire.error(*BENCH, "--input", "in.npy")


def test_the_table_comes_once_under_mpirun(gradwire):
    table = gradwire.text(*BENCH, "--device", "cpu", "--elements", 2000, "--codec", "native", ranks=3)
    assert table.count("x floor") == 1
    assert table.count(" yes\n") == 42


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        *(
            (("--elements", text), f"found '{text}'")
            for text in ("0", "-4", "1.5", "2^", "2^41", "nan", "1x")
        ),
        (("--elements", "1e12"), "out of memory: 1000000000000 elements need about"),
        (("--elements", "2^31", "--codec", "nd4j"), "at most 2147483647 elements"),
        (("--bits", "0"), "--bits: expected"),
        (("--bits", "1", "--codec", "nd4j"), "--codec is nd4j"),
        (("--device", "cuda"), "--device cuda needs a GPU"),
        (("--input", "missing.npy"), "missing.npy"),
        (("--input", "empty.npy"), "'empty.npy' has no elements"),
        (("--input", "nan.npy"), "element 1 of the input is nan"),
        (("--input", "nan.npy", "--elements", "3"), "'nan.npy' has only 2"),
        (("--colour",), "see 'gradwire bench codec --help'"),
    ],
    ids=range(17),
)
def test_errors_name_the_cause(gradwire, tmp_path, args, cause):
    np.save(tmp_path / "empty.npy", np.zeros((0, 4)))
    np.save(tmp_path / "nan.npy", np.array([1, np.nan]))
    result = gradwire.run(*BENCH, *args, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    assert cause in result.stderr


def test_bench_needs_a_subject(gradwire):
    assert gradwire.error("bench") == "A subcommand is required; see 'gradwire bench --help'"


def test_the_script_reads_the_programs_rows(gradwire, tmp_path):
    report = gradwire.json(*BENCH, "--device", "cpu", "--elements", 5000, "--bits", 1)
    for row in report["rows"]:
        row["ratio"] = 4 if row["data"] == "heavy-tailed" else 2
    (tmp_path / "rows.json").write_text(json.dumps(report))
    command = [sys.executable, "-B", SCRIPT, "--no-torch", "--rows", tmp_path / "rows.json"]
    lines = subprocess.check_output(command, text=True, timeout=60).splitlines()
    for name in ("native encode, 1 bit", "native decode of 8, 1 bit", "nd4j-bitmap encode"):
        assert any(line.startswith(f"| {name} |") and line.endswith("| 2.00 / 4.00 |") for line in lines)
