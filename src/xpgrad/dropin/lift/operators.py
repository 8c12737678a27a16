"""Hooks for arithmetic and comparisons."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import TAPE
from xpgrad.core.boxes import Box, innermost
from xpgrad.core.devices import host
from xpgrad.core.dtypes import PYTHON_NUMBERS
from xpgrad.core.user_code import package_of
from xpgrad.dropin import wrappers
from xpgrad.dropin.lift.array_likes import converting
from xpgrad.dropin.lift.caches import check_equal
from xpgrad.dropin.lift.hidden_reads import check_operand
from xpgrad.dropin.lift.implicit_calls import showing
from xpgrad.dropin.lift.inline_caches import cached
from xpgrad.dropin.lift.rewritten_functions import (
    HOOKS,
    Function,
    class_attribute,
    expects_python_errors,
    special_method,
)
from xpgrad.dropin.lift.text import for_text
from xpgrad.dropin.shadows import SHADOWS, find_tensors, shadow_or_self, writable
from xpgrad.dropin.unwrapping import (
    ATOMS,
    CONTAINERS,
    concrete_value,
    has_numbers,
    is_captured_nonfinite,
    is_traced,
    like_operands,
    untraced_to_numpy,
)
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.numpy_bridge import is_real_tensor
from xpgrad.tensors.pandas_checks import may_be_labelled
from xpgrad.tensors.tensor import Tensor, as_tensor

_ARITHMETIC = {
    "ADD": "add", "SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv",
    "FLOOR_DIVIDE": "floordiv", "REMAINDER": "mod", "POWER": "pow", "MATRIX_MULTIPLY": "matmul",
    "AND": "and", "OR": "or", "XOR": "xor", "LSHIFT": "lshift", "RSHIFT": "rshift",
}  # fmt: skip
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_DIFFERENTIABLE = ("add", "sub", "mul", "truediv", "pow", "matmul")
_MAY_RAISE = ("truediv", "floordiv", "mod", "pow")  # Python's numbers raise, and NumPy's only warn

_NUMERIC = (Tensor, np.ndarray, np.generic, int, float, complex)
_UNSHADOWED = ATOMS | {np.ndarray}  # operands that need no hook, unless they have a shadow
_BUILT_IN = ATOMS | CONTAINERS
_ORDINARY = ATOMS | {np.ndarray, Tensor}
_SPARSE_MODULES = ("scipy.sparse", "xpgrad.dropin.scipy")

OPERATORS: dict[Any, Function] = {}  # the substitutes for `operator.add` and the like


class _Binary:
    def __init__(self, name: str, mirrored: str, in_place: bool = False) -> None:
        self.name, self.mirrored, self.in_place = name, f"__{mirrored}__", in_place
        self.methods = [f"__i{name}__", f"__{name}__"][1 - in_place :]
        self.native = getattr(operator, self.methods[0])
        OPERATORS[self.native] = self.hook
        self.keeps_trace = not in_place and name in _DIFFERENTIABLE

    def hook(self, a: Any, b: Any) -> Any:
        """Compute `a + b`, or another operator: common cases here, and the rest in `apply`."""
        left, right = type(a), type(b)
        if left is Tensor and self.keeps_trace and _is_traced_array(a):
            if right in PYTHON_NUMBERS or _is_plain_operand(b, a):
                return self.native(a, b)
        elif right is Tensor and self.keeps_trace and _is_traced_array(b):
            if left in PYTHON_NUMBERS or _is_plain_operand(a, b):
                return self.native(a, b) if left is Tensor else getattr(b, self.mirrored)(a)
        elif left in _UNSHADOWED and right in _UNSHADOWED:
            if not SHADOWS or (shadow_or_self(a) is a and shadow_or_self(b) is b):
                return self.native(a, b)
        elif left in CONTAINERS and right in _BUILT_IN and self.name != "mod":
            if left not in (list, tuple) or not a or type(a[0]) is not Tensor:
                return self.native(a, b)
        elif method := _own_operator(left, right, self.methods[0]):
            result = method(a, b)
            return self.apply(a, b) if result is NotImplemented else result
        return self.checking_equality(a, b)

    def checking_equality(self, a: Any, b: Any) -> Any:
        result = self.apply(a, b)
        if self.name in ("eq", "ne") and _is_everywhere(result, self.name == "eq", (a, b)):
            check_equal(a, b)
        return result

    def apply(self, a: Any, b: Any) -> Any:
        if _is_number(a) and _is_number(b) and (type(a) is Tensor or type(b) is Tensor):
            result = self.on_numbers(a, b)
            return result if is_traced(result) or paused_below.get() else untraced_to_numpy(result)
        if not (type(a) in _ORDINARY and type(b) in _ORDINARY) and wrappers.applies((a, b)):
            result = wrappers.operate(self.name, self.in_place, a, b)
            return self.on_arrays(a, wrappers.numbers_of(b)) if result is NotImplemented else result
        if isinstance(a, _NUMERIC) and isinstance(b, _NUMERIC):
            return self.on_arrays(a, b)
        if type(a) in (str, bytes) and self.name == "mod":
            b = {k: for_text(x) for k, x in b.items()} if type(b) is dict else for_text(b)
            with showing():
                return a % b
        for attempt in (self.with_library_operand, self.with_special_methods):
            if (result := attempt(a, b)) is not NotImplemented:
                return result
        a, b = check_operand(a), check_operand(b)
        if isinstance(a, Tensor | np.ndarray | np.number) or isinstance(b, Tensor | np.ndarray):
            return converting(self.on_arrays, a, b)
        return self.native(a, b)

    def with_special_methods(self, a: Any, b: Any) -> Any:
        for owner, name, other in self.attempts(a, b):
            if (method := special_method(type(owner), name)) is not None:
                if (result := method(owner, other)) is not NotImplemented:
                    return result
            elif owner is a and name in self.methods[:-1] and hasattr(a, name):
                break
        return NotImplemented

    def attempts(self, a: Any, b: Any) -> list[tuple[Any, str, Any]]:
        """The special methods that Python would try, up to the first that is compiled."""
        left, right = [(a, method, b) for method in self.methods], [(b, self.mirrored, a)]
        if isinstance(a, _NUMERIC):
            return right if _defers(a, b) else []
        kind, forward = type(a), self.methods[-1]
        if class_attribute(kind, forward) and not special_method(kind, forward):
            return left[:-1]
        if kind is type(b):
            return left
        inherited = class_attribute(kind, self.mirrored)
        if isinstance(b, kind) and class_attribute(type(b), self.mirrored) is not inherited:
            return [*left[:-1], *right, left[-1]]  # a subclass's own `__radd__` precedes `__add__`
        return left + right

    def with_library_operand(self, a: Any, b: Any) -> Any:
        """Operators with a Fraction, a DataFrame, a Rotation or a sparse matrix."""
        has_tensor = isinstance(a, Tensor) or isinstance(b, Tensor)
        if has_tensor and Fraction in (type(a), type(b)):  # Python does the same beside a float
            return self.apply(*(float(x) if type(x) is Fraction else x for x in (a, b)))
        if self.name == "matmul" and hasattr(a, "iloc") and isinstance(shadow_or_self(b), Tensor):
            return shadow_or_self(b).__rmatmul__(a)  # pandas defers in every other operator
        is_rotation = type(a).__name__ == "Rotation" and package_of(type(a)) == "scipy"
        if (
            has_tensor
            and is_rotation
            and self.name == "pow"
            and not special_method(type(a), "__pow__")
        ):
            from xpgrad.dropin.scipy.traced_rotation import from_rotvec

            return from_rotvec(None, b * a.as_rotvec())  # before SciPy 1.17, the class is compiled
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
        result = self.native(_prepare_operand(left, right), _prepare_operand(right, left))
        if result is left:  # but `array += series` gives a Series
            return left if may_be_labelled(left, [b]) else a
        is_numpy = left is not a or right is not b or any(x._is_real is False for x in tensors)
        if not (is_numpy or any(map(is_traced, tensors))):
            return result
        if paused_below.get() and not any(map(is_real_tensor, tensors)):
            return result
        return like_operands(result, tensors, (a, b))

    def on_numbers(self, a: Any, b: Any) -> Any:
        """Python's numbers raise for 1 / 0, and give (-1) ** 0.5 as a complex number."""
        if self.name in ("add", "sub", "mul", *_MAY_RAISE):  # True + True is 2
            a, b = (x * 1 if isinstance(x, Tensor) and x.dtype == bool else x for x in (a, b))
        is_safe = type(b) in (int, float) and self.name != "pow" and b != 0
        may_raise = self.name in _MAY_RAISE and not is_safe
        if may_raise and (
            (has_numbers(a) and has_numbers(b)) or is_captured_nonfinite(self.native(a, b))
        ):
            try:
                if type(self.native(concrete_value(a), concrete_value(b))) is complex:
                    a = a + 0j
            except ArithmeticError:
                if expects_python_errors():
                    raise
        result = self.native(a, b)
        result._is_weak_scalar = True
        return result


