"""Rewriting bytecode, so that calls, operators, items and attributes go through hooks.

A hook is a function of one argument. It is stored as a constant and run as `hook[argument]`,
which, unlike a call, is spelled alike in every Python. Names, lines and try blocks are kept.
"""

import sys
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from bytecode import BinaryOp, Bytecode, Instr

# Until 3.12, a call has its spare slot (NULL, or else the callee of a method) below the callee.
_SPARE_IS_BELOW = sys.version_info < (3, 13)
_SUBSCRIPT = ("BINARY_SUBSCR",) if sys.version_info < (3, 14) else ("BINARY_OP", BinaryOp["SUBSCR"])

_ITERATING = ("GET_ITER", "GET_YIELD_FROM_ITER", "LIST_EXTEND", "UNPACK_SEQUENCE", "UNPACK_EX")
_LOOKING = ("CONTAINS_OP", "UNARY_NOT", "TO_BOOL", "FORMAT_SIMPLE", "CONVERT_VALUE")

Step = tuple[Any, ...] | Instr  # a new instruction as (name, argument), or one that is kept


_MARK = object()  # the last constant of rewritten code


def has_hooks(code: CodeType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is _MARK


class Rewriter:
    def __init__(self, hooks: Mapping[str, Callable[[Any], Any]]) -> None:
        self.hooks = {
            name: type(name, (), {"__getitem__": staticmethod(hook)})()
            for name, hook in hooks.items()
        }

    def rewrite(self, code: CodeType) -> CodeType:
        """The code, and that of the functions defined in it, with hooks."""
        # A comprehension's variable may have a free variable's name, which Bytecode cannot read.
        own = {*code.co_varnames, *code.co_cellvars}
        distinct = tuple(f"{name}.free" if name in own else name for name in code.co_freevars)
        program, previous = Bytecode.from_code(code.replace(co_freevars=distinct)), Instr("NOP")
        items: list[Any] = []
        prefixes: list[Instr] = []  # they belong directly before their CALL
        for old in program:
            if not isinstance(old, Instr):  # a label, or an end of a try block
                items.append(old)
            elif old.name in ("KW_NAMES", "PRECALL"):
                prefixes.append(old)
            else:
                *steps, last = [
                    step if isinstance(step, Instr) else Instr(*step, location=old.location)
                    for step in self._steps(old, previous)
                ]
                items += [*steps, *prefixes, last]
                prefixes, previous = [], old
        program[:] = items
        twin = program.to_code()
        return twin.replace(co_consts=(*twin.co_consts, _MARK), co_freevars=code.co_freevars)

    def _run(self, hook: str, operands: int = 1) -> list[Step]:
        """Replace the top of the stack, or a tuple of its top operands, by the hook's result."""
        pack: list[Step] = [("BUILD_TUPLE", operands)] if operands > 1 else []
        return [*pack, ("LOAD_CONST", self.hooks[hook]), ("SWAP", 2), _SUBSCRIPT]

    def _run_at(self, hook: str, depth: int) -> list[Step]:
        swap: list[Step] = [("SWAP", depth)] if depth > 1 else []
        return [*swap, *self._run(hook), *swap]

    def _steps(self, old: Instr, previous: Instr) -> list[Step]:
        arg: Any = old.arg
        name = arg.name if old.name == "CALL_INTRINSIC_1" else old.name
        match name:
            case "LOAD_CONST" if isinstance(arg, CodeType):
                return [(name, self.rewrite(arg))]
            case "BINARY_OP":
                return self._run(arg.name, 2)
            case "COMPARE_OP":
                cast: list[Step] = [("TO_BOOL",)] if arg.name.endswith("_CAST") else []
                return [*self._run(arg.name[:2], 2), *cast]
            case "UNARY_NEGATIVE" | "UNARY_POSITIVE" | "INTRINSIC_UNARY_POSITIVE":
                return self._run(name.rpartition("_")[2])
            case "BINARY_SUBSCR":
                return self._run("SUBSCR", 2)
            case "BINARY_SLICE":
                return [("BUILD_SLICE", 2), *self._run("SUBSCR", 2)]
            case "STORE_SUBSCR":
                return [*self._run("set_item", 3), ("POP_TOP",)]
            case "STORE_SLICE":
                return [("BUILD_SLICE", 2), *self._run("set_item", 3), ("POP_TOP",)]
            case "STORE_ATTR":
                return [("LOAD_CONST", arg), *self._run("set_attribute", 3), ("POP_TOP",)]
            case "LOAD_ATTR" | "LOAD_METHOD":
                is_method, arg = arg if isinstance(arg, tuple) else (name == "LOAD_METHOD", arg)
                return [("LOAD_CONST", arg), *self._run("get_attribute", 2), *_spare(is_method)]
            case "LOAD_SUPER_ATTR":
                return [(name, (False, *arg[1:])), *_spare(arg[0])]
            case "CALL" if _SPARE_IS_BELOW and arg == 0 and _is_decorator(old, previous):
                return [old]
            case "CALL" | "CALL_KW":
                above = arg + (name == "CALL_KW")
                return [*self._run_at("callee", above + 2 - _SPARE_IS_BELOW), old]
            case "CALL_FUNCTION_EX":
                above = 1 + (arg & 1 if old.require_arg() else 1)  # the keywords, or NULL
                callee = self._run_at("callee", above + 2 - _SPARE_IS_BELOW)
                return [*self._run_at("iterable", above), *callee, old]
            case "MATCH_CLASS":
                return [*self._run("class_pattern", 3), ("UNPACK_SEQUENCE", 3), old]
            case "FORMAT_VALUE":
                return [*self._run_at("shadow_or_self", 2 if arg & 4 else 1), old]
            case _ if name in _ITERATING:
                return [*self._run("iterable"), old]
            case _ if name in _LOOKING or _is_truth_test(old, previous):
                return [*self._run("shadow_or_self"), old]
        return [old]


def _spare(is_method: bool) -> list[Step]:
    """A method is loaded as a bound one, so its call has NULL in the spare slot."""
    if not is_method:
        return []
    return [("PUSH_NULL",), ("SWAP", 2)] if _SPARE_IS_BELOW else [("PUSH_NULL",)]


def _is_decorator(call: Instr, previous: Instr) -> bool:
    """A decorator's call has its argument where the callee would be, and ends above it."""
    if previous.name == "MAKE_FUNCTION":
        return True
    if previous.name != "CALL" or call.location is None or previous.location is None:
        return False
    return (call.location.end_lineno or 0) < (previous.location.lineno or 0)


def _is_truth_test(jump: Instr, previous: Instr) -> bool:
    """From 3.13 on, TO_BOOL does the test."""
    tests = "IF_TRUE" in jump.name or "IF_FALSE" in jump.name
    return tests and _SPARE_IS_BELOW and previous.name not in ("COMPARE_OP", "IS_OP", "CONTAINS_OP")
