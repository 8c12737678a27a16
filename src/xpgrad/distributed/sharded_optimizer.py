"""`ShardedOptimizer`: each rank updates its share of the parameters, and all gather the results."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from xpgrad.core.boxes import Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.trees import tree_map
from xpgrad.distributed.buckets import ALIGNMENT, BucketLayout, aligned, join_shares
from xpgrad.distributed.process_group import world
from xpgrad.ops.indexing import narrow, reshape
from xpgrad.optim.lbfgs import LBFGS
from xpgrad.optim.optimizer import Optimizer
from xpgrad.optim.settings import Group, Params
from xpgrad.tensors.functions.creation import asarray, tensor
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.tape import enable_grad, off_tape
from xpgrad.tensors.tensor import Tensor, wrap_mutable
from xpgrad.tensors.writes import frozen, overwrite

GATHERING = "ShardedOptimizer.step(), for the parameters"
TABLES_APART = "Give the table an optimizer of its own, such as optim.SparseAdam."


@dataclass(eq=False)
class Shard:
    """Parameters laid out in one flat buffer, and the pieces of it that this rank updates."""

    layout: BucketLayout
    parameters: list[Tensor]
    pieces: list[tuple[Tensor, slice, int]]  # a parameter, a range of it, an offset in the buffer

    @classmethod
    def of(cls, parameters: list[Tensor], splits: bool) -> "Shard":
        layout = BucketLayout.of(GATHERING, parameters)
        if splits:
            share = -(-layout.length // world().size)
            share = aligned(share, share)
        else:
            layout, share = _assign_whole_tensors(layout)
        first, pieces = world().rank * share, []
        for parameter, span in zip(parameters, layout.spans(), strict=True):
            start, stop = max(span.start, first), min(span.stop, first + share)
            if start < stop:
                pieces.append((parameter, slice(start - span.start, stop - span.start), start))
        return cls(replace(layout, length=share * world().size), parameters, pieces)

    def follow_moves(self) -> None:
        """Update the layout's dtype and device after `model.to()`."""
        layout, first = self.layout, self.parameters[0]
        dtype, device = first.dtype, first.device
        for x, shape in zip(self.parameters, layout.shapes, strict=True):
            if (x.shape, x.dtype, x.device) != (shape, dtype, device):
                raise RuntimeError(
                    f"A parameter of shape {shape} was resized, or moved without the others of "
                    "its dtype and device, after it was sharded. Make a new ShardedOptimizer."
                )
        if (dtype, device) != (layout.dtype, layout.device):
            what = BucketLayout.of(GATHERING, self.parameters).what
            self.layout = replace(layout, what=what, dtype=dtype, device=device)


def _assign_whole_tensors(layout: BucketLayout) -> tuple[BucketLayout, int]:
    """Give each array, from the largest down, to the rank that has the least so far."""
    sizes, loads, places = list(map(math.prod, layout.shapes)), [0] * world().size, {}
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        owner = loads.index(min(loads))
        places[i] = owner, aligned(loads[owner], sizes[i])
        loads[owner] = places[i][1] + sizes[i]
    share = max(loads) + -max(loads) % ALIGNMENT
    starts = tuple([owner * share + start for _, (owner, start) in sorted(places.items())])
    return replace(layout, starts=starts), share


def _flat_slice(value: Value, span: slice) -> Value:
    return narrow(reshape(value, (math.prod(value.shape),)), 0, span)


