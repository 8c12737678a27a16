"""Sampled images, scattered data and weighted sums, against SciPy and its differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate, ndimage, special
from support.matrix_checks import check, normal

import xpgrad as xg
from xpgrad.dropin.scipy import substitute_for
from xpgrad.dropin.scipy.ndimage import PADDINGS

pytestmark = pytest.mark.filterwarnings("ignore:It is recommended to use mode")


@pytest.mark.parametrize("mode", PADDINGS)
@pytest.mark.parametrize("order", range(6))
def test_splines_have_scipys_values(mode, order):
    rng = np.random.default_rng(order)
    calls = [
        (ndimage.shift, [1.3, -0.6], {}),
        (ndimage.shift, [2.0, -17.0], {"prefilter": False}),
        (ndimage.zoom, [1.7, 0.6], {}),
        (ndimage.zoom, 1.6, {"grid_mode": True}),
        (ndimage.map_coordinates, rng.normal(size=(2, 40)) * 15, {}),
    ]
    for image in (rng.normal(size=(6, 7)), rng.normal(size=(1, 2))):
        for function, argument, options in calls:
            options |= {"order": order, "mode": mode, "cval": 2.0}
            got = substitute_for(function)(image, argument, **options)
            assert_allclose(got.numpy(), function(image, argument, **options), atol=1e-12)


def agrees_with_differences(f, *arrays):
    check(xg.lift(f), f, *arrays, routine="")


@pytest.mark.parametrize("mode", ["constant", "nearest", "reflect", "grid-wrap", "mirror"])
def test_shift_and_zoom_by_the_image_and_the_shift(mode):
    offset = np.array([0.4, -1.3])
    agrees_with_differences(lambda x, s: ndimage.shift(x, s, mode=mode), normal(4, 3), offset)
    agrees_with_differences(lambda x: ndimage.zoom(x, 1.5, order=4, mode=mode), normal(70, 3))


@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("rescale", [False, True])
def test_griddata_by_its_values(method, rescale):
    points = np.random.default_rng(0).random((12, 2)) * [1, 5]
    grid = tuple(np.meshgrid(np.linspace(0.2, 1.1, 4), [2.0, 3.0]))

    def f(values):
        return interpolate.griddata(points, values, grid, method, fill_value=0.0, rescale=rescale)

    values, columns = normal(12), [f(row) for row in np.eye(12)]
    assert_allclose(xg.vjp(xg.lift(f), values)[0], f(values), atol=1e-5)
    assert_allclose(xg.jacobian(xg.lift(f))(values), np.stack(columns, -1), atol=1e-5)
    with pytest.raises(xg.GradientError, match="points that are being differentiated"):
        xg.jacobian(xg.lift(lambda p: interpolate.griddata(p, values, grid, method)))(points)


@pytest.mark.parametrize("options", [{}, {"axis": 1}, {"axis": 0, "keepdims": True}])
def test_logsumexp_by_a_weight_of_zero(options):
    weights = np.array([[0.0, 2.0, 1.0], [1.0, 0.5, 0.0]])
    agrees_with_differences(lambda a: special.logsumexp(a, **options), normal(2, 3))
    agrees_with_differences(
        lambda a, b: special.logsumexp(a, b=b, **options), normal(2, 3), weights
    )
    agrees_with_differences(
        lambda a, b: special.logsumexp(a, b=-b, return_sign=True, **options)[0],
        normal(2, 3),
        weights,
    )


def test_logsumexp_drops_an_infinite_term_of_weight_zero():
    f = xg.lift(lambda a: special.logsumexp(a, b=[0.0, 1.0, 1.0]))
    value, gradient = xg.value_and_grad(f)(np.array([np.inf, 1000.0, 1000.0]))
    assert_allclose([value, *gradient], [1000 + np.log(2), 0, 0.5, 0.5])


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_gamma_draws_by_their_scale(generator):
    def f(scale):
        return generator(0).gamma([0.5, 3.0], scale, size=(2, 2))

    assert_allclose(xg.jacobian(xg.lift(f))(2.0), f(2.0) / 2)
    with pytest.raises(xg.GradientError, match="gamma"):
        xg.grad(xg.lift(lambda shape: generator(0).gamma(shape)))(2.0)
