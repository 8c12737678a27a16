"""The graph IR of `compile` and `checkpoint`: instructions in order, in single-assignment form."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xpgrad.core.adapters import Device, ExtraKernel, device_of
from xpgrad.core.boxes import Box, Shape, Trace, Value
from xpgrad.core.dtypes import DType, dtype_of
from xpgrad.core.op import Op
from xpgrad.core.symbols import evaluated, names_in, symbols_in
from xpgrad.core.trees import Tree, tree_leaves, tree_map


@dataclass(eq=False, slots=True)
class Var:
    """A variable: it stands for an array with this shape, dtype and device."""

    shape: Shape
    dtype: DType
    device: Device

    @classmethod
    def like(cls, array: Value) -> Var:
        return cls(tuple(array.shape), dtype_of(array), device_of(array))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class VarBox(Box):
    """A value together with the variable that names it in a graph that is being recorded."""

    __slots__ = ("var",)

    def __init__(self, value: Value, trace: Trace) -> None:
        self.value, self.trace, self.var = value, trace, Var.like(value)


class ScalarInput(Var):
    """An input that is a Python number, such as a learning rate. Ops receive a plain number.

    Its dtype is float64, or uint64 for the seed and the offset of the random stream.
    """

    __slots__ = ()


@dataclass(eq=False, slots=True)
class Instruction:
    """`out = op(*args, **params)`.

    An argument is a variable, a Python number or None. `out` is one variable, or a tree of them.
    `op` may also be the key of an adapter's kernel, such as `affine.backward`.
    """

    op: Op | ExtraKernel
    args: tuple[Any, ...]
    params: dict[str, Any]
    out: Tree
    origin: str = ""  # the file and line of the user's code

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def reads(self) -> list[Var]:
        return [arg for arg in self.args if isinstance(arg, Var)]

    @property
    def results(self) -> list[Var]:
        return [self.out] if isinstance(self.out, Var) else tree_leaves(self.out)

    def at(self, numbers: Mapping[str, Any]) -> Instruction:
        """The instruction with its arguments and parameters evaluated for these symbols' values."""
        args, params = evaluated((self.args, self.params), numbers)
        return Instruction(self.op, args, params, self.out, self.origin)

    @property
    def has_symbols(self) -> bool:
        """Whether an argument or a parameter holds a symbol. The variables' shapes do not count."""
        return bool(symbols_in((self.args, self.params)))

    def run(self, values: dict[Var, Value]) -> None:
        """Read the arguments from `values`, and store the results there."""
        op = self.op
        function = self.reads[0].device.adapter.kernels[op] if isinstance(op, ExtraKernel) else op
        args = [values[arg] if isinstance(arg, Var) else arg for arg in self.args]
        if isinstance(self.out, Var):
            values[self.out] = function(*args, **self.params)
        else:
            tree_map(values.__setitem__, self.out, function(*args, **self.params))


@dataclass(eq=False)
class Graph:
    """A pure function of its inputs. `outputs` is a tree of variables."""

    inputs: list[Var] = field(default_factory=list)
    constants: dict[Var, Value] = field(default_factory=dict)
    steps: list[Instruction] = field(default_factory=list)
    outputs: Any = None
    # The names in the graph's symbols. A call passes their values after the inputs.
    symbols: Sequence[str] = ()
    least: Mapping[str, int] = field(default_factory=dict)  # lower bounds for some of those

    def with_symbols(self) -> Graph:
        """The graph, with `symbols` listing the names that it uses."""
        settings = [(step.args, step.params) for step in self.steps]
        names = names_in([settings, [x.shape for x in self.variables()]])
        return replace(self, symbols=sorted(names))

    def at(self, numbers: Mapping[str, Any]) -> Graph:
        """The graph with all symbols evaluated, given a value for each name."""
        new = {x: replace(x, shape=evaluated(x.shape, numbers)) for x in self.variables()}
        steps = [step.at(numbers) for step in self.steps]
        for step in steps:
            step.args = tuple([new[x] if isinstance(x, Var) else x for x in step.args])
            step.out = tree_map(new.__getitem__, step.out)
        constants = {new[x]: value for x, value in self.constants.items()}
        outputs = tree_map(new.__getitem__, self.outputs)
        return Graph([new[x] for x in self.inputs], constants, steps, outputs)

    def variables(self) -> list[Var]:
        return [*self.inputs, *self.constants, *(x for step in self.steps for x in step.results)]

    def check(self, inputs: Sequence[Value]) -> None:
        """Raise unless these values have the shapes and dtypes of the inputs."""
        expected, count = self.inputs, len(self.inputs)
        if self.symbols:
            inputs, numbers = inputs[:count], dict(zip(self.symbols, inputs[count:], strict=True))
            expected = [replace(x, shape=evaluated(x.shape, numbers)) for x in expected]
        if len(inputs) != count or not all(map(_fits, inputs, expected)):
            given = ("number" if type(x) in (int, float) else repr(Var.like(x)) for x in inputs)
            wanted = ("number" if isinstance(x, ScalarInput) else repr(x) for x in self.inputs)
            raise ValueError(f"The graph takes [{', '.join(wanted)}], not [{', '.join(given)}].")

    def run(self, *inputs: Value) -> Any:
        """Interpret the graph on these inputs. Each intermediate is freed after its last use."""
        return self.runner()(*inputs)

    def runner(self) -> Callable[..., Any]:
        """A function like `run`, which works out only once when to free each variable."""
        dying: dict[Instruction, list[Var]] = {step: [] for step in self.steps}
        kept = set(tree_leaves(self.outputs))
        for x, last in {x: s for s in self.steps for x in (*s.results, *s.reads)}.items():
            if x not in kept:
                dying[last].append(x)
        symbolic = {step for step in self.steps if self.symbols and step.has_symbols}

        def run(*inputs: Value) -> Any:
            self.check(inputs)
            values = self.constants | dict(zip(self.inputs, inputs, strict=False))
            numbers = dict(zip(self.symbols, inputs[len(self.inputs) :], strict=True))
            for step, variables in dying.items():
                (step.at(numbers) if step in symbolic else step).run(values)
                for x in variables:
                    del values[x]
            return tree_map(values.__getitem__, self.outputs)

        return run

    def __str__(self) -> str:
        names = {x: f"x{i}" for i, x in enumerate(self.inputs)}
        names |= {x: f"c{i}" for i, x in enumerate(self.constants)}
        lines = [
            f"{names[x]}: {x} = {'constant' if x in self.constants else 'input'}" for x in names
        ]

        def listed(items: Any, spell: Callable[[Var], str] = names.__getitem__) -> list[str]:
            return [spell(x) if isinstance(x, Var) else repr(x) for x in items]

        first = len(names)
        for step in self.steps:
            for x in step.results:
                names[x] = f"v{len(names) - first}"
            results = ", ".join(listed(step.results, lambda x: f"{names[x]}: {x}"))
            args = listed(step.args) + [f"{key}={value}" for key, value in step.params.items()]
            lines.append(f"{results} = {step.name}({', '.join(args)})")
        return "\n".join([*lines, f"return {', '.join(listed(tree_leaves(self.outputs)))}"])


def _fits(value: Value, var: Var) -> bool:
    if isinstance(var, ScalarInput) or type(value) in (int, float):
        return isinstance(var, ScalarInput) and type(value) in (int, float)
    return tuple(value.shape) == var.shape and dtype_of(value) == var.dtype
