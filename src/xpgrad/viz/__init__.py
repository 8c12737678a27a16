"""Pictures of tensors, models and their computation, for notebooks and for saved pages."""

from xpgrad.viz._curve import LossCurve
from xpgrad.viz._graph import graph
from xpgrad.viz._layers import layers
from xpgrad.viz._recording import record
from xpgrad.viz._steps import steps
from xpgrad.viz._summary import summary

__all__ = ["LossCurve", "graph", "layers", "record", "steps", "summary"]
