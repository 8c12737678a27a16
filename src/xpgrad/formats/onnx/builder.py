"""An ONNX graph under construction, and the table of translations that add to it."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from xpgrad.core.boxes import is_number
from xpgrad.core.devices import host
from xpgrad.core.dtypes import DType, float64, ignore_fp_errors, int64
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.symbols import SYMBOLS, Scope, Symbol, symbols_in
from xpgrad.ops.creation import to_device

# Maps an op's name to a function of the builder and the instruction's arguments and parameters. The
# function adds ONNX nodes, and returns the name of the result.
TRANSLATIONS: dict[str, Callable[..., str]] = {}
# For an op with a formula: when its translation applies. Otherwise the formula is exported.
CONDITIONS: dict[str, Callable[..., bool]] = {}
PAGE = 4096  # bytes. Smaller arrays always stay in the model's file.
# ONNX's operator for each function of numbers, by the function's name. All compute in float64.
FUNCTIONS = {
    "truediv": "Div", "true_divide": "Div", "divide": "Div", "multiply": "Mul", "subtract": "Sub",
    **dict.fromkeys(("float", "index", "prod"), "Identity"),
    **{name: name.title() for name in (
        "add", "sub", "mul", "pow", "neg", "abs", "sqrt", "exp", "log", "sin", "floor", "ceil",
        "round", "min", "max",
    )},
}  # fmt: skip
VarOrNumber = Any  # an operand of an instruction: a `Var`, a Python number or a symbol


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


class ExternalData(NamedTuple):
    """A file beside the model, for weights that do not fit in the model's 2 GiB."""

    file: BinaryIO
    location: str

    def tensor(self, array: np.ndarray, name: str) -> Any:
        self.file.write(bytes(-self.file.tell() % PAGE))  # so that a runtime can map the array
        kind = element_type(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=kind)
        tensor.data_location = TensorProto.EXTERNAL
        entries = {"location": self.location, "offset": self.file.tell(), "length": array.nbytes}
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
        self.file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return tensor


class Builder:
    """`b.Add(x, 1)` adds a node of ONNX's operator Add, and returns the name of its result.

    An input may be a name, a graph variable, an array, None for an omitted input, a list of
    lengths, or a number, which takes the dtype of the current instruction's result.
    """

    def __init__(
        self,
        graph: Graph,
        names: dict[Var, str],
        taken: Sequence[str],
        scope: Scope,
        data: ExternalData | None,
    ) -> None:
        self.scope, self.data = scope, data
        self.graph, self.names, self.taken = graph, dict(names), {*names.values(), *taken}
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.stored: dict[Any, str] = {}  # ONNX names of constants and lengths already emitted
        self.instr: Instruction
        self.opset = 20  # a translation may raise it

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        names = list(map(self.input, inputs))
        while not names[-1]:  # ONNX Runtime can crash on a last input that is left out by name
            names.pop()
        if symbols_in(attributes):
            raise NotImplementedError(f"The settings of ONNX's {operator} cannot be free lengths.")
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
        return (
            self.cast(x, self.out.dtype) if is_number(x) or type(x) in SYMBOLS else self.constant(x)
        )

    def array(self, x: Var) -> np.ndarray:
        """The contents of a constant."""
        return np.asarray(to_device(self.graph.constants[x], host()))

    def constant(self, array: np.ndarray, name: str | None = None) -> str:
        """Equal arrays are stored once, unless they have names of their own."""
        key = name or (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest())
        if key not in self.stored:
            self.stored[key] = name or self._fresh("constant")
            is_external = self.data is not None and array.nbytes >= PAGE
            make: Any = self.data.tensor if self.data and is_external else numpy_helper.from_array
            self.initializers.append(make(array, self.stored[key]))
        return self.stored[key]

    def cast(self, x: Any, dtype: DType) -> str:
        """A variable, a number or a symbol in this dtype."""
        if type(x) in SYMBOLS:
            return self.converted(self._symbol(x), _dtype_of(x), dtype)
        if is_number(x):
            with ignore_fp_errors():  # as in an op, 1e10 is infinite in float16
                return self.constant(np.asarray(x, dtype))
        return self.converted(self.input(x), x.dtype, dtype)

    def converted(self, name: str, source: DType, dtype: DType) -> str:
        return name if source == dtype else self.Cast(name, to=element_type(dtype))

    def _lengths(self, lengths: Sequence[Any]) -> str:
        if not symbols_in(lengths):
            return self.constant(np.array(lengths, int64))
        parts = [[n] if type(n) is int else self.Unsqueeze(self._symbol(n), [0]) for n in lengths]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)  # type: ignore[return-value]

    def _symbol(self, x: Symbol) -> str:
        """Emit nodes that compute the symbol from the inputs' shapes, as a scalar."""
        if (key := ("symbol", x.text)) in self.stored:
            return self.stored[key]
        if x.text in self.scope.inputs:
            axes = ((var, i, n) for var in self.graph.inputs for i, n in enumerate(var.shape))
            var, axis = next((var, i) for var, i, n in axes if str(n) == x.text)
            name = self.Squeeze(self.Shape(var, start=axis, end=axis + 1))
        elif x.text in self.scope.definitions:
            name = self.converted(
                self._call(*self.scope.definitions[x.text]), float64, _dtype_of(x)
            )
        else:
            terms = []
            for monomial, coefficient in x.terms.items():
                factors = [self._symbol(self.scope.variables[name]) for name in monomial]
                factors += (
                    [self.cast(coefficient, int64)] if coefficient != 1 or not factors else []
                )
                terms.append(reduce(self.Mul, factors))
            name = reduce(self.Add, terms)
        return self.stored.setdefault(key, name)

    def _call(self, function: Callable[..., Any], operands: Sequence[Any]) -> str:
        """A function of numbers, in float64, which holds any length exactly."""
        name, args = function.__name__, [self.cast(_as_python(x), float64) for x in operands]
        if name in ("floordiv", "mod"):
            quotient = self.Floor(self.Div(*args))
            return (
                quotient if name == "floordiv" else self.Sub(args[0], self.Mul(quotient, args[1]))
            )
        if name in ("int", "trunc"):  # the caller's cast to int64 truncates
            return args[0]
        if name not in FUNCTIONS or len(args) > 1 + (name not in ("log", "round")):
            raise NotImplementedError(f"{name} of a free length has no ONNX translation.")
        return self.node(FUNCTIONS[name], *args)

    def reshape(self, x: Any, shape: Sequence[Any]) -> str:
        if len(symbols_in(shape)) == 1 and 0 not in shape:
            return self.Reshape(x, [n if type(n) is int else -1 for n in shape])
        return self.Reshape(x, shape, allowzero=1)


def _dtype_of(x: Symbol) -> DType:
    return int64 if isinstance(x.value, int | np.integer) else float64


def _as_python(x: Any) -> Any:
    return x.item() if type(x) not in SYMBOLS and isinstance(x, np.generic) else x
