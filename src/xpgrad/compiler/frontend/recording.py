"""Recording: run the step once, with a capture's box around every input array."""

import copy
import gc
import hashlib
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xpgrad.autodiff.modes import tracing
from xpgrad.autodiff.reverse import ReverseBox
from xpgrad.compiler.capture import Capture, CaptureBox, unrecorded
from xpgrad.compiler.frontend.guards.arrays import is_own_leaf
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.hyperparameters import ERRSTATE
from xpgrad.compiler.frontend.inputs import unbox_cell
from xpgrad.compiler.frontend.python_source import Script, is_atom, tuple_of
from xpgrad.core import dtypes
from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.boxes import Box, Value, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import host
from xpgrad.core.graph import Graph, ScalarInput, Var
from xpgrad.core.op import Op
from xpgrad.core.symbols import hint, spelled, symbols_in
from xpgrad.core.trees import tree_leaves
from xpgrad.core.user_code import OUR_FOLDER, UNKNOWN_LINE, is_library, user_line
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import Cell, write
from xpgrad.ops.pointwise import add, isfinite
from xpgrad.ops.scatter import duplicate
from xpgrad.ops.searching import DataShaped
from xpgrad.optim.settings import has_sparse_gradient
from xpgrad.tensors.generator import Generator
from xpgrad.tensors.tape import run_backward
from xpgrad.tensors.tensor import Tensor, wrap
from xpgrad.tensors.views import View


class GuardFailed(Exception):
    """A `ValueGuard` has failed: this call's data takes another branch than the recorded one."""


class ValidHyperparameters(tuple[Any, ...]):
    """Values that passed the optimizer's checks. Two recordings may differ in them."""


class ValueGuard(Op):
    """Where xpgrad branches on a value, this op checks that a replay takes the same branch."""

    differentiable = False

    def __init__(self) -> None:
        self.name = "expect"

    def portable(self, xp: Any, /, flag: Any, *, value: bool) -> Any:
        if bool(flag) != value:
            raise GuardFailed
        return flag


expect = ValueGuard()


