"""Each CuPy name in the adapter's source, and each that the emulator offers, is in real CuPy."""

import ast
import inspect
import re
import sys
from importlib.resources import files

import pytest
from emulator import arrays, namespace, raw, runtime

# Those that need no GPU to be looked up. The emulator's own attributes start with "_".
CLASSES = {
    arrays.ndarray: "ndarray",
    raw.RawKernel: "RawKernel",
    raw.RawModule: "RawModule",
    runtime.Device: "cuda.Device",
    runtime.Event: "cuda.Event",
    runtime.Graph: "cuda.Graph",
    runtime.MemoryPointer: "cuda.MemoryPointer",
    runtime.MemoryPool: "cuda.MemoryPool",
    runtime.Stream: "cuda.Stream",
}


def real(path):
    found = namespace.real.get("cupy") or sys.modules["cupy"]
    for name in path.split("."):
        found = getattr(found, name)
    return found


def names_in(code):
    chains = (ast.unparse(n) for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Attribute))
    matches = (re.fullmatch(r"(?:self\.)?cupy\.([\w.]+)", chain) for chain in chains)
    return {match[1] for match in matches if match}


def test_names_in_the_source():
    modules = [f for f in files("xpgrad.adapters.cupy").iterdir() if f.name.endswith(".py")]
    names = set().union(*(names_in(module.read_text("utf-8")) for module in modules))
    assert {"RawModule", "cuda.get_current_stream"} <= names
    for name in names:
        real(name)


def test_a_wrong_name_is_noticed():
    with pytest.raises(AttributeError):
        real(max(names_in("self.cupy.cuda.current_stream()")))


@pytest.mark.parametrize(("ours", "path"), CLASSES.items(), ids=CLASSES.values())
def test_the_emulator_adds_nothing_to_a_class(ours, path):
    public = {name for name in vars(ours) if not name.startswith("_")}
    assert public <= set(dir(real(path)))


@pytest.mark.parametrize("ours", [f for f in namespace.OWN if inspect.isfunction(f)])
def test_the_emulator_adds_no_parameter(ours):
    function = real(ours.__name__)
    if inspect.isbuiltin(function):  # Cython puts the signature in the docstring
        heading = ast.parse(f"def {function.__doc__.splitlines()[0]}: pass")
        theirs = {node.arg for node in ast.walk(heading) if isinstance(node, ast.arg)}
    elif inspect.getfullargspec(function).varargs:
        return
    else:
        theirs = set(inspect.signature(function).parameters)
    assert set(inspect.signature(ours).parameters) <= theirs