def _is_traced_array(x: Tensor) -> bool:
    """Whether a running transform follows `x`, in place of an array. This must be quick."""
    value = x._cell.value
    if x._is_real or x._is_weak_scalar or not isinstance(value, Box):
        return False
    return value.trace is not TAPE and not value.trace.finished


def _is_plain_operand(other: Any, x: Tensor) -> bool:
    """Whether the tensor `x` can take this operand as it is."""
    if type(other) is Tensor:
        is_alike = other._is_weak_scalar and other._cell.value.dtype == x._cell.value.dtype
        return _is_traced_array(other) or (is_alike and not other._is_real)
    if type(other) is not np.ndarray or other.dtype.hasobject:
        return False
    has_shadow = SHADOWS and shadow_or_self(other) is not other
    return not has_shadow and type(innermost(x._cell.value)) is np.ndarray


@cached
def _own_operator(left: type, right: type, name: str) -> Function | None:
    """The rewritten `left.__add__` or the like, if Python is sure to try that method first."""
    comes_first = (left is right or right in ATOMS) and package_of(left) != "scipy"
    return special_method(left, name) if comes_first else None


def _is_everywhere(result: Any, flag: bool, operands: tuple[Any, Any]) -> bool:
    """Whether a comparison of tensors gave `flag` for all elements."""
    is_known = type(result) in (bool, np.bool, np.ndarray) and bool(find_tensors(operands)[1])
    return is_known and bool(np.all(result == flag))


