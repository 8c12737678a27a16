"""Replacing a function of a Cython module, also for the other Cython modules that call it.

Those do not look it up by name. When they are imported, they copy a C pointer from a capsule in the
module's `__pyx_capi__`. So a replacement works for every module that is imported after it.
"""

import ctypes
import re

C_TYPES = {
    "void": None,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "float": ctypes.c_float,
}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_kept_alive = []


def _ctype(spelling):
    """Any other type in CuPy's bindings is a size or a pointer."""
    is_object = spelling == "PyObject *" or "__pyx_obj" in spelling
    return ctypes.py_object if is_object else C_TYPES.get(spelling, ctypes.c_ssize_t)


def replace(module, name, function):
    """`function` must not raise, since an exception cannot pass through a ctypes callback."""
    capsule = module.__pyx_capi__.get(name)
    assert capsule or hasattr(module, name), f"{module.__name__} has no {name} any more"
    setattr(module, name, function)
    if capsule is None:
        return
    signature = _capsule_name(capsule)  # such as "int (size_t, int __pyx_skip_dispatch)"
    result, listed = re.fullmatch(r"(.*?) ?\((.*)\)", ctypes.string_at(signature).decode()).groups()
    required = listed.partition("int __pyx_skip_dispatch")[0]  # optional arguments come after it
    parameters = [_ctype(word) for word in required.split(", ") if word not in ("", "void")]
    callback = ctypes.PYFUNCTYPE(_ctype(result), *parameters)(function)
    _kept_alive.extend([capsule, callback])
    module.__pyx_capi__[name] = _new_capsule(
        ctypes.cast(callback, ctypes.c_void_p), signature, None
    )
