"""Draws from NumPy's generators in a native loop, which give the very numbers that Python would.

Before a run, a copy of the generator fills a buffer. The loop takes its numbers from there, and
afterwards the generator itself skips as many. That is exact for draws of one kind only.
"""

import functools
from collections.abc import Callable

import numpy as np

from xpgrad.compiler.loops import indexing, ir
from xpgrad.compiler.loops.inputs import Object
from xpgrad.compiler.loops.objects import Objects
from xpgrad.compiler.loops.snapshot import USED_UP, Draws
from xpgrad.compiler.loops.values import ArrayView, Items, Scalar, Symbolic, stored, truth
from xpgrad.core.dtypes import float64

ZERO, ONE = Scalar.of(0.0), Scalar.of(1.0)


def _draw(
    kind: str, objects: Objects, rng: Object, loc: Symbolic, scale: Symbolic, size: Symbolic
) -> Symbolic:
    """`loc + scale * rng.kind(size)`, which is how NumPy makes its other draws."""

    def call(function: Symbolic, *args: Symbolic) -> Symbolic:
        return stored(objects.call(function, list(args), {}))

    draws = objects.inputs.draws.setdefault(rng, Draws(kind))
    ir.check(draws.kind == kind, "it draws from two kinds of distribution")
    loc, scale = stored(loc), stored(scale)
    ir.check(truth(call(np.all, call(np.less_equal, ZERO, scale))), "a scale is negative")
    out = call(np.zeros, call(np.shape, call(np.add, loc, scale)) if size is None else size)
    pointer, count = objects.inputs.read(rng, "draws", draws)
    start = objects.control.get((rng, kind)).value
    objects.control.state[rng, kind] = Scalar.of(end := ir.add(start, ir.times(*out.shape)))
    ir.check(ir.apply("less_equal", end, count), USED_UP)
    numbers = ArrayView(pointer, start, out.shape, out.strides)
    indexing.write(out, call(np.add, loc, call(np.multiply, scale, numbers)))
    return Scalar(out.element([]), float64) if size is None and not out.ndim else out


_normal, _uniform = (functools.partial(_draw, kind) for kind in ("standard_normal", "random"))
RULES: dict[str, Callable[..., Symbolic]] = {
    "standard_normal": lambda _, rng, size=None: _normal(_, rng, ZERO, ONE, size),
    "normal": lambda _, rng, loc=ZERO, scale=ONE, size=None: _normal(_, rng, loc, scale, size),
    "randn": lambda _, rng, *n: _normal(_, rng, ZERO, ONE, Items([*n]) if n else None),
    "random": lambda _, rng, size=None: _uniform(_, rng, ZERO, ONE, size),
    "rand": lambda _, rng, *n: _uniform(_, rng, ZERO, ONE, Items([*n]) if n else None),
    "uniform": lambda _, rng, low=ZERO, high=ONE, size=None: _uniform(
        _,
        rng,
        stored(low),
        _.call(np.subtract, [_.call(np.array, [high, float], {}), low], {}),
        size,
    ),
}
