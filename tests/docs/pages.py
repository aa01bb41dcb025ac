"""Reads the README and docs/*.md. As a script, it writes their C and C++ blocks as the sources of a test."""

import functools
import re
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Other tests build and run the files in these folders, so a block that quotes one needs no run of its own.
QUOTABLE = [ROOT / "examples", ROOT / "tests/install"]

FENCED = re.compile(r"^ *(```+|~~~+)(.*)\n((?:.*\n)*?) *\1 *$", re.MULTILINE)
INCLUDE = re.compile(r"^#include .*", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int  # Of the first line of code.
    language: str
    code: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    def is_excerpt(self):
        """Whether a quotable file has these lines in a row, at any one indentation."""
        wanted = self.code.splitlines()
        return any(
            textwrap.dedent("\n".join(lines[at : at + len(wanted)])).splitlines() == wanted
            for lines in _quotable_files()
            for at, line in enumerate(lines)
            if wanted and line.strip() == wanted[0].strip()
        )


@functools.cache
def _quotable_files():
    paths = [path for folder in QUOTABLE for path in folder.rglob("*") if path.is_file()]
    return [path.read_text(errors="replace").splitlines() for path in paths]


def blocks_of(page):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start(3)) + 1, found[2].strip(), textwrap.dedent(found[3]))
        for found in FENCED.finditer(text)
    ]


def prose_of(page):
    return FENCED.sub("", page.read_text())


def blocks_to_run(language):
    blocks = [block for page in PAGES for block in blocks_of(page)]
    return [block for block in blocks if block.language == language and not block.is_excerpt()]


def _name_of(block):
    return re.sub(r"\W", "_", f"{block.page.stem}_line_{block.line}")


def _source_of(blocks, header, macro):
    """A function for each block, in which errors name the page and the line. Includes move to the top."""
    parts = sorted({line for block in blocks for line in INCLUDE.findall(block.code)})
    parts.append(f'#include "{header}"')
    for block in blocks:
        body = INCLUDE.sub("", block.code)
        parts.append(f'{macro}({_name_of(block)}) {{\n#line {block.line} "{block.page}"\n{body}}}\n')
    return "\n".join(parts)


def _update(path, text):
    """Leaves an equal file alone, so that most edits of prose compile nothing."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def write_sources(folder):
    c_blocks = blocks_to_run("c")
    c_tests = "".join(f"RUN_C_BLOCK({_name_of(block)})\n" for block in c_blocks)
    _update(folder / "blocks.c", _source_of(c_blocks, "given.h", "C_BLOCK"))
    _update(folder / "blocks.cpp", _source_of(blocks_to_run("cpp"), "given.hpp", "CPP_BLOCK") + c_tests)


if __name__ == "__main__":
    write_sources(Path(sys.argv[1]))
