"""Ops and their one dispatch point, dtypes, devices and the adapter registry."""
