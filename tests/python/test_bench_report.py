"""The benchmarks' tables on known figures, and their refusal of wrong results."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "bench"))

import exchange_time  # noqa: E402
import jsonl  # noqa: E402
import training_report  # noqa: E402
from commands import output_of  # noqa: E402
from quality.runs import Run  # noqa: E402
from report import losses, markdown  # noqa: E402


def row_of(method, loss, seed=0, rate=1, fine_tune=False):
    run = Run("a", rate, 100, seed).by(method, ranks=2, bits=1)
    figures = {"start_loss": 3, "loss": loss, "norm_ratio": 1.1, "bits_sent": 0.9, "fine_tune": fine_tune}
    return asdict(run) | figures


def lines_of(*rows):
    return losses.recipes_table(list(rows)).splitlines()[2:]


def script(name, *words, **options):
    command = [sys.executable, ROOT / "bench" / name, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_losses_are_compared_on_equal_seeds_and_rates():
    dense = [row_of("dense", 2.01), row_of("dense", 1.99, seed=1), row_of("dense", 9, seed=2)]
    lossy = [row_of("gradwire", 2.02), row_of("gradwire", 2.04, seed=1), row_of("gradwire", 9, seed=3)]
    others = [row_of("powersgd", None), row_of("dense", 2.5, rate=2), row_of("topk", 2, rate=3)]
    assert lines_of(*dense, *lossy, *others) == [
        "| a | 1 | 100 | 2 | gradwire, 1 bit | 2 | 2.0000 | 2.0300 | +1.5% | 1.10 | 0.90 |",
        "| a | 1 | 100 | 2 | PowerSGD | 1 | 2.0100 | diverged | diverged | 1.10 | 0.90 |",
        "| a | 2 | 100 |  | dense | 1 | 2.5000 |  |  |  |  |",
    ]


@pytest.mark.parametrize(
    ("dense", "wanted"), [(2, "75.0% of the gain"), (3, "dense gains nothing"), (None, "diverged")]
)
def test_a_fine_tune_is_judged_by_its_share_of_the_gain(dense, wanted):
    (line,) = lines_of(row_of("dense", dense, fine_tune=True), row_of("gradwire", 2.25, fine_tune=True))
    assert f"| 2.2500 | {wanted} |" in line


def test_the_later_row_of_a_run_counts():
    (line,) = lines_of(row_of("dense", 2), row_of("gradwire", 4), row_of("gradwire", 3))
    assert "| 1 | 2.0000 | 3.0000 | +50.0% |" in line


def test_the_page_shows_each_table_of_the_stored_measurements_once():
    times, runs = (jsonl.read(training_report.RESULTS / f"{name}.jsonl") for name in ("step_time", "recipes"))
    parts = training_report.make_parts(times, runs)
    page = (ROOT / "docs/training.md").read_text()
    assert sorted(markdown.PLACE.findall(page)) == sorted(parts)
    assert markdown.fill(page, parts) == page


def test_only_the_marked_places_of_a_page_are_filled():
    filled = markdown.fill("a\n<!-- x -->\nold\n<!-- end -->\nb", {"x": "new", "y": "unused"})
    assert filled == "a\n<!-- x -->\n\nnew\n\n<!-- end -->\nb"
    for page in ("no places", "<!-- z --><!-- end -->"):
        with pytest.raises(ValueError, match="must mark places"):
            markdown.fill(page, {"x": "new"})


@pytest.mark.parametrize("verified", [True, False])
def test_the_codec_tables_are_printed_and_a_wrong_row_fails(tmp_path, verified):
    row = {"codec": "native", "op": "encode", "messages": 1, "bits": 1, "dtype": "float32", "layout": "flat"}
    row |= {"elements": 64, "data": "gaussian", "ms": 3, "floor_ms": 2, "ratio": 1.5, "verified": True}
    row |= {"used_bits": 0.9, "entropy_bits": 0.75, "slot_fill": 0.9, "deferred": 0}
    rows = [row, row | {"data": "heavy-tailed", "ms": 4, "ratio": 2, "verified": verified}]
    rows += [row | {"elements": 100, "ms": 5}, row | {"elements": 100, "ms": 7, "layout": "gpt2"}]
    (tmp_path / "rows.json").write_text(json.dumps({"device_name": "a GPU", "threads": None, "rows": rows}))
    job = script("codec_baselines.py", "--rows", tmp_path / "rows.json", "--no-torch")
    assert "2^6 float32 elements, a GPU" in job.stdout
    assert "| native encode, 1 bit | 3.000 / 4.000 | 2.000 / 2.000 | 1.50 / 2.00 |" in job.stdout
    assert "| native encode, 1 bit | 1.40 |" in job.stdout
    assert "| native encode, 1 bit | 1.20 / 1.20 | 90.0% / 90.0% |" in job.stdout
    wanted = (0, "") if verified else (1, "codec_baselines.py: 1 of 4 rows gave a wrong result\n")
    assert (job.returncode, job.stderr) == wanted


def test_an_exchange_is_compared_with_the_all_reduce_and_with_the_busiest_interface():
    rows = [
        {"exchange": name, "ms": ms} for name, ms in {"gather": 4, "dense": 9, "MPI_Allreduce": 10}.items()
    ]
    measured = {"job": "a job", "rows": rows, "tx_bytes": [4e6, 5e6], "total_bytes_sent": 4e6}
    assert [*exchange_time.speedups(measured), exchange_time.traffic(measured)] == [
        ["a job", "MPI_Allreduce / gather", "10.00 / 4.00 ms", "2.50"],
        ["a job", "interface / bytes_sent, gather", "5.00 / 4.00 MB", "1.25"],
    ]


def test_a_command_that_fails_or_hangs_is_an_error():
    with pytest.raises(ValueError, match="status 1:\nwrong result"):
        output_of("sh", "-c", "echo {}; echo wrong result >&2; exit 1", timeout=60)
    with pytest.raises(ValueError, match="sleep 600 took over"):
        output_of("sleep", 600, timeout=0.1)


@pytest.mark.parametrize("equal", [True, False])
def test_the_accuracy_table_is_printed_unless_replicas_differ(tmp_path, equal):
    report = {"ranks": 2, "device": "cpu", "transport": "mpi", "shared_gpu": False, "replicas_equal": equal}
    report |= {"exchange": "gather", "accuracy": 0.5, "dense_bytes": 60, "bytes_sent": 2, "seconds": 1}
    (tmp_path / "mpirun").write_text(f"#!/bin/sh\necho '{json.dumps(report)}'\n")
    (tmp_path / "mpirun").chmod(0o755)
    job = script("train_accuracy.py", "--seeds=2", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert job.returncode == (0 if equal else 1)
    assert ("| adamw | gather | 0.5000 | 0.5000, 0.5000 | 30.0x | 1.0 |" in job.stdout) == equal
    assert ("left unequal replicas" in job.stderr) != equal
