"""`DistributedSampler`, and the state of a loader that has one."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from xpgrad.data.loader import DataLoader
from xpgrad.data.samplers import Sampler, _listed, count_of
from xpgrad.data.seeding import derived, global_generators
from xpgrad.distributed.checkpoint import ByRank
from xpgrad.distributed.process_group import world


class DistributedSampler(Sampler[int]):
    """This rank's share of each epoch: every `num_replicas`-th index of one common order.

    Where the samples do not divide evenly, the first few come again, with a warning unless `pad`
    is True. `drop_last` leaves the last few out instead. With `pad=False`, each sample comes once,
    and some shares are one shorter: that suits evaluation.

    >>> list(DistributedSampler(range(6), num_replicas=2, rank=1, shuffle=False))
    [1, 3, 5]
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool | None = None,
    ) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"DistributedSampler needs a dataset with a length, unlike {dataset!r:.80}. A "
                "stream takes its share by xg.distributed.rank() and world_size()."
            )
        replicas = world().size if num_replicas is None else num_replicas
        self.num_replicas = count_of("num_replicas", replicas)
        self.rank = count_of("rank", world().rank if rank is None else rank, least=0)
        if self.rank >= self.num_replicas:
            raise ValueError(f"rank must be below num_replicas={replicas}, not {self.rank}.")
        if drop_last and pad:
            raise ValueError("drop_last=True does not go with pad=True.")
        self.dataset, self.shuffle, self.seed = dataset, shuffle, operator.index(seed)
        self.drop_last, self.pad, self.epoch = drop_last, pad, 0
        self._next_start = 0  # where the next pass starts in the shuffled order; 0 unless resuming
        self._begun = 0, 0  # the epoch and the start of the newest pass
        if len(dataset) and drop_last and not len(self):
            raise ValueError(
                f"drop_last leaves none of {len(dataset)} samples to {replicas} ranks."
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. Without this call, all epochs have the same."""
        if (epoch := operator.index(epoch)) != self.epoch:
            self.epoch, self._next_start = epoch, 0

    def _total(self, count: int) -> int:
        """How many indices all ranks get together, of `count` samples."""
        if self.drop_last:
            return count - count % self.num_replicas
        return count if self.pad is False else count + -count % self.num_replicas

    def __len__(self) -> int:
        return len(range(self.rank, self._total(len(self.dataset)), self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        size, start, self._next_start = len(self.dataset), self._next_start, 0
        self._begun = self.epoch, start
        rng = np.random.default_rng(derived(self.seed, self.epoch))
        order = (rng.permutation(size) if self.shuffle else np.arange(size))[start:]
        total = self._total(len(order))
        if total > len(order) and self.pad is None and self.rank == 0:
            warnings.warn(
                f"{len(order)} samples do not divide among {self.num_replicas} ranks, so an epoch "
                f"repeats {total - len(order)} of them, which skews a mean over it. Pass pad=True "
                "to accept that, drop_last=True to leave some out, or pad=False to evaluate.",
                stacklevel=2,
            )
        return _listed(np.resize(order, total)[self.rank :: self.num_replicas])

    # A DataLoader's state_dict() and load_state_dict() call the next two methods.

    def _loader_state(self, loader: DataLoader[Any], own: dict[str, Any]) -> dict[str, Any]:
        """Add how much of the epoch is used. All ranks take equally many batches of one order."""
        epoch, start, used = self.epoch, self._next_start, self._next_start
        if own["epoch"]:
            epoch, start = self._begun
            used = start + own["epoch"]["taken"] * self._batch_size(loader) * self.num_replicas
        place = {"epoch": epoch, "start": start, "used": used, "order": self._order()}
        return place | {"shares": self._shares(loader), "ranks": ByRank({self.rank: own})}

    def _load_loader_state(self, loader: DataLoader[Any], saved: Any) -> None:
        keys = {"epoch", "start", "used", "order", "shares", "ranks"}
        if not isinstance(saved, Mapping) or set(saved) != keys:
            raise ValueError("This is no state of a loader that has a DistributedSampler.")
        if saved["used"] and saved["order"] != self._order():
            raise ValueError(
                f"The loader cannot finish an epoch of {saved['order']} with {self._order()}."
            )
        ranks, start = saved["ranks"], saved["start"]
        if saved["shares"] == self._shares(loader) and len(ranks) == self.num_replicas:
            loader._load_own_state(ranks[self.rank])
            self._begun = saved["epoch"], start
        else:
            own, start = ranks.get(self.rank, ranks[min(ranks)]), saved["used"]
            loader._load_own_state({"random": own["random"], "epoch": None})
            if self.rank not in ranks:
                _reseed(loader, self.rank, [state["random"] for state in ranks.values()])
        self.epoch, self._next_start = saved["epoch"], start

    def _order(self) -> dict[str, Any]:
        return {"samples": len(self.dataset), "shuffle": bool(self.shuffle), "seed": self.seed}

    def _shares(self, loader: DataLoader[Any]) -> list[int]:
        return [self.num_replicas, self._batch_size(loader)]

    def _batch_size(self, loader: DataLoader[Any]) -> int:
        return getattr(loader._order, "batch_size", 1)


def _reseed(loader: DataLoader[Any], rank: int, saved: list[dict[str, Any]]) -> None:
    """Give a rank that the checkpoint lacks new seeds, unless the saved ranks shared one state."""
    for name, stream in global_generators().items():
        states = [repr(state.get(name)) for state in saved]
        if name in saved[0] and (len(states) == 1 or len(set(states)) > 1):
            stream.seed(derived(states[0], rank))
    for path, access in loader._dataset_generators().items():
        states = [repr(state.get("found", {}).get(path)) for state in saved]
        if states[0] != "None" and (len(states) == 1 or len(set(states)) > 1):
            access.seed(derived(states[0], rank))
    for place, generator in enumerate(loader._generators()):
        states = [repr(state["generators"][place]) for state in saved]
        if len(states) == 1 or len(set(states)) > 1:
            generator.manual_seed(derived(states[0], rank))
