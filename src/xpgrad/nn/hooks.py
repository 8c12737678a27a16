"""Hooks: functions that watch, or change, what goes into and comes out of a module."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from xpgrad.autodiff.modes import running
from xpgrad.autodiff.reverse import ReverseTrace
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.tensors.functions.creation import zeros
from xpgrad.tensors.functions.manipulation import concat, split
from xpgrad.tensors.tape import HookHandle, is_grad_enabled
from xpgrad.tensors.tensor import Tensor

Hook = Callable[..., Any]


class Hooked:
    """The base class of `Module`: it calls `forward`, and runs the hooks before and after."""

    _hook_tables: dict[str, dict[Any, tuple[Any, ...]]] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define forward().")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._hook_tables is None:
            return self.forward(*args, **kwargs)
        return self._call_with_hooks(args, kwargs)

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(module, args)` before `forward`. It may return other arguments."""
        return self._add_hook("before forward", prepend, hook, with_kwargs)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> HookHandle:
        """Call `hook(module, args, output)` after `forward`. It may return another output."""
        return self._add_hook("after forward", prepend, hook, with_kwargs, always_call)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_output)` in `backward()`. It may return other gradients."""
        return self._add_hook("before backward", prepend, hook)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> HookHandle:
        """Call `hook(module, grad_input, grad_output)`. It may return another `grad_input`."""
        return self._add_hook("after backward", prepend, hook)

    def register_state_dict_pre_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, prefix, keep_vars)` before the state is read."""
        return self._add_hook("before saving", False, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, state_dict, prefix, metadata)`, which may edit the state."""
        return self._add_hook("after saving", False, hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, state_dict, prefix, metadata, strict, missing, unexpected, errors)`.

        It may edit the state, which is a copy of the caller's dict, and add to the three lists.
        """
        return self._add_hook("before loading", False, hook)

    def register_load_state_dict_post_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, incompatible_keys)` once the state is loaded."""
        return self._add_hook("after loading", False, hook)

    def _add_hook(self, kind: str, prepend: bool, hook: Hook, *options: bool) -> HookHandle:
        if not callable(hook):
            raise TypeError(f"A hook must be a function, not {hook!r}.")
        self._hook_tables = self._hook_tables or {}
        hooks = self._hook_tables.setdefault(f"first {kind}" if prepend else kind, {})
        handle = HookHandle(hooks)
        hooks[handle._key] = (hook, *options)
        return handle

    def _hooks_for(self, kind: str) -> list[tuple[Any, ...]]:
        """The hooks in the order in which they run. It is a copy, as a hook may remove itself."""
        if not (tables := self._hook_tables):
            return []
        return [*reversed(tables.get(f"first {kind}", {}).values()), *tables.get(kind, {}).values()]

    def _run_hooks(self, kind: str, *args: Any) -> None:
        for (hook,) in self._hooks_for(kind):
            hook(self, *args)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        waiting, output = self._hooks_for("after forward"), None

        def call_next() -> Any:
            hook, with_kwargs, _ = waiting.pop(0)
            return hook(self, args, kwargs, output) if with_kwargs else hook(self, args, output)

        try:
            for hook, with_kwargs in self._hooks_for("before forward"):
                new = hook(self, args, kwargs) if with_kwargs else hook(self, args)
                if new is not None:
                    args, kwargs = new if with_kwargs else (_as_tuple(new), kwargs)
            watch = _BackwardHooks(self)
            args = watch.inputs(args)
            output = self.forward(*args, **kwargs)
            while waiting:
                output = output if (new := call_next()) is None else new
        except Exception:
            waiting[:] = [entry for entry in waiting if entry[-1]]  # only `always_call` hooks run
            while waiting:
                call_next()
            raise
        return watch.outputs(output)


class _BackwardHooks:
    """The backward hooks of one call of a module."""

    def __init__(self, module: Hooked) -> None:
        self.module = module
        self.before, self.after = map(module._hooks_for, ("before backward", "after backward"))
        self.is_needed = bool(self.before or self.after) and is_grad_enabled()
        if self.is_needed and any(isinstance(trace, ReverseTrace) for trace in running.get()):
            message = f"The backward hooks of {type(module).__name__} run only in .backward()."
            raise sticky(GradientError(f"{message} Remove them before xg.grad."))
        self.grad_output: tuple[Any, ...] | None = None
        self.constant_inputs: int | None = None  # how many inputs, if none requires grad

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.is_needed:
            return args
        if not any(map(_requires_grad, args)):
            self.constant_inputs = len(args)
        return _hook_jointly(args, self._at_inputs)

    def outputs(self, output: Any) -> Any:
        if not self.is_needed:
            return output
        if not isinstance(output, Tensor | tuple):
            raise TypeError(
                f"The backward hooks of {type(self.module).__name__} need a tensor or a tuple "
                f"as its output, not a {type(output).__name__}."
            )
        joined = _hook_jointly(_as_tuple(output), self._at_outputs)
        if hasattr(output, "_fields"):
            return type(output)(*joined)
        return joined if isinstance(output, tuple) else joined[0]

    def _at_outputs(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        self.grad_output = self._apply_hooks(self.before, gradients)
        if self.constant_inputs is not None:
            self._apply_hooks(self.after, (None,) * self.constant_inputs, self.grad_output)
        return self.grad_output

    def _at_inputs(self, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        grad_output, self.grad_output = self.grad_output, None
        return self._apply_hooks(self.after, gradients, grad_output) if grad_output else gradients

    def _apply_hooks(
        self, hooks: list[Any], gradients: tuple[Any, ...], *more: Any
    ) -> tuple[Any, ...]:
        for (hook,) in hooks:
            if (new := hook(self.module, gradients, *more)) is not None:
                if not isinstance(new, tuple | list) or len(new) != len(gradients):
                    raise TypeError(
                        f"A backward hook returns None, or a tuple of {len(gradients)} gradients."
                    )
                gradients = tuple(new)
        return gradients


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _hook_jointly(values: tuple[Any, ...], hook: Hook) -> tuple[Any, ...]:
    """Concatenate the tensors and split them again, so that one hook sees all their gradients."""
    rest = {i: (x.shape, x.dtype) for i, x in enumerate(values) if isinstance(x, Tensor)}
    specs = {i: rest.pop(i) for i, x in enumerate(values) if _requires_grad(x)}
    if not specs:
        return values
    edges, count = list(itertools.accumulate(values[i].size for i in specs))[:-1], len(values)

    def parts(line: Tensor) -> dict[int, Tensor]:
        pieces = zip(specs.items(), split(line, edges), strict=True)
        return {i: piece.reshape(shape).astype(dtype) for (i, (shape, dtype)), piece in pieces}

    def on_gradient(line: Tensor) -> Tensor:
        given = {i: zeros(shape, dtype, device=line.device) for i, (shape, dtype) in rest.items()}
        given |= parts(line)
        new = hook(tuple(map(given.get, range(count))))
        for i, (shape, _) in specs.items():
            if getattr(new[i], "shape", None) != shape:
                raise TypeError(f"A backward hook must give a gradient of shape {shape} at {i}.")
        return concat([new[i] for i in specs], axis=None)

    joined = concat([values[i] for i in specs], axis=None)
    joined.register_hook(on_gradient)
    return tuple((dict(enumerate(values)) | parts(joined)).values())
