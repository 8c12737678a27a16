"""CuPy's compilation of kernels, without code generation."""

import re


def _compile(source, options=(), *, name_expressions=None, **settings):
    """NVRTC checks the kernels that CuPy writes for half precision, where its support has gaps.

    To check the other dtypes too would triple the time. xpgrad's own kernels come with
    `name_expressions`, and `tests/cuda/test_compilation.py` compiles those in full.
    """
    from cupy._core import core
    from cupy.cuda import compiler, function

    if not name_expressions and re.search(r"float16\.cuh", source):
        only_checks = "--fdevice-syntax-only", "--device-as-default-execution-space"
        only_checks += ("--no-cache",)  # NVRTC's cache calls driver functions that the stub lacks
        options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
        program = compiler._NVRTCProgram(source)
        program.compile((*options, *only_checks, f"-arch=compute_{compiler._get_arch()}"))
    module = function.Module()
    module._set_mapping({name: name for name in name_expressions or ()})
    return module


def install():
    from cupy.cuda import compiler

    compiler._compile_module_with_cache = _compile
