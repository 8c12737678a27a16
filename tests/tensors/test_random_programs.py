"""Random programs and keys, against NumPy for values and finite differences for derivatives."""

from functools import partial

import numpy as np
import pytest
from support import derivatives
from support.derivatives import assert_same
from support.programs import (
    pick,
    random_key,
    random_program,
    random_reshape,
    random_shape,
    random_view,
)

import xpgrad as xg


def program_and_examples(seed):
    program, shapes = random_program(seed)
    rng = np.random.default_rng(seed)
    examples = [[rng.uniform(-1, 1, shape) for shape in shapes] for _ in range(2)]
    return partial(program, xg), partial(program, np), examples


def test_programs_give_numpys_values(device):
    for seed in range(300):
        ours, numpys, (arrays, _) = program_and_examples(seed)
        assert_same(ours(*derivatives.on(device, arrays)), numpys(*arrays), device)


def check_program(seed, device):
    ours, numpys, examples = program_and_examples(seed)
    derivatives.check_first_order(ours, numpys, examples[0], device)
    derivatives.check_second_order(ours, numpys, examples[0], device)
    derivatives.check_batched_gradients(ours, numpys, examples, device)


@pytest.mark.parametrize("seed", range(60))
def test_programs_have_the_right_derivatives(seed):
    check_program(seed, xg.zeros(0).device)


@pytest.mark.parametrize("seed", range(100, 108))
def test_programs_have_the_right_derivatives_on_portable_kernels(seed, other_device):
    check_program(seed, other_device)


def test_programs_under_vmap_match_a_loop(device):
    for seed in range(30):
        ours, _, examples = program_and_examples(seed)
        derivatives.check_batching(ours, examples, device)


def test_keys_read_and_write_as_numpys_do(device):
    rng = np.random.default_rng(0)
    for _ in range(1000):
        array = rng.standard_normal(random_shape(rng, least=rng.random() < 0.9))
        key, tensor = random_key(rng, array.shape, fancy=True), xg.tensor(array, device=device)
        try:
            part = array[key]
        except IndexError:
            with pytest.raises(IndexError):
                tensor[key]
            continue
        ours = tensor[key]
        assert_same(ours, part, device)
        value = rng.standard_normal(part.shape[rng.integers(part.ndim + 1) :])
        array[key], tensor[key] = value, xg.tensor(value, device=device)
        assert_same(tensor, array, device)
        assert_same(ours, part, device)  # a view has changed, and a copy has not


def test_reshape_and_ravel_are_views_exactly_where_numpys_are():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(1500):
        base = np.zeros(random_shape(rng))
        tensor = xg.tensor(base)
        theirs, ours = base, tensor
        for _ in range(rng.integers(1, 4)):
            view = random_view(rng, theirs.shape)
            theirs, ours = view(theirs), view(ours)
        shape = random_reshape(rng, theirs.shape)
        last = pick(rng, [lambda x: x.ravel(), lambda x, shape=shape: x.reshape(shape)])
        last(theirs)[...] = 1
        last(ours)[...] = 1
        np.testing.assert_array_equal(tensor.numpy(), base)
        outcomes.add(bool(base.any()))
    assert outcomes == {True, False}


def random_einsum(rng):
    lengths = dict(zip("abcdE", rng.choice([1, 2, 2, 3, 3, 3, 0], 5), strict=True))
    terms = ["".join(rng.choice(list(lengths), rng.integers(4))) for _ in range(rng.integers(1, 5))]
    stack, shapes = pick(rng, [(), (), (2,), (2, 3)]), []
    for position, term in enumerate(terms):
        stretches = {letter: rng.random() < 0.1 for letter in term}
        shapes.append([1 if stretches[letter] else lengths[letter] for letter in term])
        if stack and rng.random() < 0.7:
            place = rng.integers(len(term) + 1)
            terms[position] = f"{term[:place]}...{term[place:]}"
            shapes[-1][place:place] = [pick(rng, [n, n, 1]) for n in stack[rng.integers(2) :]]
    subscripts = ",".join(terms)
    if rng.random() < 0.7:
        kept = [x for x in rng.permutation(list(lengths)) if x in subscripts and rng.random() < 0.5]
        subscripts += "->" + "..." * ("..." in subscripts) + "".join(kept)
    return subscripts, [rng.standard_normal(shape) for shape in shapes]


def test_einsum_matches_numpy(device):
    rng = np.random.default_rng(0)
    for trial in range(300):
        subscripts, arrays = random_einsum(rng)
        ours, numpys = partial(xg.einsum, subscripts), partial(np.einsum, subscripts)
        assert_same(ours(*derivatives.on(device, arrays)), numpys(*arrays), device)
        if trial % 20 == 0:
            derivatives.check_first_order(ours, numpys, arrays, device)
