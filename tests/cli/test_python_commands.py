"""`python -m gradwire`, against the program."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from skipping import PROGRAM

LIBRARY = PROGRAM.parents[1] / "lib/libgradwire.so"
PACKAGE = {
    "PYTHONPATH": str(Path(__file__).resolve().parents[2] / "python"),
    "GRADWIRE_LIBRARY": str(LIBRARY),
}
JOB = ["--parameters", "124M", "--ranks", "16", "--link", "10gbit", "--step-ms", "130"]


def python(*words, **variables):
    command = [sys.executable, *words]
    return subprocess.run(
        command, env=os.environ | PACKAGE | variables, capture_output=True, text=True, timeout=60
    )


def module(*words, **variables):
    result = python("-m", "gradwire", *words, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--ranks-per-node=2^2 --node-link=2.5e11 --latency-us=0.5 --overlap=0 --no-shaping",
        "--ranks-per-node 5 --device cpu --codec-ms 77 --bits 0.3",
    ],
    ids=["defaults", "two_levels", "unequal_nodes"],
)
def test_plan_prints_what_the_program_prints(gradwire, flags):
    words = ["plan", *JOB, *flags.split()]
    assert module(*words) == gradwire.text(*words)
    assert module(*words, "--json") == json.dumps(gradwire.json(*words), indent=2) + "\n"


def test_info_is_the_programs_without_its_ranks_and_transports(gradwire):
    variables = {"OMP_NUM_THREADS": "3"}
    expected = gradwire.json("info", env=variables)
    for key in ("ranks", "mpi", "nccl"):
        del expected[key]
    assert json.loads(module("info", "--json", **variables)) == expected
    lines = gradwire.text("info", env=variables).splitlines()
    assert module("info", **variables).splitlines() == [
        line for line in lines if not line.startswith(("ranks", "MPI", "NCCL"))
    ]


@pytest.mark.parametrize("command", ["info", "plan"])
def test_the_flags_are_the_programs(gradwire, command):
    ours, theirs = module(command, "--help"), gradwire.text(command, "--help")
    assert set(re.findall(r"--[a-z-]+", ours)) == set(re.findall(r"--[a-z-]+", theirs))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "required: command"),
        (["train"], "invalid choice: 'train'"),
        (["plan"], "are all required"),
        (["plan", *JOB, "--rank", "2"], "unrecognized arguments: --rank"),
        (
            ["plan", *JOB, "--ranks-per-node", "0"],
            "--ranks-per-node: expected a whole number from 1 to 65536",
        ),
        (["plan", *JOB, "--overlap", "100%s"], "--overlap: expected a number from 0 to 1, found '100%s'"),
        (["plan", *JOB, "--node-link", ""], "--node-link takes a rate"),
        (["plan", *JOB, "--device", "g\udcffu"], "--device: expected one of cuda, cpu, found 'g"),
    ],
    ids=range(8),
)
def test_a_bad_command_line_is_named(words, cause):
    result = python("-m", "gradwire", *words)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_a_missing_library_is_named():
    result = python("-m", "gradwire", "info", GRADWIRE_LIBRARY="/missing/libgradwire.so")
    assert result.returncode == 1
    assert result.stderr.startswith("gradwire: cannot load gradwire's library")
