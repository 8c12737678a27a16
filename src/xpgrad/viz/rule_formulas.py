"""The text of the backward rules that are not pointwise. `.mT` swaps the last two axes.

`sum`, `mean` and `var` keep the axes that they reduce. A line of `where` is code, or words.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from xpgrad.autodiff.reverse import Node
from xpgrad.core.dtypes import bool_
from xpgrad.ops.view_steps import Permute, Reshape


class RuleText(NamedTuple):
    """The formulas of one op. If `names` or `forward` is empty, the op's own names are used."""

    forward: str
    gradients: Sequence[str | None]
    where: Sequence[str] = ()
    names: str = ""


_NORMALIZED = "(h - mean(h, {over}) - n * mean(h * n, {over})) / s"
_EXTREME = ["g * (a == out) / sum(a == out, {axes})"]
_LEAKY = "where(x > 0, {0}, {{slope}} * {0})"

# Braces are filled in from the op's parameters.
RULES = {
    "mean": RuleText("mean(a, {axes})", ["broadcast_to(g, a.shape) / n"], ["n = a.size / g.size"]),
    "sum": RuleText("sum(a, {axes})", ["broadcast_to(g, a.shape)"]),
    "broadcast": RuleText("broadcast_to(a, {shape})", ["g"]),
    "convert": RuleText("a.astype('{dtype}')", ["g"]),
    "transfer": RuleText("", ["g"], ["The gradient moves back to the device of a."]),
    "cumsum": RuleText("cumsum(a, -1)", ["flip(cumsum(flip(g, -1), -1), -1)"]),
    "cumprod": RuleText(
        "cumprod(a, -1)",
        ["flip(cumsum(flip(g * out, -1), -1), -1) / a"],
        ["The rule never divides, so it also holds where a is 0."],
    ),
    "max": RuleText("max(a, {axes})", _EXTREME),
    "min": RuleText("min(a, {axes})", _EXTREME),
    "prod": RuleText(
        "prod(a, {axes})",
        ["g * out / a"],
        ["The rule multiplies the other elements, so it also holds where a is 0."],
    ),
    "inv": RuleText("inv(a)", ["-out.mT @ g @ out.mT"]),
    "softmax": RuleText("exp(x) / sum(exp(x), -1)", ["out * (g - sum(g * out, -1))"]),
    "log_softmax": RuleText("x - log(sum(exp(x), -1))", ["g - exp(out) * sum(g, -1)"]),
    "class_loss": RuleText(
        "-sum(y * log(p), -1)[:, 0]",
        ["g[:, None] * (p * sum(y, -1) - y)"],
        ["p = softmax(logits)", "y = one_hot(labels)", "An ignored label has a row of zeros in y."],
    ),
    "squared_distance": RuleText("((x - y) ** 2).sum()", ["2 * g * (x - y)", "2 * g * (y - x)"]),
    "logistic_loss": RuleText(
        "-y * log(sigmoid(x)) - (1 - y) * log(sigmoid(-x))", ["g * (sigmoid(x) - y)", "-g * x"]
    ),
    "huber": RuleText("c * (x - c / 2)", ["g * c"], ["c = clip(x, -{delta}, {delta})"]),
    "masked_scale": RuleText("where(keep, {scale} * x, 0)", ["where(keep, {scale} * g, 0)"]),
    "leaky_relu": RuleText(_LEAKY.format("x"), [_LEAKY.format("g")]),
    "hardtanh": RuleText("clip(x, {low}, {high})", ["where(({low} < x) & (x < {high}), g, 0)"]),
    "hardsigmoid": RuleText("clip(x / 6 + 0.5, 0, 1)", ["where(abs(x) < 3, g / 6, 0)"]),
    "hardswish": RuleText(
        "x * s", ["g * (s + where(abs(x) < 3, x / 6, 0))"], ["s = clip(x / 6 + 0.5, 0, 1)"]
    ),
    "elu": RuleText("where(x > 0, x, {alpha} * expm1(x))", ["g * where(x > 0, 1, out + {alpha})"]),
    "softplus": RuleText(
        "where(x > {threshold}, x, log(1 + exp(x)))", ["g * where(x > {threshold}, 1, sigmoid(x))"]
    ),
    "silu": RuleText("x * s", ["g * s * (1 + x * (1 - s))"], ["s = sigmoid(x)"]),
    "mish": RuleText(
        "x * t", ["g * (t + x * (1 - t ** 2) * sigmoid(x))"], ["t = tanh(log(1 + exp(x)))"]
    ),
    "gelu": RuleText(
        "x * p", ["g * (p + x * exp(-x ** 2 / 2) / sqrt(2 * pi))"], ["p = erfc(-x / sqrt(2)) / 2"]
    ),
    "approximate gelu": RuleText(
        "x * s",
        ["g * s * (1 + x * (1 - s) * c * (1 + 3 * 0.044715 * x ** 2))"],
        ["c = sqrt(8 / pi)", "s = sigmoid(c * (x + 0.044715 * x ** 3))"],
    ),
    "convolution": RuleText(
        "correlate(x, weight) + bias",
        ["g, stamped back through each filter", "x correlated with g", "g"],
    ),
    "transposed_convolution": RuleText(
        "", ["g correlated with each filter", "g correlated with x", "g"]
    ),
    "max_pool": RuleText("", ["g, added at the first maximum of each window"]),
    "average_pool": RuleText("", ["g, shared evenly over each window"]),
}


