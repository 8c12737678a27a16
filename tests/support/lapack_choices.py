"""`pytest --other-lapack`: NumPy and SciPy on a LAPACK that makes its free choices at random.

LAPACK promises no sign or phase of an eigenvector or singular vector, no basis for a repeated
value, and no order of a general matrix's eigenvalues. They differ between CPUs, and can jump when
the matrix changes by a rounding error. Here they jump whenever a value changes in float32, so a
test that leans on them fails on every machine.
"""

import functools
import sys
import types
import zlib

import numpy as np
import scipy.linalg


def _generator(values):
    """Rounded, since NumPy and SciPy bring separate builds of LAPACK, whose last bits differ."""
    with np.errstate(all="ignore"):
        return np.random.default_rng(zlib.crc32(values.astype(np.complex64).tobytes()))


def _unitary(values, dtype):
    """A random unitary matrix that mixes only the vectors of equal values."""
    rng, size = _generator(values), len(values)
    real, imaginary = rng.normal(size=(2, size, size))
    noise = real + 1j * imaginary if dtype.kind == "c" else real
    q, r = np.linalg.qr(noise * (values[:, None] == values) + np.diag(np.isnan(values)))
    return (q * np.sign(r.diagonal())).astype(dtype)


def _eigh(found):
    if isinstance(found, tuple):
        w, v = found
        for i in np.ndindex(w.shape[:-1]):
            v[i] = v[i] @ _unitary(w[i], v.dtype)
    return found


def _svd(found):
    if isinstance(found, tuple):
        u, s, vh = found
        for i in np.ndindex(s.shape[:-1]):
            turn, k = _unitary(s[i], u.dtype), s.shape[-1]
            u[i][:, :k], vh[i][:k] = u[i][:, :k] @ turn, turn.conj().T @ vh[i][:k]
    return found


def _eig(found):
    """A vector keeps its length and a real largest element. Conjugate pairs stay together."""
    w, *vectors = found if isinstance(found, tuple) else (found,)
    for i in np.ndindex(w.shape[:-1]):
        _, pair = np.unique(w[i].real, return_inverse=True)
        rng = _generator(np.sort(w[i]))
        order = np.argsort(rng.random(len(pair))[pair], kind="stable")
        signs = rng.choice([-1, 1], len(pair))[pair]
        w[i] = w[i][order]
        for v in vectors:
            v[i] = (v[i] * signs)[:, order]
    return found


def _followed_by(routine, change):
    def changed(*args, **kwargs):
        return change(routine(*args, **kwargs))

    return changed


def install():
    routines = np.linalg._linalg._umath_linalg
    changes = {"eigh_lo": _eigh, "eigh_up": _eigh, "svd_f": _svd, "svd_s": _svd}
    for name, change in (changes | {"eig": _eig, "eigvals": _eig}).items():
        setattr(routines, name, _followed_by(getattr(routines, name), change))
    changes = {"eigh": _eigh, "eigh_tridiagonal": _eigh, "svd": _svd, "eig": _eig}
    for name, change in changes.items():
        routine = getattr(scipy.linalg, name)
        changed = _followed_by(routine, change)
        # `lift` tells by a function's globals that it belongs to SciPy.
        changed = types.FunctionType(
            changed.__code__, routine.__globals__, closure=changed.__closure__
        )
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("scipy.") and vars(module).get(name) is routine:
                setattr(module, name, functools.update_wrapper(changed, routine))
