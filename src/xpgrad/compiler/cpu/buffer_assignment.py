"""Assign each buffer its memory: an input array, a new output array, or a part of the arena."""

from collections.abc import Mapping, Sequence

from xpgrad.compiler.cpu.calls import CCall
from xpgrad.compiler.cpu.loops import copying
from xpgrad.compiler.cpu.views import MemoryBlock, StridedView, allocated
from xpgrad.compiler.passes.memory import Life, place


class Placement:
    """Where each buffer lives. `slots` lists one call's arrays: the inputs, then new outputs."""

    def __init__(
        self,
        calls: list[CCall],
        inputs: Sequence[StridedView],
        outputs: Sequence[StridedView],
        donated: Mapping[int, int],
    ) -> None:
        self.calls, self.slots = list(calls), list(inputs)
        self.slot_of = {x.buffer: i for i, x in enumerate(inputs)}
        partners = {out: inputs[i] for i, out in donated.items()}
        outputs = self._whole(outputs, partners)
        first: dict[MemoryBlock, int] = {}
        last: dict[MemoryBlock, int] = {}
        for moment, call in enumerate(self.calls):
            for buffer in call.buffers:
                first.setdefault(buffer, moment)
                last[buffer] = moment
        last_failure = max((i for i, call in enumerate(self.calls) if call.can_fail), default=-1)
        for i, x in enumerate(outputs):
            born, old = first.get(x.buffer, -1), partners.get(i)
            if x.buffer in self.slot_of:
                continue
            if old and born > last_failure:
                used = last.get(old.buffer, -1)
                if used < born or (
                    used == born and (x.buffer, old.buffer) in self.calls[born].reuses
                ):
                    self.slot_of[x.buffer] = self.slot_of[old.buffer]
                    continue
            self.slot_of[x.buffer] = len(self.slots)
            self.slots.append(x)
        self.outputs = [self.slot_of[x.buffer] for x in outputs]
        self._fill_arena(first, last)

    def _whole(
        self, outputs: Sequence[StridedView], partners: Mapping[int, StridedView]
    ) -> list[StridedView]:
        """Give each output its own buffer. One that replaces a donated input gets that layout."""
        taken, whole = set(self.slot_of), []
        for i, x in enumerate(outputs):
            old = partners.get(i)
            is_own = x.is_whole and x.buffer not in taken and x.buffer.contents is None
            if not (x.lies_like(old) and (is_own or x[:2] == old[:2]) if old else is_own):
                source, x = x, allocated(x.shape, x.dtype, (old or x).order)
                self.calls += copying(x, source)
            taken.add(x.buffer)
            whole.append(x)
        return whole

    def _fill_arena(self, first: dict[MemoryBlock, int], last: dict[MemoryBlock, int]) -> None:
        """Plan the arena. A result reuses the (cached) operand that dies in the same loop."""
        home = {x: x for x in first if x.contents is None and x not in self.slot_of}
        for moment, call in enumerate(self.calls):
            for result, operand in call.reuses:
                is_new = home.get(result) is result and first[result] == moment
                if is_new and operand in home and last[home[operand]] == moment < last[result]:
                    home[result] = home[operand]
                    last[home[result]] = last[result]
        lives = {x: Life(x.size, first[x], last[x]) for x in dict.fromkeys(home.values())}
        offsets, self.arena_size = place(lives)
        self.offsets = {x: offsets[home[x]] for x in home}

        def copies_onto_itself(call: CCall) -> bool:
            return call.is_copy and any(home.get(a, a) is home.get(b) for a, b in call.reuses)

        self.calls = [call for call in self.calls if not copies_onto_itself(call)]
