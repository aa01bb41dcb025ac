"""A test that does not run must not look like one that passed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OUTCOMES = os.environ["GRADWIRE_OUTCOMES"]
MPIRUN = os.environ["GRADWIRE_MPIRUN"]
PYTEST = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SKIPPED = 77

CASES = """
import pytest
def test_passes(): pass
def test_fails(): assert False
@pytest.mark.parametrize("device", ["a gpu"])
def test_skips(device): pytest.skip("on purpose (really)")
"""


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)


@pytest.fixture
def folder(tmp_path):
    """It holds Python tests with each outcome, under the suite's own conftest.py."""
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    return tmp_path


@pytest.mark.parametrize(
    ("selection", "status"),
    [
        ("*Passes:Outcome.Skip?", 0),
        ("-*Fails", 0),
        ("*Skips", SKIPPED),
        ("*Skips:*Fails", 1),
        ("Renamed.*", 1),
        ("*Passes:Renamed.*", 1),
        ("*Passes:*Skips-*Skips", 1),
        ("*IsOff", 1),
        ("-*", 1),
    ],
)
def test_each_pattern_of_a_googletest_filter_must_select_a_case(selection, status):
    assert run(OUTCOMES, f"--gtest_filter={selection}").returncode == status


@pytest.mark.skipif(not MPIRUN, reason="this build has no MPI")
@pytest.mark.parametrize(("selection", "status"), [("*Passes", 0), ("*Skips", SKIPPED), ("Renamed.*", 1)])
def test_so_it_must_under_mpirun(selection, status):
    assert run(MPIRUN, "-n", "3", OUTCOMES, "--mpi", f"--gtest_filter={selection}").returncode == status


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("test_cases.py -k not(fails)", 0),
        ("test_cases.py -k skips", SKIPPED),
        ("test_module.py", SKIPPED),
        ("test_cases.py -k not(passes)", 1),
        ("test_cases.py -k renamed", 5),
    ],
)
def test_pytest_tells_a_skip_from_an_empty_selection(folder, arguments, status):
    assert run(*PYTEST, *arguments.split(), cwd=folder).returncode == status


def check_skips(folder, command, allowed, output_limit=0):
    """Runs the command as CTest's entry `entry`, and then the checker on its report."""
    words = " ".join(f"[=[{word}]=]" for word in command)
    (folder / "CTestTestfile.cmake").write_text(
        f"add_test(entry {words})\nset_tests_properties(entry PROPERTIES SKIP_RETURN_CODE {SKIPPED})\n"
    )
    (folder / "allowed.txt").write_text(f"# A comment.\n\n{allowed}\n")
    options = ["--output-junit", "report.xml", "--test-output-size-passed", str(output_limit)]
    assert run(os.environ["CTEST_COMMAND"], *options, cwd=folder).returncode == 0
    return run(sys.executable, ROOT / ".ci/skips.py", "allowed.txt", "report.xml", cwd=folder)


@pytest.mark.parametrize(
    ("command", "case"),
    [
        ([OUTCOMES, "--gtest_filter=*Passes:*Skips"], "Outcome.Skips"),
        ([OUTCOMES, "--gtest_filter=*Skips"], "Outcome.Skips"),
        ([OUTCOMES, "--gtest_filter=-*Skips:*Fails"], "Outcome.DISABLED_IsOff"),
        ([*PYTEST, "test_cases.py", "-k", "not fails"], "test_cases.py::test_skips[a?gpu]"),
        ([*PYTEST, "-k", "passes"], "test_module.py"),
        (["sh", "-c", f"exit {SKIPPED}"], "-"),
    ],
    ids=["one case", "all cases", "disabled", "one Python case", "a Python module", "a silent entry"],
)
def test_a_skip_fails_ci_unless_the_list_has_its_entry_and_its_case(folder, command, case):
    refused = check_skips(folder, command, f"other {case}\nentry Other.*")
    assert refused.returncode == 1
    assert refused.stdout.startswith("entry: ") and "1 of 1 skips" in refused.stdout
    assert check_skips(folder, command, f"ent* {case}").returncode == 0


def test_a_run_without_skips_needs_no_list(folder):
    assert check_skips(folder, [OUTCOMES, "--gtest_filter=*Passes"], "").returncode == 0


def test_a_report_that_may_hide_a_skip_is_refused(folder):
    result = check_skips(folder, [OUTCOMES, "--gtest_filter=*Passes:*Skips"], "", output_limit=20)
    assert result.returncode == 1 and "lacks part of the output of entry" in result.stderr


def test_a_wrong_line_of_the_list_is_refused(folder):
    result = check_skips(folder, ["true"], "entry")
    assert result.returncode == 1 and "'entry' is not a pattern" in result.stderr
