"""The losses that are ops of their own, for speed or for a numerically stable derivative."""

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import dtype_of, ignore_fp_errors
from xpgrad.core.op import Op
from xpgrad.ops.activations import class_loss, log_softmax
from xpgrad.ops.composite import FusedOp
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import logaddexp, maximum, square
from xpgrad.ops.indexing import read, reshape
from xpgrad.ops.linear import total
from xpgrad.ops.pointwise import (
    Pointwise,
    add,
    cast,
    chain,
    divide,
    equal,
    multiply,
    negative,
    not_equal,
    subtract,
    where,
)
from xpgrad.ops.reductions import mean
from xpgrad.ops.relu_family import hardtanh


@FusedOp
def squared_distance(x: Value, y: Value) -> Value:
    """sum((x - y)^2), for operands of one shape."""
    return reshape(total(square(subtract(x, y)), axes=tuple(range(x.ndim))), ())


@FusedOp
def huber(x: Value, *, delta: float) -> Value:
    """x^2 / 2 up to |x| = delta, and from there on a line of the same slope."""
    inner = hardtanh(x, low=-delta, high=delta)
    return multiply(inner, subtract(x, multiply(inner, 0.5)))


@FusedOp
def huber_distance(x: Value, y: Value, *, delta: float) -> Value:
    """`squared_distance`, with each term continued as a line beyond |x - y| = delta."""
    halves = total(huber(subtract(x, y), delta=delta), axes=tuple(range(x.ndim)))
    return reshape(multiply(halves, 2), ())


@FusedOp
def label_loss(x: Value, labels: Value, *, ignored: int, averages: bool) -> Value:
    """The sum or the mean of -x[row, label], over the rows whose label is not `ignored`."""
    kept, rows = not_equal(labels, ignored), count_up(length=x.shape[0], device=device_of(x))
    chosen = read(x, rows, where(kept, labels, 0), path=())
    count = total(cast(kept, dtype_of(x)), axes=(0,)) if averages else 1
    with ignore_fp_errors():  # the mean of nothing is NaN
        return reshape(divide(total(where(kept, negative(chosen), 0), axes=(0,)), count), ())


@FusedOp
def logistic_loss(x: Value, y: Value) -> Value:
    """-y log sigmoid(x) - (1 - y) log sigmoid(-x), for operands of one shape."""
    with ignore_fp_errors():  # a correct infinite logit has loss 0, not 0 * inf
        return add(chain(y, logaddexp(negative(x), 0)), chain(subtract(1, y), logaddexp(x, 0)))


@FusedOp
def smoothed_class_loss(logits: Value, labels: Value, *, ignored: int, smoothing: float) -> Value:
    """`class_loss` with label smoothing: that fraction of each label is spread over all classes."""
    spread = reshape(mean(log_softmax(logits), (1,)), labels.shape)
    chosen = multiply(class_loss(logits, labels, ignored=ignored), 1 - smoothing)
    return where(equal(labels, ignored), 0, subtract(chosen, multiply(spread, smoothing)))


def _binary_surprise(xp: Namespace, p: Array, y: Array) -> Array:
    never, always, lowest = p == 0, p == 1, xp.full_like(p, -100)
    yes = xp.where(never, lowest, xp.log(xp.where(never, xp.ones_like(p), p)))
    no = xp.where(always, lowest, xp.log1p(-xp.where(always, xp.zeros_like(p), p)))
    return (y - 1) * xp.maximum(no, lowest) - y * xp.maximum(yes, lowest)


# Binary cross-entropy, -y log(p) - (1 - y) log(1 - p). As in PyTorch, the logarithms are clamped at
# -100 but the derivative is not, so a prediction that is certain and wrong still learns.
binary_surprise: Op = Pointwise(
    "binary_surprise",
    lambda a, b: divide(subtract(a, b), maximum(multiply(a, subtract(1, a)), 1e-12)),
    lambda a: subtract(binary_surprise(a, 1), binary_surprise(a, 0)),
    kernel=_binary_surprise,
    promotes_like="hypot",
)
