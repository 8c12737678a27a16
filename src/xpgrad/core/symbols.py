"""Symbols: numbers that have a value now, and remember how to compute it for other inputs.

Arithmetic on a symbol gives a symbol. Whatever else Python learns from one becomes a guard: a
condition under which the same code would have run. This is known as concolic execution.

>>> scope = Scope()
>>> n = scope.input(5)
>>> 2 * n + 1 > 8, [*range(n % 3)], [*scope.guards]
(True, [0, 1], ['2*s0 + 1 > 8', 's1 == 2'])

A symbol is no subclass of `int` or `float`. So C code cannot read its value unnoticed: it has to
call `__index__` or `__float__`, which add a guard.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from xpgrad.core import polynomials
from xpgrad.core.polynomials import Polynomial
from xpgrad.core.user_code import is_library, user_line

COMPARISONS = {
    "<": (operator.lt, ">="), "<=": (operator.le, ">"), "==": (operator.eq, "!="),
    ">": (operator.gt, "<="), ">=": (operator.ge, "<"), "!=": (operator.ne, "=="),
}  # fmt: skip
WRAPPERS = (__name__, "xpgrad.compiler.symbolic_builtins")  # these test for their callers
POLYNOMIAL_OPERATORS = {
    operator.add: polynomials.add,
    operator.sub: polynomials.subtract,
    operator.mul: polynomials.multiply,
}


@functools.lru_cache(maxsize=1024)
def _compiled(line: str, mode: str) -> CodeType:
    return compile(line, "<symbols>", mode)


class Pinned(BaseException):
    """Ends a recording that can serve only one value of an input. Users' code won't catch it."""


class Guard(NamedTuple):
    """Where a condition arose, and the numbers that it compares."""

    is_users: bool  # false for a test in xpgrad's own code
    line: str
    operands: tuple[Any, ...]


class Scope:
    """The symbols of one recording, and the Python that computes them and checks their guards.

    Once `is_recording` is off, symbols belong to the compiler. They then print as expressions, and
    `a != b` adds no guard, as the compiler's code for unequal lengths also serves equal ones.
    """

    def __init__(self, is_recording: bool = True, stops_when_pinned: bool = False) -> None:
        self.is_recording, self.stops_when_pinned = is_recording, stops_when_pinned
        self.is_exported = False  # if so, the graph must do without guards, as in an ONNX file
        self.thread = threading.get_ident() if is_recording else None  # the one that records
        self.variables: dict[str, Any] = {}  # the symbol of each name
        self.inputs: list[str] = []
        self.least: dict[str, int] = {}  # known lower bounds
        self.definitions: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {}
        self.guards: dict[str, Guard] = {}
        self.lines: list[str] = []  # definitions and guards, in the order in which they arose
        self.constants: dict[str, Any] = {}
        self.pinned: set[str] = set()  # the inputs that the guards allow only one value
        self.pinned_at = ""  # the line that pinned the first of them
        self._names: dict[Any, str] = {}

    def input(self, value: Any, least: int | None = None) -> Any:
        """A new symbol. With `least`, the caller guarantees that no value is smaller."""
        symbol = self._variable(value)
        self.inputs.append(symbol.text)
        if least is not None:
            self.least[symbol.text] = least
        return symbol

    def _variable(self, value: Any) -> Symbol:
        name = f"s{len(self.variables)}"
        kind = {int: SymInt, float: SymFloat}.get(type(value), Symbol)
        self.variables[name] = kind(self, {(name,): 1}, value)
        return self.variables[name]

    def spell(self, x: Any) -> str:
        """An expression for a symbol or a constant."""
        if type(x) in SYMBOLS:
            return x.text
        if type(x) is int or (type(x) is float and math.isfinite(x)):
            return repr(x)
        name = self._names.setdefault(id(x), f"S{len(self.constants)}")
        self.constants[name] = x
        return name

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """The result of a pure function of numbers. A result that is no number is guarded."""
        operands = tuple([self.adopt(x) for x in operands])
        call = f"{self.spell(function)}({', '.join(map(self.spell, operands))})"
        value = at_hints(function, *operands)
        if type(value).__name__ == "bool":  # Python's or NumPy's
            self.require(call if value else f"not {call}", operands)
            return value
        if not can_be_symbol(value):
            return function(*map(pin, operands))
        if call not in self._names:
            name = self._names[call] = self._variable(value).text
            self.definitions[name] = function, operands
            self.lines.append(f"{name} = {call}")
            if function is operator.pow:  # 2 ** -1 is a float, and (-1.0) ** 0.5 is complex
                self.require(f"type({name}) is {self.spell(type(value))}", ())
        return self.variables[self._names[call]]

    def adopt(self, x: Any) -> Any:
        return pin(x) if type(x) in SYMBOLS and x.scope is not self else x

    def require(self, condition: str, operands: tuple[Any, ...]) -> None:
        if condition not in self.guards:
            self.lines.append(condition)
        elif not self.is_exported or self.guards[condition].is_users:
            return  # export must also learn that the user's code repeats a test of ours
        frame: Any = sys._getframe()
        while (module := str(frame.f_globals.get("__name__"))) in WRAPPERS:
            frame = frame.f_back
        is_users = not is_library(module) or ".lift." in module
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self.guards[condition] = Guard(is_users, line, operands)

    def inputs_of(self, x: Any) -> set[str]:
        """The inputs on which the symbols in `x` depend."""
        names = names_in(x)
        for name in reversed(self.definitions):
            if name in names:
                names |= names_in(self.definitions[name][1])
        return names & {*self.inputs}

    def lower_bound(self, p: Polynomial) -> float:
        """A number that the polynomial is never below. It is -inf unless all terms only grow."""
        if any(m and (c < 0 or not self.least.keys() >= {*m}) for m, c in p.items()):
            return -math.inf
        return sum(c * math.prod(map(self.least.__getitem__, m)) for m, c in p.items())

    def values_at(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The value of each variable for these inputs, whatever the guards say."""
        values = dict(zip(self.inputs, inputs, strict=True))
        for name, (function, operands) in self.definitions.items():
            values[name] = function(*evaluated(operands, values))
        return values

    def broken_guards(self, inputs: Sequence[Any]) -> Iterator[Guard]:
        """The guards that do not hold for these inputs, in the order in which they arose."""
        names = self.constants | dict(zip(self.inputs, inputs, strict=True))
        for line in self.lines:
            if line not in self.guards:
                exec(_compiled(line, "exec"), names)
            elif not eval(_compiled(line, "eval"), names):
                yield self.guards[line]

    def function(self, results: Sequence[Any]) -> Callable[..., Any]:
        """A function from the inputs' values to those of `results`, or to None if a guard fails."""
        lines = [f"if not ({x}): return None" if x in self.guards else x for x in self.lines]
        lines.append(f"return [{', '.join(map(self.spell, results))}]")
        namespace = dict(self.constants)
        exec("\n ".join([f"def evaluate({', '.join(self.inputs)}):", *lines]), namespace)
        return namespace.pop("evaluate")


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The methods for `self + other` and `other + self`."""

    def forward(self: Symbol, other: Any) -> Any:
        return self._operate(function, self, other)

    return forward, lambda self, other: self._operate(function, other, self)


def _comparison(sign: str) -> Any:
    function, opposite = COMPARISONS[sign]

    def compare(self: Symbol, other: Any) -> Any:
        scope, other = self.scope, self.scope.adopt(other)
        if not (type(self) is SymInt and type(other) in INTEGERS):
            return self._operate(function, self, other)
        outcome = function(self.value, hint(other))
        holds = sign if outcome else opposite
        if not ((holds == "!=" and not scope.is_recording) or _is_certain(self, holds, other)):
            scope.require(f"{self.text} {holds} {scope.spell(other)}", (self, other))
        return outcome

    return compare


def _is_certain(a: Symbol, sign: str, b: Any) -> bool:
    """Whether `a sign b`, which holds now, follows from the lower bounds alone."""
    is_below = sign in ("<", "<=") or a.value < hint(b)
    gap = polynomials.subtract(*map(_terms, (b, a) if is_below else (a, b)))
    return not gap if sign == "==" else a.scope.lower_bound(gap) >= (sign not in ("<=", ">="))


def _terms(x: Any) -> Polynomial:
    return x.terms if type(x) in SYMBOLS else {(): x} if x else {}


def _pinning(function: Any) -> Any:
    return lambda self, *args, **kwargs: function(pin(self), *args, **kwargs)


def _unary(function: Any) -> Any:
    return lambda self, *args: self.scope.apply(function, self, *args)


class Symbol:
    """A number that changes from call to call. This base class stands for NumPy's scalars.

    An integer is a polynomial of the scope's variables. Any other number is one variable.
    """

    __slots__ = ("_hash", "scope", "terms", "text", "value")
    __class__ = property(lambda self: type(self.value))  # for `isinstance(n, int)`

    def __init__(self, scope: Scope, terms: Polynomial, value: Any) -> None:
        self.scope, self.terms, self.value = scope, terms, value
        self.text = polynomials.spelled(terms)
        self._hash: int | None = None

    def at(self, values: Mapping[str, Any]) -> Any:
        """The number, or the symbol of another scope, for these values of the variables."""
        if self.text in values:
            return values[self.text]
        total = 0
        for monomial, term in self.terms.items():
            for name in monomial:
                term = term * values[name]
            total = total + term
        return total

    def _operate(self, function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        a, b = self.scope.adopt(a), self.scope.adopt(b)
        if not all(type(x) in SYMBOLS or type(x) is bool or can_be_symbol(x) for x in (a, b)):
            other = b if a is self else a
            is_unrelated = isinstance(other, str | tuple | slice | None) or other is ...
            if hasattr(other, "_cell") or (is_unrelated and function is not operator.mul):
                return NotImplemented  # a tensor takes the symbol as it is
            return function(pin(a), pin(b))
        if type(a) in INTEGERS and type(b) in INTEGERS:
            terms = None
            if function in POLYNOMIAL_OPERATORS:
                terms = POLYNOMIAL_OPERATORS[function](_terms(a), _terms(b))
            elif function in (operator.floordiv, operator.mod) and (b > 0 or b < 0):
                terms = polynomials.divide(_terms(a), _terms(b))
                terms = {} if terms is not None and function is operator.mod else terms
            if terms is not None:
                value = function(hint(a), hint(b))
                return SymInt(self.scope, terms, value) if any(terms) else value
        return self.scope.apply(function, a, b)

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")
    __abs__, __invert__, __round__ = map(_unary, (abs, operator.invert, round))
    __floor__, __ceil__, __trunc__ = map(_unary, (math.floor, math.ceil, math.trunc))
    __int__, __float__, __complex__ = map(_pinning, (int, float, complex))
    __array__: Any  # see `register_scalars`

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __neg__(self) -> Any:
        return 0 - self if type(self) is SymInt else self.scope.apply(operator.neg, self)

    def __pos__(self) -> Any:
        return self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        operator.index(self.value)  # a float raises, and needs no guard
        return operator.index(pin(self))

    def __hash__(self) -> int:
        if self._hash is None:  # a dict's key must keep its hash when the recording ends
            self._hash = hash(pin(self) if self.scope.is_recording else self.text)
        return self._hash

    def __repr__(self) -> str:
        return repr(pin(self)) if self.scope.is_recording else self.text

    def __format__(self, spec: str) -> str:
        return format(pin(self), spec) if self.scope.is_recording else self.text

    def __str__(self) -> str:
        return format(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.value, name)
        return found if name in ("shape", "ndim", "dtype", "size") else getattr(pin(self), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (pin(self),)

    def __deepcopy__(self, memo: object = None) -> Symbol:
        return self

    __copy__ = __deepcopy__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(x, "_cell") for x in inputs):
            return NotImplemented  # the tensor's turn
        if method == "__call__" and not options and all(map(can_be_symbol, map(hint, inputs))):
            return self.scope.apply(ufunc, *inputs)
        return getattr(ufunc, method)(*map(pin, inputs), **map_symbols(pin, options))


class SymInt(Symbol):
    """Stands for a Python int, such as a length."""

    __slots__ = ()


class SymFloat(Symbol):
    """Stands for a Python float."""

    __slots__ = ()


SYMBOLS = frozenset((Symbol, SymInt, SymFloat))
INTEGERS = frozenset((int, SymInt))
_SYMBOL_VALUES: set[type] = {int, float}


def register_scalars(kinds: Iterable[type], make_array: Callable[..., Any]) -> None:
    """Let NumPy's scalars be symbols. `core/dtypes.py` calls this, as only it imports NumPy."""
    _SYMBOL_VALUES.update(kinds)
    Symbol.__array__ = _pinning(make_array)


