"""A machine that lacks something: room on the disk, leave to write, memory, cores or GPUs."""

import os
import subprocess

import numpy as np
import pytest
from conftest import CPU
from images import make_arrays, write

REPLAY = ("replay", "in.npy", "--out", "out{rank}.npy")
TRAIN = ("train", "--data", "data", "--epochs", 1)
WRITERS = [
    ("encode", "in.npy", "a disk/old"),
    ("encode", "in.npy", "new", "--residual", "a disk/old"),
    ("decode", "message", "a disk/old"),
    ("convert", "in.npy", "a disk/old", "--format", "nd4j"),
    ("replay", "in.npy", "--out", "a disk/old", *CPU),
    ("replay", "in.npy", "--out", "new", "--save", "a disk/run", *CPU),
    (*TRAIN, "--checkpoint", "a disk/run", *CPU),
]
# A mount namespace for each command. The file that was there before is shown afterwards.
SMALL_DISK = """mount -t tmpfs -o size=$1 tmpfs 'a disk' && printf old >'a disk/old' &&
    mount -o remount,bind,$2 'a disk' && shift 2 && "$@"
status=$?; find 'a disk' -type f -exec cat {} +; exit $status"""


@pytest.fixture(autouse=True)
def _inputs(tmp_path):
    np.save(tmp_path / "in.npy", np.ones((2, 2**19), np.float32))
    write(tmp_path / "data", make_arrays())


def last_error(result):
    assert result.returncode == 1, result.stderr
    return result.stderr.splitlines()[-1]


def save_sparse(path, *shape):
    """An array of zeros that takes no room on the disk."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.truncate(file.tell() + 4 * int(np.prod(shape)))


@pytest.mark.parametrize(
    ("mode", "cause"), [("rw", "No space left on device"), ("ro", "Read-only file system")]
)
def test_a_full_or_read_only_disk_is_named_and_keeps_its_files(gradwire, tmp_path, mode, cause):
    (tmp_path / "a disk").mkdir()
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() != 0 else [])]
    if (
        subprocess.run([*unshare, "mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True).returncode
        != 0
    ):
        pytest.skip("no mount namespace can be made")
    gradwire.text("encode", "in.npy", "message")
    for args in WRITERS:
        result = gradwire.run(*args, under=[*unshare, "sh", "-c", SMALL_DISK, "sh", "64k", mode])
        assert "'a disk/" in last_error(result), args
        assert cause in last_error(result), args
        assert result.stdout == "old", args
        assert not (tmp_path / "new").exists(), args


def test_a_limit_on_file_sizes_is_an_error_and_no_signal(gradwire):
    message = gradwire.error("convert", "in.npy", "out.npy", under=["prlimit", "--fsize=10000"])
    assert message == "cannot write 'out.npy': File too large"


@pytest.mark.parametrize("args", [("encode", "in.npy", "out"), (*REPLAY, *CPU)], ids=["tool", "job"])
def test_a_report_that_cannot_be_printed_is_an_error(gradwire, args):
    message = gradwire.error(*args, under=["sh", "-c", 'exec "$@" >/dev/full', "sh"])
    assert message == "cannot write to stdout: No space left on device"


def test_no_limit_on_address_space_makes_it_hang(gradwire):
    """OpenBLAS waits for ever for the memory that it cannot map."""
    env = {"OPENBLAS_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}
    errors = ""
    for megabytes in range(100, 2000, 100):
        result = gradwire.run(*TRAIN, *CPU, under=["prlimit", f"--as={megabytes}000000"], env=env, timeout=30)
        if result.returncode == 0:
            break
        errors += result.stderr
    else:
        pytest.skip("this build, like one with a sanitizer, needs more address space than that")
    assert "raise ulimit -v" in errors


def test_arrays_too_large_for_the_host_are_refused_before_they_are_read(gradwire, tmp_path):
    """Each single allocation would be granted."""
    elements = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 7
    cause = f"out of memory: {elements} elements need about"
    save_sparse(tmp_path / "in.npy", elements)
    assert cause in gradwire.error("encode", "in.npy", "out")
    save_sparse(tmp_path / "in.npy", 0, elements)
    assert cause in gradwire.error(*REPLAY, *CPU)


def test_more_ranks_than_cores_are_reported(gradwire):
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    options = {"mpirun": ["--bind-to", "none"], "under": one_core}
    assert "more ranks than cores" in gradwire.text(*REPLAY, *CPU, ranks=2, **options)
    assert "more ranks than cores" not in gradwire.text(*REPLAY, *CPU, ranks=1, **options)


def test_cuda_with_more_ranks_than_gpus_says_so_and_trains(gradwire):
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    result = gradwire.run(*TRAIN, ranks=3, env=env)
    assert result.returncode == 0, result.stderr
    assert "3 ranks on cuda over mpi, ranks share a GPU" in result.stdout
    assert ["replicas", "equal", "yes"] in [line.split() for line in result.stdout.splitlines()]


def test_cuda_hidden_by_an_empty_variable_is_announced_or_refused(gradwire):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    for args in (REPLAY, ("bench", "codec", "--elements", 4096, "--bits", 1)):
        result = gradwire.run(*args, env=hidden)
        assert result.returncode == 0, result.stderr
        assert "the CPU, since there is no GPU" in result.stderr
        assert 'CUDA_VISIBLE_DEVICES is ""' in result.stderr
        assert 'CUDA_VISIBLE_DEVICES is ""' in gradwire.error(*args, "--device", "cuda", env=hidden)


def test_cuda_out_of_memory_names_the_gpu_and_leaves_no_output(gradwire, info, tmp_path):
    """It asks for twice what a GPU has, and so takes nothing from other programs."""
    elements = max(gpu["memory_bytes"] for gpu in info["cuda"]["gpus"]) // 2
    save_sparse(tmp_path / "in.npy", 0, elements)
    result = gradwire.run(*REPLAY, "--device", "cuda", ranks=2)
    assert (result.returncode, result.stdout) == (1, ""), result.stderr
    assert "on cuda:0 failed: out of memory" in result.stderr
    assert not list(tmp_path.glob("out*"))
    for subject in ("codec", "exchange"):
        message = last_error(gradwire.run("bench", subject, "--device", "cuda", "--elements", elements))
        assert f"out of memory: {elements} elements need about" in message
        assert "cuda:0" in message
