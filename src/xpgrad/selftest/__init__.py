"""`python -m xpgrad check`: what is installed, and whether each fast kernel gives right results.

Start with `comparison.py`, which runs the calls in `cases.py`.
"""

from xpgrad import cuda
from xpgrad.core.devices import as_device
from xpgrad.core.errors import DeviceError
from xpgrad.selftest import comparison, installation


def check(devices: list[str] | None = None) -> bool:
    """Print a report on these devices, or on all, and return whether everything passed."""
    for topic, fact in installation.facts():
        print(f"{topic + ':':12}{fact}", flush=True)
    passed = True
    for name in devices or ["cpu", *(f"cuda:{n}" for n in range(cuda.device_count()))]:
        try:
            device = as_device(name)
        except DeviceError as error:
            print(f"{name + ':':12}FAILED. {error}")
            passed = False
            continue
        if device != "cpu":
            note = "testing (a first run compiles the kernels, which takes minutes)"
            print(f"{name + ':':12}{note}", flush=True)
        report = comparison.compare_kernels(device)
        unused = f" ({len(report.unused)} more are not in use)" if report.unused else ""
        verdict = f"{len(report.ran)} fast kernels agree with the portable ones{unused}"
        print(f"{name + ':':12}{'FAILED' if report.failures else verdict}")
        for failure in report.failures:
            print(f"  {failure}")
        passed &= not report.failures
    print("All checks passed." if passed else "Some checks FAILED.")
    return passed
