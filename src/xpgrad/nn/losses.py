"""Losses as modules. Their formulas are in `nn.functional`."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

from xpgrad.core.boxes import ArrayLike
from xpgrad.nn import functional as F
from xpgrad.nn.function_module import Functional, with_settings
from xpgrad.nn.functional.losses import check_reduction

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CTCLoss", "CosineEmbeddingLoss", "CosineSimilarity",
    "CrossEntropyLoss", "GaussianNLLLoss", "HingeEmbeddingLoss", "HuberLoss", "KLDivLoss", "L1Loss",
    "MSELoss", "MarginRankingLoss", "MultiLabelSoftMarginLoss", "MultiMarginLoss", "NLLLoss",
    "PairwiseDistance", "PoissonNLLLoss", "SmoothL1Loss", "SoftMarginLoss", "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
]  # fmt: skip


class _Loss(Functional):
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
class _PlainLoss(_Loss):
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


@with_settings
class _WeightedLoss(_Loss):
    weight: ArrayLike = None
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


class MSELoss(_PlainLoss, of=F.mse_loss): ...


class L1Loss(_PlainLoss, of=F.l1_loss): ...


class SmoothL1Loss(_PlainLoss, of=F.smooth_l1_loss):
    beta: float = 1.0


class HuberLoss(_Loss, of=F.huber_loss):
    reduction: str = "mean"
    delta: float = 1.0


class CrossEntropyLoss(_Loss, of=F.cross_entropy):
    weight: ArrayLike = None
    size_average: None = None
    ignore_index: int = -100
    reduce: None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


class NLLLoss(_Loss, of=F.nll_loss):
    weight: ArrayLike = None
    size_average: None = None
    ignore_index: int = -100
    reduce: None = None
    reduction: str = "mean"


class BCELoss(_WeightedLoss, of=F.binary_cross_entropy): ...


class BCEWithLogitsLoss(_WeightedLoss, of=F.binary_cross_entropy_with_logits):
    pos_weight: ArrayLike = None


class KLDivLoss(_PlainLoss, of=F.kl_div):
    log_target: bool = False

    _more_reductions = ("batchmean",)


class CTCLoss(_Loss, of=F.ctc_loss):
    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False


class PoissonNLLLoss(_Loss, of=F.poisson_nll_loss):
    log_input: bool = True
    full: bool = False
    size_average: None = None
    eps: float = 1e-8
    reduce: None = None
    reduction: str = "mean"


class GaussianNLLLoss(_Loss, of=F.gaussian_nll_loss):
    _: KW_ONLY
    full: bool = False
    eps: float = 1e-6
    reduction: str = "mean"


class MultiMarginLoss(_Loss, of=F.multi_margin_loss):
    p: int = 1
    margin: float = 1.0
    weight: ArrayLike = None
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


class MultiLabelSoftMarginLoss(_WeightedLoss, of=F.multilabel_soft_margin_loss): ...


class SoftMarginLoss(_PlainLoss, of=F.soft_margin_loss): ...


class HingeEmbeddingLoss(_Loss, of=F.hinge_embedding_loss):
    margin: float = 1.0
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


class MarginRankingLoss(_Loss, of=F.margin_ranking_loss):
    margin: float = 0.0
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


class CosineEmbeddingLoss(_Loss, of=F.cosine_embedding_loss):
    margin: float = 0.0
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


class TripletMarginLoss(_Loss, of=F.triplet_margin_loss):
    margin: float = 1.0
    p: float = 2.0
    eps: float = 1e-6
    swap: bool = False
    size_average: None = None
    reduce: None = None
    reduction: str = "mean"


class TripletMarginWithDistanceLoss(_Loss, of=F.triplet_margin_with_distance_loss):
    _: KW_ONLY
    distance_function: Callable[..., Any] | None = None
    margin: float = 1.0
    swap: bool = False
    reduction: str = "mean"


class CosineSimilarity(Functional, of=F.cosine_similarity):
    dim: int = 1
    eps: float = 1e-8


class PairwiseDistance(Functional, of=F.pairwise_distance):
    p: float = 2.0
    eps: float = 1e-6
    keepdim: bool = False
