"""NumPy functions that have no derivative, with the reasons. They still accept constant tensors."""

from typing import Any

import numpy as np

from xpgrad.dropin.numpy.registry import UNSUPPORTED, refuses

TEXT = "it works on text"
RECORDS = "tensors have no structured dtypes"

refuses(
    "it works on dates",
    *(np.busday_count, np.busday_offset, np.datetime_as_string, np.is_busday, np.isnat),
)
refuses(
    "it reads bytes or text, which have no derivative",
    *(np.frombuffer, np.fromfile, np.fromstring, np.genfromtxt, np.loadtxt),
)
refuses(
    "an np.matrix makes `*` a matrix product. Use np.block or np.asarray, and `@`",
    *(np.matrix, np.asmatrix, np.bmat),
)
refuses("a file cannot hold a derivative", np.save, np.savetxt, np.savez, np.savez_compressed)
_UFUNCS = vars(np._core.umath).values()  # type: ignore[attr-defined]
refuses(TEXT, *(ufunc for ufunc in _UFUNCS if isinstance(ufunc, np.ufunc) and not ufunc.types))
_PRIVATE = ("imag", "minimummaximum", "real")  # ufuncs that only newer releases have
refuses(
    "it is private to NumPy. Use np.real, np.imag or np.minmax",
    *(ufunc for ufunc in _UFUNCS if isinstance(ufunc, np.ufunc) and ufunc.__name__ in _PRIVATE),
)

# Whole modules are listed by name, so that they need not be imported.
MODULES = {"numpy.char": TEXT, "numpy.strings": TEXT, "numpy.lib.recfunctions": RECORDS}


def reason_against(original: Any) -> str | None:
    if isinstance(owner := getattr(original, "__self__", None), np.ufunc):
        original = owner
    return UNSUPPORTED.get(original) or MODULES.get(getattr(original, "__module__", ""))