def _is_number(x: Any) -> bool:
    return x._is_weak_scalar if isinstance(x, Tensor) else type(x) in PYTHON_NUMBERS


def _prepare_operand(x: Any, other: Any) -> Any:
    """Prepare an operand: a number gets the other's dtype, and a plain array its device."""
    if _is_number(x):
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


def _unary(name: str, native: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(x: Any) -> Any:
        if type(x) in ATOMS:
            return native(x)
        x = shadow_or_self(x) if SHADOWS else x
        if not isinstance(x, Tensor):
            return (special_method(type(x), name) or native)(check_operand(x))
        result = native(x)
        result._is_real = x._is_real
        result._is_weak_scalar = x._is_weak_scalar
        return result

    OPERATORS[native] = apply
    return apply


HOOKS.update(NEGATIVE=_unary("__neg__", operator.neg), POSITIVE=_unary("__pos__", operator.pos))
HOOKS["INVERT"] = _unary("__invert__", operator.invert)
OPERATORS[abs] = _unary("__abs__", operator.abs)
for _opcode, _name in _ARITHMETIC.items():
    HOOKS[_opcode] = _Binary(_name, f"r{_name}").hook
    HOOKS[f"INPLACE_{_opcode}"] = _Binary(_name, f"r{_name}", in_place=True).hook
for _name, _mirrored in _MIRRORED.items():
    HOOKS[_name.upper()] = _Binary(_name, _mirrored).hook
