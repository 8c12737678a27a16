"""On real CuPy, training steps never wait for the GPU, and compiled ones are one CUDA graph."""

import numpy as np
import pytest
from support.cuda_models import cnn, gpt, recurrent

import xpgrad as xg
from xpgrad import nn
from xpgrad.nn import functional as F


def training_step(task, precision):
    model, batch, make_optimizer = task(np.random.default_rng(0))
    model.to("cuda", "bfloat16" if precision == "bfloat16" else "float32")
    optimizer = make_optimizer(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        with xg.amp.autocast("cuda", "bfloat16", enabled=precision == "autocast"):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step, [xg.asarray(x).to("cuda") for x in batch]


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("task", [cnn, gpt, recurrent])
def test_steps_with_clipping(task, precision, log):
    step, batch = training_step(task, precision)
    compiled = xg.compile(step)
    for _ in range(8):
        compiled(*batch)
    assert compiled.explain().description.runs_on == "one CUDA graph"
    log.clear()
    compiled(*batch)
    assert log.launches.count("graph") == 1 and len(log.launches) <= 4
    step(*batch)
    assert not log.waits


@pytest.mark.parametrize("count", [8, 9, 200])
@pytest.mark.parametrize("join", [xg.concat, xg.stack])
def test_joining_many_arrays_keeps_the_graph(join, count):
    compiled = xg.compile(lambda x: join([x * i for i in range(count)], axis=1))
    for _ in range(5):
        compiled(xg.ones((2, 3), device="cuda"))
    assert compiled.explain().description.runs_on == "one CUDA graph"


@pytest.mark.parametrize("name", ["SparseAdam", "SGD", "Adagrad"])
def test_sparse_steps(name, log):
    table, ids = nn.Embedding(99, 5, sparse=True, device="cuda"), xg.arange(12, device="cuda")
    optimizer = getattr(xg.optim, name)(table.parameters())

    def step(ids):
        optimizer.zero_grad()
        xg.sin(table(ids)).sum().backward()
        nn.utils.clip_grad_norm_(table.parameters(), 1.0)
        optimizer.step()

    compiled = xg.compile(step)
    for _ in range(8):
        compiled(ids)
    assert compiled.explain().description.runs_on == "one CUDA graph"
    log.clear()
    step(ids)
    assert not log.waits
