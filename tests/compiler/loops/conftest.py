import pytest
from support.loop_programs import HOT_LOOPS

from xpgrad.adapters.numpy import native
from xpgrad.compiler.loops.entry import NativeLoop
from xpgrad.dropin.lift import loop_headers
from xpgrad.tensors import registry


def recorded_loop(header):
    HOT_LOOPS.append(header)  # a strong reference, so that no count depends on garbage collection
    return NativeLoop(header)


@pytest.fixture(autouse=True)
def every_loop_is_hot(monkeypatch):
    if not native.library():
        pytest.skip("Native loops need a C compiler.")
    monkeypatch.setattr(loop_headers, "HOT_OPS", 0)
    monkeypatch.setattr(registry, "native_loop", recorded_loop)
    monkeypatch.setenv("XPGRAD_NATIVE_LOOPS", "strict")
    yield
    for header in HOT_LOOPS:  # rewritten code outlives a test
        kept = header.exit_position
        header.__init__(header.code, header.position, header.is_for, header.names)
        header.exit_position = kept
    HOT_LOOPS.clear()
