"""Calls of NumPy's functions, as text that runs on arrays and on tensors alike.

A case names its inputs, which are those of `inputs()`. Its last statement is its result.
`lifted(f)` calls `f` as `xg.lift` would, for what NumPy itself does not dispatch. A case that
starts with "!" reads values, and so cannot run under vmap.
"""

import ast
import functools

import numpy as np

from xpgrad.dropin.numpy.operands import first_tensor
from xpgrad.dropin.numpy.protocols import apply_function


def lifted(function):
    def call(*args, **kwargs):
        if first_tensor(args) is None:
            return function(*args, **kwargs)
        return apply_function(function, args, kwargs)

    return call


@functools.cache
def compiled(case):
    """A function from a dict of inputs to the case's result, and the names that it needs."""
    *statements, result = case.removeprefix("!").split("; ")
    code = compile("; ".join([*statements, f"result = ({result})"]), case, "exec")

    def run(given):
        scope = {"np": np, "lifted": lifted, **given}
        exec(code, scope)
        return scope["result"]

    used = {node.id for node in ast.walk(ast.parse(case.lstrip("!"))) if type(node) is ast.Name}
    return run, sorted(used.intersection(NAMES))


def leaves(tree):
    return [x for item in tree for x in leaves(item)] if isinstance(tree, tuple | list) else [tree]


def inputs(seed=0):
    normal = np.random.default_rng(seed).standard_normal
    gaps = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 1, 0]], bool)
    return {
        "s": normal(()),
        "t": 2 + 0.3 * normal(()),  # positive
        "u": normal(3),
        "v": normal(5),
        "w": normal(5),
        "long": normal(24),
        "p": 1.5 + 0.3 * np.tanh(normal(5)),  # above 1
        "f": 0.5 + 0.4 * np.tanh(normal(5)),  # between 0 and 1
        "grid": np.cumsum(0.6 + 0.4 * np.tanh(normal(5))) - 2,  # increasing
        "m": normal((3, 4)),
        "n": normal((3, 4)),
        "square": normal((3, 3)),
        "cube": normal((2, 3, 4)),
        "empty": normal((0, 3)),
        "gappy": np.where(gaps, np.nan, normal((3, 4))),
        "z": normal(5) + 1j * normal(5),
        "zm": normal((3, 4)) + 1j * normal((3, 4)),
        "mask": ~gaps,
        "i": np.array([2, 0, 2, 1, 2]),
        "j": np.array([4, 6, 1, 9, 3]),
    }


NAMES = set(inputs())


def each(template, words):
    return [template.replace("@@", word) for word in words.split()]


def lines(text):
    return text.strip().splitlines()


