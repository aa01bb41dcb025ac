"""Runs the launchers as a user would, and finds the processes that they start."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

HERE = Path(__file__).resolve().parent
LAUNCH = HERE.parents[1] / "launch"
MPIRUN = LAUNCH / "mpirun"
DEADLINE = 180

SECOND_MPI = os.environ.get("GRADWIRE_SECOND_MPI")
# Goes in front of the program. Open MPI 5's library has the ABI of version 4.
WITH_ITS_LIBRARY = (
    ["env", f"LD_LIBRARY_PATH={SECOND_MPI}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")]
    if SECOND_MPI
    else []
)


def wait_until(condition, what):
    end = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < end, f"gave up waiting until {what}"
        time.sleep(0.02)


def cluster(hosts, *command, rate="1gbit", ranks_per_host=1):
    options = ["--hosts", hosts, "--rate", rate, "--ranks-per-host", ranks_per_host]
    return [LAUNCH / "cluster", *options, "--", *command]


def on_this_host(folder):
    """launch/mpirun on loopback. Jobs that share a temporary folder can remove it under each other."""
    return [MPIRUN, "--interface", "lo", "--mca", f"orte_tmpdir_base={folder}"]


def on_host0(script, others="true"):
    """A command for three hosts: `script` on host0, as if its user had just logged in."""
    login = 'exec env -i PATH="$PATH" HOME="$PWD" TMPDIR=/dev/shm sh -ec "$0"'
    return cluster(3, "sh", "-ec", f"{others}; [ $RANK != 0 ] || {login}", script)


# Like ssh between the hosts of launch/cluster, it takes a host and a command, and passes on no environment.
LOG_IN = 'cd /; exec env -i PATH="$PATH" HOME=/dev/shm TMPDIR=/dev/shm /dev/shm/cluster/enter'


def taking_turns():
    """Goes in front of a command. Its processes share a core, and one that wakes up preempts no other."""
    return ["taskset", "--cpu-list", min(os.sched_getaffinity(0)), "chrt", "--batch", 0]


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def first_on_path(folder):
    """An environment in which the folder's scripts stand in for programs."""
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def cut_off(host):
    """A shell command for any rank. The switch forgets the host's port, so frames vanish without an error."""
    return f"PATH=$PATH:/usr/sbin:/sbin nsenter -t 1 -n ip link set host{host} nomaster"


class Job:
    """A running command. Its descendants inherit a mark in their environment. Output goes to files."""

    def __init__(self, command, folder, env=None, stdin=""):
        self.mark = uuid.uuid4().hex
        self.files = [folder / f"{self.mark}.{name}" for name in ("in", "out", "err")]
        self.files[0].write_text(stdin)
        with self.files[0].open() as source, self.files[1].open("w") as out, self.files[2].open("w") as err:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env={**os.environ, "GRADWIRE_TEST_JOB": self.mark, **(env or {})},
                stdin=source,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self.files[1].read_bytes().decode()

    @property
    def stderr(self):
        return self.files[2].read_text(errors="replace")

    def wait(self):
        """Returns the exit status."""
        return self.process.wait(DEADLINE)

    def output(self):
        """Expects success, and returns stdout."""
        assert self.wait() == 0, self.stderr
        return self.stdout

    def refusal(self):
        """Expects the status of bad input and one line on stderr alone, which it returns."""
        assert (self.wait(), self.stdout, self.stderr.count("\n")) == (2, "", 1), self.stderr
        return self.stderr

    def wait_until(self, condition, what):
        """Fails if the job ends first."""
        wait_until(lambda: condition() or self.process.poll() is not None, what)
        assert condition(), self.stderr

    def processes(self):
        """The /proc folders of those that are alive."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in (folder / "environ").read_bytes():
                    found.append(folder)
        return found


# Words that a shell, or mpirun itself, would like to read.
AWKWARD = [
    "two words",
    "",
    'it\'s "quoted"',
    "$HOME `id` \\ * ; &",
    "line\nbreak",
    ":",
    "--mca",
    "a",
    "b",
    "é",
]
DESCRIBE = [sys.executable, "-S", HERE / "describe_rank.py"]


def descriptions(folder):
    """What DESCRIBE found, by rank."""
    count = len(list(folder.glob("rank*.json")))
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(count)]


def variables(ranks, *names):
    return [tuple(rank["environment"].get(name) for name in names) for rank in ranks]
