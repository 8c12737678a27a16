"""SciPy's special functions, which reach a tensor as ufuncs."""

import sys
from collections.abc import Callable
from typing import Any

# The private ufuncs behind SciPy's wrappers
ALIASES = {"_lambertw": "lambertw", "_riemann_zeta": "zeta", "_zeta": "zeta"}


def implementation_for(ufunc: Any) -> Callable[..., Any] | None:
    """Our function for one of SciPy's ufuncs, or None."""
    name = ufunc.__name__
    if getattr(sys.modules.get("scipy.special._ufuncs"), name, None) is not ufunc:
        return None
    from xpgrad.tensors.special import distributions, functions, polynomials

    name = ALIASES.get(name, name)
    modules = functions, distributions, polynomials
    return next((getattr(module, name) for module in modules if name in module.__all__), None)
