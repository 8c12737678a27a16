"""What a graph is lowered to: calls of C functions, and instructions that run in Python."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from xpgrad.compiler.cpu.views import MemoryBlock, StridedView
from xpgrad.core.graph import Instruction


@dataclass(slots=True)
class Nest:
    """A generated loop nest and its operands. `Loop` in `replay.c` is the C counterpart."""

    body: str
    arrays: list[StridedView]
    addresses: list[int]  # of the functions that it calls
    lengths: list[int]
    strides: list[list[int]]  # by axis, and then by array
    split: int  # the axis that is split into parts, for the threads
    parts: int
    part_steps: list[int]
    cost: int  # of a part
    reduces: bool


@dataclass(eq=False, slots=True)
class CCall:
    """A call of a C kernel (`function`), which gets each view as an `Array`, or of a loop `nest`.

    With neither, `instr` runs in Python, reading `operands` and writing the views in `args`.
    """

    function: str = ""
    args: list[Any] = field(default_factory=list)
    nest: Nest | None = None
    epilogue: CCall | None = None
    only_reads: frozenset[MemoryBlock] = frozenset()
    # Pairs of (result, operand) that may share memory.
    reuses: list[tuple[MemoryBlock, MemoryBlock]] = field(default_factory=list)
    is_copy: bool = False
    can_fail: bool = False
    instr: Instruction | None = None
    operands: list[Any] = field(default_factory=list)  # for when Python has to run `instr`

    @property
    def is_python(self) -> bool:
        return not (self.function or self.nest)

    @property
    def buffers(self) -> list[MemoryBlock]:
        views = self.nest.arrays if self.nest else (*self.args, *self.operands)
        own = [x.buffer for x in views if type(x) is StridedView]
        return own + self.epilogue.buffers if self.epilogue else own

    @property
    def writes(self) -> set[MemoryBlock]:
        return {x for x in self.buffers if x.contents is None} - self.only_reads