UFUNCS = [
    *each(
        "np.@@(v)",
        """absolute arcsinh arctan cbrt ceil cos cosh deg2rad degrees exp exp2 expm1 fabs floor
        isfinite isinf isnan logical_not modf negative positive rad2deg radians rint sign signbit
        sin sinh square tan tanh trunc""",
    ),
    *each("np.@@(p)", "arccosh log log10 log1p log2 reciprocal sqrt"),
    *each("np.@@(f)", "arccos arcsin arctanh"),
    *each("np.@@(z)", "absolute conjugate exp log sign sqrt tanh rint"),
    *each(
        "np.@@(v, w), np.@@(0.7, v)",
        """add arctan2 copysign divide divmod equal floor_divide fmax fmin fmod greater
        greater_equal heaviside hypot less less_equal logaddexp logaddexp2 logical_and logical_or
        logical_xor maximum minimum multiply nextafter not_equal remainder subtract""",
    ),
    *each("np.@@(p, v), np.@@(v, 2)", "power float_power"),
    *each("np.@@(i, j)", "bitwise_and bitwise_or bitwise_xor left_shift right_shift"),
    *each("!np.@@(i, j)", "gcd lcm"),
    *each("np.@@(gappy, n), np.@@(n, gappy)", "fmax fmin"),
    *lines("""
np.invert(i)
!np.bitwise_count(j)
!np.spacing(v)
!np.frexp(v)
np.ldexp(v, i), np.ldexp(v, -3)
np.heaviside(i - 1, v)
np.fmod(j - 5, 3)
np._core.umath.clip(v, -0.5, f)
np.matmul(square, m), np.matmul(m, n, axes=[(0, 1), (1, 0), (1, 0)])
np.vecdot(zm, m), np.vecdot(m, n, axis=0), np.vecdot(m, n, axis=0, keepdims=True)
np.matvec(cube, m[0])
np.vecmat(z[:3], cube)
np.add(v, w, out=f) is f, f
np.add(v, w, f[::-1]), f
np.sin(s, out=v)
np.multiply(m, 2, out=m.T.T), m
np.divide(m, n * mask, out=np.zeros_like(m * 1.0), where=mask)
np.log(v, out=w, where=v > 0)
np.add(v, 1, out=(z,), where=w > 0)
np.modf(v, out=(w, None)), w
np.add(i, j, dtype=float), np.exp(v, dtype=complex), np.add(i, 1, signature="dd->d")
np.multiply(v, 3, out=i, casting="unsafe")
lifted(np.add)([s, t, 1.0], u), lifted(np.exp)([[s, 1], [2, t]])
"""),
    *each(
        "np.@@.reduce(m), np.@@.reduce(cube, (0, 2), keepdims=True), np.@@.reduce(m, None)",
        "add multiply maximum minimum logaddexp logaddexp2 hypot logical_and logical_xor",
    ),
    *each("np.@@.reduce(m, 1, initial=0.3, where=mask)", "add maximum logaddexp subtract fmin"),
    *each("np.@@.reduce(gappy, 1), np.@@.accumulate(gappy, 1)", "fmax fmin"),
    *each(
        "np.@@.accumulate(v), np.@@.accumulate(cube, -1), np.@@.accumulate(empty)",
        "add multiply maximum minimum logaddexp hypot subtract divide logical_or",
    ),
    *each("np.@@.reduceat(v, [0, 2, 1, 4]), np.@@.reduceat(m, [1, 3], 1)", "add maximum divide"),
    *each("np.@@.outer(v, m), np.@@.outer(s, u)", "add subtract multiply maximum less"),
    *each("np.@@.at(u, i, v); u", "add subtract"),
    *each("!np.@@.at(u, i, p); u", "multiply maximum divide"),
    *lines("""
np.subtract.reduce(v), np.divide.reduce(m, 1), np.bitwise_and.reduce(j), np.hypot.reduce(empty)
np.add.reduce(m, 0, None, n[0]), n
np.add.reduce(mask), np.add.reduce(s), np.add.accumulate(i, dtype=float)
np.add.at(m, (i, 1), v); np.add.at(m.T, (slice(2), [0, 0]), s); m
!np.add.at(m, mask[:, 0] | True, 2); m
!np.negative.at(v, i); np.add.at(j, i, 1); np.hypot.at(j, i, j[::-1] + 0); v, j
"""),
]

