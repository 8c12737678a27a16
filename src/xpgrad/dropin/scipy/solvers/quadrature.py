"""Integrate the derivatives of a smooth function over a fixed range, to the user's tolerances.

The nodes that suffice for a value need not suffice for its derivative: 1 + a cos(40 t) is constant
at a = 0. So SciPy's adaptive routines run again, on the derivatives.
"""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from xpgrad.autodiff.backward import apply_rule, pull_back
from xpgrad.autodiff.batching import BatchBox, BatchTrace
from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox
from xpgrad.core.boxes import Box, Value
from xpgrad.core.dtypes import dtype_of, ignore_fp_errors
from xpgrad.dropin.scipy.registry import original
from xpgrad.dropin.scipy.solvers.calls import SolverCall, tensor_of, undefined
from xpgrad.dropin.scipy.solvers.watching import Tangents
from xpgrad.ops.indexing import Cell
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tensor import Tensor, wrap

RealFunction = Callable[[float], Tensor]

# Names one array inside nested boxes, by the traces on the way to it. A gradient's step also has
# the parameter's node, and 1 for the real part or 1j for the imaginary part.
PartialKey = tuple[tuple[Any, ...], ...]


class Quadrature(Protocol):
    def __call__(self, f: RealFunction, low: float, high: float) -> Tensor | None:
        """A tensor with the integral's derivatives, or None if they did not converge."""

    def by_leaves(self) -> "Quadrature":
        """The same method, for derivatives by parameters that diverge unless they are added up."""


class Quadpack:
    """For `quad`: integrate each partial derivative alone, which keeps QUADPACK's extrapolation at
    singularities and its weights. All partial derivatives share the calls of the integrand."""

    def __init__(self, call: SolverCall) -> None:
        self.epsabs, self.epsrel = float(call["epsabs"]), max(float(call["epsrel"]), 1e-13)
        self.options: dict[str, Any] = {"limit": max(call["limit"], 200)}
        self.start: float = Node(np.zeros(())).order  # older nodes are the integrand's parameters

    def by_leaves(self) -> "Quadpack":
        other = copy.copy(self)
        other.start = math.inf
        return other

    def __call__(self, f: RealFunction, low: float, high: float) -> Tensor | None:
        partials: dict[float, dict[PartialKey, np.ndarray]] = {}
        shapes: dict[PartialKey, tuple[int, ...]] = {}  # another branch may add more parameters

        def at(t: float) -> dict[PartialKey, np.ndarray]:
            if t not in partials:
                value = f(t).reshape(())
                parts = {1: value.real, 1j: value.imag} if value.dtype.kind == "c" else {1: value}
                partials[t] = {
                    ((unit,), *path): array
                    for unit, part in parts.items()
                    for path, array in self._partials(part._share())
                    if path
                }
                shapes.update({path: array.shape for path, array in partials[t].items()})
            return partials[t]

        def real_part(t: float) -> float:
            at(t)
            return float(f(t)._constant().real.sum())

        self._integrate(real_part, low, high)  # this finds which partial derivatives there are
        total, done = tensor_of(0.0), 0
        while done < len(shapes):
            path, shape = list(shapes.items())[done]
            integrals: Any = [
                self._integrate(lambda t, p=path, i=i: at(t)[p][i] if p in at(t) else 0, low, high)
                for i in np.ndindex(shape)
            ]
            if None in integrals:
                return None
            total = total + path[0][0] * _boxed(path[1:], np.reshape(integrals, shape))
            done += 1
        return total

    def _integrate(self, f: Any, low: float, high: float) -> float | None:
        quad, epsabs = original("integrate", "quad"), self.epsabs
        if "weight" not in self.options:  # a small first estimate may be the tail of a large peak
            epsabs = min(epsabs, quad(f, low, high, full_output=1, limit=1)[1] / 1000)
        value, error, _, *failure = quad(f, low, high, (), 1, epsabs, self.epsrel, **self.options)
        is_close = error <= max(self.epsabs, 1e-6 * abs(value), 1e-13)
        diverges = failure and "probably divergent" in failure[0] and error > 1e-13
        return None if diverges or (failure and not is_close) or not np.isfinite(value) else value

    def _partials(self, value: Value) -> Iterator[tuple[PartialKey, np.ndarray]]:
        """The value and each of its derivatives, as plain arrays."""
        if not isinstance(value, Box):
            yield (), np.asarray(value)
            return
        if isinstance(value, BatchBox):
            parts: list[tuple[Any, Value]] = [((value.trace,), value.value)]
        elif isinstance(value, ForwardBox):
            parts = [((), value.value), ((value.trace,), value.tangent)]
        else:
            gradients = self._gradients(value) if isinstance(value, ReverseBox) else ()
            parts = [((), value.value), *gradients]
        for step, part in parts:
            for path, array in self._partials(part):
                yield ((step, *path) if step else path), array

    def _gradients(self, box: ReverseBox) -> Iterator[tuple[Any, Value]]:
        """The Jacobian of the box by each parameter, from a backward pass that stops at them."""
        found: dict[Node, Value] = {}

        def stop_at_parameters(node: Node, g: Value, saved: Any, parents: Any) -> Any:
            if node.order < self.start:
                return apply_rule(node, g, saved, parents)
            found[node] = g.value if type(g) is Cell else g
            return ()

        size, seed = math.prod(box.shape), np.ones(box.shape, box.dtype)
        batch = BatchTrace(size)
        if size > 1:
            seed = BatchBox(np.eye(size, dtype=box.dtype).reshape(size, *box.shape), batch)  # type: ignore[assignment]
        with ignore_fp_errors():
            leaves = pull_back([(box.node, seed)], retain=True, rule=stop_at_parameters)
        for node, g in (found | {node: g for node, g in leaves.items() if node.op is None}).items():
            rows = wrap(g.value) if batch.owns(g) else stack([wrap(g)] * size)
            rows = rows.reshape(*box.shape, *node.shape) if box.shape else rows[0]
            yield (box.trace, node, 1), rows.real._share()
            if rows.dtype.kind == "c":
                yield (box.trace, node, 1j), rows.imag._share()


