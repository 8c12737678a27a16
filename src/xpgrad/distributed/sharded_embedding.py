"""`ShardedEmbedding`: a table whose rows are divided among the ranks, as in a parameter server."""

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.capture_api import fall_back
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.shapes import new_shape
from xpgrad.distributed import ops
from xpgrad.distributed.collectives import all_gather
from xpgrad.distributed.process_group import world
from xpgrad.nn import default_init, init
from xpgrad.nn.functional.dense import embedding, padding_row
from xpgrad.nn.functional.operands import as_indices
from xpgrad.nn.module import Module
from xpgrad.nn.parameter import Parameter
from xpgrad.ops.pointwise import scale_gradient
from xpgrad.ops.searching import check_range
from xpgrad.tensors.generator import Generator, current_generator
from xpgrad.tensors.shards import Shard
from xpgrad.tensors.tensor import Tensor, wrap

LOOKUP = "a ShardedEmbedding's lookup"
PIECE = 1 << 17  # elements in one draw

share_shapes: set[Shape] = set()  # of this rank's weights, for a check in `distributed.save`


class ShardedEmbedding(Module):
    """`nn.Embedding(sparse=True)`, of whose rows each rank holds one block as its `weight`.

    All ranks make it, call it and run `backward()` together. The gradient is that of the mean of
    the ranks' losses, as under `DistributedDataParallel`.

    >>> ShardedEmbedding(1000, 4)([[7, 3, 7]]).shape
    (1, 3, 4)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        rows, width = new_shape((num_embeddings, embedding_dim))
        self.num_embeddings, self.embedding_dim = rows, width
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, rows)
        if dtype is not None and not dtypes.is_floating(dtypes.as_dtype(dtype)):
            raise TypeError(f"ShardedEmbedding needs a real floating-point dtype, not {dtype}.")
        shard = self._shard = _own_shard(rows)
        shape = shard.stop - shard.start, width
        share_shapes.add(shape)
        self.weight = default_init.skip_init(default_init.blank, shape, device, dtype)
        self.weight._shard = shard
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Give each rank its rows of the table that `nn.Embedding` would draw on rank 0."""
        shard, stream = self._shard, current_generator.get()
        state = stream.get_state()
        if world().size > 1:
            state = world().channel.gather(f"{self._name} of {self.weight.dtype}", state)[0]
        if init.is_skipping.get():
            return
        # The generator is counter-based, so it can skip the rows of other ranks.
        row_blocks = self.embedding_dim * (2 if self.weight.dtype == dtypes.float64 else 1)
        state["offset"] += shard.start * row_blocks
        generator, step = Generator().set_state(state), PIECE // max(self.embedding_dim, 1) + 1
        for first in range(0, len(self.weight), step):  # in place, with no second copy of the share
            init.normal_(self.weight.data[first : first + step], generator=generator)
        stream._advance(shard.length * row_blocks)
        if (padding := self._own_padding()) is not None:
            self.weight.data[padding] = 0

    @property
    def _name(self) -> str:
        """The same on all ranks, unlike a repr that lists a parametrization's share."""
        return f"ShardedEmbedding({self.extra_repr()})"

    def _own_padding(self) -> int | None:
        """The position of the padding row in `weight`, if this rank holds it."""
        row, shard = self.padding_idx, self._shard
        return row - shard.start if row is not None and shard.start <= row < shard.stop else None

    def forward(self, input: ArrayLike) -> Tensor:
        if self._shard != _own_shard(self.num_embeddings):
            raise RuntimeError(f"This table has {self._shard}, so it was made on another rank.")
        is_replaced = any(isinstance(p, Parameter) and not p._shard for p in vars(self).values())
        if is_replaced or len(self.weight) != self._shard.stop - self._shard.start:
            raise RuntimeError(
                f"The weight must stay this rank's share, {self._shard}, but was replaced. "
                "Give it a whole table by load_state_dict(), and use parametrize for weight_norm."
            )
        if world().size == 1:
            return embedding(input, self.weight, self.padding_idx, sparse=True)
        fall_back("it looks up rows of a ShardedEmbedding: compile the layers after it")
        distinct, places, sent, received = self._requests(input)
        wanted = ops.all_to_all(distinct, sent=sent, received=received, purpose=LOOKUP)
        own = wrap(wanted - self._shard.start).to(self.weight.device)
        rows = embedding(own, self.weight, self._own_padding(), sparse=True)._share()
        rows = scale_gradient(rows, 1 / world().size)
        pulled = ops.all_to_all(rows, sent=received, received=sent, purpose=LOOKUP)
        return embedding(wrap(places).to(self.weight.device), wrap(pulled))

    def _requests(self, input: ArrayLike) -> tuple[Value, Value, ops.Lengths, ops.Lengths]:
        """Tell each rank how many of its rows this one wants.

        Returns the distinct indices, each index's place among them, and the numbers of indices
        that go to each rank and that come from each.
        """
        ranks, failure = world().size, None
        try:
            indices = wrap(as_indices(input, self.weight._borrow(), "Embedding indices")).numpy()
            check_range(indices, size=self.num_embeddings, what="The embedding index")
            distinct, places = np.unique(indices.ravel(), return_inverse=True)
            counts = np.bincount(distinct // _block(self.num_embeddings), minlength=ranks)
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            failure, counts = error, np.full(ranks, -1)  # tells all ranks, so that all raise
        ones, purpose = (1,) * ranks, f"a lookup in {self._name}"
        theirs = ops.all_to_all(counts, sent=ones, received=ones, purpose=purpose)
        if theirs.min() < 0:
            rank = int(theirs.argmin())
            reported = world().channel.gather(purpose, failure)[rank]
            reported.add_note(f"The bad indices are those of rank {rank}.")
            raise reported
        return (
            distinct,
            places.reshape(indices.shape),
            tuple(counts.tolist()),
            tuple(theirs.tolist()),
        )

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


def _block(rows: int) -> int:
    """The number of rows on each rank. The last ranks may have fewer, or none."""
    return max(1, -(-rows // world().size))


def _own_shard(rows: int) -> Shard:
    start, stop = (min(rows, (world().rank + i) * _block(rows)) for i in (0, 1))
    return Shard(start, stop, rows, world().size, all_gather)
