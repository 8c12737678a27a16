"""Optimizer steps."""

import numpy as np
import pytest
from support.cuda_kernels import assert_close, every_float, exact, normal, portable, shifted, upload

from xpgrad.adapters.cupy.operands import wide
from xpgrad.adapters.cupy.optimizer_steps import MAX_TENSORS
from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.devices import as_device
from xpgrad.ops import optimizer_steps

pytestmark = pytest.mark.usefixtures("order")

SHAPES = [(), (3, 5), (0, 2), (8192,), (2, 8195), (64,)]
ADAM = (0.01, 0.3, 0.9, 0.999, 1e-8)
RULES = [  # the op, which state it keeps, its numbers, and its flags
    (optimizer_steps.sgd_update, [False], (0.1, 0.0, 1.0, 0.0), {"nesterov": False}),
    (optimizer_steps.sgd_update, [True], (0.1, 0.9, 0.8, 0.01), {"nesterov": False}),
    (optimizer_steps.sgd_update, [True], (0.1, 0.9, 1.0, 0.0), {"nesterov": True}),
    (optimizer_steps.adam_update, [True, True, False], (*ADAM, 0.0, 0.99), {}),
    (optimizer_steps.adam_update, [True, True, True], (*ADAM, 0.1, 1.0), {}),
    (optimizer_steps.rmsprop_update, [True, False, False], (0.01, 0.99, 1e-8, 0.0, 0.0), {}),
    (optimizer_steps.rmsprop_update, [True, True, True], (0.01, 0.99, 1e-8, 0.1, 0.9), {}),
    (optimizer_steps.adamax_update, [True, True], (0.1, 0.9, 0.999, 1e-8, 0.1), {}),
    (optimizer_steps.adagrad_update, [True], (0.1, 1e-10, 0.1), {}),
    (optimizer_steps.adadelta_update, [True, True], (1.0, 0.9, 1e-6, 0.1), {}),
]


def arguments(shape, dtype, kept, numbers):
    arrays = [normal(shape, dtype, seed) for seed in (0, 1)]
    for seed, is_kept in enumerate(kept):
        state = np.random.default_rng(seed).uniform(0.2, 0.4, shape).astype(dtype)
        arrays.append(state if is_kept else None)
    return [*arrays, *numbers]


def check_many(op, calls, **flags):
    kernel = as_device("cuda").adapter.kernels[ExtraKernel(op, "many")]
    on_gpu = [[upload(x) for x in call] for call in calls]
    for call, given, results in zip(calls, on_gpu, kernel(on_gpu, **flags), strict=True):
        with portable():
            expected = op(*map(exact, call), **flags)
        dtypes = [call[0].dtype] + [wide(call[0].dtype)] * (len(results) - 1)  # state is 32 bits up
        for found, wanted, dtype in zip(results, expected, dtypes, strict=True):
            assert (found is None) == (wanted is None)
            if found is not None:
                assert_close(found, np.asarray(wanted), dtype)
        np.testing.assert_array_equal(given[0].get(), call[0])  # a tape may still hold it


@every_float
@pytest.mark.parametrize(("op", "kept", "numbers", "flags"), RULES, ids=str)
def test_updates(op, kept, numbers, flags, dtype):
    check_many(op, [arguments(shape, dtype, kept, numbers) for shape in SHAPES], **flags)


def test_views_dtypes_and_settings_mix_in_one_call():
    calls = [
        arguments((4, 5), dtype, [True], (lr, 1e-10, 0.0))
        for dtype in (np.float32, np.float64)
        for lr in (0.1, 0.5)
    ]
    for call in calls:
        call[:3] = shifted(call[0]), np.asfortranarray(call[1]), np.flip(call[2])
    check_many(optimizer_steps.adagrad_update, calls)


@pytest.mark.parametrize(("count", "launches"), [(MAX_TENSORS, 1), (MAX_TENSORS + 1, 2)])
def test_parameters_share_a_launch(count, launches, emulated):
    calls = [arguments((1 + i % 7,), np.float32, [True], (0.1, 1e-10, 0.0)) for i in range(count)]
    with emulated.launches() as launched:
        check_many(optimizer_steps.adagrad_update, calls)
    assert len(launched) == launches
