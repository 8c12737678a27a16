"""Parsing requests and finding a model's signature, without a server. See also on_loopback.py."""

import json
import threading

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn
from xpgrad.core.dtypes import as_dtype
from xpgrad.serving.model import ServedModel, evaluating, pickled
from xpgrad.serving.protocol import (
    DATATYPES,
    JSON_LENGTH,
    RequestError,
    Spec,
    format_response,
    parse_request,
)
from xpgrad.serving.signature import check_stateless, find_signature
from xpgrad.serving.worker import for_client

ROW, DROPOUT = np.zeros((1, 3), np.float32), nn.Dropout()


def parse(dtype="int8", raw=b"", message=(), **changes):
    entry = {"name": "x", "datatype": DATATYPES[dtype], "shape": [2, 1], "data": [1, 0]} | changes
    text = json.dumps({"inputs": [entry], **dict(message)}).encode()
    specs = {"x": Spec(dtype, (-1, 1))}
    return parse_request(text + raw, str(len(text)) if raw else None, specs, specs)


@pytest.mark.parametrize("dtype", DATATYPES)
def test_each_datatype_as_json_and_as_bytes(dtype):
    x = np.array([[np.iinfo(dtype).max if "int" in dtype else 1], [0]], as_dtype(dtype))
    binary = {"parameters": {"binary_data_output": True}, "id": "7"}
    for request in (
        parse(dtype, data=x.ravel().tolist()),
        parse(dtype, data=x.tolist()),
        parse(dtype, x.tobytes(), parameters={"binary_data_size": x.nbytes}),
    ):
        np.testing.assert_array_equal(request.inputs["x"], x, strict=True)
    entry = {"name": "x", "datatype": DATATYPES[dtype], "shape": [2, 1]}
    body, _ = format_response("m", request, {"x": x})
    assert json.loads(body) == {
        "model_name": "m",
        "outputs": [entry | {"data": x.ravel().tolist()}],
    }
    body, headers = format_response("m", parse(message=binary), {"x": x})
    end = int(headers[JSON_LENGTH])
    assert (json.loads(body[:end])["id"], body[end:]) == ("7", x.tobytes())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "y"}, "no input 'y'"),
        ({"datatype": "FP32"}, "needs the datatype INT8"),
        ({"shape": [1, 2]}, r"needs the shape \[-1, 1\]"),
        ({"shape": [0, 1], "data": []}, "positive length"),
        ({"shape": [10**12, 1]}, "needs 1000000000000 numbers"),
        ({"data": [1, 128]}, "does not fit INT8"),
        ({"dtype": "float16", "data": [1, 1e9]}, "does not fit FP16"),
        ({"data": [1, 0.5]}, "holds 0.5"),
        ({"dtype": "float32", "data": [1, "2"]}, "holds '2'"),
        ({"data": [[1, 2], []]}, "nested data"),
        ({"raw": b"a", "parameters": {"binary_data_size": 2}}, "needs 2 bytes"),
        ({"raw": b"abc", "parameters": {"binary_data_size": 2}}, "1 bytes that belong to no"),
        ({"message": {"inputs": []}}, r"lacks the inputs \['x'\]"),
        ({"message": {"outputs": [{"name": "x"}] * 2}}, "twice"),
        ({"message": {"id": 3}}, "must be a string"),
    ],
)
def test_a_bad_request_is_told_its_cause(changes, cause):
    with pytest.raises(RequestError, match=cause):
        parse(**changes)


def test_junk_in_any_field_is_accepted_or_explained():
    for junk in (None, -1, 1e99, 10**400, "a", [], [[]], [None], [{}], [[1], 2], {}, {"a": []}):
        fields = [{key: junk} for key in ("name", "datatype", "shape", "data", "parameters")]
        fields += [{"message": {key: junk}} for key in ("inputs", "outputs", "parameters")]
        for changes in (*fields, {"parameters": {"binary_data_size": junk}}, {"data": [junk, 1]}):
            try:
                assert parse("float32", **changes).inputs["x"].shape == (2, 1)
            except RequestError as error:
                assert error.status == 400
    for body, length in (
        (b"[" * 10**5, None),
        (b"\xff", None),
        (b"3", None),
        (b"{}", "9"),
        (b"{}", "-1"),
    ):
        with pytest.raises(RequestError, match=r"JSON|has 2 bytes"):
            parse_request(body, length, {}, {})


def signature_of(model, *args, **dynamic_axes):
    return find_signature(ServedModel(model, args), 8, dynamic_axes)


def test_names_and_shapes():
    def model(ids, extra, scale):
        return {"sum": ids.sum(1) * scale, "both": (ids, extra["mask"])}

    ids = np.ones((1, 4), np.int32)
    found = signature_of(model, ids, {"mask": xg.ones((1, 2), xg.bool)}, 0.5, ids=[1])
    assert found.can_batch
    assert found.inputs == {"ids": Spec("int32", (-1, -1)), "extra_mask": Spec("bool", (-1, 2))}
    assert {name: spec.shape for name, spec in found.outputs.items()} == {
        "output_sum": (-1,), "output_both_0": (-1, -1), "output_both_1": (-1, 2),
    }  # fmt: skip
    for rows in (2, 3), (9, 9):
        with pytest.raises(RequestError, match="same number of rows, at most 8"):
            found.check_rows({name: np.ones(n) for name, n in zip(found.inputs, rows, strict=True)})


