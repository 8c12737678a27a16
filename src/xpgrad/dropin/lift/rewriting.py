"""Rewrites bytecode, so that calls, operators, items and attributes go through hooks.

A hook is a Python function that takes an instruction's operands and gives its result. Variable
names, line numbers and try blocks are kept. Code that runs often also gets fast paths, so that
`a + b` becomes `a + b if type(a) in PLAIN and type(b) in PLAIN else hook(a, b)`.
"""

import inspect
import itertools
import operator
import re
import sys
from collections.abc import Callable, Mapping
from types import CodeType, MethodType
from typing import Any, cast

from bytecode import BinaryOp, Bytecode, FreeVar, Instr, Label

from xpgrad.dropin.lift import inline_caches as sites
from xpgrad.dropin.lift.inline_caches import Site
from xpgrad.dropin.lift.loop_headers import ENDED, Header, at_header

# Beside its callee, a call has a slot for `self` or NULL. Until 3.12, a NULL lies below the callee.
_NULL_IS_BELOW = sys.version_info < (3, 13)
_IS_311 = sys.version_info < (3, 12)
_IF_FALSE, _IF_TRUE = (f"POP_JUMP{'_FORWARD' * _IS_311}_IF_{flag}" for flag in ("FALSE", "TRUE"))
_ITERATOR_DEPTH = 1 if sys.version_info < (3, 15) else 2  # from 3.15 on, an index lies above it

_ITERATING = (
    "GET_ITER", "GET_YIELD_FROM_ITER", "LIST_EXTEND", "SET_UPDATE", "UNPACK_SEQUENCE", "UNPACK_EX",
)  # fmt: skip
_FORMATTING = ("FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE")
_STORING = ("STORE_FAST", "STORE_DEREF")
_DICT_READS = ("get", "pop", "setdefault", "__getitem__", "__contains__")
_SHORT = 12  # instructions; code this short is quick to rewrite

Step = tuple[Any, ...] | Instr | Label  # a new instruction is given as (name, argument)
Guard = tuple[int, Site]  # an operand's depth in the stack, and the types that need no hook


class Mark:
    """The last constant of rewritten code."""

    is_trampoline = False  # whether the code only stands in for `original`: see `trampolines`

    def __init__(self, original: CodeType) -> None:
        self.original = original.replace()  # a copy, so that the original can be freed
        self.calls, self.is_users = 0, False  # set once the function needs no other handling
        # For each assignment other than to a local variable: `a` in `a[i] = x` if local, else None.
        self.stores: set[str | None] = set()
        self.faster: CodeType | None = None  # the version with fast paths, if this one has none


def has_hooks(code: CodeType) -> bool:
    return bool(code.co_consts) and type(code.co_consts[-1]) is Mark


