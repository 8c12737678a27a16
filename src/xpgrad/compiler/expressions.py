"""One element of a step, in the words that C and CUDA share. `{0}` is the first operand."""

FOR_ALL = {
    "add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "negative": "-{0}",
    "square": "{0} * {0}", "convert": "{0}", "where": "{0} ? {1} : {2}",
    "equal": "{0} == {1}", "not_equal": "{0} != {1}", "less": "{0} < {1}",
    "less_equal": "{0} <= {1}", "greater": "{0} > {1}", "greater_equal": "{0} >= {1}",
    "logical_and": "{0} & {1}", "logical_or": "{0} | {1}", "logical_xor": "{0} ^ {1}",
    "logical_not": "!{0}", "bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}", "relu": "{0} <= 0 ? 0 : {0}",
    "maximum": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "minimum": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    "chain": "({0} * {1} != {0} * {1}) & (({0} == 0) | ({1} == 0)) ? 0 : {0} * {1}",
}  # fmt: skip
FOR_INTEGERS = {"abs": "{0} < 0 ? -{0} : {0}", "bitwise_invert": "~{0}"}
REDUCTIONS = {"sum": "sum", "max": "max", "min": "min", "any": "max", "all": "min"}
