"""Checks of a function's derivatives and batching against a NumPy reference.

`function` takes tensors, and `reference` takes the same `arrays` as NumPy's. Only floating-point
and complex ones are differentiated. A complex gradient is d/dx + i d/dy, as in PyTorch.
"""

import itertools

import numpy as np

import xpgrad as xg

STEP = 1e-5  # central differences in float64 are then good to about 1e-9


def assert_same(tensor, expected, device, tolerance=1e-12):
    """Equal in shape, dtype, device and value."""
    expected = np.asarray(expected)
    assert (tensor.shape, tensor.dtype, tensor.device) == (expected.shape, expected.dtype, device)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(tensor.numpy(), expected)
    else:
        np.testing.assert_allclose(tensor.numpy(), expected, rtol=tolerance, atol=tolerance)


def on(device, arrays):
    return [xg.tensor(array, device=device) for array in arrays]


def noise_like(array, rng):
    noise = rng.standard_normal(np.shape(array))
    if np.iscomplexobj(array):
        noise = noise + 1j * rng.standard_normal(np.shape(array))
    return np.asarray(noise)


def in_single_precision(arrays):
    narrow = {"f": np.float32, "c": np.complex64}
    return [x.astype(narrow.get(x.dtype.kind, x.dtype)) for x in arrays]


def along(function, arrays, directions):
    """The derivative of a NumPy function in one direction, by central differences."""
    ahead, behind = (
        np.asarray(
            function(*(np.array(x + h * v) for x, v in zip(arrays, directions, strict=True)))
        )
        for h in (STEP, -STEP)
    )
    return (ahead - behind) / (2 * STEP)


def gradient_by_differences(function, arrays, position):
    gradient = np.zeros_like(arrays[position])
    units = (1, 1j) if np.iscomplexobj(gradient) else (1,)
    for index, unit in itertools.product(np.ndindex(gradient.shape), units):
        directions = [np.zeros_like(x) for x in arrays]
        directions[position][index] = unit
        gradient[index] += unit * along(function, arrays, directions)
    return gradient


def inner(a, b):
    """The real inner product, of tensors or of arrays."""
    return (a.conj() * b).real.sum()


def _of_some(function, arguments, positions):
    """`function` of the arguments at these positions, with the others fixed."""

    def restricted(*chosen):
        given = dict(zip(positions, chosen, strict=True))
        return function(*(given[i] if i in given else x.copy() for i, x in enumerate(arguments)))

    return restricted


class Problem:
    """A function of the differentiable arguments alone, with random directions to probe it in."""

    def __init__(self, function, reference, arrays, device, positions=None):
        if positions is None:
            positions = [i for i, x in enumerate(arrays) if x.dtype.kind in "fc"]
        rng = np.random.default_rng(0)
        self.device, self.positions = device, positions
        self.arrays = [arrays[i] for i in positions]
        self.function = _of_some(function, on(device, arrays), positions)
        self.reference = _of_some(reference, arrays, positions)
        self.directions = [noise_like(x, rng) for x in self.arrays]
        self.weights = noise_like(self.reference(*(x.copy() for x in self.arrays)), rng)
        self.everything = tuple(range(len(positions)))

    def tensors(self):
        return on(self.device, self.arrays)

    def tangents(self):
        return on(self.device, self.directions)

    def loss(self, *tensors):
        """Quadratic in the result, so that even a linear op has a second derivative."""
        out = self.function(*tensors)
        return inner(xg.asarray(self.weights, device=self.device) + 0.1 * out, out)

    def reference_loss(self, *arrays):
        out = np.asarray(self.reference(*arrays))
        return inner(self.weights + 0.1 * out, out)

    def gradients(self, *tensors):
        return xg.grad(self.loss, self.everything)(*tensors)

    def on_tape(self, tensors, **options):
        """Leaves whose `.grad` has been filled in."""
        leaves = [x.requires_grad_() for x in tensors]
        backward_if_followed(self.loss(*(x.copy() for x in leaves)), **options)
        return leaves

    def check(self, tensors, expected, tolerance=1e-6):
        for tensor, array in zip(tensors, expected, strict=True):
            assert_same(tensor, array, self.device, tolerance)


