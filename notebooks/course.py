"""What the notebooks share: the check of an exercise, a view of source code, and plot settings."""

import inspect
import textwrap
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from IPython.display import Markdown

import xpgrad as xg

plt.rcParams |= {
    "figure.figsize": (6.4, 3.2),
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def check(answer: Callable[[], Any], expected: Any, hint: str, tolerance: float = 1e-5) -> None:
    """Say whether `answer()` gives the expected numbers. A notebook runs on in either case."""
    try:
        got = _numbers(answer())
    except NotImplementedError:
        print("Not solved yet. Replace the `raise` with your code, and run this cell again.")
        return
    except Exception as error:
        print(f"Not quite: your code raised {type(error).__name__}: {error}\nHint: {hint}")
        return
    wanted = _numbers(expected)
    if got.shape != wanted.shape:
        print(f"Not quite: expected shape {wanted.shape}, but got {got.shape}.\nHint: {hint}")
    elif np.allclose(got, wanted, rtol=tolerance, atol=tolerance):
        print("Correct!")
    else:
        with np.printoptions(precision=5, threshold=12, edgeitems=2):
            print(f"Not quite: expected\n{wanted}\nbut got\n{got}\nHint: {hint}")


def _numbers(value: Any) -> np.ndarray:
    if value is None:
        raise TypeError("it gave None. Is a `return` missing?")
    if isinstance(value, list | tuple):
        return np.array([_numbers(item) for item in value])
    return xg.asarray(value).numpy().astype(float)


def listing(text: str, language: str = "python") -> Markdown:
    """Show text as highlighted code."""
    return Markdown(f"````{language}\n{textwrap.dedent(text).strip()}\n````")


def source(thing: Any) -> Markdown:
    """Show the source code of a function or a class, as it is installed."""
    return listing(inspect.getsource(thing))
