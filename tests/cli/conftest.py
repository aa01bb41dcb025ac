"""Runs the gradwire program as a user would, alone or under mpirun."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from skipping import ON_THIS_HOST, PROGRAM, info, pytest_runtest_setup  # noqa: F401

MPIRUN = os.environ.get("GRADWIRE_MPIRUN", "mpirun")

CPU = ("--device", "cpu")
CUDA_NCCL = ("--device", "cuda", "--transport", "nccl")
PLACES = [
    pytest.param(CPU, id="cpu"),
    pytest.param(("--device", "cuda", "--transport", "mpi"), id="cuda-mpi"),
    pytest.param(CUDA_NCCL, id="cuda-nccl"),
]

# Any user, any number of cores, and no traffic beyond loopback.
ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    **ON_THIS_HOST,
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_DEBUG": "WARN",  # It prints to stdout, which must stay one JSON document.
}


def _not_json(constant):
    raise AssertionError(f"{constant} is not JSON")


def _environment(changes):
    variables = {**os.environ, **ENVIRONMENT, **(changes or {})}
    return {name: value for name, value in variables.items() if value is not None}


class Job:
    """An mpirun in the background, whose ranks a test can signal. Each leaves its process id in a file."""

    PATIENCE = 60

    def __init__(self, folder, command, ranks, env, env_of):
        self.files = Path(tempfile.mkdtemp(dir=folder))
        words = []
        for rank in range(ranks):
            note_id = (
                "sh",
                "-c",
                'echo $$ > "$0.new" && mv "$0.new" "$0" && exec "$@"',
                self.files / str(rank),
            )
            variables = (f"{name}={value}" for name, value in env_of.get(rank, {}).items())
            words += [":", "-np", 1, *note_id, "env", *variables, *command]
        with (self.files / "stdout").open("w") as stdout, (self.files / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                [MPIRUN, *map(str, words[1:])],
                cwd=folder,
                env=_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    def _output(self, name):
        return (self.files / name).read_text(errors="replace")

    def wait_until(self, condition):
        deadline = time.monotonic() + self.PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self._output("stderr")
            time.sleep(0.005)

    def wait_for_text(self, text, or_end=False):
        self.wait_until(lambda: self.process.poll() is not None or text in self._output("stderr"))
        assert or_end or text in self._output("stderr"), self._output("stderr")

    def rank_state(self, rank):
        """One of "unborn", "gone" and the kernel's letter, which is "T" for a stopped process."""
        if not (self.files / str(rank)).exists():
            return "unborn"
        try:
            state = Path(f"/proc/{int(self._output(str(rank)))}/stat").read_text().rpartition(") ")[2][0]
        except (FileNotFoundError, ProcessLookupError):
            return "gone"
        return "gone" if state == "Z" else state

    def signal_rank(self, rank, number):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(self._output(str(rank))), number)

    def finish(self):
        """Waits for mpirun, and returns the CompletedProcess."""
        self.wait_until(lambda: self.process.poll() is not None)
        outputs = (self._output("stdout"), self._output("stderr"))
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, *outputs)


class Program:
    """`ranks=None` runs without mpirun. In `env`, None removes a variable."""

    def __init__(self, folder):
        self.folder = folder
        self.path = PROGRAM
        self.jobs = []

    def start(self, *args, ranks, env=None, env_of=None):
        """Returns a Job. `env_of` holds variables for single ranks."""
        self.jobs.append(Job(self.folder, (self.path, *args), ranks, env, env_of or {}))
        return self.jobs[-1]

    def fault(self, moment, number):
        """The variables with which a rank signals itself at one of the moments in faults.cpp."""
        library = (self.path.parent / "tests/libfaults.so").resolve(strict=True)
        folders = filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])
        return {
            "LD_PRELOAD": library.name,  # A path would be split at its spaces.
            "LD_LIBRARY_PATH": os.pathsep.join(folders),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
            "FAULT_MOMENT": moment,
            "FAULT_SIGNAL": str(int(number)),
        }

    def run(self, *args, ranks=None, mpirun=(), under=(), env=None, timeout=120):
        """Returns the CompletedProcess, whatever its status. `under` is a command that runs the rest."""
        launcher = [] if ranks is None else [MPIRUN, "-np", ranks, *mpirun]
        command = [str(word) for word in (*under, *launcher, self.path, *args)]
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env=_environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="surrogateescape",
        ) as process:
            try:
                stdout, stderr = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                process.terminate()  # Unlike SIGKILL, this lets mpirun end its ranks.
                raise
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def text(self, *args, **options):
        """Expects success, and returns stdout."""
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *args, **options):
        """Adds --json, and expects success and exactly one strict JSON document."""
        text = self.text(*args, "--json", **options)
        return json.loads(text.encode("utf-8"), parse_constant=_not_json)

    def error(self, *args, **options):
        """Expects a failure that is no crash, with empty stdout and one message, which it returns."""
        result = self.run(*args, **options)
        assert result.returncode in (1, 2), result
        assert result.stdout == ""
        messages = [line for line in result.stderr.splitlines() if line.startswith("gradwire: ")]
        assert len(messages) == 1, result.stderr
        return messages[0].removeprefix("gradwire: ")


@pytest.fixture
def gradwire(tmp_path):
    """The program, with the test's tmp_path as its working directory."""
    program = Program(tmp_path)
    yield program
    for job in program.jobs:
        job.process.terminate()
    for job in program.jobs:
        job.finish()
