"""Distributions agree with PyTorch's, and their samples follow them, eager and compiled."""

import os

import numpy as np
import pytest
import torch
from scipy import stats

import xpgrad as xg
from xpgrad import distributions as D


def squashed(D, a, b):
    steps = [D.AffineTransform(a[:, None], b[:, None]), D.TanhTransform(), D.AffineTransform(1, -2)]
    return D.TransformedDistribution(D.Independent(D.Normal(a / 9, b / 9), 1), steps)


def gram(a, b):
    return a[:, None] * a + b[:, None] * b + (a[:, None] == a) * b


# Each takes two positive vectors of length 3.
FAMILIES = {
    "Normal": lambda D, a, b: D.Normal(a[:, None], b),
    "LogNormal": lambda D, a, b: D.LogNormal(a, b / 4),
    "Laplace": lambda D, a, b: D.Laplace(a, b),
    "Uniform": lambda D, a, b: D.Uniform(-a, b),
    "Exponential": lambda D, a, b: D.Exponential(a * b),
    "Gamma": lambda D, a, b: D.Gamma(a, b),
    "Beta": lambda D, a, b: D.Beta(a, b),
    "Dirichlet": lambda D, a, b: D.Dirichlet(a[:2, None] * b),
    "covariance": lambda D, a, b: D.MultivariateNormal(a[:2, None] * b, gram(a, b)),
    "precision": lambda D, a, b: D.MultivariateNormal(a, precision_matrix=gram(a, b)),
    "Bernoulli": lambda D, a, b: D.Bernoulli(a / (a + b)),
    "Bernoulli logits": lambda D, a, b: D.Bernoulli(logits=a - b),
    "Categorical": lambda D, a, b: D.Categorical(a[:2, None] + b),
    "Categorical logits": lambda D, a, b: D.Categorical(logits=a[:2, None] * b),
    "OneHotCategorical": lambda D, a, b: D.OneHotCategorical(logits=a - b),
    "Poisson": lambda D, a, b: D.Poisson(a * b),
    "Independent": lambda D, a, b: D.Independent(D.Normal(a[:2, None], b), 1).expand((4, 2)),
    "squashed": squashed,
    "sigmoid": lambda D, a, b: D.TransformedDistribution(D.Normal(a, b), D.SigmoidTransform()),
}
A, B = np.array([0.6, 1.3, 2.1]), np.array([1.7, 0.9, 0.8])
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


@pytest.fixture(autouse=True)
def seeded():
    xg.manual_seed(0)
    torch.manual_seed(0)


def quantities(D, family, a, b, x):
    p, q = family(D, a, b), family(D, a + 0.5, b * 1.5)
    calls = {
        "log_prob": lambda: p.log_prob(x),
        "entropy": p.entropy,
        "kl": lambda: D.kl_divergence(p, q),
        "mean": lambda: p.mean,
        "stddev": lambda: p.stddev,
    }
    return p, calls


@every_family
def test_formulas_and_gradients(family):
    ours = [xg.tensor(x, requires_grad=True) for x in (A, B)]
    theirs = [torch.tensor(x, requires_grad=True) for x in (A, B)]
    x = family(torch.distributions, *theirs).sample((5,))
    for name in ("log_prob", "entropy", "kl", "mean", "stddev"):
        p, calls = quantities(D, family, *ours, x.numpy())
        twin, their_calls = quantities(torch.distributions, family, *theirs, x)
        try:
            wanted = their_calls[name]()
        except NotImplementedError:
            continue
        if wanted.isnan().all() or (name == "kl" and type(p) is D.TransformedDistribution):
            continue  # a class number has no mean, and transformed distributions have no formula
        found = calls[name]()
        np.testing.assert_allclose(found.numpy(), wanted.detach(), 1e-8, 1e-10, strict=True)
        gradients = torch.autograd.grad(wanted.sum(), theirs, materialize_grads=True)
        for mine, gradient in zip(
            xg.autograd.grad(found.sum(), ours, materialize_grads=True), gradients, strict=True
        ):
            np.testing.assert_allclose(mine.numpy(), gradient, 1e-6, 1e-8, err_msg=name)
    assert (p.batch_shape, p.event_shape) == (twin.batch_shape, twin.event_shape)
    assert p.has_rsample == twin.has_rsample