def can_be_symbol(value: object) -> bool:
    return type(value) in _SYMBOL_VALUES


def hint(x: Any) -> Any:
    """The present value, with no guard. Use it only where any other value would do as well."""
    return x.value if type(x) in SYMBOLS else x


def spelled(n: Any) -> str:
    """A Python expression for an integer."""
    return n.text if type(n) in SYMBOLS else str(n)


def pin(x: Any) -> Any:
    """The present value, with a guard that allows no other."""
    if type(x) not in SYMBOLS:
        return x
    scope = x.scope
    if scope.thread not in (None, threading.get_ident()):
        return x.value  # another thread has found `x` in an object that the recording uses
    if not scope.is_recording:
        raise TypeError(f"The number {x.text} is not known until the program runs.")
    if type(x) is SymInt:
        scope.require(f"{x.text} == {x.value}", (x, x.value))
    else:  # unlike ==, the text tells 0.0 from -0.0
        scope.require(f"repr({x.text}) == {repr(x.value)!r}", (x, x.value))
    # An integer such as `step % 3` or `step // 100` keeps its value for many inputs.
    if type(x) is not SymInt or names_in(x).isdisjoint(scope.definitions):
        scope.pinned |= scope.inputs_of(x)
        scope.pinned_at = scope.pinned_at or str(user_line())
        if scope.stops_when_pinned:
            raise Pinned
    return x.value


