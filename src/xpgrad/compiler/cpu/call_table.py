"""Encode the calls, once, as the table of machine words that `replay.c` runs on every call."""

import ctypes
from collections.abc import Collection
from typing import Any

import numpy as np

from xpgrad.adapters.numpy.build import load_generated
from xpgrad.adapters.numpy.native import library
from xpgrad.compiler.cpu.buffer_assignment import Placement
from xpgrad.compiler.cpu.calls import CCall, Nest
from xpgrad.compiler.cpu.loops import address_of, number
from xpgrad.compiler.cpu.printer import print_program
from xpgrad.compiler.cpu.views import StridedView
from xpgrad.core.dtypes import float64, uint64
from xpgrad.core.symbols import SYMBOLS, hint

KINDS = {
    ctypes.py_object: "a",
    ctypes.c_int: "i",
    ctypes.c_int64: "n",
    ctypes.c_double: "d",
    ctypes.c_uint64: "u",
}
READ, WRITTEN, PYTHON_FLOAT, PYTHON_INT = range(4)  # the kinds of slot


class CallTable:
    """The words that depend on symbols, or on the arena's address, are filled in by `fill`."""

    def __init__(self, placement: Placement, kinds: Collection[int]) -> None:
        self.placement = placement
        self.words: list[Any] = []
        self.in_arena: list[int] = []  # the words that hold an offset into the arena
        self.inner: list[int] = []  # the words that hold the index of another word
        self.patches: list[int] = []  # a word, a slot and an offset, for each address that changes
        self.constants: dict[Any, int] = {}  # keeps the constants alive, so their addresses hold
        calls = placement.calls
        bodies = [nest.body for call in calls if (nest := (call.epilogue or call).nest)]
        self.loops = {body: i for i, body in enumerate(dict.fromkeys(bodies))}
        kernels = {call.function for call in calls if call.function}
        self.signatures = {
            name: "".join(KINDS[kind] for kind in getattr(library(), name).argtypes)
            for name in kernels
        }
        self.source = print_program(list(self.loops), set(self.signatures.values()))
        self.code = load_generated(self.source)
        self.functions: dict[str, int] = {}

        entries = self.put([word for call in calls for word in self.entry(call)])
        typed = zip(placement.slots, kinds, strict=True)
        slots = self.put([word for x, kind in typed for word in self.slot(x, kind)])
        counts = [len(placement.slots), len(self.patches) // 3, id(np.ndarray), id(float), id(int)]
        start = self.put([_Index(0), entries, slots, self.put(self.patches), *counts])
        # The distinct symbols, and for each word that holds one, its number among them.
        places = [i for i, word in enumerate(self.words) if type(word) in SYMBOLS]
        distinct = {self.words[i].text: self.words[i] for i in places}
        numbers = {text: number for number, text in enumerate(distinct)}
        self.symbols, self.places = list(distinct.values()), np.array(places, int)
        self.sources = np.array([numbers[self.words[i].text] for i in places], int)
        self.memory = np.array(list(map(hint, self.words)), np.int64)
        self.arena_words = np.array(self.in_arena, int)
        self.arena_offsets = self.memory[self.arena_words]
        self.memory[self.inner] = self.memory[self.inner] * 8 + self.memory.ctypes.data
        self.address = self.memory.ctypes.data + 8 * start
        self.words = self.inner = self.patches = self.in_arena = []

    def fill(self, values: list[int], arena: np.ndarray) -> None:
        """Enter the values of `symbols`, and the arena's address."""
        self.memory[self.arena_words] = self.arena_offsets
        self.memory[self.places] = np.array(values, np.int64)[self.sources]
        self.memory[self.arena_words] += arena.ctypes.data

    def put(self, items: list[Any]) -> "_Index":
        """Append words, and return the index of the first. A view is written as its address."""
        start = _Index(len(self.words))
        for item in items:
            if type(item) is _Index:
                self.inner.append(len(self.words))
            elif type(item) is StridedView:
                item = self.address_now(item)
            self.words.append(item)
        return start

    def address_now(self, view: StridedView) -> int:
        buffer = view.buffer
        if buffer.contents is not None:
            if buffer not in self.constants:
                self.constants[buffer] = buffer.contents.ctypes.data
            return self.constants[buffer] + view.offset
        if buffer in self.placement.offsets:
            self.in_arena.append(len(self.words))
            return self.placement.offsets[buffer] + view.offset
        self.patches += len(self.words), self.placement.slot_of[buffer], view.offset
        return 0

    def function(self, code: Any, name: str) -> int:
        if name not in self.functions:
            self.functions[name] = address_of(getattr(code, name))
        return self.functions[name]

    def entry(self, call: CCall) -> tuple[int, int]:
        """The call's table entry: a function's address, and the index of its argument words."""
        if call.is_python:
            return 0, 0
        if call.nest:
            return self.function(library(), "run_loop"), self.nest(call.nest)
        signature, args = self.signatures[call.function], []
        arrays = {
            x: self.array(x) for x, kind in zip(call.args, signature, strict=True) if kind == "a"
        }
        for x, kind in zip(call.args, signature, strict=True):
            if kind in "du":  # by address, as it may be an input
                x = (
                    x
                    if isinstance(x, StridedView)
                    else number(x, float64 if kind == "d" else uint64)
                )
            args.append(
                arrays[x] if kind == "a" else x if kind in "du" or type(x) in SYMBOLS else int(x)
            )
        words = self.put([self.function(library(), call.function), *args])
        entry = self.function(self.code, f"call_{signature}"), words
        if call.epilogue and call.epilogue.nest:
            both = self.put([*entry, self.nest(call.epilogue.nest)])
            return self.function(library(), "run_with_epilogue"), both
        return entry

    def nest(self, x: Nest) -> "_Index":
        function = self.function(self.code, f"loop_{self.loops[x.body]}")
        counts = len(x.lengths), len(x.arrays), len(x.addresses), x.split, x.parts, x.cost
        strides = [stride for strides in x.strides for stride in strides]
        return self.put(
            [function, *counts, *x.lengths, *strides, *x.part_steps, *x.arrays, *x.addresses]
        )

    def array(self, x: StridedView) -> "_Index":
        """Write the fields of an ndarray that the kernels read: `Array` in `common.h`."""
        fields = [x, len(x.shape), self.put([*x.shape]), self.put([*x.strides])]
        return self.put([0] * (object.__basicsize__ // 8) + fields)

    def slot(self, x: StridedView, kind: int) -> list[int]:
        return [kind, id(x.dtype), len(x.shape), self.put([*x.shape]), self.put([*x.strides]), 0, 0]

    def listing(self) -> str:
        """The calls in order, as a comment to the source."""

        def spelled(call: CCall) -> str:
            name = f"loop_{self.loops[call.nest.body]}" if call.nest else call.function
            purpose = call.instr.params.get("loop", call.instr.name) if call.instr else "an output"
            then = f", with the epilogue {spelled(call.epilogue)}" if call.epilogue else ""
            return f"{name or 'the adapter'} for {purpose}{then}"

        lines = [f"//   {spelled(call)}\n" for call in self.placement.calls]
        return "// One call of `replay` runs:\n" + "".join(lines)


class _Index(int):
    """The index of a word in the table. It becomes an address once the table is complete."""
