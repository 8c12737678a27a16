"""Training on many processes: MPI for arrays on the host, NCCL for CuPy's."""

from xpgrad.distributed._collectives import (
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    reduce_scatter,
)
from xpgrad.distributed._parallel import DistributedDataParallel
from xpgrad.distributed._sampler import DistributedSampler
from xpgrad.distributed._saving import save
from xpgrad.distributed._sharded import ShardedOptimizer
from xpgrad.distributed._world import init, local_rank, rank, world_size

__all__ = [
    "DistributedDataParallel", "DistributedSampler", "ShardedOptimizer", "all_gather", "all_reduce",
    "barrier", "broadcast", "init", "local_rank", "rank", "reduce_scatter", "save", "world_size",
]  # fmt: skip

for _name in __all__:  # pickles then name the public place, which lasts
    globals()[_name].__module__ = __name__
