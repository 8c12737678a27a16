"""Layers and losses as functions, with PyTorch's arguments."""

from xpgrad.nn.functional._activations import *
from xpgrad.nn.functional._attention import *
from xpgrad.nn.functional._class_losses import *
from xpgrad.nn.functional._convolution import *
from xpgrad.nn.functional._dense import *
from xpgrad.nn.functional._distances import *
from xpgrad.nn.functional._dropout import *
from xpgrad.nn.functional._grids import *
from xpgrad.nn.functional._losses import *
from xpgrad.nn.functional._margin_losses import *
from xpgrad.nn.functional._norms import *
from xpgrad.nn.functional._pooling import *
from xpgrad.nn.functional._resizing import *
from xpgrad.nn.functional._sequences import *
from xpgrad.nn.functional._shapes import *
