"""Gradient clipping, weight and spectral norm, `skip_init`, and in `rnn` packed sequences."""

from xpgrad.nn.default_init import skip_init as skip_init
from xpgrad.nn.utils import rnn as rnn
from xpgrad.nn.utils.gradients import *
from xpgrad.nn.utils.reparametrization import *
