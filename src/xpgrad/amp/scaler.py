"""`GradScaler`: scale the loss up, so that float16 gradients do not round to zero."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from xpgrad.amp.casting import libraries_of
from xpgrad.core import dtypes
from xpgrad.core.capture_api import capturing, fall_back, repeated_on_replay
from xpgrad.core.devices import DeviceLike
from xpgrad.ops.checks import anywhere
from xpgrad.optim.optimizer import Optimizer
from xpgrad.tensors.functions.elementwise import isfinite
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.sparse import stored_values
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor

STATE = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


def _as_float32(number: float) -> float:
    """The number rounded to float32, the precision in which gradients are scaled."""
    with dtypes.ignore_fp_errors():
        return float(np.float32(number))


def _checked(name: str, number: Any, low: float, high: float = math.inf) -> float:
    if not low < _as_float32(number := float(number)) < high:
        limits = f"above {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be a finite number {limits}, not {number}.")
    return number


def _is_true(flag: Tensor | bool) -> bool:
    return flag if isinstance(flag, bool) else anywhere(flag._share())


class GradScaler:
    """Multiply the loss by a scale, and divide the gradients by it before the optimizer steps.

    A step whose gradients overflowed is skipped, and the scale shrinks by `backoff_factor`. After
    `growth_interval` good steps in a row, it grows by `growth_factor`.

    >>> import xpgrad as xg
    >>> w = xg.nn.Parameter([1.0])
    >>> optimizer, scaler = xg.optim.SGD([w], lr=0.5), GradScaler()
    >>> scaler.scale(w.sum()).backward()
    >>> scaler.step(optimizer)
    >>> scaler.update()
    >>> w.item()
    0.5
    """

    _unscaled: tuple[Tensor, ...] = ()  # two optimizers that share a gradient must divide it once

    def __init__(
        self,
        device: DeviceLike = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        libraries_of(device)  # only validates: one Python number is the scale on all devices
        self._enabled, self._good_steps = bool(enabled), 0
        self._scale = _as_float32(_checked("The scale", init_scale, 0))
        self.set_growth_factor(growth_factor)
        self.set_backoff_factor(backoff_factor)
        self.set_growth_interval(growth_interval)
        self._has_scaled, self._unscaled = False, ()
        # By optimizer id, since the last update: whether its gradients are finite, per device.
        self._finite: dict[int, list[Any]] = {}
        self._stepped: set[int] = set()

    def scale(self, outputs: Any) -> Any:
        """The loss, or each of several, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            self._has_scaled, self._unscaled = True, ()
            wide = outputs.astype(dtypes.float32) if dtypes.is_half(outputs.dtype) else outputs
            return wide * self._factor(wide, 1)
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise TypeError(f"scale() takes tensors, not a {type(outputs).__name__}.")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def _factor(self, like: Tensor, power: int) -> Any:
        """The scale or its inverse. It changes often, so a compiled step takes it as an input."""
        if (capture := capturing.get()) is None or not dtypes.is_floating(like.dtype):
            return self._scale if power > 0 else 1 / self._scale
        return capture.scalar_input(self, "_scale", power, like)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale now, so that they can be clipped."""
        if not self._enabled:
            return
        if id(optimizer) in self._finite:
            earlier = "step" if id(optimizer) in self._stepped else "unscale_"
            raise RuntimeError(
                f"{earlier}() has already been called on this optimizer since the last update()."
            )
        if not self._has_scaled:
            raise RuntimeError("No loss was scaled: call scaler.scale(loss).backward() first.")
        groups = optimizer.param_groups
        trained = [p for group in groups for p in group["params"] if p.grad is not None]
        if any(p.grad.dtype == dtypes.float16 for p in trained):
            raise ValueError(
                "Unscaled float16 gradients would round to zero. Keep the model in float32, and "
                "let autocast lower it."
            )
        flags, done = defaultdict(list), set(map(id, self._unscaled))
        with no_grad(), dtypes.ignore_fp_errors():
            for parameter in trained:
                values = stored_values(parameter.grad)
                if id(parameter.grad) not in done:
                    values *= self._factor(values, -1)
                is_finite = isfinite(values).all()
                if parameter._shard is not None:  # all ranks must skip the same steps
                    is_finite = parameter._shard.all_gather(is_finite).all()
                flags[parameter.device].append(is_finite)
        self._unscaled += tuple(parameter.grad for parameter in trained)
        self._finite[id(optimizer)] = [stack(found).all() for found in flags.values()]

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, and step if all are finite. The test synchronizes a GPU."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if kwargs.get("closure") is not None or (args and callable(args[0])):
            raise RuntimeError("GradScaler cannot unscale the gradients that a closure computes.")
        if id(optimizer) in self._stepped:
            raise RuntimeError("step() has already been called since the last update().")
        if id(optimizer) not in self._finite:
            self.unscale_(optimizer)
        flags = self._finite[id(optimizer)] = list(map(_is_true, self._finite[id(optimizer)]))
        result = optimizer.step(*args, **kwargs) if all(flags) else None
        self._stepped.add(id(optimizer))
        return result

    def update(self, new_scale: Any = None) -> None:
        """Choose the scale for the next iteration, once all optimizers have stepped."""
        if not self._enabled:
            return
        if new_scale is not None:
            number = new_scale.item() if isinstance(new_scale, Tensor) else new_scale
            self._set_scale(_as_float32(_checked("The scale", number, 0)))
        elif not self._finite:
            raise RuntimeError("update() has no step to judge: call scaler.step(optimizer) first.")
        else:
            self._adjust_scale(all(_is_true(x) for flags in self._finite.values() for x in flags))
        self._finite, self._stepped, self._unscaled = {}, set(), ()

    @repeated_on_replay
    def _set_scale(self, scale: float) -> None:
        self._scale = scale

    @repeated_on_replay
    def _adjust_scale(self, was_finite: bool) -> None:
        if not was_finite:
            self._rescale(self._backoff_factor)
        else:
            self._good_steps += 1
            if self._good_steps >= self._growth_interval:
                self._rescale(self._growth_factor)

    def _rescale(self, factor: float) -> None:
        scale, self._good_steps = _as_float32(self._scale * factor), 0
        if 2.0**-126 <= scale < math.inf:  # its inverse must be a float32 too
            self._scale = scale

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        fall_back("it reads the scale of a GradScaler")
        return self._scale if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = _checked("growth_factor", new_factor, 1)

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = _checked("backoff_factor", new_factor, 0, 1)

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        _checked("growth_interval", operator.index(new_interval), 0)
        self._growth_interval = operator.index(new_interval)

    def state_dict(self) -> dict[str, Any]:
        """The scale and the settings, under PyTorch's keys. A disabled scaler has none."""
        fall_back("it reads the scale of a GradScaler")
        factors = self._growth_factor, self._backoff_factor
        values = self._scale, *factors, self._growth_interval, self._good_steps
        return dict(zip(STATE, values, strict=True)) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a saved scale and settings. On an error, nothing changes."""
        if not self._enabled:
            return
        fall_back("it loads the state of a GradScaler")
        if missing := [key for key in STATE if key not in state_dict]:
            hint = "" if state_dict else " Was it saved by a disabled scaler?"
            raise ValueError(f"This is no state of a GradScaler: it lacks {missing}.{hint}")
        loaded = GradScaler(None, *(state_dict[key] for key in STATE[:-1]))
        loaded._good_steps = operator.index(state_dict[STATE[-1]])
        vars(self).update(vars(loaded))
