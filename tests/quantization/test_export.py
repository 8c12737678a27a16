"""Quantized models in ONNX Runtime."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn
from xpgrad.quantization import quantize

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


class Tied(nn.Module):
    def __init__(self):
        self.table, self.inner = nn.Embedding(1001, 70), nn.Linear(70, 70)
        self.head = nn.Linear(70, 1001, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.inner(self.table(tokens) + self.table(xg.arange(3)))
        return self.head(x) + (x @ self.table.weight.T)


def exported(model, x, path):
    """The result without ONNX Runtime's rewrites, which round activations, and the operators."""
    xg.onnx.export(model, (x,), path, input_names=["x"])
    onnx.checker.check_model(path, full_check=True)
    runtime.InferenceSession(path).run(None, {"x": x})
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    found = runtime.InferenceSession(path, options).run(None, {"x": x})[0]
    return found, {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_dense_layers(bits, tmp_path):
    small, tokens, path = (
        quantize(Tied(), bits),
        np.array([[1000, 0, 5], [7, 7, 9]]),
        tmp_path / "m",
    )
    found, operators = exported(small, tokens, path)
    np.testing.assert_allclose(found, small.double()(tokens).numpy(), 1e-4, 1e-4)
    assert ("DequantizeLinear" in operators) == (bits < 16)
    assert path.stat().st_size < 1.25 * 1071 * 70 * max(bits, 8) / 8


def test_convolutions(tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 3, 9, 8), "float32")
    model = nn.Sequential(nn.Conv2d(3, 18, (3, 2), 2, 1), nn.BatchNorm2d(18), nn.ReLU()).eval()
    small = quantize(model, calibration=[x / 2])
    found, operators = exported(small, x, tmp_path / "m")
    np.testing.assert_allclose(found, small(x).numpy(), 0, 1e-5)
    assert "QuantizeLinear" in operators and "BatchNormalization" not in operators
