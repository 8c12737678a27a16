"""What all optimizers share: parameter groups, state, and the loop over parameters."""

import difflib
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.adapters import OWNERS, ExtraKernel, device_of
from xpgrad.core.boxes import Value, innermost
from xpgrad.core.capture_api import capturing, fall_back
from xpgrad.core.errors import ShapeError
from xpgrad.core.symbols import hint, map_symbols
from xpgrad.core.trees import tree_map
from xpgrad.core.user_code import is_library_class
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.nn.module import Module, copy_for
from xpgrad.ops.indexing import Cell
from xpgrad.ops.pointwise import cast, negative
from xpgrad.ops.sparse import RowGradient
from xpgrad.optim.settings import Group, Params, reject_options
from xpgrad.tensors.functions.creation import asarray, full_like, tensor
from xpgrad.tensors.shards import own_rows
from xpgrad.tensors.sparse import SparseGradient
from xpgrad.tensors.tape import clear_gradients, enable_grad, off_tape
from xpgrad.tensors.tensor import Tensor, wrap
from xpgrad.tensors.writes import claim, frozen, overwrite

State = dict[str, Any]
OpArguments = tuple[tuple[Any, ...], dict[str, Any]]
OTHER_NAMES = {"learning_rate": "lr", "epsilon": "eps", "wd": "weight_decay"}

# For each optimizer's id, the ids of all the parameters that it has been given. This is not an
# attribute, since ids mean nothing in a copy or a pickle.
_added: dict[int, set[int]] = {}


