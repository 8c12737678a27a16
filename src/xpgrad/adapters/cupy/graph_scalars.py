"""Scalars in GPU memory, such as the learning rate. A CUDA graph freezes kernel arguments."""

from collections.abc import Sequence

import numpy as np

from xpgrad.adapters.cupy.launch import THREADS, Kernel
from xpgrad.core.dtypes import DType, float64, uint64

WORDS = np.dtype([("at", uint64, THREADS)])  # as in graph_scalars.cu
SET_NUMBERS = Kernel("graph_scalars.cu", "set_numbers")


class GraphScalars:
    """A 0-d array of float64 or uint64 for each scalar, all in one buffer on the current GPU."""

    def __init__(self, dtypes: Sequence[DType]) -> None:
        import cupy

        self.memory = cupy.empty(max(1, len(dtypes)), uint64)
        self.arrays = [self.memory[i : i + 1].view(d).reshape(()) for i, d in enumerate(dtypes)]
        self._is_float = [dtype == float64 for dtype in dtypes]

    def set(self, numbers: Sequence[float]) -> None:
        """Store new values. They go as a kernel argument, so no host buffer must stay alive."""
        for start in range(0, len(numbers), THREADS):
            words, some = np.zeros(1, WORDS), numbers[start : start + THREADS]
            integers = words["at"][0]
            floats = integers.view(float64)
            for i, number in enumerate(some):
                if self._is_float[start + i]:
                    floats[i] = number
                else:
                    integers[i] = int(number) % 2**64
            SET_NUMBERS[()]((1,), (THREADS,), (self.memory, words, start, len(some)))
