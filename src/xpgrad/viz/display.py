"""How tensors and modules show in a notebook."""

from typing import Any

from xpgrad.core.boxes import innermost
from xpgrad.nn.module import Module
from xpgrad.tensors.tape import node_of
from xpgrad.tensors.tensor import Tensor
from xpgrad.viz.array_preview import Preview
from xpgrad.viz.markup import Markup, Page, shortened, tag
from xpgrad.viz.observers import name_of

MAX_OPEN_ROWS = 24


class _Panel(Page):
    def __init__(self, subject: object, *content: Any) -> None:
        self._subject, self._content = subject, content

    def __repr__(self) -> str:
        return repr(self._subject)

    def _body(self) -> Any:
        return tag("div.xg-card", self._content)


def tensor_html(tensor: Tensor) -> str | None:
    """The HTML for a tensor. Under `vmap` it is None, so that the notebook uses `repr`."""
    value = tensor._borrow()
    if tuple(innermost(value).shape) != tensor.shape:
        return None
    facts = [f"shape {tensor.shape}", str(tensor.dtype), str(tensor.device)]
    if (node := node_of(tensor)) is not None:
        facts.append("requires grad" if node.op is None else f"grad via {name_of(node.op)}")
    head = tag(
        "div.xg-head", tag("b", type(tensor).__name__), [tag("span.xg-chip", x) for x in facts]
    )
    # A scalar is shown by its repr, which has more digits than a preview.
    shown = Preview(value).html() if tensor.ndim else tag("div", repr(tensor))
    return _Panel(tensor, head, shown)._repr_html_()


def module_html(module: Module) -> str:
    is_small = len(list(module.modules())) <= MAX_OPEN_ROWS
    return _Panel(module, _tree("", module, (), is_small))._repr_html_()


def _tree(name: str, module: Module, ancestors: tuple[Module, ...], is_small: bool) -> Markup:
    parameters = dict(module._named(Module._own_parameters, ""))
    count = sum(p.size for p in {id(p): p for p in parameters.values()}.values())
    size = f"{count:,} parameters" if not ancestors else f"{count:,}" if count else ""
    settings = shortened(module.extra_repr(), 160)
    row = [
        tag("span.xg-dim", name) if name else None,
        tag("b", type(module).__name__),
        tag("span.xg-settings", settings),
        tag("span.xg-dim", size),
    ]
    lineage = (*ancestors, module)
    children = [
        _tree(key, child, lineage, is_small)
        for key, child in module._own(Module)
        if not any(child is ancestor for ancestor in lineage)
    ]
    tensors = [
        tag("div.xg-row.xg-dim", f"{key}: {x.dtype} {x.shape} on {x.device}")
        for key, x in module._own_parameters() + module._own_buffers()
    ]
    if not children and not tensors:
        return tag("div.xg-row", row)
    is_open = not ancestors or (is_small and children)
    inside = tag("div.xg-branch", tensors, children)
    return tag("details", tag("summary.xg-row", row), inside, open="" if is_open else None)
