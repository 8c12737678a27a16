"""Registers `dropin` and `viz` with `Tensor` and `Module`, which lie below and cannot import them.

Both packages, and native loops, load on first use, so that `import xpgrad` stays quick.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from xpgrad.tensors import Tensor, registry


@functools.cache
def dropin() -> registry.NumpyDispatch:
    from xpgrad.dropin.numpy import protocols

    return protocols


@functools.cache
def _lift_package() -> ModuleType:
    from xpgrad.dropin import lift

    return lift


def lifted(function: Callable[..., object]) -> Callable[..., object]:
    """On a newer Python, the function runs as it is, and what needs lifting raises."""
    is_known = sys.version_info[:2] <= registry.NEWEST_LIFTED_PYTHON
    return _lift_package().lifted(function) if is_known else function


def with_labels(tensor: Tensor, labelled: object) -> object:
    from xpgrad.dropin.wrappers import TracedWrapper

    return TracedWrapper(tensor, labelled)


def native_loop(header: Any) -> object:
    from xpgrad.compiler.loops.entry import NativeLoop

    return NativeLoop(header)


def standalone_loop(function: Callable[..., None]) -> object:
    from xpgrad.compiler.loops.standalone import StandaloneLoop

    return StandaloneLoop(function)


def distributed() -> ModuleType:
    import xpgrad.distributed

    return xpgrad.distributed


def render_html(x: object) -> str | None:
    from xpgrad.viz import display

    return display.tensor_html(x) if isinstance(x, Tensor) else display.module_html(x)  # type: ignore[arg-type]


registry.dropin, registry.lifted, registry.render_html = dropin, lifted, render_html
registry.native_loop, registry.standalone_loop = native_loop, standalone_loop
registry.distributed = distributed
registry.with_labels = with_labels
