"""What launch/setup tells a user who may not install, on a machine that has almost nothing."""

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
