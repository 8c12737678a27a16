"""The manual's site, which `make docs` builds. It loads nothing from the network."""

import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx

import xpgrad

project, release = "xpgrad", xpgrad.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # tests/notebooks/execution.py has run them
nb_merge_streams = True
default_role = "code"
add_module_names = False
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_member_order = "bysource"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"xpgrad {release}"
html_math_renderer = "mathml"
html_show_copyright = False
html_show_search_summary = False  # excerpts would need a server
html_static_path = ["site.css"]
html_css_files = ["site.css"]

NESTED = ["nn.functional", "nn.init", "nn.utils", "nn.utils.rnn", "nn.utils.parametrize"]
NESTED += ["optim.lr_scheduler", "optim.swa_utils"]
PUBLIC_MODULES = ["xpgrad", *sorted(f"xpgrad.{name}" for name in (*xpgrad._SUBMODULES, *NESTED))]


def write_reference(app: Sphinx) -> None:
    """A page for each public module, with an entry for each of its public names."""
    folder = Path(app.srcdir, "reference")
    folder.mkdir(exist_ok=True)
    for title in PUBLIC_MODULES:
        module = importlib.import_module(title)
        parts = [f"{title}\n{'=' * len(title)}", f".. automodule:: {title}"]
        for name in sorted(getattr(module, "__all__", dir(module)), key=str.lower):
            thing = getattr(module, name)
            if name.startswith("_") or inspect.ismodule(thing):
                continue
            if inspect.isclass(thing):
                parts.append(f".. autoclass:: {name}\n{class_options(thing)}")
            else:
                parts.append(f".. {'autofunction' if callable(thing) else 'py:data'}:: {name}")
        (folder / f"{title}.rst").write_text("\n\n".join(parts) + "\n", "utf-8")


def class_options(kind: type) -> str:
    """These two list all that they offer. Other classes list what has a docstring."""
    everything = kind in (xpgrad.Tensor, xpgrad.nn.Module)
    return "   :members:" + everything * "\n   :undoc-members:\n   :inherited-members:"


def plain_docstring(
    app: Sphinx, what: str, name: str, obj: Any, options: Any, lines: list[str]
) -> None:
    """Docstrings are plain text with `code` and doctests, so |x| and a * b are no markup."""
    if what == "class" and not any(lines):  # as for the kinds of padding, whose base has the text
        lines[:] = (inspect.getdoc(obj) or "").splitlines()
    paragraphs = []
    for text in "\n".join(lines).split("\n\n"):
        if text.startswith(">>>"):
            paragraphs.append(text)
        elif re.search(r"^ ", text, re.M) and not text.startswith("- "):
            paragraphs.append("::\n\n" + re.sub(r"(?m)^", "    ", text))
        else:
            paragraphs.append(re.sub(r"(`[^`]+`)(\w?)|[*|_\\]", _escape, text))
    lines[:] = [*"\n\n".join(paragraphs).split("\n"), ""]


def _escape(match: re.Match[str]) -> str:
    code, suffix = match.groups()
    return f"{code}\\ {suffix}" if code else "\\" + match[0]


def write_math(writer: Any, node: nodes.Element) -> None:
    """As MathML, which browsers draw by themselves."""
    block = isinstance(node, nodes.math_block)
    markup = tex2mathml(node.astext(), as_block=block)
    writer.body.append(f'<div class="math">{markup}</div>' if block else markup.strip())
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_reference)
    app.connect("autodoc-process-docstring", plain_docstring)
    app.add_html_math_renderer("mathml", (write_math, None), (write_math, None))
