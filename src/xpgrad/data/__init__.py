"""Datasets, samplers and the loader, as in `torch.utils.data`. Start at `loader.py`."""

from xpgrad.data.collate import default_collate, default_convert
from xpgrad.data.datasets import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    TensorDataset,
    random_split,
)
from xpgrad.data.loader import DataLoader
from xpgrad.data.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from xpgrad.data.worker import get_worker_info

__all__ = [
    "BatchSampler", "ChainDataset", "ConcatDataset", "DataLoader", "Dataset", "IterableDataset",
    "RandomSampler", "Sampler", "SequentialSampler", "StackDataset", "Subset",
    "SubsetRandomSampler", "TensorDataset", "WeightedRandomSampler", "default_collate",
    "default_convert", "get_worker_info", "random_split",
]  # fmt: skip

for _name in __all__:  # pickles then refer to `xpgrad.data`, and survive the renaming of a file
    globals()[_name].__module__ = __name__
