"""The process that runs the model, so that a crash or a hang cannot take the server with it.

The server and the worker exchange pickles over the worker's standard input and output. The server
builds each one from checked arrays, so no pickle comes from a client.
"""

import asyncio
import os
import pickle
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

from xpgrad.adapters.numpy.native import set_num_threads
from xpgrad.compiler.frontend.compiled import compile
from xpgrad.core.adapters import Device
from xpgrad.core.devices import use
from xpgrad.serving.model import ServedModel, unpickled
from xpgrad.serving.protocol import Arrays, RequestError
from xpgrad.serving.signature import (
    REFERENCE_CALLS,
    check_stateless,
    first_difference,
    seeded,
    tried,
    with_rows,
)

# Unlike multiprocessing, this does not run the user's script again, so no main guard is needed.
# Ctrl-C and service managers signal every process, but the worker must finish the queued requests.
PROGRAM = """
import os, signal
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, signal.SIG_IGN)
pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)  # what the model prints must not mix with the replies
from xpgrad.serving.worker import main
main(*pipes)
"""
PREFIX_BYTES = 8  # each message starts with its length
CALLS_TO_COMPILE = 4
ABSOLUTE_PATH = re.compile(r"""(?<![\w)\]])(?:[A-Za-z]:)?(?:[/\\]+[^\s/\\'"]+){2,}""")


@dataclass
class Setup:
    """What a new worker needs besides the pickled model."""

    reference_calls: list[tuple[Arrays, Arrays]]
    warm_up_rows: list[int]
    device: Device
    threads: int


class WorkerLostError(RequestError):
    """The worker died, or was ended because it took too long."""


class Worker:
    """The server's handle on the worker process."""

    process: asyncio.subprocess.Process

    def __init__(self, model: bytes, setup: Setup) -> None:
        self.model, self.setup, self.is_started = model, setup, False

    @property
    def is_ready(self) -> bool:
        return self.is_started and self.process.returncode is None

    async def start(self) -> None:
        await self.stop()
        pipe = asyncio.subprocess.PIPE
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = sys.executable, "-Pu", "-c", PROGRAM
        self.process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, env=environment, limit=2**22
        )
        await self._exchange(pickle.dumps(self.setup), self.model)
        self.is_started = True

    async def stop(self) -> None:
        self.is_started = False
        if hasattr(self, "process"):
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()

    async def run(self, inputs: Arrays, timeout: float) -> Arrays:
        try:
            async with asyncio.timeout(timeout):
                return await self._exchange(pickle.dumps(inputs))
        except TimeoutError:
            await self.stop()
            raise WorkerLostError(f"The model took longer than {timeout:g} s.", 504) from None

    async def _exchange(self, *messages: bytes) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None and replies is not None
        try:
            for message in messages:
                requests.write(len(message).to_bytes(PREFIX_BYTES))
                for start in range(0, len(message), 2**20):  # `write` copies what it cannot send
                    requests.write(message[start : start + 2**20])
                    await requests.drain()
            length = int.from_bytes(await replies.readexactly(PREFIX_BYTES))
            status, reply = pickle.loads(await replies.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            await self.stop()
            raise WorkerLostError("The model's process died.", 500) from None
        if status != 200:
            raise RequestError(reply, status)
        return reply


def main(requests: BinaryIO, replies: BinaryIO) -> None:
    """The worker's loop. It ends when the server closes the pipe, or dies."""

    def receive() -> bytes:
        return requests.read(int.from_bytes(requests.read(PREFIX_BYTES)))

    def reply(status: int, content: object) -> None:
        message = pickle.dumps((status, content))
        replies.write(len(message).to_bytes(PREFIX_BYTES) + message)
        replies.flush()

    try:
        model = _prepared(pickle.loads(receive()), receive())
    except Exception as error:
        traceback.print_exc()
        return reply(500, str(error))
    reply(200, None)
    while message := receive():
        try:
            reply(200, model(pickle.loads(message)))
        except Exception as error:
            is_bad_input = isinstance(error, ValueError | IndexError)
            if not is_bad_input:
                traceback.print_exc()
            reply(400 if is_bad_input else 500, for_client(error))


def for_client(error: Exception) -> str:
    """The model's error, without the tracebacks and the server's file paths that it may quote."""
    cause = (error.strerror if isinstance(error, OSError) else None) or str(error)
    cause = cause[:500].partition("Traceback (most recent call last)")[0]
    return f"The model raised {type(error).__name__}: {ABSOLUTE_PATH.sub('<path>', cause)}"


def _prepared(setup: Setup, pickles: bytes) -> ServedModel:
    use(setup.device)
    set_num_threads(setup.threads)
    if len(setup.reference_calls) < REFERENCE_CALLS:  # a call did not repeat its results
        check_stateless(pickles)
    model = unpickled(pickles)
    for inputs, expected in setup.reference_calls:
        if name := first_difference(expected, seeded(model, inputs), tolerance=1e-3):
            raise ValueError(
                f"{name} differs in the worker process, which imports modules afresh. Keep the "
                "model's weights and settings in the module or function that is served, and not "
                "in another module's globals."
            )
    model.function = compile(model.function, lift=model.lift)
    for inputs in [with_rows(model.example, n) for n in setup.warm_up_rows] or [model.example]:
        for _ in range(CALLS_TO_COMPILE):
            tried(model, inputs)
    return model
