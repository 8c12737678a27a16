"""Pickles between a loader and its workers, which may hold classes from a notebook."""

import io
import pickle
import weakref
from typing import Any

import cloudpickle
import numpy as np

from xpgrad.data.shared_memory import SMALLEST
from xpgrad.tensors.tensor import Tensor, wrap_mutable

_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: dict[type, int] = {}  # in a worker: each one's number in the loader's process


def pack_job(job: Any) -> bytes:
    """For a worker that starts afresh. What it cannot import travels by value."""
    file, classes = io.BytesIO(), {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            reduced = super().reducer_override(item)
            if isinstance(item, type) and reduced is not NotImplemented:
                classes[id(item)] = item
            return reduced

    pickler = Pickler(file)
    pickler.dump(job)
    pickler.dump(dict(classes))  # in the same pickle, so that they load as the very same classes
    _sent_classes.update(classes)
    return file.getvalue()


def unpack_job(packed: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    job = unpickler.load()
    _received_classes.update({kind: number for number, kind in unpickler.load().items()})
    return job


def _sent_class(number: int) -> type:
    return _sent_classes[number]


class _BatchPickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if type(item) is Tensor and type(array := item._share()) is np.ndarray:
            return wrap_mutable, (array if array.flags.forc else np.ascontiguousarray(array),)
        if isinstance(item, type) and item in _received_classes:
            return _sent_class, (_received_classes[item],)
        return NotImplemented


def pack_batch(batch: Any) -> list[memoryview]:
    """The pickle, and then the memory of each large array, which is not copied into it."""
    file, arrays = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < SMALLEST:  # labels, which must not keep a whole segment in use
            return True
        arrays.append(buffer.raw())
        return False

    _BatchPickler(file, protocol=5, buffer_callback=stays_inside).dump(batch)
    return [file.getbuffer(), *arrays]


def unpack_batch(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
