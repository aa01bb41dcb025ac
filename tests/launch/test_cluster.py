"""launch/cluster. Slow endings are started together, and then checked one by one."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from launching import (
    AWKWARD,
    DESCRIBE,
    HERE,
    LAUNCH,
    cluster,
    descriptions,
    variables,
    wait_until,
    write_script,
)
from rates import BYTES, NO_RATES, SPELLINGS_OF_2500_MBIT


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--hosts 2 -- true", "--hosts and --rate are both needed"),
        ("--hosts 0 --rate 1G -- true", "--hosts must be a whole number from 1 to 64, not '0'"),
        ("--hosts 65 --rate 1G -- true", "from 1 to 64"),
        ("--hosts 2 --rate 1G --ranks-per-host 1+1 -- true", "not '1+1'"),
        ("--hosts 2 --rate 1000 -- true", "a number and a unit"),
        ("--hosts 2 --rate 1GB/s -- true", "reads as bytes"),
        ("--hosts 2 --rate 0gbit -- true", "from 1mbit to 400gbit"),
        ("--hosts 2 --rate -- true", "--rate needs a value"),
        ("--hosts 2 --rate 1G --", "no command"),
        ("--host 2", "unknown option '--host'"),
    ],
)
def test_bad_arguments_are_refused(start, arguments, cause):
    assert cause in start([LAUNCH / "cluster", *arguments.split()]).refusal()


def test_a_missing_program_is_named(start):
    job = start(cluster(2, "./absent"))
    assert job.wait() == 127
    assert "cannot run './absent'" in job.stderr


def test_ranks_get_their_host_arguments_environment_and_folder(namespaces, start, tmp_path):
    folder = tmp_path / "a folder's name"
    shutil.copytree(LAUNCH, folder / "launch")
    command = cluster(3, *DESCRIBE, *AWKWARD, ranks_per_host=2)
    env = {"ANY_NAME": AWKWARD[2], "MASTER_ADDR": "localhost", "OMPI_MCA_oob_tcp_if_include": "lo"}
    assert start([folder / "launch/cluster", *command[1:]], folder, env=env).output() == ""

    ranks = descriptions(folder)
    assert [rank["host"] for rank in ranks] == ["host0", "host0", "host1", "host1", "host2", "host2"]
    assert variables(ranks, "LOCAL_RANK") == [("0",), ("1",)] * 3
    assert variables(ranks, "GROUP_RANK") == [(host,) for host in "001122"]
    assert set(variables(ranks, "WORLD_SIZE", "LOCAL_WORLD_SIZE", "ANY_NAME")) == {("6", "2", AWKWARD[2])}
    assert len(set(variables(ranks, "NCCL_HOSTID"))) == 6
    for rank in ranks:
        assert (rank["arguments"], rank["master"]) == (AWKWARD, "10.0.0.1")
        assert {"eth0", "lo"} <= set(rank["interfaces"])
    if len(os.sched_getaffinity(0)) > 1:
        assert not set(ranks[0]["cores"]) & set(ranks[2]["cores"])


def test_rates_are_read_as_people_write_them(namespaces, start):
    rates = {"10G": "10Gbit", "2.5Gbps": "2500Mbit", "100 Mbit/s": "100Mbit"}
    show = "PATH=$PATH:/usr/sbin:/sbin tc qdisc show dev eth0"
    jobs = [start(cluster(1, "sh", "-c", show, rate=rate)) for rate in rates]
    for job, expected in zip(jobs, rates.values(), strict=True):
        assert f" rate {expected} " in job.output()


def test_rates_are_read_as_the_program_reads_them(start):
    def read(rate):
        script = 'source "$0/basics.sh"; source "$0/options.sh"; read_rate "$1"; echo $bits_per_second'
        return start(["bash", "-euc", script, LAUNCH / "parts", rate])

    assert {read(rate).output() for rate in SPELLINGS_OF_2500_MBIT} == {"2500000000\n"}
    for rate in BYTES:
        assert "reads as bytes" in read(rate).refusal()
    for rate in NO_RATES:
        assert f"not '{rate}'" in read(rate).refusal()


@pytest.mark.parametrize(
    ("hosts", "ranks_per_host", "visible", "dealt"),
    [
        (3, 1, None, ["0", "1", "2"]),
        (3, 2, None, ["0,1", "0,1", "2,3", "2,3", "0,1", "0,1"]),
        (2, 1, "GPU-b,GPU-a", ["GPU-b", "GPU-a"]),
        (1, 3, "5,7", ["5,7"] * 3),
        (2, 1, "", ["", ""]),
    ],
)
def test_the_gpus_are_dealt_out(
    namespaces, start, tmp_path, monkeypatch, hosts, ranks_per_host, visible, dealt
):
    write_script(tmp_path / "nvidia-smi", "seq 0 3")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    env = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    start(cluster(hosts, *DESCRIBE, ranks_per_host=ranks_per_host), env=env).output()
    assert [rank["environment"]["CUDA_VISIBLE_DEVICES"] for rank in descriptions(tmp_path)] == dealt


def test_open_mpi_keeps_its_files_inside_the_cluster(namespaces, start, tmp_path):
    (tmp_path / "outside").mkdir()
    script = '[ -n "$(ls /dev/shm/cluster/tmp)" ] && ls outside'
    assert start(cluster(2, "sh", "-c", script), env={"TMPDIR": str(tmp_path / "outside")}).output() == ""


def test_a_link_is_never_faster_than_its_rate_either_way(namespaces, start):
    """A slow machine cannot fail this: the bound is from below."""
    size, rate, burst = 500_000, 100e6, 18432
    for direction in ("in", "out"):
        job = start(cluster(3, sys.executable, "-S", HERE / "incast.py", direction, size, rate="100mbit"))
        assert float(job.output()) > (2 * size - burst) * 8 / rate


def test_stdin_goes_to_rank_0_and_all_output_comes_back(namespaces, start):
    text = "".join(f"{number}\r\n" for number in range(50_000))
    assert start(cluster(2, "cat"), stdin=text).output() == text


def traces():
    """What a careless run would leave on this machine."""
    mounts = [line for line in Path("/proc/self/mounts").read_text().splitlines() if "cluster" in line]
    links = [path.name for path in Path("/sys/class/net").iterdir()]
    return mounts, sorted(links), Path("/etc/hosts").read_text(), Path("/dev/shm/cluster").exists()


def test_every_ending_gives_its_status_and_leaves_nothing(namespaces, start, tmp_path):
    before = traces()
    litter = "setsid sleep 1000 & touch /dev/shm/$GRADWIRE_TEST_JOB; echo ready; "
    save = "trap 'sleep 2.5; echo saved; exit 0' TERM; "  # Longer than mpirun would wait.

    def run(script, before=""):
        return start(cluster(2, "sh", "-c", before + litter + script))

    succeeds, fails = run("true"), run("[ $RANK = 0 ] || exit 7; wait")
    interrupted, killed = run("sleep 1000"), run("wait")
    # A plain `wait` would end before the trap ran, if its child got SIGTERM first.
    terminated = run("while :; do sleep 0.1; done", before=save)
    for job, number in ((interrupted, signal.SIGINT), (terminated, signal.SIGTERM), (killed, signal.SIGKILL)):
        job.wait_until(lambda job=job: job.stdout == "ready\n" * 2, "the ranks run")
        assert len(job.processes()) > 4
        assert traces() == before
        os.killpg(job.process.pid, number)

    for job, status in ((succeeds, 0), (fails, 7), (interrupted, 130), (terminated, 0)):
        assert job.wait() == status, job.stderr
        assert job.processes() == []
        assert not Path("/dev/shm", job.mark).exists()
    assert fails.stdout.replace("ready\n", "") == ""
    assert terminated.stdout == "ready\n" * 2 + "saved\n" * 2
    wait_until(lambda: not killed.processes(), "the kernel has ended the killed job")
    assert traces() == before


def test_a_user_without_root_can_run_it(namespaces, start):
    if os.geteuid() != 0:
        pytest.skip("the other tests run without root already")
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    if subprocess.run([*nobody, "unshare", "--map-root-user", "true"], capture_output=True).returncode != 0:
        pytest.skip("this kernel gives no user namespace to others than root")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copytree(LAUNCH, folder / "launch")
        command = [*nobody, folder / "launch/cluster", *cluster(2, "hostname")[1:]]
        assert sorted(start(command, folder, env={"HOME": name}).output().split()) == ["host0", "host1"]


def test_without_namespaces_it_says_why(namespaces, start):
    """Inside a user namespace of the test's own, which may have no further ones."""
    forbid = 'echo 0 >/proc/sys/user/max_net_namespaces && exec "$@"'
    if subprocess.run(["unshare", "--map-root-user", "sh", "-c", forbid, "sh", "true"]).returncode != 0:
        pytest.skip("no user namespace with limits of its own can be made")
    job = start(["unshare", "--map-root-user", "sh", "-c", forbid, "sh", *cluster(2, "true")])
    assert job.wait() == 125
    assert "takes root with CAP_SYS_ADMIN, or a kernel that allows user namespaces" in job.stderr
