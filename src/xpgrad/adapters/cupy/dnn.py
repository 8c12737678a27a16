"""Convolution and attention through cuDNN Frontend: one graph and plan for each kind of call."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from xpgrad.adapters.cupy import libraries
from xpgrad.adapters.cupy.graphs import is_capturing
from xpgrad.adapters.cupy.launch import bfloat16, empty
from xpgrad.core.boxes import Array, Shape
from xpgrad.core.dtypes import DType, float16, float32, uint8
from xpgrad.ops.conv_pool import Window

ALIGNMENT = 16  # of every address, as the frontend promises cuDNN
TYPE_NAMES = {float32: "FLOAT", float16: "HALF", bfloat16: "BFLOAT16"}

Form = tuple[Shape, Shape, DType]  # shape, strides in bytes, dtype
# Adds an operation to a graph, given its input tensors and settings, and returns its outputs.
Operation = Callable[..., Sequence[Any]]

_lock = threading.Lock()  # a handle serves one thread at a time
_captured: dict[int, Any] = {}  # plans own their kernels, which a CUDA graph may launch at any time


def is_usable(x: Array) -> bool:
    """Whether cuDNN is installed, and takes the dtype and the GPU of `x`."""
    return x.dtype in TYPE_NAMES and supports(x.data.device_id) and libraries.cudnn() is not None


@cache
def supports(gpu: int) -> bool:
    """cuDNN 9.11 dropped the GPUs before sm_75, and finds that out only when it runs a plan."""
    import cupy

    return int(cupy.cuda.Device(gpu).compute_capability) >= 75


@cache
def _handle(card: int) -> int:
    return libraries.cudnn().create_handle()


def _geometry(window: Window) -> dict[str, Any]:
    before, after = zip(*window.padding, strict=True)
    steps = {"stride": window.stride, "dilation": window.dilation}
    return {"pre_padding": before, "post_padding": after, **steps}


# cuDNN finds the number of groups from the channels of the image and of the filters.


def convolve(graph: Any, x: Any, weight: Any, window: Window) -> Sequence[Any]:
    return [graph.conv_fprop(image=x, weight=weight, **_geometry(window))]


def input_gradient(graph: Any, g: Any, weight: Any, window: Window) -> Sequence[Any]:
    return [graph.conv_dgrad(loss=g, filter=weight, **_geometry(window))]


def weight_gradient(graph: Any, x: Any, g: Any, window: Window) -> Sequence[Any]:
    return [graph.conv_wgrad(image=x, loss=g, **_geometry(window))]


def attend(graph: Any, q: Any, k: Any, v: Any, scale: float, causal: bool) -> Sequence[Any]:
    """The result, and each query's log of the sum of exp(score)."""
    return graph.sdpa(q=q, k=k, v=v, attn_scale=scale, use_causal_mask=causal, generate_stats=True)


def attend_backward(
    graph: Any, q: Any, k: Any, v: Any, out: Any, g: Any, sums: Any, scale: float, causal: bool
) -> Sequence[Any]:
    return graph.sdpa_backward(
        q=q, k=k, v=v, o=out, dO=g, stats=sums, attn_scale=scale, use_causal_mask=causal
    )


def _graph(
    handle: int, operation: Operation, forms: Sequence[Form], inputs: int, settings: Sequence[Any]
) -> Any:
    """Its tensors are numbered from 1, in the order of `forms`: inputs, then outputs."""
    cudnn = libraries.cudnn()
    kinds = [getattr(cudnn.data_type, TYPE_NAMES[dtype]) for _, _, dtype in forms]
    steps = [[stride // dtype.itemsize for stride in strides] for _, strides, dtype in forms]
    single = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=kinds[0],
        intermediate_data_type=single,
        compute_data_type=single,
        handle=handle,
    )
    tensors = [
        graph.tensor(dim=forms[i][0], stride=steps[i], data_type=kinds[i], uid=i + 1)
        for i in range(inputs)
    ]
    for i, out in enumerate(operation(graph, *tensors, *settings), inputs):
        out.set_output(True).set_dim(forms[i][0]).set_stride(steps[i]).set_uid(i + 1)
        out.set_data_type(kinds[i])
    return graph


@lru_cache(1024)
def _plan(
    card: int,
    operation: Operation,
    forms: tuple[Form, ...],
    inputs: int,
    settings: tuple[Any, ...],
    tf32: bool,
) -> tuple[Any, int] | None:
    """A graph that is ready to run and the bytes of its workspace, or None if cuDNN has none."""
    cudnn = libraries.cudnn()
    unwanted = [cudnn.numerical_note.DOWN_CONVERT_INPUTS]
    if forms[0][2] == float32 and not tf32:
        unwanted.append(cudnn.numerical_note.TENSOR_CORE)
    try:
        graph = _graph(_handle(card), operation, forms, inputs, settings)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes(unwanted)
        graph.check_support()
        graph.build_plans()
    except cudnn.cudnnGraphNotSupportedError:
        return None
    except RuntimeError as error:
        libraries.warn_of_cudnn(error)
        return None
    return graph, graph.get_workspace_size()


def run(
    operation: Operation,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    settings: tuple[Any, ...],
    strides_of: Callable[[Any], Shape],
) -> bool:
    """Fill in the outputs on the current stream, if cuDNN can.

    An axis of length 1 may have any stride, but cuDNN tells layouts by them: hence `strides_of`.
    """
    import cupy

    arrays, card = (*inputs, *outputs), inputs[0].data.device_id
    addresses = {number: x.data.ptr for number, x in enumerate(arrays, 1)}
    if any(address % ALIGNMENT for address in addresses.values()):
        return False
    forms = tuple([(x.shape, strides_of(x), x.dtype) for x in arrays])
    with _lock:
        plan = _plan(card, operation, forms, len(inputs), settings, libraries.allow_tf32)
        if plan is None:
            return False
        try:
            workspace = empty(inputs[0], (max(plan[1], 1),), uint8)
        except MemoryError:  # our own kernels work in pieces
            return False
        if is_capturing():
            _captured[id(plan)] = plan
        try:
            stream = cupy.cuda.get_current_stream().ptr
            libraries.cudnn().set_stream(handle=_handle(card), stream=stream)
            plan[0].execute(addresses, workspace.data.ptr, handle=_handle(card))
        except RuntimeError as error:
            libraries.warn_of_cudnn(error)
            return False
    return True
