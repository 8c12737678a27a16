"""Takes over a hot loop at its header, and runs as many whole iterations as it can natively.

Python runs each iteration that native code leaves, such as one that prints, raises or breaks, and
comes back at the next header. So errors, warnings and output are Python's own, and happen once.
"""

from __future__ import annotations

import collections
import functools
import itertools
import os
import sys
from types import FrameType, GeneratorType
from typing import Any

import numpy as np

from xpgrad.adapters.numpy import native
from xpgrad.adapters.numpy.build import BuildError
from xpgrad.compiler.loops import library, source
from xpgrad.compiler.loops.ir import UnsupportedError
from xpgrad.compiler.loops.runtime import unwatched
from xpgrad.compiler.loops.variant import LoopVariant, Outcome
from xpgrad.core.autocast import caster
from xpgrad.core.capture_api import capturing
from xpgrad.core.errors import CaptureError
from xpgrad.dropin.lift import items
from xpgrad.dropin.lift.loop_headers import READING_LOCALS, Header, variables_of
from xpgrad.ops.pointwise import comparison_watcher
from xpgrad.tensors import Tensor

MAX_VARIANTS = 6
MAX_MISSES = 3  # in one run. The first iterations often change types, as from `cost = 0`.
ENTRY_SECONDS, MAX_CREDIT = 3e-4, 0.03  # a loop that loses more than its credit stays in Python
_RANGE: Any = type(iter(range(0)))
_FORWARD: Any = type(iter([])), type(iter(())), type(iter(np.empty(0)))


def remaining(iterator: Any, seen: set[int]) -> tuple[Any, ...]:
    """What an iterator has yet to give, as ranges and sequences. It is not advanced."""
    kind = type(iterator)
    if id(iterator) in seen:
        raise UnsupportedError("it zips an iterator with itself")
    seen.add(id(iterator))
    if kind is GeneratorType and iterator.gi_code is items._rows.__code__ and iterator.gi_frame:
        array, last = map(iterator.gi_frame.f_locals.get, ("array", "i"), (None, -1))
        return "items", range(last + 1, len(array)), array
    if (tensor := _tensor_of(iterator)) is not None:
        return "items", remaining(iterator.__reduce__()[1][1], seen)[1], tensor
    if kind not in (_RANGE, *_FORWARD, zip, enumerate):
        raise UnsupportedError(f"it loops over a {kind.__name__}")
    _, args, *state = iterator.__reduce__()
    if kind is zip:
        return "zip", *(remaining(inner, seen) for inner in args)
    if kind is enumerate:
        return "zip", ("count", args[1]), remaining(args[0], seen)
    position = (state or [0])[0] or 0
    if kind is _RANGE:
        return "range", args[0][position:]
    if type(args[0]) not in (list, tuple, np.ndarray):
        raise UnsupportedError(f"it loops over a {type(args[0]).__name__}")
    return "items", range(position, len(args[0])), args[0]


def _tensor_of(iterator: Any) -> Tensor | None:
    """The tensor whose items this iterator gives. Tensors iterate with `map` over a range."""
    if type(iterator) is not map:
        return None
    parts: Any = iterator.__reduce__()[1]
    function, *arguments = parts
    if list(map(type, arguments)) != [_RANGE]:
        return None
    if getattr(function, "__func__", None) is Tensor.__getitem__:
        return function.__self__
    is_lifted = type(function) is functools.partial and function.func is items.get_item
    return function.args[0] if is_lifted else None


def _sources(iterator: Any) -> list[Any]:
    """The iterators inside `zip` and `enumerate`."""
    if type(iterator) not in (zip, enumerate):
        return [iterator]
    return [
        x for inner in iterator.__reduce__()[1] if type(inner) is not int for x in _sources(inner)
    ]


def _advance(iterator: Any, count: int) -> None:
    sources = _sources(iterator)
    if all(type(x) is GeneratorType and len(remaining(x, set())[1]) == count for x in sources):
        for rows in sources:  # making each row would take longer than the loop did
            rows.close()
        return
    if _tensor_of(iterator) is not None:
        iterator = iterator.__reduce__()[1][1]
    collections.deque(itertools.islice(iterator, count), maxlen=0)


