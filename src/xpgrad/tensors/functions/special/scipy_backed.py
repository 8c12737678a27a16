"""The special functions that need SciPy, or on a GPU, CuPy's function of the same name."""

import math
from collections.abc import Callable

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.op import Op
from xpgrad.ops.special import scipy_backed
from xpgrad.ops.special.base import Special
from xpgrad.tensors.functions.elementwise import from_parts, isfinite, trunc, where
from xpgrad.tensors.functions.special.operands import formula, primitive
from xpgrad.tensors.functions.special.primitives import erf, erfcx
from xpgrad.tensors.tensor import Tensor, apply, as_tensor

__all__ = [
    "airy", "dawsn", "ellipeinc", "ellipkinc", "erfi", "fresnel", "hankel1", "hankel2", "hyp0f1",
    "hyp1f1", "hyp2f1", "hyperu", "owens_t", "sici", "spence", "spherical_in", "spherical_jn",
    "spherical_kn", "spherical_yn", "voigt_profile", "wofz", "wrightomega",
]  # fmt: skip

spence, wrightomega = primitive(scipy_backed.spence), primitive(scipy_backed.wrightomega)
owens_t = primitive(scipy_backed.owens_t, "h, a")
ellipkinc = primitive(scipy_backed.ellipkinc, "phi, m")
ellipeinc = primitive(scipy_backed.ellipeinc, "phi, m")
hyp0f1, hyp1f1 = primitive(scipy_backed.hyp0f1, "b, x"), primitive(scipy_backed.hyp1f1, "a, b, x")
hyperu = primitive(scipy_backed.hyperu, "a, b, x")
hyp2f1 = primitive(scipy_backed.hyp2f1, "a, b, c, x")


def airy(x: ArrayLike) -> tuple[Tensor, ...]:
    """Ai, Ai', Bi and Bi'."""
    ops = scipy_backed.ai, scipy_backed.ai_prime, scipy_backed.bi, scipy_backed.bi_prime
    return tuple(apply(op, x) for op in ops)


def fresnel(x: ArrayLike) -> tuple[Tensor, Tensor]:
    """The Fresnel integrals S and C."""
    return apply(scipy_backed.fresnel_sine, x), apply(scipy_backed.fresnel_cosine, x)


def sici(x: ArrayLike) -> tuple[Tensor, Tensor]:
    """The sine and cosine integrals."""
    return apply(scipy_backed.sine_integral, x), apply(scipy_backed.cosine_integral, x)


def hankel1(v: ArrayLike, x: ArrayLike) -> Tensor:
    """jv(v, x) + i yv(v, x)."""
    return apply(scipy_backed.hankel1, v, as_tensor(x) + 0j)


def hankel2(v: ArrayLike, x: ArrayLike) -> Tensor:
    """jv(v, x) - i yv(v, x)."""
    return apply(scipy_backed.hankel2, v, as_tensor(x) + 0j)


def _spherical(op: Op) -> Callable[..., Tensor]:
    assert isinstance(op, Special)

    def function(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Tensor:
        z = as_tensor(z)
        order = n if type(n) is int else trunc(as_tensor(n, z.device))
        return apply(op.rules[0].function if derivative else op, order, z)

    function.__name__ = function.__qualname__ = op.function
    function.__doc__ = f"SciPy's `{op.function}(n, z, derivative=False)`, for each element."
    return function


spherical_jn = _spherical(scipy_backed.spherical_jn)
spherical_yn = _spherical(scipy_backed.spherical_yn)
spherical_in = _spherical(scipy_backed.spherical_in)
spherical_kn = _spherical(scipy_backed.spherical_kn)


def _times_i(z: Tensor) -> Tensor:
    return from_parts(-z.imag, z.real)


@formula
def wofz(z: Tensor) -> Tensor:
    """Faddeeva's function, exp(-z^2) erfc(-i z)."""
    return erfcx(-_times_i(z))


@formula
def erfi(z: Tensor) -> Tensor:
    """-i erf(i z)."""
    turned = erf(_times_i(z))
    return -_times_i(turned) if z.dtype.kind == "c" else +turned.imag


@formula
def dawsn(x: Tensor) -> Tensor:
    """Dawson's integral, exp(-x^2) erfi(x) sqrt(pi) / 2."""
    if x.dtype.kind == "c":
        raise TypeError(f"dawsn takes real numbers, not {x.dtype}.")
    return wofz(x).imag * (math.sqrt(math.pi) / 2)


@formula
def voigt_profile(x: Tensor, sigma: Tensor, gamma: Tensor) -> Tensor:
    """The density of a normal variable of deviation sigma plus a Cauchy one of half-width gamma."""
    width = math.sqrt(2) * where(sigma == 0, 1, sigma)
    density = wofz(from_parts(x / width, gamma / width)).real / (math.sqrt(math.pi) * width)
    spike = (x == 0) & (gamma == 0)
    norm = x * x + gamma * gamma
    blur = sigma**2 * (3 * x * x - gamma * gamma) / norm**2  # 0, but gives the curvature in sigma
    cauchy = where(spike, math.inf, gamma / (math.pi * norm) * (1 + where(isfinite(blur), blur, 0)))
    return where(sigma == 0, cauchy, density)
