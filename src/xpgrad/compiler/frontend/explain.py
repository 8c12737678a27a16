"""What `explain()` returns: a report as text, with its numbers as attributes."""

import textwrap
from collections.abc import Sequence
from typing import Self

from xpgrad.compiler.frontend.policy import Policy
from xpgrad.compiler.frontend.variant import Variant
from xpgrad.compiler.interpreter import Description
from xpgrad.core.graph import Graph


class Explanation(str):
    """`guards`, `graph` and `description` are about the variant that ran last, if there is one."""

    __repr__ = str.__str__
    variants: int
    recordings: int
    cause: str  # of the last recording
    eager_reason: str
    guards: int = 0
    graph: Graph | None = None  # as captured, before the passes
    description: Description | None = None

    @classmethod
    def of(cls, policy: Policy, variants: Sequence[Variant], last: Variant | None) -> Self:
        counts = f"{len(variants)} compiled variant(s), from {policy.recordings} recording(s)"
        lines = [f"{policy.name}: {counts}."]
        lines += [f"It last recorded because {policy.cause}."] * bool(policy.cause)
        lines += [f"It runs eagerly because {policy.eager_reason}."] * bool(policy.eager_reason)
        if policy.symbol_problem:
            lines.append(f"A number that changes is no input: {policy.symbol_problem}.")
        lines += map(str, policy.loops)
        if last is not None:
            details = len(last.guards.conditions), last.graph, last.program.describe()
            self = cls("\n".join(lines + _program_lines(*details)))
            self.guards, self.graph, self.description = details
        else:
            self = cls("\n".join(lines))
        self.variants, self.recordings = len(variants), policy.recordings
        self.cause, self.eager_reason = policy.cause, policy.eager_reason
        return self

    @property
    def cuda_source(self) -> str:
        """The kernels that a GPU would get for this graph. Printing them needs no GPU."""
        from xpgrad.compiler.cuda.printer import cuda_source

        return "" if self.graph is None else cuda_source(self.graph)


def _program_lines(guards: int, graph: Graph, described: Description) -> list[str]:
    lines = [
        f"It checks {guards} guards, and runs on {described.runs_on}.",
        f"The arena has {described.arena_bytes:,} bytes.",
    ]
    sections = {
        f"Graph as captured ({len(graph.steps)} steps)": graph,
        f"Graph after the passes ({len(described.graph.steps)} steps)": described.graph,
        f"Fused groups ({len(described.groups)})": "\n".join(map(str, described.groups)),
        "Steps that run through the adapter": "\n".join(
            f"{step.name} at {step.origin}" for step in described.adapter_steps
        ),
        "Generated source": described.source,
    }
    for title, body in sections.items():
        lines += ["", f"{title}:", textwrap.indent(str(body) or "none", "  ")]
    return lines
