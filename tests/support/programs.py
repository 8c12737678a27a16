"""Random index keys, and random programs of views and writes that run on NumPy and on tensors."""

import math
import operator

import numpy as np


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_shape(rng, least=1):
    return tuple(int(n) for n in rng.integers(least, 5, rng.integers(1, 4)))


def random_slice(rng, length):
    """Its bounds may be missing, negative or out of range."""
    start, stop = (
        pick(rng, [None, None, int(rng.integers(-length - 1, length + 2))]) for _ in "ab"
    )
    return slice(start, stop, pick(rng, [None, None, 2, -1, -2]))


def random_key(rng, shape, fancy):
    """A key for this shape. With `fancy` it may hold masks and integer arrays, and be invalid."""
    items, axis, has_ellipsis = [], 0, False
    while rng.random() < (0.85 if axis < len(shape) else 0.2):
        kind = pick(
            rng, ["slice", "slice", "int", "new", "..."] + fancy * ["array", "array", "mask"]
        )
        if kind == "new":
            items.append(None)
        elif kind == "..." and not has_ellipsis:
            has_ellipsis, axis = True, int(rng.integers(axis, len(shape) + 1))
            items.append(...)
        elif kind == "mask":
            lengths = shape[axis : axis + pick(rng, [0, 1, 1, 1, 2])]
            items.append(np.asarray(rng.random(lengths) < 0.7))
            axis += len(lengths)
        elif axis < len(shape):
            length, axis = shape[axis], axis + 1
            if kind == "int" and length:
                items.append(int(rng.integers(-length, length)))
            elif kind == "array" and length:
                array = rng.integers(-length, length, pick(rng, [(), (1,), (3,), (3,), (2, 1)]))
                items.append(array.tolist() if rng.random() < 0.3 else np.asarray(array))
            else:
                items.append(random_slice(rng, length))
    if has_ellipsis:  # what follows it was made for the last axes
        items += [slice(None)] * (len(shape) - axis)
    return tuple(items)


def random_reshape(rng, shape):
    size, lengths = math.prod(shape), []
    for _ in range(rng.integers(3)):
        lengths.append(pick(rng, [n for n in range(1, size + 1) if size % n == 0] or [2]))
        size //= lengths[-1]
    return (*lengths, size)


def random_view(rng, shape):
    """A function that takes a view, unless it is a reshape that has to copy."""
    kind = pick(rng, ["index", "index", "transpose", "reshape"])
    if kind == "index":
        key = random_key(rng, shape, fancy=False)
        return operator.itemgetter(key if ... in key else (*key, ...))
    if kind == "transpose":
        return operator.methodcaller("transpose", tuple(map(int, rng.permutation(len(shape)))))
    return operator.methodcaller("reshape", random_reshape(rng, shape))


def _fitted(xp, source, shape):
    """Something of this shape: a view of `source` where one fits, so that writes can overlap."""
    if source.size >= math.prod(shape):
        return source.reshape(-1)[: math.prod(shape)].reshape(shape)
    return xp.sin(source).sum()


def _random_step(rng, values):
    """A function of the namespace and the list of variables, which it extends or writes to."""
    target, source = (int(i) for i in rng.integers(len(values), size=2))
    shape = values[target].shape
    view, key = random_view(rng, shape), random_key(rng, shape, fancy=rng.random() < 0.6)
    update = pick(rng, [operator.iadd, operator.isub, operator.imul])

    def take_view(xp, v):
        v.append(view(v[target]))

    def compute(xp, v):
        v.append(_fresh(xp, xp.sin(v[target][key]) * xp.cos(v[source]).sum() / 4))

    def copy(xp, v):
        v.append(v[target].copy())

    def assign(xp, v):
        value = _fitted(xp, v[source], v[target][key].shape)
        v[target][key] = value.copy() if xp is np else value  # NumPy guards only some overlaps

    def assign_number(xp, v):
        v[target][key] = 0.5

    def update_part(xp, v):
        part = v[target][key]
        v[target][key] = update(part, _fitted(xp, v[source], part.shape))

    def update_whole(xp, v):
        update(v[target], _fitted(xp, v[source], shape))

    steps = [take_view] * 3 + [assign, update_part] * 2
    return pick(rng, [*steps, compute, copy, assign_number, update_whole])


def _fresh(xp, x):
    """An array in C order, even where NumPy would keep another layout or return a scalar."""
    return np.array(x, order="C") if xp is np else x[...].copy()


def random_program(seed, length=10):
    """A function of a namespace and two arrays, which returns all its variables, and the shapes."""
    rng = np.random.default_rng(seed)
    shapes = [random_shape(rng), random_shape(rng)]
    values, steps = [np.zeros(shape) for shape in shapes], []
    while len(steps) < length:
        step = _random_step(rng, values)
        try:
            step(np, values)
        except IndexError:  # the key's arrays do not broadcast together
            continue
        steps.append(step)

    def program(xp, *arguments):
        variables = [_fresh(xp, x) for x in arguments]
        for step in steps:
            step(xp, variables)
        return xp.concat([x.reshape(-1) for x in variables])

    return program, shapes
