"""Records a call a second time, with symbols for the numbers and lengths that have changed.

The caller gets the result and the side effects of the first, plain recording. The second starts
from the same state, and is undone afterwards. So a symbol never reaches the user's program, and if
some code cannot cope with one, the plain recording is kept instead.
"""

from typing import Any

from xpgrad.compiler.frontend.changing import History, Place, free_lengths, replace_numbers
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.builder import build_guards
from xpgrad.compiler.frontend.policy import Stage
from xpgrad.compiler.frontend.recording import missed_tensor
from xpgrad.compiler.frontend.state import State, agree
from xpgrad.compiler.frontend.variant import Args, Function, Kwargs, Variant
from xpgrad.core.symbols import Pinned, Scope


class Generalizer:
    """Make one before the plain recording, and call `variant` after it."""

    def __init__(
        self, history: History, guards: Guards, function: Function, args: Args, kwargs: Kwargs
    ) -> None:
        self.history, self.guards = history, guards
        self.function, self.args, self.kwargs = function, args, kwargs
        self.before = State(guards) if history.symbols(Scope(), set()) else None
        self.recordings = 0
        self.problem = ""  # why there is no variant

    def variant(self, plain: Variant, result: Any, lift: bool) -> Variant | None:
        """A variant that takes the changing numbers as inputs, if there can be one."""
        if self.before is None or plain.fallback_reason or plain.communicates:
            return None
        history, after, excluded = self.history, State(self.guards), set[Place]()
        while symbols := history.symbols(scope := Scope(stops_when_pinned=True), excluded):
            try:
                self.before.restore(after)
                variant = self._recorded(scope, symbols, plain, [result, after.contents()], lift)
            except (Exception, Pinned) as error:
                variant, self.problem = None, f"with a symbol in its place it raises {error!r}"
            finally:
                after.restore(self.before)
            if pinned := {place for place, x in symbols.items() if x.text in scope.pinned}:
                self.problem = f"Python needs its value at {scope.pinned_at}"
                history.pinned.update(pinned)
                excluded |= pinned
                continue
            history.failures += -1 if variant else bool(self.problem)
            history.proven.update(symbols if variant else ())
            return variant
        return None

    def _recorded(
        self, scope: Scope, symbols: dict[Place, Any], plain: Variant, expected: Any, lift: bool
    ) -> Variant | None:
        args, kwargs = replace_numbers(self.guards, self.args, self.kwargs, symbols.get)
        guards = build_guards(self.function, args, kwargs)
        guards.scope = scope
        free_lengths(guards, symbols)
        if not guards.bound:  # the step reads none of the numbers that have changed
            return None
        self.recordings += 1
        variant = Variant(guards, is_known_pure=True)
        result = variant.record(guards, self.function, args, kwargs, lift)
        self.problem = variant.fallback_reason
        is_alike = agree(expected, [result, State(self.guards).contents()], set())
        if not is_alike or missed_tensor(plain.borrowed, variant.borrowed, guards):
            self.problem = self.problem or "with a symbol in its place it computes something else"
        variant.stage, variant.borrowed = Stage.SYMBOLIC, []
        return None if self.problem else variant
