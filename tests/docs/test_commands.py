"""Runs the manual's quick commands of the program. In all others it checks the scripts and flags."""

import functools
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
from pages import ROOT, blocks_to_run

PROGRAM = Path(os.environ.get("GRADWIRE_PROGRAM", ROOT / "build/bin/gradwire")).resolve()
QUICK = {"convert", "decode", "encode", "info", "inspect", "plan", "replay"}
LAUNCHERS = {"launch/cluster", "launch/mpirun", "launch/slurm"}

# Other projects' programs, whose own flags are not checked. The first kind starts a command.
STARTERS = {"mpirun", "python", "python3", "sbatch", "torchrun"}
TOOLS = {
    "apt-get",
    "c++",
    "cc",
    "cd",
    "cmake",
    "cpack",
    "ctest",
    "export",
    "git",
    "pip",
    "pkg-config",
    "source",
    "sudo",
}


def commands_of(block):
    text = re.sub(r"\$\(command -v (\S+)\)", r"\1", block.code.replace("\\\n", " "))
    commands = [shlex.split(part, comments=True) for part in re.split(r"\n| && ", text)]
    return [words for words in commands if words]


def in_checkout(word):
    """The checkout's name for an installed program."""
    return re.sub(r"^gradwire-", "launch/", word).removeprefix("build/bin/").removeprefix("./")


def is_ours(word):
    return in_checkout(word) == "gradwire" or (ROOT / in_checkout(word)).is_file()


def run(words, folder=None):
    job = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)
    assert job.returncode == 0, f"{words}: {job.stderr}"
    return job.stdout


@functools.cache
def help_of(*command):
    return run([*command, "--help"])


def check_flags(words, known):
    for flag in [word.partition("=")[0] for word in words if word.startswith("--") and word != "--help"]:
        assert re.search(rf"{flag}(?![\w-])", known), f"{flag} is unknown in {words}"


def check_program(arguments, folder):
    subcommand = arguments[: 2 if arguments[0] == "bench" else 1]
    assert " ".join(subcommand) in help_of(PROGRAM, *subcommand), f"there is no subcommand {subcommand}"
    check_flags(arguments, help_of(PROGRAM, *subcommand))
    if arguments[0] in QUICK:
        run([PROGRAM, *arguments], folder)


def check(words, folder):
    while re.match(r"\w+=", words[0]):
        words = words[1:]
    name, arguments = in_checkout(words[0]), words[1:]
    if name == "gradwire":
        check_program(arguments, folder)
    elif name in LAUNCHERS:
        end = arguments.index("--") if "--" in arguments else 0
        check_flags(arguments[:end], help_of(ROOT / name))
        check([word for word in arguments[end:] if word != "--"], folder)
    elif name in STARTERS:
        starts = [at for at, word in enumerate(arguments) if is_ours(word)]
        assert starts or "-m" in arguments, f"{words} starts nothing of this project's"
        if starts:
            check(arguments[starts[0] :], folder)
    elif name in TOOLS:
        options = "".join(path.read_text() for path in (ROOT / "cmake").glob("*.cmake"))
        assert all(option in options for option in re.findall(r"-D(GRADWIRE_\w+)", " ".join(arguments)))
    else:
        assert is_ours(name), f"{name} is neither a script of this project nor a known tool"
        if name == "launch/demo":
            check_flags(arguments, help_of(PROGRAM, "train"))
        elif name != "tests/run":  # Its flags are CTest's.
            check_flags(arguments, (ROOT / name).read_text())  # Some would import PyTorch for --help.


@pytest.fixture
def folder(tmp_path):
    """Holds the files that blocks take for granted. If a new block needs another, add it here."""
    values = np.random.default_rng(1).standard_normal((3, 2000), np.float32)
    for name in ("grad.npy", "grads0.npy"):
        np.save(tmp_path / name, values)
    run([PROGRAM, "convert", "grad.npy", "coefficients.bin"], tmp_path)
    return tmp_path


@pytest.mark.parametrize("block", blocks_to_run("sh"), ids=str)
def test_its_commands_work(block, folder):
    for words in commands_of(block):
        check(words, folder)


@pytest.mark.parametrize(
    "line",
    [
        "gradwire trian",
        "gradwire bench exchnage",
        "gradwire train --epoch 1",
        "gradwire encode missing.npy out.gw",
        "mpirun -np 2 gradwire train --bit 1",
        "gradwire-cluster --host 2 -- gradwire info",
        "torchrun examples/missing.py",
        "bench/step_time.py --output rows.jsonl",
        "cmake -B build -DGRADWIRE_GPU=ON",
        "launch/missing",
    ],
)
def test_a_wrong_command_is_caught(line, tmp_path):
    with pytest.raises(AssertionError):
        check(line.split(), tmp_path)
