"""What the notebooks share: the check of an exercise, a view of source code, and plot settings."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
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


def check(
    answer: Callable[..., Any], cases: Iterable[tuple], hint: str, tolerance: float = 1e-5
) -> None:
    """Say whether `answer` is right. A case is its arguments, followed by the expected result.

    Nothing is raised, so a notebook runs on past an exercise that is unsolved or wrong.
    """
    for *args, expected in cases:
        try:
            # Copies, so that an answer that writes to its arguments spoils no later cell.
            got = _numbers(answer(*(x.copy() if type(x) is np.ndarray else x for x in args)))
        except NotImplementedError:
            print("Not solved yet. Replace the `raise` with your code, and run this cell again.")
            return
        except Exception as error:
            fault = f"your code raised {type(error).__name__}: {error}"
            if "NoneType" in fault:
                fault += "\nA function gave None. Is a `return` missing?"
        else:
            fault = _difference(got, _numbers(expected), tolerance)
        if fault:
            shown = ", ".join(map(_short, args))
            print(f"Not quite{f' for ({shown})' if args else ''}: {fault}\nHint: {hint}")
            return
    print("Correct!")


def _difference(got: np.ndarray, wanted: np.ndarray, tolerance: float) -> str | None:
    if got.shape != wanted.shape:
        return f"expected shape {wanted.shape}, but got {got.shape}."
    if np.allclose(got, wanted, rtol=tolerance, atol=tolerance):
        return None
    with np.printoptions(precision=5, threshold=12, edgeitems=2, suppress=True):
        return f"expected\n{wanted}\nbut got\n{got}"


def _numbers(value: Any) -> np.ndarray:
    if value is None:
        raise TypeError("expected numbers, but got a NoneType")
    if isinstance(value, list | tuple):
        return np.array([_numbers(item) for item in value])
    return xg.asarray(value).numpy().astype(float)


def _short(value: Any) -> str:
    if len(shape := getattr(value, "shape", ())):
        return str(xg.asarray(value).tolist()) if value.size <= 6 else f"an array of shape {shape}"
    return getattr(value, "__name__", None) or repr(value)


def listing(text: str, language: str = "python") -> Markdown:
    """Show text as highlighted code."""
    return Markdown(f"````{language}\n{textwrap.dedent(text).strip()}\n````")


def source(thing: Any, *phrases: str) -> Markdown:
    """Show the installed source code of a function, a class or a module.

    With phrases, show only the next line that contains each, and `...` for the lines between.
    """
    text = inspect.getsource(thing)
    if not phrases:
        return listing(text)
    lines, shown, last = text.splitlines(), [], -1
    for phrase in phrases:
        number = next((n for n in range(last + 1, len(lines)) if phrase in lines[n]), None)
        if number is None:
            raise ValueError(f"{thing.__name__} has no line with {phrase!r} in this release.")
        if shown:
            shown += _abridged(lines[last + 1 : number], _indent(lines[number]))
        shown.append(lines[number])
        last = number
    return listing("\n".join(shown))


def _abridged(lines: list[str], indent: str) -> list[str]:
    """`...` for these lines, and then the blocks that they open around a line with this indent."""
    headers = []
    for line in reversed(lines):
        if (header := re.match(r" *(if|elif|for|while|with|else|try)\b", line)) and (
            _indent(line) < indent
        ):
            indent = _indent(line)
            headers.insert(0, header[0] + (":" if header[1] in ("else", "try") else " ...:"))
    return [indent + "...", *headers] if lines else []


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]
