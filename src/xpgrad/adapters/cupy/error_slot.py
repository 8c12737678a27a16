"""Bad labels and indices, reported without waiting for the card.

The kernel that meets one goes on with a valid index in its place, and records the first in the
card's slot. Optimizers change nothing while the slot is set, and the next read by the host raises.
"""

from typing import Any

from xpgrad.core.dtypes import int64

_slots: dict[int, Any] = {}
_messages: list[str] = []


def slot(x: Any) -> Any:
    """The slot on the card that holds `x`: a message's number or 0, the index, and the size."""
    card = x.data.device_id
    if card not in _slots:
        import cupy

        fresh = cupy.zeros(3, int64)
        cupy.cuda.get_current_stream().synchronize()  # once, since other streams will read it
        _slots.setdefault(card, fresh)
    return _slots[card]


def message_number(message: str) -> int:
    """The number for a message with the fields `index`, `size` and `last`."""
    if message not in _messages:
        _messages.append(message)
    return _messages.index(message) + 1


def raise_pending() -> None:
    """Wait for the current stream, and raise what the current card has recorded, once."""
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
