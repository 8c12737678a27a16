"""Random programs agree with op-by-op runs in value, gradient and the state that they leave."""

import gc
import math
import os

import numpy as np
import pytest
from support.loop_programs import (
    compare_random_program,
    native_iterations,
    op_by_op,
    random_program,
    reasons,
)

import xpgrad as xg
from xpgrad.compiler.loops import entry, ir, library
from xpgrad.compiler.loops.translator import Translator
from xpgrad.core.dtypes import int64

COUNT = 200 if os.environ.get("XPGRAD_EXHAUSTIVE") else 4


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_program(seed):
    compare_random_program(seed, exits=seed % 2 == 1)


def test_with_an_exit_after_every_iteration_and_no_tape_kept(monkeypatch):
    monkeypatch.setenv("XPGRAD_LOOP_MEMORY_MB", "0")
    for seed in range(COUNT):
        compare_random_program(seed, exits=seed % 2 == 1)
    gc.collect()  # the count includes the programs that are gone
    assert native_iterations() > COUNT


@pytest.mark.parametrize("seed", range(1 + COUNT // 20))
def test_with_an_exit_forced_at_each_statement(monkeypatch, seed):
    """The C leaves to Python when it reaches a line for the second time. The line is an input."""

    def statement(self, node):
        module = self.inputs.read(self.root, "key", "library")
        line = self.inputs.read(module, "attribute", "EXIT_LINE").value
        visits = vars(self).setdefault("visits", ir.ScalarSlot(int64))
        ir.emit(ir.ADD_TO, visits, 0, ir.convert(ir.apply("equal", line, node.lineno), int64))
        ir.check(ir.apply("less", ir.load(visits), 2), "an exit is forced")
        original(self, node)

    original, (program, text) = Translator._statement, random_program(seed)
    monkeypatch.setattr(Translator, "_statement", statement)
    monkeypatch.setattr(library, "EXIT_LINE", 0, raising=False)
    monkeypatch.setattr(entry, "MAX_CREDIT", math.inf)
    theta = np.random.default_rng(seed).uniform(0.1, 0.9, 4)
    expected = op_by_op(xg.value_and_grad(lambda x: program(x, [])), theta)
    for library.EXIT_LINE in range(text.count("\n") + 1):
        found = xg.value_and_grad(lambda x: program(x, []))(theta)
        np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-7, atol=1e-9)
    assert "an exit is forced" in reasons()
