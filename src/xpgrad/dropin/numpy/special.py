"""Finds the implementations of `scipy.special`'s functions, which are ufuncs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from xpgrad.dropin.numpy.stats_ufuncs import FORMULAS
from xpgrad.tensors.functions.special import BY_NAME


def implementation_for(ufunc: Any) -> Callable[..., Any] | None:
    """Our function for one of SciPy's ufuncs, or None."""
    name = ufunc.__name__
    if getattr(sys.modules.get("scipy.special._ufuncs"), name, None) is not ufunc:
        return None
    if name in FORMULAS:
        return FORMULAS[name]
    # A Python wrapper such as scipy.special.zeta calls a ufunc with a private name.
    name = name.removeprefix("_").removeprefix("riemann_")
    if name.startswith("spherical_") and name.endswith("_d"):
        return partial(BY_NAME[name.removesuffix("_d")], derivative=True)
    return BY_NAME.get(name)
