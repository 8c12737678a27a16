"""The loader: its settings and its saved state."""

import dataclasses
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic

from xpgrad.data.collate import default_collate, default_convert
from xpgrad.data.dataset_generators import GeneratorSearch
from xpgrad.data.datasets import Sample, is_stream
from xpgrad.data.epoch import Epoch, ParallelEpoch, Progress
from xpgrad.data.fetch import Reader
from xpgrad.data.pinned_memory import pinned, pinning_device
from xpgrad.data.samplers import BatchSampler, RandomSampler, SequentialSampler, count_of
from xpgrad.data.seeding import GeneratorAccess, checked, global_generators
from xpgrad.data.worker_pool import WorkerPool
from xpgrad.tensors.generator import Generator

FIXED = ("batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers")


class DataLoader(Generic[Sample]):
    """Batches of a dataset, as tensors. With `num_workers`, other processes prepare them ahead.

    >>> [batch.tolist() for batch in DataLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    _idle_pool: WorkerPool | None = None  # the persistent workers, between epochs
    _progress: Progress | None = None  # of the current or latest epoch
    _resumes = False
    _had_batches = False
    _is_built = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        self.num_workers = count_of("num_workers", num_workers, least=0)
        if not num_workers:
            _refuse(
                "num_workers=0",
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                multiprocessing_context=multiprocessing_context,
                timeout=bool(timeout),
            )
        if not timeout >= 0:
            raise ValueError(f"timeout must be a number of seconds from 0 up, not {timeout}.")
        if is_stream(dataset):
            _refuse("A stream", shuffle=bool(shuffle), sampler=sampler, batch_sampler=batch_sampler)
        elif not hasattr(dataset, "__getitem__") or isinstance(dataset, str | bytes):
            raise TypeError(f"A dataset has __getitem__ or __iter__, unlike {dataset!r:.80}.")
        elif hasattr(dataset, "columns") and hasattr(dataset, "iloc"):
            raise TypeError("Indexing a DataFrame gives columns: pass TensorDataset(frame).")
        elif batch_sampler is not None:
            others = {"batch_size": batch_size != 1, "drop_last": drop_last, "sampler": sampler}
            _refuse("A batch_sampler", shuffle=bool(shuffle), **others)
            batch_size = None
        elif sampler is not None:
            _refuse("A sampler", shuffle=bool(shuffle))
        elif shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        else:
            sampler = SequentialSampler(dataset)
        if batch_size is None:
            _refuse("batch_size=None", drop_last=drop_last)
        else:
            batch_size = count_of("batch_size", batch_size)
            if sampler is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, checked(generator)
        self.collate_fn = collate_fn or (default_collate if self._is_batched else default_convert)
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.timeout, self.worker_init_fn, self.in_order = timeout, worker_init_fn, in_order
        self.prefetch_factor = count_of(
            "prefetch_factor", 2 if prefetch_factor is None else prefetch_factor
        )
        self.persistent_workers = persistent_workers
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        self.multiprocessing_context = multiprocessing_context
        self._search = GeneratorSearch()
        self._is_built = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built and name in FIXED:
            raise ValueError(f"A loader's {name} cannot change: make a new loader.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_pool": None}

    @property
    def _is_batched(self) -> bool:
        return self.batch_size is not None or self.batch_sampler is not None

    @property
    def _order(self) -> Any:
        """The sampler that yields the indices of each batch."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _reader(self) -> Reader:
        kind = is_stream(self.dataset), self._is_batched
        return Reader(self.dataset, self.collate_fn, *kind, self.batch_size, self.drop_last)

    def _context(self) -> Any:
        return self.multiprocessing_context or multiprocessing.get_context()

    def _finished(self, batch: Any) -> Any:
        return batch if self._pinning is None else pinned(batch, self._pinning)

    def __len__(self) -> int:
        if self._order is not None:
            return len(self._order)
        return len(BatchSampler(self.dataset, self.batch_size or 1, self.drop_last))

    def __iter__(self) -> Iterator[Any]:
        self._pinning = pinning_device(self.pin_memory_device) if self.pin_memory else None
        self._had_batches |= self._progress is not None and self._progress.taken > 0
        saved = self._progress if self._resumes else None
        epoch = (ParallelEpoch if self.num_workers else Epoch)(self, saved)
        self._progress, self._resumes = epoch.progress, False
        return epoch

    def _generators(self) -> list[Generator]:
        owners = (
            self,
            self.sampler,
            self._order,
            getattr(self._order, "sampler", None),
            self.dataset,
        )
        found = (getattr(owner, "generator", None) for owner in owners)
        return list(dict.fromkeys(x for x in found if isinstance(x, Generator)))

    def _dataset_generators(self) -> dict[str, GeneratorAccess]:
        return self._search.find(dataset=self.dataset, collate=self.collate_fn, sampler=self._order)

    def _random_state(self) -> dict[str, Any]:
        state = {name: access.get_state() for name, access in global_generators().items()}
        found = {path: access.get_state() for path, access in self._dataset_generators().items()}
        return state | {"generators": [x.get_state() for x in self._generators()], "found": found}

    def _set_random_state(self, state: Mapping[str, Any]) -> None:
        generators, saved = self._generators(), state["generators"]
        if len(generators) != len(saved):
            raise ValueError(
                f"The state is of a loader with {len(saved)} generators of its own, "
                f"but this one has {len(generators)}."
            )
        for generator, its_state in zip(generators, saved, strict=True):
            generator.set_state(its_state)
        found = self._dataset_generators()
        for path, its_state in state.get("found", {}).items():  # absent from older checkpoints
            if path in found:
                found[path].set_state(its_state)
            else:
                warnings.warn(
                    f"The loader's state has a random generator at {path}, but this loader has "
                    "none there, so its draws may repeat. Make it before you load the state.",
                    stacklevel=4,
                )
        for name, access in global_generators().items():
            if name in state:
                access.set_state(state[name])

    def state_dict(self) -> dict[str, Any]:
        """The place in an unfinished epoch, and the states of the random generators: the global
        ones, and those that the dataset, the sampler and `collate_fn` use.
        """
        progress = None if self._progress is None or self._progress.is_over else self._progress
        if progress is not None and self.num_workers and not self.in_order:
            raise RuntimeError("With in_order=False, a loader can be saved only between epochs.")
        own = {"random": self._random_state(), "epoch": progress and dataclasses.asdict(progress)}
        shared = self._shared_sampler()
        return own if shared is None else shared._loader_state(self, own)

    def _shared_sampler(self) -> Any:
        """The `DistributedSampler` or None. It saves and restores the position of all ranks."""
        sampler = self._order.sampler if type(self._order) is BatchSampler else self._order
        return sampler if hasattr(sampler, "_loader_state") else None

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the random generators now. The next loop finishes an interrupted epoch."""
        if (shared := self._shared_sampler()) is None:
            self._load_own_state(state_dict)
        else:
            shared._load_loader_state(self, state_dict)

    def _load_own_state(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping) or set(state_dict) != {"random", "epoch"}:
            raise ValueError(
                'A loader loads a dict of "random" and "epoch", from its state_dict().'
            )
        progress = state_dict["epoch"] and Progress(**state_dict["epoch"])
        self._set_random_state(state_dict["random"])
        self._progress, self._resumes = progress, True


def _refuse(setting: str, **others: Any) -> None:
    if given := [
        name for name, value in others.items() if value is not None and value is not False
    ]:
        raise ValueError(f"{setting} does not go with {' or '.join(given)}.")
