"""Random programs agree with op-by-op runs in value, gradient and the state that they leave."""

import os

import pytest
from support.loop_programs import compare_random_program, native_iterations

COUNT = 200 if os.environ.get("XPGRAD_EXHAUSTIVE") else 4


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_program(seed):
    compare_random_program(seed, exits=seed % 2 == 1)


def test_with_an_exit_after_every_iteration_and_no_tape_kept(monkeypatch):
    monkeypatch.setenv("XPGRAD_LOOP_MEMORY_MB", "0")
    for seed in range(COUNT):
        compare_random_program(seed, exits=seed % 2 == 1)
    assert native_iterations() > COUNT
