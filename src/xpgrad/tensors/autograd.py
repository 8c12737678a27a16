"""`xg.autograd.grad`: gradients from the tape, returned instead of added to `.grad`."""

from collections.abc import Sequence
from functools import partial

from xpgrad.autodiff.backward import NOT_ARRAYS, apply_rule, backward
from xpgrad.autodiff.modes import NOTHING_PAUSED, TAPE_PAUSED, run_paused
from xpgrad.autodiff.reverse import TAPE, Node, Parents, ReverseBox
from xpgrad.autodiff.targets import Targets, leading_to
from xpgrad.core.boxes import ArrayLike, Value
from xpgrad.core.errors import GradientError
from xpgrad.core.op import OPS, Op
from xpgrad.ops.creation import full_like
from xpgrad.tensors.sparse import wrap_gradient
from xpgrad.tensors.tape import required_node, seed_for
from xpgrad.tensors.tensor import Tensor

CALL = "autograd.grad()"


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: ArrayLike = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of the outputs' sum by each input, as in PyTorch. No `.grad` changes.

    `grad_outputs` weights the outputs, and is needed for those that are not one real number. An
    input that they do not use is an error. It gets None with `allow_unused`, and zeros with
    `materialize_grads`.

    >>> import xpgrad as xg
    >>> x = xg.tensor([1.0, 2.0], requires_grad=True)
    >>> (first,) = grad((x**3).sum(), x, create_graph=True)
    >>> grad(first.sum(), x)
    (Tensor([ 6., 12.]),)
    """
    if materialize_grads and allow_unused is False:
        raise ValueError("materialize_grads=True needs allow_unused to be True or None.")
    results, tensors = _tensors(outputs, "outputs"), _tensors(inputs, "inputs")
    pairs = zip(results, _weights(grad_outputs, len(results)), strict=True)
    seeds = [seed_for(y, g, create_graph, CALL, "grad_outputs=") for y, g in pairs]
    nodes = [required_node(x, CALL) for x in tensors]
    needed = leading_to(set(nodes), [node for node, _ in seeds])
    is_freed = any(node.op and node.parents is None for node in needed)  # the pass reports that
    if not (allow_unused or materialize_grads or is_freed or needed.issuperset(nodes)):
        raise GradientError(
            f"The outputs do not depend on input {[x in needed for x in nodes].index(False)}. Pass "
            "the very tensor that they were computed from, not a new slice or copy of it, or pass "
            "allow_unused=True to get None."
        )
    for node in nodes:
        node.watched()  # makes the pass report this node, even if it is a view
    retain = create_graph if retain_graph is None else retain_graph
    run = partial(
        backward,
        [seed for seed in seeds if seed[0] in needed],
        retain=True,  # `_pruned_rule` frees the saved values
        create_graph=create_graph,
        targets=Targets(for_user=True, inputs=set(nodes), needed=needed, sparse=not create_graph),
        rule=partial(_pruned_rule, needed, retain),
    )
    found = run_paused(NOTHING_PAUSED if create_graph else TAPE_PAUSED, run)

    def gradient(x: Tensor, node: Node) -> Tensor | None:
        if node not in needed and not materialize_grads:
            return None
        value = found[node] if node in found else full_like(x._borrow(), 0)
        return wrap_gradient(_depending_on(node, value) if create_graph else value)

    return tuple(map(gradient, tensors, nodes))


def _tensors(given: Tensor | Sequence[Tensor], name: str) -> list[Tensor]:
    if callable(given):
        raise TypeError(f"{CALL} takes tensors. For the gradient of a function, use xg.grad.")
    tensors = [given] if hasattr(given, "shape") else list(given)
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(f"The {name} of {CALL} must be a tensor, or a sequence of some tensors.")
    return tensors  # type: ignore[return-value]


def _weights(given: ArrayLike, count: int) -> Sequence[ArrayLike]:
    if given is None:
        return [None] * count
    weights = given if isinstance(given, list | tuple) else [given]
    if len(weights) != count:
        raise ValueError(f"There are {count} outputs, but {len(weights)} grad_outputs.")
    return weights


def _pruned_rule(
    needed: set[Node], retain: bool, node: Node, g: Value, saved: list[Value], parents: Parents
) -> list[Value]:
    """A backward step that computes only the cotangents which lead to an input.

    A freed node keeps its parents, so that a later call can tell that it does not need the node.
    """
    wanted = [parent if parent in needed else None for parent in parents]
    is_ours = OPS.get(node.op.name) is node.op  # a compiled function's rule needs all its parents
    cotangents = apply_rule(node, g, saved, wanted if is_ours else parents)
    if not retain:
        node.is_spent = is_ours and NOT_ARRAYS.issuperset(map(type, saved))
        node.saved = saved if node.is_spent else None
    return [x if parent else None for x, parent in zip(cotangents, wanted, strict=False)]


class _DependsOn(Op):
    """The identity on its first parent, with a derivative of zero by its second."""

    def __init__(self) -> None:
        self.name = "autograd.grad"

    def vjp(self, g: Value, saved: list[Value], parents: Sequence[object], /) -> list[Value]:
        return [g, None]


def _depending_on(source: Node, gradient: Value) -> Value:
    """Make `gradient` depend on `source`, so that even a constant one can be differentiated."""
    own, value = (gradient.node, gradient.value) if TAPE.owns(gradient) else (None, gradient)
    node = Node(value)
    node.op, node.parents, node.saved, node.params = _DEPENDS_ON, [own, source], [], {}
    return ReverseBox(value, TAPE, node)


_DEPENDS_ON = _DependsOn()
