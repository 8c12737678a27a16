"""`Rotation` before SciPy 1.17, where it is one compiled class that `lift` cannot follow.

Its constructors return a subclass that keeps unit quaternions (x, y, z, w) in a tensor.
"""

import functools
import math
import sys
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.dropin.numpy.linalg import any_true
from xpgrad.dropin.numpy.operands import inexact
from xpgrad.dropin.scipy.registry import original, replaces
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.creation import eye
from xpgrad.tensors.functions.elementwise import atan2, cos, hypot, sin, sqrt, where
from xpgrad.tensors.functions.linalg_norms import vector_norm
from xpgrad.tensors.functions.manipulation import concat, roll, stack
from xpgrad.tensors.functions.selection import take_along_axis
from xpgrad.tensors.tensor import Tensor

SMALL = 1e-6  # below this squared length, three terms of a Taylor series are exact in float64


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdims=True)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return roll(a * roll(b, -1, -1) - roll(a, -1, -1) * b, -1, -1)


def _product(p: Tensor, q: Tensor) -> Tensor:
    u, a, v, b = p[..., :3], p[..., 3:], q[..., :3], q[..., 3:]
    return concat([a * v + b * u + _cross(u, v), a * b - _dot(u, v)], -1)


def _checked(x: ArrayLike, *shape: int) -> Tensor:
    x = inexact(x).astype(np.float64)
    if x.shape[-len(shape) :] != shape or x.ndim > len(shape) + 1:
        raise ValueError(f"Expected shape {shape}, or a stack of those, but got {x.shape}.")
    return x


class TracedRotation:
    quat: Tensor

    @property
    def single(self) -> bool:
        return self.quat.ndim == 1

    def __repr__(self) -> str:
        return f"Rotation.from_quat({self.quat!r})"

    def __len__(self) -> int:
        if self.single:
            raise TypeError("Single rotation has no len().")
        return len(self.quat)

    def __getitem__(self, key: Any) -> "TracedRotation":
        if self.single:
            raise TypeError("Single rotation is not subscriptable.")
        return _rotation(self.quat[key])

    def __mul__(self, other: Any) -> "TracedRotation":
        return _rotation(_product(self.quat, inexact(other.as_quat())))

    def __rmul__(self, other: Any) -> "TracedRotation":
        return _rotation(_product(inexact(other.as_quat()), self.quat))

    def __pow__(self, n: Any) -> "TracedRotation":
        return from_rotvec(None, n * self.as_rotvec())

    def inv(self) -> "TracedRotation":
        return _rotation(self.quat * np.array([-1, -1, -1, 1]))

    def apply(self, vectors: ArrayLike, inverse: bool = False) -> Tensor:
        q, x = (self.inv() if inverse else self).quat, _checked(vectors, 3)
        twice = 2 * _cross(q[..., :3], x)
        return x + q[..., 3:] * twice + _cross(q[..., :3], twice)

    def magnitude(self) -> Tensor:
        return 2 * atan2(vector_norm(self.quat[..., :3], axis=-1), abs(self.quat[..., 3]))

    def as_quat(self, canonical: bool = False, *, scalar_first: bool = False) -> Tensor:
        q = roll(self.quat, 1, -1)
        if canonical:  # the first of w, x, y and z that is not zero is positive
            q = where(take_along_axis(q, (q != 0).argmax(-1, keepdims=True)) < 0, -q, q)
        return q if scalar_first else roll(q, -1, -1)

    def as_matrix(self) -> Tensor:
        return stack([self.apply(axis) for axis in np.eye(3)], -1)

    def as_mrp(self) -> Tensor:
        q = where(self.quat[..., 3:] < 0, -self.quat, self.quat)
        return q[..., :3] / (1 + q[..., 3:])

    def as_rotvec(self, degrees: bool = False) -> Tensor:
        q = self.as_quat(canonical=True)
        squared = _dot(q[..., :3], q[..., :3])
        sine = sqrt(where(squared < SMALL, 1, squared))
        series = 1 + squared / 6 + 3 * squared**2 / 40  # of asin(sine) / sine
        scale = 2 * where(squared < SMALL, series, atan2(sine, q[..., 3:]) / sine)
        return q[..., :3] * scale * (180 / math.pi if degrees else 1)

    def as_euler(self, seq: str, degrees: bool = False) -> Tensor:
        """By the method of Bernardes and Viollet, for axes that stay fixed."""
        _compiled().from_rotvec([0.1, 0.2, 0.3]).as_euler(seq)  # for SciPy's errors
        i, j, k = map("xyz".index, seq if seq.islower() else seq.lower()[::-1])
        third, q = 3 - i - j, self.quat
        sign = (i - j) * (j - third) * (third - i) // 2
        a, b, c, d = q[..., 3], q[..., i], q[..., j], q[..., third] * sign
        if i != k:
            a, b, c, d = a - c, b + d, c + a, d - b
        middle = 2 * atan2(hypot(c, d), hypot(a, b))
        if any_true(sin(middle) < 1e-7):
            raise sticky(GradientError("Euler angles have no derivative at a gimbal lock."))
        first, last = atan2(b, a) - atan2(d, c), atan2(b, a) + atan2(d, c)
        angles = [first, middle, last] if i == k else [first, middle - math.pi / 2, last * sign]
        turns = stack(angles if seq.islower() else angles[::-1], -1)
        turns = where(abs(turns) > math.pi, (turns + math.pi) % (2 * math.pi) - math.pi, turns)
        return turns * (180 / math.pi if degrees else 1)