class Rewriter:
    """Rewrites one code object. `nested` rewrites the code of the functions defined in it."""

    def __init__(
        self,
        code: CodeType,
        hooks: Mapping[str, Callable[..., Any]],
        nested: Callable[[CodeType], CodeType],
    ) -> None:
        self.code, self.hooks, self.nested = code, hooks, nested
        # A comprehension's variable may have a free variable's name, which Bytecode cannot read.
        own = {*code.co_varnames, *code.co_cellvars}
        distinct = tuple(f"{name}.free" if name in own else name for name in code.co_freevars)
        self.program = Bytecode.from_code(code.replace(co_freevars=distinct))
        self.items: list[Any] = list(self.program)
        self.previous = Instr("NOP")
        self.prefixes: list[Instr] = []  # KW_NAMES and PRECALL belong directly before their CALL
        self.method_calls: dict[int, str] = {}  # the names of the methods that `_method` loads

    def rewrite(self, is_hot: bool = False) -> CodeType:
        """The code with hooks. Fast paths make rewriting slow, so long code without a loop counts
        its calls instead, until it `is_hot`."""
        loops = any(isinstance(x, Instr) and "BACKWARD" in x.name for x in self.items)
        self.is_hot, mark = is_hot or loops or len(self.items) <= _SHORT, Mark(self.code)
        mark.stores = _stores([x for x in self.items if isinstance(x, Instr)])
        rewritten: list[Any] = []
        headers = self._loop_headers(mark.original) if loops else {}
        for position, old in enumerate(self.items):
            self.position = position
            if not isinstance(old, Instr):  # a label, or an end of a try block
                rewritten += headers.get(position, [old])
                self.previous = Instr("NOP") if isinstance(old, Label) else self.previous
            elif old.name in ("KW_NAMES", "PRECALL"):
                self.prefixes.append(old)
            else:
                steps = self._steps(old)
                if old.name == "RESUME" and old.arg == 0 and not self.is_hot:
                    steps += [("LOAD_CONST", mark), *self._hook("count_call"), ("POP_TOP",)]
                place = old.location
                rewritten += [Instr(*x, location=place) if type(x) is tuple else x for x in steps]
                self.prefixes, self.previous = [], old
        self.program[:] = rewritten
        code = self.program.to_code()
        return code.replace(co_consts=(*code.co_consts, mark), co_freevars=self.code.co_freevars)

    def _steps(self, old: Instr) -> list[Step]:
        """The instructions that replace `old`."""
        arg: Any = old.arg
        name = arg.name if old.name == "CALL_INTRINSIC_1" else old.name
        if name == "LOAD_CONST" and isinstance(arg, CodeType):
            return [(name, self.nested(arg))]
        for rule in (self._operator, self._item, self._attribute, self._callee, self._operand):
            if (steps := rule(old, name, arg)) is not None:
                return steps
        return [old]

    def _loop_headers(self, original: CodeType) -> dict[int, list[Any]]:
        """By the position of each label that a loop jumps back to, what replaces the label."""
        labels = {x: k for k, x in enumerate(self.items) if isinstance(x, Label)}
        named = [(k, x) for k, x in enumerate(self.items) if isinstance(x, Instr)]
        ends = {labels[self.items[k].arg]: k for k, x in named if "BACKWARD" in x.name}
        headers = {}
        for start, end in ends.items() if original.co_flags & inspect.CO_OPTIMIZED else ():
            first = self.items[start + 1]
            place = getattr(first, "location", None)
            if place is None or place.col_offset is None or first.name == "SEND":
                continue
            if is_for := first.name == "FOR_ITER":  # a `break` may come after the last jump back
                end = max(end, labels[first.arg])
            body = (part for k, x in named if start < k < end for part in _unpaired(x))
            stores = [x for x in body if x.name in _STORING]
            by_name = {str(getattr(x.arg, "name", x.arg)): x for x in stores}
            header = Header(original, (place.lineno, place.col_offset), is_for, set(by_name))
            steps: list[Any] = [
                ("LOAD_CONST", None),
                ("LOAD_CONST", header),
                ("STORE_ATTR", "last"),
            ]
            test = self.items[start - 1]  # up to 3.13, the jump that skips a whole while loop
            leave = None if is_for or "POP_JUMP" not in getattr(test, "name", "") else test
            if (
                leave
                and isinstance(leave.arg, Label)
                and labels[leave.arg] > start
                and leave.location
            ):
                header.exit_position = leave.location.lineno, leave.location.col_offset
            steps += [self.items[start], *self._at_header(header, by_name, leave and leave.arg)]
            headers[start] = [Instr(*x, location=place) if type(x) is tuple else x for x in steps]
        return headers

    def _at_header(self, header: Header, stores: dict[str, Instr], leave: Any) -> list[Step]:
        """Call `at_header` unless it is paused, and assign the variables that it gives."""
        end, unchanged = Label(), Label()
        steps: list[Step] = [
            ("LOAD_CONST", header), _load("pause"), ("LOAD_CONST", False), *_apply(next, 2),
            *_to_bool(), (_IF_TRUE, end),
            ("COPY", _ITERATOR_DEPTH) if header.is_for else ("LOAD_CONST", None),
            ("LOAD_CONST", header), *_apply(at_header, 2),
            ("COPY", 1), *_to_bool(), (_IF_FALSE, unchanged),
        ]  # fmt: skip
        for name, store in stores.items():
            skip = Label()
            steps += [("LOAD_CONST", name), ("COPY", 2), ("CONTAINS_OP", 0), (_IF_FALSE, skip)]
            steps += [("COPY", 1), ("LOAD_CONST", name), *_apply(operator.getitem, 2)]
            steps += [(store.name, store.arg), skip]
        if header.exit_position:
            steps += [
                ("LOAD_CONST", ENDED),
                ("COPY", 2),
                ("CONTAINS_OP", 0),
                (_IF_FALSE, unchanged),
            ]
            steps += [("POP_TOP",), ("JUMP_FORWARD", leave)]
        return [*steps, unchanged, ("POP_TOP",), end]

    # Building blocks

    def _hook(self, hook: str, operands: int = 1) -> list[Step]:
        return _apply(self.hooks[hook], operands)

    def _hook_at(self, hook: str, depth: int) -> list[Step]:
        """Replace the operand at this depth by the hook's result."""
        return [*_swap(depth), *self._hook(hook), *_swap(depth)]

    def _either(self, guards: list[Guard], fast: list[Step], slow: list[Step]) -> list[Step]:
        """Run `fast` if the operands pass every guard, and otherwise `slow`."""
        if not self.is_hot:
            return slow
        if self.previous.name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            kind = type(self.previous.arg)
            guards = [g for g in guards if g[0] > 1 or kind not in sites.ATOMS.types & g[1].types]
        if not guards:
            return fast
        if_slow, if_fast, end = Label(), Label(), Label()
        steps: list[Step] = []
        for guard in guards[:-1]:
            steps += [*_type_test(*guard), (_IF_FALSE, if_slow)]
        steps += [*_type_test(*guards[-1]), (_IF_TRUE, if_fast)]
        return [*steps, if_slow, *slow, ("JUMP_FORWARD", end), if_fast, *fast, end]

    # Each of these rewrites one family of instructions, and gives None for all others.

    def _operator(self, old: Instr, name: str, arg: Any) -> list[Step] | None:
        both = [(2, sites.OPERANDS), (1, sites.OPERANDS)]
        match name:
            case "BINARY_OP" if arg.name != "SUBSCR":
                return self._either(both, [old], self._hook(BinaryOp(arg).name, 2))
            case "COMPARE_OP":
                cast: list[Step] = [("TO_BOOL",)] if arg.name.endswith("_CAST") else []
                return self._either(both, [old], [*self._hook(arg.name[:2], 2), *cast])
            case "UNARY_NEGATIVE" | "UNARY_INVERT" | "UNARY_POSITIVE" | "INTRINSIC_UNARY_POSITIVE":
                return self._either(both[1:], [old], self._hook(name.rpartition("_")[2]))
            case "CONTAINS_OP":
                slow = self._hook("not_in" if arg else "is_in", 2)
                return self._either([(2, sites.ATOMS), (1, sites.INDEXED)], [old], slow)
        return None

    def _item(self, old: Instr, name: str, arg: Any) -> list[Step] | None:
        is_slice = name.endswith("_SLICE")
        key: list[Step] = [("BUILD_SLICE", 2)] if is_slice else []
        guards = [(3, sites.INDEXED)] if is_slice else [(2, sites.INDEXED), (1, sites.ATOMS)]
        match name:
            case "BINARY_SUBSCR" | "BINARY_SLICE" | "BINARY_OP":
                return self._either(guards, [old], [*key, *self._hook("get_item", 2)])
            case "STORE_SUBSCR" | "STORE_SLICE":
                slow = [*key, *self._hook("set_item", 3), ("POP_TOP",)]
                if not is_slice:  # a list or a dict takes any value
                    plain = [(2, sites.ITERABLES), (2, sites.INDEXED), (1, sites.KEYS)]
                    slow = self._either(plain, [old.copy()], slow)
                return self._either([(3 + is_slice, sites.ATOMS), *guards], [old], slow)
            case "MAP_ADD":
                slow = [("COPY", arg + 2), *self._hook("add_entry", 3), ("POP_TOP",)]
                return self._either([(2, sites.ATOMS)], [old], slow)
            case "BUILD_MAP" if arg:
                keys = [(2 * i + 2, sites.ATOMS) for i in range(arg)]
                return self._either(
                    keys, [old], [("BUILD_TUPLE", 2 * arg), *self._hook("build_dict")]
                )
        return None

    def _attribute(self, old: Instr, name: str, arg: Any) -> list[Step] | None:
        match name:
            case "STORE_ATTR":
                site = Site(arg)
                slow = [("LOAD_CONST", site), *self._hook("store_attribute", 3), ("POP_TOP",)]
                return self._either([(1, site)], [old], slow)
            case "LOAD_ATTR" | "LOAD_METHOD":
                is_method, arg = arg if isinstance(arg, tuple) else (name == "LOAD_METHOD", arg)
                if is_method and self.is_hot:
                    return self._method(old, arg)
                return [*self._get_attribute(arg), *_null(is_method)]
            case "LOAD_SUPER_ATTR":
                return [*self._hook("make_super", 3), *self._get_attribute(arg[2]), *_null(arg[0])]
        return None

    def _get_attribute(self, name: str) -> list[Step]:
        site, fast, end = Site(name), Label(), Label()
        if not self.is_hot:
            return [("LOAD_CONST", name), *self._hook("get_attribute", 2)]
        slow = [("LOAD_CONST", site), *self._hook("load_attribute", 2)]
        # Most sites see one type only, and `is` takes half the time of a lookup in a set.
        return [
            *_type_of(1), ("LOAD_CONST", site), _load("kind"), ("IS_OP", 0), (_IF_TRUE, fast),
            *_type_test(1, site), (_IF_TRUE, fast), *slow, ("JUMP_FORWARD", end),
            fast, _load(name), end,
        ]  # fmt: skip

    def _method(self, old: Instr, name: str) -> list[Step]:
        """Load a method as a function and its first argument, so that no slot holds NULL.

        A Python method becomes its rewritten function and `self`. Any other callable becomes the
        argument of `operator.call`, and is resolved when it is called.
        """
        self.method_calls |= dict.fromkeys(self._calls_of_method(), name)
        site, other, miss, end = Site(), Label(), Label(), Label()
        steps = [
            *self._get_attribute(name),
            *_type_of(1), ("LOAD_CONST", MethodType), ("IS_OP", 0), (_IF_FALSE, other),
            ("LOAD_CONST", site), _load("callee"), ("UNPACK_SEQUENCE", 2),
            ("COPY", 3), _load("__func__"), ("IS_OP", 0), (_IF_FALSE, miss),
            ("SWAP", 2), _load("__self__"), ("JUMP_FORWARD", end),
            miss, ("POP_TOP",), ("LOAD_CONST", site), *self._hook("cache_method", 2),
            ("UNPACK_SEQUENCE", 2), ("JUMP_FORWARD", end),
            other, ("LOAD_CONST", operator.call), ("SWAP", 2), end,
        ]  # fmt: skip
        owners = self.hooks["plain_owners"](name)  # built-in containers need no hook here
        return self._either([(1, Site(types=owners))], [old], steps) if owners else steps

    def _callee(self, old: Instr, name: str, arg: Any) -> list[Step] | None:
        call: list[Step] = [*self.prefixes, old]
        match name:
            case "CALL" if _NULL_IS_BELOW and arg == 0 and _is_decorator(old, self.previous):
                is_certain = old.location is not None and old.location.col_offset is not None
                return [*self._hook_at("callee", 2), *call] if is_certain else call
            case "CALL" | "CALL_KW":
                above = arg + (name == "CALL_KW")
                if self.position in self.method_calls:
                    return [*self._resolve_method(above), *call]
                return [*self._resolve(above, above + 2 - _NULL_IS_BELOW), *call]
            case "CALL_FUNCTION_EX":
                above = 1 + (arg & 1 if old.require_arg() else 1)  # the keywords, or NULL
                unpacked = self._hook_at("iterable", above)
                callee = self._resolve(None, above + 2 - _NULL_IS_BELOW)
                return [*self._either([(above, sites.ITERABLES)], [], unpacked), *callee, old]
        return None

    def _operand(self, old: Instr, name: str, arg: Any) -> list[Step] | None:
        """Keep the instruction `old`, but first pass its operand through a hook."""
        if name == "MATCH_CLASS":
            return [*self._hook("class_pattern", 3), ("UNPACK_SEQUENCE", 3), old]
        if name == "BEFORE_WITH" or (name == "LOAD_SPECIAL" and not arg.name.startswith("A")):
            return [*self._hook("context_manager"), old]
        if name in _FORMATTING:
            depth = 2 if name == "FORMAT_WITH_SPEC" or (name == "FORMAT_VALUE" and arg & 4) else 1
            hook, guard = "for_text", (depth, sites.ATOMS)
        elif name in ("DICT_MERGE", "DICT_UPDATE"):
            hook, guard = "mapping", (1, sites.ITERABLES)
        elif name in _ITERATING:
            hook, guard = "iterable", (1, sites.ITERABLES)
        elif name in ("UNARY_NOT", "TO_BOOL") or _is_truth_test(old, self.previous):
            hook, guard = "shadow_or_self", (1, sites.TESTED)
        else:
            return None
        steps = self._either([guard], [], self._hook_at(hook, guard[0]))
        if name == "GET_ITER" and _ITERATOR_DEPTH > 1 and not arg:
            steps += _apply(iter, 1)  # or a list would get no iterator, which native loops advance
        return [*steps, old]

    def _resolve_method(self, arguments: int) -> list[Step]:
        steps: list[Step] = []
        if arguments and self.method_calls[self.position] in _DICT_READS:
            guards = [(arguments + 1, sites.INDEXED), (arguments, sites.ATOMS)]
            steps = self._either(guards, [], self._hook_at("dict_read", arguments + 2))
        end = Label()
        steps += [("COPY", arguments + 2), ("LOAD_CONST", operator.call), ("IS_OP", 0)]
        return [*steps, (_IF_FALSE, end), *self._resolve(arguments, arguments + 1), end]

    def _resolve(self, arguments: int | None, depth: int) -> list[Step]:
        """Replace the callee, at this depth in the stack, by what runs in its place."""
        if not self.is_hot:
            return self._hook_at("callee", depth)
        site, miss, resolved, general, end = (
            Site(arguments=1 if arguments is None else arguments),
            Label(),
            Label(),
            Label(),
            Label(),
        )
        steps: list[Step] = []
        if arguments and arguments <= 3:  # as in math.sin(0.5)
            steps += [("COPY", depth), ("LOAD_CONST", site), _load("native"), ("IS_OP", 0)]
            for operand in range(1, arguments + 1):
                steps += [(_IF_FALSE, general), *_type_test(operand, sites.NUMBERS)]
            steps += [(_IF_TRUE, end), general]
        return [
            *steps, *_swap(depth),
            ("LOAD_CONST", site), _load("callee"), ("UNPACK_SEQUENCE", 2),
            ("COPY", 3), ("IS_OP", 0), (_IF_FALSE, miss),
            ("SWAP", 2), ("POP_TOP",), ("JUMP_FORWARD", resolved),
            miss, ("POP_TOP",), ("LOAD_CONST", site), *self._hook("cache_callee", 2),
            resolved, *_swap(depth), end,
        ]  # fmt: skip

    def _calls_of_method(self) -> list[int]:
        """The positions of the calls that use the method being loaded, by the stack's depth.

        There may be several: for `x.f(a if c else b)`, CPython may copy the call into each branch.
        """
        calls, seen, pending = [], set(), [(self.position + 1, 2)]
        while pending:
            position, depth = pending.pop()
            item = self.items[position]
            if position in seen:
                continue
            seen.add(position)
            if isinstance(item, Instr) and item.has_jump():
                pending.append((self.items.index(item.arg), depth + item.stack_effect(jump=True)))
            if not isinstance(item, Instr):
                pending.append((position + 1, depth))
            elif (depth := depth + item.stack_effect(jump=False)) < 2:
                calls.append(position)
            elif not item.is_final():
                pending.append((position + 1, depth))
        return calls


