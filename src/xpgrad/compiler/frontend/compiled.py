"""`compile`: record a function until two recordings agree, then replay it as one program."""

import copy
import functools
import os
import sys
import threading
import types
import weakref
from typing import Any

from xpgrad.autodiff.modes import running
from xpgrad.compiler.frontend.call_watcher import can_watch
from xpgrad.compiler.frontend.changing import History
from xpgrad.compiler.frontend.explain import Explanation
from xpgrad.compiler.frontend.generalize import Generalizer
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.builder import build_guards
from xpgrad.compiler.frontend.policy import MAX_VARIANTS, ON_COURSE, Policy, Stage
from xpgrad.compiler.frontend.python_source import Unguardable
from xpgrad.compiler.frontend.recording import expect
from xpgrad.compiler.frontend.variant import (
    MISSED,
    Args,
    Function,
    Kwargs,
    ReplayFailure,
    Variant,
    same_graph,
    without_autocast,
)
from xpgrad.compiler.program import build
from xpgrad.core.capture_api import hot_loops
from xpgrad.nn.module import Module
from xpgrad.tensors import gradient_lock

MAX_BRANCHES = 4
LOCK_TIMEOUT = 30  # seconds to wait for another thread's recording, which may wait for us

_recording = threading.RLock()  # recording boxes tensors that other threads may share


def compile(function: Function, *, lift: bool = True) -> Any:
    """The same function or model, run as one fused program after its first few calls.

    It gives what the plain function gives, whatever changes between calls. A function that cannot
    be replayed runs eagerly, with one warning. Code that is given arrays is recorded through
    `xg.lift`, unless `lift` is false.

    >>> import xpgrad as xg
    >>> f = compile(lambda x: xg.tanh(x * 2).sum())
    >>> [f(xg.zeros(3)).item() for _ in range(3)]
    [0.0, 0.0, 0.0]
    """
    if not callable(function):
        raise TypeError(f"xg.compile takes a function or a model, not a {type(function).__name__}.")
    if isinstance(function, Module):
        return CompiledModule(function, lift)
    return Compiled(function, lift)


def _has_branches(variant: Variant) -> bool:
    return any(step.op is expect for step in variant.graph.steps)