class StepCapture(Capture):
    """A capture that also writes the Python by which a replay gets its hyperparameters."""

    def __init__(self, guards: Guards | None) -> None:
        super().__init__("xg.compile", None)
        self.guards: Any = guards
        self.scope = guards.scope if guards else None
        self.script = Script("h")
        self.sources: dict[Var, str] = {}  # for each input that is a number, its variable
        self.reads_until = 0  # the lines of `script` before this one run ahead of the program
        self.changes_at: list[int] = []  # the lines of `script` that change an object
        self.checks: list[Var] = []
        self.boxes: list[weakref.ref[CaptureBox]] = []
        self.borrowed: list[Value] = []
        self.fallback_reason = ""  # why this call cannot be replayed
        self.was_disturbed = self.communicates = self.repeats = False
        self._numbers: dict[Any, tuple[CaptureBox, ...]] = {}
        self._constants: dict[tuple[str, bytes], Var] = {}
        self._finite_sum: Value = None
        self._errstate: object = None  # the last that was checked
        self._is_repeating = False

    def close(self) -> None:
        super().close()
        self.guards, self._numbers, self.boxes, self.borrowed = None, {}, [], []

    def fall_back(self, reason: str) -> None:
        if not self._is_repeating and not self.fallback_reason:
            self.fallback_reason = reason

    def _fall_back_here(self, reason: str) -> None:
        if not self.fallback_reason:
            self.fall_back(f"{reason} at {user_line() or UNKNOWN_LINE}")

    def is_unguarded(self, owner: object) -> bool:
        return self.guards is not None and id(owner) not in self.guards.seen

    def lets_branch(self) -> bool:
        return not self.fallback_reason

    def lets_read(self) -> bool:
        if not self._is_other_thread():
            self._fall_back_here("Python reads a value that differs from call to call")
        return True

    def _is_other_thread(self) -> bool:
        """Whether another thread is using one of our boxes, which voids the recording."""
        is_other = capturing.get() is not self
        self.was_disturbed |= is_other
        return is_other

    def box(self, value: Value, var: Var) -> CaptureBox:
        box = CaptureBox(value, self, var)
        self.boxes.append(weakref.ref(box))
        return box

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        if self.finished or self._is_other_thread():
            params = params | {"reuse": False} if op is write else params
            return op(*map(self._unboxed, args), **params)
        if op.is_users:
            return op.portable(None, *args, **params)
        self.communicates |= op.communicates
        if isinstance(op, DataShaped) and any(map(self.owns, args)):
            self._fall_back_here(f"the shape of a result ({op.name}) depends on the data")
            return self._record(op, op, *args, **params)
        return super().process(op, args, params)

    def _record(self, op: Op | ExtraKernel, function: Any, /, *args: Value, **params: Any) -> Any:
        if ERRSTATE.get() is not self._errstate:
            self._errstate = ERRSTATE.get()
            if not {*np.geterr().values()} <= {"ignore", "warn"}:
                self._fall_back_here("np.errstate asks NumPy to report floating-point errors")
        try:
            out = super()._record(op, function, *args, **params)
        except (ValueError, IndexError, ArithmeticError) as error:  # other values may not raise
            if any(map(self.owns, args)):
                self._fall_back_here(f"it catches a {type(error).__name__} that arises")
            raise
        sources = [x for x in args if self.owns(x)]
        sources = sources[:1] if op is write and self.owns(args[0]) else sources  # as `x[i] = y`
        is_made_of_arrays = not any(x.is_real for x in sources) and (sources or self.scope)
        if is_made_of_arrays and not _is_in_tensor_function():
            for box in (out,) if type(out) is CaptureBox else tree_leaves(out):
                if self.owns(box):
                    box.is_real = False
        return out

    def operand(self, value: Value) -> Any:
        if value is None or is_number(value) or isinstance(value, Box) or id(value) in self.known:
            return super().operand(value)
        var, copied = Var.like(value), unrecorded(duplicate, value)  # the user may change `value`
        if type(value) is np.ndarray:
            # Merge constants by content. Equal arrays may or may not be the same object, and two
            # recordings of one function must give the same graph either way.
            key = repr(var), hashlib.sha256(value.tobytes()).digest()
            var = self._constants.setdefault(key, var)
        self.graph.constants.setdefault(var, copied)
        self.known[id(value)] = var, value
        self.borrowed.append(value)
        return var

    def guard_bool(self, flag: CaptureBox, only_to_fall_back: bool) -> bool:
        value = bool(flag.value)
        if not self._is_other_thread():
            if self.communicates:
                self.fall_back("it chooses its steps by the values, after it has communicated")
            self.checks.append(expect(flag, value=value).var)
        return value

    def guard_finite(self, value: CaptureBox) -> bool:
        """Whether `value` is finite. A replay checks all such values at once, by their sum."""
        self._finite_sum = value if self._finite_sum is None else add(self._finite_sum, value)
        return bool(unrecorded(isfinite, value.value))

    def add_final_checks(self) -> None:
        if self._finite_sum is not None:
            self.guard_bool(isfinite(self._finite_sum), False)
            self._finite_sum = None

    def _read(self, expression: str, values: tuple[Any, ...]) -> tuple[CaptureBox, ...]:
        """Make scalar inputs, which each replay gets by evaluating `expression`."""
        boxes = []
        for name, value in zip(self.script.unpack(expression, len(values)), values, strict=True):
            var = ScalarInput((), dtypes.uint64 if type(value) is int else dtypes.float64, host())
            self.sources[var] = name
            boxes.append(CaptureBox(value, self, var))
        self.reads_until = len(self.script.lines)
        return tuple(boxes)

    def draw(self, generator: Any, blocks: int) -> tuple[Value, ...]:
        if (name := self.guards.runtime.objects.get(id(generator))) is None:
            return super().draw(generator, blocks)  # the step made it, so its position is constant
        position = super().draw(generator, hint(blocks))
        self._will_change(name)
        return self._read(f"{name}._advance({spelled(blocks)})", position)

    def _will_change(self, name: str) -> None:
        self.changes_at.append(len(self.script.lines))
        if f"{name}.__dict__" not in self.guards.runtime.changing:
            self.guards.runtime.changing.append(f"{name}.__dict__")

    def repeat(self, method: Callable[..., Any], owner: Any, args: Any, kwargs: Any) -> Any:
        name = self.guards.runtime.objects.get(id(owner))
        if name is None or self._is_repeating:
            return method(owner, *args, **kwargs)
        given = [x for arg in args for x in (arg.values() if type(arg) is dict else [arg])]
        if not all(map(is_atom, (*given, *kwargs.values()))):
            self.fall_back(f"it gives {method.__qualname__} something other than plain numbers")
        self._will_change(name)
        self.repeats |= not isinstance(owner, Generator)
        constant = self.script.constant
        listed = [name, *map(constant, args), *(f"{k}={constant(x)}" for k, x in kwargs.items())]
        self.script.add(f"{constant(method)}({', '.join(listed)})")
        self._numbers, self._is_repeating = {}, True
        try:
            return method(owner, *args, **kwargs)
        finally:
            self._is_repeating = False

    def hyperparameter_inputs(self, optimizer: Any, group: Any, state: Any, args: Any) -> Any:
        """The arguments of an update, with inputs in place of its hyperparameters."""
        runtime = self.guards.runtime
        source, counted = runtime.groups.get(id(group)), runtime.counts.get(id(state))
        changing = [x.text for x in symbols_in([group[name] for name in optimizer._tunable])]
        if source is None and counted is None and not changing:
            return args
        if (owner := runtime.objects.get(id(optimizer))) is None:
            self.fall_back("it steps an optimizer that shares its state with another")
            return args
        step = state.get("step", 0)
        count = str(step) if counted is None else f"{counted[1]} + {step - counted[2]}"
        numbers = optimizer._numbers(optimizer._plain(group), step)
        if repr(args[-len(numbers) :]) != repr(numbers):
            self.fall_back("it takes an optimizer's first step")
            return args
        key = id(group), count, repr(numbers), *changing
        if source is None or key not in self._numbers:
            if source is not None:
                now = tuple_of(f"{source}[{name!r}]" for name in optimizer._tunable)
                settings: Any = [group[name] for name in optimizer._tunable]
                valid = self.script.constant(
                    ValidHyperparameters(x if is_atom(x) else None for x in settings)
                )
                self.script.add(f"if {now} != {valid}: {owner}._check({source})")
                self._require_same_zeros(optimizer, group, source)
            else:  # the step can see these settings, so they are guarded constants
                settings = {k: x for k, x in group.items() if is_atom(x) or k in optimizer._tunable}
                source = self.script.constant(copy.deepcopy(settings))
            if key not in self._numbers:
                self._numbers[key] = self._read(f"{owner}._numbers({source}, {count})", numbers)
        return (*args[: -len(numbers)], *self._numbers[key])

    def _require_same_zeros(self, optimizer: Any, group: Any, source: str) -> None:
        """Check the settings for which zero selects other code, as they are at this update.

        A scheduler earlier in the step may have changed the momentum. A sparse gradient allows no
        weight decay, which a replay's `_check` cannot tell, since it runs before backward.
        """
        for name in optimizer._tunable:
            if name == "momentum" or (name == "weight_decay" and has_sparse_gradient(group)):
                has_changed = f"{'not ' * bool(group[name])}{source}[{name!r}]"
                self.script.add(f"if {has_changed}: raise GuardFailed")

    def scalar_input(self, owner: Any, attribute: str, power: int, like: Tensor) -> Any:
        number = super().scalar_input(owner, attribute, power, like)
        if (name := self.guards.runtime.objects.get(id(owner))) is None:
            return number
        if (key := (name, attribute, power)) not in self._numbers:
            expression = f"{'1 / ' * (power < 0)}{name}.{attribute}"
            self._numbers[key] = self._read(tuple_of([expression]), (number,))
        blank = full_like(like._borrow(), 0, ())
        return wrap(write(blank, *self._numbers[key], path=(), add=False, reuse=False))

    def has_leaked(self) -> bool:
        """Whether a box is still alive, so that the step stored a tensor out of our reach."""
        if any(box() is not None for box in self.boxes):
            gc.collect()
        return any(box() is not None for box in self.boxes)


