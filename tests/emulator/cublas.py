"""cuBLAS and cuBLASLt as their manual describes them: column-major, and strict about arguments.

Each call is first checked against the signature in the installed `nvmath.bindings`, whose enums
and dtypes are used as they are. What the manual forbids raises, as does a call that would use
another GPU, another stream than the current one, or the library's own workspace.
"""

import ctypes
import itertools
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import nvmath
from nvmath.bindings import cublas, cublasLt

from emulator.machine import KernelFault, machine
from emulator.runtime import get_current_stream, getDevice, memory_at

TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}  # library_types.h
COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 68, 70, 77  # cublas_api.h
# From cublasGemmEx's table: the compute type, the type of A and B, and that of C.
SUPPORTED = {
    *((COMPUTE_32F, a, c) for a, c in [(0, 0), (2, 2), (2, 0), (14, 14), (14, 0)]),
    *[(COMPUTE_TF32, 0, 0), (COMPUTE_64F, 1, 1)],
}
RELU, BIAS, GELU = 2, 4, 32  # the bits of an epilogue
C_INTEGERS = {"int": "i4", "intptr_t": "i8", "int64_t": "i8", "long long": "i8"}
C_INTEGERS |= {"size_t": "u8", "uint64_t": "u8", "": "i8"}

objects = {}  # handles and descriptors, by their number
_numbers = itertools.count(1 << 12, 64)


def require(condition, message):
    if not condition:
        raise KernelFault(f"cuBLAS would refuse this call, or misbehave: {message}")


def to_tf32(x):
    """As a tensor core sees a float32: with 10 bits after the point."""
    bits = np.ascontiguousarray(x, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)


def _new(kind, **fields):
    objects[number := next(_numbers)] = SimpleNamespace(kind=kind, gpu=getDevice(), **fields)
    return number


def _get(number, kind):
    require(number in objects and objects[number].kind == kind, f"{number} is no live {kind}")
    require(not kind.endswith("handle") or objects[number].gpu == getDevice(), "the wrong GPU")
    return objects[number]


def _destroyer(kind):
    return lambda number: _get(number, kind) and objects.pop(number)


def _host(address, dtype):
    """A writeable array of one element at a host address."""
    memory = (ctypes.c_char * np.dtype(dtype).itemsize).from_address(address)
    return np.frombuffer(memory, dtype)


def _matrix(address, kind, rows, columns, leading):
    """Element (i, j) lies i + j * leading elements after the address."""
    size = np.dtype(TYPES[kind]).itemsize
    require(leading >= max(1, rows), f"a leading dimension of {leading} for {rows} rows")
    require(address % size == 0, "an address between elements")
    memory = memory_at(address)
    require(((columns - 1) * leading + rows) * size <= len(memory), "a matrix beyond its memory")
    return np.ndarray((rows, columns), TYPES[kind], memory, 0, (size, leading * size))


def _operand(operation, address, kind, rows, columns, leading):
    """op(A), of the given shape."""
    require(operation in (0, 1, 2), f"the operation {operation}")
    if operation:
        return _matrix(address, kind, columns, rows, leading).T
    return _matrix(address, kind, rows, columns, leading)


def _product(compute, alpha, a, b, beta, c):
    """A function for alpha a b + beta c in the compute type. The factors are read at once.

    With a beta of 0, c need not hold numbers.
    """
    wide = np.float64 if compute == COMPUTE_64F else np.float32
    alpha, beta = _host(alpha, wide)[0], _host(beta, wide)[0]
    require(not np.shares_memory(c, a) and not np.shares_memory(c, b), "C overlaps an operand")
    widened = to_tf32 if compute == COMPUTE_TF32 else lambda x: x.astype(wide)
    return lambda: alpha * (widened(a) @ widened(b)) + (beta * c.astype(wide) if beta else 0)


def _use_workspace(address, size):
    require(address % 256 == 0, "a workspace that is not aligned to 256 bytes")
    require(len(memory_at(address)) >= size, "a workspace beyond its memory")
    used = memory_at(address)[:1024]
    machine.enqueue(lambda: used.fill(0xFF))


