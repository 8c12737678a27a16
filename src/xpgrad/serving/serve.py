"""`serve`: check a model, copy it for the worker, and start the server."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xpgrad.adapters.numpy.native import get_num_threads
from xpgrad.core.devices import default_device
from xpgrad.serving.model import ServedModel, evaluating, pickled
from xpgrad.serving.signature import find_signature, reference_calls
from xpgrad.serving.worker import Setup, Worker


def serve(
    model: Callable[..., Any],
    example_args: Any,
    *,
    name: str = "model",
    host: str = "127.0.0.1",
    port: int = 8000,
    max_batch_size: int = 16,
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
    api_key: str | None = None,
    max_body_bytes: int = 32 * 2**20,
    max_queue: int = 128,
    timeout: float = 60.0,
) -> None:
    """Answer HTTP requests with a module or a function, compiled, until SIGTERM or Ctrl-C.

    The arrays in the tuple `example_args` become the inputs, with the batch along axis 0.
    Concurrent requests run as one batch. The protocol is the Open Inference Protocol (KServe v2).
    """
    try:  # only now, so that `help(xg)` works without the extra
        from xpgrad.serving.server import Server, Settings
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'xg.serve needs {error.name}: pip install "xpgrad[serve]"'
        ) from None
    if isinstance(example_args, list):
        raise TypeError("xg.serve takes the example's arguments as a tuple: (x,) or (x, y).")
    settings = Settings(
        name, host, port, api_key, max_batch_size, max_body_bytes, max_queue, timeout
    )
    served = ServedModel(
        model, example_args if isinstance(example_args, tuple) else (example_args,)
    )
    pickles, modules = pickled(served)
    with evaluating(modules):
        served(served.example)  # if this changes a buffer, raise before made-up inputs reach it
    with evaluating(modules):
        references = reference_calls(served)  # first: the NaN of later trials could hide a state
        signature = find_signature(served, max_batch_size, dynamic_axes or {})
    rows = sorted({1, 2, max_batch_size}) if signature.can_batch else []
    worker = Worker(pickles, Setup(references, rows, default_device(), get_num_threads()))
    asyncio.run(Server(settings, signature, worker).run())
