"""Linear algebra on stacks of real or complex matrices. Start at `base.py`, then `solving.py`."""
