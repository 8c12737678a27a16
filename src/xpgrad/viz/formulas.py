"""Each op's rule as a formula, in NumPy's notation. `g` is the gradient of its result, `out`.

A pointwise op's formulas are printed by running its own rule on symbols. The others are written
in `rule_formulas.py`, and the tests evaluate them against the rules.
"""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from xpgrad.autodiff.reverse import Node
from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.boxes import Box, Trace, Value, is_number
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.op import Op
from xpgrad.ops.composite import Composite
from xpgrad.ops.indexing import read
from xpgrad.ops.pointwise import Pointwise
from xpgrad.ops.view_steps import Permute, Reshape
from xpgrad.viz.observers import name_of
from xpgrad.viz.recording import parents_of, record_of
from xpgrad.viz.rule_formulas import written

COMPARISON, SUM, PRODUCT, SIGN, POWER, ATOM = range(6)  # how tightly an expression binds
INFIX = {
    "add": ("+", SUM), "subtract": ("-", SUM), "multiply": ("*", PRODUCT),
    "chain": ("*", PRODUCT), "divide": ("/", PRODUCT), "pow": ("**", POWER),
    "equal": ("==", COMPARISON), "not_equal": ("!=", COMPARISON), "less": ("<", COMPARISON),
    "less_equal": ("<=", COMPARISON), "greater": (">", COMPARISON),
    "greater_equal": (">=", COMPARISON),
}  # fmt: skip
UNSEEN = ("convert", "stop_gradient", "broadcast")
KNOWN_NUMBERS = {
    1 / math.log(2): "(1 / log(2))",
    1 / math.log(10): "(1 / log(10))",
    -2 / math.sqrt(math.pi): "(-2 / sqrt(pi))",
}
LONGEST = 200


class Formulas(NamedTuple):
    """`gradients` has a formula for each argument, or None where it is a constant."""

    names: list[str]
    forward: str
    gradients: list[str | None]
    where: list[str]


def op_title(op: Any, params: Mapping[str, Any], arguments: int) -> str:
    """The label of an op. `read` implements every view, so it is labelled "slice", and so on."""
    if op is not read:
        return op.name if isinstance(op, ExtraKernel) else name_of(op)
    if arguments > 1:
        return "index"
    words = {Reshape: "reshape", Permute: "transpose"}
    kinds = {words.get(type(step), "slice") for step in params["path"]}
    return kinds.pop() if len(kinds) == 1 else "copy" if params.get("copy") else "view"


class FormulaBox(Box):
    """A symbolic array: it carries the text of the expression that computed it."""

    __slots__ = ("binding", "text")

    def __init__(self, value: Value, trace: Trace, text: str, binding: int = ATOM) -> None:
        self.value, self.trace, self.text, self.binding = value, trace, text, binding


class Printer(Trace):
    name = "xg.viz"

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        if op.formula is not None:
            return op.formula(*args, **params)
        value = op(*(x.value if self.owns(x) else x for x in args), **params)
        return FormulaBox(value, self, *_expression(op.name, args))


def _operand(x: Value, binding: int = COMPARISON) -> str:
    """The text of an operand, in brackets if it binds less tightly than this."""
    if isinstance(x, FormulaBox):
        text, own = x.text, x.binding
    else:
        number = x if is_number(x) else np.asarray(x).flat[0].item()
        text = KNOWN_NUMBERS.get(number) or f"{number:.7g}"
        own = SUM if isinstance(number, complex) else SIGN if text[0] == "-" else ATOM
    return f"({text})" if own < binding else text


def _expression(name: str, args: tuple[Value, ...]) -> tuple[str, int]:
    a, b = args[0], args[-1]
    if name in UNSEEN:
        return a.text, a.binding
    if name in ("multiply", "chain") and is_number(b):
        if b == -1:
            return f"-{_operand(a, POWER)}", SIGN
        a, b = b, a
    if name in ("multiply", "chain") and (text := _operand(b, PRODUCT)).startswith("1 / "):
        return f"{_operand(a, PRODUCT)} {text[2:]}", PRODUCT
    if name in INFIX:
        sign, binding = INFIX[name]
        left = binding + (binding in (POWER, COMPARISON))
        right = binding + (sign not in ("+", "*"))
        return f"{_operand(a, left)} {sign} {_operand(b, right)}", binding
    if name == "negative":
        return f"-{_operand(a, POWER)}", SIGN
    if name == "square":
        return f"{_operand(a, ATOM)} ** 2", POWER
    if name == "reciprocal":
        return f"1 / {_operand(a, SIGN)}", PRODUCT
    return f"{name}({', '.join(map(_operand, args))})", ATOM


def _derived(node: Node, args: list[Any]) -> Formulas:
    printer, op, parents = Printer(), node.op, parents_of(node)
    names = list("abcdef"[: len(args)])

    def symbol(name: str, like: Any) -> FormulaBox:
        return FormulaBox(np.full((), 0.5).astype(like.dtype), printer, name)

    kept = record_of(node)
    assert kept is not None
    values = [x if is_number(x) else symbol(name, x) for name, x in zip(names, args, strict=True)]
    g, out = symbol("g", kept.out), symbol("out", kept.out)
    with ignore_fp_errors():
        cotangents = op.vjp(g, [*values, out], parents, **node.params)
    forward = _expression(op.name, tuple(values))[0]
    return Formulas(names, forward, [x and x.text for x in cotangents], [])


def _generic(node: Node, names: list[str]) -> Formulas:
    """The general vector-Jacobian product, for a rule that has no short formula."""
    title = op_title(node.op, node.params, len(names))
    forward = f"{title}({', '.join(names) if len(names) < 9 else '...'})"
    gradients: list[str | None] = [f"(∂out/∂{name})ᵀ g" for name in names]
    meaning = node.op.__doc__ if isinstance(node.op, Composite) else None
    return Formulas(names, forward, gradients, [meaning.splitlines()[0]] if meaning else [])


def _argument_names(op: Op, count: int) -> list[str]:
    if op.formula is not None:
        parameters = inspect.signature(op.formula).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(names) == count:
            return names
    return list("abcdef"[:count]) if count <= 6 else [f"a{i}" for i in range(count)]


def formulas(node: Node) -> Formulas:
    kept, parents = record_of(node), parents_of(node)
    found = _generic(node, _argument_names(node.op, len(parents)))
    args = kept.values if kept else []
    rule = written(node, args) if kept else None
    if rule is not None:
        gradients = [*rule.gradients, *[None] * len(parents)][: len(parents)]
        names = rule.names.split() or found.names
        found = Formulas(names, rule.forward or found.forward, gradients, list(rule.where))
    elif kept and isinstance(node.op, Pointwise):
        derived = _derived(node, args)
        if all(len(text or "") <= LONGEST for text in derived.gradients):
            found = derived
    pairs = zip(found.gradients, parents, strict=True)
    return found._replace(gradients=[parent and text for text, parent in pairs])