@every_family
def test_samples_and_their_gradients(family):
    ours = [xg.tensor(x, "float32", requires_grad=True) for x in (A, B)]
    theirs = [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in (A, B)]
    p, twin = family(D, *ours), family(torch.distributions, *theirs)
    x, wanted = p.sample((2000,)), twin.sample((2000,)).numpy()
    assert (x.shape, x.dtype, x.requires_grad) == (wanted.shape, wanted.dtype, False)
    mix = np.random.default_rng(0).normal(size=x[0].size)  # a projection also sees correlations
    columns = [y.reshape(2000, -1) for y in (x.numpy(), wanted)]
    columns = [np.column_stack([y, y @ mix]) for y in columns]
    assert stats.ks_2samp(*columns, method="asymp").statistic.max() < 0.08
    if p.has_rsample:  # with the noise fixed, a sample is a smooth function of the parameters

        def draw(a, b):
            xg.manual_seed(1)
            return family(D, a, b).rsample((2,))

        assert xg.gradcheck(
            draw, (xg.tensor(A, requires_grad=True), xg.tensor(B, requires_grad=True))
        )


@every_family
def test_on_each_device(family, device):
    p, on_host = (
        family(D, xg.tensor(A, device=d), xg.tensor(B, device=d)) for d in (device, "cpu")
    )
    x = p.sample()
    assert x.device == xg.zeros(1, device=device).device
    np.testing.assert_allclose(p.log_prob(x).numpy(), on_host.log_prob(x.numpy()), 1e-8)


def test_a_compiled_step_draws_what_an_eager_one_does():
    names = FAMILIES if os.environ.get("XPGRAD_EXHAUSTIVE") else ["Normal", "Gamma", "Categorical"]

    def step(a, b):
        a.grad, draws, loss = None, [], 0
        for family in map(FAMILIES.get, names):
            p = family(D, a, b)
            draws.append(p.rsample((8,)) if p.has_rsample else p.sample((8,)))
            loss += p.log_prob(draws[-1]).sum()
            if type(p) is not D.TransformedDistribution:
                loss += D.kl_divergence(p, family(D, a + 0.5, b * 1.5)).sum()
        loss.backward()
        return [*draws, loss.detach(), a.grad]

    a, compiled, runs = xg.tensor(A, requires_grad=True), xg.compile(step), []
    for function in (step, compiled):
        xg.manual_seed(0)
        runs.append([function(a, xg.tensor(B + n / 1e9)) for n in range(4)])
    assert compiled.explain().variants == 1 and compiled.explain().recordings <= 2
    for eager, replayed, before in zip(runs[0][3], runs[1][3], runs[1][2], strict=True):
        np.testing.assert_allclose(replayed.numpy(), eager.numpy(), 1e-7)
        assert not np.allclose(replayed.numpy(), before.numpy())
    with pytest.raises(ValueError, match="scale to be positive"):
        compiled(a, xg.tensor(-B))


@pytest.mark.parametrize("rate", [0, 1e-3, 1, 30, 1e7])
def test_poisson_inverts_its_cdf_far_into_the_tails(rate):
    p, u = D.Poisson(xg.full(7, float(rate))), [2e-16, 1e-6, 0.1, 0.5, 0.9, 1 - 1e-4, 1 - 1e-5]
    p._uniform = lambda shape: xg.tensor(u)
    assert p.sample().tolist() == stats.poisson.ppf(u, rate).tolist()


def test_masked_and_impossible_classes():
    logits = xg.tensor([0.0, -np.inf, 0.0], requires_grad=True)
    p = D.Categorical(logits=logits)
    (p.entropy() + D.kl_divergence(p, p)).backward()
    assert p.entropy().item() == pytest.approx(np.log(2))
    np.testing.assert_allclose(logits.grad, 0, atol=1e-15)
    assert set(p.sample((99,)).tolist()) == {0, 2}
    assert D.kl_divergence(p, D.Categorical([1, 0, 0])).item() == np.inf
    assert D.kl_divergence(D.Bernoulli(0.5), D.Bernoulli(1.0)).item() == np.inf
    assert (
        D.kl_divergence(
            D.Bernoulli(0.5), D.Bernoulli(logits=xg.linspace(15, 200, 999, dtype="float32"))
        ).max()
        < 100
    )


