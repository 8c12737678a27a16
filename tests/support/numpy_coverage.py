"""What xpgrad does with each function that NumPy lets it override.

`python tests/support/numpy_coverage.py` writes the table into docs/numpy-functions.md.
"""

import functools
import importlib
import inspect
import re
import warnings
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.testing import overrides

import xpgrad as xg
from support.numpy_cases import CASES, compiled, inputs, leaves
from xpgrad.dropin.numpy import protocols
from xpgrad.dropin.numpy.registry import IMPLEMENTATIONS
from xpgrad.dropin.numpy.unsupported import reason_against

PAGE = Path(__file__).parents[2] / "docs" / "numpy-functions.md"
HEADER = "| Module | With a tensor | Functions |\n|---|---|---|\n"
VERSION = "in NumPy {}.{}.".format(*np.__version__.split("."))
SUPPORTED, NO_FLOATS = "Supported", "Supported, and returns no floats"
TESTED_APART = ("np.linalg", "np.fft")
MODULES = [
    "numpy", "numpy.linalg", "numpy.fft", "numpy.lib.scimath", "numpy.lib.stride_tricks",
    "numpy.polynomial.polynomial", "numpy.strings", "numpy.char", "numpy.lib.recfunctions",
]  # fmt: skip


@functools.cache
def overridable():
    """NumPy's own lists, by public module and name. They grow as its modules are imported."""
    modules = {name: importlib.import_module(name) for name in MODULES}
    found = {}
    for function in overrides.get_overridable_numpy_array_functions():
        if not function.__name__.startswith("_"):
            module = importlib.import_module(function.__module__)
            found[function.__module__, function.__name__] = getattr(module, function.__name__)
    for ufunc in overrides.get_overridable_numpy_ufuncs():
        homes = (name for name in MODULES if getattr(modules[name], ufunc.__name__, None) is ufunc)
        if not ufunc.__name__.startswith("_"):
            found[next(homes, "numpy._core.umath"), ufunc.__name__] = ufunc
    return {
        (module.replace("numpy.lib.scimath", "np.emath").replace("numpy", "np"), name): function
        for (module, name), function in found.items()
    }


@functools.cache
def reached():
    """The functions that the cases call, and whether each gave floats or wrote them."""
    found, run = defaultdict(bool), protocols._run

    def recording(func, *rest):
        result = run(func, *rest)
        func = func.__self__ if isinstance(getattr(func, "__self__", None), np.ufunc) else func
        floats = (isinstance(x, xg.Tensor) and x.dtype.kind in "fc" for x in leaves(result))
        found[func] |= result is None or any(floats)
        return result

    arrays = inputs()
    with (
        mock.patch.object(protocols, "_run", recording),
        mock.patch.dict("xpgrad.tensors.registry.UFUNCS", clear=True),
        warnings.catch_warnings(action="ignore"),
    ):
        for function, names in map(compiled, CASES):
            try:
                function({name: xg.tensor(arrays[name]) for name in names})
            except AttributeError as error:
                if not inspect.ismodule(error.obj):  # NumPy may be too old to have the function
                    raise
    return dict(found)


def statuses():
    """For each module and name: SUPPORTED, NO_FLOATS, a refusal with its reason, or None."""
    found = {}
    for key, function in overridable().items():
        if function in IMPLEMENTATIONS:
            is_apart = key[0] in TESTED_APART
            has_floats = key[1] != "matrix_rank" if is_apart else reached().get(function, True)
            found[key] = SUPPORTED if has_floats else NO_FLOATS
        else:
            found[key] = (reason := reason_against(function)) and f"Refused: {reason}"
    return found


def documented():
    rows = (row.strip("| ").split(" | ") for row in PAGE.read_text().split(HEADER)[1].splitlines())
    return {
        (module.strip("`"), name.strip("`")): status
        for module, status, names in rows
        for name in names.split(", ")
    }


def table():
    rows = defaultdict(list)
    for (module, name), status in sorted(statuses().items()):
        rows[status.startswith("Refused"), module, status].append(f"`{name}`")
    return "".join(
        f"| `{module}` | {status} | {', '.join(names)} |\n"
        for (_, module, status), names in sorted(rows.items())
    )


if __name__ == "__main__":
    prose = re.sub(r"in NumPy \d+\.\d+\.", VERSION, PAGE.read_text().split(HEADER)[0])
    PAGE.write_text(prose + HEADER + table())
