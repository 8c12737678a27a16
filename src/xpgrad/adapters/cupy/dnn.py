"""Convolution and attention through cuDNN Frontend: one cached plan for each shape and setting."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

from xpgrad.adapters.cupy import libraries
from xpgrad.adapters.cupy.graphs import is_capturing
from xpgrad.adapters.cupy.launch import bfloat16
from xpgrad.adapters.cupy.operands import empty
from xpgrad.core.boxes import Array, Shape
from xpgrad.core.dtypes import DType, float16, float32, uint8
from xpgrad.ops.conv_pool import Window

ALIGNMENT = 16  # bytes. The frontend tells cuDNN that every address is a multiple of this.
TYPE_NAMES = {float32: "FLOAT", float16: "HALF", bfloat16: "BFLOAT16"}

CudnnGraph: TypeAlias = Any  # the frontend's `pygraph`
Edge: TypeAlias = Any  # a tensor in that graph
TensorSpec = tuple[Shape, Shape, DType]  # shape, strides in bytes, dtype
# Adds an operation to a graph, given its input tensors and settings, and returns its outputs.
Operation = Callable[..., Sequence[Edge]]

_lock = threading.Lock()  # a handle serves one thread at a time
_captured: dict[int, object] = {}  # plans stay alive, as a CUDA graph may launch their kernels


def is_usable(x: Array) -> bool:
    """Whether cuDNN is installed, and takes the dtype and the GPU of `x`."""
    return x.dtype in TYPE_NAMES and supports(x.data.device_id) and libraries.cudnn() is not None


@cache
def supports(gpu: int) -> bool:
    """cuDNN 9.11 dropped the GPUs before sm_75, and finds that out only when it runs a plan."""
    import cupy

    return int(cupy.cuda.Device(gpu).compute_capability) >= 75


@cache
def _handle(gpu: int) -> int:
    return libraries.cudnn().create_handle()


def _geometry(window: Window) -> dict[str, Shape]:
    before, after = zip(*window.padding, strict=True)
    steps = {"stride": window.stride, "dilation": window.dilation}
    return {"pre_padding": before, "post_padding": after, **steps}


# cuDNN finds the number of groups from the channels of the image and of the filters.


def convolve(graph: CudnnGraph, x: Edge, weight: Edge, window: Window) -> Sequence[Edge]:
    return [graph.conv_fprop(image=x, weight=weight, **_geometry(window))]


def input_gradient(graph: CudnnGraph, g: Edge, weight: Edge, window: Window) -> Sequence[Edge]:
    return [graph.conv_dgrad(loss=g, filter=weight, **_geometry(window))]


def weight_gradient(graph: CudnnGraph, x: Edge, g: Edge, window: Window) -> Sequence[Edge]:
    return [graph.conv_wgrad(image=x, loss=g, **_geometry(window))]


def attend(
    graph: CudnnGraph, q: Edge, k: Edge, v: Edge, scale: float, causal: bool
) -> Sequence[Edge]:
    """The result, and each query's logsumexp of its scores, which backward needs."""
    return graph.sdpa(q=q, k=k, v=v, attn_scale=scale, use_causal_mask=causal, generate_stats=True)


def attend_backward(
    graph: CudnnGraph, q: Edge, k: Edge, v: Edge, out: Edge, g: Edge, sums: Edge, scale: float,
    causal: bool,
) -> Sequence[Edge]:  # fmt: skip
    return graph.sdpa_backward(
        q=q, k=k, v=v, o=out, dO=g, stats=sums, attn_scale=scale, use_causal_mask=causal
    )


def _graph(
    handle: int, operation: Operation, specs: Sequence[TensorSpec], inputs: int,
    settings: Sequence[object],
) -> CudnnGraph:  # fmt: skip
    """Build the graph. Tensors get ids from 1, in the order of `specs`: inputs, then outputs."""
    cudnn = libraries.cudnn()
    kinds = [getattr(cudnn.data_type, TYPE_NAMES[dtype]) for _, _, dtype in specs]
    steps = [[stride // dtype.itemsize for stride in strides] for _, strides, dtype in specs]
    single = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(
        io_data_type=kinds[0],
        intermediate_data_type=single,
        compute_data_type=single,
        handle=handle,
    )
    tensors = [
        graph.tensor(dim=specs[i][0], stride=steps[i], data_type=kinds[i], uid=i + 1)
        for i in range(inputs)
    ]
    for i, out in enumerate(operation(graph, *tensors, *settings), inputs):
        out.set_output(True).set_dim(specs[i][0]).set_stride(steps[i]).set_uid(i + 1)
        out.set_data_type(kinds[i])
    return graph


@lru_cache(1024)
def _plan(
    gpu: int, operation: Operation, specs: tuple[TensorSpec, ...], inputs: int,
    settings: tuple[object, ...], tf32: bool,
) -> tuple[CudnnGraph, int] | None:  # fmt: skip
    """A graph that is ready to run and the bytes of its workspace, or None if cuDNN cannot."""
    cudnn = libraries.cudnn()
    unwanted = [cudnn.numerical_note.DOWN_CONVERT_INPUTS]
    if specs[0][2] == float32 and not tf32:
        unwanted.append(cudnn.numerical_note.TENSOR_CORE)
    try:
        graph = _graph(_handle(gpu), operation, specs, inputs, settings)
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
    operation: Operation, inputs: Sequence[Array], outputs: Sequence[Array],
    settings: tuple[object, ...], strides_of: Callable[[Array], Shape],
) -> bool:  # fmt: skip
    """Fill in the outputs on the current stream, if cuDNN can.

    cuDNN infers a layout from the strides, so `strides_of` repairs those of axes of length 1.
    """
    import cupy

    arrays, gpu = (*inputs, *outputs), inputs[0].data.device_id
    addresses = {number: x.data.ptr for number, x in enumerate(arrays, 1)}
    if any(address % ALIGNMENT for address in addresses.values()):
        return False
    specs = tuple([(x.shape, strides_of(x), x.dtype) for x in arrays])
    with _lock:
        plan = _plan(gpu, operation, specs, len(inputs), settings, libraries.allow_tf32)
        if plan is None:
            return False
        try:
            workspace = empty(inputs[0], (max(plan[1], 1),), uint8)
        except MemoryError:  # our own kernels need less memory
            return False
        if is_capturing():
            _captured[id(plan)] = plan
        try:
            stream = cupy.cuda.get_current_stream().ptr
            libraries.cudnn().set_stream(handle=_handle(gpu), stream=stream)
            plan[0].execute(addresses, workspace.data.ptr, handle=_handle(gpu))
        except RuntimeError as error:
            libraries.warn_of_cudnn(error)
            return False
    return True
