"""A backward pass that sends each bucket of gradients off as soon as it is complete."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from xpgrad.autodiff.reverse import Node
from xpgrad.core.boxes import Value, innermost
from xpgrad.core.capture_api import fall_back
from xpgrad.distributed.buckets import BucketLayout, finish_mean, start_mean
from xpgrad.distributed.collectives import all_gather, all_reduce
from xpgrad.distributed.process_group import world
from xpgrad.ops.pointwise import add
from xpgrad.ops.sparse import RowGradient
from xpgrad.tensors import tape
from xpgrad.tensors.sparse import SparseGradient, accumulated, no_gradient
from xpgrad.tensors.tensor import Tensor, wrap, wrap_mutable

Bucket = tuple[BucketLayout, list[Tensor]]
TAKEN = np.zeros(())  # replaces a gradient in backward, so that it is freed once it is in a bucket


def last_users(roots: list[Node]) -> dict[Node, float]:
    """For each leaf beneath these nodes, the `order` of the last node that adds to its gradient.

    No leaf comes before the last collective in the graph. Otherwise, ranks that use different
    parameters could disagree on whether a bucket or that collective's gradient is sent first.
    """
    leaves: dict[Node, float] = {node: node.order for node in roots if node.op is None}
    stack, seen = list(roots), set(roots)
    while stack:
        node = stack.pop()
        for parent in node.parents or ():
            if parent is None:
                continue
            if parent.op is None:
                leaves[parent] = max(node.order, leaves.get(parent, node.order))
            elif parent not in seen:
                seen.add(parent)
                stack.append(parent)
    shared = [node.order for node in seen if node.op is not None and node.op.communicates]
    last_shared = max(shared, default=-math.inf)
    return {leaf: max(order, last_shared) for leaf, order in leaves.items()}


class Averaging:
    """Sends the buckets in a fixed order, since ranks may compute gradients in different orders."""

    def __init__(self, buckets: list[Bucket], leaves: dict[Node, float]) -> None:
        self.buckets, self.leaves = buckets, leaves
        self.found: dict[int, Value] = {}  # by the parameter's id
        self.awaited: dict[int, dict[Node, Tensor]] = defaultdict(dict)
        self.started: list[tuple[Value, list[bool]]] = []
        for number, (_, parameters) in enumerate(buckets):
            for parameter in parameters:
                if (node := tape.node_of(parameter)) in leaves:
                    self.awaited[number][node] = parameter
        self.nodes = {node: n for n, nodes in self.awaited.items() for node in nodes}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Have backward visit each leaf right after its last use, and not at the very end."""
        orders: dict[Any, int] = {node: node.order for node in self.nodes}
        try:
            for place, node in enumerate(orders, 1):
                node.order = self.leaves[node] + place / (len(orders) + 1)
                node.watch.hooks[Averaging] = partial(self._take, node)
            yield
        finally:
            for node, order in orders.items():
                node.order = order
                node.watch.hooks.pop(Averaging, None)

    def _take(self, node: Node, gradient: Value) -> Value:
        self.found[id(self.awaited[self.nodes[node]].pop(node))] = gradient
        while len(self.started) < len(self.buckets) and not self.awaited[len(self.started)]:
            self._start_next()
        world().channel.advance()
        return TAKEN

    def _start_next(self) -> None:
        number = len(self.started)
        layout, parameters = self.buckets[number]
        gradients = []
        for parameter in parameters:
            gradient = _dense(self.found.pop(id(parameter), None))
            if parameter._grad is not None:  # averaging an averaged .grad again changes nothing
                earlier = tape.off_tape(_dense(parameter._grad._share()), "backward()")
                gradient = earlier if gradient is None else add(earlier, gradient)
            gradients.append(gradient)
        ticket = start_mean(*gradients, layout=layout, number=number, device=layout.device)
        self.started.append((ticket, [gradient is not None for gradient in gradients]))

    def finish(self) -> None:
        """Wait for all buckets, and only then change any `.grad`."""
        while len(self.started) < len(self.buckets):
            self._start_next()
        results = []
        for number, (layout, parameters) in enumerate(self.buckets):
            ticket, used = self.started[number]
            *means, flags = finish_mean(ticket, layout=layout, number=number)
            if not all(used):
                used = _used_anywhere(layout, flags)
            results += [x for x in zip(parameters, means, used, strict=True) if x[2]]
        for parameter, mean, _ in results:
            if parameter._grad is None or parameter._grad.is_sparse:
                parameter._grad = wrap_mutable(mean)
            elif tape._is_part_of_a_buffer(parameter._grad):
                parameter._grad[...] = wrap(mean)
            else:
                tape.rebind(parameter._grad, mean)


def _dense(gradient: Value) -> Value:
    return gradient.value if type(gradient) is RowGradient else gradient


def sparse_mean(name: str, table: Tensor, new: Value) -> Tensor | SparseGradient | None:
    """The ranks' mean of `table.grad + new`. Each rank sends each of its distinct rows once."""
    fall_back("it averages sparse gradients, whose lengths depend on the data")
    own = table._grad if new is None else accumulated(table._grad, new)
    is_sparse = None if own is None else own.is_sparse
    kinds = set(world().channel.gather(f"backward(), for the gradient of {name}", is_sparse))
    if kinds == {None}:
        return None
    own = no_gradient(table) if own is None else own
    if False in kinds:  # some rank has used the table in another way too
        return wrap_mutable(all_reduce(wrap(_dense(own._share())), "mean")._share())
    rows, values = all_gather(own.indices()[0]), all_gather(own.values() / world().size)
    return SparseGradient(rows, values, table.shape[0])


def _used_anywhere(layout: BucketLayout, flags: Value) -> list[bool]:
    """As in one process, a parameter that no rank has used keeps None, and optimizers skip it."""
    fall_back("it leaves a parameter unused, of which only the other ranks know the .grad")
    return [flag != 0 for flag in layout.device.adapter.to_host(innermost(flags)).tolist()]
