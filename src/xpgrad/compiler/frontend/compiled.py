"""`compile`: record a function until it settles, and from then on replay it as one program."""

import copy
import functools
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

from xpgrad.autodiff.modes import running
from xpgrad.compiler.frontend.explain import Explanation, explain
from xpgrad.compiler.frontend.guards.builder import walk_from
from xpgrad.compiler.frontend.python_source import Unguardable
from xpgrad.compiler.frontend.result_types import LIKE_NUMPY, kinds_of, with_kinds
from xpgrad.compiler.frontend.variant import (
    MISSED,
    ReplayFailure,
    Variant,
    same_graph,
    without_autocast,
)
from xpgrad.compiler.program import build
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor

MAX_VARIANTS = 16  # and as many recordings that wait for a second one
MAX_FAILED_RECORDINGS = 10  # recordings in a row that may come to nothing
LOCK_TIMEOUT = 30  # seconds, for another thread's recording, which may be waiting for this thread

_recording = threading.RLock()  # a recording puts boxes in tensors that others may share


def compile(function: Callable[..., Any]) -> Any:
    """The same function or model, run as one fused program once its first calls have settled.

    It gives what the plain function gives, whatever changes between calls.

    >>> import xpgrad as xg
    >>> f = compile(lambda x: xg.tanh(x * 2).sum())
    >>> [f(xg.zeros(3)).item() for _ in range(3)]
    [0.0, 0.0, 0.0]
    """
    if not callable(function):
        raise TypeError(f"xg.compile takes a function or a model, not a {type(function).__name__}.")
    return CompiledModule(function) if isinstance(function, Module) else Compiled(function)


