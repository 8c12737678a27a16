"""What all schedulers share: the count of steps, and saved state."""

import copy
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from xpgrad.core.capture_api import fall_back, repeated_on_replay
from xpgrad.optim.optimizer import Optimizer


class LRScheduler:
    """The base of schedulers. A subclass gives each group's rate at `last_epoch` in `get_lr`.

    Making a scheduler takes its first step. Its attributes are its saved state.
    """

    _is_initial = False  # true during the first step
    _replaced_rates = False  # whether the first step changed the optimizer's rates
    _takes_fractions = False  # whether `step` accepts a fractional epoch
    _takes_new_groups = False  # whether groups that are added later join the schedule

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = checked(optimizer)
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError(
                    f"last_epoch={last_epoch} resumes a schedule, but the optimizer has no "
                    "initial_lr. Load the optimizer's state first."
                )
            group.setdefault("initial_lr", float(group["lr"]))
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        found = self._rates()
        self._begin(last_epoch)
        self._replaced_rates = self._rates() != found

    def _begin(self, last_epoch: int = -1) -> None:
        self.last_epoch: Any = last_epoch
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr().")

    def _get_closed_form_lr(self) -> list[float]:
        """The rates for `step(epoch)`, computed from `last_epoch` and not from current rates."""
        return self.get_lr()

    def get_last_lr(self) -> list[float]:
        """The rate that the last step gave to each group."""
        return list(self._last_lr)

    @repeated_on_replay
    def step(self, epoch: Any = None) -> None:
        """Go on to the next epoch, or jump to this one."""
        if epoch is not None and not self._takes_fractions and epoch % 1:
            warnings.warn(
                f"{type(self).__name__}.step({epoch}) jumps to that epoch. "
                "Only ReduceLROnPlateau takes a metric: call step() alone.",
                stacklevel=3,
            )
        if self._takes_new_groups:
            new = self.optimizer.param_groups[len(self.base_lrs) :]
            self.base_lrs += [group.setdefault("initial_lr", float(group["lr"])) for group in new]
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            raise ValueError(
                f"The scheduler was made for {len(self.base_lrs)} parameter groups, but there now "
                f"are {len(self.optimizer.param_groups)}. Make it after add_param_group()."
            )
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._set_rates(self.get_lr() if epoch is None else self._get_closed_form_lr())

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[float]) -> None:
        self._last_lr = [float(rate) for rate in rates]
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """A snapshot for `xg.save`. Of a callable, only its attributes are saved."""
        fall_back("it reads a scheduler's state_dict()")
        skipped = ("optimizer", "_is_initial", "_replaced_rates")
        return {name: _saved(item) for name, item in vars(self).items() if name not in skipped}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a saved state. On an error, nothing changes."""
        fall_back("it loads a scheduler's state")
        self._check_state(state_dict)
        # If the optimizer was loaded first, our constructor has overwritten the loaded rates.
        is_stale = self._replaced_rates and self._rates() == self._last_lr
        self._load(state_dict)
        if is_stale:
            self._reapply()

    def _check_state(self, state: Any) -> None:
        name = type(self).__name__
        if not isinstance(state, Mapping):
            raise TypeError(f"{name} loads a dict from state_dict(), not a {type(state).__name__}.")
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ValueError(f"This is no state of {name}: it lacks {missing}.")
        saved, present = len(state.get("_last_lr", self._rates())), len(self._rates())
        if saved != present:
            raise ValueError(f"The state is for {saved} parameter groups, but there are {present}.")

    def _load(self, state: Mapping[str, Any]) -> None:
        for name, item in state.items():
            setattr(self, name, _loaded(item, vars(self).get(name)))
        self._replaced_rates = False

    def _reapply(self) -> None:
        self._set_rates(self._last_lr)


def _is_code(item: Any) -> bool:
    if isinstance(item, list):
        return bool(item) and all(map(_is_code, item))
    return callable(item) or isinstance(item, LRScheduler)


def _saved(item: Any) -> Any:
    if not _is_code(item):
        return copy.deepcopy(item)
    if isinstance(item, list):
        return list(map(_saved, item))
    if isinstance(item, LRScheduler):
        return item.state_dict()
    attributes = {} if inspect.isroutine(item) else getattr(item, "__dict__", {})
    return {name: copy.deepcopy(x) for name, x in attributes.items() if not callable(x)} or None


def _loaded(saved: Any, present: Any) -> Any:
    if not _is_code(present):
        return copy.deepcopy(saved)
    if isinstance(present, list):
        return [_loaded(*pair) for pair in zip(saved, present, strict=True)]
    if isinstance(present, LRScheduler):
        present._load(saved)
    elif saved:
        vars(present).update(copy.deepcopy(saved))
    return present


def checked(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A scheduler takes an optimizer, not a {type(optimizer).__name__}.")
    return optimizer


def per_group(name: str, setting: Any, optimizer: Optimizer) -> list[Any]:
    """A list with a value for each parameter group, from such a list or from a single value."""
    count = len(checked(optimizer).param_groups)
    if not isinstance(setting, list | tuple) and not getattr(setting, "ndim", 0):
        return [setting] * count
    if len(setting) != count:
        raise ValueError(f"{name} has {len(setting)} entries for {count} parameter groups.")
    return list(setting)


def require(holds: Any, name: str, rule: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{name} must be {rule}, not {value!r}.")
