"""Autograd, neural-network layers and optimizers for any Array API library.

To see how derivatives work, read `core/op.py`, `ops/pointwise.py` and `autodiff/reverse.py`.
"""

import importlib as _importlib
import typing as _typing
from math import e, inf, nan, pi

from xpgrad.adapters.numpy.native import get_num_threads, set_num_threads
from xpgrad import lazy_links as _lazy_links, mpi_exit as _mpi_exit, pickle_paths as _pickle_paths
from xpgrad.core.adapters import Device
from xpgrad.core.default_dtype import get_default_dtype, set_default_dtype
from xpgrad.core.devices import use
from xpgrad.core.dtypes import bool_ as bool
from xpgrad.core.dtypes import (
    complex64, complex128, float16, float32, float64, int8, int16, int32, int64,
    uint8, uint16, uint32, uint64,
)  # fmt: skip
from xpgrad.core.errors import CaptureError, DeviceError, FormatError, GradientError, ShapeError
from xpgrad.tensors import Tensor
from xpgrad.tensors.functions.creation import (
    astype, empty_like, full_like, ones_like, result_type, zeros_like,
)  # fmt: skip
from xpgrad.tensors.functions.public_creation import (
    arange, asarray, empty, eye, full, linspace, ones, tensor, zeros,
)  # fmt: skip
from xpgrad.transforms.custom_root import custom_root
from xpgrad.transforms.custom_vjp import *
from xpgrad.tensors.functions.dlpack import *
from xpgrad.tensors.functions.elementwise import *
from xpgrad.tensors.functions.inspection import *
from xpgrad.transforms.jacobians import *
from xpgrad.tensors.functions.manipulation import *
from xpgrad.tensors.functions.products import *
from xpgrad.tensors.functions.selection import *
from xpgrad.tensors.functions.sets import *
from xpgrad.tensors.functions.statistics import *
from xpgrad.tensors.functions.top_k import *
from xpgrad.transforms.grad import *
from xpgrad.tensors.pytorch_hints import PYTORCH_FUNCTIONS as _PYTORCH_FUNCTIONS
from xpgrad.tensors.functions.inspection import NamespaceInfo as __array_namespace_info__
from xpgrad.tensors.generator import Generator
from xpgrad.tensors.functions.random import (
    get_rng_state, initial_seed, manual_seed, multinomial, set_rng_state,
)  # fmt: skip
from xpgrad.tensors.sparse import SparseGradient
from xpgrad.tensors.tape import enable_grad, is_grad_enabled, no_grad

if _typing.TYPE_CHECKING:
    from xpgrad import amp, autograd, cuda, distributed, nn, optim, quantization, random, viz
    from xpgrad import distributions
    from xpgrad.formats.checkpoint import load, save
    from xpgrad.serving.serve import serve
    from xpgrad.viz.anomaly import detect_anomaly
    from xpgrad.viz.profiler import profile

__version__ = "0.1.0"
__array_api_version__ = "2025.12"

newaxis = None

_SUBMODULES = (
    "amp", "autograd", "cuda", "data", "distributed", "distributions", "fft", "linalg", "nn",
    "onnx", "optim", "quantization", "random", "special", "viz",
)  # fmt: skip
_FUNCTIONS = {
    **dict.fromkeys(("bincount", "convolve", "diag", "median"), "xpgrad.dropin.numpy.extras"),
    "compile": "xpgrad.compiler.frontend.compiled",
    "detect_anomaly": "xpgrad.viz.anomaly",
    "lift": "xpgrad.dropin.lift",
    "load": "xpgrad.formats.checkpoint",
    "profile": "xpgrad.viz.profiler",
    "save": "xpgrad.formats.checkpoint",
    "serve": "xpgrad.serving.serve",
}


def __getattr__(name: str) -> _typing.Any:
    """Load the rest on first use, so that `import xpgrad` stays quick."""
    if name in _SUBMODULES:
        return _importlib.import_module(f"xpgrad.{name}")
    if name in _FUNCTIONS:
        return getattr(_importlib.import_module(_FUNCTIONS[name]), name)
    if name == "bfloat16":
        return _importlib.import_module("xpgrad.core.dtypes").as_dtype(name)
    advice = f": use {_PYTORCH_FUNCTIONS[name]}" if name in _PYTORCH_FUNCTIONS else ""
    raise AttributeError(f"module 'xpgrad' has no attribute {name!r}{advice}")


def __dir__() -> list[str]:
    return [*globals(), *_SUBMODULES, *_FUNCTIONS]
