"""The benchmarks' tables on known figures, their refusal of wrong results, and the names of runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "bench"))

import exchange_time  # noqa: E402
import jsonl  # noqa: E402
import training_report  # noqa: E402
from commands import output_of  # noqa: E402
from quality import study  # noqa: E402
from report import losses, markdown  # noqa: E402


def run(name, loss, bytes_per_step=125_000):
    figures = {"loss": loss, "bits": 1, "bytes_per_step": bytes_per_step, "curve": [[100, 4], [200, loss]]}
    return {"run": f"gpt:adamw:{name}", "setup": {"parameters": 10**6}, **figures}


def script(name, *words, **options):
    command = [sys.executable, ROOT / "bench" / name, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


SWEEP = [run(f"dense:{rate}:0", loss) for rate, loss in {1: 2.2, 2: 2.0, 4: 2.01, 8: 2.015, 16: None}.items()]


def test_the_tuned_rate_is_the_middle_of_the_good_ones():
    assert study.tuned_rate(SWEEP, ("gpt", "adamw")) == 4
    assert study.tuned_rate(SWEEP[:3], ("gpt", "adamw")) == 2
    assert study.tuned_rate(SWEEP, ("gpt", "sgd")) is None
    assert "| GPT, AdamW: loss | 16 |  | diverged |" in losses.sweep_table(SWEEP)


def test_losses_are_compared_on_equal_seeds_at_the_tuned_rate():
    rows = [*SWEEP, run("dense:4:1", 1.99), run("dense:4:2", 9), run("gather:2:0", 1)]
    rows += [run("gather:4:0", 2.02), run("gather:4:1", 2.04), run("sharded:4:3", 2)]
    rows += [run("updates:6:0", 2.11), run("updates-sharded:6:0", None)]
    assert losses.budget_table(rows, "gpt").splitlines()[3:] == [
        "| GPT, AdamW | gather | 1 | 1 | 4 | 2.0200, 2.0400 | +1.5% |",
        "| GPT, AdamW | update sharing, gather | 1 | 1 | 6 | 2.1100 | +5.0% |",
        "| GPT, AdamW | update sharing, sharded | 1 | 1 | 6 | diverged | diverged |",
    ]


def test_time_to_a_loss_counts_steps_and_bytes():
    text = losses.time_table([run("dense:1:0", 2, 125_000_000), run("gather:1:0", 2.1)], compute_seconds=0.1)
    assert "| 6.0% | dense | 1 | 194 | 213.4 s | 38.8 s | 27.2 s |" in text
    assert "| 1.5% | gather | 1 | not reached |" in text


def test_time_to_a_loss_lists_update_sharing_once_at_its_best_rate():
    rows = [run("dense:1:0", 2), run("updates:2:0", 3), run("updates:3:0", 2), run("updates:4:0", 3)]
    text = losses.time_table(rows, compute_seconds=0.1)
    assert text.count("| 6.0% | update sharing, gather |") == 1
    assert "not reached" not in text


def test_the_pages_show_each_table_of_the_stored_measurements_once():
    times, runs = (jsonl.read(training_report.RESULTS / f"{name}.jsonl") for name in ("step_time", "quality"))
    parts = training_report.make_parts(times, runs, compute_seconds=2e-3)
    pages = (ROOT / "docs/training.md").read_text() + (ROOT / "bench/results/README.md").read_text()
    assert sorted(markdown.PLACE.findall(pages)) == sorted(parts)
    assert markdown.fill(pages, parts) == pages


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


def test_each_tuned_run_of_the_study_has_a_sweep():
    runs = [run for pattern in study.STUDY for run in study.expand(pattern)]
    assert {run.task for run in runs if run.rate is None} == {run.task for run in runs if run.is_in_sweep}
    assert all(study.parse(str(run)) == run for run in runs)


@pytest.mark.parametrize(
    "name",
    [
        "gpt:adamw:dense:1",
        "gpt:adamw:sign:1:0",
        "gpt:adamw:dense@1:1:0",
        "gpt:sgd:updates:1:0",
        "cnn:sgd:topk:nan:0",
    ],
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match=name):
        study.expand(name)