def test_saturated_samples_keep_a_finite_density():
    policy = D.TransformedDistribution(D.Normal(30.0, 1.0), D.TanhTransform(cache_size=1))
    for p in (policy, D.Gamma(1e-3, 1), D.Beta(1e-3, 1e-3), D.Dirichlet([1e-4] * 3)):
        x = p.rsample((200,))
        assert x.dtype == xg.float32 and xg.isfinite(p.log_prob(x)).all()
    assert (x.max(-1) > 0.99).mean() > 0.95


def test_a_registered_divergence_goes_first():
    class Wide(D.Normal):
        pass

    assert D.kl_divergence(Wide(1, 1), D.Normal(0, 1)).item() == 0.5
    D.register_kl(Wide, D.Distribution)(lambda p, q: 7)
    assert D.kl_divergence(Wide(1, 1), D.Normal(0, 1)) == 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: D.Normal(np.nan, 1), "loc to be a number"),
        (lambda: D.Uniform(1, 1), "below high"),
        (lambda: D.Bernoulli(), "either"),
        (lambda: D.Bernoulli(0.5).log_prob(0.3), "0 or 1"),
        (lambda: D.Categorical([1, 1]).log_prob(-1), "a class"),
        (lambda: D.Dirichlet([1, 1]).log_prob([1.0]), "event"),
        (lambda: D.MultivariateNormal([0, 0], scale_tril=np.ones((2, 2))), "lower"),
        (lambda: D.MultivariateNormal([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: D.Categorical([-1, -2]), "at least 0"),
        (lambda: D.Categorical([0, 0]), "sum of probs"),
        (lambda: D.kl_divergence(D.Categorical([1]), D.Categorical([1, 2])), "classes"),
        (lambda: D.LogNormal(0, 1).log_prob(0), "positive"),
        (lambda: D.Poisson(1).rsample(), "use sample"),
        (lambda: D.kl_divergence(D.Normal(0, 1), D.Gamma(1, 1)), "register_kl"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        call()


@pytest.mark.parametrize("name", ["covariance_matrix", "precision_matrix"])
def test_the_gradient_of_a_symmetric_matrix_is_symmetric(name):
    def gradient(lib):
        matrix = lib.tensor(np.array([[2.0, 0.5], [0.5, 1.0]]), requires_grad=True)
        normal = lib.distributions.MultivariateNormal(lib.tensor(np.ones(2)), **{name: matrix})
        normal.log_prob(lib.tensor(np.array([0.0, 3.0]))).backward()
        return matrix.grad.numpy()

    np.testing.assert_allclose(gradient(xg), gradient(torch))


def test_missing_parts_of_pytorch_say_so():
    with pytest.raises(ImportError, match="no constraints: check parameters"):
        from xpgrad.distributions import constraints  # noqa: F401
    with pytest.raises(ImportError, match=r"use nn\.utils\.weight_norm"):
        from xpgrad.nn.utils.parametrizations import weight_norm  # noqa: F401
    with pytest.raises(AttributeError, match=r"no 'StudentT'.* Normal"):
        D.StudentT(1.0)
    with pytest.raises(NotImplementedError, match="Gamma has no cdf"):
        D.Gamma(1.0, 1.0).cdf(1.0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_parameters_of_16_bits_keep_small_probabilities_and_large_counts(dtype):
    probs = xg.asarray([0.0005, 0.9995], dtype)
    for rare in (D.Categorical(probs).log_prob(0), D.Bernoulli(probs).log_prob(1)[0]):
        assert rare.item() == pytest.approx(np.log(0.0005), 0.01)
    count = D.Poisson(xg.asarray(300, dtype)).log_prob(301)
    assert count.item() == pytest.approx(stats.poisson.logpmf(301, 300), 1e-3)
    xg.manual_seed(0)
    flat = D.Dirichlet(xg.ones(3, dtype))
    assert flat.log_prob(flat.sample((200,))).tolist() == pytest.approx([np.log(2)] * 200, 0.01)


def test_autocast_leaves_a_covariance_alone():
    matrix = np.float32([[1, 0.999], [0.999, 1]])
    with xg.amp.autocast("cpu"):
        precision = D.MultivariateNormal([0, 0], matrix).precision_matrix
    np.testing.assert_allclose(precision.numpy(), np.linalg.inv(matrix), 1e-3)
