"""SciPy's special functions, for tensors. Start with `operands.py`, then `primitives.py`."""

from xpgrad.tensors.functions.special import (
    distributions,
    formulas,
    polynomials,
    primitives,
    scipy_backed,
)

BY_NAME = {
    name: getattr(module, name)
    for module in (scipy_backed, distributions, formulas, primitives, polynomials)
    for name in module.__all__
}
