"""An ONNX graph under construction, and the table of translations that add to it."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from xpgrad.core.boxes import is_number
from xpgrad.core.devices import host
from xpgrad.core.dtypes import DType, ignore_fp_errors, int64
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.formats.onnx.dims import BATCH, Length, varies
from xpgrad.ops.creation import to_device

# Maps an op's name to a function of the builder and the instruction's arguments and parameters. The
# function adds ONNX nodes, and returns the name of the result.
TRANSLATIONS: dict[str, Callable[..., str]] = {}
# For an op with a formula: when its translation applies. Otherwise the formula is exported.
CONDITIONS: dict[str, Callable[..., bool]] = {}
VarOrNumber = Any  # an operand of an instruction: a `Var`, a Python number or a `Length`


def translates(*names: str, when: Callable[..., bool] | None = None) -> Callable[[Any], Any]:
    def register(translation: Callable[..., str]) -> Callable[..., str]:
        for name in names:
            TRANSLATIONS[name] = translation
            if when is not None:
                CONDITIONS[name] = when
        return translation

    return register


def element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


class Builder:
    """`b.Add(x, 1)` adds a node of ONNX's operator Add, and returns the name of its result.

    An input may be a name, a graph variable, an array, None for an omitted input, a list of
    lengths, or a number, which takes the dtype of the current instruction's result.
    """

    def __init__(self, graph: Graph, names: dict[Var, str], taken: Sequence[str]) -> None:
        self.graph, self.names, self.taken = graph, dict(names), {*names.values(), *taken}
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.stored: dict[Any, str] = {}  # ONNX names of constants and lengths already emitted
        self.instr: Instruction

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = list(map(self.input, inputs))
        while not names[-1]:  # ONNX Runtime can crash on a last input that is left out by name
            names.pop()
        results = [self._fresh(operator) for _ in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, results, results[0], **attributes))
        return results[0] if outputs == 1 else results

    def _fresh(self, stem: str) -> str:
        name = f"{stem}_{len(self.taken)}"
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    @property
    def out(self) -> Var:
        return self.instr.out

    def input(self, x: Any) -> str:
        if x is None or isinstance(x, str):
            return x or ""
        if isinstance(x, Var):
            if x in self.graph.constants and x not in self.stored:
                self.stored[x] = self.constant(self.array(x), self.names.get(x))
            return self.stored.get(x) or self.names[x]
        if isinstance(x, list | tuple):
            return self._lengths(x)
        return self.cast(x, self.out.dtype) if _is_scalar(x) else self.constant(x)

    def array(self, x: Var) -> np.ndarray:
        """The contents of a constant."""
        return np.asarray(to_device(self.graph.constants[x], host()))

    def constant(self, array: np.ndarray, name: str | None = None) -> str:
        """Equal arrays are stored once, unless they have names of their own."""
        key = name or (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest())
        if key not in self.stored:
            self.stored[key] = name or self._fresh("constant")
            self.initializers.append(numpy_helper.from_array(array, self.stored[key]))
        return self.stored[key]

    def cast(self, x: Any, dtype: DType) -> str:
        """A variable, a number or a `Length` in this dtype."""
        if isinstance(x, Length):
            return self.converted(self.Squeeze(self._length(x)), int64, dtype)
        if is_number(x):
            with ignore_fp_errors():  # as in an op, 1e10 is infinite in float16
                return self.constant(np.asarray(x, dtype))
        return self.converted(self.input(x), x.dtype, dtype)

    def converted(self, name: str, source: DType, dtype: DType) -> str:
        return name if source == dtype else self.Cast(name, to=element_type(dtype))

    def _lengths(self, lengths: Sequence[Any]) -> str:
        if not varies(lengths):
            return self.constant(np.array(lengths, int64))
        parts = [self._length(n) if isinstance(n, Length) else [n] for n in lengths]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)  # type: ignore[return-value]

    def _length(self, length: Length) -> str:
        """Emit nodes that compute `length` from an input's shape, as a vector of one element."""
        if length not in self.stored:
            if length == BATCH:
                source = next(x for x in self.graph.inputs if BATCH in x.shape)
                axis = source.shape.index(BATCH)
                name = self.Shape(source, start=axis, end=axis + 1)
            else:
                batch, factor = self._length(BATCH), [length.linear]
                rate = (
                    self.Add(self.Mul(batch, [length.square]), factor) if length.square else factor
                )
                name = self.Mul(batch, rate)
                name = self.Add(name, [length.constant]) if length.constant else name
            self.stored[length] = name
        return self.stored[length]

    def reshape(self, x: Any, shape: Sequence[Any]) -> str:
        if sum(map(varies, shape)) == 1 and 0 not in shape:
            return self.Reshape(x, [-1 if varies(n) else n for n in shape])
        return self.Reshape(x, shape, allowzero=1)


def _is_scalar(x: object) -> bool:
    return is_number(x) or isinstance(x, Length)