def _apply(function: Callable[..., Any], operands: int) -> list[Step]:
    """Replace the top operands by the function's result. The first goes in the slot for `self`."""
    swaps: list[Step] = [("SWAP", depth) for depth in range(operands + 1, 1, -1)]
    return [("LOAD_CONST", function), *swaps, *_call_with(operands - 1)]


def _to_bool() -> list[Step]:
    return [] if _NULL_IS_BELOW else [("TO_BOOL",)]


def _call_with(arguments: int) -> list[Step]:
    return [("PRECALL", arguments), ("CALL", arguments)] if _IS_311 else [("CALL", arguments)]


def _type_of(depth: int) -> list[Step]:
    callee: list[Step] = [("LOAD_CONST", type), ("PUSH_NULL",)]
    return [*(callee[::-1] if _NULL_IS_BELOW else callee), ("COPY", depth + 2), *_call_with(1)]


def _type_test(depth: int, site: Site) -> list[Step]:
    """Push `type(operand) in site.types`."""
    return [*_type_of(depth), ("LOAD_CONST", site), _load("types"), ("CONTAINS_OP", 0)]


def _load(attribute: str) -> Step:
    return "LOAD_ATTR", attribute if _IS_311 else (False, attribute)


def _swap(depth: int) -> list[Step]:
    return [("SWAP", depth)] if depth > 1 else []


