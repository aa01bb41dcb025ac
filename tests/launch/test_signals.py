"""Signals on their way through a launcher to its job."""

import os
import signal

import pytest
from launching import (
    LAUNCH,
    MPIRUN,
    cluster,
    first_on_path,
    on_this_host,
    taking_turns,
    wait_until,
    write_script,
)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("name", ["INT", "TERM", "USR1"])
def test_mpirun_gets_a_signal_once(start, tmp_path, send, name):
    """Open MPI takes a second one for an order to leave its ranks behind."""
    wait = "while [ $((rounds += heard)) -lt 10 ]; do sleep 0.1; done"
    write_script(
        tmp_path / "mpirun", f"trap 'echo {name}; heard=1' {name}; sleep 0.5; echo ready; {wait}; exit 5"
    )
    job = start([MPIRUN, "true"], env=first_on_path(tmp_path))
    job.wait_until(lambda: job.stdout == "ready\n", "mpirun runs")
    send(job.process.pid, signal.Signals[f"SIG{name}"])
    assert (job.wait(), job.stdout, job.processes()) == (5, f"ready\n{name}\n", [])


def test_two_signals_while_one_is_passed_on_leave_the_status(start, tmp_path):
    send = "kill -TERM $PPID; sleep 0.05; kill -USR1 $PPID; kill -INT $PPID"
    write_script(tmp_path / "mpirun", f"trap '' TERM USR1 INT; sleep 0.5; {send}; sleep 2; exit 5")
    job = start([MPIRUN, "true"], env=first_on_path(tmp_path))
    assert (job.wait(), job.stderr) == (5, "")


# The launcher wakes up to both the signal and the end of its child.
SIGNAL_AND_END = "trap '' {0}; sleep 0.5; kill -{0} $PPID; exit 5"
UNKNOWN_STATUS = 255


@pytest.mark.parametrize("name", ["INT", "TERM", "USR1"])
def test_a_signal_at_the_end_of_mpirun_does_not_hang_the_launcher(start, tmp_path, name):
    write_script(tmp_path / "mpirun", SIGNAL_AND_END.format(name))
    job = start([*taking_turns(), MPIRUN, "true"], env=first_on_path(tmp_path))
    assert job.wait() in (5, UNKNOWN_STATUS)
    assert job.stderr == ""


def test_a_signal_at_the_end_of_srun_leaves_its_status(start, tmp_path):
    write_script(tmp_path / "scontrol", "echo localhost")
    write_script(tmp_path / "srun", SIGNAL_AND_END.format("TERM"))
    env = {**first_on_path(tmp_path), "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "localhost"}
    job = start([*taking_turns(), LAUNCH / "slurm", "true"], env=env)
    assert (job.wait(), job.stderr) == (5, "")


def test_a_signal_at_the_end_of_a_cluster_does_not_hang_it(namespaces, start, tmp_path):
    """The launcher of this mpirun is killed, and a rank outlives it, as on a host that is cut off."""
    rank = "[ $1 != --version ] || exit; setsid sleep 1000 >&- & echo $! >/dev/shm/cluster/ranks/0"
    write_script(tmp_path / "mpirun", f"{rank}; sleep 0.5; kill -KILL $PPID; kill -TERM 1")
    for _ in range(6):  # The two meet in only some of the runs.
        job = start([*taking_turns(), *cluster(1, "true")], env=first_on_path(tmp_path))
        assert job.wait() in (128 + signal.SIGKILL, UNKNOWN_STATUS), job.stderr


def test_signals_reach_the_ranks(mpi, start, tmp_path):
    rank = "trap 'echo heard' USR1; echo ready; while :; do sleep 0.1; done"
    job = start([*on_this_host(tmp_path), "sh", "-c", rank])
    job.wait_until(lambda: job.stdout == "ready\n", "the rank runs")
    job.process.send_signal(signal.SIGUSR1)
    job.wait_until(lambda: "heard\n" in job.stdout, "the rank has the signal")
    job.process.terminate()
    assert job.wait() != 0
    wait_until(lambda: not job.processes(), "all processes have ended")


def test_mpirun_does_not_outlive_a_killed_launcher(start, tmp_path):
    write_script(tmp_path / "mpirun", "echo ready; exec sleep 1000")
    job = start([MPIRUN, "true"], env=first_on_path(tmp_path))
    job.wait_until(lambda: job.stdout == "ready\n", "mpirun runs")
    job.process.kill()
    wait_until(lambda: not job.processes(), "all processes have ended")
