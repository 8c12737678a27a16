"""The text of `explain()`."""

import textwrap
from collections.abc import Sequence
from typing import Any

from xpgrad.compiler.frontend.variant import Variant


class Explanation(str):
    """Text that a prompt shows as it is. `description` is the program's, if there is one."""

    __repr__ = str.__str__
    description: Any = None
    graph: Any = None  # as it was captured

    @property
    def cuda_source(self) -> str:
        """The kernels that a GPU would get for this graph. Printing them needs no GPU."""
        from xpgrad.compiler.cuda.printer import cuda_source

        return "" if self.graph is None else cuda_source(self.graph)


def explain(name: str, variants: Sequence[Variant], *state: Any) -> Explanation:
    text = Explanation(_text(name, variants, *state))
    if variants:
        text.description, text.graph = variants[0].program.describe(), variants[0].graph
    return text


def _text(name: str, variants: Sequence[Variant], recordings: int, cause: str, eager: str) -> str:
    """The variant that ran last comes first, and is the one that is shown."""
    lines = [f"{name}: {len(variants)} compiled variant(s), from {recordings} recording(s)."]
    lines += [f"It last recorded because {cause}."] * bool(cause)
    lines += [f"It runs eagerly because {eager}."] * bool(eager)
    if not variants:
        return "\n".join(lines)
    variant = variants[0]
    described = variant.program.describe()
    guards = sum(line.startswith("if") for line in variant.guards.lines)
    lines += [
        f"It checks {guards} guards, and runs on {described.runs_on}.",
        f"The arena has {described.arena_bytes:,} bytes.",
    ]
    sections = {
        f"Graph as captured ({len(variant.graph.steps)} steps)": variant.graph,
        f"Graph after the passes ({len(described.graph.steps)} steps)": described.graph,
        f"Fused groups ({len(described.groups)})": "\n".join(map(str, described.groups)),
        "Steps that run through the adapter": "\n".join(
            f"{step.name} at {step.origin}" for step in described.adapter_steps
        ),
        "Generated source": described.source,
    }
    for title, body in sections.items():
        lines += ["", f"{title}:", textwrap.indent(str(body) or "none", "  ")]
    return "\n".join(lines)
