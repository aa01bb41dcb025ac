"""launch/mpirun. The hosts are those of launch/cluster."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
from launching import (
    AWKWARD,
    DESCRIBE,
    LAUNCH,
    LOG_IN,
    MPIRUN,
    cluster,
    cut_off,
    descriptions,
    on_host0,
    on_this_host,
    variables,
    write_script,
)

# The first host is not the one on which mpirun starts.
HOSTFILE = "\ufeff# The racks\r\nhost2 slots=2  # two GPUs\r\n\r\n\thost0\r\nhost1 slots = 1"
needs_the_agent = pytest.mark.skipif(
    bool(re.search("[ :]", str(LAUNCH))), reason="Open MPI takes no agent from a path with a space or colon"
)


@pytest.mark.parametrize(
    ("hosts", "options", "cause"),
    [
        ("a slots=3\n", "--gpus 0,1", "a has 3 ranks, and --gpus names only 2"),
        ("a\n", "--gpus 0;1", "--gpus takes a list"),
        ("a\n", "--interface eth0,eth1", "--interface takes one name"),
        ("a\n", "--env NOT_SET_ANYWHERE", "that variable is not set"),
        ("a\n", "--env 1=2", "--env takes NAME or NAME=VALUE"),
        ("a\n", "--mca btl tcp", "--mca takes NAME=VALUE"),
        ("a\n", "--hostfile absent", "cannot read the host file 'absent'"),
    ],
)
def test_bad_input_is_refused(start, tmp_path, hosts, options, cause):
    (tmp_path / "hosts").write_text(hosts)
    assert cause in start([MPIRUN, "--dry-run", "--hostfile=hosts", *options.split(), "--", "true"]).refusal()


def test_a_path_with_a_space_gets_a_warning_in_place_of_the_agent(start, tmp_path):
    launch = shutil.copytree(LAUNCH, tmp_path / "my work/launch")
    (tmp_path / "hosts").write_text("a slots=2\n")
    line = [launch / "mpirun", "--dry-run", "--hostfile=hosts"]
    job = start([*line, "true"], env={"TMPDIR": str(tmp_path)})
    assert "plm_rsh_agent" not in job.output()
    assert "takes no agent" in job.stderr
    assert "names only 1" in start([*line, "--gpus=0", "true"]).refusal()


def test_a_dry_run_prints_no_forwarded_value(start):
    words = shlex.split(
        start([MPIRUN, "--dry-run", "--env", "TOKEN", "true"], env={"TOKEN": "hush"}).output()
    )
    assert words[words.index("TOKEN") - 1] == "-x"
    assert "hush" not in " ".join(words)


@needs_the_agent
def test_a_host_that_cannot_be_reached_is_named_in_full(namespaces, start, tmp_path):
    """Open MPI would cut both names to "gpu", and take them for one host."""
    (tmp_path / "hosts").write_text("gpu.rack-a.invalid\ngpu.rack-b.invalid\n")
    write_script(tmp_path / "ssh", "exit 255")
    line = shlex.join([str(MPIRUN), "--hostfile", "hosts", "true"])
    job = start(on_host0(f'PATH="$PWD:$PATH" {line} || echo failed'))
    assert "failed" in job.output()
    assert re.search(r"ssh cannot reach gpu\.rack-[ab]\.invalid", job.stderr)


@pytest.mark.parametrize(("ranks", "yields"), [(1, None), (2, "1")])
def test_ranks_that_outnumber_the_cores_do_not_spin(mpi, start, tmp_path, ranks, yields):
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    launcher = [*on_this_host(tmp_path), "--ranks-per-host", ranks]
    start([*one_core, *launcher, *DESCRIBE], env={"OMP_NUM_THREADS": "8"}).output()
    assert variables(descriptions(tmp_path), "OMPI_MCA_mpi_yield_when_idle") == [(yields,)] * ranks


@pytest.mark.parametrize(
    ("options", "env", "bound"),
    [
        ([], {}, False),
        (["--mca", "hwloc_base_binding_policy=hwthread"], {}, True),
        ([], {"OMPI_MCA_hwloc_base_binding_policy": "hwthread"}, True),
    ],
)
def test_ranks_are_bound_only_on_request(mpi, start, tmp_path, options, env, bound):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) == 1:
        pytest.skip("this needs two cores")
    start([*on_this_host(tmp_path), *options, *DESCRIBE], env=env).output()
    (rank,) = descriptions(tmp_path)
    assert len(rank["cores"]) == (1 if bound else len(cores))


@pytest.mark.parametrize(
    ("gpus", "seen"),
    [
        ("6,2,4", ["6,2,4"] * 3),
        ("1,1,0", ["1", "1", "0"]),
        ("MIG-a,MIG-b,MIG-c", ["MIG-a", "MIG-b", "MIG-c"]),
    ],
)
def test_the_local_rank_picks_its_gpu_from_the_list(mpi, start, tmp_path, gpus, seen):
    options = ["--ranks-per-host", 3, "--gpus", gpus]
    start([*on_this_host(tmp_path), *options, *DESCRIBE], env={"CUDA_VISIBLE_DEVICES": "7"}).output()
    assert [rank["environment"]["CUDA_VISIBLE_DEVICES"] for rank in descriptions(tmp_path)] == seen


def test_a_command_that_is_too_long_for_open_mpi_is_refused(start):
    assert "put it in a script" in start([MPIRUN, "echo", *["a-file-name"] * 12_000]).refusal()


def test_the_longest_command_starts(mpi, start, tmp_path):
    job = start([*on_this_host(tmp_path), "sh", "-c", "echo $#", "sh", *["a-file-name"] * 10_150])
    assert job.output() == "10150\n"


def test_a_full_temporary_folder_is_named(namespaces, start):
    fill = 'mkdir full; mount -t tmpfs -o size=4k tmpfs full; TMPDIR=full exec "$0" --dry-run true'
    job = start(cluster(1, "bash", "-ec", f"unset {{OMPI,PRTE}}_MCA_{{o,p}}rte_tmpdir_base; {fill}", MPIRUN))
    job.output()
    assert "'full' is nearly full" in job.stderr


def launch_line(*options):
    exports = ["export", "NCCL_DEBUG=WARN", f"NAMED={AWKWARD[3]}", "UNNAMED=1", "NODE_RANK=0"]
    options += ("--hostfile", "hosts", "--interface", "eth0", "--gpus", "5,3")
    options += ("--env", "NAMED", "--env", f"GIVEN={AWKWARD[2]}")
    return f"{shlex.join(exports)}; {shlex.join(map(str, [MPIRUN, *options, '--', *DESCRIBE, *AWKWARD]))}"


def check_ranks(folder):
    ranks = descriptions(folder)
    assert [rank["host"] for rank in ranks] == ["host2", "host2", "host0", "host1"]
    assert variables(ranks, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK") == [
        ("0", "2", "0", "0"),
        ("1", "2", "0", "0"),
        ("0", "1", "1", "1"),
        ("0", "1", "2", "2"),
    ]
    expected = {
        "CUDA_VISIBLE_DEVICES": "5,3",
        "WORLD_SIZE": "4",
        "MASTER_ADDR": "host2",
        "NCCL_DEBUG": "WARN",
        "NCCL_SOCKET_IFNAME": "=eth0",
        "OMPI_MCA_btl_tcp_if_include": "eth0",
        "NAMED": AWKWARD[3],
        "GIVEN": AWKWARD[2],
        "PATH": os.environ["PATH"],
    }
    assert set(variables(ranks, *expected)) == {tuple(expected.values())}
    assert variables(ranks, "UNNAMED") == [(None,), (None,), ("1",), (None,)]  # The others start afresh.
    assert all(rank["arguments"] == AWKWARD for rank in ranks)


@pytest.mark.parametrize("pasted", [False, True])
def test_ranks_start_as_the_host_file_says(namespaces, start, tmp_path, pasted):
    (tmp_path / "hosts").write_text(HOSTFILE)
    agent = write_script(tmp_path / "agent", f'{LOG_IN} "$@"')
    options = ["--mca", f"plm_rsh_agent={agent}"]
    script = launch_line(*options, "--dry-run") + " >line; . ./line" if pasted else launch_line(*options)
    start(on_host0(script)).output()
    check_ranks(tmp_path)


@pytest.fixture
def sshd(namespaces, tmp_path, monkeypatch):
    """A shell command that starts a server on a host, with keys for this test alone."""
    server = shutil.which("sshd", path="/usr/sbin")
    if server is None or os.geteuid() != 0:
        pytest.skip("this needs root and openssh-server")
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (tmp_path / "known").write_text("host* " + key.with_suffix(".pub").read_text())
    (tmp_path / "bin").mkdir()
    client = tmp_path / "bin/ssh"
    options = f"-F none -i {key} -oUserKnownHostsFile={tmp_path}/known -oServerAliveInterval=1"
    client.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
    client.chmod(0o755)
    monkeypatch.setenv("PATH", f"{client.parent}:{os.environ['PATH']}")
    settings = f"-f /dev/null -h {key} -oAuthorizedKeysFile={key}.pub -oStrictModes=no -oPidFile=none"
    return (
        f"mount -t tmpfs tmpfs /run; mkdir -m 755 /run/sshd; {server} {settings} -oSetEnv=TMPDIR=/dev/shm; "
        "touch up$RANK; until [ -e up0 -a -e up1 -a -e up2 ]; do sleep 0.1; done"
    )


def test_ranks_start_over_real_ssh(sshd, start, tmp_path):
    (tmp_path / "hosts").write_text(HOSTFILE)
    start(on_host0(launch_line(), others=sshd)).output()
    check_ranks(tmp_path)


@needs_the_agent
def test_a_cut_off_host_does_not_keep_mpirun_over_real_ssh(sshd, start, tmp_path):
    (tmp_path / "hosts").write_text(HOSTFILE)
    rank = (
        "touch rank$RANK; [ $RANK = 2 ] || exec sleep 1000; until [ -e rank0 ]; do sleep 0.1; done; "
        f"{cut_off(2)}; exit 3"
    )
    line = shlex.join([str(MPIRUN), "--hostfile", "hosts", "--interface", "eth0", "sh", "-c", rank])
    job = start(on_host0(f"{line} || echo failed", others=sshd))
    assert "failed" in job.output()
    assert "mpirun: ssh cannot reach host2; ending the job" in job.stderr
