"""The Python examples of the README and the manual run, each page from top to bottom."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def examples_in(page):
    blocks = re.findall(r"^( *)```python\n(.*?)^\1```", page.read_text("utf-8"), re.M | re.S)
    return "\n".join(re.sub(f"^{indent}", "", code, flags=re.M) for indent, code in blocks)


PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if examples_in(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    command = [sys.executable, "-W", "error", "-c", examples_in(page)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
