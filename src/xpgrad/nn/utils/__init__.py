"""Tools that work on a model's parameters and gradients."""

from xpgrad.nn.utils import rnn as rnn
from xpgrad.nn.utils._gradients import *
from xpgrad.nn.utils._reparametrizing import *
