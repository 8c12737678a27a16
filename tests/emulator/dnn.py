"""cuDNN: the installed frontend and library validate and build each graph, and PyTorch runs it.

Only execution plans need a GPU. Those calls are checked against the frontend's signatures.
"""

import inspect
import itertools
import re
from types import SimpleNamespace

import cudnn
import ml_dtypes
import numpy as np
import torch
from torch.nn import functional as F

from emulator.cublas import to_tf32
from emulator.machine import KernelFault, machine
from emulator.runtime import get_current_stream, getDevice, memory_at

TYPES = {"FLOAT": np.float32, "HALF": np.float16, "BFLOAT16": ml_dtypes.bfloat16}
STEPS = (
    "validate",
    "build_operation_graph",
    "create_execution_plans",
    "check_support",
    "build_plans",
)
WORKSPACE_BYTES = 4096

handles = {}
_numbers = itertools.count(1 << 12, 64)


def require(condition, message):
    if not condition:
        raise KernelFault(f"cuDNN would refuse this call, or misbehave: {message}")


def create_handle():
    machine.wait("cudnnCreate")
    handles[number := next(_numbers)] = SimpleNamespace(gpu=getDevice(), stream=0)
    return number


def set_stream(handle, stream):
    require(re.match(r"set_stream\(handle: int, stream: int\)", cudnn.set_stream.__doc__), "names")
    handles[handle].stream = stream


def _convolution(x, w, pre_padding, post_padding, stride, dilation):
    borders = [n for pair in zip(pre_padding[::-1], post_padding[::-1], strict=True) for n in pair]
    convolve = {4: F.conv2d, 5: F.conv3d}[x.ndim]
    return convolve(F.pad(x, borders), w, None, stride, 0, dilation, x.shape[1] // w.shape[1])


def _gradient(function, shape, g):
    """Of a linear function."""
    return torch.autograd.functional.vjp(function, g.new_zeros(shape), g)[1]


def _scores(q, k, attn_scale, use_causal_mask):
    scores = attn_scale * q @ k.mT
    seen = torch.ones(scores.shape[-2:], dtype=bool)
    return scores.masked_fill(~seen.tril() if use_causal_mask else ~seen, -torch.inf)


class Reference:
    """Each operation, given the shapes of its results."""

    def conv_fprop(shapes, image, weight, **window):
        return [_convolution(image, weight, **window)]

    def conv_dgrad(shapes, loss, filter, **window):
        return [_gradient(lambda x: _convolution(x, filter, **window), shapes[0], loss)]

    def conv_wgrad(shapes, image, loss, **window):
        return [_gradient(lambda w: _convolution(image, w, **window), shapes[0], loss)]

    def sdpa(shapes, q, k, v, generate_stats, **options):
        scores = _scores(q, k, **options)
        return scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True)

    def sdpa_backward(shapes, q, k, v, o, dO, stats, **options):
        """It trusts the result and the statistics that it is given, as the real one does."""
        p = (_scores(q, k, **options) - stats).exp()
        ds = options["attn_scale"] * p * (dO @ v.mT - (dO * o).sum(-1, keepdim=True))
        return ds @ k, ds.mT @ q, p.mT @ dO


def _described(tensor):
    """A tensor as it was given: the frontend goes on to transpose some in place."""
    fields = {name: getattr(tensor, f"get_{name}")() for name in ("uid", "dim", "stride")}
    return SimpleNamespace(dtype=np.dtype(TYPES[tensor.get_data_type().name]), **fields)


def _array(tensor, addresses):
    dtype, address = tensor.dtype, addresses[tensor.uid]
    require(address % 16 == 0, "an address that is not aligned to 16 bytes")
    strides = [stride * dtype.itemsize for stride in tensor.stride]
    return np.ndarray(tensor.dim, dtype, memory_at(address), 0, strides)


