"""The one dispatch point: which kernel runs, and what an op costs."""

import sys

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.core.op import Op
from xpgrad.ops import elementary


def test_an_adapters_kernel_runs_unless_it_declines(device, monkeypatch):
    def kernel(x):
        return x + 100 if x.ndim else NotImplemented

    monkeypatch.setitem(device.adapter.kernels, elementary.sin, kernel)
    x = xg.zeros(1, device=device)
    assert (xg.sin(x).item(), xg.sin(x[0]).item()) == (100, 0)


def test_op_names_are_unique():
    with pytest.raises(ValueError, match="sin"):
        Op("sin")


def python_calls(length):
    x, calls = xg.tensor(np.ones(8), requires_grad=True), []
    sys.setprofile(lambda frame, event, argument: calls.append(event == "call"))
    try:
        y = x
        for _ in range(length):
            y = xg.sin(y) * 0.5 + x
        y.sum().backward()
    finally:
        sys.setprofile(None)
    return sum(calls)


def test_an_elementwise_op_costs_few_python_calls():
    python_calls(1)  # the first call loads the adapter
    per_op = (python_calls(20) - python_calls(10)) / 30
    assert per_op <= 15, "forward plus backward, and every op pays for each call"
