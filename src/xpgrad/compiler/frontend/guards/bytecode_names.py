"""Whose code a function is, and which globals and attributes that code names."""

import dis
import functools
import re
import sys
from types import CodeType
from typing import Any, NamedTuple

LIBRARIES = frozenset({
    "xpgrad", "numpy", "scipy", "cupy", "cupyx", "pandas", "torch", "jax", "mpi4py", "matplotlib",
    "array_api_compat", "array_api_extra", "array_api_strict", "opt_einsum", "ml_dtypes",
    "pytest", "_pytest", "tqdm", "IPython",
})  # fmt: skip

# Code that has one of these names may read attributes that it does not name.
REFLECTIVE = frozenset({
    "getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller",
    "asdict", "astuple", "deepcopy", "eval", "exec",
})  # fmt: skip


def package_of(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_library(module: Any) -> bool:
    """Whether this module is known to keep no settings that its results depend on."""
    package = package_of(module)
    if package in sys.stdlib_module_names:  # unless a user's file has taken the name
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(_STANDARD_FOLDER)
    return package in LIBRARIES


def is_library_class(kind: type) -> bool:
    """A class from `exec` or `make_dataclass` names one of Python's modules as its own."""
    if kind.__module__ in ("builtins", "types") and kind.__flags__ & _HEAP_TYPE:
        return False
    return is_library(kind.__module__)


_HEAP_TYPE = 1 << 9
_STANDARD_FOLDER = functools.__file__.removesuffix("functools.py")


_PADDING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")

# What follows `getattr` in `getattr(a.b, "name")`, with or without a simple default.
_LOAD = r"LOAD_(?:FAST|FAST_BORROW|DEREF|GLOBAL|CONST|SMALL_INT) (?:LOAD_ATTR )*"
_NAMED_OUTRIGHT = re.compile(rf"{_LOAD}LOAD_CONST (?:{_LOAD})?CALL\b")


class MentionedNames(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> MentionedNames:
    """Strings count as attributes, as `hasattr` takes them. They are listed in quotes too."""
    variables, attributes, imports = set(), set(), set()
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _PADDING]
    for place, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        if kind == "LOAD_GLOBAL" and name == "getattr":
            following = " ".join(x.opname for x in instructions[place + 1 : place + 12])
            name = "hasattr" if _NAMED_OUTRIGHT.match(following) else name
        if kind.endswith(("_GLOBAL", "_GLOBALS")) or kind == "LOAD_NAME":
            variables.add(name)
        elif kind == "IMPORT_NAME":
            imports.add(name)
        elif instruction.opcode in dis.hasname:
            attributes.add(name)
    pending = list(code.co_consts)
    while pending:
        constant = pending.pop()
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            variables.update(inner.globals)
            attributes.update(inner.attributes)
            imports.update(inner.imports)
        elif isinstance(constant, tuple | frozenset):
            pending += constant
        elif isinstance(constant, str) and constant.isidentifier():
            attributes.update((constant, f'"{constant}"'))
    if "globals" in variables:
        variables |= attributes
    attributes |= variables & {*REFLECTIVE, "hasattr"}
    attributes |= {"id()"} if "id" in variables else set()
    return MentionedNames(
        tuple(sorted(variables)), frozenset(attributes - {"__init__"}), tuple(sorted(imports))
    )