def _compiled() -> Any:
    return original("spatial.transform", "Rotation")


def _refuse(name: str, *args: Any, **kwargs: Any) -> None:
    raise sticky(GradientError(f"Differentiating Rotation.{name} needs SciPy 1.17 or newer."))


@functools.cache
def _subclass() -> Any:
    """Only for a subclass does Python try our `__rmul__` before SciPy's `__mul__`."""
    names = [name for name in vars(_compiled()) if name[0] != "_" or name == "__setitem__"]
    missing = [name for name in names if not hasattr(TracedRotation, name)]
    refused = {name: staticmethod(functools.partial(_refuse, name)) for name in missing}
    return type("Rotation", (TracedRotation, _compiled()), refused)


def _rotation(quat: Tensor) -> TracedRotation:
    """SciPy's `__init__` is skipped, so compiled code that looks for plain numbers raises."""
    rotation = _compiled().__new__(_subclass())
    rotation.quat = quat
    return rotation


@replaces("Rotation")
def apply(self: Any, vectors: ArrayLike, inverse: bool = False) -> Tensor:
    return _rotation(inexact(self.as_quat())).apply(vectors, inverse)


@replaces("Rotation")
def from_quat(cls: Any, quat: ArrayLike, *, scalar_first: bool = False) -> TracedRotation:
    q = roll(_checked(quat, 4), -1 if scalar_first else 0, -1)
    if any_true(_dot(q, q) == 0):
        raise ValueError("Found zero norm quaternions in `quat`.")
    return _rotation(q / sqrt(_dot(q, q)))


@replaces("Rotation")
def from_mrp(cls: Any, mrp: ArrayLike) -> TracedRotation:
    p = _checked(mrp, 3)
    return _rotation(concat([2 * p, 1 - _dot(p, p)], -1) / (1 + _dot(p, p)))


@replaces("Rotation")
def from_rotvec(cls: Any, rotvec: ArrayLike, degrees: bool = False) -> TracedRotation:
    half = _checked(rotvec, 3) * (math.pi / 360 if degrees else 0.5)
    squared = _dot(half, half)
    angle = sqrt(where(squared < SMALL, 1, squared))
    sinc = where(squared < SMALL, 1 - squared / 6 + squared**2 / 120, sin(angle) / angle)
    w = where(squared < SMALL, 1 - squared / 2 + squared**2 / 24, cos(angle))
    return _rotation(concat([half * sinc, w], -1))


@replaces("Rotation")
def from_euler(cls: Any, seq: str, angles: ArrayLike, degrees: bool = False) -> TracedRotation:
    angles = inexact(angles)
    is_single = cls.from_euler(seq, np.zeros(angles.shape)).single  # which checks the arguments
    angles = angles.reshape((len(seq),) if is_single else (-1, len(seq)))
    axes = np.eye(3)[list(map("xyz".index, seq.lower()))]
    turns = [from_rotvec(cls, angles[..., n, None] * axis, degrees) for n, axis in enumerate(axes)]
    return functools.reduce(TracedRotation.__mul__, turns[::-1] if seq.islower() else turns)


@replaces("Rotation")
def from_matrix(cls: Any, matrix: ArrayLike) -> TracedRotation:
    if np.lib.NumpyVersion(sys.modules["scipy"].__version__) < "1.15.3":
        _refuse("from_matrix")  # older releases do not look for the nearest rotation
    m = _checked(matrix, 3, 3)
    if any_true(linalg.det(m.detach()) <= 0):
        raise ValueError("Non-positive determinant (left-handed or null coordinate frame).")
    for _ in range(8):  # Newton's method finds the nearest rotation, and is smooth unlike an SVD
        m = m / linalg.det(m)[..., None, None] ** (1 / 3)
        m = (m + linalg.inv(m).mT) / 2
    # Each row of this table is a multiple of the quaternion. The largest is the most accurate.
    trace = (m * eye(3)).sum((-2, -1), keepdims=True)
    axis = (m - m.mT)[..., [2, 0, 1], [1, 2, 0]][..., None]
    top = concat([m + m.mT + (1 - trace) * eye(3), axis], -1)
    rows = concat([top, concat([axis.mT, 1 + trace], -1)], -2)
    largest = (rows * eye(4)).sum(-1, keepdims=True).argmax(-2, keepdims=True)
    return from_quat(cls, take_along_axis(rows, largest, -2)[..., 0, :])
