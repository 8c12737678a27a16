"""The installed CuPy on a stub driver, which computes nothing: `--device stub`.

The emulator gets values right, but NumPy stands in for CuPy there. This is the opposite. Memory is
the host's and copies are real, while kernels and library calls do nothing. So values are wrong, but
dtypes, shapes, exceptions, generated source, waits and capture rules are CuPy's own.
"""

from stub_driver import compiler, libraries, runtime
from stub_driver.runtime import log

__all__ = ["install", "log"]


def install():
    """Call it before anything imports CuPy. It needs Linux, gcc and nm."""
    libraries.preload()
    runtime.install()
    libraries.install()
    compiler.install()