class ShardedOptimizer(Optimizer):
    """`optimizer_class(params, **defaults)`, of whose state each rank keeps only its share.

    All ranks must hold the same gradients, as they do under `DistributedDataParallel`.
    `state_dict()` gathers the state of the plain optimizer, so all ranks must call it.

    >>> from xpgrad import nn, optim
    >>> w = nn.Parameter([1.0])
    >>> optimizer = ShardedOptimizer(optim.SGD, [w], lr=0.5)
    >>> w.sum().backward()
    >>> optimizer.step()
    >>> w.item()
    0.5
    """

    def __init__(self, optimizer_class: type[Optimizer], params: Params, **defaults: Any) -> None:
        if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
            raise TypeError(
                "ShardedOptimizer takes an optimizer's class and then its arguments, as in "
                f"ShardedOptimizer(optim.AdamW, parameters, lr=1e-3), not {optimizer_class!r:.80}."
            )
        if issubclass(optimizer_class, LBFGS):
            raise TypeError("LBFGS treats all parameters as one vector, so it cannot be sharded.")
        self._optimizer = optimizer_class(params, **defaults)
        # Updates of `_moments` are elementwise, so tensors can be split. Others may need norms.
        self._splits = optimizer_class.step is Optimizer.step and bool(optimizer_class._moments)
        self._shards: list[Shard] = []

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._optimizer.defaults

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self._optimizer.param_groups

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:  # type: ignore[override]
        """This rank's share, by parameter."""
        return self._optimizer.state

    def add_param_group(self, param_group: Group) -> None:
        self._optimizer.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if world().size == 1:
            return self._optimizer.step() if closure is None else self._optimizer.step(closure)
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        placed = {id(p) for shard in self._shards for p in shard.parameters}
        trainable = [p for p in self._parameters() if p._grad is not None]
        if any(p._grad.is_sparse for p in trainable):
            raise TypeError(f"ShardedOptimizer cannot take a sparse gradient. {TABLES_APART}")
        self._shards += self._sharded([p for p in trainable if id(p) not in placed])
        shards = [s for s in self._shards if any(p._grad is not None for p in s.parameters)]
        for shard in shards:
            shard.follow_moves()
        pieces = self._step_pieces(shards) if self._splits else self._step_whole(shards)
        for shard in shards:
            layout, starts = shard.layout, tuple([start for _, _, start in shard.pieces])
            own = [off_tape(pieces.pop(p)._borrow(), "An optimizer") for p, _, _ in shard.pieces]
            values = join_shares(*own, starts=starts, layout=layout, device=layout.device)
            for parameter, value in zip(shard.parameters, values, strict=True):
                overwrite(parameter, value)
        return loss

    def _sharded(self, parameters: list[Tensor]) -> list[Shard]:
        """A shard for each dtype and device. Parameters join one at their first gradient."""
        if any(p._shard is not None for p in parameters):
            raise TypeError(f"A ShardedEmbedding is sharded already. {TABLES_APART}")
        kinds = defaultdict(list)
        for parameter in parameters:
            kinds[parameter.device, parameter.dtype].append(parameter)
        return [Shard.of(alike, self._splits) for alike in kinds.values()]

    def _step_pieces(self, shards: list[Shard]) -> dict[Tensor, Tensor]:
        """Update this rank's piece of each parameter, and return the new pieces by parameter."""
        pieces, state = {}, self.state
        for parameter, span, _ in (piece for shard in shards for piece in shard.pieces):
            pieces[parameter] = wrap_mutable(
                _flat_slice(off_tape(parameter._share(), "An optimizer"), span)
            )
            if parameter._grad is not None:
                gradient = off_tape(parameter._grad._share(), "An optimizer")
                pieces[parameter]._grad = wrap_mutable(_flat_slice(gradient, span))
        groups = [
            [pieces[p] for p in group["params"] if p in pieces] for group in self.param_groups
        ]
        piece_states = {pieces[p]: state[p] for p in pieces if p in state}
        try:
            self._optimizer._step(groups, piece_states)
        finally:
            state.update({p: x for p in pieces if (x := piece_states.get(pieces[p]))})
        return pieces

    def _step_whole(self, shards: list[Shard]) -> dict[Tensor, Tensor]:
        own = {p: p for shard in shards for p, _, _ in shard.pieces}
        for parameter in (p for shard in shards for p in shard.parameters if p not in own):
            self.state.pop(parameter, None)  # state that a custom constructor may have made
        # A custom step() reads the groups, so they list only this rank's parameters meanwhile.
        everything = [group["params"] for group in self.param_groups]
        try:
            for group in self.param_groups:
                group["params"] = [p for p in group["params"] if p in own]
            self._optimizer.step()
        finally:
            for group, parameters in zip(self.param_groups, everything, strict=True):
                group["params"] = parameters
        return own

    def state_dict(self) -> dict[str, Any]:
        """The whole state, on the host, as `optimizer_class` would save it. All ranks call it."""
        saved = self._optimizer.state_dict()
        if world().size == 1:
            return saved
        world().channel.barrier("ShardedOptimizer.state_dict()")
        state, placed = {}, {id(p) for shard in self._shards for p in shard.parameters}
        for number, parameter in enumerate(self._parameters()):
            own = saved["state"].get(number)
            parts = [own]
            if id(parameter) in placed:
                parts = world().channel.comm.allgather(_each_tensor(lambda x: x.to("cpu"), own))
            if parts := list(filter(None, parts)):
                state[number] = dict(parts[0])
                for name in self._split_names(parts[0]):
                    whole = concat([part[name] for part in parts])
                    state[number][name] = whole.reshape(parameter.shape)
        return saved | {"state": _each_tensor(frozen, state)}

    def _split_names(self, state: Mapping[str, Any]) -> list[str]:
        moments = self._optimizer._moments if self._splits else ()
        return [name for name in moments if state.get(name) is not None]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Keep this rank's share of a state from any number of ranks, or from the plain class."""
        inner = self._optimizer
        if world().size == 1:
            inner.load_state_dict(state_dict)
            return
        saved = inner._saved_states(state_dict)
        for parameter, (_, state) in saved.items():  # every rank checks all, so that all raise
            for name in self._split_names(state):
                if (shape := tuple(asarray(state[name]).shape)) != parameter.shape:
                    raise ShapeError(
                        f"{name} has shape {shape} in the state, but {parameter.shape} in the "
                        "optimizer."
                    )
        shards, rest, sliced = self._sharded(list(saved)), {}, {}
        for parameter, span, _ in (piece for shard in shards for piece in shard.pieces):
            number, state = saved[parameter]
            sliced[parameter] = {
                name: tensor(asarray(state[name]).reshape(-1)[span]).to(
                    inner._state_like(parameter)
                )
                for name in self._split_names(state)
            }
            rest[number] = {name: x for name, x in state.items() if name not in sliced[parameter]}
        inner.load_state_dict({**state_dict, "state": rest})
        for parameter, moments in sliced.items():
            inner.state[parameter].update(moments)
        self._shards = shards

    def __repr__(self) -> str:
        return f"ShardedOptimizer({self._optimizer!r})"


def _each_tensor(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, tree)
