"""`scipy.interpolate.griddata`, by its values, in which every method is linear."""

from typing import Any

import numpy as np

from xpgrad.dropin.numpy.operands import array_of, concrete, inexact
from xpgrad.dropin.scipy.registry import Unsupported, has_derivative, original, replaces
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.tensor import Tensor


def _rows(points: Any) -> np.ndarray:
    """Points with their coordinates along the last axis, also from a tuple of coordinate arrays."""
    if isinstance(points, tuple):
        return np.stack(np.broadcast_arrays(*points), -1).astype(float)
    return np.asarray(points, float)


@replaces("interpolate")
def griddata(
    points: Any, values: Any, xi: Any, method: str = "linear", fill_value: Any = np.nan,
    rescale: bool = False, **options: Any,
) -> Tensor:  # fmt: skip
    sites, at = (_rows(concrete(x, "griddata")) for x in (points, xi))
    if sites.ndim < 2 or sites.shape[1] == 1:
        return NotImplemented  # SciPy's own code hands this to interp1d
    if has_derivative((points, xi)):
        raise Unsupported("points that are being differentiated")
    values, at = inexact(values), at if at.ndim > 1 else at.reshape(-1, sites.shape[1])
    if len(values) != len(sites):
        raise ValueError(f"griddata got {len(values)} values for {len(sites)} points.")
    scipys = original("interpolate", "griddata")
    trailing = (..., *[None] * (values.ndim - 1))
    if method == "nearest":
        return values[scipys(sites, np.arange(len(sites)), at, method, rescale=rescale).astype(int)]
    if method == "linear":
        if rescale:
            spans = np.where(np.ptp(sites, 0) > 0, np.ptp(sites, 0), 1)
            sites, at = ((x - sites.mean(0)) / spans for x in (sites, at))
        corners, weights, inside = _barycentric(sites, at)
        found = (values[corners] * weights[trailing]).sum(at.ndim - 1)
    else:  # a cubic depends on all values, through the slopes that SciPy estimates
        weights = scipys(sites, np.eye(len(sites)), at, method, rescale=rescale, **options)
        inside = ~np.isnan(weights[..., 0])
        found = array_of(np.tensordot(array_of(np.nan_to_num(weights)), values, 1))
    return where(inside[trailing], found, fill_value)


def _barycentric(sites: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, ...]:
    """The corners of the simplex around each point, their weights, and whether there is one."""
    mesh = original("spatial", "Delaunay")(sites)
    simplex = mesh.find_simplex(at)
    affine = np.nan_to_num(mesh.transform[simplex])
    first = np.einsum("...ij,...j->...i", affine[..., :-1, :], at - affine[..., -1, :])
    weights = np.concatenate([first, 1 - first.sum(-1, keepdims=True)], -1)
    return mesh.simplices[simplex], np.nan_to_num(weights), simplex >= 0
