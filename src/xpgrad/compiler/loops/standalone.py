"""Runs a loop of xpgrad's own natively, with a user's callback inlined, as an ODE solver does.

Python never runs such a loop: where native code cannot, the caller takes another way.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from xpgrad.adapters.numpy.build import BuildError
from xpgrad.compiler.loops import library, source
from xpgrad.compiler.loops.entry import MAX_VARIANTS, is_allowed, translated
from xpgrad.compiler.loops.ir import UnsupportedError
from xpgrad.compiler.loops.runtime import NativeRun
from xpgrad.compiler.loops.snapshot import INTEGER_RESULTS, Snapshot
from xpgrad.compiler.loops.variant import LoopVariant
from xpgrad.core.capture_api import capturing


class StandaloneLoop:
    """A function that ends in `for n in steps:`, and changes nothing but the array `out`."""

    def __init__(self, function: Any) -> None:
        self.function, self.variants = function, list[LoopVariant]()

    def _match(self, steps: range, variables: dict[str, Any]) -> tuple[LoopVariant, Snapshot]:
        # xg.compile cannot record such a loop, but has usually given up its graph by now.
        if not is_allowed(is_long=bool(getattr(capturing.get(), "fallback_reason", ""))):
            raise UnsupportedError
        roots = variables, {"iterator": ("range", steps), "library": library}, self.function
        for variant in self.variants:
            if (snapshot := variant.matches(roots)) is not None:
                return variant, snapshot
        code = self.function.__code__
        loop: Any = source.definition(code, code.co_filename)
        variant = translated(code, loop.body[-1], (False, False), roots)
        snapshot = variant.matches(roots)
        written = {x.number for x in variant.program.written if x.is_input}
        has_effects = variant.stores or any(is_changed for _, _, is_changed, _ in variant.lists)
        # The buffers after INTEGER_RESULTS are the caller's objects, of which `out` is written.
        if snapshot is None or has_effects or sum(n > INTEGER_RESULTS for n in written) > 1:
            raise UnsupportedError
        self.variants = [variant, *self.variants[: MAX_VARIANTS - 1]]
        return variant, snapshot

    def run(self, steps: range, refused: Collection[str], **variables: Any) -> bool:
        """Whether all steps have run. None do if a `refused` op would get a traced operand."""
        try:
            while steps:
                variant, snapshot = self._match(steps, variables)
                outcome = variant.run(snapshot, True, refused)
                if outcome is None or outcome.exit:
                    return False
                steps = steps[outcome.iterations :]
        except (UnsupportedError, BuildError):
            return False
        return True

    def repeater(self, **variables: Any) -> Callable[[], int] | None:
        """A quick call that runs one step on the arrays' plain numbers, and gives 0 if it can."""
        try:
            variant, snapshot = self._match(range(1), variables)
            kernel, raw = variant.kernel(frozenset()), variant.plain(variant.buffers(snapshot))
            run = NativeRun(kernel, raw, is_taping=False)
        except (UnsupportedError, BuildError):
            return None
        out = variables["out"]
        result = run.buffers[snapshot.storages[id(out)].number]

        def repeat() -> int:
            status = run.functions["forward"](run.state)
            np.copyto(out, result)
            return status

        return repeat
