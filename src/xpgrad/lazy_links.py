"""Registers `dropin` and `viz` with `Tensor` and `Module`, which lie below and cannot import them.

Both packages load on first use, so that `import xpgrad` stays quick.
"""

import functools
from collections.abc import Callable

from xpgrad.tensors import Tensor, registry


@functools.cache
def dropin() -> registry.NumpyDispatch:
    from xpgrad.dropin.numpy import protocols

    return protocols


def lifted(function: Callable[..., object]) -> Callable[..., object]:
    from xpgrad.dropin.lift import lift

    return lift(function)


def render_html(x: object) -> str | None:
    from xpgrad.viz import display

    return display.tensor_html(x) if isinstance(x, Tensor) else display.module_html(x)  # type: ignore[arg-type]


registry.dropin, registry.lifted, registry.render_html = dropin, lifted, render_html
