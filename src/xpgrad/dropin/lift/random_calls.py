"""Random draws with traced parameters, by reparameterization: normal(m, s) is m + s * normal()."""

from typing import Any

import numpy as np

from xpgrad.dropin.numpy.operands import first_tensor, map_tensors
from xpgrad.dropin.unwrapping import as_number, concrete_value, is_traced, untraced_to_numpy
from xpgrad.tensors.tensor import Tensor, as_tensor

# For each distribution: its default parameters, and a formula of z, a draw with those defaults.
_SHIFTED = {"loc": 0.0, "scale": 1.0}, lambda z, loc, scale: loc + scale * z
_SCALED = {"scale": 1.0}, lambda z, scale: scale * z
_FAMILIES: dict[str, tuple[dict[str, float], Any]] = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), _SHIFTED),
    **dict.fromkeys(("exponential", "rayleigh"), _SCALED),
    "uniform": ({"low": 0.0, "high": 1.0}, lambda z, low, high: low + (high - low) * z),
    "lognormal": ({"mean": 0.0, "sigma": 1.0}, lambda z, mu, sigma: np.exp(mu + sigma * np.log(z))),
}


def draw(method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a method of a Generator or a RandomState. NotImplemented if it has no formula here."""
    name = method.__name__
    if name in ("choice", "permutation", "shuffle"):
        return _pick(method, args, kwargs)
    if name == "multivariate_normal":
        return _multivariate(method, *args, **kwargs)
    if name == "gamma":
        return _gamma(method, *args, **kwargs)
    if name not in _FAMILIES:
        return NotImplemented
    defaults, formula = _FAMILIES[name]
    given = {**defaults, **dict(zip((*defaults, "size"), args, strict=False)), **kwargs}
    parameters = [as_tensor(given.pop(key)) for key in defaults]
    shape = np.broadcast_shapes(*(parameter.shape for parameter in parameters))
    if given.get("size") is None:
        given["size"] = shape or None
    result = formula(method(**given), *parameters)
    return as_number(result) if given["size"] is None else untraced_to_numpy(result)


def _gamma(draw: Any, /, shape: Any, scale: Any = 1.0, size: Any = None) -> Any:
    """A gamma draw, differentiable in `scale` only: rejection sampling is not smooth in `shape`."""
    if is_traced(first_tensor([shape])):
        return NotImplemented
    shape, scale = map_tensors(concrete_value, shape), as_tensor(scale)
    if size is None:
        size = np.broadcast_shapes(np.shape(shape), scale.shape) or None
    result = scale * draw(shape, 1.0, size)
    return as_number(result) if size is None else untraced_to_numpy(result)


def _multivariate(draw: Any, /, mean: Any, cov: Any, size: Any = None, **options: Any) -> Any:
    """`multivariate_normal`. It factors the covariance as NumPy does, to give the same draws."""
    mean, cov, how = as_tensor(mean), as_tensor(cov), options.get("method", "svd")
    if how == "cholesky":
        factor = np.linalg.cholesky(cov)
    elif how == "eigh":
        variances, axes = np.linalg.eigh(cov)
        factor = axes * np.sqrt(abs(variances))
    else:
        u, variances, vh = np.linalg.svd(cov)
        factor = (u if isinstance(draw.__self__, np.random.Generator) else vh.T) * variances**0.5
    draw(np.zeros(len(mean)), np.eye(len(mean)), 0, **options)  # checks the options, draws nothing
    standard = draw.__self__.standard_normal((*np.ravel(() if size is None else size), len(mean)))
    return untraced_to_numpy(mean + standard @ factor.T)


def _pick(method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`choice`, `permutation` and `shuffle`: draw indices, then index the traced items."""
    if not args or len(args) > 4 or kwargs.get("axis"):
        return NotImplemented
    if method.__name__ == "shuffle" and not isinstance(args[0], Tensor):
        return NotImplemented  # a list shuffles whatever it holds
    items, rest, options = args[0], *(map_tensors(concrete_value, x) for x in (args[1:], kwargs))
    if first_tensor([items]) is None:
        return method(items, *rest, **options)
    if method.__name__ == "shuffle":
        items[...] = items[method.__self__.permutation(len(items))]
        return None
    return untraced_to_numpy(as_tensor(items)[method(len(items), *rest, **options)])
