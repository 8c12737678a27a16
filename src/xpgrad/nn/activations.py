"""Activation layers. Their formulas are in `nn.functional`."""

from typing import Any

from xpgrad.nn import default_init
from xpgrad.nn import functional as F
from xpgrad.nn import init as initialize
from xpgrad.nn.function_module import Function, with_settings
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]  # fmt: skip


@with_settings
class ReLU(Module):
    """max(x, 0)."""

    inplace: bool = False

    def forward(self, input: Any) -> Tensor:
        return F.relu(input, self.inplace)


@with_settings
class ReLU6(Function, of=F.relu6):
    inplace: bool = False


@with_settings
class LeakyReLU(Function, of=F.leaky_relu):
    negative_slope: float = 0.01
    inplace: bool = False


@with_settings
class ELU(Function, of=F.elu):
    alpha: float = 1.0
    inplace: bool = False


@with_settings
class CELU(Function, of=F.celu):
    alpha: float = 1.0
    inplace: bool = False


@with_settings
class SELU(Function, of=F.selu):
    inplace: bool = False


@with_settings
class GELU(Function, of=F.gelu):
    approximate: str = "none"


@with_settings
class SiLU(Function, of=F.silu):
    inplace: bool = False


@with_settings
class Mish(Function, of=F.mish):
    inplace: bool = False


@with_settings
class Hardswish(Function, of=F.hardswish):
    inplace: bool = False


@with_settings
class Hardsigmoid(Function, of=F.hardsigmoid):
    inplace: bool = False


@with_settings
class Hardtanh(Function, of=F.hardtanh):
    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False


@with_settings
class Softplus(Function, of=F.softplus):
    beta: float = 1.0
    threshold: float = 20.0


@with_settings
class Threshold(Function, of=F.threshold):
    threshold: float
    value: float
    inplace: bool = False


@with_settings
class Hardshrink(Function, of=F.hardshrink):
    lambd: float = 0.5


@with_settings
class Softshrink(Function, of=F.softshrink):
    lambd: float = 0.5


class Tanh(Function, of=F.tanh): ...


class Sigmoid(Function, of=F.sigmoid): ...


class LogSigmoid(Function, of=F.logsigmoid): ...


class Softsign(Function, of=F.softsign): ...


class Tanhshrink(Function, of=F.tanhshrink): ...


@with_settings
class GLU(Function, of=F.glu):
    dim: int = -1


@with_settings
class Softmax(Function, of=F.softmax):
    dim: int | None = None


@with_settings
class LogSoftmax(Function, of=F.log_softmax):
    dim: int | None = None


@with_settings
class Softmin(Function, of=F.softmin):
    dim: int | None = None


class Softmax2d(Module):
    """The softmax over the channels of each pixel."""

    def forward(self, input: Any) -> Tensor:
        return F.softmax(input, -3)


@with_settings
class RReLU(Module):
    """A leaky ReLU whose slopes are random in training."""

    lower: float = 1 / 8
    upper: float = 1 / 3
    inplace: bool = False

    def forward(self, input: Any) -> Tensor:
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class PReLU(Module):
    """A leaky ReLU that learns its slope: one for all, or one for each channel."""

    _shown = ("num_parameters",)

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = default_init.blank((num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize.constant_(self.weight, self.init)

    def forward(self, input: Any) -> Tensor:
        return F.prelu(input, self.weight)
