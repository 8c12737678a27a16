"""Which gradients a backward pass returns, and which part of the graph it needs for them."""

from dataclasses import dataclass

from xpgrad.autodiff.reverse import Node
from xpgrad.core.boxes import Value
from xpgrad.ops.elementary import conjugate
from xpgrad.ops.indexing import Cell


@dataclass(frozen=True)
class Targets:
    """By default, the cotangents of all leaves and of the nodes with `retain_grad`."""

    for_user: bool = False  # conjugate the cotangents, and run the hooks

    def visit(self, node: Node, g: Value, gradients: dict[Node, Value]) -> Value:
        """Handle a leaf or a watched node. Returns the cotangent to pass on, or None to stop."""
        gradient = g = g.value if type(g) is Cell else g
        if self.for_user:
            gradient = conjugate(g)
            for hook in list(node.watch.hooks.values()) if node.watch else ():
                gradient = hook(gradient)
                g = conjugate(gradient)
        if node.op is None or (node.watch and node.watch.receiver):
            gradients[node] = gradient
        return None if node.op is None else g
