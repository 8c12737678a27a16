"""Where an op runs: in which call of a module, and in which iteration of the user's loops."""

from __future__ import annotations

import dis
import inspect
import linecache
import sys
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

from xpgrad.core.user_code import OUR_FOLDER, is_library
from xpgrad.dropin.lift.loop_headers import variables_of


@dataclass(eq=False)
class Enclosure:
    """A box of the picture. Its `kind` is "module", "formula", "loop" or "iteration"."""

    name: str
    kind: str
    parent: Enclosure | None
    detail: str = ""  # a module's class, or the value of a loop's variable
    number: int = 0  # an iteration's number, from 1, or a loop's count of iterations
    has_modules: bool = False
    order: int | None = None  # of the node that holds a module's first output

    def module(self) -> Enclosure | None:
        return self if self.kind == "module" else self.parent and self.parent.module()


class Loop(NamedTuple):
    end: int  # offsets in the bytecode
    start: int
    line: int
    variable: str = ""  # of a `for` loop, unless the body assigns it too


_known_loops: dict[int, list[Loop]] = {}  # by the id of the code, as lifted code has no hash


def _loops_in(code: CodeType) -> list[Loop]:
    """The loops, outer ones first. They come from bytecode, as a console keeps no source."""
    steps, fors = list(dis.get_instructions(code)), []
    lines = {x.offset: (x.positions and x.positions.lineno) or 0 for x in steps}
    for top in [x for x in steps if x.opname == "FOR_ITER"]:
        body = [x for x in steps if top.offset < x.offset < top.argval]
        stored = [x.argval for x in body if x.opname.startswith("STORE_")]
        name, *later = [x[0] if type(x) is tuple else x for x in stored] or [""]
        fors.append(Loop(top.argval, top.offset, lines[top.offset], name * (name not in later)))
    whiles: dict[int, Loop] = {}  # by line, as `continue` and the loop's end both jump back
    for jump in [x for x in steps if "BACKWARD" in x.opname and "INTERRUPT" not in x.opname]:
        end, start = jump.offset, jump.argval
        if all((x.start < start < x.end) == (x.start < end < x.end) for x in fors):  # not a for's
            line = min(lines[start], lines[end])
            start = min(start, whiles[line].start) if line in whiles else start
            whiles[line] = Loop(end, start, line)
    return sorted([*fors, *whiles.values()], key=lambda loop: (-loop.end, loop.start))


def user_frames(outermost: int) -> Iterator[tuple[FrameType, dict[str, Any]]]:
    """The user's frames with their variables, from the innermost out to the one with this id."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not frame.f_code.co_filename.startswith(OUR_FOLDER) and not is_library(frame):
            is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
            outer = frame.f_globals if is_function else frame.f_locals
            used = {name: outer[name] for name in frame.f_code.co_names if name in outer}
            yield frame, used | (variables_of(frame) if is_function else {})
        if id(frame) == outermost:
            return


class Position(NamedTuple):
    """Where one frame was at an op. It holds no variable, so that it keeps no array alive."""

    code: CodeType
    offset: int
    identities: dict[str, int]
    iterations: dict[Loop, Enclosure]


class LoopTracker:
    """Follows the loops below one frame, by comparing the call stack at each op with the last."""

    def __init__(self, scope: Enclosure | None, frame: FrameType) -> None:
        self.scope, self.frame_id = scope, id(frame)
        self._last: list[Position] = []

    def current(self, frames: list[tuple[FrameType, dict[str, Any]]]) -> Enclosure | None:
        """The iteration that the frames are in, or else `scope`. The outermost frame is first."""
        scope, earlier, self._last = self.scope, iter(self._last), []
        for frame, variables in frames:
            identities = {k: x if type(x) is int else id(x) for k, x in variables.items()}
            now = Position(frame.f_code, frame.f_lasti, identities, {})
            last = next(earlier, None)
            last = last if last and last.code is now.code else None
            if id(now.code) not in _known_loops:
                _known_loops[id(now.code)] = _loops_in(now.code)
                weakref.finalize(now.code, _known_loops.pop, id(now.code))
            loops = [x for x in _known_loops[id(now.code)] if x.start <= now.offset < x.end]
            repeated = last and _repeated(last, now, loops)
            for loop in loops:
                iteration: Any = last.iterations.get(loop) if last else None
                if iteration is None or iteration.parent.parent is not scope:
                    header = linecache.getline(now.code.co_filename, loop.line).partition("#")[0]
                    box = Enclosure(header.strip(" \t\n:") or "loop", "loop", scope)
                    iteration = _next_iteration(box, loop, variables)
                elif loop is repeated:
                    iteration = _next_iteration(iteration.parent, loop, variables)
                scope = now.iterations[loop] = iteration
            if not last or repeated or last.offset != now.offset:
                earlier = iter(())  # so the frames below belong to a new call
            self._last.append(now)
        return scope


def _repeated(last: Position, now: Position, loops: list[Loop]) -> Loop | None:
    """The outermost loop with a new value in its variable, or else the one that jumped back."""
    shared = [loop for loop in loops if loop in last.iterations]
    for loop in shared:
        before, after = (x.identities.get(loop.variable) for x in (last, now))
        if before != after and last.offset != loop.start:
            return loop
    is_rerun = now.offset == last.offset and now.identities != last.identities
    return shared[-1] if shared and (now.offset < last.offset or is_rerun) else None


def _next_iteration(box: Any, loop: Loop, variables: dict[str, Any]) -> Enclosure:
    box.number += 1
    value = variables.get(loop.variable) if loop.variable != "_" else None
    detail = f"{loop.variable} = {value}" if type(value) is int else ""
    return Enclosure(f"iteration {box.number}", "iteration", box, detail, box.number)
