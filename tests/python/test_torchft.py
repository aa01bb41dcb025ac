"""gradwire.torch.torchft on a real Lighthouse. torchft listens on all interfaces, so all is in namespaces."""

import importlib.util
import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sealed import run_sealed

ROOT = Path(__file__).resolve().parents[2]
QUORUMS = int(os.environ.get("GRADWIRE_QUORUMS", "10"))
BEGUN = {"kind": "begun", "process": 0, "step": 0, "quorum": 1, "ranks": 2, "fresh": False, "residual": [0.0]}

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="torchft is not installed")


@pytest.fixture(scope="module", autouse=True)
def preloaded():
    """Only the fork server pays for the imports."""
    os.environ.setdefault("RUST_LOG", "warn")
    modules = ["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest", "gradwire.torch.torchft"]
    multiprocessing.set_forkserver_preload(modules)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


def job(name, *arguments, **options):
    return run_sealed("torchft_jobs", name, *arguments, **options)


def audit(reports):
    return runpy.run_path(ROOT / "bench/churning/audit.py")["audit_messages"](reports)


def assert_equal_weights(reports):
    for name, weight in reports[0]["weights"].items():
        assert all(np.array_equal(report["weights"][name], weight) for report in reports), name


def assert_law(reports):
    owed, held = (sum(report[key] for report in reports) for key in ("owed", "held"))
    assert np.linalg.norm(owed - held) < 1e-4 * np.linalg.norm(held)


@pytest.mark.parametrize("shards", [1, 2], ids=["ddp", "sharded"])
def test_a_refused_step_is_undone_only_if_all_have_refused_it(device, shards):
    """Replica 0 alone refuses step 1, all refuse step 4, and connections break in step 5."""
    everyone = job("with_refused_steps", device, shards)
    for shard in range(shards):
        reports = everyone[shard::shards]
        assert_equal_weights(reports)
        assert np.abs(reports[0]["weights"]["rare"]).min() > 0
        for number, report in enumerate(reports):
            caught_up = (2, number == 0, False)
            assert report["changes"] == [(0, False, False), caught_up, (4, False, False), (5, False, False)]
            assert report["steps"] == 7
        assert_law(reports)


@pytest.mark.parametrize("is_overdue", [False, True], ids=["by_its_owner", "by_a_deadline"])
def test_no_replica_commits_a_step_in_which_one_was_aborted(is_overdue):
    """With a stand-in for NCCL. Replica 1 is aborted, 0 gets garbage without an error, and 2 sees nothing."""
    reports = job("with_an_abort", is_overdue)
    assert_equal_weights(reports)
    assert_law(reports)
    for report in reports:
        assert (report["changes"], report["steps"]) == ([(0, False, False), (1, False, False)], 2)


@pytest.mark.parametrize(
    ("shards", "others_go_on"), [(1, True), (2, True), (1, False)], ids=["level", "level-sharded", "ahead"]
)
def test_a_replica_that_commits_a_step_which_the_others_give_up(device, shards, others_go_on):
    """torchft would not heal it if it is level. If it is ahead, the others have undone what it used."""
    everyone = job("with_a_fork", device, shards, others_go_on)
    starts_afresh = [False, False, True] if others_go_on else [True, True, False]
    for reports in (everyone[shard::shards] for shard in range(shards)):
        assert_equal_weights(reports)
        assert [report["changes"][-1] for report in reports] == [(3, each, each) for each in starts_afresh]


def test_new_processes_take_the_place_of_a_sharded_replica_that_was_killed(device):
    """Replica 2 dies in step 3, the others take that step alone, and replica 3 joins them for step 4."""
    everyone = job("with_a_death", device)
    for first, second, dead, new in (everyone[shard::2] for shard in range(2)):
        assert_equal_weights([first, second, new])
        assert first["changes"][-2:] == second["changes"][-2:] == [(3, False, False), (4, False, False)]
        assert new["changes"] == [(4, True, True)]
        assert first["held_at_4"].any() and not new["held_at_4"].any()
        assert dead["held"].any()
        assert_law([first, second, dead, new])  # What the dead replica held is written off.


def test_descriptors_threads_and_memory_stay_flat(device):
    # torchft's store keeps each quorum's keys, and malloc's caches take a while to fill.
    slack = (128 + QUORUMS) << 10 if device == "cpu" else 1 << 20
    for regroups, (before, after) in job("with_many_quorums", device, QUORUMS, deadline=200 + 3 * QUORUMS):
        assert regroups > QUORUMS
        # A server's thread may still be ending, with its connection.
        assert np.all(np.subtract(after, before) <= [2, 2, slack]), (before, after)


def test_mistakes_are_refused_and_a_wrong_newcomer_harms_only_itself():
    assert_equal_weights(job("with_mistakes"))


def test_the_example_survives_a_death():
    pattern = r"accuracy (\S+), sent (\d+) bytes in place of (\d+) in (\d+) steps, checksum (\S+)"
    accuracy, sent, dense, steps, checksums = np.array(re.findall(pattern, job("example")), float).T
    assert len(checksums) == 3 and len(set(checksums)) == 1
    assert min(accuracy) > 0.4  # Chance gives 0.125.
    assert np.all(sent < dense / 8) and 0 < min(steps) <= 30


@pytest.mark.parametrize(("left", "violations"), [(0.5, 0), (1.0, 1)], ids=["once", "twice"])
def test_the_audit_sees_a_message_that_stays_in_a_residual(left, violations):
    """Both replicas send 2.5, and only the first commits."""
    reports = [
        report | {"process": process}
        for process, after in enumerate([0.5, left])
        for report in (
            BEGUN,
            {"kind": "gradient", "gradient": [3.0]},
            BEGUN | {"step": 1, "residual": [after]},
        )
    ]
    reports.insert(2, {"kind": "committed", "process": 0, "result": [2.5], "residual": [0.5]})
    counts = audit(reports)
    assert (counts["steps_checked"], counts["caught_up"], counts["violations"]) == (1, 1, violations)


@pytest.mark.parametrize("start", [{"process": 1}, {"fresh": True}], ids=["new", "fresh"])
def test_the_audit_sees_a_replica_that_starts_with_a_residual(start):
    later = BEGUN | {"step": 1, "residual": [0.5]}
    assert audit([BEGUN, later, BEGUN | start])["violations"] == 0
    assert audit([BEGUN, later, later | start])["violations"] == 1


def test_replicas_on_four_hosts_are_killed_and_frozen(device):
    command = [ROOT / "launch/cluster", "--hosts", "4", "--rate", "1gbit", "--", sys.executable]
    command += [ROOT / "bench/churn.py", f"--device={device}", "--events=2", "--recovery=30"]  # CI is busy.
    # A GPU's replica takes longer to come back, and NCCL to connect.
    command += ["--steps=30", "--timeout=2"] if device == "cpu" else ["--steps=60", "--timeout=4"]
    command += ["--layers=1", "--width=64", "--context=8", "--tolerance=0.03"]  # So short a run is noisy.
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=400)
    if done.returncode == 125:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    figures = json.loads(done.stdout)
    assert figures["steps_checked"] >= 28 and figures["undone"] > 0 and figures["freezes_noticed"] == 1
    assert figures["loss"] < 5  # Chance gives 5.5.
