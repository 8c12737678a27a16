"""Capturing launches in a CUDA graph, together with the memory that they use."""

import contextlib
from collections.abc import Callable
from typing import Any


def is_capturing() -> bool:
    import cupy

    stream = cupy.cuda.get_current_stream()
    return bool(stream.ptr) and stream.is_capturing()


class Recording:
    """What `work` launches, to be launched again. None of it runs during the capture.

    Its arrays come from a private pool, in which a later one reuses the place of a dead one. That
    pool takes blocks from the current one, and they stay here even if it lets go of them.
    """

    def __init__(self, work: Callable[[], Any]) -> None:
        import cupy

        home, outer = cupy.cuda.get_current_stream(), cupy.cuda.get_allocator()
        blocks: list[Any] = []
        self._blocks = blocks

        def take_block(size: int) -> Any:
            with home:  # a pool keeps each stream's free blocks apart
                blocks.append(outer(size))
            return blocks[-1]

        pool = cupy.cuda.MemoryPool(take_block)
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            try:
                self._result = work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # a wait has spoiled the capture
                    stream.end_capture()
                raise
            self._graph = stream.end_capture()
        self.size = sum(block.mem.size for block in blocks)

    def take_result(self) -> Any:
        """What `work` returned, once. Each launch fills its arrays anew."""
        return vars(self).pop("_result")

    def launch(self) -> None:
        self._graph.launch()
