"""Gradient clipping (start with `gradients.py`), weight norm, `skip_init` and packed sequences."""

from xpgrad.nn.default_init import skip_init as skip_init
from xpgrad.nn.utils import parametrizations as parametrizations
from xpgrad.nn.utils import parametrize as parametrize
from xpgrad.nn.utils import rnn as rnn
from xpgrad.nn.utils.gradients import *
from xpgrad.nn.utils.reparametrization import *
