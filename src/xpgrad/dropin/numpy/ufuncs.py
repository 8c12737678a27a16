"""NumPy's ufuncs, and the keywords that they all share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.devices import default_device
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_shape, broadcasts_to
from xpgrad.dropin.numpy.operands import concrete, into_out, mask_of, on_device_of, operand
from xpgrad.dropin.numpy.registry import IMPLEMENTATIONS, implements
from xpgrad.tensors.functions import elementwise, products
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.functions.elementwise import isinf, isnan, signbit, where
from xpgrad.tensors.functions.manipulation import broadcast_to, expand_dims, moveaxis
from xpgrad.tensors.functions.special import formulas as special
from xpgrad.tensors.memory_order import like_copy, like_ufunc
from xpgrad.tensors.pandas_checks import check_pandas_operand
from xpgrad.tensors.registry import UFUNCS
from xpgrad.tensors.tensor import Tensor

Function = Callable[..., Any]

IMPLEMENTATIONS.update(UFUNCS)


def call(ufunc: np.ufunc, function: Function, /, *inputs: Any, **options: Any) -> Any:
    """`ufunc(*inputs, **options)`. `function` implements the call without any options."""
    if not ufunc.nin <= len(inputs) <= ufunc.nargs:
        raise TypeError(f"{ufunc.__name__} takes {ufunc.nin} arrays, but got {len(inputs)}.")
    for given in inputs:
        check_pandas_operand(given)
    inputs, outs = tuple(map(operand, inputs[: ufunc.nin])), inputs[ufunc.nin :]
    function = (
        partial(_laid_out, function, options.get("order")) if not ufunc.signature else function
    )
    if not outs and not options:
        return function(*inputs)
    outs = outs or options.pop("out", ())
    outs = outs if isinstance(outs, tuple) else (outs,)
    mask, casting = options.pop("where", True), options.pop("casting", "same_kind")
    dtype, signature = options.pop("dtype", None), options.pop("signature", None)
    options = {name: value for name, value in options.items() if name not in ("order", "subok")}
    if dtype is not None:
        signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
    if signature is not None or casting != "same_kind":
        inputs = in_loop_dtypes(ufunc, inputs, signature, casting)
    if ufunc.signature is not None and mask is True:
        results = _over_axes(ufunc, function, inputs, **options)
    elif options or ufunc.signature is not None:
        raise TypeError(f"{ufunc.__name__} takes no keyword {next(iter(options), 'where')!r}.")
    elif mask is True:
        results = function(*inputs)
    else:
        mask = mask_of(mask)
        with ignore_fp_errors():  # the masked elements may lie outside the domain
            results = function(*(_masked_to_one(x, mask) for x in inputs))
    if ufunc.nout == 1:
        return _store(results, outs[0] if outs else None, mask, casting)
    outs += (None,) * ufunc.nout
    return tuple(_store(x, out, mask, casting) for x, out in zip(results, outs, strict=False))


def _laid_out(function: Function, order: str | None, *inputs: Any) -> Any:
    """Call an elementwise function, and give its result NumPy's memory order."""
    result = function(*inputs)
    if not isinstance(result, Tensor) or result._is_mutable:  # an operand, returned unchanged
        return result
    result = like_ufunc(result, *inputs)
    return result if order in ("K", None) else like_copy(result, result, order)


def _masked_to_one(x: ArrayLike, mask: Tensor) -> Any:
    """Replace masked-out elements by 1, so that a NaN among them cannot reach a gradient."""
    return where(mask, x, True) if isinstance(x, Tensor) else x


def _store(result: Tensor, out: Any, mask: ArrayLike, casting: Any) -> Any:
    if isinstance(out, Tensor | np.ndarray) and result.shape != out.shape:
        if not broadcasts_to(result.shape, out.shape):
            raise ShapeError(f"out= has shape {out.shape}, but the result has {result.shape}.")
        result = broadcast_to(result, out.shape)
    if mask is True:
        return into_out(result, out, casting)
    if out is None or out is ...:
        return where(mask, result, False)
    if np.can_cast(result.dtype, out.dtype, casting):
        result = result.astype(out.dtype, copy=False)
    return into_out(where(mask, result, out), out, casting)