class NativeLoop:
    """The translations of one loop, and what `explain()` says of it."""

    def __init__(self, header: Header) -> None:
        self.header, self.credit, self.misses = header, MAX_CREDIT, 0
        self.variants: list[LoopVariant] = []
        self.is_long = False  # whether a run has been too long for a graph to unroll

    def advance(self, frame: FrameType, iterator: Any, is_hot: bool) -> dict[str, object] | None:
        """Run iterations, and give the variables that they assign. None if none has run."""
        header = self.header
        self.misses = self.misses if header.run_work else 0
        may_match = self.variants and self.misses < MAX_MISSES
        if not (is_hot or may_match) or not is_allowed(is_hot or self.is_long):
            return None
        if getattr(capturing.get(), "scope", None):  # xg.compile is trying symbolic lengths
            if self.variants:  # this error makes it record fixed lengths instead
                raise CaptureError("A native loop takes no symbols.")
            return None
        header.work = 0 if is_hot else header.work
        try:
            outcome = self._run(frame, iterator, is_hot)
        except (UnsupportedError, BuildError) as error:
            header.note(getattr(error, "origin", ""), str(error))
            header.back_off()
            return None
        if outcome is None:
            self.misses += 1
            return None
        self.is_long |= outcome.saved_seconds > MAX_CREDIT / 10
        header.failures = 0 if outcome.saved_seconds > MAX_CREDIT else header.failures
        self.credit = min(self.credit + outcome.saved_seconds - ENTRY_SECONDS, MAX_CREDIT)
        if outcome.exit is not None and outcome.exit[1]:
            header.note(*outcome.exit)
        if self.credit < 0:
            self.credit = MAX_CREDIT / 10
            header.back_off()
        if not outcome.iterations:
            return None
        header.native_iterations += outcome.iterations
        if iterator is not None:
            _advance(iterator, outcome.iterations)
        return outcome.variables

    def _run(self, frame: FrameType, iterator: Any, is_hot: bool) -> Outcome | None:
        rest = None if iterator is None else remaining(iterator, set())
        roots = variables_of(frame), {"iterator": rest, "library": library}, _Globals(frame)
        for variant in self.variants:
            if (snapshot := variant.matches(roots)) is not None:
                return variant.run(snapshot, is_hot)
        if not is_hot:
            return None
        variant = self._translate(roots)
        if (snapshot := variant.matches(roots)) is None:
            raise UnsupportedError("its objects change while it is translated")
        self.variants = [variant, *self.variants[: MAX_VARIANTS - 1]]
        return variant.run(snapshot, is_hot)

    @unwatched()
    def _translate(self, roots: tuple[object, ...]) -> LoopVariant:
        header, code = self.header, self.header.code
        if not READING_LOCALS.isdisjoint(code.co_names):
            raise UnsupportedError("its function may look up variables by name")
        if code.co_name in ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"):
            raise UnsupportedError("it is a comprehension")
        function = source.definition(code, code.co_filename)
        loop, has_passed_test = source.find_loop(function, *header.position, header.is_for)
        jump = header.exit_position
        can_end = has_passed_test and jump is not None and source.is_test_of(loop, *jump)
        variant = translated(code, loop, (has_passed_test, can_end), roots)
        if not header.names.issuperset(variant.variables):
            raise UnsupportedError("it assigns a variable that its bytecode does not")
        return variant


def translated(*arguments: Any) -> LoopVariant:
    try:
        return LoopVariant(*arguments)
    except UnsupportedError:
        raise
    except Exception as error:  # code that Python rejects too, such as `len(1, 2)[0]`
        if os.environ.get("XPGRAD_NATIVE_LOOPS") == "strict":
            raise
        raise UnsupportedError(f"translating it raises {error!r}") from error


class _Globals:
    """A frame's globals, under the names by which a function has them."""

    def __init__(self, frame: FrameType) -> None:
        self.__globals__, self.__builtins__ = frame.f_globals, frame.f_builtins
        self.frame = frame


def is_allowed(is_long: bool) -> bool:
    if os.environ.get("XPGRAD_NATIVE_LOOPS") == "0" or sys.maxsize < 2**62:
        return False
    if caster.get() is not None or comparison_watcher.get() is not None:
        return False
    capture = capturing.get()  # of those, only xg.compile's can give up its graph
    if capture is not None and not (is_long and hasattr(capture, "fallback_reason")):
        return False
    return (
        {"ignore", "warn"} >= {*np.geterr().values()}
        and np.geterr()["under"] == "ignore"
        and bool(native.library())
    )
