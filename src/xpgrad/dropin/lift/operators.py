"""Hooks for arithmetic and comparisons."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from xpgrad.autodiff.modes import paused_below
from xpgrad.core.devices import host
from xpgrad.core.dtypes import PYTHON_NUMBERS
from xpgrad.dropin.lift.inlining import HOOKS, class_attribute, rewritten_method
from xpgrad.dropin.shadows import SHADOWS, find_tensors, shadow_or_self, writable
from xpgrad.dropin.unwrapping import (
    ATOMS,
    concrete_value,
    has_numbers,
    is_traced,
    untraced_to_numpy,
)
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.tensor import Tensor, as_tensor

_ARITHMETIC = {
    "ADD": "add", "SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv",
    "FLOOR_DIVIDE": "floordiv", "REMAINDER": "mod", "POWER": "pow", "MATRIX_MULTIPLY": "matmul",
    "AND": "and", "OR": "or", "XOR": "xor", "LSHIFT": "lshift", "RSHIFT": "rshift",
}  # fmt: skip
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_MAY_RAISE = ("truediv", "floordiv", "mod", "pow")  # for Python's numbers, where NumPy's warn

_NUMERIC = (Tensor, np.ndarray, np.generic, int, float, complex)
_SPARSE_MODULES = ("scipy.sparse", "xpgrad.dropin.scipy")

OPERATORS: dict[Any, Callable[..., Any]] = {}  # what stands in for `operator.add` and the like


class _Binary:
    def __init__(self, name: str, mirrored: str, in_place: bool = False) -> None:
        self.name, self.mirrored, self.in_place = name, f"__{mirrored}__", in_place
        self.methods = [f"__i{name}__", f"__{name}__"][1 - in_place :]
        self.native = getattr(operator, self.methods[0])
        OPERATORS[self.native] = self.apply

    def hook(self, pair: tuple[Any, Any]) -> Any:
        a, b = pair
        if type(a) in ATOMS and type(b) in ATOMS:
            return self.native(a, b)
        return self.apply(a, b)

    def apply(self, a: Any, b: Any) -> Any:
        if isinstance(a, _NUMERIC) and isinstance(b, _NUMERIC):
            return self.on_arrays(a, b)
        if type(a) in (str, bytes) and self.name == "mod":
            return a % (tuple(map(for_display, b)) if type(b) is tuple else for_display(b))
        if type(a) is Fraction or type(b) is Fraction:  # beside a float, it counts as one
            if isinstance(a, Tensor) or isinstance(b, Tensor):
                return self.apply(*(float(x) if type(x) is Fraction else x for x in (a, b)))
        elif self.name == "matmul" and hasattr(a, "iloc") and isinstance(shadow_or_self(b), Tensor):
            return shadow_or_self(b).__rmatmul__(
                a
            )  # pandas leaves every other operator to the tensor
        if (product := self.with_sparse(a, b)) is not NotImplemented:
            return product
        for owner, method, other in self.attempts(a, b):
            if (followed := rewritten_method(owner, method)) is not None:
                result = followed(other)
                if result is not NotImplemented:
                    return result
            elif owner is a and method in self.methods[:-1] and hasattr(a, method):
                break
        if isinstance(a, Tensor | np.ndarray | np.floating) or isinstance(b, Tensor | np.ndarray):
            return self.on_arrays(a, b)
        return self.native(a, b)

    def attempts(self, a: Any, b: Any) -> list[tuple[Any, str, Any]]:
        """The special methods that Python would try, up to the first that is compiled."""
        left, right = [(a, method, b) for method in self.methods], [(b, self.mirrored, a)]
        if isinstance(a, _NUMERIC):
            return right if _defers(a, b) else []
        if class_attribute(type(a), self.methods[-1]) and not rewritten_method(a, self.methods[-1]):
            return left[:-1]
        if type(a) is type(b):
            return left
        overrides = class_attribute(type(b), self.mirrored) is not class_attribute(
            type(a), self.mirrored
        )
        return (
            [*left[:-1], *right, left[-1]] if isinstance(b, type(a)) and overrides else left + right
        )

    def with_sparse(self, a: Any, b: Any) -> Any:
        modules = type(a).__module__, type(b).__module__
        if not any(str(name).startswith(_SPARSE_MODULES) for name in modules):
            return NotImplemented
        from xpgrad.dropin.scipy import sparse_operator

        return untraced_to_numpy(
            sparse_operator(self.name, self.in_place, shadow_or_self(a), shadow_or_self(b))
        )

    def on_arrays(self, a: Any, b: Any) -> Any:
        (left, right), tensors = find_tensors((a, b))
        if not tensors:
            return self.native(a, b)
        if self.in_place and left is a and isinstance(a, np.ndarray) and a.dtype.kind != "O":
            traced = next(filter(is_traced, tensors), None)
            if traced is None or a.dtype.kind not in "fc":
                return self.native(a, concrete_value(as_tensor(right)))
            left = writable(a, traced)
        if not isinstance(left, Tensor) and not isinstance(right, Tensor):  # tensors in a list
            left, right = (left, as_tensor(right)) if right is not b else (as_tensor(left), right)
        result = self.on_tensors(left, right)
        if result is left:
            return a
        was_traced = left is not a or right is not b or any(map(is_traced, tensors))
        return untraced_to_numpy(result) if was_traced and not paused_below.get() else result

    def on_tensors(self, a: Any, b: Any) -> Any:
        a_is_number, b_is_number = _is_number(a), _is_number(b)
        if a_is_number and b_is_number:
            return self.on_numbers(a, b)
        return self.native(_beside(a, b, a_is_number), _beside(b, a, b_is_number))

    def on_numbers(self, a: Any, b: Any) -> Any:
        """Python's numbers raise for 1 / 0, and give (-1) ** 0.5 as a complex number."""
        may_raise = self.name in _MAY_RAISE and has_numbers(a) and has_numbers(b)
        if may_raise and type(self.native(concrete_value(a), concrete_value(b))) is complex:
            a = a + 0j
        result = self.native(a, b)
        result._is_weak_scalar = True
        return result


