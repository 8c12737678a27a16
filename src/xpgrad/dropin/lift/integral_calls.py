"""SciPy's compiled `quad`. It runs on plain numbers, and a Gauss rule over the pieces that it chose
then gives the integral its derivative."""

import inspect
from typing import Any

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.refusals import advice, refusal
from xpgrad.dropin.lift.boundary import lifted
from xpgrad.dropin.lift.shadows import seen
from xpgrad.dropin.lift.standins import as_number, is_traced, numbers_of
from xpgrad.tensors.tensor import Tensor, as_tensor

NODES = 24
# A jump that moves has a slope that no sum of samples shows. quad either closes in on it, or
# leaves an error that a second rule does not share.
NARROWEST_PIECE = 2**-10
LARGEST_MISS = 1e-8


def is_quad(function: Any) -> bool:
    return function.__qualname__ == "quad" and function.__module__.startswith("scipy.integrate.")


def integrate(quad: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(quad).bind(*args, **kwargs).arguments
    function, a, b = given.pop("func"), seen(given.pop("a")), seen(given.pop("b"))
    if not callable(function):  # a LowLevelCallable
        return quad(*args, **kwargs)
    function, extra = lifted(function), given.pop("args", ())
    extra = extra if isinstance(extra, tuple) else (extra,)
    traced = is_traced(a) or is_traced(b)

    def on_numbers(t: float) -> Any:
        nonlocal traced
        height = function(t, *extra)
        traced = traced or is_traced(height)
        return numbers_of(height)

    found = quad(on_numbers, numbers_of(a), numbers_of(b), **given)
    if not traced:
        return found
    if any(given.get(name) is not None for name in ("points", "weight")) or np.iscomplex(found[0]):
        raise _refused("with points=, weight= or complex values")
    pieces = quad(on_numbers, numbers_of(a), numbers_of(b), **given | {"full_output": 1})[2]
    terms = _gauss_terms(lambda t: function(t, *extra), a, b, pieces)
    total = terms.sum()
    if not abs(total - found[0]) <= LARGEST_MISS * abs(terms).sum():
        raise _refused("unless the integrand is smooth and the tolerances are tight")
    return (as_number(found[0] + (total - total.detach())), *found[1:])


def _gauss_terms(function: Any, a: Any, b: Any, pieces: dict[str, Any]) -> Tensor:
    """The terms of a rule for u from 0 to 1, which maps to the limits as it does in QUADPACK."""
    if b < a:
        return -_gauss_terms(function, b, a, pieces)
    starts, stops = (pieces[name][: pieces["last"]] for name in ("alist", "blist"))
    widths = stops - starts
    if widths.size and widths.min() < NARROWEST_PIECE * widths.sum():
        raise _refused("for an integrand with a jump, a kink or a sharp peak")
    cuts = (np.sort(starts + 0.382 * widths) - starts.min(initial=np.inf)) / widths.sum()
    edges = np.array([0, *cuts, 1])  # not quad's own, where a jump could hide from both rules
    nodes, weights = np.polynomial.legendre.leggauss(NODES)
    halves = np.diff(edges)[:, None] / 2
    places, weights = (edges[:-1, None] + halves * (1 + nodes)).ravel(), (halves * weights).ravel()

    def height(u: float) -> Any:
        if -np.inf < a and b < np.inf:
            return (b - a) * at(a + (b - a) * u)
        far = (1 - u) / u
        if a == -np.inf and b == np.inf:
            return (at(far) + at(-far)) / u**2
        return at(b - far if a == -np.inf else a + far) / u**2

    def at(t: Any) -> Any:
        return function(as_number(t) if isinstance(t, Tensor) else float(t))

    return as_tensor([height(u) for u in places.tolist()]).reshape(-1) * weights


def _refused(case: str) -> Exception:
    return refusal(GradientError(f"quad cannot be differentiated {case}. {advice()}"))
