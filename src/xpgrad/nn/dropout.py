"""Dropout layers. They act only in training."""

from xpgrad.core.boxes import ArrayLike
from xpgrad.nn import functional as F
from xpgrad.nn.function_module import Functional, with_settings
from xpgrad.nn.functional.regularization import check_probability
from xpgrad.tensors.tensor import Tensor

__all__ = [
    "AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "FeatureAlphaDropout",
]  # fmt: skip


@with_settings
class _DropoutBase(Functional):
    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        check_probability(self.p)

    def forward(self, input: ArrayLike) -> Tensor:
        return type(self)._function(input, self.p, self.training, self.inplace)


class Dropout(_DropoutBase, of=F.dropout): ...


class Dropout1d(_DropoutBase, of=F.dropout1d): ...


class Dropout2d(_DropoutBase, of=F.dropout2d): ...


class Dropout3d(_DropoutBase, of=F.dropout3d): ...


class AlphaDropout(_DropoutBase, of=F.alpha_dropout): ...


class FeatureAlphaDropout(_DropoutBase, of=F.feature_alpha_dropout): ...
