"""Polynomials with integer coefficients: the normal form of symbolic lengths.

A polynomial maps each monomial, a sorted tuple of variable names, to its coefficient. So
2ab + 3 is {("a", "b"): 2, (): 3}, and equal polynomials are equal dicts.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]
Polynomial: TypeAlias = dict[Monomial, int]


def _collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: Polynomial = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in sums.items() if coefficient}


def add(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collected((*p.items(), *q.items()))


def subtract(p: Polynomial, q: Polynomial) -> Polynomial:
    return add(p, {monomial: -coefficient for monomial, coefficient in q.items()})


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    return _collected((tuple(sorted(m + n)), a * b) for m, a in p.items() for n, b in q.items())


def _degree_first(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial


def divide(p: Polynomial, divisor: Polynomial) -> Polynomial | None:
    """The quotient by long division, or None if there is a remainder."""
    quotient, lead = {}, max(divisor, key=_degree_first)
    while p:
        first = max(p, key=_degree_first)
        if Counter(lead) - Counter(first) or p[first] % divisor[lead]:
            return None
        rest = tuple(sorted((Counter(first) - Counter(lead)).elements()))
        quotient[rest] = p[first] // divisor[lead]
        p = subtract(p, multiply({rest: quotient[rest]}, divisor))
    return quotient


def spelled(p: Polynomial) -> str:
    """The polynomial as a Python expression.

    >>> spelled({("a", "b"): 2, (): -3})
    '2*a*b - 3'
    """
    ordered = sorted(p, key=lambda monomial: (-len(monomial), monomial))
    terms = ("*".join((str(p[monomial]), *monomial)).removeprefix("1*") for monomial in ordered)
    return " + ".join(terms).replace("+ -", "- ") or "0"