class Classic:
    @staticmethod
    def create():
        machine.wait("cublasCreate")
        return _new("handle", stream=0, workspace=None, mode=0)

    @staticmethod
    def set_math_mode(handle, mode):
        require(mode & ~16 in range(4), f"the math mode {mode}")
        _get(handle, "handle").mode = mode

    @staticmethod
    def set_stream(handle, stream):
        vars(_get(handle, "handle")).update(stream=stream, workspace=None)

    @staticmethod
    def set_workspace(handle, address, size):
        _get(handle, "handle").workspace = address, size

    @staticmethod
    def gemm_strided_batched_ex(
        handle, transa, transb, m, n, k, alpha, a, atype, lda, stride_a, b, btype, ldb, stride_b,
        beta, c, ctype, ldc, stride_c, count, compute, algorithm,
    ):  # fmt: skip
        state = _get(handle, "handle")
        require(state.stream == get_current_stream().ptr, "not the current stream")
        require(state.workspace, "the default workspace, which a graph cannot capture")
        _use_workspace(*state.workspace)
        require(state.mode == 16, "a math mode that lowers the precision of sums")
        require(min(m, n, k, count) > 0 and algorithm == -1, "a size or the algorithm")
        require(atype == btype and (compute, atype, ctype) in SUPPORTED, "these types")
        step, out_step = (np.dtype(TYPES[kind]).itemsize for kind in (atype, ctype))
        results = [_matrix(c + i * stride_c * out_step, ctype, m, n, ldc) for i in range(count)]
        require(not any(np.shares_memory(results[0], x) for x in results[1:]), "results overlap")
        for i, out in enumerate(results):
            left = _operand(transa, a + i * stride_a * step, atype, m, k, lda)
            right = _operand(transb, b + i * stride_b * step, btype, k, n, ldb)
            product = _product(compute, alpha, left, right, beta, out)
            machine.enqueue(lambda out=out, product=product: np.copyto(out, product(), "unsafe"))

    @staticmethod
    def gemm_ex(*args):
        """A batch of one, with no strides."""
        Classic.gemm_strided_batched_ex(
            *args[:10], 0, *args[10:13], 0, *args[13:17], 0, 1, *args[17:]
        )

    gemm_ex_64, gemm_strided_batched_ex_64 = gemm_ex, gemm_strided_batched_ex


def _setter(kind, attributes, dtype_of):
    def set_attribute(number, attribute, address, size):
        dtype, name = np.dtype(dtype_of(attribute)), attributes(attribute).name
        require(size == dtype.itemsize, f"{size} bytes for {name}")
        require(hasattr(_get(number, kind), name), f"{name}, which this reference lacks")
        setattr(objects[number], name, int(_host(address, dtype)[0]))

    return staticmethod(set_attribute)


def _shapes(operation, layouts):
    """The layouts of A, B, C and D, once they are known to fit together."""
    a, b, c, d = (_get(number, "layout") for number in layouts)
    (m, k), (depth, n) = (
        a.shape[:: -1 if operation.TRANSA else 1],
        b.shape[:: -1 if operation.TRANSB else 1],
    )
    require(k == depth and c.shape == d.shape == (m, n), "shapes that do not fit")
    require(a.type == b.type and c.type == d.type, "types that differ")
    require((operation.compute, a.type, d.type) in SUPPORTED, "these types")
    require(operation.scale == (operation.compute == COMPUTE_64F), "the scale type")
    require(operation.EPILOGUE in (1, RELU, BIAS, GELU, RELU | BIAS, GELU | BIAS), "the epilogue")
    return a, b, c, d


