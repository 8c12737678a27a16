"""Errors for code that uses `xg.grad` where it means `xg.autograd.grad`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from xpgrad.autodiff.backward import is_view
from xpgrad.autodiff.reverse import TAPE, Node
from xpgrad.autodiff.targets import leading_to
from xpgrad.core.boxes import Value
from xpgrad.core.errors import GradientError
from xpgrad.core.trees import Tree, tree_leaves
from xpgrad.tensors.tensor import Tensor

P = ParamSpec("P")
Result = TypeVar("Result")

ADVICE = "For a tensor u that was computed from x, use xg.autograd.grad(u, x)."


def takes_function(transform: Callable[P, Result]) -> Callable[P, Result]:
    """Check the first argument before Python can object to keywords such as `create_graph`."""

    @functools.wraps(transform)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Result:
        if not callable(
            given := args[0] if args else kwargs.get("function", kwargs.get("outputs"))
        ):
            got = type(given).__name__
            raise TypeError(f"xg.{transform.__name__} takes a function, not a {got}. {ADVICE}")
        return transform(*args, **kwargs)

    return checked


def check_ignored_input(out: Value, primals: Tree, arguments: Tree, start: int) -> None:
    """Raise for `xg.grad(lambda x: u.sum())(x)`, where `u` was computed from `x` beforehand.

    `out` is on the tape, and depends on no traced argument. Zero is then a partial derivative that
    may be meant, unless an earlier result of a leaf came in through a closure. Nodes that were
    made before the call have an `order` above `start`.
    """
    leaves = {node for node in _nodes(primals) if _is_input(node)}
    if not leaves:
        return
    needed = leading_to(leaves, [out.node])
    earlier = {node for node in needed if node.order > start and not _is_input(node)}
    if earlier and not leaves.isdisjoint(needed) and earlier.isdisjoint(_nodes(arguments)):
        raise GradientError(
            "The function's result does not depend on its argument, but on a tensor that was "
            f"computed from that argument before the call, so xg.grad would give zeros. {ADVICE} "
            "If zeros are what you mean, pass x.detach()."
        )


def _nodes(tree: Tree) -> list[Node]:
    values = [x._borrow() for x in tree_leaves(tree) if isinstance(x, Tensor)]
    return [value.node for value in values if TAPE.owns(value)]


def _is_input(node: Any) -> bool:
    while is_view(node):
        node = node.parents[0]
    return node.op is None
