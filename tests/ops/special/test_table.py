"""Every special function against SciPy: values on each device, and derivatives by differences."""

import numpy as np
import pytest
import scipy.special
from op_cases.table import complex_, integers, real
from support import derivatives
from support.derivatives import assert_same, in_single_precision, on

import xpgrad as xg
from xpgrad.core.boxes import Box
from xpgrad.core.op import OPS, Op


def between(low, high):
    return real(2, low=low, high=high)


def fixed(*numbers):
    return lambda rng: np.array(numbers)


ANY, POSITIVE, CHANCE, UNIT = between(-3, 3), between(0.4, 5), between(0.1, 0.9), between(-0.9, 0.9)
COUNT, TRIALS = integers(2, low=0, high=5), integers(2, low=5, high=9)
ORDER = integers(2, low=-2, high=4)
DOMAINS = {
    "cbrt cosdg cosm1 erf erfc erfcx exp2 exp10 expit expm1 exprel i0 i0e i1 i1e j0 j1 log_expit "
    "log_ndtr log_softmax logsumexp ndtr rgamma sinc sindg softmax softplus tandg": [ANY],
    "cotdg entr exp1 k0 k0e k1 k1e lambertw log1p loggamma y0 y1 ellipkm1": [POSITIVE],
    "digamma psi gamma gammaln gammasgn expi zetac": [fixed(-2.4, 3.3)],
    "erfinv ellipk ellipe": [UNIT],
    "erfcinv logit ndtri": [CHANCE],
    "ndtri_exp": [between(-5, -0.2)],
    "beta betaln chdtr chdtrc gammainc gammaincc kl_div poch rel_entr": [POSITIVE, POSITIVE],
    "binom": [between(3, 6), between(0.5, 3)],
    "boxcox boxcox1p huber powm1 pseudo_huber stdtr": [POSITIVE, ANY],
    "inv_boxcox inv_boxcox1p": [UNIT, UNIT],
    "xlogy xlog1py": [ANY, POSITIVE],
    "zeta": [between(1.5, 4), POSITIVE],
    "chdtri gammaincinv gammainccinv stdtrit": [between(2, 6), CHANCE],
    "betainc betaincc betaincinv betainccinv fdtr fdtrc gdtr gdtrc": [POSITIVE, POSITIVE, CHANCE],
    "fdtri gdtrix": [between(2, 6), between(2, 6), CHANCE],
    "iv ive jv kn yn yv": [ORDER, between(1, 5)],
    "kv kve": [ANY, between(1, 5)],
    "expn pdtr pdtrc polygamma": [COUNT, between(1, 5)],
    "pdtri": [COUNT, CHANCE],
    "radian": [ANY, ANY, ANY],
    "bdtr bdtrc bdtri nbdtr nbdtrc nbdtri": [COUNT, TRIALS, CHANCE],
    "eval_chebyc eval_chebys eval_chebyt eval_chebyu eval_legendre": [ORDER, UNIT],
    "eval_hermite eval_hermitenorm eval_laguerre": [COUNT, UNIT],
    "eval_sh_chebyt eval_sh_chebyu eval_sh_legendre": [COUNT, CHANCE],
    "eval_gegenbauer eval_genlaguerre": [COUNT, POSITIVE, UNIT],
    "eval_jacobi": [COUNT, POSITIVE, POSITIVE, UNIT],
}
NEED_SCIPY = {
    "airy dawsn erfi fresnel wofz wrightomega": [ANY],
    "sici spence": [POSITIVE],
    "owens_t": [ANY, ANY],
    "voigt_profile": [ANY, POSITIVE, POSITIVE],
    "ellipeinc ellipkinc": [ANY, integers(2, low=-3, high=1)],
    "hankel1 hankel2 spherical_in spherical_jn spherical_kn spherical_yn": [COUNT, between(1, 5)],
    "hyp0f1": [TRIALS, ANY],
    "hyp1f1": [ORDER, TRIALS, ANY],
    "hyperu": [ORDER, COUNT, between(1, 2)],
    "hyp2f1": [ORDER, COUNT, TRIALS, UNIT],
}
PORTABLE = " ".join(DOMAINS).split()
MAKERS = {n: makers for names, makers in (DOMAINS | NEED_SCIPY).items() for n in names.split()}
SMOOTH = [name for name in MAKERS if name != "gammasgn"]


