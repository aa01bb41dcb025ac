"""What launch/setup and tests/run do on a machine that has almost nothing."""

import shutil

import pytest
from launching import LAUNCH


@pytest.fixture
def advice(start, tmp_path):
    """Returns the lines of a failed launch/setup. The commands in `failing` exist, and do nothing."""

    def run_setup(*groups, failing):
        for name in ("awk", "bash", "dirname", "realpath"):
            (tmp_path / name).symlink_to(shutil.which(name))
        for name in failing:
            (tmp_path / name).symlink_to(shutil.which("false"))
        # Bash takes EUID from the environment.
        bare = {"PATH": str(tmp_path), "EUID": "1000", "CC": "", "CXX": "", "GRADWIRE_DATA": ""}
        job = start([LAUNCH / "setup", *groups], env=bare)
        assert job.wait() == 1
        return job.stderr.splitlines()

    return run_setup


def test_the_command_has_sudo_where_sudo_exists(advice):
    reason, command = advice("python", failing=["apt-get", "sudo"])
    assert reason.endswith("Run this, then try again:")
    assert command.startswith("  sudo apt-get update && sudo apt-get install --no-install-recommends g++")


def test_without_sudo_the_command_is_for_root(advice):
    reason, command = advice("python", failing=["apt-get"])
    assert reason.endswith("Run this as root, then try again:")
    assert command.startswith("  apt-get update && apt-get install --no-install-recommends g++")


def test_a_package_of_two_groups_is_named_once(advice):
    assert advice("program", "python", failing=["apt-get"])[1].split().count("g++") == 1


def test_an_unknown_group_is_refused(advice):
    assert advice("python", "pyhton", failing=["apt-get"]) == [
        "setup: unknown group 'pyhton'; see launch/setup --help"
    ]


@pytest.fixture
def run_tests(start, tmp_path):
    """Runs tests/run in a checkout whose other scripts only note their arguments, and returns the job."""
    (tmp_path / "tests").mkdir()
    shutil.copy(LAUNCH.parent / "tests/run", tmp_path / "tests")
    shutil.copytree(LAUNCH, tmp_path / "launch")

    def script(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def run(*options, has_torch=False, online=True, cached=""):
        (tmp_path / "build").mkdir()
        (tmp_path / "build/CMakeCache.txt").write_text(f"GRADWIRE_TORCH_PYTHON:FILEPATH={cached}\n")
        script("launch/setup", "true")
        script("launch/build", 'echo "build $*"')
        script(".ci/environment", f"echo download; exit {int(not online)}")
        script("bin/ctest", 'shift 4; echo "ctest $*"')
        script("bin/python3", f'case $2 in *find_spec*) exit {int(not has_torch)} ;; *) echo "$0" ;; esac')
        variables = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "GRADWIRE_BUILD_DIR": ""}
        job = start([tmp_path / "tests/run", *options], env=variables)
        assert job.wait() == 0, job.stderr
        return job

    return run


@pytest.mark.parametrize("cached", ["", "/moved/build/torch-env/bin/python"])
def test_tests_run_installs_pytorch_on_a_fresh_machine(run_tests, tmp_path, cached):
    assert run_tests("-R", "python", cached=cached).stdout.splitlines() == [
        "download",
        f"build all -DGRADWIRE_TORCH_PYTHON={tmp_path}/build/torch-env/bin/python",
        "ctest -R python",
    ]


@pytest.mark.parametrize(
    ("options", "machine", "python"),
    [
        ((), {"has_torch": True}, ""),
        (("-DGRADWIRE_TORCH_PYTHON=/bin/sh",), {}, "/bin/sh"),
        ((), {"cached": "/bin/sh"}, "/bin/sh"),
    ],
    ids=["python3 has it", "named", "named earlier"],
)
def test_tests_run_downloads_nothing_where_pytorch_is_at_hand(run_tests, options, machine, python):
    job = run_tests(*options, **machine)
    assert job.stdout.splitlines() == [f"build all -DGRADWIRE_TORCH_PYTHON={python}", "ctest "]


def test_offline_tests_run_runs_the_rest_and_says_what_was_skipped(run_tests):
    job = run_tests(online=False)
    assert job.stdout.splitlines() == ["download", "build all -DGRADWIRE_TORCH_PYTHON=", "ctest "]
    assert "could not be installed" in job.stderr and "-DGRADWIRE_TORCH_PYTHON=PATH" in job.stderr
