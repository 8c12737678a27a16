"""Einstein summation, as a chain of matrix products in the order that opt-einsum picks."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Shape, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.symbols import at_hints
from xpgrad.ops.creation import count_up
from xpgrad.ops.indexing import permute_dims, read, reshape
from xpgrad.ops.linear import matmul, total
from xpgrad.ops.pointwise import cast, multiply


class Term(NamedTuple):
    """An array with a letter for each axis."""

    value: Value
    letters: str

    def arranged(self, letters: str) -> Value:
        if letters == self.letters:
            return self.value
        return permute_dims(self.value, [self.letters.index(letter) for letter in letters])

    def lengths(self, letters: str) -> Shape:
        return tuple(self.value.shape[self.letters.index(letter)] for letter in letters)


def einsum(subscripts: str, operands: Sequence[Value], optimize: object) -> Value:
    shapes = tuple(tuple(x.shape) for x in operands)
    # Any order of the products is right at all lengths, and the ops check the shapes again.
    inputs, output, order = at_hints(_plan, subscripts, shapes, optimize)
    dtype = dtypes.promote(*operands)
    terms = [_diagonals(Term(cast(x, dtype), s)) for x, s in zip(operands, inputs, strict=True)]
    for positions in order:
        term, *partners = (terms.pop(position) for position in sorted(positions, reverse=True))
        while partners:
            partner = partners.pop()
            needed = output + "".join(other.letters for other in terms + partners)
            term = _contract(partner, term, needed)
        terms.append(term)
    return _sum_others(terms[0], output).arranged(output)


def only_rearranges(subscripts: str, shape: Shape) -> bool:
    """Whether this einsum of one operand is a transpose or a diagonal, with no sum."""
    (letters,), output, _ = at_hints(_plan, subscripts, (shape,), "auto")
    return bool(output) and set(letters) == set(output)


@lru_cache(maxsize=256)
def _plan(
    subscripts: str, shapes: tuple[Shape, ...], optimize: object
) -> tuple[list[str], str, list[tuple[int, ...]]]:
    import opt_einsum

    try:
        order, info = opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=optimize)
        inputs = info.input_subscripts.split(",")
        if len(set(info.output_subscript)) < len(info.output_subscript):
            raise ValueError("A letter repeats in the output.")
    except (ValueError, IndexError) as error:
        raise ShapeError(f"einsum({subscripts!r}) does not fit shapes {shapes}. {error}") from None
    return inputs, info.output_subscript, order


def _diagonals(term: Term) -> Term:
    """Take the diagonal over axes that share a letter, as in "ii->i"."""
    value, letters = term
    for letter in dict.fromkeys(letters):
        axes = [axis for axis, other in enumerate(letters) if other == letter]
        if len(axes) > 1:
            rest = [axis for axis in range(len(letters)) if axis not in axes]
            if any(value.shape[axis] != value.shape[axes[0]] for axis in axes):
                raise ShapeError(f"einsum needs equal lengths for {letter!r}, not {value.shape}.")
            along = count_up(length=value.shape[axes[0]], device=device_of(value))
            value = read(permute_dims(value, axes + rest), *[along] * len(axes), path=())
            letters = letter + letters.replace(letter, "")
    return Term(value, letters)


def _sum_others(term: Term, needed: str) -> Term:
    axes = tuple(axis for axis, letter in enumerate(term.letters) if letter not in needed)
    if not axes:
        return term
    kept = "".join(letter for letter in term.letters if letter in needed)
    summed = cast(total(term.value, axes=axes), dtypes.dtype_of(term.value))
    return Term(reshape(summed, term.lengths(kept)), kept)


def _drop_broadcast(term: Term, other: Term) -> Term:
    """Remove the axes of length 1 that broadcast against a longer axis of `other`."""
    stretched = {x for x in other.letters if other.lengths(x) != (1,)}
    kept = "".join(x for x in term.letters if x not in stretched or term.lengths(x) != (1,))
    return Term(reshape(term.value, term.lengths(kept)), kept)


def _contract(a: Term, b: Term, needed: str) -> Term:
    a, b = _drop_broadcast(a, b), _drop_broadcast(b, a)
    a, b = _sum_others(a, needed + b.letters), _sum_others(b, needed + a.letters)
    stacked = "".join(x for x in a.letters if x in b.letters and x in needed)
    summed = "".join(x for x in a.letters if x in b.letters and x not in needed)
    rows = "".join(x for x in a.letters if x not in b.letters)
    columns = "".join(x for x in b.letters if x not in a.letters)
    left, right = _matrices(a, stacked, rows, summed), _matrices(b, stacked, summed, columns)
    product = matmul(left, right) if summed else multiply(left, right)
    shape = a.lengths(stacked + rows) + b.lengths(columns)
    return Term(reshape(product, shape), stacked + rows + columns)


def _matrices(term: Term, stacked: str, rows: str, columns: str) -> Value:
    groups = (stacked, rows, columns) if stacked else (rows, columns)
    shape = tuple(math.prod(term.lengths(group)) for group in groups)
    return reshape(term.arranged(stacked + rows + columns), shape)
