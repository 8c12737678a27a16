"""Compiled functions run on array calls here, as the C compiler would take most of the time."""

import pytest

from xpgrad.compiler.frontend import compiled, compiled_backward
from xpgrad.compiler.interpreter import Program
from xpgrad.compiler.passes.pipeline import optimize


@pytest.fixture(autouse=True)
def replays(monkeypatch, request):
    """A list with an entry for each replay. Tests named "generated" use real programs."""
    calls = []

    class Counted(Program):
        def __call__(self, *inputs):
            calls.append(self)
            return super().__call__(*inputs)

    def build(graph, donated=None):
        return Counted(graph if graph.symbols else optimize(graph), dict(donated or {}))

    if "generated" not in request.node.name:
        monkeypatch.setattr(compiled, "build", build)
        monkeypatch.setattr(compiled_backward, "build", build)
    return calls
