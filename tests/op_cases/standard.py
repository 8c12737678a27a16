"""Rows for the standard's set functions, grids and the like."""

import numpy as np

import xpgrad as xg
from op_cases.table import complex_, integers, named, real, row, same

DATA_SHAPED = {"no_vmap": "the result's shape depends on the data"}

named("nextafter", "", real(2, 1), real(3))
same("round-decimals", lambda xp, x: xp.round(x, 2), real(4))
same("meshgrid-ij", lambda xp, a, b: xp.stack(xp.meshgrid(a, b, indexing="ij")), real(2), real(3))
named("isin", "", integers(2, 3), integers(3))
named("sort", "-complex", complex_(2, 3))
row("unique_values", xg.unique_values, np.unique, real(2, 2), **DATA_SHAPED)
for part in ("indices", "inverse_indices", "counts"):
    same(
        f"unique_all-{part}",
        lambda xp, x, part=part: getattr(xp.unique_all(x), part),
        integers(3, 4),
        **DATA_SHAPED,
    )
