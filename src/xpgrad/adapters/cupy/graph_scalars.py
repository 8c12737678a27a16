"""Numbers that change between the launches of a CUDA graph, which would freeze an argument."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xpgrad.adapters.cupy.launch import THREADS, Kernel
from xpgrad.core.dtypes import DType, float64, uint64

WORDS = np.dtype([("at", uint64, THREADS)])  # as in numbers.cu
SET_NUMBERS = Kernel("numbers.cu", "set_numbers")


class Numbers:
    """An array without axes for each number, which is float64 or uint64, on the current card."""

    def __init__(self, dtypes: Sequence[DType]) -> None:
        import cupy

        self.memory = cupy.empty(max(1, len(dtypes)), uint64)
        self.arrays = [self.memory[i : i + 1].view(d).reshape(()) for i, d in enumerate(dtypes)]
        self._is_float = [dtype == float64 for dtype in dtypes]

    def set(self, numbers: Sequence[Any]) -> None:
        """They travel as a kernel's argument, so no host memory has to outlive the call."""
        for start in range(0, len(numbers), THREADS):
            words, some = np.zeros(1, WORDS), numbers[start : start + THREADS]
            integers = words["at"][0]
            floats = integers.view(float64)
            for i, number in enumerate(some):
                if self._is_float[start + i]:
                    floats[i] = number
                else:
                    integers[i] = number % 2**64
            SET_NUMBERS[()]((1,), (THREADS,), (self.memory, words, start, len(some)))
