"""`scipy.special`: the functions that SciPy writes in Python, with shortcuts in them."""

import math
from typing import Any

import numpy as np

from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.dropin.numpy.operands import inexact
from xpgrad.dropin.scipy.registry import replaces
from xpgrad.tensors.functions import elementwise as xp
from xpgrad.tensors.functions.manipulation import broadcast_arrays
from xpgrad.tensors.functions.statistics import logsumexp as unweighted


@replaces("special")
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """SciPy drops the terms whose weight is 0, and with them the derivative by that weight."""
    a, weights = broadcast_arrays(inexact(a), inexact(1.0 if b is None else b))
    if not a.size or not a.ndim or "c" in (a.dtype.kind, weights.dtype.kind):
        return NotImplemented
    if b is None and not return_sign:
        return unweighted(a, axis, keepdims=keepdims)
    weights = weights.astype(a.dtype) if b is None or type(b) in (int, float) else weights
    peak = xp.where(weights != 0, a.detach(), -math.inf).max(axis, keepdims=True)
    peak = xp.where(xp.isfinite(peak), peak, 0)
    # Drop a term with weight 0 whose exp overflows, since 0 * inf would be NaN.
    is_dropped = (weights == 0) & ~(a - peak < math.log(np.finfo(a.dtype).max))
    total = (weights * xp.exp(xp.where(is_dropped, 0, a - peak))).sum(axis, keepdims=True)
    with ignore_fp_errors():
        results = xp.log(abs(total) if return_sign else total) + peak, xp.sign(total.detach())
    value, sign = (x if keepdims else x.squeeze(axis) for x in results)
    return (value, sign) if return_sign else value
