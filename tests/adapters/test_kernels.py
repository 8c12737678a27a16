"""Each fast kernel of the NumPy adapter against the portable one, which runs in float64."""

import contextlib
import re
import zlib
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import pytest

import xpgrad as xg
from xpgrad.adapters.numpy import (
    buffer_pool,
    build,
    conv_winograd,
    copies,
    elementwise,
    flat_kernels,
    native,
    products,
)
from xpgrad.core.devices import host
from xpgrad.core.op import OPS
from xpgrad.ops import (
    activations,
    conv_pool,
    creation,
    dense,
    elementary,
    linear,
    losses,
    norms,
    optimizer_steps,
    pointwise,
    recurrent,
    scatter,
    sparse,
    threefry,
)
from xpgrad.ops import relu_family as gate_ops
from xpgrad.ops.conv_pool import Window
from xpgrad.ops.indexing import moveaxis
from xpgrad.tensors.tensor import wrap

pytestmark = [
    pytest.mark.skipif(not native.library(), reason="the C kernels are switched off"),
    pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning"),
]


@pytest.fixture(autouse=True)
def kernels_at_every_size(monkeypatch):
    monkeypatch.setattr(elementwise, "LARGE", 0)
    monkeypatch.setattr(products, "FEW", 0)
    monkeypatch.setattr(products, "SMALL_PRODUCT", 0)
    monkeypatch.setattr(flat_kernels, "MANY_UPDATES", 0)
    monkeypatch.setattr(buffer_pool, "SMALLEST", 2**62)  # AddressSanitizer watches only malloc
    before = native.get_num_threads()
    xg.set_num_threads(3)
    yield
    xg.set_num_threads(before)


@contextlib.contextmanager
def portable():
    adapter = host().adapter
    kernels, adapter.kernels = adapter.kernels, {}
    try:
        yield
    finally:
        adapter.kernels = kernels


@dataclass
class Case:
    """A tuple stands for a random float32 array of that shape; other arguments are as given."""

    op: Any
    args: list
    params: dict = field(default_factory=dict)

    @property
    def name(self):
        shapes = ("x".join(map(str, a)) for a in self.args if isinstance(a, tuple))
        return f"{getattr(self.op, 'name', None) or self.op.__name__}-{'-'.join(shapes)}"

    def draw(self):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        draws = [
            rng.standard_normal(a).astype(np.float32) if isinstance(a, tuple) else a
            for a in self.args
        ]
        return rng, draws


def is_float_array(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def scrambled(x, rng):
    """The same values, read-only, with permuted, stepped and reversed strides."""
    if not isinstance(x, np.ndarray) or not x.ndim:
        return x
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, -1, 2], x.ndim)
    room = np.zeros([x.shape[axis] * abs(steps[axis]) for axis in order], x.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]
    view[...] = x
    view.flags.writeable = False
    return view


def run(case, args, cotangent_for):
    """The result, followed by the gradient of each floating argument."""
    tensors = [xg.asarray(a).requires_grad_() if is_float_array(a) else a for a in args]
    values = [t._share() if isinstance(t, xg.Tensor) else t for t in tensors]
    out = wrap(case.op(*values, **case.params))
    if not out.requires_grad:
        return [out.numpy()]
    out.backward(xg.asarray(cotangent_for(out.shape)))
    leaves = [t for t in tensors if isinstance(t, xg.Tensor)]
    return [out.numpy(), *(np.zeros(t.shape) if t.grad is None else t.grad.numpy() for t in leaves)]


def both_ways(case, args, layout=lambda x: x):
    def cotangent(shape):
        return np.random.default_rng(1).standard_normal(shape).astype(np.float32)

    fast = run(case, [layout(a) for a in args], lambda shape: layout(cotangent(shape)))
    with portable():
        exact = run(case, [a.astype(float) if is_float_array(a) else a for a in args], cotangent)
    assert fast[0].dtype == np.float32
    return fast, exact


def assert_close(fast, exact):
    assert fast.shape == exact.shape
    size = np.abs(exact[np.isfinite(exact)]).max(initial=1.0)
    np.testing.assert_allclose(fast, exact, rtol=2e-5, atol=1e-5 * size)