def _null(is_method: bool) -> list[Step]:
    """A method is loaded as a bound method, so its call has NULL in the slot for `self`."""
    if not is_method:
        return []
    return [("PUSH_NULL",), ("SWAP", 2)] if _NULL_IS_BELOW else [("PUSH_NULL",)]


def _unpaired(item: Instr) -> list[Instr]:
    """From Python 3.13 on, one instruction may load or store two variables. Split it in two."""
    names = re.findall("(?:LOAD|STORE)_FAST", item.name)
    if len(names) < 2:
        return [item]
    pairs = zip(names, cast(tuple[str, str], item.arg), strict=True)
    return [Instr(name, variable, location=item.location) for name, variable in pairs]


def _stores(items: list[Instr]) -> set[str | None]:
    def start(x: Instr) -> object:  # in the source, `a[i]` starts where `a` does
        return x.location and (x.location.lineno, x.location.col_offset)

    is_owner = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK")
    pairs = itertools.pairwise(part for x in items for part in _unpaired(x))
    loads = [x for x, then in pairs if x.name in is_owner and "ATTR" not in then.name]
    owners = {start(x): x.arg for x in reversed(loads)}
    return {
        cast(str, owners.get(start(x))) if x.name in ("STORE_SUBSCR", "STORE_SLICE") else None
        for x in filter(_is_store, items)
    }


def _is_store(item: Instr) -> bool:
    is_nonlocal = item.name == "STORE_DEREF" and isinstance(item.arg, FreeVar)
    is_store = item.name in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "STORE_GLOBAL")
    name = item.arg[1] if isinstance(item.arg, tuple) and item.name == "LOAD_ATTR" else item.arg
    return is_nonlocal or is_store or name in ("update", "setdefault")


def _is_decorator(call: Instr, previous: Instr) -> bool:
    """Whether `call` applies a decorator, in which case its argument is in the callee's slot."""
    if previous.name not in ("CALL", "MAKE_FUNCTION") or not call.location or not previous.location:
        return False
    return (call.location.end_lineno or 0) < (previous.location.lineno or 0)


def _is_truth_test(jump: Instr, previous: Instr) -> bool:
    """Whether a jump tests an arbitrary object. From 3.13 on, TO_BOOL does that first."""
    tests = "IF_TRUE" in jump.name or "IF_FALSE" in jump.name
    return tests and _NULL_IS_BELOW and previous.name not in ("COMPARE_OP", "IS_OP", "CONTAINS_OP")