class Light:
    has_algorithms = True
    relu = np.maximum  # or np.fmax, as the manual does not say what becomes of NaN

    create = staticmethod(lambda: _new("light handle"))
    matmul_desc_destroy = staticmethod(_destroyer("operation"))
    matrix_layout_destroy = staticmethod(_destroyer("layout"))
    matmul_preference_destroy = staticmethod(_destroyer("preference"))
    matmul_desc_set_attribute = _setter(
        "operation", cublasLt.MatmulDescAttribute, cublasLt.get_matmul_desc_attribute_dtype
    )
    matmul_preference_set_attribute = _setter(
        "preference",
        cublasLt.MatmulPreferenceAttribute,
        cublasLt.get_matmul_preference_attribute_dtype,
    )

    @staticmethod
    def matmul_desc_create(compute, scale):
        defaults = {"TRANSA": 0, "TRANSB": 0, "EPILOGUE": 1, "BIAS_POINTER": 0}
        return _new("operation", compute=compute, scale=scale, **defaults)

    @staticmethod
    def matrix_layout_create(kind, rows, columns, leading):
        require(leading >= rows, f"a leading dimension of {leading} for {rows} rows")
        return _new("layout", type=kind, shape=(rows, columns), leading=leading)

    @staticmethod
    def matmul_preference_create():
        alignments = {f"MIN_ALIGNMENT_{matrix}_BYTES": 256 for matrix in "ABCD"}
        return _new("preference", MAX_WORKSPACE_BYTES=0, REDUCTION_SCHEME_MASK=7, **alignments)

    @staticmethod
    def matmul_algo_get_heuristic(handle, operation, a, b, c, d, preference, wanted, best, count):
        """Its algorithm uses all that it is offered: the workspace, and each alignment."""
        _get(handle, "light handle")
        described, wishes = _get(operation, "operation"), _get(preference, "preference")
        _shapes(described, (a, b, c, d))
        require(wanted > 0, "a request for no algorithm")
        require(not wishes.REDUCTION_SCHEME_MASK & 5, "partial sums in the result's precision")
        alignments = [getattr(wishes, f"MIN_ALIGNMENT_{matrix}_BYTES") for matrix in "ABCD"]
        of_bias = described.BIAS_POINTER & -described.BIAS_POINTER or 256
        _host(count, np.int32)[0] = Light.has_algorithms
        _host(best, "8u8")[0] = [operation, wishes.MAX_WORKSPACE_BYTES, *alignments, of_bias, 0]

    @staticmethod
    def matmul(
        handle, operation, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d,
        algorithm, workspace, size, stream,
    ):  # fmt: skip
        _get(handle, "light handle")
        described = _get(operation, "operation")
        layouts = _shapes(described, (of_a, of_b, of_c, of_d))
        made_for, needed, *alignments, _ = _host(algorithm, "8u8")[0].tolist()
        require(made_for == operation and size >= needed, "an algorithm for another call")
        addresses = a, b, c, d, described.BIAS_POINTER
        require(not any(map(int.__mod__, addresses, alignments)), "an address that is not aligned")
        require(stream == get_current_stream().ptr, "not the current stream")
        _use_workspace(workspace, size)
        a, b, c, d = (
            _matrix(address, x.type, *x.shape, x.leading)
            for address, x in zip(addresses, layouts, strict=False)
        )
        a, b = a.T if described.TRANSA else a, b.T if described.TRANSB else b
        product, epilogue = _product(described.compute, alpha, a, b, beta, c), described.EPILOGUE
        if epilogue & BIAS:  # a packed column, with the type and the rows of D
            bias = _matrix(described.BIAS_POINTER, layouts[3].type, len(d), 1, len(d))

        def work():
            out = product()
            if epilogue & BIAS:
                out += bias
            if epilogue & GELU:
                out *= (1 + np.tanh(np.sqrt(2 / np.pi) * (out + 0.044715 * out**3))) / 2
            d[...] = Light.relu(out, 0) if epilogue & RELU else out

        machine.enqueue(work)


class Binding:
    """A module of `nvmath.bindings` whose functions go to the reference."""

    def __init__(self, real, reference):
        self._real, self._reference = real, reference

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if isinstance(real, type | np.dtype):
            return real
        parameters = re.match(rf"{name}\((.*?)\)", real.__doc__)[1]  # Cython's signature
        kinds = [C_INTEGERS[p.rpartition(" ")[0]] for p in parameters.split(", ") if p]

        def call(*args):
            require(len(args) == len(kinds), f"{name} takes {parameters}")
            for arg, limits in zip(args, map(np.iinfo, kinds), strict=True):
                require(
                    isinstance(arg, int) and limits.min <= arg <= limits.max, f"{name}({arg!r})"
                )
            if "gemm" in name or name == "matmul":
                machine.launched(f"{self._real.__name__.rpartition('.')[2]}.{name}")
            with np.errstate(all="ignore"):
                return getattr(self._reference, name)(*map(int, args))

        setattr(self, name, call)
        return call


package = SimpleNamespace(
    __version__=nvmath.__version__,
    CudaDataType=nvmath.CudaDataType,
    bindings=SimpleNamespace(cublas=Binding(cublas, Classic), cublasLt=Binding(cublasLt, Light)),
)
