"""Usage: skips.py ALLOWED REPORT...

Fails if CTest's JUnit reports show a skip that the file ALLOWED does not list. It finds entries that were
skipped whole, and single cases inside any entry, so the reports must hold each entry's whole output.
"""

import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

# GoogleTest and tests/conftest.py print these lines. The parentheses hold a time or a reason.
SKIPPED_CASE = re.compile(r"\[  SKIPPED \] (.+?)(?:, where .*)? \(.*\)$|\[ DISABLED \] (\S+)$", re.MULTILINE)
TRUNCATED = "was removed since it exceeds the threshold"
WHOLE_ENTRY = "-"


def read_allowed(path: Path) -> list[tuple[str, str]]:
    lines = [line.split() for line in path.read_text().splitlines() if not line.startswith("#")]
    if wrong := [words for words in lines if len(words) not in (0, 2)]:
        sys.exit(f"{path}: '{' '.join(wrong[0])}' is not a pattern for entries and one for cases")
    return [(words[0], words[1]) for words in lines if words]


def read_skips(report: Path) -> Iterator[tuple[str, str, str]]:
    """Yields the entry, the case and the line that told of it."""
    entries = ElementTree.parse(report).findall("testcase")
    if not entries:
        sys.exit(f"{report} holds no test")
    for entry in entries:
        name, output = entry.attrib["name"], entry.findtext("system-out", "")
        if TRUNCATED in output and entry.attrib["status"] != "fail":
            sys.exit(f"{report} lacks part of the output of {name}; raise --test-output-size-passed")
        cases = list(SKIPPED_CASE.finditer(output))
        for case in cases:
            yield name, case[1] or case[2], case[0]
        if not cases and entry.attrib["status"] not in ("run", "fail"):
            yield name, WHOLE_ENTRY, "the whole entry did not run"


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern.replace("[", "[[]"))  # pytest's names have brackets.


def main(allowed_list: Path, reports: list[Path]) -> int:
    allowed = read_allowed(allowed_list)
    skips = [skip for report in reports for skip in read_skips(report)]
    others = [
        f"{entry}: {line}"
        for entry, case, line in skips
        if not any(matches(entry, entries) and matches(case, cases) for entries, cases in allowed)
    ]
    print(*others, f"{len(others)} of {len(skips)} skips are not in {allowed_list}", sep="\n")
    return 1 if others else 0


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]))
