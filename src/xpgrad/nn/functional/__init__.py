"""Layers and losses as functions, with PyTorch's arguments. Start with `dense.py`."""

from xpgrad.nn.functional.activations import *
from xpgrad.nn.functional.attention import *
from xpgrad.nn.functional.class_losses import *
from xpgrad.nn.functional.convolution import *
from xpgrad.nn.functional.dense import *
from xpgrad.nn.functional.distances import *
from xpgrad.nn.functional.grid_sampling import *
from xpgrad.nn.functional.losses import *
from xpgrad.nn.functional.margin_losses import *
from xpgrad.nn.functional.norms import *
from xpgrad.nn.functional.pooling import *
from xpgrad.nn.functional.regularization import *
from xpgrad.nn.functional.resizing import *
from xpgrad.nn.functional.sequences import *
from xpgrad.nn.functional.shapes import *
