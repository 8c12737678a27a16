"""Compare a device's fast kernels with the portable ops, run on the host in float64."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpgrad.core.adapters import Device, Kernels
from xpgrad.core.devices import host, use
from xpgrad.core.dtypes import DType, as_dtype, float64, is_floating
from xpgrad.selftest.cases import Case, cases_for
from xpgrad.tensors.functions.creation import tensor
from xpgrad.tensors.generator import Generator, drawing_from
from xpgrad.tensors.tensor import Tensor

# The error allowed, relative to the largest element. TF32 would fail float32's.
TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}


@dataclass
class Report:
    """`unused` lists the kernels that no case ran, such as the C kernels without a compiler."""

    ran: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)


@contextlib.contextmanager
def _with_kernels(device: Device, kernels: Kernels) -> Iterator[None]:
    own, device.adapter.kernels = device.adapter.kernels, kernels
    try:
        with use(device), warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)  # so that a broken cuDNN fails the test
            yield
    finally:
        device.adapter.kernels = own


def _watched(name: str, kernel: Callable[..., Any], report: Report) -> Callable[..., Any]:
    def call(*args: Any, **params: Any) -> Any:
        if (result := kernel(*args, **params)) is not NotImplemented:
            report.ran.add(name)
        return result

    return call


def _results(case: Case, device: Device, precision: DType, dtype: DType) -> list[np.ndarray]:
    """The result without and with the tape, then the gradients. Inputs round to `precision`."""

    def moved(x: np.ndarray) -> Tensor:
        return tensor(x.astype(precision).astype(dtype) if x.dtype == float64 else x, device=device)

    def run(inputs: list[Tensor]) -> Tensor:
        with drawing_from(Generator().manual_seed(0)):
            return case.function(*inputs)

    found = [run(list(map(moved, case.arrays)))]
    if case.has_gradient:
        inputs = [moved(x).requires_grad_(x.dtype == float64) for x in case.arrays]
        found.append(out := run(inputs))
        out.backward(moved(np.cos(np.arange(out.size)).reshape(out.shape)))
        found += [x.grad for x in inputs if x.grad is not None]
    return [x.numpy().astype(float64) if is_floating(x.dtype) else x.numpy() for x in found]


def _compare(case: Case, device: Device, kernels: Kernels, precision: DType) -> None:
    with _with_kernels(host(), {}):
        expected = _results(case, host(), precision, float64)
    with _with_kernels(device, kernels):
        found = _results(case, device, precision, precision)
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        what = "the result" if position < 2 else f"gradient {position - 1}"
        if ours.shape != theirs.shape:
            raise ValueError(f"{what} has shape {ours.shape}, not {theirs.shape}")
        size = np.abs(theirs).max() if theirs.dtype == float64 else 0
        error = np.abs(ours.astype(float64) - theirs).max()
        if not error <= TOLERANCES[precision.name] * size:
            raise ValueError(f"{what} is off by {error:.3g}, with values up to {size:.3g}")


def compare_kernels(device: Device) -> Report:
    report = Report()
    names = {key: key if isinstance(key, str) else key.name for key in device.adapter.kernels}
    kernels = {key: _watched(names[key], f, report) for key, f in device.adapter.kernels.items()}
    for case in cases_for(kernels):
        for precision in ["float32"] if device == host() else TOLERANCES:
            try:
                _compare(case, device, kernels, as_dtype(precision))
            except Exception as error:
                report.failures.append(
                    f"{case.name} in {precision}: {type(error).__name__}: {error}"
                )
    report.unused = set(names.values()) - report.ran
    return report
