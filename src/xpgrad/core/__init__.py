"""What everything else builds on: ops, boxes, dtypes, devices and graphs. Start with `op.py`."""
