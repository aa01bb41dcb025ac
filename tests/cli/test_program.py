"""What all subcommands share: help, usage errors, the job and its placement. Also `info`."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

REPLAY = ("replay", "in.npy", "--out", "out{rank}.npy")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(autouse=True)
def _input_file(tmp_path):
    np.save(tmp_path / "in.npy", np.ones((1, 3), np.float32))


def test_every_subcommand_has_help_with_an_example(gradwire):
    def below(*words):
        listing = gradwire.text(*words, "--help").partition("Subcommands:")[2]
        members = re.findall(r"^  (\w+)  ", listing, re.MULTILINE)
        return [name for member in members for name in below(*words, member)] or [" ".join(words)]

    names = below()
    assert {"info", "train", "replay", "bench codec"} <= set(names)
    for name in names:
        usage, example = gradwire.text(*name.split(), "--help").split("Example:")
        assert "--json" in usage
        assert f"gradwire {name}" in example
        for flag in re.findall(r"--[a-z-]+", example):
            assert flag in usage


def test_help_comes_once_under_mpirun(gradwire):
    assert gradwire.text("replay", "--help", ranks=2) == gradwire.text("replay", "--help")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((), "subcommand is required"),
        (("fly",), "fly"),
        (("info", "--colour"), "--colour"),
        (("replay", "in.npy"), "--out is required"),
        (("replay", "in.npy", "--out", ""), "--out: the value is empty"),
        ((*REPLAY, "--bits", "9"), "--bits: expected a number from 0.02 to 8, found '9'"),
        ((*REPLAY, "--bits", "nan"), "found 'nan'"),
        ((*REPLAY, "--bits", "1,5"), "found '1,5'"),
        ((*REPLAY, "--device", "tpu"), "--device: expected one of auto, cpu, cuda, found 'tpu'"),
        ((*REPLAY, "--timeout", "0"), "--timeout: expected a number from 0.1 to 1000000, found '0'"),
        ((*REPLAY, "--ranks-per-node", "0"), "--ranks-per-node: expected a whole number from 1"),
        ((*REPLAY, "--exchange", "ring"), "expected one of auto, gather, sharded, two-level, dense"),
    ],
    ids=range(12),
)
def test_usage_errors_name_the_cause(gradwire, args, cause):
    result = gradwire.run(*args)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_an_error_of_all_ranks_comes_once(gradwire):
    assert gradwire.error(*REPLAY, "--bits", "0", ranks=3).startswith("--bits: expected")


def test_a_failed_rank_ends_ranks_that_wait_for_it_elsewhere(gradwire):
    gradwire.path = gradwire.path.parent / "tests/stalled_job"
    result = gradwire.run(ranks=3, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith("gradwire: rank 2: the disk is gone\n")


@pytest.mark.parametrize(
    ("second", "causes"),
    [
        (("info",), ["subcommand", "replay on ranks 0-1; info on rank 2"]),
        ((*REPLAY, "--device", "cpu"), ["--device", "auto on ranks 0-1; cpu on rank 2"]),
        ((*REPLAY, "--bits", "0.25"), ["bits", "0.25", "rank 2"]),
        ((*REPLAY, "--save", "saved"), ["--save", "nothing on ranks 0-1; a directory on rank 2"]),
        ((*REPLAY, "--bits", "many"), ["rank 2: --bits"]),
    ],
    ids=["subcommand", "device", "bits", "save", "usage"],
)
def test_ranks_with_different_arguments(gradwire, second, causes):
    result = gradwire.run(*REPLAY, ":", "-np", 1, gradwire.path, *second, ranks=2, env=NO_GPU)
    assert result.returncode in (1, 2)
    for cause in causes:
        assert cause in result.stderr


def test_a_full_stdout_is_an_error(gradwire):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([gradwire.path, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert "cannot write to stdout" in result.stderr


def test_info_agrees_with_the_machine(gradwire, info):
    assert gradwire.text("--version") == f"gradwire {info['version']}\n"
    has_avx2 = {"avx2", "fma", "f16c", "bmi2"} <= set(Path("/proc/cpuinfo").read_text().split())
    assert info["cpu"]["simd"] == ("avx2" if has_avx2 else "none")
    assert re.search(r"\d+\.\d+", info["mpi"]["version"])
    assert info["cuda"]["available"] == bool(info["cuda"]["gpus"])


def test_info_says_why_something_is_unavailable(gradwire):
    info = gradwire.json("info", ranks=2, env=NO_GPU)
    table = gradwire.text("info", env=NO_GPU)
    assert info["ranks"] == 2
    for component in ("cuda", "nccl"):
        assert not info[component]["available"]
        assert "unavailable: " + info[component]["why_unavailable"] in table


def test_ranks_split_the_cores(gradwire):
    def threads(**options):
        return gradwire.json("info", env={"OMP_NUM_THREADS": None}, **options)["cpu"]["threads"]

    alone = threads()
    assert 1 <= alone <= len(os.sched_getaffinity(0))
    assert threads(ranks=2, mpirun=["--bind-to", "none"]) == max(1, alone // 2)
    assert threads(ranks=1, mpirun=["--use-hwthread-cpus", "--bind-to", "hwthread"]) == 1
    assert gradwire.json("info", env={"OMP_NUM_THREADS": "7,1"})["cpu"]["threads"] == 7


def test_placement_without_a_gpu(gradwire):
    report = gradwire.json(*REPLAY, ranks=2, env=NO_GPU)
    assert [report[key] for key in ("ranks", "device", "transport", "shared_gpu")] == [2, "cpu", "mpi", False]
    assert "--device cuda needs a GPU: " in gradwire.error(*REPLAY, "--device", "cuda", ranks=2, env=NO_GPU)
    assert "nccl needs a GPU: " in gradwire.error(*REPLAY, "--transport", "nccl", env=NO_GPU)
    assert "--device is cpu" in gradwire.error(*REPLAY, "--transport", "nccl", "--device", "cpu")


def test_cuda_is_chosen_and_a_shared_gpu_goes_through_mpi(gradwire):
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    report = gradwire.json(*REPLAY, ranks=2, env={"CUDA_VISIBLE_DEVICES": first_gpu})
    assert [report[key] for key in ("device", "transport", "shared_gpu")] == ["cuda", "mpi", True]


def test_cuda_on_some_ranks_only_is_announced(gradwire):
    blind = ("env", "CUDA_VISIBLE_DEVICES=", gradwire.path, *REPLAY)
    result = gradwire.run(*REPLAY, ":", "-np", 1, *blind, ranks=1)
    assert result.returncode == 0, result.stderr
    assert "no GPU for rank 1" in result.stderr
    assert "on cpu over mpi" in result.stdout


def test_the_program_starts_without_cublas_and_cusolver(gradwire):
    loaded = gradwire.run("--help", env={"LD_DEBUG": "files"}).stderr
    assert "libopenblas" in loaded
    assert "libcublas" not in loaded
    assert "libcusolver" not in loaded