def _is_number(x: Any) -> bool:
    return x._is_weak_scalar if isinstance(x, Tensor) else type(x) in PYTHON_NUMBERS


def _beside(x: Any, other: Any, is_number: bool) -> Any:
    """An operand as it meets another: a number in its dtype, and a plain array on its device."""
    if is_number:
        if isinstance(x, Tensor) and x.dtype.kind in "fc" and hasattr(other, "dtype"):
            weak = np.result_type(other.dtype, x.dtype.type().item())
            return x if weak == x.dtype else x.astype(weak)
    elif type(x) is np.ndarray and isinstance(other, Tensor) and other.device != host():
        return asarray(x, device=other.device)
    return x


def _defers(a: Any, b: Any) -> bool:
    """Whether the number or array `a` leaves an operator to the object `b`."""
    if _is_number(a) or getattr(type(b), "__array_ufunc__", ...) is None:
        return True
    if hasattr(type(b), "__array_ufunc__"):
        return False
    is_array_like = hasattr(b, "__len__") or hasattr(b, "__array__")
    return getattr(b, "__array_priority__", 0) > 0 or not (is_array_like or a.shape)


def for_display(x: Any) -> Any:
    """What to print or plot for a value."""
    x = shadow_or_self(x)
    if type(x) in (list, tuple) and not ATOMS.issuperset(map(type, x)):
        return type(x)(map(for_display, x))
    return concrete_value(x) if has_numbers(x) else x


def _unary(name: str, native: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        if type(x) in ATOMS:
            return native(x)
        x = shadow_or_self(x) if SHADOWS else x
        if not isinstance(x, Tensor):
            method = rewritten_method(x, name)
            return native(x) if method is None else method()
        result = native(x)
        result._is_weak_scalar = x._is_weak_scalar
        return result

    OPERATORS[native] = apply
    return apply


HOOKS.update(NEGATIVE=_unary("__neg__", operator.neg), POSITIVE=_unary("__pos__", operator.pos))
OPERATORS[abs] = _unary("__abs__", operator.abs)
for _opcode, _name in _ARITHMETIC.items():
    HOOKS[_opcode] = _Binary(_name, f"r{_name}").hook
    HOOKS[f"INPLACE_{_opcode}"] = _Binary(_name, f"r{_name}", in_place=True).hook
for _name, _mirrored in _MIRRORED.items():
    HOOKS[_name.upper()] = _Binary(_name, _mirrored).hook
