"""Training on many processes, over MPI or on GPUs over NCCL. Start with `collectives.py`."""

from xpgrad.distributed.checkpoint import save
from xpgrad.distributed.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    reduce_scatter,
)
from xpgrad.distributed.data_parallel import DistributedDataParallel
from xpgrad.distributed.process_group import init, local_rank, rank, world_size
from xpgrad.distributed.sampler import DistributedSampler
from xpgrad.distributed.sharded_embedding import ShardedEmbedding
from xpgrad.distributed.sharded_optimizer import ShardedOptimizer

__all__ = [
    "DistributedDataParallel", "DistributedSampler", "ShardedEmbedding", "ShardedOptimizer",
    "all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "init", "local_rank", "rank",
    "reduce_scatter", "save", "world_size",
]  # fmt: skip

for _name in __all__:  # so that pickles survive a move of the file
    globals()[_name].__module__ = __name__
