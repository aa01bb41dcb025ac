"""launch/slurm. The cases with real_slurm in their name start a Slurm on the hosts of launch/cluster."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from launching import (
    AWKWARD,
    DEADLINE,
    DESCRIBE,
    HERE,
    LAUNCH,
    cluster,
    descriptions,
    variables,
    write_script,
)
from skipping import PROGRAM

SCRIPT = LAUNCH / "slurm"
FUNCTIONS = """
await() { until eval "$1"; do sleep 0.2; done; }
ended() { [[ -z $(squeue --noheader --jobs "$1") ]]; }
"""


def test_it_refuses_to_run_outside_a_job(start):
    assert "submit this script with sbatch" in start([SCRIPT, "true"], env={"SLURM_JOB_ID": ""}).refusal()


@pytest.fixture
def slurm(namespaces, start):
    """Runs a bash script on the controller of two nodes, and returns its output."""
    programs = ("slurmctld", "slurmd", "sbatch", "munged")
    if os.geteuid() != 0 or not all(shutil.which(name, path="/usr/bin:/usr/sbin") for name in programs):
        pytest.skip("this needs root and the packages slurmctld, slurmd, slurm-client and munge")

    def run(script):
        job = start(cluster(3, HERE / "slurm_node.sh", FUNCTIONS + script))
        job.process.wait(2 * DEADLINE)  # A requeued job starts twice.
        return job.output()

    return run


def submit(*command, ranks_per_node=2, options=(), script=SCRIPT):
    """Sets $job. The output goes to the file out<job>; the first job is 1."""
    options = [
        "--parsable",
        "--nodes=2",
        f"--ntasks-per-node={ranks_per_node}",
        "--time=10",
        "--output=out%j",
        *options,
    ]
    return f"job=$({shlex.join(map(str, ['sbatch', *options, script, *command]))})"


def test_real_slurm_starts_the_ranks_and_reports_a_failure(slurm, tmp_path):
    words = [word for word in AWKWARD if word != ":"]  # sbatch keeps that one for itself.
    report = slurm(f"""
        {submit(*DESCRIBE, *words)}
        {submit("sh", "-c", "[ $RANK != 3 ] || exit 7; sleep 1000")}
        await "ended 1 && ended 2"; scontrol show jobs""")
    first, second = report.split("JobId=")[1:]
    assert "JobState=COMPLETED" in first
    assert "JobState=FAILED" in second and "Restarts=0" in second
    ranks = descriptions(tmp_path)
    assert [rank["host"] for rank in ranks] == ["host1", "host1", "host2", "host2"]
    assert variables(ranks, "LOCAL_RANK") == [("0",), ("1",)] * 2
    assert variables(ranks, "GROUP_RANK") == [(host,) for host in "0011"]
    assert "give sbatch --cpus-per-task" in (tmp_path / "out1").read_text()
    assert set(variables(ranks, "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")) == {("4", "2", "host1")}
    assert all(rank["arguments"] == words for rank in ranks)


def test_real_slurm_gives_ranks_the_master_and_all_gpus_of_their_node(slurm, tmp_path):
    slurm(f"""
        {submit(*DESCRIBE, options=["--export=PATH,SLURM_CONF,TMPDIR", "--gpus-per-task=1"])}
        await "ended $job" """)
    found = variables(descriptions(tmp_path), "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES")
    assert found == [("host1", "20001", "0,1")] * 4


def test_real_slurm_fails_a_job_whose_output_is_lost(slurm):
    report = slurm(f"""
        {submit("echo", "a report", options=["--output=/dev/full"])}
        await "ended $job"; scontrol show job $job""")
    assert "JobState=FAILED" in report and "ExitCode=1:0" in report


def test_real_slurm_tasks_that_mpi_cannot_join_are_refused(slurm, tmp_path):
    info = shlex.join([str(PROGRAM), "info", "--json"])
    script = write_script(
        tmp_path / "batch", f"{info} >alone; srun --mpi=none {info} >tasks; echo $? >status"
    )
    slurm(f'{submit(script=script)}; await "ended $job"')
    assert json.loads((tmp_path / "alone").read_text())["ranks"] == 1
    assert ((tmp_path / "tasks").read_text(), (tmp_path / "status").read_text()) == ("", "1\n")


def test_real_slurm_lets_lightning_save_and_resume(slurm, tmp_path):
    python = os.environ.get("GRADWIRE_TORCH_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import lightning"], capture_output=True).returncode != 0:
        pytest.skip("could not import 'lightning'")
    package = [f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "GRADWIRE_LIBRARY")]
    report = slurm(f"""
        {submit("env", *package, python, HERE / "lightning_fit.py", ranks_per_node=1)}
        await "[[ -e training0 && -e training1 ]] || ended $job"; scancel --batch --signal=USR1 $job
        await "ended $job"; scontrol show job $job""")
    assert "JobState=COMPLETED" in report and "Restarts=1" in report, (tmp_path / "out1").read_text()
    assert (tmp_path / "out1").read_text().count("Handling auto-requeue signal") == 1
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
    for rank in range(2):
        step, owed = map(int, (tmp_path / f"resumed{rank}").read_text().split())
        assert step >= 3 and owed > 0


def test_real_slurm_warns_ahead_of_the_limit_and_requeues(slurm, tmp_path):
    """Slurm looks at its limits every 30 s. Rank 2 saves last, so the others' exit sends it SIGTERM again."""
    save = 'trap "" TERM; sleep $((RANK == 2 ? 5 : 1)); touch saved$RANK; exit 143'
    rank = f"[ ! -e saved$RANK ] || exec echo resumed; trap '{save}' TERM; "
    report = slurm(f"""
        {submit("sh", "-c", rank + "touch up$RANK; while :; do sleep 0.1; done")}
        await "[[ -e up0 && -e up1 && -e up2 && -e up3 ]]"; scontrol update job $job TimeLimit=2
        await "ended $job"; scontrol show job $job""")
    assert "JobState=COMPLETED" in report and "Restarts=1" in report
    assert (tmp_path / "out1").read_text().splitlines().count("resumed") == 4


def test_real_slurm_resumes_training_to_the_same_weights(slurm, tmp_path):
    """The first job is warned, requeued, and then cancelled. The second finishes its work."""
    data = os.environ.get("GRADWIRE_DATA", "/usr/share/datasets/fashion-mnist")
    train = [PROGRAM, "train", "--device", "cpu", "--data", data, "--epochs", 4, "--json", "--checkpoint"]
    report = slurm(f"""
        saves() {{ find run -type f -printf '%p %T@\\n' 2>/dev/null | sort; }}
        {submit(*train, "run", ranks_per_node=1)}
        await '[[ -n $(saves) ]]'; scancel --batch --signal=USR1 $job
        await 'grep -q requeueing out1'; before=$(saves)
        await '[[ $(saves) != "$before" ]]'; scancel $job; await "ended $job"
        {submit(*train, "run", ranks_per_node=1)}
        {submit(*train, "straight", ranks_per_node=1)}
        await "ended 2 && ended 3"; scontrol show job 1""")
    assert "JobState=CANCELLED" in report and "Restarts=1" in report
    assert (tmp_path / "out1").read_text().count("rank 0: got SIGTERM") == 2
    resumed, straight = (
        json.loads("{" + (tmp_path / name).read_text().partition("{")[2]) for name in ("out2", "out3")
    )
    assert (resumed["ranks"], resumed["resumed"]["exact"], straight["resumed"]) == (2, True, None)
    assert 0 < resumed["resumed"]["steps"] < straight["steps"]
    assert resumed["weights_digest"] == straight["weights_digest"]