@pytest.mark.parametrize(
    ("model", "example", "cause"),
    [
        (lambda x: x - x.mean(0), ROW, "other rows"),
        (lambda x: x / max(x.max(), 100), ROW, "other rows"),
        (lambda x: x + 0 * x.sum(), ROW, "other rows"),
        (lambda x: x + np.arange(len(x))[:, None], ROW, "other rows"),
        (lambda x: -x if (x == 13).any() else x, ROW, "other rows"),
        (lambda x: x + (x == 7).any(), np.ones(1, np.int8), "other rows"),
        (lambda x: x / len(x), ROW, "number of rows"),
        (lambda x: x * 2 if len(x) > 5 else x, ROW, "number of rows"),
        (lambda x: x.cumsum(0), np.ones(1, int), "other rows"),
        (nn.LSTM(3, 2), ROW[None], "a row for each"),
        (lambda x: x.sum(), ROW, "a row for each"),
        (nn.Linear(3, 2), ROW[0], "does not run on a batch"),
        (lambda x: x + 1, np.zeros(()), "does not run on a batch"),
    ],
)
def test_a_model_that_mixes_rows_is_not_batched(model, example, cause):
    with pytest.warns(RuntimeWarning, match=cause):
        assert not signature_of(model, example).can_batch


def test_a_model_may_report_its_batch_size_and_reject_values():
    def model(x):
        assert not (x == -1).any()
        return x > 1e300, np.full(len(x), len(x))

    assert signature_of(model, ROW.astype(float)).can_batch


def test_modules_are_tried_in_evaluation_mode_and_left_as_they_were():
    parts = {"net": nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())}
    parts["net"][0].eval()

    def model(x):
        return parts["net"](x)

    with evaluating(pickled(ServedModel(model, (ROW,)))[1]):
        assert signature_of(model, ROW).can_batch
    assert [layer.training for layer in parts["net"]] == [False, True, True]


@xg.compile
def compiled_by_name(x):
    return DROPOUT(x)


def test_compiled_models_keep_their_names_and_are_copied_whole():
    assert list(signature_of(xg.compile(nn.Linear(3, 2)), ROW).inputs) == ["input"]
    assert list(ServedModel(compiled_by_name, (ROW,)).example) == ["x"]
    for model in (compiled_by_name, lambda x: compiled_by_name(x)):
        assert pickled(ServedModel(model, (ROW,)))[1] == [DROPOUT]


def test_a_model_that_remembers_a_request_is_refused_and_a_random_one_is_not():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.hidden = nn.GRUCell(3, 2), None

        def forward(self, x):
            self.hidden = self.cell(x, self.hidden)
            return self.hidden

    with pytest.raises(ValueError, match="output depends on the model's previous call"):
        check_stateless(pickled(ServedModel(Stream(), (ROW,)))[0])
    generator = np.random.default_rng(0)
    for function in (lambda x: x + generator.random(), lambda x: x + np.random.random()):
        check_stateless(pickled(ServedModel(function, (ROW,)))[0])


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (FileNotFoundError(2, "No such file", "weights/a.npy"), "No such file"),
        (ValueError("Cannot load /srv/models/a.npz now"), "Cannot load <path> now"),
        (RuntimeError(r"at 'C:\models\a.py'"), "at '<path>'"),
        (ValueError("needs a/b/c, x / y and (n)/2/3"), "needs a/b/c, x / y and (n)/2/3"),
    ],
)
def test_a_client_is_told_no_path_of_the_servers(error, told):
    assert for_client(error) == f"The model raised {type(error).__name__}: {told}"


def test_what_cannot_be_served_is_refused_before_listening():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(0.0)

        def forward(self, x):
            self.total += x.sum()
            return x + self.total

    lock = threading.Lock()
    with pytest.raises(ValueError, match="changes its buffer total"):
        xg.serve(Counter(), (ROW,), port=0)
    with pytest.raises(TypeError, match=r"cannot copy the model.*lock"):
        xg.serve(lambda x: x + lock.locked(), (ROW,), port=0)
    with pytest.raises(TypeError, match="no datatype for output"):
        xg.serve(lambda x: x * 1j, (ROW,), port=0)
    with pytest.raises(ValueError, match="Two outputs would both be named 'output_a_b'"):
        xg.serve(lambda x: {"a_b": x, "a": {"b": -x}}, (ROW,), port=0)
    for option, value in ("api_key", ""), ("name", "a/b"), ("max_queue", 0):
        with pytest.raises(ValueError, match=option):
            xg.serve(nn.ReLU(), (ROW,), port=0, **{option: value})


def test_a_result_that_loses_its_batch_axis_for_a_lone_row_is_not_batched():
    with pytest.warns(RuntimeWarning, match="does not have a row for each row"):
        assert not find_signature(ServedModel(lambda x: x.squeeze(), (ROW,)), 16, {}).can_batch


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_quantized_model_is_batched(bits):
    layers = nn.Linear(3, 40), nn.LayerNorm(40), nn.Linear(40, 5)
    model = xg.quantization.quantize(nn.Sequential(*layers), bits)
    assert find_signature(ServedModel(model, (ROW,)), 16, {}).can_batch
