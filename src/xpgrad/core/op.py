"""`Op`, the base class of all primitives. `Op.__call__` is the only dispatch point."""

from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core.adapters import BOXED, OWNERS, mixed_devices, owner_of
from xpgrad.core.autocast import cast_and_call, caster
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import host

OPS: dict[str, "Op"] = {}
Parents = Sequence[Any]  # for each argument, its graph node if it needs a cotangent, or else None

_get_caster, _get_capture = caster.get, capturing.get  # bound once, as every op calls them


def _no_kernel(*args: Value, **params: Any) -> Value:
    return NotImplemented


class Op:
    """A primitive: a kernel for any array library, with its derivative and batching rules.

    Positional arguments can be traced, and keyword parameters are constants. The rules call other
    ops, which is what gives higher derivatives. Subclasses are families that share rules.

    An op with several results returns a tuple, as do its `jvp` and `batch`. Its `vjp` gets a list
    as `g`, with None for each result that the loss does not use.
    """

    differentiable = True
    communicates = False  # with other processes, so the compiler must not drop or reorder it
    is_users = False  # the kernel is the user's Python code, which a capture must trace into
    takes_cell = False  # `vjp` accepts `g` as a `Cell`, which it may update in place
    formula: Callable[..., Value] | None = None  # see `ops.composite`

    def __init__(self, name: str) -> None:
        if name in OPS:
            raise ValueError(f"There already is an op named {name}.")
        self.name = name
        OPS[name] = self

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *args: Value, **params: Any) -> Value:
        """Hand the op to its arguments' newest trace, else to a capture, else to a kernel."""
        if (cast := _get_caster()) is not None:
            return cast_and_call(cast, self, args, params)
        trace = adapter = None
        for arg in args:
            try:
                owner = OWNERS[type(arg)]
            except KeyError:
                owner = owner_of(arg)
            if owner is adapter or owner is None:  # None is for numbers
                continue
            if owner is BOXED:
                if trace is None or arg.trace.level > trace.level:
                    trace = arg.trace
            elif adapter is None:
                adapter = owner
            else:
                raise mixed_devices(self.name, args)
        if trace is not None or (trace := _get_capture()) is not None:
            return trace.process(self, args, params)
        if adapter is None and "device" not in params:  # Python numbers in, a Python number out
            return host().adapter.run_portable(self, args, params).item()
        adapter = adapter or params["device"].adapter
        try:
            kernel = adapter.kernels.get(self) or _no_kernel
            out = kernel(*args, **params) if params else kernel(*args)  # `**` would copy a dict
            return adapter.run_portable(self, args, params) if out is NotImplemented else out
        except ValueError:
            self.diagnose(*args)
            raise

    def portable(self, xp: Namespace, /, *args: Any, **params: Any) -> Array:
        """Compute the op on raw arrays, with functions of the Array API standard alone."""
        raise NotImplementedError

    def fused_forward(self, values: list[Value], params: dict[str, Any]) -> Any:
        """For an op with a formula: run its fused kernel, if a backward kernel exists too."""
        return NotImplemented

    def diagnose(self, *args: Value) -> None:
        """After a kernel has failed, raise a clearer error if the cause can be found."""

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        """Choose what to save for `vjp`. `values` is [*arguments, result]; put None to drop one."""
        return values

    def vjp(
        self, g: Value, saved: list[Value], parents: Parents, /, *args: Any, **params: Any
    ) -> Sequence[Value]:
        """Reverse mode: the arguments' cotangents, given the result's.

        The engine undoes broadcasting and promotion, and conjugates complex numbers.
        """
        raise NotImplementedError

    def jvp(
        self, tangents: list[Value], values: list[Value], /, *args: Any, **params: Any
    ) -> Value:
        """Forward mode: the result's tangent. `values` ends with the result; None means zero."""
        raise NotImplementedError

    def batch(
        self, values: list[Value], batched: list[bool], /, *args: Any, **params: Any
    ) -> Value:
        """For `vmap`: run on a whole batch, along axis 0 of the result and the `batched` values."""
        raise NotImplementedError
