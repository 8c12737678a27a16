import pytest

from xpgrad.adapters.numpy import native
from xpgrad.dropin.lift import loop_headers


@pytest.fixture(autouse=True)
def every_loop_is_hot(monkeypatch):
    if not native.library():
        pytest.skip("Native loops need a C compiler.")
    monkeypatch.setattr(loop_headers, "HOT_OPS", 0)
    monkeypatch.setenv("XPGRAD_NATIVE_LOOPS", "strict")
    for header in loop_headers.HEADERS:  # rewritten code outlives a test
        kept = header.exit_position
        header.__init__(header.code, header.position, header.is_for, header.names)
        header.exit_position = kept
    loop_headers.HEADERS.clear()
