"""What the program takes from the variables of whichever launcher started it."""

import signal
from pathlib import Path

import pytest

BATCH_SCRIPT = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
EXCHANGE = ("bench", "exchange", "--elements", 1000, "--calls", 3, "--no-baseline")


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"PMI_SIZE": "2", "PMI_RANK": "1"}, "PMI_SIZE is 2"),
        ({"OMPI_COMM_WORLD_SIZE": "3"}, "OMPI_COMM_WORLD_SIZE is 3"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "SLURM_STEP_NUM_TASKS is 4"),
        ({"WORLD_SIZE": "8", "RANK": "0"}, "WORLD_SIZE is 8"),
        ({"WORLD_SIZE": "8", "RANK": "5", "SLURM_STEP_NUM_TASKS": "1"}, "WORLD_SIZE is 8"),
    ],
)
def test_a_rank_that_mpi_takes_for_the_whole_job_is_refused(gradwire, env, cause):
    message = gradwire.error(*EXCHANGE, "--device", "cpu", env=env)
    assert message.startswith(f"{cause}, but MPI started this process alone")


@pytest.mark.parametrize(
    ("env", "ranks"),
    [
        (BATCH_SCRIPT, None),
        (BATCH_SCRIPT | {"WORLD_SIZE": "4"}, None),
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40000"}, None),
        ({"SLURM_STEP_NUM_TASKS": "1", "WORLD_SIZE": "1", "RANK": "0"}, None),
        ({"SLURM_STEP_NUM_TASKS": "4", "WORLD_SIZE": "4", "RANK": "0"}, 1),
        ({"SLURM_STEP_NUM_TASKS": "2"}, 3),
    ],
)
def test_the_variables_of_an_outer_launcher_raise_no_alarm(gradwire, env, ranks):
    assert gradwire.json("info", env=env, ranks=ranks)["ranks"] == (ranks or 1)


@pytest.mark.parametrize(("device", "opened"), [("auto", True), ("cpu", False)])
def test_cuda_is_ready_when_mpi_starts(gradwire, device, opened):
    """A process that has a context has mapped the driver's unified memory."""
    fault = gradwire.fault("start", signal.SIGSTOP)
    job = gradwire.start(*EXCHANGE, "--device", device, ranks=1, env_of={0: fault})
    job.wait_until(lambda: job.rank_state(0) == "T")
    maps = Path(f"/proc/{int((job.files / '0').read_text())}/maps").read_text()
    job.signal_rank(0, signal.SIGCONT)
    assert job.finish().returncode == 0
    assert ("/dev/nvidia-uvm" in maps) == opened
