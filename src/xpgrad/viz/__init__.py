"""Pictures of tensors, models and their computation, for notebooks and for saved pages.

Start with `observers.py`, which hooks into the engine. A graph then passes through `recording`,
`diagram`, `collapsing`, `scenes` and `drawing`.
"""

from xpgrad.viz.graph_picture import graph
from xpgrad.viz.layer_statistics import layers
from xpgrad.viz.loss_curve import LossCurve
from xpgrad.viz.model_summary import summary
from xpgrad.viz.recording import record
from xpgrad.viz.stepper import steps

__all__ = ["LossCurve", "graph", "layers", "record", "steps", "summary"]
