"""Each notebook runs from a copy of its folder, as a class would use it.

After Run All, every cell runs again, and each exercise gets wrong answers and then its solution.
`make docs` runs this file, and renders what it leaves in docs/notebooks.
"""

import ast
import re
import shutil
import symtable
from collections import Counter
from pathlib import Path

import matplotlib.font_manager  # noqa: F401  (so that no notebook reports building its cache)
import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
EXECUTED = ROOT / "docs" / "notebooks"

SWAPS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
# Likely mistakes that no swap of an operator makes: a piece of a solution, and its replacement.
MISTAKES = {
    "minimize": [("range(100)", "range(50)")],
    "unbroadcast": [(", keepdims=True", ""), (".sum(", ".mean(")],
    "my_jacobian": [(", out_axes=1", ""), ("return xg.jvp", "xg.jvp")],
    "hessian_times": [("[1]", "[0]")],
    "each_gradient": [("xg.grad(miss)", "miss")],
    "reach_per_drag": [("argnums=1", "argnums=0")],
    "aim": [("angle = 0.2", "angle = 1.2")],  # the high throw
    "influence": [("[point]", "[30]")],
    "speed_limit": [(".max()", ".min()")],
    "convolve": [("weights[u, v]", "weights[v, u]")],
    "shifted_accuracy": [("axis=-1", "axis=-2")],
    "top_k": [(">=", ">"), ("[-k]", "[-2]")],
    "depends_on": [("[0, position]", "[0]")],
    "log_sum_exp": [("return peak + ", "return "), ("xp.max(x)", "0.0")],
    "softmax_kernel": [(", axis=-1", "")],
    "limit_without_if": [("maximum", "minimum")],
    "needed": [("[::-1]", "")],
    "standard_error": [("np.sqrt", ""), ("covariance @ g", "np.diag(np.diag(covariance)) @ g")],
    "planned_errors": [("np.sqrt", "")],
    "round_rows": [("axis=1, ", ""), ("np.abs", ""), ("np.round", "np.floor")],
}


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def solutions(notebook):
    cells = tagged(notebook, "solution")
    return [re.search(r"```python\n(.*?)```", cell.source, re.S)[1] for cell in cells]


def printed(cell, stream="stdout"):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


def answered(exercise, code):
    """The exercise's cell with other code in place of the blank. Its check comes last."""
    return new_code_cell(code + "\n" + exercise.source[exercise.source.index("\ncheck(") :])


def wrong_answers(solution):
    """The solution with each arithmetic operator swapped in turn, and with each likely mistake."""
    tree = ast.parse(solution)
    for node in list(ast.walk(tree)):
        if type(right := getattr(node, "op", None)) in SWAPS:
            node.op = SWAPS[type(right)]()
            yield ast.unparse(tree)
            node.op = right
    for right, wrong in MISTAKES.get(tree.body[0].name, ()):
        assert right in solution
        yield solution.replace(right, wrong)


def attempts(exercise, solution):
    """Cells that answer the exercise, each with a pattern for what its check must print."""
    constant = exercise.source.replace("raise NotImplementedError", "return 0.0")
    yield new_code_cell(constant), "Not quite"
    for code in wrong_answers(solution):
        yield answered(exercise, code), "Not quite"
    forgetful = re.sub(r"(?m)^    return ", "    ", solution)
    yield answered(exercise, forgetful), "Not quite.*Is a `return` missing"
    yield answered(exercise, solution), "Correct!\n$"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    own, code, exercises = list(notebook.cells), code_cells(notebook), tagged(notebook, "exercise")
    assert not any(cell.outputs for cell in code), "commit notebooks without outputs"
    assert len(exercises) >= 2

    # Backwards, so that each cell runs before any earlier cell has restored what it needs.
    again = [new_code_cell(cell.source) for cell in reversed(code)]
    pairs = zip(exercises, solutions(notebook), strict=True)
    tried = [attempt for pair in pairs for attempt in attempts(*pair)]
    # These come after the notebook's own cells, which therefore run as they do for a reader.
    notebook.cells += again + [cell for cell, _ in tried]
    folder = shutil.copytree(path.parent, tmp_path / "notebooks")
    NotebookClient(notebook, timeout=300, record_timing=False).execute(cwd=folder)

    for cell, verdict in [(cell, "Not solved") for cell in exercises] + tried:
        assert re.match(verdict, printed(cell), re.S), f"{cell.source}\n{printed(cell)}"
    assert not "".join(printed(cell, "stderr") for cell in code + again)
    assert any("image/png" in out.get("data", ()) for cell in code for out in cell.outputs)
    if path.stem == "04-simulation":
        report = printed(next(cell for cell in code if cell.id == "native-report"))
        assert re.search(r"run [1-9][\d,]+ iterations natively", report)

    notebook.cells = own
    EXECUTED.mkdir(exist_ok=True)
    nbformat.write(notebook, EXECUTED / path.name)


def globals_in(source):
    """The global names that a cell binds, and those that it may read after another cell has run."""
    table = symtable.symtable(source, "cell", "exec")
    bound = {x.get_name() for x in table.get_symbols() if x.is_assigned() or x.is_imported()}
    read = {x.get_name() for x in table.get_symbols() if x.is_referenced()} - bound
    scopes = table.get_children()
    while scopes:
        scope = scopes.pop()
        names = {x.get_name() for x in scope.get_symbols() if x.is_global()}
        read |= names - bound if scope.get_name().endswith(("comp", "genexpr")) else names
        scopes += scope.get_children()
    return bound, read


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_cell_replaces_what_another_reads(path):
    """Otherwise a cell that runs again could show another cell's value, without any error."""
    notebook = nbformat.read(path, as_version=4)
    cells = [globals_in(cell.source) for cell in code_cells(notebook)]
    bindings = Counter(name for bound, _ in cells for name in bound)
    assert not {name for _, read in cells for name in read if bindings[name] > 1}
