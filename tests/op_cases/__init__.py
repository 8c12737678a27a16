"""The table of op cases. `ops/test_table.py` runs every check on every row, on every device.

A row gives a function of tensors, the same function in NumPy, and makers of its arguments. Each
module here adds the rows of one family.
"""

import importlib
import pkgutil

from op_cases.table import CASES

__all__ = ["CASES"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"op_cases.{module.name}")
