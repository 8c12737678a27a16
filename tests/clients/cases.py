"""Gradients through libraries written for the standard, against central differences on NumPy.

This is a script, because SciPy reads SCIPY_ARRAY_API once, when it is imported.
"""

import array_api_extra as xpx
import einops.array_api as einops
import numpy as np
import opt_einsum
import sklearn
from scipy import fft, integrate, interpolate, signal, special, stats
from scipy.spatial.transform import Rotation
from sklearn import decomposition, linear_model, metrics, preprocessing

import xpgrad as xg

LABELS = np.array([0, 1, 2, 0, 1, 2])


def like(x, data):
    return x.__array_namespace__().asarray(data)


def minimum_phase(x):
    """It scales the real part of a spectrum in place."""
    taps = x.__array_namespace__().concat([x[:, 0], x[-2::-1, 0]])
    return signal.minimum_phase(taps, n_fft=64)


CASES = {
    "logsumexp": lambda x: special.logsumexp(x[:3], b=x[3:], axis=1),
    "betainc": lambda x: special.betainc(x[:, 0], x[:, 1], x[:, 2] / 2),
    "polygamma": lambda x: special.polygamma(1, x),
    "zscore": lambda x: stats.zscore(x, ddof=1),
    "welch_test": lambda x: stats.ttest_ind(x[:3], x[3:], equal_var=False).pvalue,
    "interval": lambda x: stats.ttest_1samp(x, 1.0).confidence_interval().low,
    "quantile": lambda x: stats.quantile(x, 0.3, axis=0, method="harrell-davis"),
    "simpson": lambda x: integrate.cumulative_simpson(x, axis=0),
    "autocorrelation": lambda x: fft.irfft(abs(fft.rfft(x, n=9)) ** 2, n=9),
    "envelope": lambda x: abs(signal.hilbert(x, axis=0)),
    "minimum_phase": minimum_phase,
    "zpk2tf": lambda x: signal.zpk2tf(x[:3, 0], x[:3, 1], 2.0)[0],
    "rbf": lambda x: interpolate.RBFInterpolator(x[:, :2], x[:, 2])(x[:3, 2:]),
    "rotation": lambda x: Rotation.from_quat(x).mean().as_euler("zyx"),
    "distances": lambda x: metrics.pairwise.euclidean_distances(x),
    "median": lambda x: metrics.median_absolute_error(x, x * x, multioutput="raw_values"),
    "bincount": lambda x: metrics.f1_score(
        like(x, LABELS), like(x, LABELS // 2), average=None, sample_weight=x[:, 0]
    ),
    "scaler": lambda x: preprocessing.StandardScaler().fit_transform(x),
    "pca": lambda x: decomposition.PCA(2, svd_solver="full").fit_transform(x),
    "ridge": lambda x: linear_model.Ridge(solver="svd").fit(x[:, :3], x[:, 3]).predict(x[:, 1:]),
    "einops": lambda x: einops.reduce(x, "(a b) c -> c a", "max", b=2),
    "opt_einsum": lambda x: opt_einsum.contract("ij,ij,kj->ki", x, x * x, x[:2]),
    "apply_where": lambda x: xpx.apply_where(x > 1, x - 1, lambda y: y**0.5, xpx.sinc),
}


def check(function):
    rng = np.random.default_rng(0)
    x, direction = rng.uniform(0.2, 1.8, (6, 4)), rng.normal(size=(6, 4))
    expected = function(x.copy())
    weights = rng.normal(size=expected.shape)
    ahead, behind = (function(x + h * direction) for h in (1e-6, -1e-6))
    value, pull_back = xg.vjp(function, x)
    np.testing.assert_allclose(value, expected, 1e-9, 1e-12)
    slope = np.sum(weights * (ahead - behind)) / 2e-6
    np.testing.assert_allclose(np.sum(pull_back(weights)[0] * direction), slope, 1e-6)


if __name__ == "__main__":
    sklearn.set_config(array_api_dispatch=True)
    for name, function in CASES.items():
        print(name, flush=True)
        check(function)
    check(lambda x: np.array(metrics.mean_squared_error(x, x * x)))  # it ends in float()
    print("all right")