def problem(name, seed=0, makers=None):
    rng = np.random.default_rng(seed)
    arrays = [make(rng) for make in makers or MAKERS[name]]
    function, reference = getattr(xg.special, name), getattr(scipy.special, name)
    if name in ("airy", "fresnel", "sici"):
        return lambda x: xg.stack(function(x)), lambda x: np.stack(reference(x)), arrays
    return function, reference, arrays


def test_every_function_has_a_row():
    assert {*MAKERS, "multigammaln"} == set(xg.special.__all__)


def test_every_op_is_differentiated(monkeypatch):
    traced, dispatch = set(), Op.__call__

    def recording(op, *args, **params):
        if any(isinstance(arg, Box) for arg in args):
            traced.add(op.name)
        return dispatch(op, *args, **params)

    monkeypatch.setattr(Op, "__call__", recording)
    for name in MAKERS:
        function, _, arrays = problem(name)
        function(*(xg.tensor(x * 1.0, requires_grad=True) for x in arrays))
    xg.special.polygamma(1, xg.tensor(1.0, requires_grad=True))
    assert {name for name in OPS if name.startswith("special.")} <= traced


@pytest.mark.parametrize("name", MAKERS)
def test_values(name):
    function, reference, arrays = problem(name)
    assert_same(function(*arrays), reference(*arrays), "cpu", 1e-12)


@pytest.mark.parametrize("name", PORTABLE)
def test_values_on_another_device(name, other_device):
    function, reference, arrays = problem(name)
    assert_same(function(*on(other_device, arrays)), reference(*arrays), other_device, 1e-11)


@pytest.mark.parametrize(
    "name", [n for n in MAKERS if all(x.dtype == float for x in problem(n)[2])]
)
def test_single_precision_stays_single(name):
    function, reference, arrays = problem(name)
    arrays = in_single_precision(arrays)
    (expected,) = in_single_precision([np.asarray(reference(*arrays))])
    assert_same(function(*arrays), expected, "cpu", 2e-5)


@pytest.mark.parametrize("name", SMOOTH)
def test_derivatives(name):
    function, reference, arrays = problem(name)
    derivatives.check_first_order(function, reference, arrays, xg.asarray(0).device)
    derivatives.check_second_order(function, reference, arrays, xg.asarray(0).device)


@pytest.mark.parametrize("name", ["gammainc", "betainc", "stdtr", "zeta", "boxcox", "erfcx", "k1"])
def test_rules_on_another_device(name, other_device):
    function, _, arrays = problem(name)
    gradient = xg.grad(lambda *x: function(*x).sum(), tuple(range(len(arrays))))
    for found, expected in zip(gradient(*on(other_device, arrays)), gradient(*arrays), strict=True):
        assert_same(found, expected, other_device, 1e-10)


@pytest.mark.parametrize("name", ["erf", "gammainc", "stdtr", "jv", "lambertw", "zeta", "exprel"])
def test_vmap(name):
    function, reference, _ = problem(name)
    examples, device = [problem(name, seed)[2] for seed in range(3)], xg.asarray(0).device
    derivatives.check_batching(function, examples, device)
    derivatives.check_batched_gradients(function, reference, examples, device)


@pytest.mark.parametrize(
    "name", ["erf", "erfcx", "log_ndtr", "gamma", "loggamma", "psi", "rgamma", "exp1", "lambertw"]
)
def test_complex_arguments(name):
    function, reference, arrays = problem(name, makers=[complex_(2)])
    assert_same(function(*arrays), reference(*arrays), "cpu", 1e-9)
    derivatives.check_first_order(function, reference, arrays, xg.asarray(0).device)
