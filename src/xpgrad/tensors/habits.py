"""Meeting the habits that users bring from PyTorch and NumPy."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])

PYTORCH_METHODS = {
    "view": ".reshape(shape)",
    "permute": ".transpose(axes)",
    "unsqueeze": "xg.expand_dims(x, axis) or x[:, None]",
    "expand": "xg.broadcast_to(x, shape)",
    "contiguous": "the tensor as it is: any layout works",
    "clone": ".copy()",
    "clamp": ".clip(min, max)",
    "numel": ".size",
    "dim": ".ndim",
    "t": ".T",
    "cpu": '.to("cpu")',
    "cuda": '.to("cuda")',
    "float": ".astype(xg.float32)",
    "double": ".astype(xg.float64)",
    "long": ".astype(xg.int64)",
    "gather": "xg.take_along_axis(x, indices, axis)",
    "masked_fill": "xg.where(mask, value, x)",
    "mm": "x @ y",
    "pow": "x ** y",
    "zero_": "x[...] = 0",
    "copy_": "x[...] = value",
    "fill_": "x[...] = value",
    "add_": "x += value",
    "sub_": "x -= value",
    "mul_": "x *= value",
    **{name: f"xg.{name}(x)" for name in ("abs", "exp", "log", "sqrt", "sin", "cos", "tanh")},
    **{name: f"nn.functional.{name}" for name in ("relu", "sigmoid", "softmax")},
}
PYTORCH_FUNCTIONS = {
    "cat": "xg.concat(arrays, axis)",
    "clamp": "xg.clip",
    "from_numpy": "xg.asarray",
    "rand": "xg.random.random(size)",
    "randn": "xg.random.normal(size=size)",
    "randint": "xg.random.integers",
    "randperm": "xg.random.permutation",
}
PYTORCH_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}

# What `np.sum(tensor)` and the like pass on to the method, when their caller passed nothing.
NUMPY_DEFAULTS = {"out": None, "dtype": None, "order": "C"}


class Size(int):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(".size is the number of elements, as in NumPy: use .shape or .shape[axis].")


def explain_pytorch_methods(kind: type) -> None:
    """Properties, as a `__getattr__` would slow down every attribute of every tensor."""

    def refuse(name: str, tensor: Any) -> Any:
        advice = PYTORCH_METHODS[name]
        raise AttributeError(f"Tensors follow NumPy, and have no .{name}: use {advice}.")

    for name in PYTORCH_METHODS:
        setattr(kind, name, property(functools.partial(refuse, name)))


def numpy_keywords(method: Method) -> Method:
    """Let a method ignore NumPy's defaults, and give our spelling of PyTorch's keywords."""

    @functools.wraps(method)
    def checked(*args: Any, **keywords: Any) -> Any:
        for name, value in list(keywords.items()):
            if name in PYTORCH_KEYWORDS:
                raise TypeError(
                    f"Tensors follow NumPy: write {PYTORCH_KEYWORDS[name]}= for {name}=."
                )
            if (
                name in NUMPY_DEFAULTS
                and isinstance(value, str | None)
                and value == NUMPY_DEFAULTS[name]
            ):
                del keywords[name]
        return method(*args, **keywords)

    return cast(Method, checked)