class Optimizer:
    """The base of optimizers. `params` holds tensors, or dicts of "params" and settings."""

    _op: Any = None  # the update of one parameter, from `ops.optimizer_steps`
    _sparse_op: Any = None  # the same for a sparse gradient, from `ops.sparse`
    _moments: tuple[str, ...] = ()  # the state arrays that `_op` updates, in its order
    _mixes_rows = False  # whether a row's update depends on the parameter's other rows
    _tunable: tuple[str, ...] = ()  # settings that may change without recompiling a step
    _later_settings: tuple[str, ...] = ("maximize",)  # a state from an old PyTorch may lack these

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor | Mapping | Module) or not isinstance(params, Iterable):
            raise TypeError(
                f"An optimizer takes model.parameters() or a list, not a {type(params).__name__}."
            )
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        entries = _in_order(params)
        if not entries:
            raise ValueError("The optimizer got no parameters.")
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)

    def __setattr__(self, name: str, value: Any) -> None:
        """`optimizer.lr = x` sets every group's. A user's subclass keeps its attributes apart."""
        if name in vars(self).get("defaults", ()) and is_library_class(type(self)):
            for group in self.param_groups:
                group[name] = value
        super().__setattr__(name, value)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with settings of their own."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f'A parameter group is a dict with "params", not {param_group!r:.80}.')
        self._check_names(param_group)
        given = param_group["params"]
        entries = [given] if isinstance(given, Tensor) else _in_order(given)
        group = self.defaults | dict(param_group)
        if entries and all(isinstance(entry, tuple) for entry in entries):
            group["param_names"], entries = map(list, zip(*entries, strict=True))
        seen: set[int] = set()
        taken = self._already_held(entries)
        for parameter in entries:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"An optimizer updates tensors, not a {type(parameter).__name__}.")
            if not parameter.is_leaf:
                raise ValueError(
                    f"The tensor of shape {parameter.shape} was computed from others, so it gets "
                    "no .grad. Make it a leaf with .detach().requires_grad_()."
                )
            if id(parameter) in seen or id(parameter) in taken:
                raise ValueError(f"A parameter of shape {parameter.shape} was given twice.")
            seen.add(id(parameter))
        group["params"] = entries
        self._check(group)
        self.param_groups.append(group)

    def _already_held(self, entries: list[Tensor]) -> set[int]:
        """The ids of these tensors that are in a group. The groups are searched only on a hit."""
        if (added := _added.get(id(self))) is None:
            added = _added[id(self)] = set(map(id, self._parameters()))
            weakref.finalize(self, _added.pop, id(self))
        suspects = added.intersection(map(id, entries))
        added.update(map(id, entries))
        return suspects.intersection(map(id, self._parameters())) if suspects else suspects

    def _check_names(self, group: Group) -> None:
        """Warn of a key that looks like a misspelt setting. Others, such as "name", are allowed."""
        reject_options(
            **{name: group.get(name, False) for name in ("capturable", "differentiable")}
        )
        for key in group.keys() - self.defaults.keys():
            near = difflib.get_close_matches(str(key).lower(), self.defaults, 1, cutoff=0.88)
            if (meant := near[0] if near else OTHER_NAMES.get(key)) in self.defaults.keys() - group:
                warnings.warn(
                    f"{type(self).__name__} does not read {key!r}. Did you mean {meant!r}?",
                    stacklevel=3,
                )

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, which otherwise add up from one `backward()` to the next."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure` first computes the loss anew."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        self._step([group["params"] for group in self.param_groups], self.state)
        return loss

    def _step(self, parameters: list[list[Tensor]], states: dict[Tensor, State]) -> None:
        """Update these tensors, a list for each group, whose state is in `states`."""
        updates = []
        for group, members in zip(self.param_groups, parameters, strict=True):
            self._check(group)  # check everything first, so that an error changes nothing
            for parameter in members:
                if (grad := parameter._grad) is not None:
                    if grad.is_sparse and self._moves_all_rows(group):
                        grad = grad.to_dense()
                    value, gradient = self._operands(parameter, grad, states)
                    updates.append((parameter, value, gradient, group))
        waiting: dict[Tensor, State] = {}
        try:
            self._update(updates, states, waiting)
        except MemoryError:  # a step that was not taken must not be counted
            states.update(waiting)
            raise

    def _update(
        self,
        updates: list[tuple[Tensor, Value, Value, Group]],
        states: dict[Tensor, State],
        waiting: dict[Tensor, State],
    ) -> None:
        """Run the op on each parameter, or on all at once where the adapter has such a kernel.

        `waiting` holds the old state of the parameters that such a kernel has yet to update.
        """
        if self._op is None and self._sparse_op is None:
            raise NotImplementedError(f"{type(self).__name__} does not define step().")
        kernels = {op: ExtraKernel(op, "many") for op in (self._op, self._sparse_op)}
        capture = capturing.get()
        together: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
        while updates:  # popping frees each old value as soon as it is replaced
            parameter, value, gradient, group = updates.pop()
            op, rows = self._op, []
            if type(gradient) is RowGradient:  # a copy of the table would cost more than the step
                op, value, rows = self._sparse_op, claim(parameter), [gradient.rows]
                gradient = gradient.values
                overwrite(parameter, value, exclusive=True)  # if it was copied, free the old one
            gradient = negative(gradient) if group.get("maximize") else gradient
            is_new = not (state := states.get(parameter, {}))
            if joins := kernels[op] in getattr(OWNERS.get(type(value)), "kernels", ()):
                waiting[parameter] = dict(state)
            rest, params = self._call(state, value, self._plain(group) if capture else group)
            if capture is not None:
                rest = capture.hyperparameter_inputs(self, group, state, rest)
            if is_new and state:
                states[parameter] = state
            if joins:
                key = device_of(value), kernels[op], *params.items()
                together[key].append((parameter, state, (value, gradient, *rows, *rest)))
            else:
                self._store(parameter, state, op(value, gradient, *rows, *rest, **params), op)
        for (device, many, *options), calls in together.items():
            results = device.adapter.kernels[many]([call[2] for call in calls], **dict(options))
            for (parameter, state, _), result in zip(calls, results, strict=True):
                self._store(parameter, state, result, many.op)
                del waiting[parameter]

    def _plain(self, group: Group) -> Group:
        """The group without symbols in the settings that a compiled step takes as inputs."""
        inputs = {*self._tunable} - {"momentum"}  # zero or not decides whether there is a buffer
        return group | {name: map_symbols(hint, group[name]) for name in inputs}

    def _store(self, parameter: Tensor, state: State, result: tuple[Value, ...], op: Any) -> None:
        is_wide = result[0].dtype is not parameter._borrow().dtype
        value = cast(result[0], parameter.dtype) if is_wide else result[0]
        overwrite(parameter, value, exclusive=op is self._sparse_op)
        for name, moment in zip(self._moments, result[1:], strict=True):
            if moment is None:
                continue
            if type(cell := state[name]._cell) is Cell and cell.exclusive and cell.value is moment:
                cell.version += 1  # the kernel has updated the array in place
            else:
                overwrite(state[name], moment, exclusive=True)

    def _operands(
        self, parameter: Tensor, grad: Tensor | SparseGradient, states: Mapping[Tensor, State]
    ) -> tuple[Value, Value]:
        """The arrays of a parameter and its gradient, after checking their shapes and dtypes."""
        value = off_tape(parameter._borrow(), "An optimizer")
        if state := states.get(parameter):
            for name in self._moments:
                kept = state.get(name)
                if kept is not None and kept._borrow().shape != value.shape:
                    raise ShapeError(
                        f"A parameter has shape {parameter.shape}, but its {name} has "
                        f"{kept.shape}. Make a new optimizer after resizing a parameter."
                    )
        if isinstance(grad, SparseGradient):
            if self._sparse_op is None:
                raise TypeError(
                    f"{type(self).__name__} cannot take the sparse gradient of the table of shape "
                    f"{grad.shape}. Give that to SparseAdam, SGD or Adagrad, or set sparse=False."
                )
            values = off_tape(grad._summed()._borrow(), "An optimizer")
            return value, RowGradient(grad._rows._borrow(), values, value.shape[0])
        if self._mixes_rows and parameter._shard is not None and parameter._shard.ranks > 1:
            raise TypeError(
                f"{type(self).__name__} needs all rows of a table, and this rank has a share."
            )
        gradient = off_tape(grad._borrow(), "An optimizer")
        if (dtype := dtypes.dtype_of(value)).kind == "c":
            raise TypeError("Optimizers take real parameters, not complex ones.")
        if gradient.shape != value.shape or gradient.dtype is not value.dtype:
            parameter.grad = grad  # the setter checks and casts, which `grad.data = ...` skips
            gradient = off_tape(parameter.grad._borrow(), "An optimizer")
        if dtype.itemsize == 2 and self._op and device_of(value).adapter.name == "numpy":
            # The C kernels take float32 only. On other devices, the op widens its operands.
            value, gradient = cast(value, dtypes.float32), cast(gradient, dtypes.float32)
        return value, gradient

    def _moves_all_rows(self, group: Group) -> bool:
        """Whether a step also changes the rows that a sparse gradient does not list."""
        return False

    def _state_like(self, parameter: Tensor) -> Tensor:
        """A tensor with the shape, the dtype and the device of this parameter's moments."""
        return parameter.detach().astype(wide_dtype(parameter.dtype), copy=False)

    def _check(self, group: Group) -> None:
        """Raise if a setting is out of range."""

    def _call(self, state: State, value: Value, group: Group) -> OpArguments:
        """The op's arguments after the parameter and its gradient, and its keyword parameters."""
        step = state["step"] = state.get("step", 0) + 1
        moments = [state_array(state, name, value) for name in self._moments]
        return (*moments, *self._numbers(group, step)), {}

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        """The op's scalar arguments at this step. A compiled step recomputes them on each call."""
        return tuple([float(group[name]) for name in self._tunable])

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the settings and the state. Parameters appear as their indices."""
        fall_back("it reads an optimizer's state_dict()")
        numbers = {id(parameter): n for n, parameter in enumerate(self._parameters())}
        state = {numbers[id(p)]: self.state[p] for p in self._parameters() if self.state.get(p)}
        groups = [
            group | {"params": [numbers[id(parameter)] for parameter in group["params"]]}
            for group in self.param_groups
        ]
        whole = {"state": state, "param_groups": groups}
        saved = tree_map(lambda x: frozen(x) if isinstance(x, Tensor) else x, whole)
        for parameter in (p for p in self._parameters() if p._shard is not None):
            for item in saved["state"].get(numbers[id(parameter)], {}).values():
                if isinstance(item, Tensor) and item.shape[:1] == parameter.shape[:1]:
                    item._shard = parameter._shard
        return saved

    def _saved_states(self, state_dict: Mapping[str, Any]) -> dict[Tensor, tuple[int, State]]:
        """Check that the saved groups match ours, and give each parameter's index and state."""
        fall_back("it loads an optimizer's state")
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError(
                'An optimizer loads a dict of "state" and "param_groups", from its state_dict().'
            )
        saved_groups = state_dict["param_groups"]
        ours, theirs = ([len(g["params"]) for g in x] for x in (self.param_groups, saved_groups))
        if ours != theirs:
            raise ValueError(f"The saved groups have {theirs} parameters, but these have {ours}.")
        names, saved_names = (
            [name for group in groups for name in group.get("param_names", ())]
            for groups in (self.param_groups, saved_groups)
        )
        if names != saved_names and sorted(names) == sorted(saved_names):
            raise ValueError(f"The saved parameters come in another order: {saved_names}.")
        numbers = [number for saved in saved_groups for number in saved["params"]]
        known = set(numbers)
        if strays := [key for key in state_dict["state"] if key not in known]:
            raise ValueError(f"The saved state is under {strays}, which number no saved parameter.")
        pairs, states = zip(self._parameters(), numbers, strict=True), state_dict["state"]
        return {parameter: (n, states[n]) for parameter, n in pairs if states.get(n)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load saved settings and state. On an error, nothing changes."""
        states, saved_groups = self._saved_states(state_dict), state_dict["param_groups"]
        groups, state = [], defaultdict(dict)  # type: ignore[var-annotated]
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            if missing := sorted(self.defaults.keys() - {*saved, *self._later_settings}):
                raise ValueError(f"This is no state of {type(self).__name__}: it lacks {missing}.")
            groups.append(group | tree_map(_unshared, dict(saved)) | {"params": group["params"]})
            self._check(groups[-1])
        for parameter, (_, items) in states.items():
            for name, item in items.items():
                state[parameter][name] = self._restored(name, item, parameter)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self.state = state

    def _restored(self, name: str, item: Any, parameter: Tensor) -> Any:
        if name == "step":
            return int(item)
        shard, shape = parameter._shard, getattr(item, "shape", ())
        has_all_rows = shard is not None and tuple(shape[:1]) == (shard.length,)
        if has_all_rows or getattr(item, "_shard", None) or (name in self._moments and shape):
            item = own_rows(item, shard, name)
        if name in self._moments and item is not None:
            return copy_for(item, self._state_like(parameter), name, "the optimizer").detach()
        if not hasattr(item, "shape"):
            return tree_map(_unshared, item)
        item = tensor(item)
        is_wider = item.dtype == dtypes.float32 and dtypes.is_half(parameter.dtype)
        keeps_dtype = is_wider or not dtypes.is_floating(item.dtype)
        return item.to(parameter.device if keeps_dtype else parameter)

    def __repr__(self) -> str:
        settings = ({k: v for k, v in g.items() if k != "params"} for g in self.param_groups)
        return f"{type(self).__name__}({', '.join(map(str, settings))})"


def _in_order(params: Iterable[object]) -> list[Any]:
    if isinstance(params, set | frozenset):
        raise TypeError(
            "A set's order changes between runs, so saved state would go to the wrong parameters. "
            "Give the optimizer a list."
        )
    return list(params)


def _unshared(item: Any) -> Any:
    return item.copy() if isinstance(item, Tensor) else item


def state_array(state: State, name: str, value: Value, fill: float = 0) -> Value:
    """The array `state[name]`, for a kernel to overwrite. It starts out filled with `fill`.

    It has the parameter's device and dtype, but at least float32: in bfloat16, 0.999 * v rounds
    back to v, and in float16 most squared gradients round to zero.
    """
    kept = state.get(name)
    if kept is None:
        kept = state[name] = full_like(wrap(value), fill, dtype=wide_dtype(dtypes.dtype_of(value)))
        kept._cell.exclusive = True  # a new array, which a kernel may overwrite
    array = claim(kept)
    a, b = (array, value) if capturing.get() is None else (innermost(array), innermost(value))
    if type(a) is type(b) and a.device == b.device:
        if a.dtype is b.dtype and getattr(a, "itemsize", 4) > 2:
            return array
        if dtypes.dtype_of(a) == wide_dtype(dtypes.dtype_of(b)):
            return array
    state[name] = asarray(kept, wide_dtype(dtypes.dtype_of(value)), device=device_of(value))
    return claim(state[name])
