"""Translates branches and loops, and tracks the values of variables along each path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from xpgrad.compiler.loops import ir, merging
from xpgrad.compiler.loops.ir import Block, Operand, Reg, UnsupportedError
from xpgrad.compiler.loops.values import UNBOUND, Scalar, Stream, Symbolic, flush, stored
from xpgrad.core.dtypes import bool_, int64

Key = tuple[Any, Hashable]  # a scope or one of the user's objects, and a name in it
Bindings = dict[Key, Symbolic]
Action = Callable[[], object]

# `break`, `continue` and `return` set a variable, and the statements after them test it.
JUMP, RESULT = (None, "jump"), (None, "result")
NO_JUMP, CONTINUE, BREAK, RETURN = map(Scalar.of, range(4))
MAX_UNROLLED = 32
MAX_INSTRUCTIONS = 100_000  # counting those of attempts that are thrown away


class Control:
    def __init__(self, initial: Callable[[Key], Symbolic]) -> None:
        self.initial = initial
        self.state: Bindings = {JUMP: NO_JUMP, RESULT: UNBOUND}
        self.running: list[Hashable] = []  # the names of the inner loops around this point

    def get(self, key: Key, state: Bindings | None = None) -> Symbolic:
        state = self.state if state is None else state
        return state[key] if key in state else self.initial(key)

    def jumped(self, comparison: str, jump: Scalar) -> Operand:
        return ir.apply(comparison, self.state[JUMP].value, jump.value)

    def _attempt(self, action: Action, before: Bindings, may_exit: bool) -> tuple[Block, Any]:
        """A block for the action, and the state after it, or else why it is unsupported."""
        self.state = dict(before)
        with ir.inside(Block()) as block:
            try:
                action()
                flush()
            except UnsupportedError as error:
                error.origin = error.origin or ir.builder.get().origin
                ir.builder.get().pending.clear()
                if not may_exit:
                    raise
                return block, error
        return block, self.state

    def branch(self, condition: Operand, yes: Action, no: Action, may_exit: bool = True) -> None:
        """With `may_exit`, a side that cannot be translated leaves its iteration to Python."""
        if not isinstance(condition, Reg):
            (yes if condition else no)()
            return
        flush()
        before, builder = self.state, ir.builder.get()
        blocks, states = zip(*(self._attempt(x, before, may_exit) for x in (yes, no)), strict=True)
        errors = [isinstance(state, UnsupportedError) for state in states]
        if all(errors):
            raise states[0]
        if any(errors):
            failed = errors.index(True)
            builder.origin = states[failed].origin
            ir.check(
                condition if failed else ir.apply("logical_not", condition), str(states[failed])
            )
            builder.blocks[-1].extend(blocks[1 - failed])
            self.state = states[1 - failed]
            return
        self.state, templates = dict(states[0]), {}
        for key in states[0] | states[1]:
            if (a := self.get(key, states[0])) is not (b := self.get(key, states[1])):
                templates[key] = merging.join(a, b)
        for block, state in zip(blocks, states, strict=True):
            with ir.inside(block):
                for key, template in templates.items():
                    merging.store(template, self.get(key, state))
        ir.emit(ir.IF, condition, blocks=list(blocks))
        self.state |= {key: merging.load(template) for key, template in templates.items()}

    def choose(self, condition: Operand, yes: Action, no: Action) -> Symbolic:
        """`yes() if condition else no()`."""
        key = None, object()

        def keep(side: Action) -> None:
            self.state[key] = stored(side())

        self.branch(condition, lambda: keep(yes), lambda: keep(no))
        return merging.bound(self.state.pop(key))

    def in_turn(self, actions: Sequence[Action], until: Scalar = CONTINUE) -> None:
        """Run the actions in order, but none after a jump that is at least as far as `until`."""
        for k, action in enumerate(actions):
            action()
            goes_on = self.jumped("less", until)
            if goes_on is not True and (rest := actions[k + 1 :]):

                def go_on(rest: Sequence[Action] = rest) -> None:
                    self.state |= {JUMP: NO_JUMP, RESULT: UNBOUND}
                    self.in_turn(rest, until)

                self.branch(goes_on, go_on, lambda: None, may_exit=False)
                return

    def end_jump(self, jump: Scalar) -> None:
        has_ended = self.jumped("equal", jump)
        if jump is BREAK and self.state[RESULT] is UNBOUND:  # no other jump can have ended a loop
            has_ended = True
        self.state[JUMP] = Scalar.of(ir.apply("where", has_ended, 0, self.state[JUMP].value))

    def repeat(
        self,
        items: Stream,
        body: Callable[[Symbolic], object],
        name: Hashable,
        is_dead: Callable[[Key], bool] = lambda key: False,
        is_outermost: bool = False,
    ) -> None:
        """Run the body for each item, until it breaks or returns."""

        def iteration(k: Operand) -> None:
            body(items.item(k))
            self.end_jump(CONTINUE)

        flush()
        if name in ir.builder.get().facts:
            count = ir.constant(items.count, "the length of a loop that must be unrolled")
            ir.check(count <= MAX_UNROLLED, "a long loop would have to be unrolled")
            self.in_turn([functools.partial(iteration, k) for k in range(count)], BREAK)
        else:
            outer, self.running = self.running, self.running + [name] * (not is_outermost)
            try:
                self._loop(items.count, iteration, None if is_outermost else name, is_dead)
            finally:
                self.running = outer
        items.finish()

    def _loop(
        self,
        count: Operand,
        iteration: Callable[[Operand], None],
        name: Hashable,
        is_dead: Callable[[Key], bool],
    ) -> None:
        """Translate the body again until the templates can hold all that it carries over."""
        before = {key: UNBOUND if is_dead(key) else x for key, x in self.state.items()}
        templates: Bindings = {}
        while True:
            if ir.builder.get().size > MAX_INSTRUCTIONS:
                raise UnsupportedError("it is too long")
            counter, origin = Reg(int64), ir.builder.get().origin
            counter.fact = name
            with ir.inside(Block()) as body:
                start = before | {key: merging.load(x) for key, x in templates.items()}
                start |= {JUMP: NO_JUMP, RESULT: UNBOUND}
                self.state = dict(start)
                iteration(counter)
                flush()
                if self._widen(templates, start, is_dead):
                    continue
                for key, template in templates.items():
                    merging.store(template, self.get(key))
                stops = self.jumped("not_equal", NO_JUMP)
                if name is None:
                    pauses = ir.emit(ir.QUERY, out=Reg(bool_), text="SHOULD_PAUSE")
                    stops = ir.apply("logical_or", stops, pauses)
                if stops is not False:
                    ir.emit(ir.STOP, stops)
            break
        for key, template in templates.items():
            merging.store(template, self.get(key, before), is_initial=name is None)
        ir.builder.get().origin = origin
        options = {"counter": counter, "is_users": True, "is_outermost": name is None}
        ir.emit(ir.LOOP, count, out=Reg(int64), blocks=[body], **options)
        dead = {key: UNBOUND for key in self.state if is_dead(key)}
        self.state = before | dead | {key: merging.load(x) for key, x in templates.items()}

    def _widen(self, templates: Bindings, start: Bindings, is_dead: Callable[[Key], bool]) -> bool:
        is_wider = False
        for key, value in self.state.items():
            if is_dead(key) or (key not in templates and value is self.get(key, start)):
                continue
            old = templates[key] if key in templates else self.get(key, start)
            if (new := merging.join(old, value)) is not old:
                templates[key], is_wider = new, True
        return is_wider
