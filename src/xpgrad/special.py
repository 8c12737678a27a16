"""Special functions, with SciPy's names and meanings, and derivatives of any order.

>>> import xpgrad as xg
>>> round(float(xg.grad(xg.special.gammaln)(1.0)), 4)
-0.5772
"""

from xpgrad.tensors.special import distributions as _distributions
from xpgrad.tensors.special import functions as _functions
from xpgrad.tensors.special import polynomials as _polynomials
from xpgrad.tensors.special.distributions import *  # noqa: F403
from xpgrad.tensors.special.functions import *  # noqa: F403
from xpgrad.tensors.special.polynomials import *  # noqa: F403

__all__ = [*_distributions.__all__, *_functions.__all__, *_polynomials.__all__]