def _is_in_tensor_function() -> bool:
    """Whether the user's code has called `backward()`, or a function such as `xg.sin`."""
    entered, frame = "", sys._getframe()
    while frame.f_back and (code := frame.f_code).co_filename.startswith(OUR_FOLDER):
        if code is run_backward.__code__:
            return True
        if code.co_name != "_call_ours":  # skip lifting's wrapper
            entered = frame.f_globals["__name__"]
        frame = frame.f_back
    return entered.startswith(("xpgrad.tensors.functions.", "xpgrad.nn.")) and not is_library(frame)


@contextmanager
def capturing_into(capture: StepCapture) -> Iterator[None]:
    token = capturing.set(capture)
    try:
        with tracing(capture):
            yield
    finally:
        capturing.reset(token)


@contextmanager
def box_inputs(guards: Guards, capture: StepCapture) -> Iterator[None]:
    """Box every tensor's value for the block, and unbox afterwards, also after an error."""
    slots = [*guards.cells.values(), *guards.views.values()]
    try:
        for slot in slots:
            slot.install(capture.box)
        yield
    finally:
        for slot in slots:
            unbox_cell(slot.cell, slot.view)
        for found in guards.tensors:
            grad = found.tensor._grad
            parts = (grad._rows, grad._entries) if grad is not None and grad.is_sparse else (grad,)
            for x in (found.tensor, *parts):
                if x is not None:
                    unbox_cell(x._cell, x._view)