class Compiled:
    """What `xg.compile` makes of a function."""

    _guarded = ("__wrapped__",)
    __wrapped__: Any

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._variants: list[Variant] = []  # the one that ran last is first. Lists are replaced.
        self._waiting: list[Variant] = []
        self._recordings = self._programs = self._misses = self._pause = 0
        self._cause = self._eager_because = ""
        self._warned: set[str] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        if running.get():  # a transform, or another recording, must see each op
            return function(*args, **kwargs)
        variants = self._variants
        for variant in variants:
            if (result := variant.replay(function, args, kwargs)) is MISSED:
                continue
            if type(result) is ReplayFailure:
                if variant.broken_guard(function, args, kwargs):
                    continue
                return self._after_failure(result.error, args, kwargs)
            if variant is not variants[0]:
                self._variants = [variant, *(x for x in variants if x is not variant)]
            return result if variant.kinds is None else with_kinds(result, variant.kinds)
        return self._miss(function, args, kwargs)

    def _after_failure(self, error: Exception, args: Any, kwargs: Any) -> Any:
        """Eager code raises the error in its own words, and leaves the state that it does."""
        result = self.__wrapped__(*args, **kwargs)
        self._stay_eager(f"its program raised {error!r}", once="failed", depth=4)
        return result

    def _miss(self, function: Any, args: Any, kwargs: Any) -> Any:
        if not _recording.acquire(timeout=LOCK_TIMEOUT):
            return function(*args, **kwargs)
        try:
            result = self._settle(function, args, kwargs)
        finally:
            _recording.release()
        return function(*args, **kwargs) if result is MISSED else result

    def _settle(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Record the call, if that may lead to a program. If not, it is left to run eagerly."""
        if self._pause:
            self._pause -= 1
            reason = f"its calls are of more than {MAX_VARIANTS} kinds: {self._cause}"
            return self._stay_eager(reason, once="crowded")
        earlier, broken = None, []
        for waiting in self._waiting:
            if (guard := waiting.broken_guard(function, args, kwargs)) is None:
                earlier = waiting
                break
            broken.append(guard)
        self._misses += 1
        if earlier is not None and earlier.fallback_reason:
            self._misses -= 1
            return self._stay_eager(earlier.fallback_reason)
        if self._misses > MAX_FAILED_RECORDINGS and (earlier is None or earlier.has_disagreed):
            cause = self._cause if earlier or not broken else f"{broken[0][1]} keeps changing"
            self._stay_eager(f"it does not settle: {cause}", once="unsettled")
            if self._misses % min(64, 1 << (self._misses.bit_length() - 1)):  # a try now and then
                return MISSED
        if earlier is None:
            compiled = (x.broken_guard(function, args, kwargs) for x in self._variants)
            broken += [
                guard or (1 << 60, "a choice that depends on the values") for guard in compiled
            ]
            self._cause = f"{max(broken)[1]} changed" if broken else "it had not been called before"
        elif earlier.needs_kinds:
            result = function(*args, **kwargs)
            earlier.kinds, earlier.needs_kinds = kinds_of(result), False
            return result
        try:
            walk = walk_from(function, args, kwargs)
        except Unguardable as error:
            self._misses = max(self._misses, MAX_FAILED_RECORDINGS)
            self._cause = str(error)
            return self._stay_eager(self._cause, once="unsettled")
        variant = Variant()
        try:
            result = variant.record(walk, function, args, kwargs)
        except BaseException:
            self._misses -= 1  # so that an error is raised again, however often it is met
            raise
        self._recordings += 1
        self._waiting = [x for x in self._waiting if x is not earlier]
        if earlier is not None:
            variant.kinds = earlier.kinds
            difference = variant.fallback_reason or variant.difference_from(earlier, walk)
            self._cause, variant.has_disagreed = difference or self._cause, bool(difference)
        elif variant.has_arrays or not variant.has_tensors:
            variant.needs_kinds = True
        if earlier is not None and not variant.has_disagreed and not variant.fallback_reason:
            self._adopt(variant)
        elif variant.was_disturbed:
            self._cause = variant.fallback_reason
        else:
            self._waiting = [variant, *self._waiting][:MAX_VARIANTS]
        if not variant.needs_kinds:
            return result if variant.kinds is None else with_kinds(result, variant.kinds)
        if (
            not variant.is_pure or variant.fallback_reason
        ):  # it must not run twice, so this is a guess
            return with_kinds(result, Tensor if variant.has_tensors else LIKE_NUMPY)
        result = function(*args, **kwargs)
        variant.kinds, variant.needs_kinds = kinds_of(result), False
        return result

    def _adopt(self, variant: Variant) -> None:
        """Variants that differ only in their guards share a program."""
        twins = (x for x in self._variants if x.donated == variant.donated)
        if twin := next((x for x in twins if same_graph(x.graph, variant.graph)), None):
            variant.link(twin.program)
        else:
            variant.link(without_autocast(build, variant.graph, variant.donated))
        self._variants = [variant, *self._variants][:MAX_VARIANTS]
        self._programs += 1
        if (excess := self._programs - 2 * MAX_VARIANTS) > 0:  # they keep pushing each other out
            self._pause = 1 << min(excess, 10)
        self._misses, self._eager_because = 0, ""

    def _stay_eager(self, reason: str, once: str = "", depth: int = 5) -> Any:
        self._eager_because = reason
        if (once or reason) not in self._warned:
            self._warned.add(once or reason)
            message = f"xg.compile runs {self._name} eagerly, because {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=depth)
        return MISSED

    def explain(self) -> Explanation:
        """The graph before and after the passes, the generated code, and why it last recorded."""
        state = self._variants, self._recordings, self._cause, self._eager_because
        return without_autocast(explain, self._name, *state)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self.__wrapped__, "__get__")
        return types.MethodType(self, instance) if is_method else self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        return Compiled(copy.deepcopy(self.__wrapped__, memo))

    def __reduce__(self) -> Any:
        """A decorated function is found by its name. Programs are not pickled."""
        found: Any = sys.modules.get(self.__module__)
        for part in self._name.split("."):
            found = getattr(found, part, None)
        return self._name if found is self else (Compiled, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"xg.compile({self.__wrapped__!r})"


class CompiledModule(Module):
    """What `xg.compile` makes of a model: the same parts and state, under the same names."""

    __slots__ = ("_compiled",)
    _guarded = ("_compiled",)
    _compiled: Compiled

    def __init__(self, model: Module) -> None:
        object.__setattr__(self, "__dict__", vars(model))
        object.__setattr__(self, "_compiled", Compiled(model))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    forward = __call__

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_compiled", "_guarded", "forward", "explain"):
            return object.__getattribute__(self, name)
        found = getattr(model := self._compiled.__wrapped__, name)
        if type(found) is not types.MethodType or found.__self__ is not model:
            return found

        @functools.wraps(found)
        def method(*args: Any, **kwargs: Any) -> Any:  # so that `model.eval()` stays compiled
            return self if (result := found(*args, **kwargs)) is model else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._compiled.__wrapped__, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._compiled.__wrapped__[key]

    def explain(self) -> Explanation:
        return self._compiled.explain()

    def __reduce__(self) -> Any:
        return CompiledModule, (self._compiled.__wrapped__,)

    def __repr__(self) -> str:
        return repr(self._compiled)


def _after_fork() -> None:
    global _recording
    _recording = threading.RLock()  # the thread that may have held it does not exist here


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
