"""Stream capture: the emulator follows CUDA's rules, and a `CapturedGraph` keeps its memory."""

import cupy
import numpy as np
import pytest
from emulator import KernelFault

from xpgrad.adapters.cupy import pointwise, products
from xpgrad.adapters.cupy.graphs import CapturedGraph, is_capturing


def test_captured_work_runs_only_when_launched():
    x, eye = cupy.ones((4, 4), np.float32), cupy.eye(4, dtype=np.float32)
    products.matrix_product(x, eye)  # which makes the handle
    factor = np.float32(2)

    def work():
        x[...] += 1
        return products.matrix_product(pointwise.activate("Relu", x * factor), eye)

    recording = CapturedGraph(work)
    out, factor = recording.take_result(), np.float32(100)
    assert x.get().max() == 1
    for expected in (4, 6):
        recording.launch()
        np.testing.assert_array_equal(out.get(), np.full((4, 4), expected))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.get(),
        lambda x: x[x > 0],
        lambda x: x @ x,
        lambda x: cupy.asarray(np.ones(3)),
        lambda x: cupy.cuda.get_current_stream().synchronize(),
    ],
)
def test_what_cannot_be_captured_raises_and_leaves_the_gpu_usable(work):
    x = cupy.ones((2, 2))
    with pytest.raises(RuntimeError):
        CapturedGraph(lambda: work(x))
    assert not is_capturing()
    assert (x + x).get().sum() == 8


def test_dead_arrays_give_their_place_to_later_ones():
    x = cupy.ones(1 << 12)

    def work():
        y = x
        for _ in range(20):
            y = y + 1
        return y

    recording = CapturedGraph(work)
    recording.launch()
    assert recording.size <= 3 * x.nbytes
    assert recording.take_result().get().tolist() == [21] * x.size


def test_a_launch_on_freed_memory_is_noticed(emulated):
    arrays = [cupy.ones(3)]
    recording = CapturedGraph(lambda: arrays[0] + 1)
    arrays.clear()
    with pytest.raises(KernelFault, match="freed"):
        recording.launch()