def backward_if_followed(result, **options):
    if result.requires_grad:  # a piecewise constant result is off the tape
        result.backward(**options)


def grads_of(leaves):
    return [xg.zeros_like(x) if x.grad is None else x.grad for x in leaves]


def check_first_order(function, reference, arrays, device):
    """Both modes, by all the arguments together and by each alone."""
    whole = Problem(function, reference, arrays, device)
    expected = {
        position: gradient_by_differences(whole.reference_loss, whole.arrays, i)
        for i, position in enumerate(whole.positions)
    }
    alone = [Problem(function, reference, arrays, device, [i]) for i in expected]
    for problem in [whole, *alone] if len(alone) > 1 else [whole]:
        problem.weights = whole.weights
        wanted = [expected[position] for position in problem.positions]
        problem.check(grads_of(problem.on_tape(problem.tensors())), wanted)
        _, tangent = xg.jvp(problem.function, problem.tensors(), problem.tangents())
        problem.check([tangent], [along(problem.reference, problem.arrays, problem.directions)])
    whole.check(whole.gradients(*whole.tensors()), expected.values())
    return list(expected.values())


def check_second_order(function, reference, arrays, device):
    """The Hessian times a vector, four ways, against differences of the first derivative."""
    problem = Problem(function, reference, arrays, device)
    on_host = Problem(function, reference, arrays, "cpu")

    def flat_gradient(*arrays):
        return np.concatenate([g.numpy().ravel() for g in on_host.gradients(*on("cpu", arrays))])

    flat = along(flat_gradient, problem.arrays, problem.directions)
    pieces = np.split(flat, np.cumsum([x.size for x in problem.arrays])[:-1])
    expected = [
        (piece if np.iscomplexobj(x) else piece.real).reshape(x.shape)
        for piece, x in zip(pieces, problem.arrays, strict=True)
    ]

    def reverse_slope(*tensors):
        return sum(map(inner, problem.tangents(), problem.gradients(*tensors)))

    def forward_slope(*tensors):
        return xg.jvp(problem.loss, tensors, problem.tangents())[1]

    problem.check(xg.jvp(problem.gradients, problem.tensors(), problem.tangents())[1], expected)
    for slope in (reverse_slope, forward_slope):
        problem.check(xg.grad(slope, problem.everything)(*problem.tensors()), expected)

    leaves = problem.on_tape(problem.tensors(), create_graph=True)
    slope = sum(map(inner, problem.tangents(), grads_of(leaves)))
    for leaf in leaves:
        leaf.grad = None
    backward_if_followed(slope)
    problem.check(grads_of(leaves), expected)


def check_batching(function, examples, device):
    """vmap against a loop over `examples`, for each subset of the arguments."""
    for axes in itertools.product((0, None), repeat=len(examples[0])):
        if 0 not in axes:
            continue
        rows = [
            [
                x if axis == 0 else first
                for x, first, axis in zip(row, examples[0], axes, strict=True)
            ]
            for row in examples
        ]
        expected = np.stack([function(*on("cpu", row)).numpy() for row in rows])
        columns = zip(zip(*rows, strict=True), axes, strict=True)
        batches = [np.stack(column) if axis == 0 else column[0] for column, axis in columns]
        assert_same(xg.vmap(function, axes)(*on(device, batches)), expected, device, 1e-10)


def check_batched_gradients(function, reference, examples, device):
    """A gradient for each example, with vmap outside and then inside."""
    problem = Problem(function, reference, examples[0], device)

    def loss(*tensors):
        out = function(*tensors)
        return inner(xg.asarray(problem.weights, device=out.device) + 0.1 * out, out)

    gradients = xg.grad(loss, problem.positions)
    looped = [[g.numpy() for g in gradients(*on("cpu", row))] for row in examples]
    expected = [np.stack(column) for column in zip(*looped, strict=True)]
    batches = on(device, [np.stack(column) for column in zip(*examples, strict=True)])
    problem.check(xg.vmap(gradients)(*batches), expected, 1e-10)
    summed = xg.grad(lambda *tensors: xg.vmap(loss)(*tensors).sum(), problem.positions)
    problem.check(summed(*batches), expected, 1e-10)
