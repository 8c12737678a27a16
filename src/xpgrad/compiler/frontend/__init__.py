"""`xg.compile`: record a function, guard what it depends on, replay it. Start at `compiled.py`."""