def _over_axes(
    ufunc: np.ufunc,
    function: Function,
    inputs: tuple[Any, ...],
    axes: Any = None,
    axis: int | None = None,
    keepdims: bool = False,
) -> Tensor:
    """Call a product such as np.matmul with `axes=`, by moving the core axes to the end."""
    if ufunc.__name__ != "vecdot" and (axis is not None or keepdims):
        raise TypeError(f"{ufunc.__name__} takes axes=, but neither axis= nor keepdims=.")
    if axes is None and ufunc.__name__ != "vecdot":
        return function(*inputs)
    axes = [as_shape(x) for x in axes or [-1 if axis is None else axis] * (2 + keepdims)]
    moved = (moveaxis(x, own, range(-len(own), 0)) for x, own in zip(inputs, axes, strict=False))
    result = function(*moved)
    if keepdims:
        return expand_dims(result, axes[2] if len(axes) > 2 else -1)
    return moveaxis(result, range(-len(axes[2]), 0), axes[2]) if len(axes) > 2 else result


def in_loop_dtypes(
    ufunc: np.ufunc, inputs: tuple[Any, ...], signature: Any = None, casting: Any = "same_kind"
) -> tuple[Tensor, ...]:
    """The operands as tensors, in the dtypes in which NumPy would compute."""
    kinds = [
        x.dtype if isinstance(x, Tensor) else np.dtype(bool) if type(x) is bool else type(x)
        for x in inputs
    ]
    fixed = {} if signature is None else {"signature": signature}
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), casting=casting, **fixed)
    return tuple(asarray(x, dtype) for x, dtype in zip(inputs, loop, strict=False))


def formula(*names: str) -> Callable[[Function], Function]:
    """Register the implementation of some ufuncs. It gets tensors in NumPy's loop dtypes."""

    def register(function: Function) -> Function:
        for ufunc in filter(None, (getattr(np, name, None) for name in names)):
            implements(ufunc)(lambda *x, ufunc=ufunc: function(*in_loop_dtypes(ufunc, x)))
        return function

    return register


formula("fabs")(elementwise.abs)
formula("rint")(elementwise.round)
formula("float_power")(elementwise.pow)
formula("vecdot")(products.vecdot)
formula("cbrt")(special.cbrt)
formula("exp2")(lambda x: 2.0**x)
formula("deg2rad", "radians")(lambda x: x * (math.pi / 180))
formula("rad2deg", "degrees")(lambda x: x * (180 / math.pi))
formula("divmod")(lambda a, b: (a // b, a % b))
formula("matvec")(lambda matrix, vector: +(matrix @ vector[..., None])[..., 0])
formula("vecmat")(lambda vector, matrix: +(vector.conj()[..., None, :] @ matrix)[..., 0, :])
implements(np._core.umath.clip)(elementwise.clip)  # type: ignore[attr-defined]


def _sign_bit(x: Tensor) -> Tensor:
    """The sign as 1 or -1. Unlike np.sign it is never 0, which would zero a derivative."""
    return where(signbit(x) if x.dtype.kind == "f" else x < 0, -1, 1).astype(x.dtype)


@formula("fmod")
def fmod(a: Tensor, b: Tensor) -> Tensor:
    sign = _sign_bit(a)
    return sign * (sign * a % abs(b))


@formula("modf")
def modf(x: Tensor) -> tuple[Tensor, Tensor]:
    return where(isinf(x), 0, x) - elementwise.trunc(where(isinf(x), 0, x)), elementwise.trunc(x)


@formula("ldexp")
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """Multiply in three steps, since 2 ** exponent can overflow when the result does not."""
    limit = 3 * (np.finfo(x.dtype).maxexp - 2)
    exponent = exponent.clip(-limit, limit)
    for extra in range(3):
        x = x * 2.0 ** ((exponent + extra) // 3).astype(x.dtype)
    return x


@formula("frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    exponent = on_device_of(np.frexp(concrete(x, "np.frexp"))[1], x)
    return ldexp(x, -exponent), exponent


@formula("heaviside")
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return where(x == 0, at_zero, (elementwise.sign(x) + 1) / 2)


@formula("logaddexp2")
def logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return elementwise.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


@formula("fmax")
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return where(isnan(b), a, where(isnan(a), b, elementwise.maximum(a, b)))


@formula("fmin")
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return where(isnan(b), a, where(isnan(a), b, elementwise.minimum(a, b)))


def _piecewise_constant(ufunc: np.ufunc, *inputs: Any) -> Tensor:
    """Implement a piecewise constant ufunc by running NumPy on the detached values."""
    result = np.asarray(ufunc(*concrete(inputs, f"np.{ufunc.__name__}")))
    return +asarray(result, device=default_device())


for _ufunc in (np.gcd, np.lcm, np.bitwise_count, np.spacing):
    implements(_ufunc)(partial(_piecewise_constant, _ufunc))
