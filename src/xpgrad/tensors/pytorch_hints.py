"""Errors that give our spelling for PyTorch's, and the forwarding of ndarray's methods."""

import functools
import math
import warnings
from collections.abc import Callable
from inspect import CO_VARARGS
from typing import Any, NoReturn, TypeVar, cast

from xpgrad.tensors import registry
from xpgrad.tensors.numpy_bridge import lifted_call, numpy_call
from xpgrad.tensors.pandas_checks import check_reduction
from xpgrad.tensors.pytorch_names import SPELLINGS

Method = TypeVar("Method", bound=Callable[..., Any])

# Most of PyTorch's functions do what the method of that name does. These are the others.
PYTORCH_FUNCTIONS = SPELLINGS | {
    "as_tensor": "xg.asarray",
    "autocast": "xg.amp.autocast",
    "GradScaler": "xg.amp.GradScaler",
    "inference_mode": "xg.no_grad",
    "is_tensor": "isinstance(x, xg.Tensor)",
    "double": "xg.float64",
    "float": "xg.float32",
    "half": "xg.float16",
    "int": "xg.int32",
    "long": "xg.int64",
    "normal": "xg.random.normal",
    "rand_like": "xg.random.random(x.shape, dtype=x.dtype, device=x.device)",
    "randn_like": "xg.random.normal(size=x.shape, dtype=x.dtype, device=x.device)",
    "cat": "xg.concat(arrays, axis)",
    "clamp": "xg.clip",
    "from_numpy": "xg.asarray",
    "rand": "xg.random.random(size)",
    "randn": "xg.random.normal(size=size)",
    "randint": "xg.random.integers",
    "randperm": "xg.random.permutation",
}
PYTORCH_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}

PYTORCH_VIEW = "Tensors follow NumPy, whose .view takes a dtype: use .reshape(shape)."


def warn_of_no_op_transpose(axes: tuple[Any, ...]) -> None:
    if lifted_call.get() is None:  # in NumPy code, this is no habit from PyTorch
        message = (
            f"transpose{axes} lists the axes in their new order, as in NumPy, and so changes "
            f"nothing. To exchange them, as PyTorch would, use .swapaxes{axes} or .T."
        )
        warnings.warn(message, stacklevel=3)


class Size(int):
    """An int that explains PyTorch's `x.size(0)` when it is called."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(".size is the number of elements, as in NumPy: use .shape or .shape[axis].")


class MissingMethod(str):
    """A descriptor that raises a hint for its name. A `__getattr__` would slow every attribute."""

    def __get__(self, tensor: object, kind: type) -> NoReturn:
        raise AttributeError(f"Tensors follow NumPy, and have no .{self}. Use: {SPELLINGS[self]}")


def explain_pytorch_methods(kind: Any) -> None:
    missing = SPELLINGS.keys() - vars(kind).keys()
    for name in sorted(missing):
        setattr(kind, name, MissingMethod(name))
    kind.__dir__ = lambda tensor: set(object.__dir__(tensor)) - missing  # for tab completion


def numpy_method(name: str) -> Callable[..., Any]:
    """ndarray's method of this name. PyTorch's keywords get an error with our spelling."""

    def method(*args: Any, **keywords: Any) -> Any:
        for word in keywords.keys() & PYTORCH_KEYWORDS:
            raise TypeError(f"Tensors follow NumPy: write {PYTORCH_KEYWORDS[word]}= for {word}=.")
        return registry.dropin().apply_method(name, args, keywords)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`."
    return method


def numpy_keywords(method: Method) -> Method:
    """Send calls with arguments that `method` lacks, such as out=, to dropin's version."""
    code, general = method.__code__, numpy_method(method.__name__)
    names = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    most = math.inf if code.co_flags & CO_VARARGS else code.co_argcount

    @functools.wraps(method)
    def checked(*args: Any, **keywords: Any) -> Any:
        if (call := numpy_call.get()) is not None and call.labels:
            check_reduction(args[0], method.__name__, args[1:], keywords)
        is_simple = len(args) <= most and names.issuperset(keywords)
        return (method if is_simple else general)(*args, **keywords)

    return cast(Method, checked)
