"""`DistributedDataParallel`: keep one model's replicas on all ranks equal."""

import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from xpgrad.autodiff.reverse import Node
from xpgrad.core.boxes import Value
from xpgrad.core.capture_api import capturing, fall_back
from xpgrad.core.errors import GradientError
from xpgrad.distributed.buckets import BucketLayout, abandon, from_first_rank, in_buckets
from xpgrad.distributed.collective_queue import named
from xpgrad.distributed.gradient_averaging import Averaging, Bucket, last_users, sparse_mean
from xpgrad.distributed.process_group import world
from xpgrad.nn import state_dict
from xpgrad.nn.dense import _EmbeddingBase
from xpgrad.nn.module import Module
from xpgrad.tensors import tape
from xpgrad.tensors.tensor import Tensor

Named = list[tuple[str, Tensor]]

_wrappers: list[weakref.ref["DistributedDataParallel"]] = []  # the newest first


class DistributedDataParallel(Module):
    """Start from rank 0's weights and buffers, and have `backward()` average the gradients.

    Its `state_dict` has the keys of `module`. `device_ids`, `find_unused_parameters`,
    `gradient_as_bucket_view` and `static_graph` are PyTorch's, and change nothing here.

    >>> from xpgrad import nn
    >>> list(DistributedDataParallel(nn.Linear(2, 1)).state_dict())
    ['weight', 'bias']
    """

    def __init__(
        self,
        module: Module,
        device_ids: Any = None,
        *,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"DistributedDataParallel wraps an nn.Module, not {module!r:.80}.")
        if bucket_cap_mb is not None and not 0 <= bucket_cap_mb <= math.inf:
            raise ValueError(f"bucket_cap_mb must be a number from 0 up, not {bucket_cap_mb}.")
        self.module, self.training = module, module.training
        self.broadcast_buffers, self.bucket_cap_mb = bool(broadcast_buffers), bucket_cap_mb
        self.require_backward_grad_sync = True
        self._replicated = tuple([p for p in module.parameters() if p._shard is None])
        self.register_state_dict_post_hook(_without_prefix)
        self.register_load_state_dict_pre_hook(_with_prefix)
        if world().size > 1:
            _check_same_model(self)
            tensors = [*_replicated_in(module), *module.named_buffers()]
            _copy_first_rank(tensors, "DistributedDataParallel(), for the weights")
        self._register_backward()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._register_backward()

    def _register_backward(self) -> None:
        if world().size > 1:
            _wrappers.insert(0, weakref.ref(self, _wrappers.remove))
            tape.register_backward_wrapper("data_parallel", _backward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A block in which gradients add up locally. The next `backward()` averages the sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _trainable(self) -> Named:
        """The parameters that require grad, in the order in which backward tends to reach them."""
        parameters = _replicated_in(self.module)
        known = set(map(id, self._replicated))
        if added := [name for name, parameter in parameters if id(parameter) not in known]:
            raise RuntimeError(
                f"The parameter {added[0]} is newer than its DistributedDataParallel, so it may "
                "differ between ranks. Wrap the model again after changing it."
            )
        return [item for item in reversed(parameters) if item[1].requires_grad]


def _replicated_in(module: Module) -> Named:
    """The parameters of which every rank has a copy, unlike those of a `ShardedEmbedding`."""
    return [item for item in module._named(Module._own_parameters) if item[1]._shard is None]


def _backward(
    backward: tape.BackwardPass,
    seeds: list[tuple[Node, Value]],
    *,
    retain: bool,
    create_graph: bool,
) -> dict[Node, Value]:
    """Run `backward`, and average the wrapped models' `.grad`. Return the other gradients."""
    leaves = last_users([node for node, _ in seeds]) if _wrappers else {}
    buckets: list[Bucket] = []
    buffers: Named = []
    tables: Named = []  # with sparse gradients, which fit in no bucket
    claimed: set[int] = set()
    capture = capturing.get()
    for wrapper in [x for reference in list(_wrappers) if (x := reference()) is not None]:
        own = {id(p): p for p in wrapper._replicated if id(p) not in claimed}
        claimed.update(own)
        is_reached = any(tape.node_of(p) in leaves for p in own.values())
        if is_reached and capture and capture.is_unguarded(wrapper):  # replay ignores no_sync
            fall_back("it trains a wrapped model without going through DistributedDataParallel")
        if is_reached and wrapper.require_backward_grad_sync:
            trainable = [item for item in wrapper._trainable() if id(item[1]) in own]
            layers = (x for x in wrapper.module.modules() if isinstance(x, _EmbeddingBase))
            sparse = {id(layer.weight) for layer in layers if layer.sparse}
            tables += [item for item in trainable if id(item[1]) in sparse]
            dense = [item for item in trainable if id(item[1]) not in sparse]
            buckets += _make_buckets(dense, "backward(), for the gradients", wrapper.bucket_cap_mb)
            buffers += wrapper.module.named_buffers() if wrapper.broadcast_buffers else ()
    if not (buckets or tables):
        return backward(seeds, retain=retain, create_graph=create_graph)
    averaging = Averaging(buckets, leaves)
    if create_graph or any(Averaging in node.watched().hooks for node in averaging.nodes):
        raise GradientError(
            "DistributedDataParallel cannot average a backward() with create_graph=True, or one "
            "inside another. Put it under no_sync(), or use xg.grad for the inner derivative."
        )
    abandon()
    with averaging.watching():
        gradients = backward(seeds, retain=retain, create_graph=False)
    averaging.finish()
    for name, table in tables:
        node = tape.required_node(table, "backward()")
        table._grad = sparse_mean(name, table, gradients.pop(node, None))
    _copy_first_rank(buffers, "backward(), for the buffers")
    return {node: gradient for node, gradient in gradients.items() if node not in averaging.nodes}


def _make_buckets(tensors: Named, what: str, cap_mb: float | None) -> Iterator[Bucket]:
    for bucket in in_buckets(tensors, cap_mb):
        members = [x for _, x in bucket]
        yield BucketLayout.of(f"{what} from {bucket[0][0]} to {bucket[-1][0]}", members), members


def _copy_first_rank(tensors: Named, what: str) -> None:
    for layout, members in _make_buckets(tensors, what, 25):
        arrays = [tape.off_tape(x._borrow(), "DistributedDataParallel") for x in members]
        copies = from_first_rank(*arrays, layout=layout)
        for x, copy in zip(members, copies, strict=True) if world().rank else ():
            state_dict._store(x, copy, assign=False)


def _check_same_model(wrapper: DistributedDataParallel) -> None:
    def described(kind: str, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        for name, x in tensors:
            frozen = "frozen " * (kind == "parameter" and not x.requires_grad)
            place = str(x.device).partition(":")[0]
            shape = x.shape if x._shard is None else (x._shard.length, *x.shape[1:])
            yield f"the {frozen}{kind} {name} of shape {shape} and {x.dtype} on {place}"

    ours = [
        f"bucket_cap_mb={wrapper.bucket_cap_mb}, broadcast_buffers={wrapper.broadcast_buffers}",
        *described("parameter", wrapper.module.named_parameters()),
        *described("buffer", wrapper.module.named_buffers()),
    ]
    channel = world().channel
    channel.barrier("DistributedDataParallel()")
    pairs = itertools.zip_longest(channel.comm.bcast(ours), ours, fillvalue="nothing more")
    differences = channel.comm.allgather(next((x for x in pairs if x[0] != x[1]), None))
    if first := next(filter(None, differences), None):
        ranks = [rank for rank, difference in enumerate(differences) if difference == first]
        raise RuntimeError(
            f"The ranks' models differ: on rank 0 there is {first[0]}, and in its place on "
            f"{named(ranks)} there is {first[1]}."
        )


def _without_prefix(wrapper: Module, saved: dict[str, Any], prefix: str, metadata: Any) -> None:
    inner, items = f"{prefix}module.", list(saved.items())
    saved.clear()
    for key, value in items:
        saved[prefix + key.removeprefix(inner) if key.startswith(inner) else key] = value


def _with_prefix(wrapper: Module, saved: dict[str, Any], prefix: str, *unused: Any) -> None:
    """Put "module." before the keys, unless they have that prefix already, as PyTorch's do."""
    inner = f"{prefix}module."
    keys = [key for key in saved if isinstance(key, str) and key.startswith(prefix)]
    is_own_name = "module" in vars(wrapper.module)
    if is_own_name or not all(key.startswith(inner) for key in keys):
        saved.update({inner + key.removeprefix(prefix): saved.pop(key) for key in keys})
