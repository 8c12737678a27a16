"""`release1.pickle` is `pickle.dumps((sample(), outputs(sample())))` as of commit 7182fef."""

import pickle
from pathlib import Path

import numpy as np

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.nn import functional as F


def sample():
    xg.manual_seed(0)
    model = nn.Sequential(
        nn.utils.weight_norm(nn.Linear(2, 2)),
        nn.TransformerEncoderLayer(2, 1, 3, dropout=0.0, activation="gelu"),
        nn.utils.spectral_norm(nn.Linear(2, 2)),
    )
    optimizer = optim.AdamW(model.parameters())
    model(np.eye(2)).sum().backward()
    optimizer.step()
    functions = F.relu, F.normalize, xg.tanh, xg.sum, xg.flip, xg.linalg.svdvals, xg.fft.fft
    return model.eval(), xg.compile(nn.Linear(2, 1)), optimizer, functions


def outputs(parts):
    model, compiled, optimizer, functions = parts
    optimizer.step()
    x = xg.asarray([[1.0, -2.0], [0.5, 3.0]])
    return [f(x).numpy() for f in (model, compiled, *functions)]


def test_a_pickle_from_the_first_release_opens_and_computes_the_same():
    parts, expected = pickle.loads(Path(__file__).with_name("release1.pickle").read_bytes())
    for got, want in zip(outputs(parts), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