REDUCTIONS = [
    *each(
        "np.@@(cube), np.@@(cube, (0, 2), keepdims=True), np.@@(m, axis=-1), np.@@(s)",
        "sum prod mean var std max amax min amin ptp any all count_nonzero median average",
    ),
    *each(
        "np.@@(gappy), np.@@(gappy, 0), np.@@(gappy, axis=1, keepdims=True), np.@@(i)",
        "nansum nanprod nanmean nanvar nanmax nanmin nanmedian",
    ),
    *each("np.@@(m, 1, where=mask), m.@@(1, where=mask)", "sum prod mean var std any all"),
    *each("np.@@(m, 0, initial=0.2, where=mask), empty.@@(0, initial=s * 0)", "sum prod max min"),
    *each("np.@@(m, 1, out=u) is u, u", "sum mean max std median ptp"),
    *each("np.@@(m), np.@@(m, 1), np.@@(s), m.@@(0, complex)", "cumsum cumprod"),
    *each("np.@@(gappy), np.@@(gappy, 0)", "nancumsum nancumprod"),
    *each("np.@@(m, axis=1, include_initial=True), np.@@(v)", "cumulative_sum cumulative_prod"),
    *each("np.@@(m), np.@@(m, 1, keepdims=True), np.@@(s)", "argmax argmin"),
    *each("!np.@@(gappy), np.@@(gappy, 1)", "nanargmax nanargmin"),
    *each("lifted(np.@@)([s, t, 0.5]), lifted(np.@@)([v, w], axis=0)", "sum max mean std median"),
    *each(
        "np.quantile(long, [0, 0.13, 0.5, 1], method='@@'), np.quantile(m, 0.4, 1, method='@@')",
        """linear lower higher midpoint nearest inverted_cdf averaged_inverted_cdf hazen weibull
        closest_observation interpolated_inverted_cdf median_unbiased normal_unbiased""",
    ),
    *lines("""
np.nanstd(gappy, 1, ddof=1), np.nanvar(gappy, 0, ddof=2)
np.var(zm, 1), np.std(zm, 0, ddof=1, where=mask | True), np.nanmean(zm)
np.var(m, 1, mean=u[:, None]), np.std(m, correction=1), m.var(0, None, None, 1)
np.sum(i, dtype=float), np.mean(i), np.mean(v, dtype=complex), np.sum(mask, 0), np.sum(s, axis=0)
np.median(gappy, 1), np.median(i), np.median(long)
np.percentile(cube, [[10, 50], [20, 95]], (2, 0), keepdims=True), np.percentile(i, 30)
!np.quantile(j, 1), np.quantile(j, [0, 1])
!np.quantile(long, f), np.percentile(m, 100 * f[0], 0)
np.nanquantile(gappy, [0.2, 0.9], 1), np.nanpercentile(gappy, 35)
!np.nanquantile(gappy, 0.3, 1, method="higher")
!np.quantile(m, [0.3, 0.6], 1, method="inverted_cdf", weights=p[:4])
np.average(m, 1, p[:4], returned=True), np.average(m, weights=abs(n) + 1, keepdims=True)
np.average(cube, (2, 1), m.T ** 2 + 1), np.average(m, 0, returned=True)
np.cov(m), np.cov(v), np.cov(v, w, bias=True), np.cov(m, n, rowvar=False, ddof=0), np.cov(zm)
np.cov(m, fweights=j[:4], aweights=p[:4]), np.cov(v, w, False, aweights=p)
np.corrcoef(m), np.corrcoef(v, w), np.corrcoef(m, rowvar=False), np.corrcoef(zm), np.corrcoef(v)
!np.bincount(i), np.bincount(i, v, minlength=5)
!np.histogram(long, 4), np.histogram(v, 3, (-2, 2), weights=w), np.histogram(long, "auto")
!np.histogram(long, grid, density=True), np.histogram(v, 2, density=True, weights=p)
!np.histogram_bin_edges(long, 3), np.histogram_bin_edges(v, 3, (-t, t))
!np.histogram2d(v, w, (2, 3), weights=p), np.histogram2d(v, w, grid)
!np.histogramdd(long.reshape(8, 3), 2, density=True)
"""),
]

