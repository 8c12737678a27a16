"""Differentiable versions of SciPy's compiled routines, for `lift`. Start at `registry.py`."""

from xpgrad.dropin.scipy import (  # noqa: F401 (each module registers its functions)
    distances,
    fft,
    fitpack,
    griddata,
    interpolate,
    linalg_factorizations,
    linalg_functions,
    linalg_solvers,
    ndimage,
    ndimage_sampling,
    rotations,
    signal,
    sparse_functions,
    special,
    stats,
    traced_rotation,
)
from xpgrad.dropin.scipy.registry import substitute_for
from xpgrad.dropin.scipy.sparse import sparse_product
from xpgrad.dropin.scipy.sparse_functions import sparse_operator
from xpgrad.dropin.scipy.traced_sparse import holds_traced_sparse

__all__ = ["holds_traced_sparse", "sparse_operator", "sparse_product", "substitute_for"]
