"""SciPy's special functions, for tensors."""

from xpgrad.tensors.special import borrowed, distributions, formulas, functions, polynomials

BY_NAME = {
    name: getattr(module, name)
    for module in (borrowed, distributions, formulas, functions, polynomials)
    for name in module.__all__
}
