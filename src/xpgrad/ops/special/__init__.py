"""SciPy's special functions, with derivatives of any order. Start at `base.py`, then `logs.py`."""
