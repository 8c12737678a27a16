"""The Python examples of the README and the manual run, each page from top to bottom."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?|nan|inf")


def examples_in(page):
    blocks = re.findall(r"^( *)```python\n(.*?)^\1```", page.read_text("utf-8"), re.M | re.S)
    return "\n".join(re.sub(f"^{indent}", "", code, flags=re.M) for indent, code in blocks)


PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if examples_in(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    command = [sys.executable, "-W", "error", "-c", examples_in(page)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if page.name == "README.md":
        check_printed(examples_in(page), done.stdout.splitlines())


def check_printed(code, printed):
    """Each `print` gives one line. A comment after it starts with the numbers in that line."""
    calls = re.findall(r"^print\(.*?(?:  # (.*))?$", code, re.M)
    assert len(printed) == len(calls)
    for comment, line in zip(calls, printed, strict=True):
        claimed, found = NUMBER.findall(comment.partition(";")[0]), NUMBER.findall(line)
        assert claimed, f"The README does not say what {line!r} should be."
        assert len(found) == len(claimed), (line, comment)
        for ours, theirs in zip(found, claimed, strict=True):
            digits = len(theirs.partition(".")[2])
            assert round(float(ours), digits) == float(theirs), (line, comment)


def test_the_readme_quotes_the_figures_of_the_manual():
    (table,) = re.findall(
        r"^\| Program .*?\n\n", (ROOT / "README.md").read_text("utf-8"), re.M | re.S
    )
    assert table in (ROOT / "docs" / "loops.md").read_text("utf-8")
