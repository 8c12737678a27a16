"""Real servers on 127.0.0.1, for `make serve-check`. The system chooses their ports."""

import gzip
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest
import tritonclient.http as triton

import xpgrad as xg
from xpgrad import nn

KEY = {"Authorization": "Bearer secret"}
RAISES, FAILS, CRASHES, HANGS, WAITS = -1.5, -2.5, -3.5, -4.5, -5.5
SCRIPTED = f"""
import os, time, numpy as np, xpgrad as xg
server = os.getpid()  # whose trial calls pass every number that the model compares with
def model(x):
    print("noise")
    if {RAISES} in x: raise ValueError("unlucky")
    if {FAILS} in x: raise KeyError("broken")
    if os.getpid() != server:
        if {CRASHES} in x: os._exit(1)
        while {HANGS} in x or ({WAITS} in x and not os.path.exists("go")): time.sleep(0.01)
    return {{"twice": 2 * x, "rows": 0 * x[:, 0] + len(x)}}
xg.serve(model, (np.zeros((1, 2)),), name="m", port=0, api_key="secret", max_batch_size=8,
         max_queue=9, max_body_bytes=1000, timeout=3)
"""


class Server:
    def __init__(self, process, port, folder):
        self.process, self.port, self.folder = process, port, folder

    def ask(self, path, body=None, headers=KEY):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def infer(self, number):
        status, text = self.ask("/v2/models/m/infer", body_with(number))
        answer = json.loads(text)
        return status, answer.get("error") or [entry["data"][0] for entry in answer["outputs"]]

    def metric(self, name):
        return float(re.search(f"^xpgrad_{name} (.*)", self.ask("/metrics")[1], re.M)[1])

    @contextmanager
    def holding(self, *numbers):
        """Queue requests behind one that blocks the model. Their answers come after the block."""
        (self.folder / "go").unlink(missing_ok=True)
        calls, answers = self.metric("batch_rows_count"), []
        with ThreadPoolExecutor(len(numbers) + 1) as pool:
            blocker = pool.submit(self.infer, WAITS)
            wait_until(lambda: self.metric("batch_rows_count") > calls)
            queued = pool.map(self.infer, numbers)
            wait_until(lambda: self.metric("requests_in_flight") > len(numbers))
            try:
                yield answers
            finally:
                (self.folder / "go").touch()
            answers += queued
            assert blocker.result()[0] == 200


def body_with(number):
    entry = {"name": "x", "datatype": "FP64", "shape": [1, 2], "data": [number, 0]}
    return json.dumps({"inputs": [entry]}).encode()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def serving(program, folder):
    (folder / "program.py").write_text(program)
    with (log := folder / "log").open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "program.py"],
            cwd=folder,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        wait_until(lambda: "/v2/models/" in log.read_text() or process.poll() is not None)
        port = re.search(r"http://127\.0\.0\.1:(\d+)", log.read_text())
        assert port, log.read_text()
        yield Server(process, int(port[1]), folder)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(SCRIPTED, tmp_path_factory.mktemp("served")) as server:
        wait_until(lambda: server.ask("/v2/health/ready")[0] == 200)
        yield server


def test_queued_requests_run_as_one_batch_and_a_full_queue_refuses(server):
    with server.holding(*range(8)) as answers:
        assert server.infer(1) == (503, "The queue is full, with 9 requests.")
    assert answers == [(200, [2 * n, 8]) for n in range(8)]


def test_a_request_that_raises_spoils_no_other(server):
    with server.holding(1, RAISES, 2, FAILS, 3) as answers:
        pass
    assert [(status, result[0]) for status, result in answers[::2]] == [
        (200, 2),
        (200, 4),
        (200, 6),
    ]
    assert answers[1] == (400, "The model raised ValueError: unlucky")
    assert answers[3] == (500, "The model raised KeyError: 'broken'")


def test_a_worker_that_dies_or_hangs_is_replaced(server):
    before = server.metric("worker_restarts_total")
    with server.holding(CRASHES, 1) as answers:
        pass
    assert answers == [(500, "The model's process died."), (200, [2, 1])]
    assert server.infer(HANGS) == (504, "The model took longer than 3 s.")
    assert server.infer(2) == (200, [4, 1])
    assert server.metric("worker_restarts_total") == before + 3


def test_the_api_key_guards_all_but_health(server):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"X-API-Key": "s\xe9cret"}):
        for path in ("/v2", "/metrics", "/v2/models/m", "/v2/models/m/ready"):
            assert server.ask(path, headers=headers)[0] == 401
        assert server.ask("/v2/models/m/infer", body_with(1), headers)[0] == 401
        assert server.ask("/v2/health/live", headers=headers)[0] == 200
    assert server.ask("/v2", headers={"X-API-Key": "secret"})[0] == 200


