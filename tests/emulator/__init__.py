"""A stand-in for CuPy and a GPU, so that the CUDA adapter runs on the host: `--device emulated`.

Arrays live in host memory and NumPy computes CuPy's own functions. RawKernels are compiled from
their CUDA source by g++. Everything runs at once, so races between streams do not show. Only on a
capturing stream does work wait, with its arguments frozen, until the graph is launched.
"""

from emulator.machine import KernelFault, machine
from emulator.namespace import install

__all__ = ["KernelFault", "install", "machine"]
