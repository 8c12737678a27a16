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
    """A box of the picture: a "module", "formula", "call" of SciPy, "loop" or "iteration"."""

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
    variable: str = ""  # of a `for` loop


Stores = list[tuple[int, str]]  # the offset and the variable of each assignment
_outlines: dict[int, tuple[list[Loop], Stores]] = {}  # by the code's id, as lifted code has no hash


def _outline(code: CodeType) -> tuple[list[Loop], Stores]:
    """Loops, outer ones first, and assignments. Both come from bytecode, as source may be lost."""
    steps, fors = list(dis.get_instructions(code)), []
    stores = [
        (x.offset, name)
        for x in steps
        if x.opname.startswith("STORE_") and x.opname != "STORE_ATTR"
        for name in (x.argval[: x.opname.count("STORE")] if type(x.argval) is tuple else [x.argval])
    ]
    lines = {x.offset: (x.positions and x.positions.lineno) or 0 for x in steps}
    for top in [x for x in steps if x.opname == "FOR_ITER"]:
        name = next((name for offset, name in stores if offset > top.offset), "")
        fors.append(Loop(top.argval, top.offset, lines[top.offset], name))
    whiles: dict[int, Loop] = {}  # by line, as `continue` and the loop's end both jump back
    for jump in [x for x in steps if "BACKWARD" in x.opname and "INTERRUPT" not in x.opname]:
        end, start = jump.offset, jump.argval
        # A `for` loop's own jump goes from inside its body to its start.
        if all((x.start < start < x.end) == (x.start < end < x.end) for x in fors):
            line = min(lines[start], lines[end])
            start = min(start, whiles[line].start) if line in whiles else start
            whiles[line] = Loop(end, start, line)
    return sorted([*fors, *whiles.values()], key=lambda loop: (-loop.end, loop.start)), stores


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
            if id(now.code) not in _outlines:
                _outlines[id(now.code)] = _outline(now.code)
                weakref.finalize(now.code, _outlines.pop, id(now.code))
            loops, stores = _outlines[id(now.code)]
            loops = [x for x in loops if x.start <= now.offset < x.end]
            repeated = last and _repeated(last, now, loops, stores)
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


def _repeated(last: Position, now: Position, loops: list[Loop], stores: Stores) -> Loop | None:
    """The loop that began a new iteration between two ops, if one did.

    A variable that changed, with no assignment between the ops, shows that a loop around its
    assignments ran again. Without such a variable, a jump back is that of the innermost loop.
    """
    shared = [loop for loop in loops if loop in last.iterations]
    repeated = shared[-1:] if now.offset < last.offset else []
    for name in [k for k, x in now.identities.items() if x != last.identities.get(k)]:
        offsets = [offset for offset, stored in stores if stored == name]
        if not any(last.offset < x < now.offset for x in offsets):
            repeated += [it for it in shared if any(it.start <= x < it.end for x in offsets)][-1:]
    return min(repeated, key=shared.index, default=None)


def _next_iteration(box: Any, loop: Loop, variables: dict[str, Any]) -> Enclosure:
    box.number += 1
    value = variables.get(loop.variable) if loop.variable != "_" else None
    detail = f"{loop.variable} = {value}" if type(value) is int else ""
    return Enclosure(f"iteration {box.number}", "iteration", box, detail, box.number)
