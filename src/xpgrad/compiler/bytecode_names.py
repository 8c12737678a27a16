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
_IDENTITY_TEST = re.compile(r"POP_JUMP\w+NONE|\w+ IS_OP")


class MentionedNames(NamedTuple):
    globals: set[str]
    attributes: set[str]  # string constants count too, for `hasattr`. They are also kept in quotes.
    imports: set[str]
    passed: set[str]  # names whose value is used in some other way than by a direct call
    code: set[tuple[str, int]]  # the name and first line of the function and of those inside it
    lines: dict[str, int]  # where each name first appears


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> MentionedNames:
    names = _own_names(code)
    pending = list(code.co_consts)
    while pending:
        constant = pending.pop()
        if isinstance(constant, CodeType):
            for outer, inner in zip(names, names_in(constant), strict=True):
                outer.update(inner)  # type: ignore[attr-defined]
        elif isinstance(constant, tuple | frozenset):
            pending += constant
        elif isinstance(constant, str) and constant.isidentifier():
            names.attributes.update((constant, f'"{constant}"'))
        elif isinstance(constant, str):
            names.attributes.update(format_attributes(constant))
    names.attributes.update(names.globals & {*REFLECTIVE, "hasattr"})
    names.attributes.update(["id()"] * ("id" in names.globals))
    names.attributes.discard("__init__")
    return names


def format_attributes(template: str) -> list[str]:
    """The attributes that `str.format` would read, such as `scale` for "{0.scale}"."""
    return re.findall(r"\.(\w+)", " ".join(re.findall(r"{([^{}:!]*)", template)))


def _own_names(code: CodeType) -> MentionedNames:
    """The names in the instructions, without those of nested functions."""
    names = MentionedNames(set(), set(), set(), set(), {(code.co_name, code.co_firstlineno)}, {})
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _PADDING]
    # In the source, a call begins where its callee does.
    calls = {_start(x) for x in instructions if x.opname.startswith("CALL")}
    for index, instruction in enumerate(instructions):
        kind, name = instruction.opname, instruction.argval
        following = " ".join(x.opname for x in instructions[index + 1 : index + 12])
        if kind == "LOAD_GLOBAL" and name == "getattr":
            name = "hasattr" if _CONSTANT_GETATTR.match(following) else name
        if kind.endswith(("_GLOBAL", "_GLOBALS")) or kind == "LOAD_NAME":
            names.globals.add(name)
        elif kind == "IMPORT_NAME":
            names.imports.add(name)
        elif instruction.opcode in dis.hasname:
            names.attributes.add(name)
        elif kind == "MATCH_CLASS" and name:  # positional patterns read `__match_args__`
            names.attributes.add("getattr")
        if kind == "LOAD_ATTR" and name == "base" and _IDENTITY_TEST.match(following):
            names.attributes.add("owndata")  # `x.base is None` asks the same
        if instruction.opcode in dis.hasname or kind == "LOAD_DEREF":
            names.lines.setdefault(name, _start(instruction)[0] or code.co_firstlineno)
            is_called = _start(instruction) in calls or kind == "IMPORT_FROM"
            is_owner = instructions[index + 1].opname in ("LOAD_ATTR", "LOAD_METHOD")
            names.passed.update([name] * (not is_called and not is_owner and kind != "IMPORT_NAME"))
    return names


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    where = instruction.positions or dis.Positions()
    return where.lineno, where.col_offset
