"""`jacobian`, `hessian`, `hvp` and `gradcheck`, against PyTorch and SciPy."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import torch
from numpy.testing import assert_allclose

import xpgrad as xg

modes = pytest.mark.parametrize("mode", ["reverse", "forward"])
rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, 3)), rng.normal(size=3)


def two_results(lib, a, b):
    return lib.tanh(a * b), lib.sin(a @ b).sum()


def rosenbrock(x, steepness=100.0):
    return (steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


@modes
def test_jacobian_of_several_results_by_several_inputs(mode, device):
    inputs = xg.asarray(A, device=device), xg.asarray(B, device=device)
    found = xg.jacobian(lambda a, b: two_results(xg, a, b), (0, 1), mode=mode)(*inputs)
    expected = torch.func.jacrev(lambda a, b: two_results(torch, a, b), (0, 1))(
        torch.tensor(A), torch.tensor(B)
    )
    for row, expected_row in zip(found, expected, strict=True):
        for block, expected_block in zip(row, expected_row, strict=True):
            assert block.shape == expected_block.shape
            assert_allclose(block.numpy(), expected_block.numpy())


@modes
def test_jacobian_of_trees_with_aux_and_constant_results(mode):
    def f(p):
        return {"twice": 2 * p["x"], "one": 1.0}, ("label", p["x"] + 1)

    found, (label, aux) = xg.jacobian(f, has_aux=True, mode=mode)({"x": B, "unused": 2.0})
    assert type(aux) is type(found["twice"]["x"]) is np.ndarray
    assert label == "label"
    assert_allclose(aux, B + 1)
    assert_allclose(found["twice"]["x"], 2 * np.eye(3))
    assert found["twice"]["unused"].tolist() == found["one"]["x"].tolist() == [0, 0, 0]


@modes
def test_jacobian_of_complex_results_and_empty_arrays(mode):
    assert_allclose(
        xg.jacobian(lambda x: xg.exp(1j * x), mode=mode)(B), np.diag(1j * np.exp(1j * B))
    )
    assert xg.jacobian(lambda x: x[:0], mode=mode)(B).shape == (0, 3)
    assert xg.jacobian(xg.sum, mode=mode)(np.ones(0)).shape == (0,)


@modes
def test_jacobian_sees_one_random_draw(mode):
    def f(x):
        noise = xg.random.normal(size=3)
        return x * noise, noise

    found, noise = xg.jacobian(f, has_aux=True, mode=mode)(B)
    assert_allclose(found, np.diag(noise))


@modes
def test_jacobian_nests_and_follows_branches_and_writes(mode):
    def f(x):
        y = x * x
        y[0] = x[1] if x[1] > -9 else 0
        return y

    expected = np.diag(2 * B)
    expected[0] = [0, 1, 0]
    assert_allclose(xg.jacobian(f, mode=mode)(B), expected)
    jacobians = xg.vmap(xg.jacobian(xg.sin, mode=mode))(A)
    assert_allclose(jacobians, [np.diag(np.cos(row)) for row in A])
    assert_allclose(xg.grad(lambda x: xg.jacobian(xg.sin, mode=mode)(x).sum())(B), -np.sin(B))


def test_jacobian_refuses_what_has_none():
    with pytest.raises(TypeError, match="complex"):
        xg.jacobian(xg.sin)(1j)
    with pytest.raises(TypeError, match=r"1\.0 for 1"):
        xg.hessian(rosenbrock)([1, 2])
    with pytest.raises(ValueError, match="'fwd'"):
        xg.jacobian(xg.sin, mode="fwd")


@pytest.mark.parametrize("kind", [np.array, list, pd.Series])
def test_hessian_and_its_products(kind):
    x, v = kind(B.tolist()), kind(A[0].tolist())
    assert_allclose(xg.hessian(rosenbrock)(x), scipy.optimize.rosen_hess(B))
    assert_allclose(xg.hvp(rosenbrock)(x, v), scipy.optimize.rosen_hess_prod(B, A[0]))


def test_hessian_by_two_arguments_with_aux():
    def f(a, b):
        return a**2 * b, a + b

    ((aa, ab), (ba, bb)), aux = xg.hessian(f, (0, 1), has_aux=True)(3.0, 5.0)
    assert (aa, ab, ba, bb, aux) == (10, 6, 6, 0, 8)
    assert xg.hvp(f, (0, 1), has_aux=True)(3.0, (1.0, 2.0), 5.0) == ((22, 6), 8)


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP", "Newton-CG", "trust-exact"])
def test_scipy_minimizes_with_our_derivatives(method):
    second = {
        "Newton-CG": {"hessp": xg.hvp(rosenbrock)},
        "trust-exact": {"hess": xg.hessian(rosenbrock)},
    }
    result = scipy.optimize.minimize(
        xg.value_and_grad(rosenbrock),
        [0, 0, 0],
        (10.0,),
        method,
        jac=True,
        **second.get(method, {}),
    )
    assert_allclose(result.x, 1, atol=2e-3)


def test_gradcheck_passes_right_derivatives(device):
    a = xg.asarray(A, xg.float32, device=device)
    assert xg.gradcheck(lambda a, b: two_results(xg, a, b), a, xg.asarray(B, device=device))
    assert xg.gradcheck(lambda z, n, name: z.conj() * z**n, (B + 1j, 2, "name"))


def test_gradcheck_names_the_wrong_entry():
    with pytest.raises(xg.GradientError, match=r"result 0\[1\] by input 1\[1\] is 2, .* give 4"):
        xg.gradcheck(lambda a, b: a + b * b.detach(), 1.0, [0.0, 2.0])
    with pytest.raises(xg.GradientError, match="imag"):
        xg.gradcheck(lambda z: z.real + z.imag.detach(), 1j)
    with pytest.raises(TypeError, match="floating-point"):
        xg.gradcheck(xg.sin, [1, 2])
