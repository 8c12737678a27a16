"""Differentiable equivalents of SciPy's compiled routines, which `lift` calls in their place."""

from xpgrad.dropin.scipy_routines import (  # noqa: F401 (they fill the table)
    distances,
    equations,
    factors,
    filters,
    signals,
    solvers,
    transforms,
)
from xpgrad.dropin.scipy_routines.sparse import sparse_product
from xpgrad.dropin.scipy_routines.table import substitute_for

__all__ = ["sparse_product", "substitute_for"]