def written(node: Node, args: Sequence[Any]) -> RuleText | None:
    """The rule for this node. An argument that was left out is None."""
    name, params = node.op.name, node.params
    if name in BUILT:
        return BUILT[name](args, **params)
    rule = RULES.get(f"approximate {name}" if params.get("approximate") else name)
    if rule is None:
        return None
    words = {key: f"{x:.7g}" if isinstance(x, float) else x for key, x in params.items()}
    if len(params.get("axes", ())) == 1:
        words["axes"] = params["axes"][0]
    forward = rule.forward.removesuffix(" + bias") if args[-1] is None else rule.forward
    gradients = [text and text.format(**words) for text in rule.gradients]
    return RuleText(forward.format(**words), gradients, [x.format(**words) for x in rule.where])


def _matmul(args: Sequence[Any]) -> RuleText | None:
    gradients = {
        (1, 1): ["g * b", "g * a"],
        (2, 1): ["outer(g, b)", "a.mT @ g"],
        (1, 2): ["b @ g", "outer(a, g)"],
    }.get(ranks := (len(args[0].shape), len(args[1].shape)))
    if gradients is None and 1 in ranks:
        return None
    return RuleText("a @ b", gradients or ["g @ b.mT", "a.mT @ g"])


def _affine(args: Sequence[Any]) -> RuleText:
    forward = "x @ weight.mT" + ("" if args[2] is None else " + bias")
    if len(args[0].shape) == 1:
        return RuleText(forward, ["g @ weight", "outer(g, x)", "g"])
    return RuleText(forward, ["g @ weight", "g.mT @ x", "g"])


def _norm(weight: Any, bias: Any, over: Any, steps: list[str], rule: str, of: str = "") -> RuleText:
    scaled = "" if weight is None else f" * weight{of}"
    forward = f"n{scaled}" + ("" if bias is None else f" + bias{of}")
    where = [step.format(over=over) for step in steps] + [f"h = g{scaled}"]
    return RuleText(forward, [rule.format(over=over), "g * n", "g"], where)


def _standardized(eps: float) -> list[str]:
    return [f"s = sqrt(var(x, {{over}}) + {eps:g})", "n = (x - mean(x, {over})) / s"]


def _layer_norm(args: Sequence[Any], eps: float) -> RuleText:
    return _norm(args[1], args[2], -1, _standardized(eps), _NORMALIZED)


def _rms_norm(args: Sequence[Any], eps: float) -> RuleText:
    steps = [f"s = sqrt(mean(x ** 2, -1) + {eps:g})", "n = x / s"]
    return _norm(args[1], None, -1, steps, "(h - n * mean(h * n, -1)) / s")


