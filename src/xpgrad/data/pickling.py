"""Pickling datasets for workers and batches for the loader, with classes defined in a notebook."""

import io
import pickle
import weakref
from collections import ChainMap
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import numpy as np

from xpgrad.data.shared_memory import SMALLEST
from xpgrad.tensors.tensor import Tensor, wrap_mutable

_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: dict[type, int] = {}  # in a worker: each class's id in the loader's process


def pack_job(job: object, *, while_starting: bool = False) -> bytes:
    """Pickle a job for a worker that is not forked. Classes that it cannot import go by value."""
    file, classes = io.BytesIO(), {}

    class JobPickler(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            reduced = super().reducer_override(item)
            if isinstance(item, type) and reduced is not NotImplemented:
                classes[id(item)] = item
            return reduced

    if while_starting:  # add multiprocessing's own reducers, for shared arrays and connections
        reducers = ForkingPickler(file).dispatch_table
        JobPickler.dispatch_table = ChainMap(cloudpickle.Pickler.dispatch_table, reducers)
    pickler = JobPickler(file)
    pickler.dump(job)
    pickler.dump(dict(classes))  # the same pickler, so that these load as the job's own classes
    _sent_classes.update(classes)
    return file.getvalue()


class PackedOnStart:
    """An argument for `Process` that arrives as None, and pickles the job while the process starts.

    Only then can multiprocessing pickle a `Lock`, a `Queue` or a `Value` that a dataset holds.
    """

    def __init__(self, job: object) -> None:
        self.job, self.packed = job, b""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        self.packed = pack_job(self.job, while_starting=True)
        return type(None), ()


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
    """Return the batch's pickle, followed by the buffers of its large arrays, without a copy."""
    file, arrays = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < SMALLEST:  # or kept labels would pin a whole shared segment
            return True
        arrays.append(buffer.raw())
        return False

    _BatchPickler(file, protocol=5, buffer_callback=stays_inside).dump(batch)
    return [file.getbuffer(), *arrays]


def unpack_batch(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
