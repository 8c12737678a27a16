"""Which gradients a backward pass returns, and which part of the graph it needs for them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from xpgrad.autodiff.borrowed import unborrowed
from xpgrad.autodiff.reverse import Node
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.ops.elementary import conjugate
from xpgrad.ops.indexing import Cell


@dataclass(frozen=True)
class Targets:
    """By default, the cotangents of all leaves and of the nodes with `retain_grad`."""

    for_user: bool = False  # conjugate the cotangents, and run the hooks
    inputs: Collection[Node] | None = None  # or else the gradients of just these nodes
    needed: Collection[Node] = ()  # `inputs`, and the nodes between them and the results
    sparse: bool = False  # a table that has had only sparse lookups gets a `RowGradient`

    def visit(self, node: Node, g: Value, gradients: dict[Node, Value]) -> Value:
        """Run the hooks of `node` and keep its gradient if wanted. Returns `g`, or None to stop."""
        gradient = g = g.value if type(g) is Cell else g
        if self.for_user:
            is_complex = dtype_of(node).kind == "c"
            gradient = conjugate(g) if is_complex else unborrowed(g)  # it may be the seed
            for hook in list(node.watch.hooks.values()) if node.watch else ():
                gradient = hook(gradient)
                g = conjugate(gradient) if is_complex else gradient
        if self.inputs is not None:
            if node in self.inputs:
                gradients[node] = gradient
            is_end = node in self.inputs and not any(x in self.needed for x in node.parents or ())
            return None if node.op is None or is_end else g
        if node.op is None or (node.watch and node.watch.receiver):
            gradients[node] = gradient
        return None if node.op is None else g


def leading_to(inputs: Collection[Node], results: Iterable[Node]) -> set[Node]:
    """The inputs that the results depend on, and the nodes between them and the results.

    A node that `backward()` has freed has lost its parents, so it counts as being on the way.
    """
    oldest = max(node.order for node in inputs)
    reached, waiting = set[Node](), list(results)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in reached and node.order <= oldest:
            reached.add(node)
            waiting += node.parents or ()
    needed = set[Node]()
    for node in sorted(reached, key=lambda node: -node.order):  # parents first
        is_freed = node.op is not None and node.parents is None
        if node in inputs or is_freed or not needed.isdisjoint(node.parents or ()):
            needed.add(node)
    return needed
