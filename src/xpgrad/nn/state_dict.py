"""Reading a module's state into a dict, and loading it back."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from xpgrad.core.boxes import Value
from xpgrad.core.errors import ShapeError
from xpgrad.tensors.from_python import from_pytorch_state
from xpgrad.tensors.functions.creation import asarray, tensor
from xpgrad.tensors.shards import own_rows
from xpgrad.tensors.tape import off_tape
from xpgrad.tensors.tensor import Tensor, wrap
from xpgrad.tensors.writes import frozen, overwrite

if TYPE_CHECKING:
    from xpgrad.nn.module import Module

EXTRA = "_extra_state"
StateDict = dict[str, Any]


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


def _prefixed(root: Module, prefix: str) -> list[tuple[str, Module]]:
    return [(f"{prefix}{path}." if path else prefix, module) for path, module in root._traverse()]


def gather(root: Module, state: StateDict, prefix: str, keep_vars: bool) -> StateDict:
    modules = _prefixed(root, prefix)
    for start, module in modules:
        module._run_hooks("before saving", start, keep_vars)
        state.update(
            {start + name: x if keep_vars else frozen(x) for name, x in module._own_state()}
        )
        if hasattr(type(module), "get_extra_state"):
            state[start + EXTRA] = module.get_extra_state()
    for start, module in reversed(modules):  # children before their parents
        module._run_hooks("after saving", state, start, {})
    return state


def load(root: Module, given: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"load_state_dict takes a dict, not a {type(given).__name__}. "
            "Pass model.state_dict(), or xg.load(path)."
        )
    state, modules, owner = dict(given), _prefixed(root, ""), type(root).__name__
    keys, errors = IncompatibleKeys([], []), list[str]()
    for start, module in modules:
        module._run_hooks("before loading", state, start, {}, strict, *keys, errors)
    targets = {start + name: x for start, module in modules for name, x in module._own_state()}
    extras = {start + EXTRA: m for start, m in modules if hasattr(type(m), "set_extra_state")}
    optional = {start + name for start, module in modules for name in module._optional_state}
    wanted = targets | extras
    keys.missing_keys.extend(key for key in wanted if key not in state and key not in optional)
    keys.unexpected_keys.extend(key for key in state if key not in wanted)
    if strict and any(keys):
        errors.append(
            f"Missing keys: {keys.missing_keys}. Unexpected keys: {keys.unexpected_keys}. "
            + _advice(keys, state, targets)
        )
    if errors:
        raise RuntimeError(f"The state does not fit {owner}. {' '.join(errors)}")
    _load_tensors({key: x for key, x in targets.items() if key in state}, state, owner, assign)
    for key, module in extras.items():
        if key in state:
            module.set_extra_state(state[key])
    for _, module in reversed(modules):
        module._run_hooks("after loading", keys)
    return keys


def _advice(keys: IncompatibleKeys, state: StateDict, targets: dict[str, Tensor]) -> str:
    """What to do about keys that do not match. Under a wrong prefix, strict=False loads nothing."""
    # A quantized layer saves its weight under the name "codes".
    weights = {re.sub(r"\bcodes$", "weight", str(key)) for key in keys.unexpected_keys}
    if weights.intersection(keys.missing_keys):
        return "The state is quantized: use xg.quantization.load_quantized(model, state)."
    if prefix := _extra_prefix([*weights.union(keys.unexpected_keys)], keys.missing_keys):
        return (
            f"The state's keys have the prefix {prefix!r}, as from a wrapped model. Remove it: "
            f"{{key.removeprefix({prefix!r}): x for key, x in state.items()}}."
        )
    if prefix := _extra_prefix(keys.missing_keys, keys.unexpected_keys):
        return f"The state's keys lack the prefix {prefix!r}: load it into model.{prefix[:-1]}."
    present = {id(x) for key, x in targets.items() if key in state}
    tied = [key for key in keys.missing_keys if id(targets.get(key)) in present]
    advice = "Pass strict=False to load the rest."
    return (
        f"{advice} That also fills {tied}, as weights that are tied to others." if tied else advice
    )


def _extra_prefix(longer: list[str], shorter: list[str]) -> str:
    """A prefix such as "module." that turns most `shorter` keys into `longer` ones, or ""."""
    wanted = set(shorter)
    counts = Counter(
        key[: dot + 1]
        for key in map(str, longer)
        for dot, letter in enumerate(key)
        if letter == "." and key[dot + 1 :] in wanted
    )
    return next((prefix for prefix, count in counts.most_common(1) if 2 * count > len(wanted)), "")


def _load_tensors(targets: dict[str, Tensor], state: StateDict, owner: str, assign: bool) -> None:
    """Convert all values before storing any, so that an error changes nothing."""
    loaded: dict[int, tuple[str, Value]] = {}
    for key, target in targets.items():
        if id(target) in loaded and state[loaded[id(target)][0]] is state[key]:
            continue  # a tied weight, given as one tensor under both names
        saved = own_rows(state[key], target._shard, key)
        array = off_tape(copy_for(saved, target, key, owner, assign)._share(), "Loading")
        if id(target) in loaded:
            _warn_if_tied_differ(*loaded[id(target)], key, array)
        loaded[id(target)] = key, array
    for key, array in loaded.values():
        _store(targets[key], array, assign)


def _warn_if_tied_differ(earlier_key: str, earlier: Value, key: str, array: Value) -> None:
    a = wrap(earlier)
    b = wrap(array).to(a.device)
    if ((a != b) & ((a == a) | (b == b))).any():  # NaN counts as equal to NaN
        warnings.warn(
            f"{earlier_key} and {key} are tied, but differ in the state. Both become {key}.",
            stacklevel=5,
        )


def _store(target: Tensor, array: Value, assign: bool) -> None:
    if assign:
        target.data = wrap(array)
        return
    try:
        overwrite(target, array)
    except ValueError:  # a read-only view, such as a buffer made by broadcast_to
        target.data = wrap(array)


def copy_for(saved: Any, target: Tensor, key: str, owner: str, as_it_is: bool = False) -> Tensor:
    """A copy of a saved value, converted to the dtype and device of `target` unless `as_it_is`."""
    try:
        source = tensor(from_pytorch_state(saved))
    except TypeError as error:
        raise TypeError(f"{key} in the state is not an array. {error}") from None
    if source.shape != target.shape:
        raise ShapeError(
            f"{key} has shape {source.shape} in the state, but {target.shape} in {owner}."
        )
    loses_part = source.dtype.kind == "c" and target.dtype.kind != "c"
    if loses_part or (as_it_is and target.requires_grad and source.dtype.kind in "biu"):
        raise TypeError(f"{key} is {source.dtype} in the state, but {target.dtype} in {owner}.")
    return source if as_it_is else asarray(source, target.dtype, device=target.device)
