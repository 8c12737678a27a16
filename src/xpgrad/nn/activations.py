"""Activation layers. Their formulas are in `nn.functional`."""

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.nn import default_init
from xpgrad.nn import functional as F
from xpgrad.nn import init as initialize
from xpgrad.nn.function_module import Functional, with_settings
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh",
    "LeakyReLU", "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "RReLU", "ReLU", "ReLU6", "SiLU",
    "Sigmoid", "Softmax", "Softmax2d", "Softmin", "Softplus", "Softshrink", "Softsign", "Tanh",
    "Tanhshrink", "Threshold",
]  # fmt: skip


@with_settings
class ReLU(Module):
    """max(x, 0)."""

    inplace: bool = False

    def forward(self, input: ArrayLike) -> Tensor:
        return F.relu(input, self.inplace)


@with_settings
class _InPlace(Functional):
    inplace: bool = False


class ReLU6(_InPlace, of=F.relu6): ...


class LeakyReLU(Functional, of=F.leaky_relu):
    negative_slope: float = 0.01
    inplace: bool = False


class ELU(Functional, of=F.elu):
    alpha: float = 1.0
    inplace: bool = False


class CELU(Functional, of=F.celu):
    alpha: float = 1.0
    inplace: bool = False


class SELU(_InPlace, of=F.selu): ...


class GELU(Functional, of=F.gelu):
    approximate: str = "none"


class SiLU(_InPlace, of=F.silu): ...


class Mish(_InPlace, of=F.mish): ...


class Hardswish(_InPlace, of=F.hardswish): ...


class Hardsigmoid(_InPlace, of=F.hardsigmoid): ...


class Hardtanh(Functional, of=F.hardtanh):
    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False


class Softplus(Functional, of=F.softplus):
    beta: float = 1.0
    threshold: float = 20.0


class Threshold(Functional, of=F.threshold):
    threshold: float
    value: float
    inplace: bool = False


class Hardshrink(Functional, of=F.hardshrink):
    lambd: float = 0.5


class Softshrink(Functional, of=F.softshrink):
    lambd: float = 0.5


class Tanh(Functional, of=F.tanh): ...


class Sigmoid(Functional, of=F.sigmoid): ...


class LogSigmoid(Functional, of=F.logsigmoid): ...


class Softsign(Functional, of=F.softsign): ...


class Tanhshrink(Functional, of=F.tanhshrink): ...


class GLU(Functional, of=F.glu):
    dim: int = -1


class Softmax(Functional, of=F.softmax):
    dim: int | None = None


class LogSoftmax(Functional, of=F.log_softmax):
    dim: int | None = None


class Softmin(Functional, of=F.softmin):
    dim: int | None = None


class Softmax2d(Module):
    """The softmax over the channels of each pixel."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.softmax(input, -3)


@with_settings
class RReLU(Module):
    """A leaky ReLU whose slopes are random in training."""

    lower: float = 1 / 8
    upper: float = 1 / 3
    inplace: bool = False

    def forward(self, input: ArrayLike) -> Tensor:
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class PReLU(Module):
    """A leaky ReLU that learns its slope: one for all, or one for each channel."""

    _shown = ("num_parameters",)

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        self.weight = default_init.blank((num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize.constant_(self.weight, self.init)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.prelu(input, self.weight)
