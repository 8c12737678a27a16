"""Gradient clipping, weight and spectral norm, and in `rnn` padded and packed sequences."""

from xpgrad.nn.utils import rnn as rnn
from xpgrad.nn.utils.gradients import *
from xpgrad.nn.utils.reparametrization import *
