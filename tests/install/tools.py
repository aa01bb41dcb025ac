import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["GRADWIRE_BUILD_DIR"])
CMAKE = os.environ["CMAKE_COMMAND"]
VERSION = os.environ["GRADWIRE_VERSION"]
GREETING = f"gradwire {VERSION}\n"


def run(*command, cwd=None, **variables):
    environment = os.environ | {"LC_ALL": "C"} | variables
    result = subprocess.run(
        command,
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"{', '.join(missing)} not found; launch/setup packaging installs it")


def info(prefix):
    return json.loads(run(prefix / "bin/gradwire", "info", "--json"))


def library_folder(prefix):
    return next(prefix.rglob("libgradwire.so")).parent


def build_project(project, *options):
    """Returns the build folder."""
    run(CMAKE, "-S", project, "-B", project / "build", "-G", "Ninja", *options)
    run(CMAKE, "--build", project / "build", "--parallel", str(len(os.sched_getaffinity(0))))
    return project / "build"
