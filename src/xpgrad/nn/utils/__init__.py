"""Tools that work on a model's parameters and gradients."""

from xpgrad.nn.utils import rnn as rnn
from xpgrad.nn.utils.gradients import *
from xpgrad.nn.utils.reparametrization import *
