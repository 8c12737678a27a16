"""Special functions, with SciPy's names and meanings, and derivatives of any order.

>>> import xpgrad as xg
>>> round(float(xg.grad(xg.special.gammaln)(1.0)), 4)
-0.5772
"""

from xpgrad.tensors.functions.special import BY_NAME as _BY_NAME
from xpgrad.tensors.functions.special.distributions import *  # noqa: F403
from xpgrad.tensors.functions.special.formulas import *  # noqa: F403
from xpgrad.tensors.functions.special.polynomials import *  # noqa: F403
from xpgrad.tensors.functions.special.primitives import *  # noqa: F403
from xpgrad.tensors.functions.special.scipy_backed import *  # noqa: F403

__all__ = sorted(_BY_NAME)
