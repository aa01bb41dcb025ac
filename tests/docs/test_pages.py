"""No code in the manual escapes the tests, its links resolve, and the errors that it quotes exist."""

import re

import pytest
from pages import PAGES, ROOT, blocks_of, blocks_to_run, prose_of

# C and C++ go into docs_test, Python to test_python_blocks.py, and shell lines to test_commands.py.
LANGUAGES = {"c", "cpp", "cmake", "python", "sh", "text"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_all_code_is_fenced_and_in_a_tested_language(page):
    assert [str(block) for block in blocks_of(page) if block.language not in LANGUAGES] == []
    assert re.findall(r"\n\n(?: {4}|\t).*|```.*|<pre.*", prose_of(page)) == []


def test_cmake_is_quoted_from_a_project_that_the_tests_build():
    assert [str(block) for block in blocks_to_run("cmake")] == []


@each_page
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = prose_of(PAGES[0])
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_messages_in_the_troubleshooting_table_are_in_the_source():
    paths = [*(ROOT / "src").rglob("*.[ch]pp"), *(ROOT / "python").rglob("*.py")]
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in paths))  # Joins split literals.
    table = prose_of(ROOT / "docs/limits.md").split("| Message |")[1].split("\n\n")[0]
    first_cells = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
    messages = re.findall("`(.*?)`", " ".join(first_cells))
    assert messages
    assert [part for text in messages for part in text.split("…") if part.strip() not in source] == []