def _check_layouts(name, tensors):
    if name.startswith("conv"):  # all packed, and all NCHW or all NHWC
        rank = len(tensors[0].dim)

        def is_packed(tensor, order):
            sizes = np.array(tensor.dim)[order]
            strides = np.array(tensor.stride)[order]
            return list(strides) == [sizes[i + 1 :].prod() for i in range(rank)]

        orders = [*range(rank)], [0, *range(2, rank), 1]
        require(any(all(is_packed(x, order) for x in tensors) for order in orders), "mixed layouts")
    else:
        wide = [x.stride for x in tensors if x.dim[3] > 1]
        require(
            all(s[3] == 1 and all(n > 0 and n % 8 == 0 for n in s[:3]) for s in wide), "strides"
        )


class pygraph:
    has_plans = True

    def __init__(self, *, handle, **options):
        self._gpu, self._steps, self._unwanted = handles[handle].gpu, [], []
        self._real = cudnn.pygraph(handle=0, sm_version=90, **options)
        self.tensor = self._real.tensor

    def __getattr__(self, name):
        real = getattr(self._real, name)

        def operation(**arguments):
            results = real(**arguments)
            self._operation = name, arguments, results if isinstance(results, list) else [results]
            return results

        def step(*args):
            require(STEPS[len(self._steps)] == name, f"{name} after {self._steps}")
            self._steps.append(name)
            if name == "validate":
                _, arguments, results = self._operation
                given = {key: x for key, x in arguments.items() if isinstance(x, cudnn.tensor)}
                self._inputs = {key: _described(x) for key, x in given.items()}
                self._outputs = list(map(_described, results))
            if name in STEPS[:2]:
                real(*args)
            elif name == "create_execution_plans":  # its heuristics crash without a GPU
                require("arg0: list[cudnn._compiled_module.heur_mode])" in real.__doc__, name)
                require(all(isinstance(mode, cudnn.heur_mode) for mode in list(*args)), name)
            else:
                require(not args, f"arguments for {name}")
            if name == "check_support" and not self.has_plans:
                raise cudnn.cudnnGraphNotSupportedError("No plan")

        return step if name in STEPS else operation

    def deselect_numeric_notes(self, notes):
        require(self._steps[-1] == "create_execution_plans", "a filter that has no plans to see")
        cudnn.pygraph(handle=0).deselect_numeric_notes(notes)
        self._unwanted += notes

    def get_workspace_size(self):
        require(self._real.get_workspace_size and len(self._steps) == len(STEPS), "no plan")
        return WORKSPACE_BYTES

    def execute(self, addresses, workspace, handle):
        inspect.signature(self._real.execute).bind(addresses, workspace, handle=handle)
        require(all(type(x) is int for x in (*addresses, *addresses.values(), workspace)), "types")
        require(handles[handle].gpu == self._gpu == getDevice(), "the wrong GPU")
        require(handles[handle].stream == get_current_stream().ptr, "not the current stream")
        require(len(memory_at(workspace)) >= WORKSPACE_BYTES, "too small a workspace")
        (name, arguments, _), tensors, results = self._operation, self._inputs, self._outputs
        machine.launched(f"cudnn.{name}")
        _check_layouts(name, [*tensors.values(), *results])
        inputs = {key: _array(tensor, addresses) for key, tensor in tensors.items()}
        outputs = [_array(tensor, addresses) for tensor in results]
        machine.enqueue(lambda: self._compute(name, arguments, inputs, outputs))

    def _compute(self, name, arguments, inputs, outputs):
        for key, x in inputs.items():
            if x.dtype == np.float32 and name.startswith("conv"):
                x = x if cudnn.numerical_note.TENSOR_CORE in self._unwanted else to_tf32(x)
            arguments = arguments | {key: torch.from_numpy(x.astype(np.float64, order="C"))}
        found = getattr(Reference, name)([x.shape for x in outputs], **arguments)
        for out, values in zip(outputs, found, strict=True):
            require(values.shape == out.shape, "a result of another shape")
            with np.errstate(all="ignore"):
                out[...] = values.numpy()


REAL = "__version__ backend_version cudnnGraphNotSupportedError data_type heur_mode numerical_note"
OWN = {item.__name__: item for item in (create_handle, set_stream, pygraph)}
package = SimpleNamespace(**{name: getattr(cudnn, name) for name in (*REAL.split(), *OWN)} | OWN)
