"""Capturing launches in a CUDA graph, together with the memory that they use."""

import contextlib
from collections.abc import Callable

from xpgrad.core.trees import Tree


def is_capturing() -> bool:
    import cupy

    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr) and stream.is_capturing()


class CapturedGraph:
    """A CUDA graph of the kernels that `work` launches. None of them runs during the capture.

    The graph holds raw addresses, so the arrays of `work` come from a private memory pool. This
    object keeps the pool's blocks alive, so that no other array gets those addresses.
    """

    def __init__(self, work: Callable[[], Tree]) -> None:
        import cupy

        home, outer = cupy.cuda.get_current_stream(), cupy.cuda.get_allocator()
        blocks: list[cupy.cuda.MemoryPointer] = []
        self._blocks = blocks

        def take_block(size: int) -> "cupy.cuda.MemoryPointer":
            with home:  # a pool keeps each stream's free blocks apart
                blocks.append(outer(size))
            return blocks[-1]

        pool = cupy.cuda.MemoryPool(take_block)
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                self._result = work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # a synchronization invalidates the capture
                    stream.end_capture()
                raise
            self._graph = stream.end_capture()
        self.size = sum(block.mem.size for block in blocks)

    def take_result(self) -> Tree:
        """Hand over the arrays that `work` returned. Every launch overwrites them."""
        return vars(self).pop("_result")

    def launch(self) -> None:
        self._graph.launch()