SHAPES = [
    *each("np.@@(s), np.@@(v, m), np.@@(cube)", "atleast_1d atleast_2d atleast_3d"),
    *each("np.@@(m), np.@@(cube)", "flip fliplr flipud transpose matrix_transpose ravel squeeze"),
    *each("np.@@([v, w]), np.@@((m, n)), np.@@([s, 2.0])", "stack vstack hstack dstack"),
    *each("np.@@(cube, 1), np.@@(cube, [1, 3])", "split array_split vsplit hsplit dsplit"),
    *each("np.@@(m), np.@@(cube, 1), np.@@(v, -1)", "tril triu"),
    *each("np.@@(m, 1), np.@@(v), np.@@(u, -2), np.@@(m, 9)", "diag diagflat"),
    *each(
        "np.pad(m, ((1, 7), (2, 0)), '@@'), np.pad(v, 2, '@@'), np.pad(u[:1], 3, '@@')",
        "constant edge linear_ramp maximum mean median minimum reflect symmetric wrap",
    ),
    *each(
        "np.pad(m, ((9, 7), (2, 1)), '@@', reflect_type='odd'), "
        "np.pad(u[:1], 2, '@@', reflect_type='odd')",
        "reflect symmetric",
    ),
    *lines("""
np.pad(m, 1, constant_values=((1, 2), (3, 4))), np.pad(v, 1, "empty")[1:-1], np.pad(v, 0)
np.pad(v, (1, 2), constant_values=s), np.pad(v, 3, "linear_ramp", end_values=(s, t))
np.pad(m, 2, "mean", stat_length=2), np.pad(j, 2, "mean"), np.pad(j, 3, "linear_ramp")
np.pad(m, 1, lambda line, width, axis, options: line.__setitem__(0, 2 * line[1]))
np.reshape(m, (2, -1)), np.reshape(m.T, 12), np.reshape(m, (6, 2), order="F")
m.reshape(2, 6, order="F"), m.T.ravel("F"), m.flatten("F"), v.ravel("K"), m.reshape(-1, copy=True)
np.swapaxes(cube, 0, -1), np.moveaxis(cube, (0, 1), (2, 0)), np.transpose(cube, (1, 0, 2))
np.rollaxis(cube, 2), np.rollaxis(cube, 0, 3), np.rollaxis(cube, 0, -1)
np.expand_dims(m, (0, 2)), np.squeeze(m[:1], 0)
np.broadcast_to(u, (2, 3)), np.broadcast_arrays(m, n)
np.broadcast_arrays(m, u[:, None])[1] * 1
np.meshgrid(u, v), np.meshgrid(u, v, w, indexing="ij", sparse=True)
np.rot90(m), np.rot90(cube, 2, (1, 2)), np.rot90(cube, -1, (2, 0)), np.rot90(m, 0)
np.roll(m, 5), np.roll(m, (1, -1), (0, 1)), np.roll(v, 0)
np.tile(u, (2, 2)), np.tile(m, 1), np.repeat(m, 2, 0), np.repeat(s, 3)
!np.repeat(v, i), np.repeat(m, [1, 0, 2], axis=0)
np.resize(v, (3, 4)), np.resize(m, 5), np.resize(empty, 2)
np.lib.stride_tricks.sliding_window_view(m, (2, 3))
np.lib.stride_tricks.sliding_window_view(m, 2, 0)
lifted(np.lib.stride_tricks.as_strided)(v, (4, 2), v.strides * 2, writeable=False)
np.concatenate([m, n], 1), np.concatenate((v, [1, 2], m), None), np.concatenate(m)
np.concatenate([u, u[:2]], out=w), np.concatenate([i, j], dtype=float), np.concatenate([v])
np.stack([m, n], -1), np.column_stack([u, m]), np.unstack(m, axis=1), np.append(m, s)
np.block([[m, u[:, None]], [v]]), np.block([s, v]), np.block([[[s]], [[t]]]), np.append(m, n, 0)
np.array_split(v, 3), np.split(m, 2, axis=1), np.hsplit(v, [2])
np.delete(m, 1, 0), np.delete(v, [0, -1]), np.delete(m, slice(None, None, 2))
np.insert(v, 1, s), np.insert(m, 1, u, axis=1), np.insert(v, [0, 3, 3], u), np.insert(v, 2, w)
np.insert(m, [1], square, 1), np.insert(m, [0, 2], 7, 0), np.insert(v, slice(0, 4, 2), t)
!np.trim_zeros(v), np.trim_zeros(np.pad(j, 2)), np.trim_zeros(np.pad(j, 2), "b")
!np.trim_zeros(i * 0)
!np.in1d(i, j)
lifted(np.broadcast)(m, u[:, None]).shape, list(lifted(np.broadcast)(u, s))
np.take(m, i, 1), np.take(v, 2), np.take(v, j, mode="wrap"), m.take([[20, 1]], mode="clip")
np.take_along_axis(m, np.argsort(n, 1), 1)
np.where(mask, m, 0), np.where(v > 0, v, w), np.where(i, s, 1)
!np.where(mask), np.nonzero(i), mask.nonzero()
!np.compress([0, 1, 1], m, 0), m.compress(u > 0, axis=1), np.extract(m > 0, n)
np.choose(i, [v, w, 0.5]), i.choose([v, w], mode="clip")
np.select([v > 0.5, w > 0], [v, w * v], default=s), np.select([mask], [m])
!np.piecewise(v, [v < -0.5, v > 0.2], [np.sin, 3, lambda x: x * x])
!np.piecewise(t, t > 0, [np.exp])
np.apply_along_axis(np.sum, 0, m), np.apply_along_axis(lambda x, k: k * np.diag(x), 1, cube, 2)
np.apply_over_axes(np.sum, cube, [0, -1])
np.diagonal(cube, 1, 2, 0), m.diagonal(-1), np.trace(m), cube.trace(1, 1, 2)
"""),
]