def test_limits_on_the_body_and_errors_as_json(server):
    path, zipped = "/v2/models/m/infer", KEY | {"Content-Encoding": "gzip"}
    assert server.ask(path, body_with(1).ljust(1000))[0] == 200
    for expected, *request in [
        (413, path, body_with(1).ljust(1001)),
        (413, path, iter([body_with(1).ljust(1001)])),
        (413, path, gzip.compress(bytes(10**5)), zipped),
        (413, path, b"", KEY | {"Content-Length": str(10**12)}),
        (400, path, b"{"),
        (404, "/v2/models/other/infer", body_with(1)),
        (404, "/other"),
        (405, path),
    ]:
        status, text = server.ask(*request)
        assert (status, list(json.loads(text))) == (expected, ["error"])


def test_a_client_that_leaves_frees_its_place(server):
    with server.holding(1) as answers:
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/v2/models/m/infer", body_with(CRASHES), KEY)
            wait_until(lambda: server.metric("requests_in_flight") == 3)
        wait_until(lambda: server.metric("requests_in_flight") == 2)
    assert answers == [(200, [2, 1])]


def test_sigterm_lets_requests_in_flight_finish(tmp_path):
    with serving(SCRIPTED, tmp_path) as server:
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as uploading:
            with server.holding(1, 2) as answers:
                headers = KEY | {"Content-Length": str(len(body_with(3)))}
                uploading.request("POST", "/v2/models/m/infer", body_with(3)[:9], headers)
                wait_until(lambda: server.metric("requests_in_flight") == 4)
                os.killpg(server.process.pid, signal.SIGTERM)
                time.sleep(0.3)
            uploading.send(body_with(3)[9:])
            assert uploading.getresponse().status == 200
        assert answers == [(200, [2, 2]), (200, [4, 2])]
        assert server.process.wait(20) == 0
    assert sorted(os.listdir(tmp_path)) == ["go", "log", "program.py"]


def test_tritons_client_gets_a_compiled_modules_results(tmp_path):
    program = """
import xpgrad as xg
from xpgrad import nn
model = nn.Sequential(nn.Embedding(9, 4), nn.Dropout(), nn.Linear(4, 2))
xg.save(model.state_dict(), "weights")
xg.serve(model, (xg.zeros((1, 5), xg.int64),), name="m", port=0, dynamic_axes={"input": [1]})
"""

    def infer(seed):
        ids = np.random.default_rng(seed).integers(0, 9, (1 + seed % 3, 2 + seed % 2))
        given = triton.InferInput("input", ids.shape, "INT64").set_data_from_numpy(
            ids, seed % 4 < 2
        )
        wanted = [triton.InferRequestedOutput("output", seed % 8 < 4)] if seed % 5 else None
        compression = (None, "gzip", "deflate")[seed % 3]
        result = client.infer(
            "m",
            [given],
            outputs=wanted,
            request_id=str(seed),
            request_compression_algorithm=compression,
        )
        assert result.get_response()["id"] == str(seed)
        np.testing.assert_allclose(result.as_numpy("output"), model(ids).numpy(), atol=1e-5)

    with (
        serving(program, tmp_path) as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client,
    ):
        model = nn.Sequential(nn.Embedding(9, 4), nn.Identity(), nn.Linear(4, 2))
        model.load_state_dict(xg.load(tmp_path / "weights"))
        wait_until(client.is_server_ready)
        assert client.is_server_live() and client.is_model_ready("m")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        assert client.get_model_metadata("m")["outputs"][0]["shape"] == [-1, -1, 2]
        for seed in range(40):
            infer(seed)
        given = triton.InferInput("input", [1, 2], "INT64").set_data_from_numpy(np.array([[1, 9]]))
        with pytest.raises(triton.InferenceServerException, match="9 is out of range"):
            client.infer("m", [given])
        assert "Warning" not in (tmp_path / "log").read_text()


def test_state_in_a_modules_globals_is_served_or_refused(tmp_path):
    (tmp_path / "helper.py").write_text("scale = 1\ndef model(x): return scale * x")
    program = "import helper, numpy, xpgrad\nhelper.scale = 5\n"
    program += "xpgrad.serve({}, numpy.zeros((1, 2)), name='m', port=0)"
    with serving(program.format("helper.model"), tmp_path) as server:
        assert server.infer(2) == (200, [10])
    with serving(program.format("lambda x: helper.model(x)"), tmp_path) as server:
        assert server.infer(2)[0] == 503
        assert server.process.wait(60) == 1
    assert "output differs in the worker" in (tmp_path / "log").read_text()


def test_a_function_that_remembers_requests_is_not_served(tmp_path):
    program = """
import numpy, xpgrad
seen = []
def model(x):
    seen.append(x.sum())
    return x + sum(seen)
xpgrad.serve(model, numpy.zeros((1, 2)), port=0)
"""
    with serving(program, tmp_path) as server:
        assert server.process.wait(60) == 1
    assert "depends on the model's previous call" in (tmp_path / "log").read_text()
