"""Several values as one vector, for what takes or gives only one: an op, a basis, a matrix."""

import math
from collections.abc import Sequence

from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of, promote
from xpgrad.ops.indexing import narrow, reshape
from xpgrad.ops.linear import concat
from xpgrad.ops.pointwise import cast


class Packing:
    """The shapes and dtypes of some values. A lone value is packed as it is."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.forms = [(tuple(value.shape), dtype_of(value)) for value in values]
        self.dtype = promote(*values, 1.0)

    def pack(self, values: Sequence[Value]) -> Value:
        values = [cast(value, self.dtype) for value in values]
        if len(values) == 1:
            return values[0]
        return concat([reshape(value, (math.prod(value.shape),)) for value in values], 0)

    def parts(self, packed: Value) -> list[Value]:
        """The values, still in the dtype that they were packed in."""
        if len(self.forms) == 1:
            return [packed]
        parts, start = [], 0
        for shape, _ in self.forms:
            parts.append(reshape(narrow(packed, 0, slice(start, start + math.prod(shape))), shape))
            start += math.prod(shape)
        return parts

    def unpack(self, packed: Value) -> list[Value]:
        pairs = zip(self.parts(packed), self.forms, strict=True)
        return [cast(part, dtype) for part, (_, dtype) in pairs]
