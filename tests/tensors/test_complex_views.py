"""Writes through `.real`, `.imag` and `.view(dtype)` reach the tensor that they came from."""

import numpy as np
import pytest
from support import derivatives

import xpgrad as xg


def scale_real_part(z):
    z = z * z
    part = z.real
    part *= z.imag + 2
    return z * part


def write_into_a_slice(z):
    z = z * 1
    z[:, 1:].imag[0, ::-1] = z.real[1, :2] ** 2
    z.T.real[[0, 2]] = 3.0
    return z


def write_through_pairs(z):
    z = z * 1
    pairs = z.view(z.real.dtype)
    pairs[:, 1:3] *= pairs[:, 3:5]
    pairs.view(z.dtype).imag[0] += 1
    return z.view(z.dtype) * pairs[:, :3]


@pytest.mark.parametrize("program", [scale_real_part, write_into_a_slice, write_through_pairs])
def test_programs_match_numpy(program, device):
    rng = np.random.default_rng(0)
    examples = [[rng.normal(size=(2, 3)) + 1j * rng.normal(size=(2, 3))] for _ in range(3)]
    (z,) = examples[0]
    derivatives.assert_same(program(xg.tensor(z, device=device)), program(z), device)
    derivatives.check_first_order(program, program, [z], device)
    derivatives.check_second_order(program, program, [z], device)
    derivatives.check_batching(program, examples, device)


def test_a_leaf_is_written_only_off_the_tape():
    z = xg.tensor([1 + 2j, 3 + 4j], requires_grad=True)
    with pytest.raises(xg.GradientError, match="leaf"):
        z.real[0] = 5
    with xg.no_grad():
        z.real[0] = 5
    z.data.imag[1] = np.inf
    assert z.tolist() == [5 + 2j, complex(3, np.inf)]
    assert z.is_leaf and z.requires_grad


def test_what_cannot_be_written_or_viewed():
    z = xg.zeros(3, complex)
    for target in (xg.broadcast_to(z, (2, 3)).real, z.real.imag):
        with pytest.raises(ValueError, match="read-only view"):
            target[0] = 1
    with pytest.raises(xg.ShapeError, match="last axis"):
        z.real.view(complex)
