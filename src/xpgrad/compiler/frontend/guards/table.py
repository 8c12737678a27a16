"""Translates the guards' Python into a table of instructions, which `guards.c` runs.

An instruction either computes an object into a register, or tests objects. A failed test ends the
check, unless it is the `a` of `a or b`: then passing it skips `b`. What has no instruction is
called as a Python function, so the table always means what the lines mean.
"""

import ast
import builtins
import ctypes
import sys
import sysconfig
import types
from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import Any

from xpgrad.adapters.numpy.native import bound_builtin
from xpgrad.autodiff.reverse import Node, ReverseBox
from xpgrad.compiler.frontend.python_source import PARAMETERS, Script
from xpgrad.ops.indexing import Cell

ATTRIBUTE, ITEM, COMPARE, CALL, METHOD, ITEMS, VALUES, IS, TYPE, TRUE, KEYS, DISTINCT = range(12)
COMPARISONS = [ast.Lt, ast.LtE, ast.Eq, ast.NotEq, ast.Gt, ast.GtE]  # in CPython's order
HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")  # C reads dicts and slots with no lock


class GuardTable:
    def __init__(self, script: Script, skipped: Container[int], namespace: dict[str, Any]) -> None:
        self.namespace = vars(builtins) | namespace | {"__name__": __name__}
        self.words: list[int] = []
        self.constants: dict[int, tuple[Any, int]] = {}  # by id: each object, and its register
        self.variables = {name: i for i, name in enumerate(PARAMETERS)}
        self.registers = len(PARAMETERS)
        lines = (
            script.conditions.get(i, x) for i, x in enumerate(script.lines) if i not in skipped
        )
        for statement in ast.parse("\n".join(lines)).body:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    self.variables[name] = self.value(value)
                case ast.Assign([ast.List(targets)], value):
                    self.unpack([ast.unparse(x) for x in targets], value)
                case ast.Expr(condition):
                    self.require(condition)
                case _:
                    raise NotImplementedError(f"This is no guard: {ast.unparse(statement)}")

    def function(self, wanted: Sequence[str]) -> Callable[..., tuple[Any, ...] | None]:
        """A function of `PARAMETERS`. It returns these variables, or None if a guard fails."""
        counts = len(self.words), len(self.constants), self.registers, len(wanted)
        results = [self.variables[name] for name in wanted]
        head = [*counts, id(dict), id(defaultdict), id(None), *reversed(self.constants)]
        table = array("q", head).tobytes() + array("i", [*results, *self.words]).tobytes()
        return bound_builtin("check_guards", (table, self.constants))

    def constant(self, x: object) -> int:
        return self.constants.setdefault(id(x), (x, ~len(self.constants)))[1]

    def emit(self, opcode: int, operands: Sequence[int], target: int, option: int = 0) -> None:
        self.skip_at = len(self.words) + 2
        self.words += opcode, option, 0, len(operands), target, *operands

    def compute(self, opcode: int, operands: Sequence[int], option: int = 0) -> int:
        self.emit(opcode, operands, self.registers, option)
        self.registers += 1
        return self.registers - 1

    def value(self, node: ast.expr) -> int:
        """The register that will hold the expression's value."""
        match node:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Name(name):
                return self.constant(self.namespace[name])
            case ast.Attribute(owner, name):
                slots = [x for kind, word in _slots()[name] for x in (self.constant(kind), word)]
                operands = [self.value(owner), self.constant(sys.intern(name)), *slots]
                return self.compute(ATTRIBUTE, operands)
            case ast.Subscript(owner, ast.Name() | ast.Constant() as key):
                return self.compute(ITEM, [self.value(owner), self.value(key)])
            case ast.Compare(a, [op], [b]) if type(op) in COMPARISONS:
                operands = [self.value(a), self.value(b)]
                return self.compute(COMPARE, operands, COMPARISONS.index(type(op)))
            case ast.Call(ast.Attribute(owner, name), args, []) if _are_plain(args):
                method = self.constant(sys.intern(name))
                return self.compute(METHOD, [*map(self.value, [owner, *args])], method)
            case ast.Call(function, args, []) if _are_plain(args):
                callee = self.value(function)
                return self.compute(CALL, [*map(self.value, args)], callee)
        return self.in_python(node)

    def in_python(self, node: ast.expr) -> int:
        if all(isinstance(x, ast.Constant | ast.Tuple | ast.Load) for x in ast.walk(node)):
            return self.constant(ast.literal_eval(node))
        names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and x.id in self.variables}
        source = f"lambda {', '.join(names)}: {ast.unparse(node)}"
        function = self.constant(eval(compile(source, "<xg.compile>", "eval"), self.namespace))
        return self.compute(CALL, [self.variables[name] for name in names], function)

    def unpack(self, names: list[str], node: ast.expr) -> None:
        match node:
            case ast.Call(ast.Attribute(mapping, "values"), [], []):
                self.emit(VALUES, [self.value(mapping)], self.registers, len(names))
            case _:
                self.emit(ITEMS, [self.value(node)], self.registers, len(names))
        self.variables |= {name: self.registers + i for i, name in enumerate(names)}
        self.registers += len(names)

    def require(self, node: ast.expr) -> None:
        match node:
            case ast.BoolOp(ast.And(), parts):
                for part in parts:
                    self.require(part)
            case ast.BoolOp(ast.Or(), [first, second]):
                self.test(first)
                self.otherwise(self.require, second)
            case ast.Call(ast.Name("has_keys"), [mapping, ast.Name(keys)]):
                # C compares only the keys' addresses, so equal copies are left to Python.
                self.emit(KEYS, [self.value(mapping), *map(self.constant, self.namespace[keys])], 1)
                self.otherwise(self.test, node)
            case _:
                self.test(node)

    def otherwise(self, emit: Callable[[ast.expr], None], node: ast.expr) -> None:
        """Emit the instructions for a condition, which are skipped if the latest test passes."""
        skip_at, start = self.skip_at, len(self.words)
        emit(node)
        self.words[skip_at] = len(self.words) - start

    def test(self, node: ast.expr, outcome: bool = True) -> None:
        """Emit one test, after the instructions that compute its operands."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self.test(operand, not outcome)
            case ast.Compare(ast.Call(ast.Name("type"), [x]), [ast.Is()], [kind]):
                self.emit(TYPE, [self.value(x), self.value(kind)], outcome)
            case ast.Compare(a, [ast.Is() | ast.IsNot() as op], [b]):
                self.emit(IS, [self.value(a), self.value(b)], outcome == (type(op) is ast.Is))
            case ast.Call(ast.Name("are_distinct"), args):
                self.emit(DISTINCT, [*map(self.value, args)], outcome, len(args).bit_length() + 1)
            case _:
                self.emit(TRUE, [self.value(node)], outcome)


def _are_plain(args: list[ast.expr]) -> bool:
    return not any(isinstance(x, ast.Starred) for x in args)


@cache
def _slots() -> dict[str, list[tuple[type, int]]]:
    """For an attribute's name, our classes that have such a slot, each with the slot's word."""
    found = defaultdict[str, list[tuple[type, int]]](list)
    for kind in (Cell, ReverseBox, Node):
        for name in dir(kind):
            if type(getattr(kind, name)) is types.MemberDescriptorType:
                setattr(probe := object.__new__(kind), name, kind)
                words = (ctypes.c_size_t * (kind.__basicsize__ // 8)).from_address(id(probe))
                found[name].append((kind, list(words).index(id(kind), object.__basicsize__ // 8)))
    return found
