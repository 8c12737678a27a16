"""The errors that xpgrad raises beyond Python's own."""


class ShapeError(ValueError):
    """Shapes do not fit the call, or each other."""


class AxisError(ShapeError, IndexError):
    """An axis is out of range. The standard asks for an IndexError, and NumPy raises both."""


class DeviceError(RuntimeError):
    """One op got arrays of two libraries or devices, or a device is not available."""


class GradientError(RuntimeError):
    """A derivative cannot be computed, or would be silently lost."""


class CaptureError(RuntimeError):
    """A function cannot be recorded as one graph that is valid for other inputs."""


class FormatError(ValueError):
    """A file is damaged, or is not in a format that this release reads."""
