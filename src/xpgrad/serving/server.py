"""The HTTP server: its routes, limits and API key, and its start and shutdown."""

import asyncio
import hmac
import logging
import re
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import prometheus_client as prometheus
from aiohttp import web

from xpgrad.serving.batching import Batcher
from xpgrad.serving.protocol import JSON_LENGTH, RequestError, format_response, parse_request
from xpgrad.serving.signature import Signature
from xpgrad.serving.worker import Worker

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass
class Settings:
    name: str
    host: str
    port: int
    api_key: str | None
    max_batch_size: int
    max_body_bytes: int
    max_queue: int
    timeout: float

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name, re.ASCII):
            raise ValueError(f"name may hold letters, digits, _, . and -, but is {self.name!r}.")
        if not self.host:  # the socket library would listen on every interface
            raise ValueError('host needs an address, such as "127.0.0.1" or "0.0.0.0".')
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise ValueError("api_key must be one or more ASCII characters, without whitespace.")
        for option in ("max_batch_size", "max_body_bytes", "max_queue", "timeout"):
            if not (value := getattr(self, option)) > 0:
                raise ValueError(f"{option} must be positive, not {value!r}.")


class Server:
    def __init__(self, settings: Settings, signature: Signature, worker: Worker) -> None:
        self.settings, self.signature, self.worker = settings, signature, worker
        self.in_flight, self.stopping = 0, asyncio.Event()
        self.registry = registry = prometheus.CollectorRegistry()
        max_rows = settings.max_batch_size if signature.can_batch else 1
        self.batcher = Batcher(worker, max_rows, settings.timeout, registry)
        self.answers = prometheus.Counter(
            "xpgrad_requests", "Inference requests answered", ["status"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "xpgrad_request_seconds", "Time from a request to its answer", registry=registry
        )
        prometheus.Gauge(
            "xpgrad_requests_in_flight", "Requests being read, queued or run", registry=registry
        ).set_function(lambda: self.in_flight)

    async def run(self) -> None:
        runner = web.AppRunner(
            self._application(),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=self.settings.timeout,
        )
        await runner.setup()
        site = web.TCPSite(runner, self.settings.host, self.settings.port, backlog=1024)
        await site.start()
        host, port = runner.addresses[0][:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        print(
            f"Serving http://{address}/v2/models/{self.settings.name}", file=sys.stderr, flush=True
        )
        tasks = [asyncio.create_task(job) for job in (self.batcher.run(), self._drain(site))]
        try:
            with _stopped_by_signals(self.stopping):
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()  # raises if the batcher has failed
        except RequestError as error:
            raise RuntimeError(f"xg.serve could not start its worker: {error}") from None
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self.batcher.close()
            await self.worker.stop()
            await runner.cleanup()

    async def _drain(self, site: web.TCPSite) -> None:
        """After a signal, accept no more connections, and wait for the requests in flight."""
        await self.stopping.wait()
        await site.stop()
        while self.in_flight:
            await asyncio.sleep(0.02)

    def _application(self) -> web.Application:
        application = web.Application(
            middlewares=[self._handle], client_max_size=self.settings.max_body_bytes
        )
        application.add_routes([
            web.get("/v2", self._server_metadata),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.get("/v2/models/{name}", self._model_metadata),
            web.get("/v2/models/{name}/ready", self._ready),
            web.post("/v2/models/{name}/infer", self._infer),
            web.get("/metrics", self._metrics),
        ])  # fmt: skip
        return application

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Around every route: check the API key, turn errors into JSON, and count the answer."""
        try:
            self._check_access(request)
            response = await handler(request)
        except RequestError as error:
            response = _error_response(str(error), error.status)
        except web.HTTPException as error:
            cause = f"{error.reason}: {request.method} {request.path:.200}"
            response = _error_response(cause, error.status)
        except Exception:
            logging.getLogger(__name__).exception("A request failed.")
            response = _error_response("The server failed. Its log has the cause.", 500)
        if request.method == "POST":
            self.answers.labels(response.status).inc()
        return response

    def _check_access(self, request: web.Request) -> None:
        key, name = self.settings.api_key, self.settings.name
        if key is not None and not request.path.startswith("/v2/health/"):
            bearer = request.headers.get("Authorization", "").partition(" ")[2]
            given = request.headers.get("X-API-Key", bearer).encode(errors="backslashreplace")
            if not hmac.compare_digest(given, key.encode()):
                raise RequestError("Send the API key as 'Authorization: Bearer KEY'.", 401)
        if request.match_info.get("name", name) != name:
            raise RequestError(f"This server has only the model {name!r}.", 404)

    async def _live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        if self.stopping.is_set() or not self.worker.is_ready:
            raise RequestError("The model is starting, or the server is shutting down.", 503)
        return web.json_response({**request.match_info, "ready": True})

    async def _server_metadata(self, request: web.Request) -> web.Response:
        extensions = ["binary_tensor_data"]
        return web.json_response(
            {"name": "xpgrad", "version": version("xpgrad"), "extensions": extensions}
        )

    async def _model_metadata(self, request: web.Request) -> web.Response:
        return web.json_response({
            "name": self.settings.name,
            "platform": "xpgrad",
            "inputs": [spec.metadata(name) for name, spec in self.signature.inputs.items()],
            "outputs": [spec.metadata(name) for name, spec in self.signature.outputs.items()],
        })  # fmt: skip

    async def _metrics(self, request: web.Request) -> web.Response:
        headers = {"Content-Type": prometheus.CONTENT_TYPE_LATEST}
        return web.Response(body=prometheus.generate_latest(self.registry), headers=headers)

    async def _infer(self, request: web.Request) -> web.Response:
        if self.stopping.is_set():
            raise RequestError("The server is shutting down.", 503)
        if self.in_flight >= self.settings.max_queue:
            raise RequestError(f"The queue is full, with {self.in_flight} requests.", 503)
        self.in_flight += 1
        try:
            with self.seconds.time():
                specs = self.signature.inputs, self.signature.outputs
                parsed = parse_request(
                    await self._body(request), request.headers.get(JSON_LENGTH), *specs
                )
                self.signature.check_rows(parsed.inputs)
                results = await self.batcher.infer(parsed.inputs)
                body, headers = format_response(self.settings.name, parsed, results)
            return web.Response(body=body, headers=headers)
        finally:
            self.in_flight -= 1

    async def _body(self, request: web.Request) -> bytes:
        limit, timeout = self.settings.max_body_bytes, self.settings.timeout
        too_large = RequestError(f"A body may have at most {limit} bytes.", 413)
        if (request.content_length or 0) > limit:
            raise too_large
        try:
            async with asyncio.timeout(timeout):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:  # a chunked or compressed body shows its size late
            raise too_large from None
        except web.RequestPayloadError:
            raise RequestError("The body is cut short, or does not match its encoding.") from None
        except TimeoutError:
            raise RequestError(f"The body did not arrive within {timeout:g} s.", 408) from None


def _error_response(message: str, status: int) -> web.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return web.json_response({"error": message}, status=status, headers=headers)


@contextmanager
def _stopped_by_signals(stopping: asyncio.Event) -> Iterator[None]:
    """The first SIGTERM or Ctrl-C sets the event. A second Ctrl-C stops the server at once."""
    loop = asyncio.get_running_loop()

    def handle(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, previous[signal.SIGINT])
        loop.call_soon_threadsafe(stopping.set)

    is_main = threading.current_thread() is threading.main_thread()  # no other thread gets signals
    previous = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
