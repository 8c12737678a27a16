"""The base of optimizers whose update is written with tensors, and has no kernel of its own."""

from typing import Any

from xpgrad.core.boxes import Box, Shape, Value
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.nn.module import copy_for
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import write
from xpgrad.optim.optimizer import OpArguments, Optimizer, State, state_array
from xpgrad.optim.settings import Group
from xpgrad.tensors.tensor import Tensor, wrap


class Composed(Optimizer):
    """A subclass gives `_shapes`, `_numbers` and `_formula`. `xg.compile` fuses the formula."""

    _counts_steps = True

    def _shapes(self, shape: Shape) -> dict[str, Shape]:
        """The name and shape of each state tensor, for a parameter of this shape."""
        raise NotImplementedError

    def _formula(self, p: Tensor, g: Tensor, state: State, group: Group, *numbers: Any) -> Tensor:
        """Update the state tensors in place, and return the new parameter."""
        raise NotImplementedError

    def _call(self, state: State, value: Value, group: Group) -> OpArguments:
        if self._counts_steps:
            state["step"] = state.get("step", 0) + 1
        for name, shape in self._shapes(tuple(value.shape)).items():
            like = value if shape == value.shape else full_like(value, 0, shape)
            state_array(state, name, like, fill=int(name == "mu_product"))
        return (state, group, *self._numbers(group, state.get("step", 0))), {}

    def _op(self, value: Value, gradient: Value, state: State, group: Group, *numbers: Any) -> Any:
        p, g = (x.astype(wide_dtype(x.dtype), copy=False) for x in map(wrap, (value, gradient)))
        scalars = [_scalar_like(p, x) if isinstance(x, Box) else x for x in numbers]
        return (self._formula(p, g, state, group, *scalars)._share(),)

    def _restored(self, name: str, item: Any, parameter: Tensor) -> Any:
        if (shape := self._shapes(parameter.shape).get(name)) is None:
            return super()._restored(name, item, parameter)
        like = self._state_like(wrap(full_like(parameter.detach()._share(), 0, shape)))
        return copy_for(item, like, name, "the optimizer").detach()


def _scalar_like(x: Tensor, number: Value) -> Tensor:
    """A hyperparameter that is an input of a compiled step, with the dtype and device of `x`."""
    return wrap(write(full_like(x._share(), 0, ()), number, path=(), add=False, reuse=False))