class Compiled:
    """What `xg.compile` makes of a function."""

    _guarded = ("__wrapped__",)
    __wrapped__: Any

    def __init__(self, function: Function, lift: bool = True) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._variants: list[Variant] = []  # in the order in which they are tried
        self._latest: Variant | None = None  # the variant that ran last
        self._history = History()
        self._waiting: list[Variant] = []  # not compiled. Threads replace these lists whole.
        # For a waiting recording, the last ones under the same guards that chose other branches.
        self._other_branches = weakref.WeakKeyDictionary[Variant, list[Variant]]()
        self._policy = Policy(self._name)
        self._lift, self._was_pure = lift, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.__wrapped__
        if running.get():  # a transform, or another recording, must see each op
            return function(*args, **kwargs)
        for variant in self._variants:
            if (result := variant.replay(function, args, kwargs)) is MISSED:
                continue
            if type(result) is ReplayFailure:
                if variant.broken_guard(function, args, kwargs):
                    continue
                return self._after_failure(result.error, args, kwargs)
            if variant is not self._latest:
                self._prefer(variant)
            return result
        token = hot_loops.set(self._policy.loops)
        try:
            return self._miss(function, args, kwargs)
        finally:
            hot_loops.reset(token)

    def _prefer(self, variant: Variant) -> None:
        """Try the most recently used variants first, but those for fixed numbers before others."""
        others = [x for x in self._variants if x is not variant][: MAX_VARIANTS - 1]
        self._variants = sorted([variant, *others], key=lambda x: x.is_symbolic)
        self._latest = variant

    def _after_failure(self, error: Exception, args: Args, kwargs: Kwargs) -> Any:
        """Run eagerly, so that the error's message and the state afterwards are eager code's."""
        result = self.__wrapped__(*args, **kwargs)
        self._policy.fall_back(f"its program raised {error!r}", "failed")
        return result

    def _miss(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        result = MISSED
        if _recording.acquire(timeout=LOCK_TIMEOUT):
            try:
                with gradient_lock.reserved():
                    result = self._record_or_fall_back(function, args, kwargs)
            finally:
                _recording.release()
        return function(*args, **kwargs) if result is MISSED else result

    def _record_or_fall_back(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Record the call if that may lead to a program. Otherwise return MISSED."""
        policy, earlier, broken = self._policy, None, list[tuple[int, str]]()
        if policy.is_paused() or not can_watch():
            return MISSED
        for waiting in self._waiting[: policy.lookback()]:
            if (guard := waiting.broken_guard(function, args, kwargs)) is None:
                earlier, broken = waiting, []
                break
            broken.append(guard)
        if earlier and earlier.stage is Stage.UNSUPPORTED:
            policy.fall_back(earlier.fallback_reason)
            return MISSED
        if earlier and earlier.stage is Stage.SYMBOLIC:
            self._waiting = [x for x in self._waiting if x is not earlier]
            self._compile(earlier)
            return self(*args, **kwargs)
        stage = earlier.stage if earlier else None
        if not policy.allows_recording(stage, broken[0][1] if broken else ""):
            return MISSED
        if earlier is None:
            compiled = (x.broken_guard(function, args, kwargs) for x in self._variants)
            broken += [x or (sys.maxsize, "a choice that depends on the values") for x in compiled]
            policy.cause = (
                f"{max(broken)[1]} changed" if broken else "it had not been called before"
            )
        return self._record(earlier, function, args, kwargs)

    def _record(
        self, earlier: Variant | None, function: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        try:
            guards = build_guards(function, args, kwargs)
        except Unguardable as error:
            self._policy.note_unguardable(str(error))
            return MISSED
        self._policy.note_guards(guards.size())
        variant = Variant(guards, is_known_pure=earlier is not None and earlier.stage in ON_COURSE)
        # Code that is impure gets real arrays, never tensors. A plain call shows whether it is.
        is_probe = bool(guards.arguments) and not earlier and not self._was_pure
        self._history.note(guards, args, kwargs)
        generalizer = None
        if not earlier and not is_probe:
            generalizer = Generalizer(self._history, guards, function, args, kwargs)
        try:
            if is_probe:
                result = variant.probe(guards, function, args, kwargs)
            else:
                result = variant.record(guards, function, args, kwargs, self._lift)
        except BaseException:
            self._policy.note_error()
            raise
        self._was_pure = not variant.fallback_reason
        self._policy.recordings += not is_probe
        if generalizer is not None:
            variant = generalizer.variant(variant, result, self._lift) or variant
            self._policy.recordings += generalizer.recordings
            self._policy.symbol_problem = generalizer.problem or self._policy.symbol_problem
        self._keep(variant, earlier, guards)
        return result

    def _keep(self, variant: Variant, earlier: Variant | None, guards: Guards) -> None:
        """Compile a recording that agrees with the earlier one. Any other waits for the next."""
        self._waiting = [x for x in self._waiting if x is not earlier]
        difference = variant.fallback_reason
        if earlier and earlier.stage is not Stage.PROBED and not difference:
            difference = variant.difference_from(earlier, guards)
            if not difference:
                return self._compile(variant)
            if _has_branches(variant) and not variant.fallback_reason:
                others = self._other_branches.pop(earlier, [])
                if any(not variant.difference_from(other, guards) for other in others):
                    return self._compile(variant)
                self._other_branches[variant] = [earlier, *others][:MAX_BRANCHES]
                if others and self._policy.has_native_loop():  # so eager calls are quick already
                    variant.fallback_reason = difference
        elif earlier and not difference and _has_branches(variant):
            variant.stage = Stage.UNSTABLE  # the probe may have missed this branch: watch again
        if difference:
            variant.stage = Stage.UNSUPPORTED if variant.fallback_reason else Stage.UNSTABLE
            self._policy.cause = difference
        if not variant.was_disturbed:
            self._waiting = [variant, *self._waiting][:MAX_VARIANTS]

    def _compile(self, variant: Variant) -> None:
        """Variants that differ only in their guards share a program."""
        alike = (x for x in self._variants if x.donated == variant.donated)
        shared = next((x.program for x in alike if same_graph(x.graph, variant.graph)), None)
        variant.link(shared or without_autocast(build, variant.graph, variant.donated))
        self._prefer(variant)
        self._policy.note_program()

    def explain(self) -> Explanation:
        """The graph before and after the passes, the generated code, and why it last recorded."""
        return without_autocast(Explanation.of, self._policy, self._variants, self._latest)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = instance is not None and hasattr(self.__wrapped__, "__get__")
        return types.MethodType(self, instance) if is_method else self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        return Compiled(copy.deepcopy(self.__wrapped__, memo), self._lift)

    def __reduce__(self) -> Any:
        """A decorated function is found by its name. Programs are not pickled."""
        found: Any = sys.modules.get(self.__module__)
        for part in self._name.split("."):
            found = getattr(found, part, None)
        return self._name if found is self else (Compiled, (self.__wrapped__, self._lift))

    def __repr__(self) -> str:
        return f"xg.compile({self.__wrapped__!r})"


class CompiledModule(Module):
    """What `xg.compile` makes of a model: the same parts and state, under the same names."""

    __slots__ = ("_compiled",)
    _guarded = ("_compiled",)
    _compiled: Compiled

    def __init__(self, model: Module, lift: bool = True) -> None:
        object.__setattr__(self, "__dict__", vars(model))
        object.__setattr__(self, "_compiled", Compiled(model, lift))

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
        return CompiledModule, (self._compiled.__wrapped__, self._compiled._lift)

    def __repr__(self) -> str:
        return repr(self._compiled)


def _after_fork() -> None:
    global _recording
    _recording = threading.RLock()  # the thread that held the lock is not in the child


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
