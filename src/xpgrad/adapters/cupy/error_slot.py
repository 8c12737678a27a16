"""Bad labels and indices, reported without waiting for the GPU.

A kernel that meets a bad index uses a valid one instead, and records the error in a small array on
the GPU, the slot. Optimizers skip their steps while the slot is set, and the next download raises.
"""

from xpgrad.core.boxes import Array
from xpgrad.core.dtypes import int64

_slots: dict[int, Array] = {}
_messages: list[str] = []


def slot(x: Array) -> Array:
    """The slot of the GPU that holds `x`: [message number or 0, bad index, size of the axis]."""
    gpu = x.data.device_id
    if gpu not in _slots:
        import cupy

        fresh = cupy.zeros(3, int64)
        cupy.cuda.get_current_stream().synchronize()  # once, since other streams will read it
        _slots.setdefault(gpu, fresh)
    return _slots[gpu]


def message_number(message: str) -> int:
    """The number of a message, which may have the fields `index`, `size` and `last`."""
    if message not in _messages:
        _messages.append(message)
    return _messages.index(message) + 1


def raise_pending() -> None:
    """Wait for the current stream, then raise and clear the error in the current GPU's slot."""
    import cupy

    record = _slots.get(cupy.cuda.runtime.getDevice())
    if record is None:
        return
    number, index, size = record.get().tolist()
    if number:
        record.fill(0)
        raise IndexError(
            _messages[number - 1].format(index=index, size=size, last=size - 1)
            + " The GPU found this in an earlier call, and has skipped all optimizer steps since."
        )