def at_hints(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function with the symbols' present values. If it raises, pin the symbols.

    Code that catches the error has learnt something about those values, which needs a guard.
    """
    values, settings = map_symbols(hint, (args, kwargs))
    try:
        return function(*values, **settings)
    except Exception:
        for symbol in symbols_in((args, kwargs)):
            if symbol.scope.is_recording:
                pin(symbol)
        raise


def computed(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function(*numbers)` for a pure function, as a symbol if any of the numbers is one."""
    symbol = next((x for x in numbers if type(x) in SYMBOLS), None)
    return function(*numbers) if symbol is None else symbol.scope.apply(function, *numbers)


def is_exported(x: Any) -> bool:
    return type(x) is SymInt and x.scope.is_exported


def extreme(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """`min` or `max` of two integers. An exported graph computes it, with no guard."""
    if not (is_exported(a) or is_exported(b)):
        return function(a, b)
    scope = (a if is_exported(a) else b).scope
    for low, high in ((a, b), (b, a)):
        if scope.lower_bound(polynomials.subtract(_terms(high), _terms(low))) >= 0:
            return low if function is min else high
    result = scope.apply(function, a, b)
    if (least := function(scope.lower_bound(_terms(x)) for x in (a, b))) >= 0:
        scope.least[result.text] = least
    return result


def as_index(x: Any) -> Any:
    """`operator.index`, except that a symbol stays a symbol."""
    if type(x) in INTEGERS:
        return x
    return computed(operator.index, x) if type(x) in SYMBOLS else operator.index(x)


def map_symbols(function: Callable[[Any], Any], x: Any) -> Any:
    """`x` with the function applied to each symbol in it. Parts without symbols are not copied."""
    if type(x) in SYMBOLS:
        return function(x)
    kind: Any = type(x)
    if kind is dict or kind is list or issubclass(kind, tuple):
        parts = [*(x.values() if kind is dict else x)]
    elif kind is slice:
        parts = [x.start, x.stop, x.step]
    elif dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:  # as a view step
        parts = [getattr(x, field.name) for field in dataclasses.fields(x)]
    else:
        return x
    new = [part if type(part) is int else map_symbols(function, part) for part in parts]
    if all(map(operator.is_, new, parts)):
        return x
    if kind is dict:
        return dict(zip(x, new, strict=True))
    return kind(new) if kind in (tuple, list) else kind(*new)


def symbols_in(x: Any) -> list[Symbol]:
    found: list[Symbol] = []
    map_symbols(lambda symbol: found.append(symbol) or symbol, x)  # type: ignore[func-returns-value]
    return found


def names_in(x: Any) -> set[str]:
    """The variables that the symbols in `x` are polynomials of."""
    return {name for symbol in symbols_in(x) for monomial in symbol.terms for name in monomial}


def evaluated(x: Any, values: Mapping[str, Any]) -> Any:
    return map_symbols(lambda symbol: symbol.at(values), x)
