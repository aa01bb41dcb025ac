"""Usage: tidy.py BUILD_FOLDER FILE...

Runs clang-tidy on files of a configured build, on all cores, and prints the findings. Parsing the libraries'
headers would take most of the time, so each file gets one of cmake/precompiled.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HEADERS = Path(__file__).resolve().parents[1] / "cmake" / "precompiled"
# libstdc++ names a member like one of clang's keywords, which breaks templates that are parsed late.
RENAME_KEYWORD = "-D__is_signed=is_signed_member"
FEWEST_USERS = 3  # With fewer, precompiling costs more than it saves.


@dataclass(frozen=True)
class Precompiled:
    header: str
    flags: tuple[str, ...]

    def write(self, path: Path) -> None:
        # Of the libraries' templates, only those in use are parsed. The project's own are not in the header.
        lazy = ["-fdelayed-template-parsing", "-fpch-instantiate-templates", "-w"]
        source = ["-x", "c++-header", str(HEADERS / self.header)]
        subprocess.run(
            ["clang++-22", *self.flags, RENAME_KEYWORD, *lazy, *source, "-o", str(path)], check=True
        )


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: tuple[str, ...]
    precompiled: Precompiled | None


def read_unit(source: Path, command: str) -> Unit:
    flags = []
    header = "program.hpp" if "<nlohmann/json.hpp>" in source.read_text() else "standard.hpp"
    words = iter(shlex.split(command)[1:])
    for word in words:
        if word in ("-o", "-c"):
            next(words)
        elif word == "-include":  # GCC's precompiled header, which clang cannot read.
            if "precompiled/tests.hpp" in Path(next(words)).read_text():
                header = "tests.hpp"
        elif word.startswith(("--param=", "-fno-thread-jumps")):  # GCC's alone.
            continue
        elif word not in ("-O1", "-fPIC", "-fPIE"):  # Each would need precompiled headers of its own.
            flags.append(word + next(words) if word == "-isystem" else word)
    own = ("-D", "-I", "-isystem", "-W")
    shared = {flag for flag in flags if flag.startswith(("-DNDEBUG", "-DGTEST_")) or not flag.startswith(own)}
    return Unit(
        source, tuple(flags), Precompiled(header, tuple(sorted(shared))) if source.suffix == ".cpp" else None
    )


def is_clean(unit: Unit, precompiled: Path | None) -> bool:
    command = ["clang-tidy-22", "--quiet", str(unit.source), "--", *unit.flags]
    if precompiled:
        command += [RENAME_KEYWORD, "-include-pch", str(precompiled)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(result.stdout, flush=True)
    return result.returncode == 0


def main(build: Path, sources: list[Path]) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    if unknown := [str(source) for source in sources if source not in commands]:
        print(f"no target compiles {', '.join(unknown)}")
    units = [read_unit(source, commands[source]) for source in sources if source in commands]
    users = Counter(unit.precompiled for unit in units if unit.precompiled)
    wanted = [precompiled for precompiled, count in users.items() if count >= FEWEST_USERS]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        paths = {precompiled: Path(folder, f"{index}.pch") for index, precompiled in enumerate(wanted)}
        list(pool.map(Precompiled.write, paths, paths.values()))
        clean = list(
            pool.map(is_clean, units, [unit.precompiled and paths.get(unit.precompiled) for unit in units])
        )
    return 0 if all(clean) and not unknown else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]]))
