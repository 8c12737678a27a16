"""SciPy's solvers. Each runs on plain numbers, and then its answer is differentiated.

Start at `calls.py`, which runs a solver. Each other file has the rules for one kind of answer.
"""

from xpgrad.dropin.scipy.solvers import (  # noqa: F401 (they fill the table of rules)
    eigenpairs,
    integrals,
    linear_systems,
    minima,
    odes,
    roots,
)
from xpgrad.dropin.scipy.solvers.calls import solver_for

__all__ = ["solver_for"]
