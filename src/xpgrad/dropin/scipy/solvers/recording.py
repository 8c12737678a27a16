"""Record an ODE's right-hand side as a graph, which replays faster than lifted code runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import Trace, Value, is_number
from xpgrad.core.errors import CaptureError
from xpgrad.core.graph import Graph, Instruction, VarBox
from xpgrad.core.op import Op
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.trees import tree_map
from xpgrad.dropin.scipy.registry import Function
from xpgrad.dropin.scipy.solvers.calls import tensor_of
from xpgrad.ops.indexing import write
from xpgrad.ops.pointwise import stop_gradient
from xpgrad.tensors.tensor import Tensor, wrap, wrap_mutable
from xpgrad.transforms.common import TransformCall


class _Recorder(Trace):
    """Lists the ops that depend on t or y. Their other operands, traced or not, are constants."""

    name = "an ODE solver"

    def __init__(self) -> None:
        super().__init__()
        self.graph, self.known = Graph(), dict[Any, Value]()

    def operand(self, value: Value) -> Any:
        if value is None or is_number(value):
            return value
        if not self.owns(value):
            value = VarBox(value, self)
            self.graph.constants[value.var] = value.value
        return value.var

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        values = [arg.value if self.owns(arg) else arg for arg in args]
        if self.finished:
            return op(*values, **params)
        if op.formula is not None:
            return op.formula(*args, **params)
        if op.is_users or not (op.differentiable or op is stop_gradient):
            raise sticky(CaptureError(f"The ops after {op.name} may differ from call to call."))
        params = params | {"reuse": False} if op is write else params
        operands = tuple(map(self.operand, args))
        key = op, *operands, repr((params, operands))
        if key not in self.known:  # y[0] is often read many times
            out = self.known[key] = tree_map(lambda y: VarBox(y, self), op(*values, **params))
            self.graph.steps.append(
                Instruction(op, operands, params, tree_map(lambda y: y.var, out))
            )
        return self.known[key]


def record(f: Function, t: float, y: np.ndarray) -> Callable[[Any, Tensor], Tensor] | None:
    """f(t, y) as a replay of its ops, or None if it compares or reads the numbers of t or y."""
    trace = _Recorder()
    boxes = VarBox(np.array(t), trace), VarBox(y, trace)
    time, state = wrap(boxes[0]), wrap_mutable(boxes[1])
    time._is_weak_scalar = True
    try:
        out, _ = TransformCall(y).run(trace, lambda: tensor_of(f(time, state)), (), {}, False)
    except Exception:  # if f itself is at fault, an ordinary call will say so
        return None
    trace.graph.inputs, trace.graph.outputs = [box.var for box in boxes], trace.operand(out)
    run = trace.graph.runner()
    return lambda t, y: wrap(run(t._share() if isinstance(t, Tensor) else np.array(t), y._share()))