def _boxed(path: PartialKey, array: np.ndarray) -> Tensor:
    """Zeros that have `array` as the derivative that `path` names."""
    if not path:
        return tensor_of(array)
    (trace, *parameter), inner = path[0], _boxed(path[1:], array)
    if isinstance(trace, BatchTrace):
        return wrap(BatchBox(inner._share(), trace))
    if not parameter:
        return wrap(ForwardBox(np.zeros(inner.shape), trace, inner._share()))
    node, unit = parameter
    change = wrap(ReverseBox(np.zeros(node.shape, dtype_of(node)), trace, node))
    if trace is TAPE:
        reason = "A second derivative of quad needs xg.grad or xg.hessian, and not backward()."
        inner = undefined(inner, change, reason)
    return (inner * (unit * change).real).sum(tuple(range(-len(node.shape), 0)))


class Gauss:
    """For `quad_vec`, whose Jacobian may be large: subdivide for a directional derivative, and then
    add up the traced integrand by Gauss's rule, to the same degree as SciPy's."""

    def __init__(self, call: SolverCall, tangents: Tangents) -> None:
        self.tangents = tangents
        self.options = {name: call[name] for name in ("epsabs", "epsrel", "norm", "limit")}

    def by_leaves(self) -> "Gauss":
        return self

    def __call__(self, f: RealFunction, low: float, high: float) -> Tensor | None:
        if np.isinf(low) and np.isinf(high):
            halves = self(f, low, 0.0), self(f, 0.0, high)
            return None if any(x is None for x in halves) else sum(halves)  # type: ignore[arg-type,return-value]
        if np.isinf(low) or np.isinf(high):
            end, sign = (low, 1) if np.isinf(high) else (high, -1)
            return self(lambda u: f(end + sign * (1 - u) / u) / u / u, 0.0, 1.0)

        def derivative(t: float) -> np.ndarray:
            rows = self.tangents.derivatives(f(t))[1:]
            return np.tensordot(2 + np.sin(np.arange(len(rows))), rows, 1)

        quad_vec = original("integrate", "quad_vec")
        info = quad_vec(derivative, low, high, full_output=True, **self.options)[2]
        if info.status not in (0, 2):  # 2 means that rounding errors have stopped it
            return None
        nodes, weights = np.polynomial.legendre.leggauss(16)
        terms = [
            f(float(a + (b - a) * (1 + node) / 2)) * float(weight * (b - a) / 2)
            for a, b in info.intervals
            for node, weight in zip(nodes, weights, strict=True)
        ]
        return stack(terms).sum(0)