CREATION = [
    *each(
        "lifted(np.@@)(v), lifted(np.@@)([[s, 1], [2, t]], float), lifted(np.@@)(m.T)",
        "array asarray asanyarray ascontiguousarray asfortranarray require",
    ),
    *each("np.@@(m), np.@@(v, int, shape=(2, 2))", "zeros_like ones_like"),
    *each("np.@@(2, like=v)", "zeros ones eye identity tri arange"),
    *each("lifted(np.@@)(s), lifted(np.@@)([s, t])", "float64 complex128 int64 bool_"),
    *lines("""
np.empty_like(m).shape, np.empty((2, 3), like=v).shape, np.full_like(m, s), np.full_like(i, 2.5)
lifted(np.array)(v, ndmin=3), lifted(np.asarray)(i, dtype=float), lifted(np.array)(v, copy=None)
!lifted(np.asarray_chkfinite)(v), lifted(np.require)(m.T, requirements=["C", "W"])
lifted(np.full)((2, 3), u), np.fromiter((x * x for x in v), float, like=v)
np.fromfunction(lambda a, b: a * s + b, (2, 3), like=s)
!lifted(np.arange)(s, s + 2.2, t / 4), lifted(np.arange)(t + 3)
np.copy(m), m.copy("F"), np.astype(v, complex), v.astype(complex, casting="safe")
np.linspace(s, t, 4), np.linspace(u, 2, 3, False, True, axis=1), np.linspace(0, t, 1)
np.logspace(s, t, 3), np.logspace(0, 1, 3, base=p), np.logspace(v, w, 2, False, 2, axis=1)
!np.geomspace(t, 9, 4), np.geomspace(-p, -f, 3, axis=-1)
"""),
]

WRITES = lines("""
np.copyto(m[0], s); np.copyto(m, n, where=mask); m
np.put(m, [0, 5, 11], u); np.put(m.T, j, u[:2], mode="wrap"); v.put(1, s); m, v
!np.place(m, mask, u); m
np.putmask(m, mask, v); m
np.fill_diagonal(m, u); np.fill_diagonal(n.T, s, wrap=True); m, n
np.put_along_axis(m, np.argmax(m, 1, keepdims=True), u[:, None], 1); m
np.put_along_axis(m, j, v, None); m
m.sort(0); n[1].sort(); v.fill(s); m, n, v
!long.partition(5); long
m.flat[::5] = u; n.T.flat[[1, 2]] = s; cube.flat[7] += t; v.flat = u; m, n, cube, v
m.flat[3], m.T.flat[2:7], list(square.flat), len(m.flat), np.dot(long[:12], m.flat)
np.nan_to_num(gappy, copy=False) is gappy, gappy
d = np.diagonal(m); m *= 2; d
y = m * 1; y.shape = (2, -1); y
x = v.sum(); a, b, c = x[None], x.reshape(1), x.ravel(); a *= 2; b *= 3; c *= 5; x, a, b, c
y = np.atleast_1d(total := v.sum()); y *= 2; total, y
[(x.strides, x.flags.c_contiguous, x.flags["F"], x.nbytes) for x in (m, m.T, m[:, ::2], v)]
np.shares_memory(m[0], m[1]), np.shares_memory(m, m.T), np.may_share_memory(m, n)
m.view(), z.view(z.real.dtype) * 1
""")

