"""Layers without parameters, which store their arguments and pass them to a function."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, dataclass_transform

from xpgrad.nn.module import Module

Layer = TypeVar("Layer", bound=type[Module])


@dataclass_transform(eq_default=False)
def with_settings(layer: Layer) -> Layer:
    """Make the annotated attributes the arguments of the constructor, and have `repr` show them."""
    dataclasses.dataclass(eq=False, repr=False, match_args=False)(layer)
    names = [field.name for field in dataclasses.fields(layer)]  # type: ignore[arg-type]
    layer._shown = tuple(name for name in names if name not in ("size_average", "reduce"))
    return layer


@dataclass_transform(eq_default=False)
class Functional(Module):
    """`class Name(Functional, of=f)` makes a layer that calls `f` with its settings as keywords.

    The settings are the annotated attributes, as for `with_settings`.
    """

    _function: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, of: Callable[..., Any] | None = None) -> None:
        if of is not None:
            cls._function = staticmethod(of)
            cls.__doc__ = f"`functional.{of.__name__}` as a module."
            if inspect.get_annotations(cls):
                with_settings(cls)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._shown}

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        return type(self)._function(*inputs, **named_inputs, **self._settings())
