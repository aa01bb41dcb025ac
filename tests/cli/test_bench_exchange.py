"""`gradwire bench exchange`. Nothing here depends on speed."""

import json
import os
import subprocess
import time

import pytest

BENCH = ("bench", "exchange")
ON_CPU = (*BENCH, "--device", "cpu")

# MPI's profiling interface lets a preloaded library stand in for MPI_Allreduce.
SABOTAGE = """
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>
int MPI_Allreduce(const void* in, void* out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  int rank;
  MPI_Comm_rank(comm, &rank);
  if (type == MPI_FLOAT && rank == 1 && getenv("STALL")) sleep(100);
  const int status = PMPI_Allreduce(in, out, count, type, op, comm);
  if (type == MPI_FLOAT && rank == 1) ((float*)out)[count - 1] += 1;
  return status;
}
"""


@pytest.fixture(scope="module")
def sabotage(tmp_path_factory):
    """The environment of a job whose rank 1 gets one element wrong from MPI_Allreduce."""
    library = tmp_path_factory.mktemp("sabotage") / "sabotage.so"
    command = [os.environ.get("GRADWIRE_MPICC", "mpicc"), "-shared", "-fPIC", "-o", library, "-xc", "-"]
    subprocess.run(command, input=SABOTAGE, text=True, check=True)
    sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return {"mpirun": ["-x", f"LD_PRELOAD={library}"], "env": {"ASAN_OPTIONS": sanitizer}}


def by_exchange(report):
    return {row["exchange"]: row for row in report["rows"]}


@pytest.mark.parametrize(("device", "transport"), [("cpu", "mpi"), ("cuda", "mpi"), ("cuda", "nccl")])
def test_every_row_is_verified_and_its_figures_agree(gradwire, device, transport):
    elements, ranks = 600_001, 3
    report = gradwire.json(
        *BENCH,
        "--device",
        device,
        "--transport",
        transport,
        "--elements",
        elements,
        "--calls",
        2,
        ranks=ranks,
    )
    rows = by_exchange(report)
    baselines = ["MPI_Allreduce"] if transport == "mpi" else ["ncclAllReduce", "ncclAllReduce-bf16"]
    assert list(rows) == ["gather", "sharded", "dense", *baselines]
    assert (report["ranks"], report["device"], report["transport"]) == (ranks, device, transport)

    share = (ranks - 1) / ranks
    bits = {name: 8 * row["bytes_sent"] / elements for name, row in rows.items()}
    assert bits["gather"] == pytest.approx(ranks - 1, rel=0.01)
    assert bits["sharded"] == pytest.approx((1 + 1.875) * 8 / 7 * share, rel=0.02)
    for name in ("dense", *baselines):
        assert bits[name] == pytest.approx(2 * share * (16 if "bf16" in name else 32), rel=1e-3)
    assert report["total_bytes_sent"] == sum(row["total_calls"] * row["bytes_sent"] for row in rows.values())

    for name, row in rows.items():
        assert (row["verified"], row["elements"], row["calls"]) == (True, elements, 2)
        assert 0 < row["min_ms"] <= row["ms"] <= row["max_ms"]
        assert row["speedup"] == pytest.approx(rows[baselines[0]]["ms"] / row["ms"])
        size = elements * (2 if "bf16" in name else 4)
        assert row["algorithm_gb_per_s"] == pytest.approx(size / row["ms"] / 1e6)
        assert row["bus_gb_per_s"] == pytest.approx(2 * share * row["algorithm_gb_per_s"])
        assert (row["residual_ratio"] > 0.1) == (name in ("gather", "sharded"))
        assert (row["encode_ms"] is None) == (name in baselines)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_two_levels_join_where_nodes_allow(gradwire, device):
    flags = ("--device", device, "--elements", "0.2M", "--ranks-per-node", 2, "--calls", 1, "--no-baseline")
    rows = by_exchange(gradwire.json(*BENCH, *flags, "--bits", 0.5, ranks=4))
    assert list(rows) == ["gather", "sharded", "two-level", "dense"]
    assert all(row["verified"] and row["speedup"] is None for row in rows.values())
    assert rows["two-level"]["bytes_sent"] == pytest.approx(100_000 * 0.5 / 8, rel=0.05)
    assert rows["two-level"]["in_node_bytes"] == pytest.approx(200_000 * 4, rel=0.05)


@pytest.mark.parametrize(
    ("asked", "elements", "taken"),
    [("auto", "100k", "gather"), ("reduce-scatter", "100k", "reduce-scatter"), ("sharded", 1, "sharded")],
)
def test_one_exchange_alone(gradwire, asked, elements, taken):
    report = gradwire.json(*ON_CPU, "--exchange", asked, "--elements", elements, "--no-baseline", ranks=2)
    [row] = report["rows"]
    assert (row["exchange"], row["verified"]) == (taken, True)
    assert 3 <= row["calls"] <= 21
    assert row["total_calls"] == row["calls"] + 10


def test_the_default_is_a_table_of_sizes(gradwire):
    table = gradwire.text(*ON_CPU, "--exchange", "dense", "--calls", 1)
    rows = [line.split()[:2] for line in table.splitlines() if line.endswith(" yes")]
    assert rows == [[str(2**n), name] for n in (15, 18, 21, 24) for name in ("dense", "MPI_Allreduce")]


def test_one_wrong_element_on_one_rank_is_reported(gradwire, sabotage):
    result = gradwire.run(*ON_CPU, "--exchange", "gather", "--elements", 5000, "--json", ranks=3, **sabotage)
    assert result.returncode == 1
    assert [row["verified"] for row in json.loads(result.stdout)["rows"]] == [True, False]
    assert "1 of 2 rows gave a wrong result; in MPI_Allreduce of 5000 elements" in result.stderr


def test_the_blocking_all_reduce_has_a_deadline(gradwire, sabotage):
    options = {**sabotage, "env": {**sabotage["env"], "STALL": "1"}}
    start = time.monotonic()
    result = gradwire.run(
        *ON_CPU, "--exchange", "dense", "--elements", 100, "--timeout", 2, ranks=2, **options
    )
    assert time.monotonic() - start < 90
    assert (result.returncode, result.stdout) == (1, "")
    assert "measuring 100 elements" in result.stderr
    assert "gradwire: rank " in result.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (("--elements", "1.5"), "found '1.5'"),
        (("--elements", "1.0005k"), "found '1.0005k'"),
        (("--elements", "1T"), "out of memory: 1000000000000 elements"),
        (("--exchange", "ring"), "found 'ring'"),
        (("--bits", "9"), "found '9'"),
    ],
    ids=range(5),
)
def test_errors_name_the_cause(gradwire, args, cause):
    result = gradwire.run(*ON_CPU, *args)
    assert (result.returncode in (1, 2), result.stdout) == (True, "")
    assert cause in result.stderr


def test_ranks_must_agree(gradwire):
    other = (":", "-np", 1, gradwire.path, *ON_CPU, "--elements", 200)
    error = gradwire.error(*ON_CPU, "--elements", 100, *other, ranks=1)
    assert error == "ranks disagree on --elements: 100 on rank 0; 200 on rank 1"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_auto_is_timed_once_it_has_chosen(gradwire, device):
    flags = ("--device", device, "--elements", "50k", "--calls", 1, "--no-baseline")
    [row] = gradwire.json(*BENCH, *flags, "--bits", "auto", ranks=3)["rows"]
    assert row["verified"]
    assert row["bits_reason"].startswith("dense" if row["bits"] == 32 else f"{row['bits']:g} bit")
    assert row["bytes_sent"] >= row["bits"] * 50_000 / 8