@contextmanager
def watch_outer_graph(guards: Guards, capture: StepCapture) -> Iterator[None]:
    """Fall back if the block runs `backward()` into a graph from outside, or hooks that graph."""

    def note(gradient: Value) -> Value:
        capture.fall_back("its backward() reaches a graph from outside: .detach() what it gets")
        return gradient

    own = {found.slot.node for found in guards.tensors if is_own_leaf(found.tensor, found.slot)}
    nodes = {slot.node for slot in (*guards.cells.values(), *guards.views.values()) if slot.node}
    watches = {node: node.watch for node in nodes}
    for node in nodes - own:
        node.watched().hooks[note] = note
    before = {node: (len(node.watched().hooks), node.watched().receiver) for node in nodes}
    try:
        yield
    finally:
        for node in nodes:
            watch = node.watched()
            if (len(watch.hooks), watch.receiver) != before[node]:
                capture.fall_back("it leaves a hook on a tensor from outside")
            watch.hooks.pop(note, None)
            if watches[node] is None and not watch.hooks and watch.receiver is None:
                node.watch = None


def missed_tensor(earlier: list[Value], later: list[Value], guards: Guards) -> bool:
    """Whether an array that two recordings took for a constant is the value of a tensor."""
    known = {id(x) for x in earlier} - {id(x) for x, _ in guards.arrays}
    if not (kept := [x for x in later if id(x) in known]):
        return False
    return any(isinstance(x, Cell | ReverseBox | View) for x in gc.get_referrers(*kept))


def finish_graph(capture: Capture, candidates: list[Var], outputs: list[Var]) -> Graph:
    """The recorded graph. Its inputs are the candidates that it uses."""
    graph = capture.graph
    used = {*outputs, *(x for step in graph.steps for x in step.reads)}
    return Graph([x for x in candidates if x in used], graph.constants, graph.steps, outputs)