MATHS = [
    *each("np.@@(v, u), np.@@(u, v, 'same'), np.@@(z, w[:4], 'same')", "convolve correlate"),
    *each(
        "np.@@(v[:2], z, 'same'), np.@@(u, z, 'full'), np.@@(u, v, 'valid')", "convolve correlate"
    ),
    *each("np.@@(z), np.@@(v)", "real angle iscomplex isreal iscomplexobj isrealobj"),
    *each("!np.emath.@@(v), np.emath.@@(f)", "sqrt log log2 log10"),
    *each("!np.emath.@@(f), np.emath.@@(p).real", "arccos arcsin arctanh"),
    *each("np.@@(v)", "sinc i0 fix isposinf isneginf"),
    *each("np.@@(v, 1), np.@@(z)", "round around"),
    *each("np.@@(v, u), np.@@([1, 2], u)", "polyadd polysub"),
    *each("!np.@@(v, u), np.@@(u, w)", "polymul polydiv"),
    *each("!np.@@(v, np.append(w, v[:2]))", "union1d intersect1d setdiff1d setxor1d"),
    *each("!tuple(np.@@(np.tile(np.sort(v), 2)))", "unique_all unique_counts unique_inverse"),
    *lines("""
np.dot(m, n.T), np.dot(v, w), np.dot(s, m), np.dot(cube, cube.mT), np.dot(u, cube), m.dot(v[:4])
np.dot(square, u, out=np.zeros_like(u)), lifted(np.dot)([s, t, 1], m), np.dot([1, 2, 3], u)
np.vdot(zm, m), np.inner(cube, m), np.inner(v, w), np.inner(s, m), np.outer(m, u)
np.tensordot(cube, m), np.tensordot(m, n, (0, 0)), np.kron(m, square), np.kron(u, m), np.kron(s, t)
np.cross(u, square), np.cross(m, n, axis=0), np.cross(m, u, axisa=0, axisc=0)
np.einsum("ij,kj", m, n), np.einsum(m, [0, 1], u, [0], [1]), np.einsum("ii", square, optimize=True)
np.einsum("ij->i", m, out=u), np.einsum("i,i", i, j, dtype=float)
np.diff(m), np.diff(v, 2, prepend=s, append=u), np.diff(v, 0), np.ediff1d(m, s, u)
np.gradient(v), np.gradient(m, t), np.gradient(m, 2, grid[:4]), np.gradient(j)
np.gradient(v, grid, edge_order=2), np.gradient(cube, 0.5, axis=(2, 1), edge_order=2)
np.trapezoid(v), np.trapezoid(v, grid), np.trapezoid(m, u, axis=0), np.trapezoid(m, dx=t)
np.trapezoid(m, n, axis=0)
np.unwrap(4 * long), np.unwrap(3 * m, axis=0, period=t), np.unwrap(j, period=4)
np.interp(2 * m, grid, v), np.interp(3 * w, grid, z, s, t), np.interp(s, [0], [2])
np.interp(3 * w, grid, v, period=t), np.interp([0, 1, 2], [0, 1, 1, 2], v[:4])
np.clip(v, -0.5, 0.3), np.clip(v, None, w), v.clip(0, out=f), np.clip(v, -1, s, dtype=float)
np.nan_to_num(gappy), np.nan_to_num(gappy, nan=3), np.nan_to_num(z), np.angle(z, deg=True)
!np.real_if_close(v + 0j) * 1, np.real_if_close(z)
np.sinc(v * i), np.imag(z), np.imag(v) + 1, z.conjugate(), v.round(2)
!np.emath.logn(t, v), np.emath.power(v, 2), np.emath.power(p, w)
np.isclose(v, w, 0.5), np.isclose(gappy, gappy, equal_nan=True), np.isclose(i, 2), np.isin(j, i)
np.sort(m), np.sort(m, None), np.sort(gappy, 0), np.argsort(m, 0, kind="stable"), np.sort_complex(z)
!np.sort(np.partition(long, 4)[:4]), np.partition(m, [1, 2])[:, 1:3], np.argpartition(long, 7)
np.top_k(m, 2), np.top_k(gappy, 1, axis=0), np.top_k(m, 3, axis=None, mode="smallest")
np.top_k(j, 2), np.sort(gappy, descending=True), np.argsort(i, stable=True, descending=True)
!np.top_k(v, 0), np.partition(long, 4, descending=True)[4], np.sort(z, descending=True)
np.minmax(m), np.minmax(m, 0, keepdims=True), np.minmax(m, 1, initial=(0.5, -0.5), where=mask)
np.minmax(m, 1, out=(u, square[0])); u, square
lifted(np.polynomial.polynomial.polyvalnd)((v, w, p), cube)
np.searchsorted(grid, m), grid.searchsorted(s, "right")
!np.unique(np.tile(v, 2), True, True, True), np.unique(np.vstack([m, m]), axis=0), np.unique(gappy)
!np.sort(np.unique_values(v)), np.intersect1d(i, j, return_indices=True)
np.polyval(u, m), np.polyval([1, 2], s), np.polyval(np.poly1d([1.0, 2]), v), np.polyval(u, 2)
np.polyder(v), np.polyder(v, 2), np.polyint(u), np.polyint(u, 2, v[:2])
np.vander(v), np.vander(u, 5, True), np.poly(u)
!np.polyfit(grid, v, 2), np.polyfit(grid, np.stack([v, w], 1), 1, w=p, cov=True)
!np.polyfit(grid, v, 1, full=True)[:2], np.polyfit(grid, v, 1, cov="unscaled")
!np.sort_complex(np.roots(np.poly(grid))), np.poly(square), np.poly(z)
!np.sort_complex(np.roots(np.append(u, s - s))), np.roots(np.pad(j, 2))[-2:].real
!np.polymul(i[1:], v), lifted(np.polynomial.polyutils.trimseq)(np.pad(j, 2))
lifted(np.polynomial.polynomial.polyval2d)(v, w, m)
lifted(np.polynomial.polynomial.polygrid2d)(u, v, m)
np.polynomial.polynomial.polyval(v, [1, 2, 3]), np.polynomial.chebyshev.chebval(v, [1, 2, 3])
"""),
]

NO_FLOATS = lines("""
!np.allclose(v, v + 1e-12), np.allclose(v, w), np.array_equal(v, w), np.array_equiv(v, m[0, 0])
!np.argwhere(m > 0), np.flatnonzero(i), np.digitize(v, grid), np.lexsort((v, i)), np.ix_(+i, +j)
!np.ravel_multi_index((i, j), (3, 10)), np.unravel_index(j, (5, 2)), np.min_scalar_type(j[0])
!np.packbits(mask), np.unpackbits(j.astype(np.uint8))
!np.array2string(i), np.array_repr(i), np.array_str(i)
np.shape(m), np.ndim(m), np.size(m, 1), lifted(np.shape)([v, w]), np.einsum_path("ij,kj", m, n)[0]
np.result_type(v, 1j), np.can_cast(v.dtype, v.dtype), np.can_cast(v, complex), np.common_type(v, i)
np.diag_indices_from(square), np.tril_indices_from(m), np.triu_indices_from(m, 1)
""")

CASES = [*UFUNCS, *REDUCTIONS, *SHAPES, *CREATION, *WRITES, *MATHS, *NO_FLOATS]
