"""Hooks in the special methods that Python calls from C, as `sorted` calls `__lt__`.

C keeps no derivative of their results, but they may store one on the way, as in a
`cached_property`. No instruction makes the call, so it cannot be sent to a rewritten copy. While
any shadow exists, the methods themselves therefore hold their rewritten code.
"""

import weakref
from types import CodeType, FunctionType
from typing import Any

from xpgrad.core.user_code import is_library
from xpgrad.dropin import shadows
from xpgrad.dropin.lift.inline_caches import cached, clear_caches, may_change
from xpgrad.dropin.lift.rewriting import has_hooks
from xpgrad.dropin.lift.rewritten_functions import hook, rewritten, should_rewrite

_NAMES = frozenset({
    "__array__", "__bool__", "__bytes__", "__ceil__", "__delattr__", "__delitem__", "__dir__",
    "__eq__", "__floor__", "__format__", "__ge__", "__gt__", "__hash__", "__index__", "__int__",
    "__le__", "__len__", "__lt__", "__ne__", "__repr__", "__str__", "__trunc__",
})  # fmt: skip

_methods = weakref.WeakSet[FunctionType]()  # of the classes that lifted code has used
_originals: dict[FunctionType, CodeType] = {}


@cached
def note_class(kind: type) -> None:
    """Lifted code uses an instance of this class."""
    members = (
        vars(base)[name]
        for base in filter(may_change, kind.__mro__)
        for name in _NAMES.intersection(vars(base))
    )
    if methods := [x for x in members if should_rewrite(x) and not is_library(x)]:
        with shadows.CHANGING:
            _methods.update(methods)
            if shadows.SHADOWS:
                _add_hooks()


@hook
def operand(x: Any) -> Any:
    """`shadow_or_self`, for C code that may call the special methods of `x` or of its items."""
    if not shadows.SHADOWS:
        return x
    note_class(type(x[0] if type(x) in (list, tuple) and x else x))
    return shadows.shadow_or_self(x)


def _add_hooks() -> None:
    for method in list(_methods):
        if not has_hooks(code := method.__code__):
            _originals[method] = code
            method.__code__ = rewritten(code)


def _remove_hooks() -> None:
    if _originals:
        for method, code in _originals.items():
            if has_hooks(method.__code__):
                method.__code__ = code
        _originals.clear()
        clear_caches()  # they take these methods for rewritten ones


shadows.AT_FIRST.append(_add_hooks)
shadows.AFTER_LAST.append(_remove_hooks)
