"""The globals and attributes that a function's bytecode mentions."""

import dis
import functools
import re
from types import CodeType
from typing import NamedTuple

# Code that has one of these names may read attributes that it does not name.
REFLECTIVE = frozenset({
    "getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller",
    "asdict", "astuple", "deepcopy", "eval", "exec",
})  # fmt: skip


_PADDING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")

# What follows `getattr` in `getattr(a.b, "name")`, with or without a simple default.
_LOAD = r"LOAD_(?:FAST|FAST_BORROW|DEREF|GLOBAL|CONST|SMALL_INT) (?:LOAD_ATTR )*"
_CONSTANT_GETATTR = re.compile(rf"{_LOAD}LOAD_CONST (?:{_LOAD})?CALL\b")


class MentionedNames(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> MentionedNames:
    """A string constant counts as an attribute, for `hasattr`. It is also listed in quotes."""
    variables, attributes, imports = set(), set(), set()
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _PADDING]
    for place, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        if kind == "LOAD_GLOBAL" and name == "getattr":
            following = " ".join(x.opname for x in instructions[place + 1 : place + 12])
            name = "hasattr" if _CONSTANT_GETATTR.match(following) else name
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
