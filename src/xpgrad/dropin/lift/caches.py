"""Caches other than dicts: `functools.lru_cache`, and code that remembers its last result."""

from collections.abc import Hashable
from types import EllipsisType, FrameType
from typing import Any

import numpy as np

from xpgrad.core.boxes import Box
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.dropin.lift.dict_lookups import (
    call_state,
    differentiated_in,
    numbers_in,
    values_in,
)
from xpgrad.dropin.lift.hidden_reads import reaches_shadow
from xpgrad.dropin.lift.rewritten_functions import HOOKS, lifted_frames
from xpgrad.dropin.numpy.nondifferentiable import is_input
from xpgrad.dropin.shadows import SHADOWS, find_tensors
from xpgrad.dropin.unwrapping import ATOMS, has_numbers, is_traced
from xpgrad.tensors.numpy_bridge import derivative_key
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed


def call_cached(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an `lru_cache`. Traced calls get a cache of their own, whose keys have derivatives."""
    given, run = (*args, *kwargs.values()) if kwargs else args, function.__wrapped__
    tensors = (
        [] if ATOMS.issuperset(map(type, given)) else [*filter(is_traced, values_in(given, 3))]
    )
    if not tensors and not (SHADOWS and _reads_shadow(run, *SHADOWS)):
        result = function(*args, **kwargs)
        if type(result) in ATOMS or not any(map(is_remembered, values_in(result, 2))):
            return result
    values = [x._share() for x in tensors]  # the memo keeps them, so that their ids stay taken
    key = *kwargs, *map(_without_tensors, given), *map(derivative_key, values)
    if key not in (memo := call_state().memo.setdefault(function, {})):
        memo[key] = HOOKS["callee"](run)(*args, **kwargs), values, given
    return memo[key][0]


def _reads_shadow(*key: Any) -> bool:
    """`reaches_shadow` for a function, worked out once for each set of shadows."""
    if key not in (memo := call_state().memo):
        memo[key] = reaches_shadow(key[:1])
    return memo[key]


def clear_cached(function: Any) -> None:
    call_state().memo.pop(function, None)
    type(function).cache_clear(function)


def _without_tensors(item: Any) -> Hashable:
    if type(item) is tuple:
        return tuple(map(_without_tensors, item))
    if is_traced(item):
        return Tensor  # the rest of the key has its value and derivative
    return id(type(item)), item if type(item) in ATOMS else id(item)


def is_remembered(x: object) -> bool:
    """Whether `x` is a tensor that an earlier transform, which has ended, was following."""
    value = x._cell.value if isinstance(x, Tensor) else None
    return isinstance(value, Box) and value.trace.finished and not is_traced(x)


def check_equal(a: Any, b: Any) -> None:
    """Called when `a == b`. Raises if the code seems to reuse a result for an equal input."""
    for x, other in (a, b), (b, a):
        inputs = find_tensors(x)[1]
        if not inputs or not all(is_followed(y) and is_input(y, len(inputs)) for y in inputs):
            continue
        frame, size = next(lifted_frames(), None), sum(y.size for y in inputs)
        if frame is None or differentiated_in(other) or type(other) is int:
            continue
        if id(other) in map(id, frame.f_code.co_consts) or not all(map(has_numbers, inputs)):
            continue
        if _may_keep(frame, other) and sum(map(np.size, numbers_in(other))) == size:
            if size > 1 or is_remembered(other):
                raise sticky(remembered_result())
            call_state().found_input_equal = True  # a single number may be equal by chance


def _may_keep(frame: FrameType, other: object) -> bool:
    """Whether the code may store its input as `other`. Filling a local array does not count."""
    owners = [name and frame.f_locals.get(name, ...) for name in frame.f_code.co_consts[-1].stores]
    return any(x is other or not isinstance(x, np.ndarray | Tensor | EllipsisType) for x in owners)


def remembered_result() -> Exception:
    return GradientError(
        "The function reuses what it remembers from an earlier call with an equal input, as a "
        "cache does, and that has no derivative. Clear the cache or turn it off, or compare "
        "xg.stop_gradient(x) if this is no cache."
    )
