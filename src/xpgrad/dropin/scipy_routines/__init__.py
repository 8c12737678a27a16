"""Differentiable equivalents of SciPy's compiled routines, which `lift` calls in their place."""

from xpgrad.dropin.scipy_routines import (  # noqa: F401 (they fill the table)
    densities,
    distances,
    equations,
    factors,
    filters,
    interpolation,
    rotations,
    signals,
    solvers,
    sparse_functions,
    transforms,
)
from xpgrad.dropin.scipy_routines.sparse import sparse_product
from xpgrad.dropin.scipy_routines.sparse_functions import sparse_operator
from xpgrad.dropin.scipy_routines.table import substitute_for
from xpgrad.dropin.scipy_routines.traced_sparse import holds_traced_sparse

__all__ = ["holds_traced_sparse", "sparse_operator", "sparse_product", "substitute_for"]
