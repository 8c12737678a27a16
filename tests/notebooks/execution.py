"""Each notebook runs from a copy of its folder, with its exercises unsolved, and then solved.

`make docs` runs this file, and renders what it leaves in docs/notebooks.
"""

import re
import shutil
from pathlib import Path

import matplotlib.font_manager  # noqa: F401  (so that no notebook reports building its cache)
import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
EXECUTED = ROOT / "docs" / "notebooks"


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def printed(cell, stream="stdout"):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


def answered(exercise, code):
    """The exercise's cell with other code in place of the blank. Its check comes last."""
    return nbformat.v4.new_code_cell(code + exercise.source[exercise.source.index("\ncheck(") :])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    own, exercises = list(notebook.cells), tagged(notebook, "exercise")
    assert not any(cell.get("outputs") for cell in own), "commit notebooks without outputs"
    assert len(exercises) >= 2

    wrong = [
        nbformat.v4.new_code_cell(cell.source.replace("raise NotImplementedError", "return 0.0"))
        for cell in exercises
    ]
    solved = [
        answered(exercise, re.search(r"```python\n(.*?)```", solution.source, re.S)[1])
        for exercise, solution in zip(exercises, tagged(notebook, "solution"), strict=True)
    ]
    # These come after the notebook's own cells, which therefore run as they do for a reader.
    notebook.cells += wrong + solved
    folder = shutil.copytree(path.parent, tmp_path / "notebooks")
    NotebookClient(notebook, timeout=300, record_timing=False).execute(cwd=folder)

    for cells, verdict in [(exercises, "Not solved"), (wrong, "Not quite"), (solved, "Correct")]:
        for cell in cells:
            assert printed(cell).startswith(verdict), f"{cell.source}\n{printed(cell)}"
    code = [cell for cell in own if cell.cell_type == "code"]
    assert not "".join(printed(cell, "stderr") for cell in code)
    assert any("image/png" in out.get("data", ()) for cell in code for out in cell.outputs)

    notebook.cells = own
    EXECUTED.mkdir(exist_ok=True)
    nbformat.write(notebook, EXECUTED / path.name)
