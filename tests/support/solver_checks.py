"""Compare a solver's derivatives, in both modes and to second order, with a reference's."""

import numpy as np
from numpy.testing import assert_allclose

import xpgrad as xg


def differences(function, x, step):
    """The Jacobian by central differences, with the input's axis last."""
    moves = step * np.eye(len(x))
    return np.stack([(function(x + e) - function(x - e)) / (2 * step) for e in moves], -1)


def check(function, x, exact=None, rtol=1e-5, second=True):
    """`exact` is a closed form of `function`. Without one, `function` must be accurate enough."""
    x = np.array(x, float, ndmin=1)

    def reference(x):
        return np.asarray((exact or function)(x))

    value, _ = xg.vjp(function, x)
    assert_allclose(value, function(x.copy()), rtol=1e-7, atol=1e-12)
    slopes = differences(reference, x, 1e-5)
    for mode in ("reverse", "forward"):
        found = xg.jacobian(function, mode=mode)(x)
        assert_allclose(found, slopes, rtol, rtol * abs(slopes).max() + 1e-9, err_msg=mode)
    if second:
        curvature = differences(lambda x: differences(reference, x, 3e-4), x, 3e-4)
        floor = 30 * rtol * max(abs(curvature).max(), abs(slopes).max())
        assert_allclose(xg.hessian(function)(x), curvature, 30 * rtol, floor, err_msg="hessian")
