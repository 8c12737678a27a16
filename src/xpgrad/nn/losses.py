"""Losses as modules. Their formulas are in `nn.functional`."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from xpgrad.nn import functional as F
from xpgrad.nn.function_module import Function, with_settings
from xpgrad.nn.functional.losses import check_reduction

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CTCLoss", "CosineEmbeddingLoss", "CosineSimilarity",
    "CrossEntropyLoss", "GaussianNLLLoss", "HingeEmbeddingLoss", "HuberLoss", "KLDivLoss", "L1Loss",
    "MSELoss", "MarginRankingLoss", "MultiLabelSoftMarginLoss", "MultiMarginLoss", "NLLLoss",
    "PairwiseDistance", "PoissonNLLLoss", "SmoothL1Loss", "SoftMarginLoss", "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
]  # fmt: skip


class _Loss(Function):
    _more_reductions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        reduction = "sum" if self.reduction in self._more_reductions else self.reduction
        check_reduction(
            reduction, vars(self).pop("size_average", None), vars(self).pop("reduce", None)
        )
        for name in ("weight", "pos_weight"):
            if name in self._shown:
                self._mark_buffer(name, True)
                setattr(self, name, getattr(self, name))

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"


@with_settings
class MSELoss(_Loss, of=F.mse_loss):
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class L1Loss(_Loss, of=F.l1_loss):
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class SmoothL1Loss(_Loss, of=F.smooth_l1_loss):
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"
    beta: float = 1.0


@with_settings
class HuberLoss(_Loss, of=F.huber_loss):
    reduction: str = "mean"
    delta: float = 1.0


@with_settings
class CrossEntropyLoss(_Loss, of=F.cross_entropy):
    weight: Any = None
    size_average: None = None
    ignore_index: int = -100
    reduce: None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


@with_settings
class NLLLoss(_Loss, of=F.nll_loss):
    weight: Any = None
    size_average: None = None
    ignore_index: int = -100
    reduce: None = None
    reduction: str = "mean"


@with_settings
class BCELoss(_Loss, of=F.binary_cross_entropy):
    weight: Any = None
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class BCEWithLogitsLoss(_Loss, of=F.binary_cross_entropy_with_logits):
    weight: Any = None
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"
    pos_weight: Any = None


@with_settings
class KLDivLoss(_Loss, of=F.kl_div):
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"
    log_target: bool = False

    _more_reductions = ("batchmean",)


@with_settings
class CTCLoss(_Loss, of=F.ctc_loss):
    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False


@with_settings
class PoissonNLLLoss(_Loss, of=F.poisson_nll_loss):
    log_input: bool = True
    full: bool = False
    size_average: None = None
    eps: float = 1e-8
    reduce: None = None
    reduction: str = "mean"


@with_settings
class GaussianNLLLoss(_Loss, of=F.gaussian_nll_loss):
    _: KW_ONLY
    full: bool = False
    eps: float = 1e-6
    reduction: str = "mean"


@with_settings
class MultiMarginLoss(_Loss, of=F.multi_margin_loss):
    p: int = 1
    margin: float = 1.0
    weight: Any = None
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class MultiLabelSoftMarginLoss(_Loss, of=F.multilabel_soft_margin_loss):
    weight: Any = None
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class SoftMarginLoss(_Loss, of=F.soft_margin_loss):
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class HingeEmbeddingLoss(_Loss, of=F.hinge_embedding_loss):
    margin: float = 1.0
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class MarginRankingLoss(_Loss, of=F.margin_ranking_loss):
    margin: float = 0.0
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class CosineEmbeddingLoss(_Loss, of=F.cosine_embedding_loss):
    margin: float = 0.0
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class TripletMarginLoss(_Loss, of=F.triplet_margin_loss):
    margin: float = 1.0
    p: float = 2.0
    eps: float = 1e-6
    swap: bool = False
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class TripletMarginWithDistanceLoss(_Loss, of=F.triplet_margin_with_distance_loss):
    _: KW_ONLY
    distance_function: Callable[..., Any] | None = None
    margin: float = 1.0
    swap: bool = False
    reduction: str = "mean"


@with_settings
class CosineSimilarity(Function, of=F.cosine_similarity):
    dim: int = 1
    eps: float = 1e-8


@with_settings
class PairwiseDistance(Function, of=F.pairwise_distance):
    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False
