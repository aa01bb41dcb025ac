"""How every run of pytest reports skips. A run that selects no test fails, with pytest's own status 5."""

import pytest

SKIPPED_STATUS = 77


def pytest_sessionfinish(session, exitstatus):
    """A run in which every case or module skipped is not a pass."""
    outcomes = session.config.pluginmanager.get_plugin("terminalreporter").stats
    nothing_failed = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    if nothing_failed and "skipped" in outcomes and "passed" not in outcomes:
        session.exitstatus = SKIPPED_STATUS


def pytest_terminal_summary(terminalreporter):
    """Names each skipped case as GoogleTest does, for .ci/skips.py. pytest's own summary names only lines."""
    for report in terminalreporter.stats.get("skipped", []):
        file, separator, case = report.nodeid.partition("::")
        reason = " ".join(report.longrepr[2].removeprefix("Skipped: ").split())
        terminalreporter.line(f"[  SKIPPED ] {file.rpartition('/')[2]}{separator}{case} ({reason})")
