"""`scipy.spatial.transform` from SciPy 1.17, whose Python back end replaces the compiled one."""

from typing import Any

from xpgrad.dropin.scipy.registry import original, replaces
from xpgrad.tensors import registry

ROUTINES = {
    "rotation": (
        "from_quat", "from_matrix", "from_rotvec", "from_mrp", "from_euler", "from_davenport",
        "as_quat", "as_matrix", "as_rotvec", "as_mrp", "as_euler", "as_davenport", "inv",
        "magnitude", "approx_equal", "mean", "apply", "align_vectors", "pow", "compose_quat",
    ),
    "rigid_transform": (
        "from_matrix", "from_rotation", "from_translation", "from_components", "from_exp_coords",
        "from_dual_quat", "as_exp_coords", "as_dual_quat", "compose_transforms", "inv", "apply",
    ),
}  # fmt: skip


def _register(kind: str, name: str) -> None:
    @replaces(f"spatial.transform._{kind}_cy", name)
    def in_python(*args: Any, **options: Any) -> Any:
        return registry.lifted(original(f"spatial.transform._{kind}_xp", name))(*args, **options)


for _kind, _names in ROUTINES.items():
    for _name in _names:
        _register(_kind, _name)
