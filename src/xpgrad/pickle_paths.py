"""Opening pickles that an earlier release wrote.

A pickle names the module of each function in it, such as a model's activation. Python asks this
finder only for modules that do not exist, and it answers with the module that has the name now.
"""

import importlib
import sys
from fnmatch import fnmatchcase
from importlib.machinery import ModuleSpec
from types import ModuleType

_ARRAY_FUNCTIONS = "creation", "elementwise", "manipulation", "products", "selection", "statistics"
MOVED = {
    "xpgrad.compiler.compiled": "xpgrad.compiler.frontend.compiled",
    "xpgrad.distributed._parallel": "xpgrad.distributed.data_parallel",
    "xpgrad.nn.functional._[a-z]*": "xpgrad.nn.functional",
    "xpgrad.nn.utils._reparametrizing": "xpgrad.nn.utils.reparametrization",
    "xpgrad.tensors.exports": "xpgrad.tensors.to_python",
    **{f"xpgrad.tensors.{name}": "xpgrad" for name in _ARRAY_FUNCTIONS},
    **dict.fromkeys(("xpgrad.tensors.matrices", "xpgrad.tensors.norms"), "xpgrad.linalg"),
    "xpgrad.tensors.fourier": "xpgrad.fft",
    "xpgrad.tensors.sampling": "xpgrad.random",
}


class MovedModuleFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        homes = [new for old, new in MOVED.items() if fnmatchcase(name, old)]
        return ModuleSpec(name, self, loader_state=homes[0]) if homes else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module, which `exec_module` then replaces."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


sys.meta_path.append(MovedModuleFinder())
