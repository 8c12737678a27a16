"""Random numbers: known bits, the same on every device, with the right distributions."""

import math

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.ops.threefry import random_bits

N = 20_000


@pytest.fixture(autouse=True)
def seeded():
    xg.manual_seed(0)


def words(seed, offset, blocks, device):
    return xg.asarray(random_bits(seed, offset, blocks=blocks, device=device)).tolist()


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0, 0), (0, 0), [0x6B200159, 0x99BA4EFE]),
        ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), [0x1CB996FC, 0xBB002BE7]),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_random123s_known_answers_for_threefry2x32_20(counter, key, answer, device):
    assert words(key[0] + (key[1] << 32), counter[0] + (counter[1] << 32), 1, device) == answer


def test_the_counter_carries_into_its_high_word(device):
    singly = [word for i in range(-2, 2) for word in words(7, 2**32 + i, 1, device)]
    assert words(7, 2**32 - 2, 4, device) == singly


DRAWS = {
    "random": lambda: xg.random.random(5),
    "float32": lambda: xg.random.random((2, 3), "float32"),
    "uniform": lambda: xg.random.uniform([0, 1], 5),
    "normal": lambda: xg.random.normal(1, 2, 5),
    "integers": lambda: xg.random.integers(-5, 1000, 5),
    "huge integers": lambda: xg.random.integers(2**63 + 5, size=5, dtype="uint64"),
    "permutation": lambda: xg.random.permutation(9),
    "choice": lambda: xg.random.choice(4, 9, p=[0.1, 0.2, 0.3, 0.4]),
    "distinct": lambda: xg.random.choice(20, 5, replace=False),
    "categorical": lambda: xg.random.categorical([0.0, 1.0, 0.5], size=9),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_gives_the_same_numbers_on_every_device(name, other_device):
    first, second = DRAWS[name](), DRAWS[name]()
    xg.manual_seed(0)
    with xg.use(other_device):
        again = DRAWS[name]()
    assert (again.device, again.dtype) == (other_device, first.dtype)
    np.testing.assert_allclose(again.numpy(), first.numpy(), rtol=1e-13)
    assert first.tolist() != second.tolist()


def assert_uniform(sample):
    """Kolmogorov and Smirnov's test, which a true sample fails once in a thousand times."""
    gaps = np.sort(sample) - (np.arange(len(sample)) + 0.5) / len(sample)
    assert abs(gaps).max() < 1.95 / math.sqrt(len(sample))


def assert_frequencies(draws, chances):
    counts, chances = np.bincount(draws.numpy(), minlength=len(chances)), np.array(chances)
    spread = np.sqrt(draws.size * chances * (1 - chances))
    assert (abs(counts - draws.size * chances) <= 4 * spread).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_continuous_distributions(dtype):
    assert_uniform(xg.random.random(N, dtype).numpy())
    assert_uniform((xg.random.uniform(-1, 3, N, dtype=dtype).numpy() + 1) / 4)
    normal = xg.random.normal(1, 2, N, dtype=dtype).numpy()
    assert_uniform([math.erfc((1 - x) / 2 / math.sqrt(2)) / 2 for x in normal.tolist()])
    assert normal.dtype == dtype
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 4 / math.sqrt(N)


def test_discrete_distributions():
    chances = [0.5, 0, 0.3, 0.2]
    assert_frequencies(xg.random.integers(1, 3, N, endpoint=True), [0, 1 / 3, 1 / 3, 1 / 3])
    assert_frequencies(xg.random.choice(4, N, p=chances), chances)
    assert_frequencies(xg.random.categorical([2.0, -np.inf, 2.0], size=N), [0.5, 0, 0.5])
    assert_frequencies(xg.random.categorical(np.log([[0.9], [0.1]]), 0, (N, 1))[:, 0], [0.9, 0.1])


def test_a_range_that_does_not_divide_the_bits_is_not_biased():
    high = 3 * 2**62  # taking the remainder would make the lowest third twice as likely
    assert_uniform(xg.random.integers(high, size=N, dtype="uint64").numpy() / float(high))
    assert_uniform(xg.random.integers(-(2**63), 2**63, N).numpy() / 2.0**64 + 0.5)


def test_shuffles_and_draws_without_replacement():
    orders = xg.vmap(lambda _: xg.random.permutation(3))(xg.zeros(N))
    assert (xg.sort(orders) == [0, 1, 2]).all()
    assert_frequencies(orders[:, 0] * 2 + (orders[:, 1] > orders[:, 2]), [1 / 6] * 6)
    pairs = xg.vmap(lambda _: xg.random.choice(3, 2, False, [0.5, 0.4, 0.1]))(xg.zeros(N))
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert_frequencies(pairs[:, 0], [0.5, 0.4, 0.1])
    assert_frequencies(pairs[:, 1][pairs[:, 0] == 0], [0, 0.8, 0.2])


TABLE = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.random(),
        lambda rng: rng.random((2, 0), dtype=np.float32),
        lambda rng: rng.uniform(low=[0, 1], high=[[2], [3]]),
        lambda rng: rng.normal(loc=[0, 1], scale=0, size=(3, 2)),
        lambda rng: rng.integers(5),
        lambda rng: rng.integers([1, 2], [[5], [6]]),
        lambda rng: rng.integers(0, 255, size=3, dtype=np.uint8, endpoint=True),
        lambda rng: rng.integers(2, size=3, dtype=bool),
        lambda rng: rng.permutation(0),
        lambda rng: rng.permutation(TABLE, axis=1),
        lambda rng: rng.choice(5),
        lambda rng: rng.choice([1.5, 2.5], replace=False),
        lambda rng: rng.choice(TABLE, (4, 5), axis=1),
        lambda rng: rng.choice(TABLE, size=2, replace=False, p=[0.5, 0.5], shuffle=False),
    ],
)
def test_shapes_and_dtypes_are_those_of_numpys_generator(draw, device):
    expected = np.asarray(draw(np.random.default_rng(0)))
    ours = draw(xg.random)
    with xg.use(device):
        there = draw(xg.random)
    assert (
        (ours.shape, ours.dtype) == (there.shape, there.dtype) == (expected.shape, expected.dtype)
    )


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rng: rng.random(-1), "negative"),
        (lambda rng: rng.random(2, np.int64), "int64"),
        (lambda rng: rng.uniform(2, 1), "range"),
        (lambda rng: rng.uniform(0, np.inf), "range"),
        (lambda rng: rng.normal(0, -1), "scale"),
        (lambda rng: rng.normal([0, 1], 1, 3), "size=3"),
        (lambda rng: rng.integers(3, 3), "below"),
        (lambda rng: rng.integers(np.zeros(1, np.uint8)), "below"),
        (lambda rng: rng.integers(300, dtype=np.int8), "int8"),
        (lambda rng: rng.integers(-1, 3, dtype=np.uint64), "uint64"),
        (lambda rng: rng.normal(1j), "real"),
        (lambda rng: rng.choice(3, -1, replace=False), "negative"),
        (lambda rng: rng.choice(0), "from 0"),
        (lambda rng: rng.choice(2, 3, replace=False), "3 from 2"),
        (lambda rng: rng.choice(2, p=[0.5, 0.6]), "sum to 1"),
        (lambda rng: rng.choice(2, p=[1.5, -0.5]), "negative"),
        (lambda rng: rng.choice(2, p=[1.0]), "each of 2"),
        (lambda rng: rng.choice(2, 2, False, [1, 0]), "distinct"),
    ],
)
def test_what_numpys_generator_refuses_is_refused(draw, message):
    errors = (ValueError, TypeError, OverflowError)
    with pytest.raises(errors):
        draw(np.random.default_rng(0))
    with pytest.raises(errors, match=message):
        draw(xg.random)


def test_categorical_refuses_a_row_with_no_chances():
    for row in ([-np.inf, -np.inf], [0, np.nan]):
        with pytest.raises(ValueError, match="finite"):
            xg.random.categorical([[0, 0], row])


def test_each_example_of_nested_vmaps_draws_its_own_numbers(device):
    draws = xg.vmap(xg.vmap(lambda x: xg.random.normal(x, 1, 2)))(xg.zeros((3, 4), device=device))
    assert (draws.shape, len(np.unique(draws.numpy()))) == ((3, 4, 2), 24)


def test_location_and_scale_can_be_differentiated():
    value, (by_loc, by_scale) = xg.value_and_grad(xg.random.normal, (0, 1))(1.0, 2.0)
    assert (by_loc, by_scale) == pytest.approx((1, (value - 1) / 2))