def window(size, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    return Window(size, stride, padding, dilation)


def random_window(rng, overlap_padding, dims=2):
    size, stride, dilation = (tuple(rng.integers(1, n, dims).tolist()) for n in (5, 4, 3))
    limits = [4 if overlap_padding else n // 2 + 1 for n in size]
    padding = tuple(tuple(rng.integers(0, limit, 2).tolist()) for limit in limits)
    chosen = Window(size, stride, padding, dilation)
    return chosen, tuple(int(n + rng.integers(0, 3 if dims == 3 else 7)) for n in chosen.extent())


def convolutions(rng):
    for _ in range(25):
        (chosen, image), groups = random_window(rng, True), int(rng.choice([1, 1, 2, 3]))
        inputs, outputs = rng.choice([1, 2, 5, 17], 2).tolist()
        shapes = [(2, groups * inputs, *image), (groups * outputs, inputs, *chosen.size)]
        bias = (groups * outputs,) if rng.random() < 0.5 else None
        yield Case(conv_pool.convolution, [*shapes, bias], {"window": chosen, "groups": groups})
    for channels, image in [(3, (5, 6)), (37, (24, 25))]:
        for stride in [(1, 1), (2, 3)]:
            shapes = [(4, channels, *image), (channels, 1, 3, 2), (channels,)]
            chosen = window((3, 2), stride, ((1, 1), (0, 1)))
            yield Case(conv_pool.convolution, shapes, {"window": chosen, "groups": channels})
    same = window((3, 3), padding=((1, 1), (1, 1)))
    for x, w in [((9, 5, 19, 18), (70, 5, 3, 3)), ((2, 67, 6, 5), (35, 67, 3, 3))]:
        yield Case(conv_pool.convolution, [x, w, None], {"window": same, "groups": 1})
    for count in (2, 5):  # too few windows to rearrange the filters for, and enough
        shapes = [(count, 34, 16, 15), (40, 17, 3, 3), (40,)]
        yield Case(conv_pool.convolution, shapes, {"window": same, "groups": 2})
    yield Case(
        conv_pool.convolution, [(0, 2, 4, 4), (3, 2, 3, 3), (3,)], {"window": same, "groups": 1}
    )


def winograd_convolutions():
    """Ragged tiles, any padding, partial panels, several blocks of tiles and of channels, groups,
    and a third axis, with taps that see only padding."""
    for images, image, groups, inputs, outputs, size, padding in [
        (48, (4, 4), 1, 16, 16, (3, 3), ((1, 1), (1, 1))),
        (5, (13, 18), 1, 80, 48, (3, 3), ((0, 0), (0, 0))),
        (4, (15, 19), 2, 32, 16, (3, 3), ((3, 0), (2, 4))),
        (3, (4, 7, 8), 2, 16, 32, (3, 3, 3), ((1, 1), (1, 1), (1, 1))),
        (12, (1, 8, 7), 1, 16, 16, (4, 3, 3), ((3, 1), (1, 1), (2, 0))),
    ]:
        chosen = Window(size, (1,) * len(size), padding, (1,) * len(size))
        x, weight = (images, groups * inputs, *image), (groups * outputs, inputs, *size)
        result = (images, weight[0], *chosen.positions(image))
        assert conv_winograd.suits((images, *result[2:], weight[0]), x[1], chosen, groups)
        options = {"window": chosen, "groups": groups}
        yield Case(conv_pool.convolution, [x, weight, weight[:1]], options)
        if groups > 1:
            options = options | {"size": image}
            yield Case(conv_pool.transposed_convolution, [result, weight, x[1:2]], options)
    options = {"window": window((3, 3), padding=((1, 1), (1, 1))), "groups": 1}
    yield Case(convolution_by_a_constant, [(130, 96, 3, 9), (96, 96, 3, 3)], options)
    yield Case(convolution_of_a_constant, [(16, 32, 3, 3), (9, 32, 15, 19)], options)


def poolings(rng):
    for channels in [1, 3, 16, 37] * 3:
        chosen, image = random_window(rng, False)
        yield Case(conv_pool.max_pool, [(2, channels, *image)], {"window": chosen})
    ties = rng.integers(2, size=(3, 83, 20, 21)).astype(np.float32)
    yield Case(conv_pool.max_pool, [ties], {"window": window((3, 3), (2, 2), ((1, 1), (1, 1)))})
    yield Case(conv_pool.max_pool, [(0, 2, 4, 4)], {"window": window((2, 2))})


def other_convolutions(rng):
    """Narrow groups, several filters for each channel, 1 and 3 dimensions, and their transposes."""
    kinds = [
        (1, 3, 5),
        (2, 3, 2),
        (19, 1, 1),
        (5, 1, 3),
        (9, 2, 2),
        (5, 4, 4),
        (3, 8, 8),
        (2, 16, 16),
    ]
    for number, (groups, inputs, outputs) in enumerate(kinds * 2):
        chosen, image = random_window(rng, True, number % 3 + 1)
        weight, options = (
            (groups * outputs, inputs, *chosen.size),
            {"window": chosen, "groups": groups},
        )
        if number < len(kinds):
            yield Case(conv_pool.convolution, [(2, groups * inputs, *image), weight, None], options)
        else:
            shapes = [(2, weight[0], *chosen.positions(image)), weight, (groups * inputs,)]
            yield Case(conv_pool.transposed_convolution, shapes, options | {"size": image})
    options = {"window": window((3, 3), (2, 1), ((1, 1), (1, 1))), "groups": 35}
    yield Case(convolution_of_a_constant, [(70, 2, 3, 3), (2, 70, 41, 30)], options)
    yield Case(convolution_by_a_constant, [(2, 70, 5, 4), (70, 2, 3, 3)], options)


def convolution_of_a_constant(weight, x, **options):
    return conv_pool.convolution(pointwise.stop_gradient(x), weight, None, **options)


def convolution_by_a_constant(x, weight, **options):
    return conv_pool.convolution(x, pointwise.stop_gradient(weight), None, **options)


def resample_by_fixed_weights(x, *tables, axes):
    return conv_pool.resample(x, *map(pointwise.stop_gradient, tables), axes=axes)


def resamplings(rng):
    for dims, channels in [(1, 3), (1, 17), (2, 1), (2, 37), (3, 2), (3, 17)]:
        chosen, image = random_window(rng, False, dims)
        for op in (conv_pool.max_pool, conv_pool.average_pool):
            yield Case(op, [(2, channels, *image)], {"window": chosen})
    for shape, axes in [
        ((3, 7), (1,)), ((2, 7, 19), (1,)), ((40, 3, 7, 300), (2,)), ((0, 7), (1,)),
        ((5, 7, 8), (2, 1)), ((7, 8, 9, 18), (0, 1, 2)), ((7, 2, 8), (0, 2)),
    ]:  # fmt: skip
        tables = []
        for outputs in (9, 19, 2)[: len(axes)]:
            weights = rng.standard_normal((outputs, 3), np.float32).round()
            tables += [rng.integers(7, size=(outputs, 3)), weights]
        yield Case(resample_by_fixed_weights, [shape, *tables], {"axes": axes})
    for mode, shape in [("reflect", (2, 9, 20)), ("replicate", (3, 2, 7)), ("circular", (9, 7))]:
        yield Case(conv_pool.pad_from_edges, [shape], {"widths": ((1, 0), (6, 2)), "mode": mode})
    for shape in [(2, 3, 1), (2, 19, 5, 7), (3, 2, 2, 3, 4)]:
        ties = rng.integers(3, size=shape).astype(np.float32)
        ones = (1,) * len(shape[2:])
        whole = window(shape[2:], ones, ((0, 0),) * len(ones), ones)
        yield Case(conv_pool.max_pool, [ties], {"window": whole})
    far = [rng.integers(99, size=(21, 9)), rng.standard_normal((21, 9), np.float32).round()]
    yield Case(resample_by_fixed_weights, [(3, 99), *far], {"axes": (1,)})


def logistic_loss_of_fixed_targets(x, y):
    return losses.logistic_loss(x, pointwise.stop_gradient(y))


def group_norm_of_channels_last(x, weight, bias, **options):
    return norms.group_norm(moveaxis(x, -1, 1), weight, bias, **options)


def gates_losses_and_norms(rng):
    settings = {
        gate_ops.leaky_relu: {"slope": 0.2},
        gate_ops.hardtanh: {"high": 0.5, "low": -1.0},
        gate_ops.elu: {"alpha": 1.5},
        gate_ops.softplus: {"threshold": 4.0},
        losses.huber: {"delta": 0.7},
    }
    for op in (*settings, gate_ops.hardsigmoid, gate_ops.hardswish, gate_ops.silu, gate_ops.mish):
        yield Case(op, [3 * rng.standard_normal((3, 5, 7), np.float32)], settings.get(op, {}))
    for shape in [(), (37,), (2, 3, 9001)]:
        yield Case(gate_ops.silu, [shape])
        yield Case(losses.squared_distance, [shape, shape])
        yield Case(losses.huber_distance, [shape, shape], {"delta": 0.7})
        yield Case(gate_ops.prelu, [shape, (3, 1) if len(shape) == 3 else ()])
        yield Case(logistic_loss_of_fixed_targets, [shape, np.asarray(rng.random(shape), "f4")])
    yield Case(activations.masked_scale, [(2, 3, 5), rng.random((2, 3, 1)) < 0.5], {"scale": 2})
    yield Case(activations.masked_scale, [(2, 3, 5), rng.random((2, 1, 5)) < 0.5], {"scale": 2})
    yield Case(linear.concatenation, [(3, 5, 7), (3, 1, 7)], {"axis": 1, "lengths": (5, 1)})
    yield Case(elementary.absolute, [(3, 37)])
    for rows, width in [(3, 7), (131, 300)]:
        options = {"ignored": -1, "averages": rows > 3}
        yield Case(losses.label_loss, [(rows, width), rng.integers(-1, 7, rows)], options)
        options = {"ignored": -1, "smoothing": 0.3}
        yield Case(losses.smoothed_class_loss, [(rows, width), rng.integers(-1, 7, rows)], options)
        yield Case(norms.rms_norm, [(rows, width), (width,) if rows > 3 else None], {"eps": 1e-5})
    for images, channels, pixels, groups in [(3, 6, 1, 2), (2, 6, 37, 3), (5, 150, 70, 75)]:
        each, options = (channels,) if pixels > 1 else None, {"groups": groups, "eps": 1e-5}
        yield Case(norms.group_norm, [(images, channels, pixels), each, each], options)
        yield Case(group_norm_of_channels_last, [(images, pixels, channels), each, None], options)


def attentions(rng):
    sizes = [(1, 1, 1, 1), (7, 5, 3, 9), (5, 11, 17, 2), (101, 101, 20, 33), (100, 401, 8, 8)]
    for queries, keys, features, values in [*sizes, (0, 3, 2, 2), (3, 0, 2, 2)]:
        keep = rng.random((queries, keys)) < 0.7
        keep[:1] = False
        masks = [
            (None, False),
            (None, True),
            (keep, False),
            (keep[-1:], True),
            ((2, 1, 1, keys), False),
        ]
        for mask, causal in masks:
            shapes = [(2, 3, queries, features), (2, 1, keys, features), (2, 3, keys, values)]
            yield Case(dense.attention, [*shapes, mask], {"scale": 0.4, "causal": causal})


def attention_with_fixed_bias(q, k, v, bias):
    return dense.attention(q, k, v, pointwise.stop_gradient(bias), scale=0.5, causal=False)


def training_batch_norm(x, weight, bias):
    moments = norms.channel_moments(pointwise.stop_gradient(x))
    return norms.batch_norm(x, moments, weight, bias, eps=1e-5, from_batch=True)


def evaluation_batch_norm(x, moments, weight, bias):
    moments = elementary.exp(pointwise.stop_gradient(moments))
    return norms.batch_norm(x, moments, weight, bias, eps=1e-5, from_batch=False)


def recurrences(rng):
    """Tiles of every height, several groups of rows, and weights too large for one core's cache."""
    sizes = [(1, 1, 1, 1), (3, 2, 2, 5), (4, 11, 3, 17), (3, 13, 5, 70), (2, 160, 2, 33)]
    for steps, batch, inputs, units in [*sizes, (3, 7, 4, 300), (4, 1, 3, 150), (2, 0, 3, 4)]:
        for op, gates, params in [
            (recurrent.rnn, 1, {"rectify": bool(batch % 2)}),
            (recurrent.gru, 3, {}),
            (recurrent.lstm, 4, {}),
        ]:
            rows, states = gates * units, [(batch, units)] * (1 + (op is recurrent.lstm))
            calm = rng.standard_normal((rows, units), np.float32) / units**0.5
            biases = [None if steps == 2 else (rows,)] * 2
            yield Case(op, [(steps, batch, inputs), *states, (rows, inputs), calm, *biases], params)


def all_cases():
    rng = np.random.default_rng(0)
    for shape in [(), (0, 3), (1,), (37,), (3, 5, 7), (2, 3, 9001)]:
        for op in (elementary.tanh, elementary.sigmoid, elementary.square, activations.relu):
            yield Case(op, [shape])
        yield Case(pointwise.negative, [shape])
        yield Case(elementary.tanh_double_backward, [shape] * 3)
        yield from (Case(elementary.power, [shape, exponent]) for exponent in (2, 3))
        condition = np.asarray(rng.random(shape[1:]) < 0.5)
        yield from (Case(pointwise.where, [condition, shape, other]) for other in (shape, -1.5))
        for approximate in (False, True):
            yield Case(activations.gelu, [shape], {"approximate": approximate})
        yield Case(
            activations.masked_scale, [shape, np.asarray(rng.random(shape) < 0.5)], {"scale": 2}
        )
    pairs = [
        ((5, 1, 19), (7, 1)),
        ((4, 3, 1100), (4, 3, 1100)),
        ((130, 300), (300,)),
        ((0, 2), (2,)),
    ]
    for op in (
        pointwise.add,
        pointwise.subtract,
        pointwise.multiply,
        pointwise.divide,
        pointwise.chain,
    ):
        for args in [*pairs, ((33,), 2.5), (3, (2, 33))]:
            yield Case(op, list(args))
    products_sizes = [
        (1, 1, 1),
        (7, 5, 3),
        (13, 33, 49),
        (50, 400, 300),
        (5, 3000, 17),
        (801, 9, 65),
    ]
    for rows, depth, columns in [*products_sizes, (263, 270, 31), (0, 3, 2), (3, 0, 2)]:
        yield Case(linear.matrix_product, [(rows, depth), (depth, columns)])
        yield Case(dense.affine, [(rows, depth), (columns, depth), (columns,)])
    yield Case(linear.matrix_product, [(2, 1, 9, 1100), (3, 1100, 18)])
    yield Case(dense.affine, [(2100, 20), (259, 20), (259,)])  # in several parts of the depth
    yield Case(dense.affine, [(3, 50, 530), (800, 530), (800,)])
    for shape, axes in [((131, 5, 7), (0,)), ((3, 70, 19), (0, 1)), ((4, 0), (0,))]:
        yield Case(linear.total, [shape], {"axes": axes})
    for axes in [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)]:
        yield Case(linear.total, [(3, 79, 71)], {"axes": axes})
    yield Case(dense.affine, [(2, 3, 4, 5), (6, 5), None])
    for rows, width in [(1, 1), (3, 7), (5, 16), (131, 300), (2, 5000), (0, 4)]:
        yield Case(activations.softmax, [(2, rows, width)])
        yield Case(activations.log_softmax, [(rows, width)])
        labels = rng.integers(-1, width, rows)
        yield Case(activations.class_loss, [(rows, width), labels], {"ignored": -1})
        for weight, bias in [((width,), (width,)), (None, None)]:
            yield Case(norms.layer_norm, [(2, rows, width), weight, bias], {"eps": 1e-5})
    for shape in [(5, 3), (3, 1, 4, 5), (2, 19, 3, 3), (9, 40, 15, 16)]:
        each = shape[1:2]
        yield Case(training_batch_norm, [shape, each, each])
        yield Case(training_batch_norm, [shape, None, None])
        yield Case(evaluation_batch_norm, [shape, (2, *each), each, None])
    yield from winograd_convolutions()
    yield from recurrences(np.random.default_rng(1))
    yield Case(attention_with_fixed_bias, [(9, 4), (21, 4), (21, 5), (9, 21)])
    yield from (*convolutions(rng), *poolings(rng), *attentions(rng))
    yield from (*other_convolutions(rng), *resamplings(rng), *gates_losses_and_norms(rng))


CASES = list(all_cases())
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
def test_values_and_gradients_in_any_layout(case):
    rng, args = case.draw()
    for layout in (lambda x: x, lambda x: scrambled(x, rng)):
        for fast, exact in zip(*both_ways(case, args, layout), strict=True):
            assert_close(fast, exact)


@each_case
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_keep_their_meaning(case, special):
    rng, args = case.draw()
    place = next(i for i, arg in enumerate(args) if is_float_array(arg))
    first = args[place] = args[place].copy()
    if first.size:
        first.flat[rng.integers(first.size)] = special
    fast, exact = both_ways(case, args)
    assert_close(fast[0], exact[0])
    # A fused derivative follows IEEE, where the formula's chain rule lets a zero absorb a NaN.
    for gradient, expected in zip(fast[1:], exact[1:], strict=True):
        finite = np.isfinite(gradient) & np.isfinite(expected)
        assert_close(gradient[finite], expected[finite])
        assert np.isfinite(gradient).all() <= np.isfinite(expected).all()
        if np.isfinite(exact[0]).all() and case.op is not dense.attention:
            assert np.isfinite(gradient).all() == np.isfinite(expected).all()


@each_case
def test_the_number_of_threads_changes_no_bit(case):
    _, args = case.draw()
    many = run(case, args, np.ones)
    xg.set_num_threads(1)
    for a, b in zip(many, run(case, args, np.ones), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("special", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("padding", [((1, 1), (1, 1)), ((3, 0), (0, 4))])
def test_winograd_spreads_nan_and_overflow_no_further_than_the_window(special, padding):
    options = {"window": window((3, 3), padding=padding), "groups": 1}
    case = Case(conv_pool.convolution, [(4, 16, 15, 14), (16, 16, 3, 3), None], options)
    _, (x, weight, _) = case.draw()
    x[1, 2, -1, 4] = special

    def cotangent(shape):
        g = np.full(shape, 0.1, np.float32)
        g[2, 3, 5, 6] = special
        return g

    fast = run(case, [x, weight / 9, None], cotangent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conv_winograd, "MIN_TILES", 2**62)
        direct = run(case, [x, weight / 9, None], cotangent)
    for found, expected in zip(fast, direct, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "gelu", "silu", "mish", "elu", "softplus"])
def test_activations_are_accurate_relative_to_tiny_results(name):
    def op(x):
        return getattr(xg.nn.functional, name)(x).numpy()

    sizes = np.geomspace(1e-30, 9, 4001, dtype=np.float32)
    x = np.concatenate([-sizes, sizes])
    fast = op(x)
    with portable():
        np.testing.assert_allclose(fast, op(x.astype(float)), rtol=5e-6)


def draw_state(rng, shape):
    x = rng.standard_normal(shape).astype(np.float32)
    x.flat[:3] = [np.nan, np.inf, 0.0][: x.size]
    return rng.permuted(x) if x.ndim else x


UPDATE_SHAPES = [(), (0,), (5,), (7, 19), (301, 203)]


def check_update(op, arrays, settings, params, rng):
    with portable():
        exact = op(*(None if x is None else x.astype(float) for x in arrays), *settings, **params)
    given = [scrambled(x, rng) for x in arrays[:2]]
    state = [None if x is None else np.array(x, order="F") for x in arrays[2:]]
    for fast, expected in zip(op(*given, *state, *settings, **params), exact, strict=True):
        assert (fast is None) == (expected is None)
        if fast is not None:
            assert_close(np.asarray(fast), np.asarray(expected))


@pytest.mark.parametrize("shape", UPDATE_SHAPES, ids=str)
@pytest.mark.parametrize(
    ("momentum", "nesterov", "decay"), [(0, False, 0.0), (0.9, False, 0.1), (0.8, True, 0.0)]
)
def test_sgd(shape, momentum, nesterov, decay):
    rng = np.random.default_rng(0)
    arrays = [
        draw_state(rng, shape),
        draw_state(rng, shape),
        draw_state(rng, shape) if momentum else None,
    ]
    check_update(
        optimizer_steps.sgd_update, arrays, (0.1, momentum, 0.7, decay), {"nesterov": nesterov}, rng
    )


@pytest.mark.parametrize("shape", UPDATE_SHAPES, ids=str)
@pytest.mark.parametrize(("amsgrad", "decay", "shrink"), [(False, 0.0, 0.99), (True, 0.1, 1.0)])
def test_adam(shape, amsgrad, decay, shrink):
    rng = np.random.default_rng(0)
    arrays = [draw_state(rng, shape) for _ in range(3)]
    arrays += [
        np.array(abs(draw_state(rng, shape))),
        np.array(abs(draw_state(rng, shape))) if amsgrad else None,
    ]
    check_update(
        optimizer_steps.adam_update, arrays, (0.1, 0.3, 0.9, 0.999, 1e-8, decay, shrink), {}, rng
    )


@pytest.mark.parametrize("shape", UPDATE_SHAPES, ids=str)
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_adaptive_updates(shape, decay):
    rng = np.random.default_rng(0)
    pair = [draw_state(rng, shape) for _ in range(2)]
    squares = [np.array(abs(draw_state(rng, shape)) + 30) for _ in range(2)]
    extras = [draw_state(rng, shape) if decay else None for _ in range(2)]
    for op, state, settings in [
        (optimizer_steps.rmsprop_update, [squares[0], *extras], (0.1, 0.9, 1e-3, decay, 0.8)),
        (
            optimizer_steps.adamax_update,
            [squares[0], np.array(abs(pair[0]))],
            (0.1, 0.9, 0.8, 1e-3, decay),
        ),
        (optimizer_steps.adagrad_update, squares[:1], (0.1, 1e-3, decay)),
        (optimizer_steps.adadelta_update, squares, (0.1, 0.9, 1e-3, decay)),
    ]:
        check_update(op, pair + state, settings, {}, rng)


@pytest.mark.parametrize(("length", "width", "count"), [(5, 1, 3), (40, 19, 33), (900, 70, 600)])
def test_row_updates(length, width, count):
    rng = np.random.default_rng(0)
    rows = rng.permutation(length)[:count]
    rows[1::5] = sparse.NO_ROW
    values = draw_state(rng, (count, width))
    table, mean = (draw_state(rng, (length, width)) for _ in range(2))
    square = abs(draw_state(rng, (length, width))) + 30
    for op, state, settings, params in [
        (sparse.sparse_sgd_update, [None], (0.1, 0.0, 1.0, 0.0), {"nesterov": False}),
        (sparse.sparse_adam_update, [mean, square, None], (0.1, 1.0, 0.9, 0.8, 0.01, 0.0, 1.0), {}),
        (sparse.sparse_adagrad_update, [square], (0.1, 0.01, 0.0), {}),
    ]:
        results = []
        for dtype, kernels in [(float, portable), (np.float32, contextlib.nullcontext)]:
            first, *rest = (None if x is None else x.astype(dtype) for x in (table, *state))
            with kernels():
                results.append(op(first, values.astype(dtype), rows, *rest, *settings, **params))
        for exact, fast in zip(*results, strict=True):
            assert (fast is None) == (exact is None)
            if fast is not None:
                assert_close(fast, exact)


@pytest.mark.parametrize("shape", [(5,), (7, 19), (301, 203)], ids=str)
def test_casts_of_bfloat16_have_the_bits_of_ml_dtypes(shape):
    rng = np.random.default_rng(0)
    x = draw_state(rng, shape)
    x.flat[-2:] = 1 + 2**-8, 1 + 3 * 2**-8  # halfway between two values, which rounds to even
    narrow = elementwise.convert(scrambled(x, rng), dtype=np.dtype(ml_dtypes.bfloat16))
    wide = elementwise.convert(narrow, dtype=x.dtype)
    np.testing.assert_array_equal(wide, x.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(
    ("table", "count"), [((5,), (40,)), ((7, 3, 5), (2, 9)), ((50, 70), (900,)), ((4, 2), (0,))]
)
def test_scatter_add(table, count):
    rng = np.random.default_rng(0)
    x, update = draw_state(rng, table), draw_state(rng, count + table[1:])
    index = rng.integers(-table[0], table[0], count)
    with portable():
        exact = scatter.scatter(x.astype(float), update.astype(float), index, add=True)
    assert_close(scatter.scatter(x, scrambled(update, rng), scrambled(index, rng), add=True), exact)


@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_scatter_add_refuses_a_bad_index_and_changes_nothing(bad):
    x = np.zeros((4, 3), np.float32)
    with pytest.raises(IndexError, match=str(bad)):
        scatter.scatter(x, np.ones((2, 3), np.float32), np.array([1, bad]), add=True)
    assert not x.any()


@pytest.mark.parametrize("add", [False, True])
def test_assign_and_copy(add):
    rng = np.random.default_rng(0)
    x, key = draw_state(rng, (9, 40, 130)), (slice(1, 8, 2), 3, slice(None, None, -3), ...)
    update, expected = draw_state(rng, x[key].shape), x.copy()
    expected[key] = update + expected[key] if add else update
    copy = scatter.duplicate(scrambled(x, rng))
    np.testing.assert_array_equal(
        scatter.assign(copy, scrambled(update, rng), key=key, add=add), expected
    )


@pytest.mark.parametrize("fill", [0, -0.0, 1.5, -np.inf])
def test_full(fill):
    made = creation.full(shape=(3, 7001), fill=fill, dtype=xg.float32, device=host())
    assert made.tobytes() == np.full((3, 7001), fill, np.float32).tobytes()


@pytest.mark.parametrize("blocks", [0, 1, 37, 20001])
@pytest.mark.parametrize(
    ("seed", "offset"), [(0, 0), (2**64 - 3, 2**32 - 20), (123456789012, 2**50)]
)
def test_random_bits(blocks, seed, offset):
    fast = threefry.random_bits(seed, offset, blocks=blocks, device=host())
    with portable():
        np.testing.assert_array_equal(
            fast, threefry.random_bits(seed, offset, blocks=blocks, device=host())
        )


@pytest.mark.parametrize("name", elementwise.IN_FLOAT64)
def test_dense_float64_kernels(name):
    op, count = OPS[name], 3 if name == "tanh_double_backward" else 2
    special = [0.0, -0.0, 1.0, -1.0, 0.3, np.inf, np.nan]
    arrays = np.tile(np.reshape(np.meshgrid(*[special] * count), (count, 1, -1)), (1, 301, 1))
    with portable():
        wanted = op(*arrays)
    np.testing.assert_allclose(elementwise.mapped(name, *arrays), wanted, rtol=1e-15)
    for other in (
        arrays[-1][:, ::-1],
        arrays[-1][0],
        arrays[-1].astype("f"),
        arrays[-1].astype(">d"),
    ):
        assert elementwise.mapped(name, *arrays[:-1], other) is NotImplemented


@pytest.mark.parametrize("shape", [(), (0,), (37, 3001)])
@pytest.mark.parametrize(("loc", "scale"), [(0, 1), (0.3, 0.02)])
def test_normal_numbers_are_the_formula_to_the_last_bit(shape, loc, scale):
    def draw():
        xg.manual_seed(5)
        return xg.random.normal(loc, scale, shape, dtype=xg.float32).numpy()

    xg.manual_seed(5)
    u, v = np.moveaxis(xg.random.random((*shape, 2), xg.float32).numpy(), -1, 0)
    expected = loc + scale * np.sqrt(-2 * np.log1p(-u)) * np.cos(2 * np.pi * v)
    assert draw().tobytes() == expected.tobytes()
    with portable():
        assert draw().tobytes() == expected.tobytes()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [0, 1, 2, 7, 64, 1001])
def test_searchsorted(side, length):
    rng, values = np.random.default_rng(length), [np.nan, np.inf, -np.inf, -0.0, *range(-9, 9)]
    for dtype in (np.float32, np.float64):
        table = np.sort(rng.choice(values, length)).astype(dtype)
        needles = rng.choice(values, (3, 1501)).astype(dtype).T
        found = flat_kernels.searchsorted(table, needles, side=side)
        np.testing.assert_array_equal(found, np.searchsorted(table, needles, side))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_copies_every_bit(mode):
    x = np.random.default_rng(0).choice(np.float32([-0.0, np.nan, np.inf, 1e-42, 3]), (2, 5, 40))
    padded = conv_pool.pad_from_edges(x, widths=((2, 1), (3, 0)), mode=mode)
    name = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    assert padded.tobytes() == np.pad(x, ((0, 0), (2, 1), (3, 0)), name).tobytes()


def test_these_tests_reach_every_c_kernel(monkeypatch):
    library, called = native.library(), set()

    class Recorder:
        __getitem__ = library.__getitem__

        def __getattr__(self, name):
            called.add(name)
            return getattr(library, name)

    monkeypatch.setattr(native, "_library", Recorder())
    for case in CASES:
        run(case, case.draw()[1], np.ones)
    images = np.ones((1, 1, 3), np.float32)  # tests/quantization checks these kernels' values
    layers = xg.nn.Sequential(xg.nn.Conv1d(1, 1, 2), xg.nn.Linear(2, 2))
    xg.quantization.quantize(layers, calibration=[images])(images)
    xg.quantization.quantize(xg.nn.Embedding(2, 2))([0])
    test_sgd((5,), 0, False, 0.0)
    test_adam((5,), False, 0.0, 1.0)
    test_adaptive_updates((5,), 0.0)
    test_row_updates(5, 1, 3)
    test_casts_of_bfloat16_have_the_bits_of_ml_dtypes((5,))
    test_scatter_add((5,), (40,))
    test_random_bits(1, 0, 0)
    test_normal_numbers_are_the_formula_to_the_last_bit((), 0, 1)
    test_searchsorted("left", 1)
    copies.same_bits(*[copies.copied(np.ones(copies.LARGE_BYTES, bool))] * 2)
    elsewhere = ("replay.c", "indexing.c", "matmul_bfloat16.c")  # which have tests of their own
    files = (path for path in build.SOURCES.glob("*.c") if path.name not in elsewhere)
    source = "".join(path.read_text() for path in files)
    defined = set(re.findall(r"^KERNEL (\w+)", source, re.MULTILINE))
    defined |= {f"map_{name}" for name in re.findall(r"^MAP\((\w+)", source, re.MULTILINE)}
    assert defined - called == {"set_threads", "check_layout"}


@pytest.mark.parametrize("scalar", [np.float32(0.3), np.float64(0.3)])
def test_a_large_array_with_a_numpy_scalar(scalar):
    x = np.random.default_rng(0).standard_normal((200, 300), np.float32).T
    for op, reference in (pointwise.multiply, np.multiply), (pointwise.subtract, np.subtract):
        np.testing.assert_array_equal(op(scalar, x), reference(scalar, x), strict=True)
        np.testing.assert_array_equal(op(x, scalar), reference(x, scalar), strict=True)