def _batch_norm(args: Sequence[Any], eps: float, from_batch: bool) -> RuleText:
    shape = args[0].shape
    of = f"[:{', None' * (len(shape) - 2)}]" if len(shape) > 2 else ""
    over = (0, *range(2, len(shape))) if of else 0
    fixed = [f"s = sqrt(moments[1]{of} + {eps:g})", f"n = (x - moments[0]{of}) / s"]
    steps, rule = (_standardized(eps), _NORMALIZED) if from_batch else (fixed, "h / s")
    found = _norm(args[2], args[3], over, steps, rule, of)
    return found._replace(gradients=[found.gradients[0], None, *found.gradients[1:]])


def _attention(args: Sequence[Any], scale: float, causal: bool) -> RuleText:
    scores, mask = f"{scale:.7g} * q @ k.mT", args[3]
    if mask is not None:
        scores = f"where(mask, {scores}, -inf)" if mask.dtype == bool_ else f"{scores} + mask"
    scores = f"causal({scores})" if causal else scores
    gradients = [f"{scale:.7g} * s @ k", f"{scale:.7g} * s.mT @ q", "p.mT @ g", "s"]
    where = [f"p = softmax({scores})", "s = p * (g @ v.mT - sum(g * out, -1))"]
    return RuleText("p @ v", gradients, where)


def _solve(args: Sequence[Any], lower: bool | None) -> RuleText | None:
    found = RuleText("solve(a, b)", ["-h @ out.mT", "h"], ["h = solve(a.mT, g)"])
    return found if lower is None else None


def _concat(args: Sequence[Any], axis: int, lengths: Sequence[int]) -> RuleText:
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return RuleText("", [f"g[{':, ' * axis}{start}:{stop}]" for start, stop in bounds])


def _stack(args: Sequence[Any], axis: int) -> RuleText:
    return RuleText("", [f"g[{':, ' * axis}{place}]" for place in range(len(args))])


def _view_step(step: Any) -> str:
    if isinstance(step, Reshape):
        return f".reshape({step.after})"
    if isinstance(step, Permute):
        return f".transpose{step.axes}"
    key = [_span(x) if isinstance(x, slice) else str(x) for x in step.key[:-1]]
    return f"[{', '.join(key) or '...'}]"


def _span(span: slice) -> str:
    start, stop = ("" if end is None else end for end in (span.start, span.stop))
    return f"{start}:{stop}" + ("" if span.step in (None, 1) else f":{span.step}")


def _part(path: Sequence[Any], indices: list[str]) -> str:
    return "".join(map(_view_step, path)) + (f"[{', '.join(indices)}]" if indices else "")


def _index_names(count: int) -> list[str]:
    return list("ijkl"[:count]) if count <= 4 else [f"i{n}" for n in range(count)]


def _read(args: Sequence[Any], path: Sequence[Any], copy: bool = False) -> RuleText:
    indices = _index_names(len(args) - 1)
    part, names = _part(path, indices), " ".join(["a", *indices])
    if not indices and all(isinstance(step, Reshape | Permute) for step in path):
        back = _part([step.inverse() for step in reversed(path)], [])
        return RuleText(f"a{part}", [f"g{back}"], names=names)
    return RuleText(f"a{part}", [f"zeros, with g added at {part}"], names=names)


def _write(args: Sequence[Any], path: Sequence[Any], add: bool, reuse: bool) -> RuleText:
    indices = _index_names(len(args) - 2)
    part = _part(path, indices) or "[...]"
    forward = f"a, after a{part} {'+=' if add else '='} b"
    where = (
        ["Of several writes to one place, only the last gets it."] if indices and not add else []
    )
    gradients = ["g" if add else f"g, with zeros at {part}", f"g{part}"]
    return RuleText(forward, gradients, where, " ".join(["a", "b", *indices]))


BUILT: dict[str, Any] = {
    "affine": _affine,
    "attention": _attention,
    "batch_norm": _batch_norm,
    "concat": _concat,
    "layer_norm": _layer_norm,
    "matmul": _matmul,
    "read": _read,
    "rms_norm": _rms_norm,
    "solve": _solve,
    "stack": _stack,
    "write": _write,
}
