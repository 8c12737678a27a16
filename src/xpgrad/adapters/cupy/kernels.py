"""The table of RawKernels. Each expects its operands on the current card."""

from xpgrad.adapters.cupy import rows

KERNELS = rows.KERNELS
