"""The messages of the Open Inference Protocol (KServe v2), with Triton's binary tensors."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import as_dtype

# With binary tensors, a body is JSON followed by raw bytes. This header gives the JSON's length.
JSON_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {
    "bool": "BOOL", "bfloat16": "BF16", "float16": "FP16", "float32": "FP32", "float64": "FP64",
    "int8": "INT8", "int16": "INT16", "int32": "INT32", "int64": "INT64",
    "uint8": "UINT8", "uint16": "UINT16", "uint32": "UINT32", "uint64": "UINT64",
}  # fmt: skip
JSON_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}}  # by a dtype's kind

Json = dict[str, Any]
Arrays = dict[str, np.ndarray]


class RequestError(Exception):
    """The cause of a failed request, which the client gets to read, and its HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Spec:
    """The dtype and shape of an input or an output. A length of -1 may vary."""

    dtype: str
    shape: Shape

    def metadata(self, name: str) -> Json:
        return {"name": name, "datatype": DATATYPES[self.dtype], "shape": self.shape}


@dataclass
class Request:
    id: str | None
    inputs: Arrays
    outputs: dict[str, bool]  # the wanted outputs, and whether each is sent as raw bytes


def parse_request(
    body: bytes, json_length: str | None, inputs: dict[str, Spec], outputs: dict[str, Spec]
) -> Request:
    """Check an inference request against the model's inputs and outputs, and read its arrays."""
    message, raw = _split_body(body, json_length)
    arrays: Arrays = {}
    for name, entry in _by_name(_field(message, "inputs", list, []), inputs, "input").items():
        shape, dtype = _shape(entry, name, inputs[name]), as_dtype(inputs[name].dtype)
        size = _field(entry, "parameters", dict, {}).get("binary_data_size")
        if size is None:
            arrays[name] = _from_json(_field(entry, "data", list, []), name, shape, dtype)
        else:
            arrays[name] = _from_bytes(raw, size, name, shape, dtype)
            raw = raw[size:]
    if missing := [name for name in inputs if name not in arrays]:
        raise RequestError(f"The request lacks the inputs {missing}.")
    if raw:
        raise RequestError(f"The body ends with {len(raw)} bytes that belong to no input.")
    ordered = {name: arrays[name] for name in inputs}
    return Request(_field(message, "id", str, None), ordered, _wanted_outputs(message, outputs))


def _split_body(body: bytes, json_length: str | None) -> tuple[Json, memoryview]:
    text = str(len(body)) if json_length is None else json_length
    if not (text.isdecimal() and len(text) < 20 and (end := int(text)) <= len(body)):
        raise RequestError(f"{JSON_LENGTH} is {text!r:.40}, but the body has {len(body)} bytes.")
    try:
        message = json.loads(body[:end])
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(message, dict):
        raise RequestError('The body must be a JSON object with the key "inputs".')
    return message, memoryview(body)[end:]


def _field(message: Json, key: str, kind: type, default: Any) -> Any:
    if (value := message.get(key)) is not None and not isinstance(value, kind):
        raise RequestError(f'"{key}" must be {JSON_KINDS[kind]}, not {value!r:.40}.')
    return default if value is None else value


def _by_name(entries: list[Any], specs: dict[str, Spec], role: str) -> dict[str, Json]:
    named = {}
    for entry in entries:
        if not isinstance(entry, dict):
            raise RequestError(f"Each {role} must be a JSON object, not {entry!r:.40}.")
        if (name := _field(entry, "name", str, "")) not in specs:
            raise RequestError(f"The model has no {role} {name!r:.80}. It has {[*specs]}.")
        if name in named:
            raise RequestError(f"The {role} {name!r} appears twice.")
        named[name] = entry
    return named


def _wanted_outputs(message: Json, specs: dict[str, Spec]) -> dict[str, bool]:
    as_bytes = _field(_field(message, "parameters", dict, {}), "binary_data_output", bool, False)
    wanted = {}
    for name, entry in _by_name(_field(message, "outputs", list, []), specs, "output").items():
        parameters = _field(entry, "parameters", dict, {})
        if parameters.get("classification") or "shared_memory_region" in parameters:
            raise RequestError("This server supports neither classification nor shared memory.")
        wanted[name] = _field(parameters, "binary_data", bool, as_bytes)
    return wanted or dict.fromkeys(specs, as_bytes)


def _shape(entry: Json, name: str, spec: Spec) -> Shape:
    if (datatype := entry.get("datatype")) != DATATYPES[spec.dtype]:
        raise RequestError(
            f"The input {name!r} needs the datatype {DATATYPES[spec.dtype]}, not {datatype!r:.40}."
        )
    shape = _field(entry, "shape", list, [])
    if len(shape) != len(spec.shape) or not all(
        type(length) is int and (0 < length < 2**63 if needed == -1 else length == needed)
        for length, needed in zip(shape, spec.shape, strict=True)
    ):
        raise RequestError(
            f"The input {name!r} needs the shape {list(spec.shape)}, in which -1 stands for any "
            f"positive length, not {shape!r:.80}."
        )
    return tuple(shape)


def _from_json(data: list[Any], name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The protocol allows a flat list in row-major order, or lists that are nested by axis."""
    items = data
    if items and isinstance(items[0], list):
        items = [data]
        for length in shape:
            if not all(isinstance(row, list) and len(row) == length for row in items):
                raise RequestError(f"The nested data of {name!r} lacks the shape {list(shape)}.")
            items = [item for row in items for item in row]
    if len(items) != math.prod(shape):
        raise RequestError(
            f"The shape of {name!r} needs {math.prod(shape)} numbers, not {len(items)}."
        )
    allowed = JSON_TYPES.get(dtype.kind, {int, float})
    if not allowed.issuperset(map(type, items)):
        culprit = next(item for item in items if type(item) not in allowed)
        raise RequestError(f"{name!r} is {DATATYPES[dtype.name]}, but holds {culprit!r:.40}.")
    try:
        with np.errstate(over="raise"):
            exact = np.array(items, np.float64 if float in allowed else dtype)
            return exact.astype(dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise RequestError(f"A number in {name!r} does not fit {DATATYPES[dtype.name]}.") from None


def _from_bytes(raw: memoryview, size: int, name: str, shape: Shape, dtype: np.dtype) -> np.ndarray:
    needed = math.prod(shape) * dtype.itemsize
    if type(size) is not int or size != needed or len(raw) < needed:
        raise RequestError(
            f"The shape of {name!r} needs {needed} bytes, but binary_data_size is {size!r:.40}, "
            f"and the body has {len(raw)} left."
        )
    # A C kernel relies on a bool being 0 or 1, so other bytes are converted.
    stored = np.frombuffer(raw[:size], np.uint8 if dtype.kind == "b" else dtype)
    return (stored if np.little_endian else stored.byteswap()).astype(dtype).reshape(shape)


def format_response(model: str, request: Request, results: Arrays) -> tuple[bytes, dict[str, str]]:
    """The body and the headers of the answer."""
    entries, raw = [], []
    for name, as_bytes in request.outputs.items():
        array = results[name]
        entry = Spec(array.dtype.name, array.shape).metadata(name)
        if as_bytes:
            raw.append((array if np.little_endian else array.byteswap()).tobytes())
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = array.ravel().tolist()
        entries.append(entry)
    identity = {} if request.id is None else {"id": request.id}
    text = json.dumps({"model_name": model, **identity, "outputs": entries}).encode()
    if not raw:
        return text, {"Content-Type": "application/json"}
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    return b"".join([text, *raw]), headers
