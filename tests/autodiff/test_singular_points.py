"""Where the chain rule meets 0 * inf: the limit, or NaN, but never a wrong number."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import xpgrad as xg
from xpgrad.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ZERO, MIXED = np.zeros(1), np.array([0.0, 0.5, 2.0])
WEIGHTS = np.array([[2.0, 0, 0], [1, 0, 1]])


def forward_gradient(f):
    return xg.jacobian(f, mode="forward")


def derivative(f, *modes):
    for mode in modes:
        f = xg.jacobian(f, mode=mode)
    return f


def one_sided(f, x, side=1):
    """The derivative by the first element, from one side."""
    return (f(x + side * 1e-12 * np.eye(len(x))[0]) - f(x)) / (side * 1e-12)


LIMITS = {  # reverse mode finds these; `side` is where the function is defined
    "cos": (lambda x: np.cos(np.sqrt(x)).sum(), MIXED, 1),
    "square": (lambda x: (np.sqrt(x) ** 2).sum(), MIXED, 1),
    "power": (lambda x: np.cosh(x**0.5)[0], MIXED, 1),
    "dot": (lambda x: (lambda y: y @ y)(np.sqrt(x)), ZERO, 1),
    "index": (lambda x: np.cos(np.sqrt(x)[0]), MIXED, 1),
    "sum": (lambda x: np.sqrt(x).sum() ** 2, ZERO, 1),
    "matrix": (lambda x: np.cos(WEIGHTS @ np.sqrt(x))[0], MIXED, 1),
    "where": (lambda x: np.cos(np.where(x < 1, 3 * np.sqrt(x), 0)).sum(), MIXED, 1),
    "arccos": (lambda x: (np.arccos(x) ** 2).sum(), np.ones(1), -1),
    "arcsin": (lambda x: np.sin(np.arcsin(x) + np.pi / 2)[0] ** 2, -np.ones(1), 1),
    "arccosh": (lambda x: np.cosh(np.arccosh(x)).sum(), np.ones(1), 1),
    "complex": (lambda x: np.cos(np.sqrt(x + 0j)).real.sum(), ZERO, 1),
}
UNKNOWN = {
    "cbrt": lambda x: (np.cbrt(x) ** 3).sum(),
    "two-roots": lambda x: (np.sqrt(x) * np.sqrt(x)).sum(),
    "nested-roots": lambda x: (np.sqrt(np.sqrt(x)) ** 4).sum(),
    "abs-of-root": lambda x: (abs(np.sqrt(x)) ** 2).sum(),
    "log": lambda x: np.exp(np.log(x)).sum(),
    "log1p": lambda x: np.exp(np.log1p(x - 1)).sum(),
    "mixture": lambda x: xg.logsumexp(np.log(x)),
    "softmax": lambda x: F.softmax(np.log(x), dim=0)[0],
    "reciprocal": lambda x: (1 / (1 / x)).sum(),
    "arctan": lambda x: np.arctan(1 / x).sum(),
    "negative-power": lambda x: ((x**-1.0) ** -1.0).sum(),
    "logit": lambda x: special.expit(special.logit(x / 3)).sum(),
    "ndtri": lambda x: special.ndtr(special.ndtri(x / 3)).sum(),
    "arctanh": lambda x: np.tanh(np.arctanh(x / 3 - 1)).sum(),
}
DISCARDED = {
    "where": lambda x: np.where(x > 0, np.cos(np.sqrt(x)) + np.log(x) ** 2, 0).sum(),
    "index": lambda x: np.exp(np.log(x))[1:].sum(),
    "mask": lambda x: (np.cbrt(x) ** 3)[x > 0].sum(),
    "weights": lambda x: (np.cos(np.sqrt(x)) * np.array([0.0, 1, 1])).sum(),
    "maximum": lambda x: np.maximum(np.log(x), -100).sum(),
    "clip": lambda x: np.clip(np.log(x), -100, None).sum(),
    "relu": lambda x: F.relu(np.log(x)).sum(),
    "product": lambda x: (x * np.sqrt(x) + x * np.cbrt(x)).sum(),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_zero_from_arithmetic_gives_the_limit_or_nan(name):
    f, x, side = LIMITS[name]
    expected = one_sided(f, x, side)
    assert_allclose(xg.grad(f)(x)[0], expected, rtol=2e-3)
    forward = expected if name in ("square", "arccos") else np.nan
    assert_allclose(forward_gradient(f)(x)[0], forward, rtol=2e-3)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_a_limit_that_is_not_found_is_nan(name, mode):
    assert np.isnan(derivative(UNKNOWN[name], mode)(MIXED)[0])


@pytest.mark.parametrize("mode", ["reverse", "forward"])
@pytest.mark.parametrize("name", DISCARDED)
def test_a_discarded_element_has_a_zero_derivative(name, mode):
    gradient = derivative(DISCARDED[name], mode)(MIXED)
    assert gradient[0] == 0
    assert_allclose(gradient[1:], xg.grad(DISCARDED[name])(MIXED + np.eye(3)[0])[1:])


def test_the_limit_on_the_tape_under_vmap_and_on_any_device(device):
    x = xg.tensor([0.0, 4.0], requires_grad=True, device=device)
    xg.cos(xg.sqrt(x)).sum().backward()
    assert_allclose(x.grad.numpy(), [-0.5, -math.sin(2) / 4])
    batched = xg.vmap(xg.grad(lambda x: xg.cos(xg.sqrt(x))))(x.detach())
    assert_allclose(batched.numpy(), x.grad.numpy())


@pytest.mark.parametrize("first", [0.0, 1.0])
def test_a_compiled_gradient_finds_the_limit_wherever_it_was_recorded(first):
    plain = xg.grad(lambda x: np.cos(np.sqrt(x)).sum())
    compiled = xg.compile(plain)
    for value in [first] * 4 + [1 - first] * 4 + [first]:
        x = np.array([value, 2.0])
        assert_allclose(compiled(x), plain(x))


def test_the_backward_of_a_compiled_function_finds_the_limit():
    compiled = xg.compile(lambda x: xg.cos(xg.sqrt(x)))
    for value in [1.0] * 5 + [0.0] * 2:
        x = xg.tensor([value], requires_grad=True)
        compiled(x).sum().backward()
    assert x.grad.item() == pytest.approx(-0.5)


SECOND_ORDER = [(a, b) for a in ("reverse", "forward") for b in ("reverse", "forward")]
SQUARES = {  # smooth at zero, and each beside the same function without a kink
    "abs": (lambda x: (abs(x) ** 2).sum(), lambda x: x @ x),
    "cos-abs": (lambda x: np.cos(abs(x) * 2).sum(), lambda x: np.cos(x * 2).sum()),
    "huber": (lambda x: np.where(abs(x) < 1, abs(x) ** 2, abs(x)).sum(), lambda x: x @ x),
    "l1": (lambda x: abs(x).sum() + x @ x, lambda x: x @ x),
    "copysign": (lambda x: (np.copysign(x, -1) ** 2).sum(), lambda x: x @ x),
    "spectrum": (lambda x: (abs(np.fft.fft(x)) ** 2).sum(), lambda x: 3 * x @ x),
    "norm": (lambda x: np.linalg.norm(x) ** 2, lambda x: x @ x),
    "cosh-norm": (lambda x: np.cosh(np.sqrt(np.sum(x**2))), lambda x: x @ x / 2),
    "norm-of-abs": (lambda x: np.linalg.norm(abs(x)) ** 2, lambda x: x @ x),
    "hypot": (lambda x: np.hypot(x[0], 2 * x[1]) ** 2, lambda x: x[0] ** 2 + 4 * x[1] ** 2),
    "std": (lambda x: np.std(x) ** 2, lambda x: np.var(x)),
}


@pytest.mark.parametrize("modes", SECOND_ORDER, ids="-".join)
@pytest.mark.parametrize("name", SQUARES)
def test_the_hessian_of_a_squared_kink(name, modes):
    f, smooth = SQUARES[name]
    found, expected = derivative(f, *modes)(np.zeros(3)), xg.hessian(smooth)(np.zeros(3))
    if modes[0] == "forward" and name in ("copysign", "spectrum", "cosh-norm", "hypot"):
        assert np.isnan(found[0, 0])  # a tangent cannot know that the norm will be squared
    else:
        assert_allclose(found, expected, atol=1e-12)


def test_the_square_of_a_1_norm_has_no_hessian_at_zero():
    assert np.isnan(xg.hessian(lambda x: np.linalg.norm(x, 1) ** 2)(np.zeros(2))[0, 0])


def test_double_backward_through_a_squared_kink():
    x = xg.zeros(2, dtype=xg.complex128).requires_grad_()
    (gradient,) = xg.autograd.grad((abs(x) ** 2).sum(), x, create_graph=True)
    assert_allclose(xg.autograd.grad(gradient.real.sum(), x)[0].numpy(), [2, 2])


@pytest.mark.parametrize("modes", SECOND_ORDER, ids="-".join)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.hypot(x[0], x[1]),
        lambda x: np.linalg.norm(x),
        lambda x: np.angle(x[0] + 1j * x[1]) ** 2,
        lambda x: np.hypot(np.hypot(x[0], x[1]), x[1]) ** 2,
        lambda x: np.cos(np.sqrt(x[0])),
    ],
)
def test_a_second_derivative_that_is_not_found_is_not_finite(f, modes):
    assert not np.isfinite(derivative(f, *modes)(np.zeros(2))[0, 0])


@pytest.mark.parametrize("outer", ["reverse", "forward"])
def test_a_limit_has_a_derivative_by_other_inputs(outer):
    by_x = lambda w: xg.grad(lambda x: np.cos(w * np.sqrt(x)))(0.0)  # noqa: E731
    assert derivative(by_x, outer)(3.0) == pytest.approx(-3)


def distances(x, by_products):
    if by_products:
        squares = np.sum(x**2, 1)
        return np.sqrt(np.maximum(squares[:, None] + squares - 2 * x @ x.T, 0))
    return np.sqrt(np.sum((x[:, None] - x) ** 2, -1))


@pytest.mark.parametrize("modes", [("reverse",), ("forward",), *SECOND_ORDER], ids="-".join)
@pytest.mark.parametrize("kernel", [lambda r: r, lambda r: np.exp(-(r**2)), np.cos])
def test_the_zero_diagonal_of_a_distance_matrix_is_harmless(kernel, modes):
    x, pairs = np.array([[0.0, 1], [2, 0], [1, 3]]), np.triu_indices(3, 1)

    def off_diagonal(x):
        return 2 * kernel(np.sqrt(np.sum((x[pairs[0]] - x[pairs[1]]) ** 2, -1))).sum()

    expected = derivative(off_diagonal, *modes)(x)
    for by_products in {False, kernel(0.0) != 0 and len(modes) == 1}:
        found = derivative(lambda x, p=by_products: kernel(distances(x, p)).sum(), *modes)(x)
        assert_allclose(found, expected, atol=1e-12)


def test_looking_for_a_limit_calls_no_hook():
    x, seen = xg.tensor([0.0], requires_grad=True), []
    root = xg.sqrt(x)
    root.register_hook(seen.append)
    xg.cos(root).sum().backward()
    assert (len(seen), x.grad.item()) == (1, pytest.approx(-0.5))


def test_a_step_that_was_recorded_at_one_singular_point_notices_another():
    compiled = xg.compile(xg.grad(lambda x: np.cos(np.sqrt(x[0])) + np.cos(np.sqrt(x[1]))))
    for _ in range(5):
        compiled(np.array([0.0, 1.0]))
    assert_allclose(compiled(np.zeros(2)), [-0.5, -0.5])


@pytest.mark.parametrize("squared", [np.square, lambda y: y**2, lambda y: y * y])
def test_forward_mode_finds_the_limit_for_the_square_of_a_root(squared):
    def angles(points):
        unit = points / np.linalg.norm(points, axis=1, keepdims=True)
        return squared(np.arccos(np.clip(unit @ unit.T, -1, 1))).sum()

    points, angle = np.array([[1.0, 0.0], [0.6, 0.8]]), np.arccos(0.6)
    found = xg.jacobian(angles, mode="forward")(points)
    assert_allclose(found, 4 * angle * np.array([[0, -1], [-0.8, 0.6]]), atol=1e-6)
    assert xg.jvp(lambda x: squared(np.sqrt(3 * x)), (0.0,), (1.0,))[1] == 3
    assert xg.jvp(lambda x: squared(np.arccos(x)), (1.0,), (1.0,))[1] == -2
    found = xg.jvp(lambda x: squared(x ** np.array([0.5, 1, 2])), (0.0,), (1.0,))[1]
    assert found.tolist() == [1, 0, 0]


def test_a_pole_under_the_derivative_of_tanh():
    slope = xg.grad(lambda x: xg.grad(xg.tanh)(xg.sqrt(x)))  # 1 - tanh(sqrt(x))^2 is 1 - x + ...
    assert slope(xg.tensor(0.0)).item() == pytest.approx(-1)
