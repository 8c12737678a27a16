"""Substitutes for `np.vectorize`, `statistics` and others that convert numbers in C code."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.dropin.lift import numpy_calls
from xpgrad.dropin.lift.callees import callee, substitutes
from xpgrad.dropin.lift.items import get_item, iterable
from xpgrad.dropin.lift.rewritten_functions import rewrite
from xpgrad.dropin.numpy.operands import map_tensors
from xpgrad.dropin.numpy.shapes import atleast_1d
from xpgrad.dropin.shadows import find_tensors
from xpgrad.dropin.unwrapping import as_number, concrete_value
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.tensors.to_python import is_followed


@substitutes(np.vectorize.__call__)
def _vectorized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the vectorized function on each element in Python, and stack the results."""
    if self.signature is not None or not callable(self.pyfunc):
        return rewrite(np.vectorize.__call__)(self, *args, **kwargs)
    named: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    arrays = {
        k: numpy_calls.call(np.asarray, x) for k, x in named.items() if k not in self.excluded
    }
    flat = {key: callee(array.ravel)() for key, array in arrays.items()}
    places = np.broadcast_arrays(*(np.arange(x.size).reshape(x.shape) for x in arrays.values()))
    if not places or not places[0].size:
        return self(*map_tensors(concrete_value, args), **map_tensors(concrete_value, kwargs))
    function, results = callee(self.pyfunc), []
    for place in zip(*(p.ravel().tolist() for p in places), strict=True):
        given = named | {k: callee(flat[k].item)(i) for k, i in zip(flat, place, strict=True)}
        positional = [given.pop(position) for position in range(len(args))]
        results.append(function(*positional, **given))
    results, tensors = find_tensors(results)
    if not tensors:
        replay = np.vectorize(lambda i: results[i], self.otypes)
        return replay(np.arange(len(results)).reshape(places[0].shape))
    columns = list(zip(*results, strict=True)) if type(results[0]) is tuple else [results]
    dtypes = self.otypes or [as_tensor(column[0]).dtype for column in columns]
    outputs = [
        numpy_calls.call(np.array, column, dtype).reshape(places[0].shape)
        for column, dtype in zip(columns, dtypes, strict=True)
    ]
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


@substitutes(np.ndenumerate)
def _enumerated(array: Any) -> Any:
    array = numpy_calls.call(np.asarray, array)
    return ((place, get_item(array, place)) for place in np.ndindex(array.shape))


for _name in ("replace", "_replace", "asdict", "_asdict_inner", "astuple", "_astuple_inner"):
    if _original := getattr(dataclasses, _name, None):
        substitutes(_original)(lambda *args, _f=_original, **named: rewrite(_f)(*args, **named))
substitutes(np.finfo)(lambda dtype: np.finfo(dtype.dtype if isinstance(dtype, Tensor) else dtype))


def _integral(original: Any) -> None:
    """np.polynomial's integrals skip a lone coefficient of 0. A second 0 above it prevents that."""

    @substitutes(original)
    def call(c: Any, m: Any = 1, k: Any = (), lbnd: Any = 0, scl: Any = 1, axis: int = 0) -> Any:
        c, tensors = find_tensors(c)
        if not any(map(is_followed, tensors)) or (c := atleast_1d(c)).shape[axis] > 1:
            return rewrite(original)(c, m, k, lbnd, scl, axis)
        padded = np.concatenate([c, 0 * c], axis)
        return np.delete(rewrite(original)(padded, m, k, lbnd, scl, axis), -1, axis)


for _series in ("Polynomial", "Chebyshev", "Legendre", "Laguerre", "Hermite", "HermiteE"):
    _integral(getattr(np.polynomial, _series)._int)


def _statistic(original: Any, formula: Callable[[Tensor], Tensor]) -> None:
    @substitutes(original)
    def call(data: Any, /, *args: Any, **kwargs: Any) -> Any:
        data, tensors = find_tensors(list(iterable(data)))
        if not tensors or args or kwargs or len(data) < 2:
            return rewrite(original)(data, *args, **kwargs)
        return as_number(formula(as_tensor(data)))


_statistic(statistics.mean, lambda x: x.mean())
_statistic(statistics.harmonic_mean, lambda x: 1 / (1 / x).mean())
_statistic(statistics.variance, lambda x: x.var(ddof=1))
_statistic(statistics.pvariance, lambda x: x.var())
_statistic(statistics.stdev, lambda x: x.std(ddof=1))
_statistic(statistics.pstdev, lambda x: x.std())
